package meterbook;

/** The job decides only the plain cases. The books decide on the rest, by their own rules. */
public enum Outcome {
  /** None of its keys had been seen. */
  ACCEPTED,
  /** All of its keys had been seen, with the same time and data. */
  DUPLICATE,
  /** It may be a conflict, or a duplicate that is spelled another way. */
  DOUBTFUL,
  /** It is not plainly an event. */
  UNREAD,
  /** The books have stored it themselves, and sent it only so that its keys are known here. */
  KNOWN
}
