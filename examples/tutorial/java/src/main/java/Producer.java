import jakarta.jms.JMSContext;
import org.apache.qpid.jms.JmsConnectionFactory;

/** Puts one order for each argument. */
public final class Producer {
    public static void main(String[] products) {
        var server = System.getenv().getOrDefault("KEELMQ_SERVER", "localhost:1414");
        try (JMSContext context = new JmsConnectionFactory("amqp://" + server).createContext()) {
            var orders = context.createQueue("ORDERS");
            for (var product : products) {
                // The order is on disk when `send` returns.
                context.createProducer().send(orders, product);
                System.out.println("Ordered " + product);
            }
        }
    }
}
