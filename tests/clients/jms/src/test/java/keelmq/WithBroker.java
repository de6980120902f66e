package keelmq;

import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.Queue;
import java.nio.file.Path;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.io.TempDir;

/** Gives each test a broker, a connection, and a queue whose failed messages go to BACK. */
abstract class WithBroker {
    @TempDir
    Path folder;

    Broker broker;
    JMSContext jms;
    Queue queue;

    @BeforeEach
    void start() throws Exception {
        broker = new Broker(folder, "QM1", "DEFINE QLOCAL(Q) BOTHRESH(3) BOQNAME(BACK)\nDEFINE QLOCAL(BACK)");
        jms = broker.connect(JMSContext.AUTO_ACKNOWLEDGE);
        queue = jms.createQueue("Q");
    }

    @AfterEach
    void stop() {
        try {
            jms.close();
        } finally {
            broker.close();
        }
    }

    void send(String... bodies) {
        for (String body : bodies) {
            jms.createProducer().send(queue, body);
        }
    }

    static String next(JMSConsumer consumer) {
        return consumer.receiveBody(String.class, 20_000);
    }
}
