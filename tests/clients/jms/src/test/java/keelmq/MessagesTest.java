package keelmq;

import static keelmq.Broker.assertHas;
import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.DeliveryMode;
import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.MapMessage;
import jakarta.jms.Message;
import jakarta.jms.StreamMessage;
import jakarta.jms.TemporaryQueue;
import jakarta.jms.TextMessage;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.junit.jupiter.api.Test;

/** A message is the same whichever protocol reads it. */
class MessagesTest extends WithBroker {
    @Test
    void everyHeaderAndPropertySurvivesACrashAndReachesTheCommandLine() throws Exception {
        Map<String, Object> properties = Map.of(
                "z", true, "b", (byte) 1, "s", (short) 2, "i", 3, "l", 4L, "f", 0.1f, "d", 2.5, "t", "é",
                "JMSXGroupID", "k", "JMSXGroupSeq", 7);
        TextMessage sent = jms.createTextMessage("order 17");
        for (var property : properties.entrySet()) {
            sent.setObjectProperty(property.getKey(), property.getValue());
        }
        jms.createProducer().setJMSType("Order").setJMSCorrelationID("c7").setJMSReplyTo(jms.createQueue("BACK"))
                .setPriority(7).setTimeToLive(600_000).send(queue, sent);
        jms.createProducer().setDeliveryMode(DeliveryMode.NON_PERSISTENT).send(queue, "gone after the crash");
        jms.close();
        broker.crash();

        assertEquals(1, broker.depth("Q"));
        assertHas(broker.run("", "browse", "Q", "--json"), "\"body\":\"order 17\"", "\"i\":3", "\"f\":0.1",
                "\"l\":\"long\"", "\"subject\":\"Order\"", "\"key_sequence\":7", "\"reply_to\":\"BACK\"",
                "\"sender_id\":\"" + sent.getJMSMessageID());
        jms = broker.connect(JMSContext.AUTO_ACKNOWLEDGE);
        TextMessage got = (TextMessage) jms.createConsumer(queue).receive();
        for (var property : properties.entrySet()) {
            assertEquals(property.getValue(), got.getObjectProperty(property.getKey()));
        }
        assertEquals(headers(sent), headers(got));
    }

    private static List<Object> headers(TextMessage message) throws JMSException {
        return List.of(message.getText(), message.getJMSMessageID(), message.getJMSTimestamp(), message.getJMSType(),
                message.getJMSCorrelationID(), message.getJMSReplyTo(), message.getJMSDestination(),
                message.getJMSPriority(), message.getJMSExpiration(), message.getJMSDeliveryMode(),
                message.getJMSRedelivered());
    }

    @Test
    void aMessageFromTheCommandLineHasItsTypes() throws Exception {
        broker.run("", "put", "Q", "--body", "hi", "--content-type", "text/plain", "--property", "n:=5",
                "--property", "t=5", "--subject", "Order", "--key", "k");
        TextMessage got = (TextMessage) jms.createConsumer(queue, "n = 5 AND t = '5' AND JMSType = 'Order'").receive();
        assertEquals(List.of("hi", 5, "5", "k"), List.of(got.getText(), got.getObjectProperty("n"),
                got.getObjectProperty("t"), got.getStringProperty("JMSXGroupID")));
        assertHas(got.getJMSMessageID(), "ID:AMQP_BINARY:");
    }

    @Test
    void everyKindOfBodyArrivesAlsoAfterACopyThroughJson() throws Exception {
        broker.mqsc("ALTER QMGR MAXMSGL(100MB)\nALTER QLOCAL(Q) MAXMSGL(100MB)");
        byte[] bytes = new byte[5 << 20];
        new Random(1).nextBytes(bytes);
        jms.createProducer().send(queue, Map.<String, Object>of("n", 1)).send(queue, bytes)
                .send(queue, "é".repeat(1 << 20)).send(queue, Long.valueOf(17)).send(queue, jms.createMessage());
        broker.run(broker.run("", "browse", "Q", "--json", "--count", "1"), "put", "Q", "--json");
        JMSConsumer consumer = jms.createConsumer(queue);
        assertEquals(1, ((MapMessage) consumer.receive()).getInt("n"));
        assertArrayEquals(bytes, consumer.receiveBody(byte[].class));
        assertEquals("é".repeat(1 << 20), next(consumer));
        assertEquals(17L, consumer.receiveBody(Long.class));
        assertNull(consumer.receive().getBody(Object.class));
        assertEquals(1, ((MapMessage) consumer.receive()).getInt("n"));

        StreamMessage stream = jms.createStreamMessage();
        stream.writeInt(7);
        jms.createProducer().send(jms.createQueue("BACK"), stream);
        broker.run(broker.run("", "browse", "BACK", "--json"), "put", "Q", "--json");
        assertEquals(7, ((StreamMessage) consumer.receive()).readInt());
    }

