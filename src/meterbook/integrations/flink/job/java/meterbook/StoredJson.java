package meterbook;

import com.fasterxml.jackson.core.JsonParser;
import com.fasterxml.jackson.core.JsonToken;
import com.fasterxml.jackson.core.io.JsonStringEncoder;
import java.io.IOException;
import java.math.BigDecimal;
import java.util.Map;
import java.util.StringJoiner;
import java.util.TreeMap;

/** An event's data as the books spell it: keys in order, and fractions in quotes. */
final class StoredJson {
  private static final int DEEPEST = 16;
  private static final int LONGEST_WHOLE = 18;
  private static final int LONGEST_FRACTION = 40;

  private StoredJson() {}

  static String of(JsonParser parser) throws IOException {
    return value(parser, 0);
  }

  private static String value(JsonParser parser, int depth) throws IOException {
    NotPlain.unless(depth < DEEPEST);
    return switch (parser.currentToken()) {
      case START_OBJECT -> object(parser, depth);
      case START_ARRAY -> array(parser, depth);
      case VALUE_STRING -> quoted(parser.getText());
      case VALUE_NUMBER_INT -> whole(parser.getText());
      case VALUE_NUMBER_FLOAT -> '"' + fraction(parser.getText()) + '"';
      default -> parser.getText();
    };
  }

  private static String object(JsonParser parser, int depth) throws IOException {
    Map<String, String> fields = new TreeMap<>();
    while (parser.nextToken() == JsonToken.FIELD_NAME) {
      String name = parser.currentName();
      // Java and Python put these in different orders.
      NotPlain.unless(name.codePointCount(0, name.length()) == name.length());
      parser.nextToken();
      fields.put(name, value(parser, depth + 1));
    }
    StringJoiner text = new StringJoiner(",", "{", "}");
    fields.forEach((name, value) -> text.add(quoted(name) + ":" + value));
    return text.toString();
  }

  private static String array(JsonParser parser, int depth) throws IOException {
    StringJoiner text = new StringJoiner(",", "[", "]");
    while (parser.nextToken() != JsonToken.END_ARRAY) {
      text.add(value(parser, depth + 1));
    }
    return text.toString();
  }

  private static String quoted(String text) {
    boolean needsEscapes = false;
    int at = 0;
    while (at < text.length()) {
      int letter = text.codePointAt(at);
      NotPlain.unless(letter < Character.MIN_SURROGATE || letter > Character.MAX_SURROGATE);
      NotPlain.unless(letter >= ' ' || "\n\r\t".indexOf(letter) >= 0);
      needsEscapes |= letter < ' ' || letter == '"' || letter == '\\';
      at += Character.charCount(letter);
    }
    JsonStringEncoder encoder = JsonStringEncoder.getInstance();
    return '"' + (needsEscapes ? new String(encoder.quoteAsString(text)) : text) + '"';
  }

  private static String whole(String text) {
    NotPlain.unless(text.length() <= LONGEST_WHOLE && !text.equals("-0"));
    return text;
  }

  private static String fraction(String text) {
    NotPlain.unless(text.length() <= LONGEST_FRACTION);
    int exponent = Math.max(text.indexOf('e'), text.indexOf('E'));
    if (exponent < 0) {
      return text;
    }
    NotPlain.unless(text.length() - exponent <= "e-99".length());
    BigDecimal number = new BigDecimal(text);
    NotPlain.unless(number.signum() != 0 && Math.abs(number.scale()) <= LONGEST_FRACTION);
    return number.toPlainString();
  }
}
