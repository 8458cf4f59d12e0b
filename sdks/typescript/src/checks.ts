/** Asks whether a customer may go on, and ends reservations. */

import { Refused, required, Unreachable } from "./errors.js";
import { described, post } from "./http.js";
import { exactJson, fieldsOf } from "./json.js";
import { interval, type Settings } from "./settings.js";

export type WhenUnreachable = "allow" | "deny" | "throw";

export interface Check {
  customer: string;
  /** What to do if the server gives no answer. A mistake, such as a wrong key, always throws. */
  whenUnreachable: WhenUnreachable;
  feature?: string | undefined;
  meter?: string | undefined;
  dimensions?: Readonly<Record<string, string>> | undefined;
  /** Money to reserve, such as "1.00". It needs a `requestId`. */
  reserve?: string | undefined;
  /** A quantity to reserve, such as "500". It needs a `meter` and a `requestId`. */
  reserveQuantity?: string | bigint | undefined;
  requestId?: string | undefined;
  /** When the reservation times out. It is rounded up to a second. */
  expiresInMs?: number | undefined;
  /** The time allowed for the whole check. The default is 2,000. */
  timeoutMs?: number | undefined;
}

/** A later server may give other reasons. */
export type Reason =
  | "spend_limit"
  | "balance"
  | "quota"
  | "feature"
  | "unpriced"
  | "no_subscription"
  | "unreachable"
  | (string & {});

/** Amounts are decimal strings, and times are RFC 3339. */
export interface CheckResult {
  allowed: boolean;
  /** It is "unreachable" if the SDK made this answer up. */
  reason: Reason | null;
  detail: string | null;
  remaining: string | null;
  currency: string | null;
  remainingQuantity: string | null;
  reservedUntil: string | null;
  /** It is null if the SDK made this answer up. */
  asOf: string | null;
}

type Fields = Record<string, unknown>;

const TIMEOUT_MS = 2_000;

export async function check(settings: Settings, asked: Check): Promise<CheckResult> {
  const { whenUnreachable: choice, timeoutMs } = asked;
  if (!["allow", "deny", "throw"].includes(choice)) {
    throw new Refused('whenUnreachable must be "allow", "deny" or "throw"');
  }
  try {
    return await call(settings, "v1/checks", requestOf(asked), checkResult, timeoutMs);
  } catch (error) {
    if (choice === "throw" || !(error instanceof Unreachable)) throw error;
    settings.logger.warn(`meterbook: a check fell back on "${choice}": ${error.message}`);
    return resultOf(choice === "allow", { reason: "unreachable", detail: error.message });
  }
}

export function release(
  settings: Settings,
  customer: string,
  requestId: string,
  timeoutMs: number | undefined,
): Promise<boolean> {
  const request = {
    customer: required(customer, "a release needs a customer"),
    request_id: required(requestId, "a release needs a requestId"),
  };
  const read = ({ released }: Fields) => (typeof released === "boolean" ? released : undefined);
  return call(settings, "v1/checks/release", request, read, timeoutMs);
}

/** Mistakes are refused here, since an outage would hide them behind "allow". */
function requestOf(asked: Check): Fields {
  const { reserve, reserveQuantity, requestId, expiresInMs } = asked;
  if (reserve !== undefined || reserveQuantity !== undefined) {
    required(requestId, "a reservation needs a requestId, by which its event ends it");
  }
  if (reserveQuantity !== undefined) required(asked.meter, "reserveQuantity needs a meter");
  if (expiresInMs !== undefined && !(Number.isFinite(expiresInMs) && expiresInMs > 0)) {
    throw new Refused("expiresInMs must be above 0");
  }
  return {
    customer: required(asked.customer, "a check needs a customer"),
    feature: asked.feature,
    meter: asked.meter,
    dimensions: asked.dimensions,
    reserve: decimalText(reserve, "reserve"),
    reserve_quantity: decimalText(reserveQuantity, "reserveQuantity"),
    request_id: requestId || undefined,
    expires_in: expiresInMs && `${Math.ceil(expiresInMs / 1_000)}s`,
  };
}

function decimalText(value: unknown, field: string): string | undefined {
  const text = typeof value === "bigint" ? String(value) : value;
  if (text === undefined || (typeof text === "string" && /^\d+(\.\d+)?$/.test(text))) return text;
  throw new Refused(`${field} must be a decimal string such as "1.00", and not below zero`);
}

/** `read` gives undefined for a body that is not the answer to this request. */
async function call<T>(
  settings: Settings,
  path: string,
  request: Fields,
  read: (fields: Fields) => T | undefined,
  timeoutMs = TIMEOUT_MS,
): Promise<T> {
  const body = exactJson(request);
  const answer = await post(settings, { path, body, timeoutMs: interval(timeoutMs, "timeoutMs") });
  const result = answer.status === 200 ? read(fieldsOf(answer.text)) : undefined;
  if (result !== undefined) return result;
  // A redirect means a wrong address. Taken for an outage, it could allow everything for ever.
  const isMistake = answer.status >= 300 && answer.status < 500 && answer.status !== 429;
  throw isMistake ? new Refused(described(answer)) : new Unreachable(described(answer));
}

function checkResult(fields: Fields): CheckResult | undefined {
  const { allowed, as_of, remaining, remaining_quantity } = fields;
  const areExact = [remaining, remaining_quantity].every(
    (amount) => amount == null || (typeof amount === "string" && /^-?\d+(\.\d+)?$/.test(amount)),
  );
  const isAnswer = typeof allowed === "boolean" && typeof as_of === "string" && areExact;
  return isAnswer ? resultOf(allowed, fields) : undefined;
}

function resultOf(allowed: boolean, fields: Fields): CheckResult {
  const text = (value: unknown) => (typeof value === "string" ? value : null);
  return {
    allowed,
    reason: text(fields.reason),
    detail: text(fields.detail),
    remaining: text(fields.remaining),
    currency: text(fields.currency),
    remainingQuantity: text(fields.remaining_quantity),
    reservedUntil: text(fields.reserved_until),
    asOf: text(fields.as_of),
  };
}