    @Test
    void aDelayedMessageIsHiddenUntilItsTimeAndAnExpiredOneNeverComes() throws Exception {
        jms.createProducer().setTimeToLive(200).setProperty("brief", true).send(queue, "expired");
        long start = System.currentTimeMillis();
        jms.createProducer().setDeliveryDelay(1500).send(queue, "late");
        assertEquals("late", next(jms.createConsumer(queue, "brief IS NULL")));
        assertTrue(System.currentTimeMillis() - start >= 1500);
        assertNull(jms.createConsumer(queue).receiveNoWait());
        jms.createProducer().setDeliveryDelay(600_000).send(queue, "much later");
        assertFalse(jms.createBrowser(queue).getEnumeration().hasMoreElements());
    }

    @Test
    void requestAndReplyWorkInBothDirectionsAcrossAChannel() throws Exception {
        try (Broker far = new Broker(folder, "QM2", "DEFINE QLOCAL(SERVICE)")) {
            connect(broker, far, "QM2");
            connect(far, broker, "QM1");
            TemporaryQueue replies = jms.createTemporaryQueue();
            TextMessage request = jms.createTextMessage("question");
            jms.createProducer().setJMSReplyTo(replies).send(jms.createQueue("queue://QM2/SERVICE"), request);
            far.run("", "work", "SERVICE", "--count", "1", "--", "sh", "-c",
                    "\"$KEELMQ\" --server unix:" + folder + "/QM2/keelmq.sock put \"$KEELMQ_REPLY_TO\" "
                            + "--correl-id \"$KEELMQ_SENDER_ID\" --content-type text/plain --body answer");
            String selector = "JMSCorrelationID = '" + request.getJMSMessageID() + "'";
            try (JMSConsumer consumer = jms.createConsumer(replies, selector)) {
                assertEquals("answer", next(consumer));
            }

            jms.createProducer().setJMSReplyTo(replies).send(jms.createQueue("SERVICE@QM2"), "from JMS");
            broker.run("", "put", "SERVICE@QM2", "--body", "from Rust", "--reply-to", "BACK");
            List<String> ids = new ArrayList<>();
            try (JMSContext service = far.connect(JMSContext.AUTO_ACKNOWLEDGE)) {
                JMSConsumer requests = service.createConsumer(service.createQueue("SERVICE"));
                for (int i = 0; i < 2; i++) {
                    Message asked = requests.receive();
                    ids.add(asked.getJMSMessageID());
                    service.createProducer().setJMSCorrelationID(asked.getJMSMessageID()).send(asked.getJMSReplyTo(), "yes");
                }
            }
            assertEquals(ids.get(0), jms.createConsumer(replies).receive().getJMSCorrelationID());
            String nativeId = ids.get(1).replace("ID:AMQP_BINARY:", "");
            assertEquals("yes\n", broker.run("", "get", "BACK", "--correl-id", nativeId, "--wait", "20s"));
        }
    }

    private static void connect(Broker from, Broker to, String name) throws Exception {
        to.mqsc("DEFINE CHANNEL(TO.%s) CHLTYPE(RCVR)".formatted(name));
        from.mqsc("""
                DEFINE QLOCAL(%1$s) USAGE(XMITQ)
                DEFINE CHANNEL(TO.%1$s) CHLTYPE(SDR) XMITQ(%1$s) CONNAME('%2$s')
                START CHANNEL(TO.%1$s)""".formatted(name, to.conname()));
    }
}
