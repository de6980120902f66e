package keelmq;

import static keelmq.Broker.assertHas;
import static keelmq.Broker.eventually;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.Connection;
import jakarta.jms.DeliveryMode;
import jakarta.jms.InvalidClientIDException;
import jakarta.jms.InvalidDestinationRuntimeException;
import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.JMSRuntimeException;
import jakarta.jms.JMSSecurityException;
import jakarta.jms.Message;
import jakarta.jms.Queue;
import jakarta.jms.QueueBrowser;
import jakarta.jms.ResourceAllocationRuntimeException;
import jakarta.jms.TemporaryQueue;
import jakarta.jms.TransactionRolledBackRuntimeException;
import java.util.List;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.stream.IntStream;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.Test;

class QueuesTest extends WithBroker {
    @Test
    void aBrowserShowsWhatMatchesAndTakesNothing() throws Exception {
        for (int n = 0; n < 1500; n++) {
            jms.createProducer().setDeliveryMode(DeliveryMode.NON_PERSISTENT).setProperty("n", n).send(queue, "x");
        }
        assertEquals(1500, count(jms.createBrowser(queue)));
        assertEquals(2, count(jms.createBrowser(queue, "n = 3 OR n = 1499")));
        assertEquals(1500, broker.depth("Q"));
    }

    private static int count(QueueBrowser browser) throws JMSException {
        int count = 0;
        for (var messages = browser.getEnumeration(); messages.hasMoreElements(); messages.nextElement()) {
            count++;
        }
        return count;
    }

    @Test
    void aConsumerThatClosesReturnsWhatItFetchedAheadUncounted() throws Exception {
        send("a", "b", "c", "d", "e");
        for (String expected : List.of("a", "b", "c", "d", "e")) {
            try (JMSConsumer consumer = jms.createConsumer(queue)) {
                Message got = consumer.receiveNoWait();
                assertEquals(expected, got.getBody(String.class));
                assertFalse(got.getJMSRedelivered());
            }
        }
        assertNull(jms.createConsumer(queue).receiveNoWait());
    }

    @Test
    void aConsumerWithoutPrefetchGetsEachMessage() {
        send("a", "b");
        try (JMSContext single = new JmsConnectionFactory(broker.url() + "?jms.prefetchPolicy.all=0").createContext()) {
            JMSConsumer consumer = single.createConsumer(queue);
            assertEquals("a", next(consumer));
            assertEquals("b", consumer.receiveBodyNoWait(String.class));
            assertNull(consumer.receive(10));
        }
    }

    @Test
    void aPresettledConsumerGetsEachMessageOnce() throws Exception {
        send("a", "b");
        String url = broker.url() + "?jms.presettlePolicy.presettleAll=true";
        try (JMSContext settled = new JmsConnectionFactory(url).createContext()) {
            JMSConsumer consumer = settled.createConsumer(queue);
            assertEquals("a", consumer.receiveBodyNoWait(String.class));
            assertEquals("b", next(consumer));
            assertNull(consumer.receiveNoWait());
        }
        assertEquals(0, broker.depth("Q"));
    }

    @Test
    void aBatchThatIsAcknowledgedAtItsEndArrivesWhole() throws Exception {
        send(IntStream.range(0, 30).mapToObj(String::valueOf).toArray(String[]::new));
        try (JMSContext batch = broker.connect(JMSContext.CLIENT_ACKNOWLEDGE)) {
            JMSConsumer consumer = batch.createConsumer(queue);
            for (int n = 0; n < 30; n++) {
                assertEquals(String.valueOf(n), consumer.receiveBody(String.class));
            }
            batch.acknowledge();
        }
        assertEquals(0, broker.depth("Q"));
    }

    @Test
    void aListenerThatKeepsThrowingNeitherSpinsNorBlocksTheQueue() throws Exception {
        send("poison", "a", "b", "c");
        AtomicInteger attempts = new AtomicInteger();
        CountDownLatch others = new CountDownLatch(3);
        try (JMSContext listening = broker.connect(JMSContext.AUTO_ACKNOWLEDGE)) {
            listening.createConsumer(queue).setMessageListener(message -> {
                if (bodyOf(message).equals("poison")) {
                    attempts.incrementAndGet();
                    throw new IllegalStateException("It cannot be handled.");
                }
                others.countDown();
            });
            others.await();
            eventually(() -> broker.run("", "browse", "Q", "--json").contains("\"standing\":\"delayed\""));
        }
        assertTrue(attempts.get() < 30, attempts + " attempts");
        assertEquals(List.of("poison"), broker.bodies("Q"));
    }

    @Test
    void aMessageThatIsRecoveredTooOftenReachesTheBackoutQueue() throws Exception {
        send("poison", "next");
        String url = broker.url() + "?jms.redeliveryPolicy.maxRedeliveries=2";
        try (JMSContext recovering = new JmsConnectionFactory(url).createContext(JMSContext.CLIENT_ACKNOWLEDGE)) {
            JMSConsumer consumer = recovering.createConsumer(queue);
            for (int attempt = 0; attempt < 3; attempt++) {
                assertEquals("poison", next(consumer));
                recovering.recover();
            }
            assertEquals("next", next(consumer));
        }
        assertEquals("poison", next(jms.createConsumer(jms.createQueue("BACK"))));
    }

