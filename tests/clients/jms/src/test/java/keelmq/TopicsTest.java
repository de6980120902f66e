package keelmq;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertFalse;
import static org.junit.jupiter.api.Assertions.assertNull;
import static org.junit.jupiter.api.Assertions.assertThrows;

import jakarta.jms.InvalidDestinationRuntimeException;
import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.JMSRuntimeException;
import jakarta.jms.Message;
import jakarta.jms.Topic;
import java.util.List;
import java.util.Set;
import org.junit.jupiter.api.Test;

class TopicsTest extends WithBroker {
    private Topic prices() {
        return jms.createTopic("prices/apples");
    }

    private void publish(int price) {
        jms.createProducer().setProperty("price", price).send(prices(), String.valueOf(price));
    }

    @Test
    void aDurableSubscriptionKeepsWhatMatchesUntilItIsChangedOrEnded() throws Exception {
        try (JMSContext audit = broker.connectAs("audit")) {
            audit.createDurableConsumer(prices(), "dear", "price > 10", false);
        }
        publish(5);
        publish(50);
        publish(60);
        jms.close();
        broker.crash();
        jms = broker.connectAs("audit");
        try (JMSConsumer resumed = jms.createDurableConsumer(prices(), "dear", "price > 10", false)) {
            Message got = resumed.receive();
            assertEquals(List.of("50", prices()), List.of(got.getBody(String.class), got.getJMSDestination()));
        }
        try (JMSConsumer replaced = jms.createDurableConsumer(prices(), "dear", "price > 20", false)) {
            assertNull(replaced.receiveNoWait());
        }
        jms.unsubscribe("dear");
        assertThrows(InvalidDestinationRuntimeException.class, () -> jms.unsubscribe("dear"));
    }

    @Test
    void theConsumersOfASharedSubscriptionGetEachPublicationOnce() throws Exception {
        try (JMSContext other = broker.connect(JMSContext.AUTO_ACKNOWLEDGE)) {
            List<JMSConsumer> consumers = List.of(
                    jms.createSharedConsumer(prices(), "brief"), other.createSharedConsumer(prices(), "brief"),
                    jms.createSharedDurableConsumer(prices(), "kept"), other.createSharedDurableConsumer(prices(), "kept"));
            publish(1);
            publish(2);
            assertEquals(Set.of("1", "2"), Set.of(next(consumers.get(0)), next(consumers.get(1))));
            assertEquals(Set.of("1", "2"), Set.of(next(consumers.get(2)), next(consumers.get(3))));
            consumers.get(0).close();
            consumers.get(2).close();
            publish(3);
            assertEquals("3", next(consumers.get(1)));
            assertThrows(JMSRuntimeException.class, () -> jms.unsubscribe("kept"));
        }
        jms.unsubscribe("kept");
        assertFalse(broker.mqsc("DISPLAY SUB(*)").contains("AMQP"));
    }

    @Test
    void noLocalLeavesOutTheConnectionsOwnPublications() throws Exception {
        JMSConsumer consumer = jms.createConsumer(jms.createTopic("prices/#"), null, true);
        publish(1);
        broker.run("", "publish", "prices/pears", "--body", "2", "--content-type", "text/plain");
        Message got = consumer.receive();
        assertEquals(List.of("2", jms.createTopic("prices/pears")), List.of(got.getBody(String.class), got.getJMSDestination()));
        assertNull(consumer.receiveNoWait());
    }

    @Test
    void aTemporaryTopicTakesReplies() throws Exception {
        Topic replies = jms.createTemporaryTopic();
        JMSConsumer consumer = jms.createConsumer(replies);
        jms.createProducer().setJMSReplyTo(replies).send(queue, "question");
        try (JMSContext service = broker.connect(JMSContext.SESSION_TRANSACTED)) {
            service.createProducer().send(service.createConsumer(queue).receive().getJMSReplyTo(), "answer");
            service.commit();
        }
        assertEquals("answer", next(consumer));
    }
}
