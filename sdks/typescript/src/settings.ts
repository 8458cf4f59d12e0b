/** A client's options, checked and with their defaults. */

import { Refused, required } from "./errors.js";
import { microsOf, systemMicros } from "./time.js";

export interface ClientOptions {
  url: string;
  key: string;
  /**
   * A folder on a local disk that outlives the process. Processes with the same key may share it.
   * With `null`, events wait in memory, and those undelivered when the process ends are lost.
   */
  spool: string | null;
  /** The default is 1 GiB on disk, and 64 MiB in memory. */
  maxSpoolBytes?: number | undefined;
  /** A batch is sent when it has this many events. The default is 1,000. */
  batchSize?: number | undefined;
  /** A batch that is not full is sent after this long. The default is 1,000. */
  flushMs?: number | undefined;
  /** The default is 15,000. */
  heartbeatMs?: number | undefined;
  onProblem?: ((problem: Problem) => unknown) | undefined;
  /** Unless this is true, plain HTTP is allowed only to loopback. */
  allowHttp?: boolean | undefined;
  /** The default is `console`. */
  logger?: Logger | undefined;
  clock?: (() => Date) | undefined;
}

export interface Logger {
  warn(message: string): void;
  error(message: string): void;
}

/** An event that will not be billed as it was tracked. */
export interface Problem {
  outcome: "conflict" | "rejected" | "undelivered";
  reason: string;
  id: string;
  /** The event as JSON. It is left as text, because `JSON.parse` would round large integers. */
  json: string;
}

export interface Settings {
  url: URL;
  key: string;
  spool: string | null;
  maxSpoolBytes: number;
  batchSize: number;
  flushMs: number;
  heartbeatMs: number;
  onProblem: ClientOptions["onProblem"];
  logger: Logger;
  now: () => bigint;
}

// A longer timer fires at once.
const LONGEST_TIMER_MS = 2 ** 31 - 1;

export function settingsOf(options: ClientOptions): Settings {
  const { spool, clock, batchSize = 1_000 } = options;
  const key = required(options.key, "the key is blank").trim();
  if (!/^[ -~]+$/.test(key)) throw new Refused("the key holds characters that no key has");
  if (spool !== null) required(spool, "spool must be a folder, or null to keep events in memory");
  if (!(Number.isInteger(batchSize) && batchSize >= 1 && batchSize <= 10_000)) {
    throw new Refused("batchSize must be from 1 to 10,000");
  }
  const { maxSpoolBytes = spool === null ? 64 << 20 : 1 << 30 } = options;
  if (!(maxSpoolBytes > 0)) throw new Refused("maxSpoolBytes must be above 0");
  return {
    url: privateUrl(options.url, options.allowHttp === true),
    key,
    spool,
    maxSpoolBytes,
    batchSize,
    flushMs: interval(options.flushMs ?? 1_000, "flushMs"),
    heartbeatMs: interval(options.heartbeatMs ?? 15_000, "heartbeatMs"),
    onProblem: options.onProblem,
    logger: options.logger ?? console,
    now: clock ? () => microsOf(clock()) : systemMicros,
  };
}

export function interval(ms: number, name: string): number {
  if (!(ms > 0)) throw new Refused(`${name} must be above 0`);
  return Math.min(ms, LONGEST_TIMER_MS);
}

/** The address, if nobody on the way could read what is sent to it. It ends with a slash. */
export function privateUrl(text: string, allowHttp: boolean): URL {
  const url = URL.canParse(text) ? new URL(text) : undefined;
  if (url?.protocol !== "https:" && url?.protocol !== "http:") {
    throw new Refused("the address must be a URL that starts with https://");
  }
  if (url.port === "0") throw new Refused("the address has the port 0, which cannot exist");
  if (url.username || url.password) throw new Refused("the address must hold no user or password");
  const isLoopback = /^(localhost|127(\.\d+){3}|\[::1\])$/.test(url.hostname);
  if (url.protocol === "http:" && !(allowHttp || isLoopback)) {
    throw new Refused(`plain http is only for this machine; use https for ${url.hostname}`);
  }
  if (!url.pathname.endsWith("/")) url.pathname += "/";
  return url;
}
