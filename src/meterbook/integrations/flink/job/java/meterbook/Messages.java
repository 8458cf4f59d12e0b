package meterbook;

import com.fasterxml.jackson.annotation.JsonProperty;
import com.fasterxml.jackson.databind.ObjectMapper;
import java.io.IOException;
import java.util.ArrayList;
import java.util.List;
import org.apache.flink.api.common.typeinfo.TypeInformation;
import org.apache.flink.connector.kafka.source.reader.deserializer.KafkaRecordDeserializationSchema;
import org.apache.flink.util.Collector;
import org.apache.kafka.clients.consumer.ConsumerRecord;
import org.apache.kafka.common.header.Header;

/** Makes one message of each Kafka record, whatever it holds. */
final class Messages implements KafkaRecordDeserializationSchema<Message> {
  private static final long serialVersionUID = 1;
  private static final ObjectMapper JSON = new ObjectMapper();

  /** An event as `passing_on.py` describes it. */
  record Relayed(
      String customer,
      String type,
      @JsonProperty("occurred_at") long occurredAt,
      String id,
      @JsonProperty("request_id") String requestId,
      String data,
      String sender,
      String source,
      String vendor,
      String extensions,
      boolean stamped,
      boolean attributed,
      boolean known) {}

  private final String relay;

  Messages(String relay) {
    this.relay = relay;
  }

  @Override
  public void deserialize(ConsumerRecord<byte[], byte[]> record, Collector<Message> out)
      throws IOException {
    Message message = record.topic().equals(relay) ? relayed(record) : plain(record);
    if (message == null) {
      message = unread(record);
    } else {
      message.fingerprint = Keys.fingerprint(message);
    }
    message.topic = record.topic();
    message.partition = record.partition();
    message.offset = record.offset();
    message.timestamp = record.timestamp();
    out.collect(message);
  }

  private static Message plain(ConsumerRecord<byte[], byte[]> record) {
    for (Header header : record.headers()) {
      if (header.key().equals("ce_specversion") || header.key().equals("__value_schema_id")) {
        return null;
      }
    }
    Message message = new Message();
    long now = System.currentTimeMillis() * 1_000;
    return PlainEvents.read(record.value(), now, message) ? message : null;
  }

  private static Message relayed(ConsumerRecord<byte[], byte[]> record) {
    Relayed event;
    try {
      event = record.value() == null ? null : JSON.readValue(record.value(), Relayed.class);
    } catch (IOException stray) {
      return null;
    }
    if (event == null || event.id() == null || event.data() == null) {
      return null;
    }
    Message message = new Message();
    message.customer = event.customer();
    message.type = event.type();
    message.occurredAt = event.occurredAt();
    message.id = event.id();
    message.requestId = event.requestId();
    message.data = event.data();
    message.sender = event.sender();
    message.source = event.source();
    message.vendor = event.vendor();
    message.extensions = event.extensions();
    message.stamped = event.stamped();
    message.attributed = event.attributed();
    message.outcome = event.known() ? Outcome.KNOWN : null;
    return message;
  }

  private static Message unread(ConsumerRecord<byte[], byte[]> record) throws IOException {
    List<Object[]> headers = new ArrayList<>();
    record.headers().forEach(header -> headers.add(new Object[] {header.key(), header.value()}));
    Message message = new Message();
    message.outcome = Outcome.UNREAD;
    message.value = record.value();
    message.headers = JSON.writeValueAsString(headers);
    return message;
  }

  @Override
  public TypeInformation<Message> getProducedType() {
    return TypeInformation.of(Message.class);
  }
}
