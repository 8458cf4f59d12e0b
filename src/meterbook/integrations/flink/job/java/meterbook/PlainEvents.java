package meterbook;

import com.fasterxml.jackson.core.JsonFactory;
import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.DateTimeException;
import java.time.Instant;
import java.time.LocalDateTime;
import java.time.ZoneOffset;
import java.util.HashMap;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Reads the messages that can mean only one thing. It rejects nothing: whatever it is not sure of,
 * it leaves to the books' own validation, with which a test compares it.
 */
final class PlainEvents {
  private static final JsonFactory JSON = new JsonFactory();
  private static final int LARGEST = 20_000;
  private static final int LONGEST_NAME = 256;
  private static final int LONGEST_ID = 1_024;
  private static final long EARLIEST = 946_684_800_000_000L;
  // An hour short of what the books allow, in case the clocks differ.
  private static final long FURTHEST_AHEAD = 23 * 3_600_000_000L;
  private static final Set<String> FIELDS =
      Set.of("id", "request_id", "customer", "type", "occurred_at");
  private static final Set<String> CLOUD_FIELDS =
      Set.of("specversion", "id", "source", "subject", "type", "time", "datacontenttype");
  private static final Set<String> NO_ID =
      Set.of("null", "none", "nil", "nan", "undefined", "na", "n/a");
  private static final Pattern RFC_3339 =
      Pattern.compile(
          "(20\\d\\d)-(\\d\\d)-(\\d\\d)T(\\d\\d):(\\d\\d):(\\d\\d)(?:\\.(\\d{1,9}))?"
              + "(Z|[+-](?:0\\d|1[0-4]):[0-5]\\d)");

  private PlainEvents() {}

  /** Fills in the message's event, and says whether it could. */
  static boolean read(byte[] value, long nowMicros, Message message) {
    if (value == null || value.length > LARGEST) {
      return false;
    }
    try {
      Map<String, String> fields = new HashMap<>();
      message.data = parse(value, fields);
      if (fields.containsKey("specversion")) {
        fromCloudEvent(fields, message);
      } else {
        fromFields(fields, message);
      }
      return message.occurredAt >= EARLIEST && message.occurredAt < nowMicros + FURTHEST_AHEAD;
    } catch (IOException | DateTimeException | NotPlain doubt) {
      return false;
    }
  }

  /** Gives the data, and puts the other fields in the map. */
  private static String parse(byte[] value, Map<String, String> fields) throws IOException {
    // Jackson's own decoding guesses the encoding, and lets some invalid UTF-8 through.
    var text = StandardCharsets.UTF_8.newDecoder().decode(ByteBuffer.wrap(value));
    String data = "{}";
    try (JsonParser parser = JSON.createParser(text.array(), 0, text.limit())) {
      NotPlain.unless(parser.nextToken() == JsonToken.START_OBJECT);
      while (parser.nextToken() == JsonToken.FIELD_NAME) {
        String name = parser.currentName();
        JsonToken token = parser.nextToken();
        if (name.equals("data")) {
          NotPlain.unless(token == JsonToken.START_OBJECT);
          data = StoredJson.of(parser);
        } else {
          boolean isEpoch = token == JsonToken.VALUE_NUMBER_INT && name.equals("occurred_at");
          NotPlain.unless(token == JsonToken.VALUE_STRING || isEpoch);
          fields.put(name, parser.getText());
        }
      }
      NotPlain.unless(parser.nextToken() == null);
    }
    return data;
  }

  private static void fromFields(Map<String, String> fields, Message message) {
    NotPlain.unless(FIELDS.containsAll(fields.keySet()));
    message.customer = name(fields.get("customer"), LONGEST_NAME);
    message.type = name(fields.get("type"), LONGEST_NAME);
    message.occurredAt = micros(fields.get("occurred_at"));
    if (fields.containsKey("request_id")) {
      message.requestId = id(fields.get("request_id"));
    }
    message.id =
        message.requestId == null || fields.containsKey("id")
            ? id(fields.get("id"))
            : timeOf(message.occurredAt) + "|" + message.requestId;
  }

  private static void fromCloudEvent(Map<String, String> fields, Message message) {
    NotPlain.unless(CLOUD_FIELDS.containsAll(fields.keySet()));
    String source = name(fields.get("source"), LONGEST_ID);
    message.id = id(escaped(source) + "|" + escaped(name(fields.get("id"), LONGEST_ID)));
    message.customer = name(fields.get("subject"), LONGEST_NAME);
    message.type = name(fields.get("type"), LONGEST_NAME);
    message.occurredAt = micros(fields.get("time"));
    message.extensions = "";
  }

  private static String escaped(String part) {
    return part.replace("\\", "\\\\").replace("|", "\\|");
  }

  /** A plus may be a number that a spreadsheet has rounded, and a backslash a database's null. */
  private static String name(String text, int longest) {
    NotPlain.unless(text != null && !text.isEmpty() && text.length() <= longest);
    NotPlain.unless(" \\#".indexOf(text.charAt(0)) < 0 && !text.endsWith(" "));
    for (int at = 0; at < text.length(); at++) {
      char letter = text.charAt(at);
      NotPlain.unless(letter >= ' ' && letter <= '~');
      NotPlain.unless(letter != '+' || !Character.isDigit(text.charAt(0)));
    }
    return text;
  }

  private static String id(String text) {
    String id = name(text, LONGEST_ID);
    NotPlain.unless(id.length() > 9 || !NO_ID.contains(id.toLowerCase(Locale.ROOT)));
    return id;
  }

  private static long micros(String text) {
    NotPlain.unless(text != null);
    Matcher time = RFC_3339.matcher(text);
    if (!time.matches()) {
      NotPlain.unless(text.matches("1\\d{9}(\\d{3})?"));
      return Long.parseLong(text) * (text.length() == 10 ? 1_000_000 : 1_000);
    }
    int[] parts = new int[6];
    for (int part = 0; part < parts.length; part++) {
      parts[part] = Integer.parseInt(text, time.start(part + 1), time.end(part + 1), 10);
    }
    long seconds =
        LocalDateTime.of(parts[0], parts[1], parts[2], parts[3], parts[4], parts[5])
            .toEpochSecond(ZoneOffset.of(time.group(8)));
    String fraction = time.group(7) == null ? "" : time.group(7);
    return seconds * 1_000_000 + Integer.parseInt(fraction + "000000", 0, 6, 10);
  }

  /** As Python writes a time: with six digits of a fraction, or with none. */
  private static String timeOf(long micros) {
    String seconds = Instant.ofEpochSecond(micros / 1_000_000).toString();
    long fraction = micros % 1_000_000;
    String digits = Long.toString(1_000_000 + fraction).substring(1);
    return fraction == 0 ? seconds : seconds.replace("Z", "." + digits + "Z");
  }
}
