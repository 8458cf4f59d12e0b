package meterbook;

/** One Kafka message, on its way to being one row of the archive. Flink needs public fields. */
public class Message {
  public String topic;
  public int partition;
  public long offset;
  public long timestamp;
  public Outcome outcome;

  // The event, unless the message is unread.
  public String customer;
  public String type;
  public long occurredAt;
  public String id;
  public String requestId;
  public String data;

  // What the books said of an event that they passed on.
  public String sender;
  public String source;
  public String vendor;
  public String extensions;
  public boolean stamped;
  public boolean attributed;

  /** The time of the event that first had one of its keys; 0 if there was none. */
  public long firstAt;

  // An unread message, as it came.
  public byte[] value;
  public String headers;

  /** The key by which it is now being looked up. */
  public long keyHigh;

  public long keyLow;
  public long fingerprint;
}
