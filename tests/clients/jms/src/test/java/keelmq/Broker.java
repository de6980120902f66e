package keelmq;

import static java.nio.charset.StandardCharsets.UTF_8;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import jakarta.jms.JMSContext;
import java.io.IOException;
import java.lang.ProcessBuilder.Redirect;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Callable;
import org.apache.qpid.jms.JmsConnectionFactory;

/** A broker as a child process, on a free port. */
final class Broker implements AutoCloseable {
    private static final String BINARY = System.getenv("KEELMQ");
    private final Path folder;
    private final String name;
    private Process process;
    private String address = "127.0.0.1:0";

    Broker(Path parent, String name, String mqsc) throws Exception {
        this.folder = parent;
        this.name = name;
        start();
        mqsc(mqsc);
    }

    private void start() throws IOException {
        process = new ProcessBuilder(BINARY, "serve", "--name", name, "--data", data(), "--listen", address)
                .redirectError(Redirect.appendTo(folder.resolve(name + ".log").toFile()))
                .start();
        String ready = process.inputReader().readLine();
        address = ready.substring(ready.lastIndexOf(' ') + 1);
    }

    private String data() {
        return folder.resolve(name).toString();
    }

    /** Sends SIGKILL, and starts the broker again on the same port. */
    void crash() throws IOException {
        close();
        start();
    }

    String url() {
        return "amqp://" + address;
    }

    String conname() {
        return address.replace(':', '(') + ")";
    }

    JMSContext connect(int sessionMode) {
        return new JmsConnectionFactory(url()).createContext(sessionMode);
    }

    JMSContext connectAs(String clientId) {
        return new JmsConnectionFactory(url() + "?jms.clientID=" + clientId).createContext();
    }

    /** Runs the command line as an administrator, and returns what it printed. */
    String run(String input, String... arguments) throws Exception {
        List<String> command = new ArrayList<>(List.of(BINARY, "--server", "unix:" + data() + "/keelmq.sock"));
        command.addAll(List.of(arguments));
        Process child = new ProcessBuilder(command).redirectErrorStream(true).start();
        try (var stdin = child.getOutputStream()) {
            stdin.write(input.getBytes(UTF_8));
        }
        String output = new String(child.getInputStream().readAllBytes(), UTF_8);
        assertEquals(0, child.waitFor(), output);
        return output;
    }

    String mqsc(String script) throws Exception {
        return run(script, "mqsc");
    }

    List<String> bodies(String queue) throws Exception {
        return run("", "browse", queue).lines().toList();
    }

    int depth(String queue) throws Exception {
        String shown = mqsc("DISPLAY QLOCAL(" + queue + ") CURDEPTH");
        return Integer.parseInt(shown.replaceAll("(?s).*CURDEPTH\\((\\d+)\\).*", "$1"));
    }

    /** The test's time limit ends the wait. */
    static void eventually(Callable<Boolean> condition) throws Exception {
        while (!condition.call()) {
            Thread.sleep(20);
        }
    }

    static void assertHas(String text, String... parts) {
        for (String part : parts) {
            assertTrue(text.contains(part), part + " is not in: " + text);
        }
    }

    @Override
    public void close() {
        process.destroyForcibly().onExit().join();
    }
}
