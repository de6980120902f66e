package keelmq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.ConnectionFactory;
import jakarta.jms.Message;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.Test;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.EnableAutoConfiguration;
import org.springframework.context.annotation.Bean;
import org.springframework.context.annotation.Configuration;
import org.springframework.core.env.Environment;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.core.JmsTemplate;
import org.springframework.messaging.handler.annotation.SendTo;

class SpringTest extends WithBroker {
    @Configuration
    @EnableAutoConfiguration
    static class Shop {
        @Bean
        ConnectionFactory connectionFactory(Environment environment) {
            return new JmsConnectionFactory(environment.getProperty("url"));
        }

        @JmsListener(destination = "Q", concurrency = "3")
        @SendTo("DONE")
        String handle(String order) {
            if (order.equals("poison")) {
                throw new IllegalArgumentException("The order is malformed.");
            }
            return order + " done";
        }
    }

    @Test
    void aTransactedListenerHandlesOrdersAndItsPoisonReachesTheBackoutQueue() throws Exception {
        broker.mqsc("DEFINE QLOCAL(DONE)");
        String[] settings = {"--url=" + broker.url(), "--spring.jms.listener.session.transacted=true", "--spring.main.banner-mode=off"};
        try (var shop = SpringApplication.run(Shop.class, settings)) {
            JmsTemplate template = shop.getBean(JmsTemplate.class);
            template.convertAndSend("Q", "poison");
            template.convertAndSend("Q", "order");
            assertEquals("order done", template.receiveAndConvert("DONE"));
            Message poison = template.receive("BACK");
            assertEquals(4, poison.getIntProperty("JMSXDeliveryCount"));
            Message reply = template.sendAndReceive("Q", session -> session.createTextMessage("question"));
            assertEquals("question done", reply.getBody(String.class));
        }
        assertEquals(0, broker.depth("Q"));
    }
}
