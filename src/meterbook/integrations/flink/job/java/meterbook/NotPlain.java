package meterbook;

/** A message is not plainly an event. It has no stack trace, since a whole topic may be so. */
final class NotPlain extends RuntimeException {
  private static final long serialVersionUID = 1;

  private NotPlain() {
    super(null, null, false, false);
  }

  static void unless(boolean isPlain) {
    if (!isPlain) {
      throw new NotPlain();
    }
  }
}
