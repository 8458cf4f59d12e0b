/** Reads the server's answer to a batch of events. */

import { type Answer, described } from "./http.js";
import { fieldsOf } from "./json.js";
import type { Problem } from "./settings.js";

const OUTCOMES = ["accepted", "duplicate", "conflict", "rejected"];
const LONGEST_RETRY_AFTER_SECONDS = 300;

export class NotTaken extends Error {
  readonly waitSeconds: number;

  constructor(answer: Answer) {
    super(described(answer));
    const seconds = /^\d+$/.test(answer.retryAfter) ? Number(answer.retryAfter) : 0;
    this.waitSeconds = Math.min(seconds, LONGEST_RETRY_AFTER_SECONDS);
  }
}

/** Only an answer that accounts for every event counts: a proxy's own 200 does not. */
export function problemsIn(answer: Answer, events: string[]): Omit<Problem, "id">[] {
  const receipt = fieldsOf(answer.text);
  const counted = OUTCOMES.map((outcome) => receipt[outcome]).reduce<number>(
    (sum, count) => sum + (typeof count === "number" ? count : NaN),
    0,
  );
  const isAnswer = answer.status === 200 || answer.status === 422;
  if (!(isAnswer && counted === events.length && Array.isArray(receipt.problems))) {
    throw new NotTaken(answer);
  }
  return receipt.problems.map(({ index, outcome, reason }: Problem & { index: number }) => {
    const json = events[index];
    if (json === undefined) throw new NotTaken(answer);
    return { outcome, reason, json };
  });
}
