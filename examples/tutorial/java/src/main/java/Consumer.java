import jakarta.jms.JMSContext;
import jakarta.jms.JMSException;
import jakarta.jms.Message;
import java.nio.charset.StandardCharsets;
import java.util.List;
import org.apache.qpid.jms.JmsConnectionFactory;

/** Ships the orders for the products that its arguments name, and fails on any other. */
public final class Consumer {
    public static void main(String[] inStock) throws JMSException {
        var server = System.getenv().getOrDefault("KEELMQ_SERVER", "localhost:1414");
        var factory = new JmsConnectionFactory("amqp://" + server);
        try (JMSContext context = factory.createContext(JMSContext.SESSION_TRANSACTED)) {
            var orders = context.createConsumer(context.createQueue("ORDERS"));
            for (Message order; (order = orders.receive(2000)) != null; ) {
                // A body that was sent without a content type arrives as bytes.
                var product = order.isBodyAssignableTo(String.class)
                        ? order.getBody(String.class)
                        : new String(order.getBody(byte[].class), StandardCharsets.UTF_8);
                if (List.of(inStock).contains(product)) {
                    System.out.println("Shipped " + product);
                    context.commit();
                } else {
                    System.out.println("Cannot ship " + product);
                    context.rollback();
                }
            }
        }
    }
}