    @Test
    void anOptionAfterANameIsRefused() {
        var refusal = assertThrows(InvalidDestinationRuntimeException.class,
                () -> jms.createProducer().send(jms.createTopic("topic://sales?targetClient=1"), "x"));
        assertHas(refusal.getMessage(), "takes no options");
    }

    private static String bodyOf(Message message) {
        try {
            return message.getBody(String.class);
        } catch (JMSException error) {
            throw new AssertionError(error);
        }
    }

    @Test
    void aTransactionIsAllOrNothingAndItsRollbacksReachTheThreshold() throws Exception {
        send("poison", "good");
        try (JMSContext unit = broker.connect(JMSContext.SESSION_TRANSACTED)) {
            JMSConsumer consumer = unit.createConsumer(queue);
            for (int attempt = 1; attempt <= 3; attempt++) {
                Message got = consumer.receive();
                assertEquals("poison", bodyOf(got));
                assertEquals(attempt, got.getIntProperty("JMSXDeliveryCount"));
                unit.createProducer().send(unit.createQueue("BACK"), "never seen");
                unit.rollback();
            }
            assertFalse(consumer.receive().getJMSRedelivered());
            unit.createProducer().send(queue, "result");
            unit.commit();
        }
        assertEquals(List.of("result"), broker.bodies("Q"));
        assertEquals(1, broker.depth("BACK"));
        assertEquals("poison", next(jms.createConsumer(jms.createQueue("BACK"))));
    }

    @Test
    void aTransactionWithARefusedSendDoesNotCommit() throws Exception {
        broker.mqsc("ALTER QLOCAL(Q) MAXDEPTH(1)");
        try (JMSContext unit = broker.connect(JMSContext.SESSION_TRANSACTED)) {
            unit.createProducer().send(queue, "fits").send(queue, "does not");
            assertHas(assertThrows(TransactionRolledBackRuntimeException.class, unit::commit).getMessage(), "MAXDEPTH(1)");
            unit.createProducer().send(queue, "next");
            unit.commit();
        }
        assertEquals(List.of("next"), broker.bodies("Q"));
    }

    @Test
    void oneTransactionGetsAWholeGroupInOrderAlsoAfterARollback() throws Exception {
        for (String body : List.of("1", "2", "3")) {
            jms.createProducer().setProperty("JMSXGroupID", "order").send(queue, body);
        }
        try (JMSContext unit = broker.connect(JMSContext.SESSION_TRANSACTED)) {
            JMSConsumer consumer = unit.createConsumer(queue);
            assertEquals(List.of("1", "2"), List.of(next(consumer), next(consumer)));
            unit.rollback();
            assertEquals(List.of("1", "2", "3"), List.of(next(consumer), next(consumer), next(consumer)));
            unit.commit();
        }
        assertEquals(0, broker.depth("Q"));
    }

    @Test
    void refusalsAreTheExceptionsThatJmsHasForThemWithTheRemedy() throws Exception {
        Queue missing = jms.createQueue("MISSING");
        assertHas(assertThrows(InvalidDestinationRuntimeException.class, () -> jms.createConsumer(missing)).getMessage(), "2085");
        assertThrows(InvalidDestinationRuntimeException.class, () -> jms.createProducer().send(missing, "x"));
        assertHas(assertThrows(JMSRuntimeException.class, () -> jms.createConsumer(queue, "JMSXDeliveryCount > 1")).getMessage(),
                "character 1");
        broker.mqsc("ALTER QLOCAL(Q) MAXDEPTH(1)");
        send("fits");
        assertHas(assertThrows(ResourceAllocationRuntimeException.class, () -> send("x")).getMessage(), "ALTER QLOCAL(Q) MAXDEPTH");

        broker.run("right password\n", "user", "add", "ann");
        JmsConnectionFactory factory = new JmsConnectionFactory(broker.url());
        assertThrows(JMSSecurityException.class, () -> factory.createConnection("ann", "wrong"));
        try (Connection first = factory.createConnection("ann", "right password"); Connection second = factory.createConnection()) {
            first.setClientID("billing");
            assertThrows(InvalidClientIDException.class, () -> second.setClientID("billing"));
            assertHas(broker.mqsc("DISPLAY CONN(*) ALL"), "AMQP billing", "USERID(ann)");
        }
    }

    @Test
    void aTemporaryQueueEndsWithItsConnection() throws Exception {
        String name;
        try (JMSContext owner = broker.connect(JMSContext.AUTO_ACKNOWLEDGE)) {
            TemporaryQueue temporary = owner.createTemporaryQueue();
            name = temporary.getQueueName();
            jms.createProducer().send(temporary, "durable by default");
            assertEquals("durable by default", next(owner.createConsumer(temporary)));
        }
        assertThrows(InvalidDestinationRuntimeException.class, () -> jms.createConsumer(jms.createQueue(name)));
    }
}
