import java.nio.charset.StandardCharsets;
import java.util.concurrent.TimeUnit;
import org.apache.pulsar.client.api.PulsarClient;

/** Takes a service URL, a topic and transactions. Each is "commit" or "abort", and a message a line. */
public class Transact {
  public static void main(String[] arguments) throws Exception {
    var builder = PulsarClient.builder().serviceUrl(arguments[0]).dnsLookupBind("127.0.0.1", 0);
    try (var client = builder.enableTransaction(true).build();
        var producer = client.newProducer().topic(arguments[1]).sendTimeout(0, TimeUnit.SECONDS).create()) {
      for (int each = 2; each < arguments.length; each++) {
        var lines = arguments[each].split("\n");
        var transaction = client.newTransaction().withTransactionTimeout(10, TimeUnit.MINUTES).build().get();
        for (int line = 1; line < lines.length; line++) {
          producer.newMessage(transaction).value(lines[line].getBytes(StandardCharsets.UTF_8)).send();
        }
        (lines[0].equals("commit") ? transaction.commit() : transaction.abort()).get();
      }
    }
  }
}
