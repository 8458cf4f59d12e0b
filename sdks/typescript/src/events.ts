/** An event as the SDK writes it. */

import { createHash } from "node:crypto";

import { Refused, required } from "./errors.js";
import { exactJson } from "./json.js";
import { microsOf, rfc3339 } from "./time.js";

export interface UsageEvent {
  customer: string;
  type: string;
  /** Give money and other fractions as strings, and large integers as bigints. */
  data?: object | undefined;
  /** Give one where your own code could report the same usage twice. */
  id?: string | undefined;
  /** The request that used this. Its reservation, if it has one, ends with this event. */
  requestId?: string | undefined;
  /** A Date, or RFC 3339 with a time zone. The default is now. */
  occurredAt?: Date | string | undefined;
}

export interface WrittenEvent {
  id: string;
  at: bigint;
  json: string;
}

const LARGEST_BYTES = 1 << 20;
// What programs write for an id that they do not have. The server drops these too.
const NO_ID = /^\s*(|null|none|nil|nan|undefined|na|#?n\/a|\\n)\s*$/i;

/** `number` is the event's place among those of `producer`. */
export function written(
  event: UsageEvent,
  now: () => bigint,
  producer: string,
  number: number,
): WrittenEvent {
  const customer = required(event.customer, "an event needs a customer, as a string");
  const type = required(event.type, "an event needs a type, as a string");
  const requestId = event.requestId ?? "";
  if (typeof requestId !== "string") throw new Refused("requestId must be a string");
  if (event.id !== undefined) required(event.id, "the id is blank; leave it out to derive one");
  const data = exactJson(event.data ?? {}, 1);
  if (!data.startsWith("{")) throw new Refused("an event's data must be an object");

  const at = event.occurredAt === undefined ? now() : microsOf(event.occurredAt);
  // With no request to tell them by, equal events at one instant are still two.
  const which = NO_ID.test(requestId) ? [producer, String(number), data] : [requestId];
  const id = event.id ?? derivedId(at, [customer, type, ...which]);
  const head = { id, customer, type, occurred_at: rfc3339(at), request_id: requestId || undefined };
  const json = `${exactJson(head).slice(0, -1)},"data":${data}}`;
  if (Buffer.byteLength(json) > LARGEST_BYTES) throw new Refused("the event is larger than 1 MiB");
  return { id, at, json };
}

/** A UUIDv7, so that ids are in the order of time, with a hash where that has random bits. */
function derivedId(at: bigint, parts: string[]): string {
  const text = [String(at), ...parts].map((part) => `${Buffer.byteLength(part)}:${part}`).join("");
  const bytes = Buffer.alloc(16);
  bytes.writeUIntBE(Number(at / 1_000n), 0, 6);
  createHash("sha256").update(text).digest().copy(bytes, 6);
  bytes.writeUInt8((bytes.readUInt8(6) & 0x0f) | 0x70, 6);
  bytes.writeUInt8((bytes.readUInt8(8) & 0x3f) | 0x80, 8);
  return bytes.toString("hex").replace(/(.{8})(.{4})(.{4})(.{4})/, "$1-$2-$3-$4-");
}
