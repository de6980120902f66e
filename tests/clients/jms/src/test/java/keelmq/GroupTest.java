package keelmq;

import static org.junit.jupiter.api.Assertions.assertEquals;

import jakarta.jms.JMSConsumer;
import jakarta.jms.JMSContext;
import jakarta.jms.Queue;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.qpid.jms.JmsConnectionFactory;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.io.TempDir;

/** Qpid JMS follows the leader of a group with the failover URL from the documentation. */
class GroupTest {
    private static final String BINARY = System.getenv("KEELMQ");

    @TempDir
    Path folder;

    private final List<Process> members = new ArrayList<>();
    private final List<String> addresses = new ArrayList<>();

    private String run(String... arguments) throws Exception {
        List<String> command = new ArrayList<>(List.of(BINARY));
        command.addAll(List.of(arguments));
        Process child = new ProcessBuilder(command).redirectErrorStream(true).start();
        String output = new String(child.getInputStream().readAllBytes());
        assertEquals(0, child.waitFor(), output);
        return output;
    }

    private static int freePort() throws IOException {
        try (ServerSocket socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
            return socket.getLocalPort();
        }
    }

    private void startMembers() throws Exception {
        String key = folder.resolve("group.pem").toString();
        run("group", "key", key);
        String script = Files.writeString(folder.resolve("start.mqsc"), "DEFINE QLOCAL(Q)").toString();
        String list = "mq-0=127.0.0.1:%d,mq-1=127.0.0.1:%d,mq-2=127.0.0.1:%d".formatted(freePort(), freePort(), freePort());
        for (String name : List.of("mq-0", "mq-1", "mq-2")) {
            Process member = new ProcessBuilder(BINARY, "serve", "--member", name, "--members", list, "--group-key", key,
                            "--mqsc", script, "--listen", "127.0.0.1:0", "--data", folder.resolve(name).toString())
                    .redirectError(Redirect.appendTo(folder.resolve(name + ".log").toFile()))
                    .start();
            members.add(member);
            String ready = member.inputReader().readLine();
            addresses.add(ready.substring(ready.lastIndexOf(' ') + 1));
        }
    }

    private void switchTo(String name) throws Exception {
        String servers = String.join(",", addresses);
        Broker.eventually(() -> !run("group", "status", "--json", "--server", servers).contains("\"in_sync\":false"));
        run("group", "switch", name, "--server", servers);
    }

    @AfterEach
    void stop() {
        members.forEach(member -> member.destroyForcibly().onExit().join());
    }

    @Test
    void sendsAndReceivesGoOnThroughASwitchAndAKillOfTheLeader() throws Exception {
        startMembers();
        switchTo("mq-2");
        String url = "failover:(amqp://" + String.join(",amqp://", addresses) + ")?failover.nested.amqp.idleTimeout=5000";
        try (JMSContext jms = new JmsConnectionFactory(url).createContext()) {
            Queue queue = jms.createQueue("Q");
            JMSConsumer consumer = jms.createConsumer(queue, "early = TRUE");
            for (int number = 0; number < 90; number++) {
                if (number == 30) {
                    switchTo("mq-1");
                } else if (number == 60) {
                    members.get(1).destroyForcibly();
                }
                jms.createProducer().setProperty("keelmq_dedup_id", "order-" + number).send(queue, "order " + number);
            }
            // This consumer was made before both changes of the leader.
            jms.createProducer().setProperty("early", true).send(queue, "last");
            assertEquals("last", WithBroker.next(consumer));

            JMSConsumer rest = jms.createConsumer(queue);
            for (int number = 0; number < 90; number++) {
                assertEquals("order " + number, WithBroker.next(rest));
            }
        }
    }
}
