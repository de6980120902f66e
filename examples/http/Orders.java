import java.io.IOException;
import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpResponse;

/** Puts an order, and works through the queue under leases. Usage: java Orders.java http://localhost:9443 */
public final class Orders {
  private static final HttpClient CLIENT = HttpClient.newHttpClient();

  private Orders() {}

  private static HttpResponse<String> post(String url, String body) throws IOException, InterruptedException {
    HttpRequest request =
        HttpRequest.newBuilder(URI.create(url))
            .header("ibm-mq-rest-csrf-token", "any")
            .header("Content-Type", "text/plain;charset=utf-8")
            .POST(HttpRequest.BodyPublishers.ofString(body))
            .build();
    HttpResponse<String> response = CLIENT.send(request, HttpResponse.BodyHandlers.ofString());
    if (response.statusCode() >= 400) {
      throw new IOException(response.body());
    }
    return response;
  }

  public static void main(String[] arguments) throws IOException, InterruptedException {
    String broker = arguments[0];
    post(broker + "/ibmmq/rest/v3/messaging/qmgr/QM1/queue/ORDERS/message", "order 17");

    while (true) {
      HttpResponse<String> taken = post(broker + "/keelmq/v1/queues/ORDERS/leases?wait=100", "");
      if (taken.statusCode() == 204) {
        return;
      }
      // If this program dies here, the order comes again when its lease ends.
      System.out.println("Handled " + taken.body());
      post(broker + "/keelmq/v1/leases/" + taken.headers().firstValue("keelmq-lease").orElseThrow() + "/ack", "");
    }
  }
}
