package keelmq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.JMSException;
import jakarta.jms.JMSProducer;
import jakarta.jms.Message;
import jakarta.jms.QueueBrowser;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.apache.activemq.command.ActiveMQMessage;
import org.apache.activemq.filter.MessageEvaluationContext;
import org.apache.activemq.filter.NonCachedMessageEvaluationContext;
import org.apache.activemq.selector.SelectorParser;
import org.junit.jupiter.api.Test;

/**
 * Compares generated selectors with ActiveMQ's evaluator.
 *
 * <p>ActiveMQ departs from the JMS specification in places, so the generator avoids those: it divides only doubles,
 * compares only like types, and has a property that can be missing only on the left of a comparison with a literal.
 * It adds 0 to each side of a comparison, because ActiveMQ tells -0.0 from 0.0.
 */
class SelectorsTest extends WithBroker {
    private static final String[] WORDS = {"", "a", "ab", "a_b", "a%b", "it's", "b"};
    private final Random random = new Random(1);

    @Test
    void generatedSelectorsChooseTheSameMessages() throws Exception {
        List<ActiveMQMessage> copies = new ArrayList<>();
        for (int n = 0; n < 40; n++) {
            Map<String, Object> properties = new HashMap<>(Map.of(
                    "n", n, "i", random.nextInt(-5, 6), "l", (long) random.nextInt(-5, 6), "d", random.nextInt(-9, 9) / 2.0,
                    "s", pick(WORDS), "z", random.nextBoolean()));
            if (random.nextBoolean()) {
                properties.putAll(Map.of("someInt", random.nextInt(-5, 6), "someText", pick(WORDS)));
            }
            ActiveMQMessage copy = new ActiveMQMessage();
            JMSProducer producer = jms.createProducer();
            for (var property : properties.entrySet()) {
                copy.setObjectProperty(property.getKey(), property.getValue());
                producer.setProperty(property.getKey(), property.getValue());
            }
            producer.send(queue, "x");
            copies.add(copy);
        }
        int partial = 0;
        for (int round = 0; round < 1000; round++) {
            String selector = condition(3);
            List<Integer> expected = chosenByActiveMq(selector, copies);
            assertEquals(expected, chosenByKeelmq(selector), selector);
            partial += expected.isEmpty() || expected.size() == copies.size() ? 0 : 1;
        }
        assertTrue(partial > 500, "only " + partial + " selectors tell the messages apart");
    }

    private static List<Integer> chosenByActiveMq(String selector, List<ActiveMQMessage> messages) throws JMSException {
        List<Integer> chosen = new ArrayList<>();
        for (ActiveMQMessage message : messages) {
            MessageEvaluationContext context = new NonCachedMessageEvaluationContext();
            context.setMessageReference(message);
            if (SelectorParser.parse(selector).matches(context)) {
                chosen.add(message.getIntProperty("n"));
            }
        }
        return chosen;
    }

    private List<Integer> chosenByKeelmq(String selector) throws JMSException {
        List<Integer> chosen = new ArrayList<>();
        try (QueueBrowser browser = jms.createBrowser(queue, selector)) {
            for (var messages = browser.getEnumeration(); messages.hasMoreElements(); ) {
                chosen.add(((Message) messages.nextElement()).getIntProperty("n"));
            }
        }
        return chosen;
    }

    private String pick(String... choices) {
        return choices[random.nextInt(choices.length)];
    }

    private String text() {
        return "'" + pick(WORDS).replace("'", "''") + "'";
    }

    private String number(int depth) {
        return switch (random.nextInt(depth == 0 ? 2 : 6)) {
            case 0 -> pick("i", "l", "d");
            case 1 -> pick("0", "2", "3L", "0x4", "03", "1.5", ".5", "2E0");
            case 2 -> "-(" + number(depth - 1) + ")";
            case 3 -> "(" + number(depth - 1) + ") / 2.0";
            default -> number(depth - 1) + pick(" + ", " - ", " * ") + number(depth - 1);
        };
    }

    private String condition(int depth) {
        String not = pick(" ", " NOT ");
        String order = pick(" < ", " <= ", " > ", " >= ");
        return switch (random.nextInt(depth == 0 ? 8 : 16)) {
            case 0 -> number(2) + " + 0" + pick(order, " = ", " <> ") + number(2) + " + 0";
            case 1 -> "someInt" + order + random.nextInt(4);
            case 2 -> pick("i", "d", "someInt") + not + "BETWEEN -2 AND " + random.nextInt(4);
            case 3 -> "s" + pick(" = ", " <> ") + text();
            case 4 -> pick("s", "someText") + not + "IN (" + text() + ", " + text() + ")";
            case 5 -> pick("s", "someText") + not + "LIKE " + pick("'a%'", "'_'", "'%b'", "'%_b%'", "'a!_b' ESCAPE '!'", "'%!%%' ESCAPE '!'");
            case 6 -> pick("someInt", "someText", "s") + " IS" + not + "NULL";
            case 7 -> pick("z", "z = FALSE", "z <> true");
            case 8, 9 -> "NOT (" + condition(depth - 1) + ")";
            case 10, 11 -> "(" + condition(depth - 1) + ")";
            default -> condition(depth - 1) + pick(" AND ", " or ") + condition(depth - 1);
        };
    }
}
