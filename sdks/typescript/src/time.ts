/** Instants, as microseconds since 1970. */

import { Refused } from "./errors.js";

const EARLIEST = Date.UTC(2000, 0, 1);
const TOO_LATE = Date.UTC(10_000, 0, 1);
const RFC_3339 = /^(\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d)(?:\.(\d+))?(Z|[+-]\d\d:\d\d)$/;

let lastMillis = 0;
let readings = 0;

/**
 * The system's time, which never reads the same twice running. The server takes two events of
 * one request at one instant for a repeat, and a millisecond is long enough for many.
 */
export function systemMicros(): bigint {
  const millis = Date.now();
  readings = millis === lastMillis ? Math.min(readings + 1, 999) : 0;
  lastMillis = millis;
  return BigInt(millis) * 1_000n + BigInt(readings);
}

export function microsOf(time: Date | string): bigint {
  const [millis, fraction] = time instanceof Date ? [time.getTime(), 0] : parsed(time);
  if (!(millis >= EARLIEST && millis < TOO_LATE)) {
    throw new Refused("a time must be a Date, or RFC 3339 with a time zone, from the year 2000 on");
  }
  return BigInt(millis) * 1_000n + BigInt(fraction);
}

function parsed(text: string): [millis: number, micros: number] {
  const [, local = "", fraction = "", zone = ""] = RFC_3339.exec(text) ?? [];
  // `Date` would take 30 February for 2 March.
  const asUtc = new Date(`${local}Z`);
  const exists = local && !Number.isNaN(asUtc.getTime()) && asUtc.toISOString().startsWith(local);
  return [exists ? Date.parse(local + zone) : NaN, Number(fraction.padEnd(6, "0").slice(0, 6))];
}

export function rfc3339(micros: bigint): string {
  const seconds = new Date(Number(micros / 1_000n)).toISOString().slice(0, 19);
  const fraction = micros % 1_000_000n;
  return fraction ? `${seconds}.${String(fraction).padStart(6, "0")}Z` : `${seconds}Z`;
}

export function earliest(first: bigint, second: bigint): bigint {
  return second < first ? second : first;
}
