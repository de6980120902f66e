package orders;

import jakarta.jms.ConnectionFactory;
import java.util.concurrent.CountDownLatch;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.springframework.beans.factory.annotation.Value;
import org.springframework.boot.SpringApplication;
import org.springframework.boot.autoconfigure.SpringBootApplication;
import org.springframework.context.annotation.Bean;
import org.springframework.jms.annotation.JmsListener;
import org.springframework.jms.connection.CachingConnectionFactory;
import org.springframework.jms.core.JmsTemplate;

/** Sends one order, and handles it in a transaction. Run it with `mvn -q spring-boot:run`. */
@SpringBootApplication
public class Orders {
    private static final CountDownLatch HANDLED = new CountDownLatch(1);

    /** This bean is all that differs from an application for IBM MQ. */
    @Bean
    ConnectionFactory connectionFactory(@Value("${AMQP_URL:amqp://localhost:1414}") String url) {
        var factory = new CachingConnectionFactory(new JmsConnectionFactory(url));
        // A cached consumer would keep the messages that it has fetched ahead.
        factory.setCacheConsumers(false);
        return factory;
    }

    /** Spring Boot commits when this returns, and rolls back if it throws. */
    @JmsListener(destination = "ORDERS", selector = "amount > 100")
    void handle(String order) {
        System.out.println("Handled " + order);
        HANDLED.countDown();
    }

    public static void main(String[] args) throws InterruptedException {
        try (var context = SpringApplication.run(Orders.class, args)) {
            // This returns once the order is on the broker's disk.
            context.getBean(JmsTemplate.class).convertAndSend("ORDERS", "order 17", message -> {
                message.setIntProperty("amount", 120);
                return message;
            });
            HANDLED.await();
        }
    }
}
