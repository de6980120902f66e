package keelmq;

import static keelmq.Broker.assertHas;
import static keelmq.Broker.eventually;
import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.Connection;
import jakarta.jms.JMSException;
import jakarta.jms.Session;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Five transacted Java consumers, a Python producer, and a SIGKILL in the middle. */
class FlashSaleTest {
    private static final int ORDERS = 3000;
    private static final String POISON = "1000";

    @TempDir
    Path folder;

    @Test
    void everyConfirmedOrderIsCommittedOnceAndThePoisonIsOnTheBackoutQueue() throws Exception {
        String queues = "DEFINE QLOCAL(ORDERS) BOTHRESH(3) BOQNAME(BACK)\nDEFINE QLOCAL(BACK)\nDEFINE QLOCAL(DONE)";
        try (Broker broker = new Broker(folder, "QM1", queues)) {
            List<Connection> consumers = new ArrayList<>();
            for (int n = 0; n < 5; n++) {
                consumers.add(startConsumer(broker));
            }
            Process producer = new ProcessBuilder("python3", "-B", "../sale_producer.py", broker.url(), String.valueOf(ORDERS))
                    .redirectError(ProcessBuilder.Redirect.INHERIT)
                    .start();
            try {
                Set<String> confirmed = new HashSet<>();
                var lines = producer.inputReader();
                for (String line = lines.readLine(); line != null; line = lines.readLine()) {
                    if (confirmed.add(line) && confirmed.size() == ORDERS / 2) {
                        broker.crash();
                    }
                }
                assertEquals(0, producer.waitFor());
                assertEquals(ORDERS, confirmed.size());
                eventually(() -> broker.depth("ORDERS") == 0);

                confirmed.remove(POISON);
                assertEquals(confirmed.stream().sorted().toList(), broker.bodies("DONE").stream().sorted().toList());
                assertEquals(1, broker.depth("BACK"));
                assertHas(broker.run("", "browse", "BACK", "--json"), "\"order\":" + POISON, "BACKOUT_THRESHOLD_REACHED");
            } finally {
                producer.destroyForcibly();
                for (Connection consumer : consumers) {
                    consumer.close();
                }
            }
        }
    }

    private static Connection startConsumer(Broker broker) throws JMSException {
        Connection connection = new JmsConnectionFactory("failover:(" + broker.url() + ")").createConnection();
        Session session = connection.createSession(Session.SESSION_TRANSACTED);
        var done = session.createProducer(session.createQueue("DONE"));
        session.createConsumer(session.createQueue("ORDERS")).setMessageListener(message -> {
            try {
                String order = message.getStringProperty("order");
                done.send(session.createTextMessage(order));
                if (order.equals(POISON)) {
                    session.rollback();
                } else {
                    session.commit();
                }
            } catch (JMSException interrupted) {
                // The crash has ended the transaction. The order comes again unless its commit was synced.
            }
        });
        connection.start();
        return connection;
    }
}
