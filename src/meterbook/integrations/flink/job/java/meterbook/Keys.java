package meterbook;

import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import org.apache.flink.api.java.functions.KeySelector;
import org.apache.flink.api.java.tuple.Tuple2;

/** An event's two keys, each as 128 bits. Saved state depends on how they are made. */
enum Keys implements KeySelector<Message, Tuple2<Long, Long>> {
  ID,
  /** A request at an instant; or, for an event that came by Orb's call, its id among all types. */
  REQUEST;

  private static final ThreadLocal<MessageDigest> SHA_256 = ThreadLocal.withInitial(Keys::sha256);

  boolean isOf(Message message) {
    boolean hasSecond = message.requestId != null || "orb".equals(message.vendor);
    return message.outcome != Outcome.UNREAD && (this == ID || hasSecond);
  }

  /** A message with no such key gets one that only spreads it among the subtasks. */
  Message putIn(Message message) {
    ByteBuffer digest = digest(isOf(message) ? textOf(message) : Long.toString(message.offset));
    message.keyHigh = digest.getLong();
    message.keyLow = digest.getLong();
    return message;
  }

  private String textOf(Message event) {
    if (this == ID) {
      return String.join("\0", event.customer, event.type, event.id);
    }
    if ("orb".equals(event.vendor)) {
      return String.join("\0", event.customer, event.id);
    }
    String time = Long.toString(event.occurredAt);
    return String.join("\0", event.customer, event.type, time, event.requestId);
  }

  @Override
  public Tuple2<Long, Long> getKey(Message message) {
    return Tuple2.of(message.keyHigh, message.keyLow);
  }

  static long fingerprint(Message event) {
    return digest(event.data).getLong();
  }

  private static ByteBuffer digest(String text) {
    return ByteBuffer.wrap(SHA_256.get().digest(text.getBytes(StandardCharsets.UTF_8)));
  }

  private static MessageDigest sha256() {
    try {
      return MessageDigest.getInstance("SHA-256");
    } catch (NoSuchAlgorithmException impossible) {
      throw new IllegalStateException(impossible);
    }
  }
}
