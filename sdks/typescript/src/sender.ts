/** Empties a spool into the server, in the background. Its pauses never keep a process alive. */

import { setImmediate } from "node:timers/promises";
import { promisify } from "node:util";
import { gzip } from "node:zlib";

import { inWords } from "./errors.js";
import { post } from "./http.js";
import { fieldsOf } from "./json.js";
import { NotTaken, problemsIn } from "./receipts.js";
import type { Problem, Settings } from "./settings.js";
import { bytesOf, type Entry, type Queue, type Spool } from "./spool/spool.js";
import { rfc3339 } from "./time.js";

const MOST_BYTES = 900_000; // under the 1 MiB that proxies allow by default
const TIMEOUT_MS = 30_000;
const FIRST_WAIT_MS = 250;
const LONGEST_WAIT_MS = 30_000;

const compressed = promisify(gzip);

export class Sender {
  lastError: string | null = null;
  readonly #stopping = new AbortController();
  readonly #running: Promise<void>;
  #batchSize: number;
  #beatDue = 0;
  #beatError: string | null = null;
  #isHurried = false;
  #isBackingOff = false;
  #endPause: (() => void) | undefined;

  constructor(
    private readonly spool: Spool,
    private readonly settings: Settings,
  ) {
    this.#batchSize = settings.batchSize;
    this.#running = this.#run();
  }

  /** Send what waits without filling a batch. It does not cut a backoff short. */
  hurry(): void {
    this.#isHurried = true;
    if (!this.#isBackingOff) this.#endPause?.();
  }

  async stop(): Promise<void> {
    this.#stopping.abort();
    this.#endPause?.();
    await this.#running;
  }

  /** A last heartbeat, after `stop`. If it is `forGood`, the source stops waiting for this client. */
  async leave(timeoutMs: number, forGood: boolean): Promise<void> {
    try {
      await this.#beat({ timeoutMs }, forGood);
    } catch (error) {
      this.#warn("could not sign off, so the close will wait for this client", error);
    }
  }

  report({ outcome, reason, json }: Omit<Problem, "id">): void {
    const { logger, onProblem } = this.settings;
    const id = String(fieldsOf(json).id);
    logger.error(`meterbook: event ${id}: ${outcome}: ${reason}`);
    // Not awaited, since a handler that waited for a flush would wait for itself.
    void (async () => await onProblem?.({ outcome, reason, id, json }))().catch(
      (error: unknown) => {
        logger.error(`meterbook: onProblem failed: ${inWords(error)}`);
      },
    );
  }

  async #run(): Promise<void> {
    for (let failures = 0; ; ) {
      await setImmediate(); // so that events which are tracked together go together
      if (this.#stopping.signal.aborted) return;
      this.#isHurried = false;
      try {
        const hasMore = await this.#step();
        failures = 0;
        this.lastError = this.#beatError;
        if (!hasMore) await this.#rest();
      } catch (error) {
        await this.#backOff(error, ++failures);
      }
    }
  }

  /** Send a heartbeat if one is due, and a batch from each queue. Says whether to go straight on. */
  async #step(): Promise<boolean> {
    const { own, isDurable } = this.spool;
    // With no disk, a client that only checks must never hold a close.
    if (!isDurable && own.added === 0) return false;
    // First, so that the source waits for this producer even if its events cannot get in.
    if (performance.now() >= this.#beatDue) await this.#tryToBeat();
    const added = own.added;
    await this.#sendOldest(own);
    const backlog = this.spool.adopted.find((queue) => queue.sent < queue.added);
    if (backlog) {
      await this.#sendOldest(backlog);
      if (backlog.sent === backlog.added) this.#beatDue = 0; // it can sign off now
    }
    return backlog !== undefined || own.sent < added || own.added - own.sent >= this.#batchSize;
  }

  async #sendOldest(queue: Queue): Promise<void> {
    const batch = batchOf(await queue.oldest(), this.#batchSize);
    const [first] = batch;
    if (!first) return;
    const events = batch.map((entry) => entry.json);
    const answer = await post(this.settings, {
      path: "v1/events",
      body: await compressed(`[${events.join(",")}]`, { level: 1 }),
      headers: {
        "Content-Encoding": "gzip",
        "Meterbook-Producer": queue.producer,
        "Meterbook-First": String(first.number),
      },
      timeoutMs: TIMEOUT_MS,
      signal: this.#stopping.signal,
    });
    if (answer.status !== 413) {
      for (const problem of problemsIn(answer, events)) this.report(problem);
    } else if (batch.length > 1) {
      this.#batchSize = Math.floor(batch.length / 2);
      return;
    } else {
      // It must not hold up those behind it, and the server has no copy.
      const where = await this.spool.setAside(first.json);
      const reason = `too large for a proxy on the way; ${where}`;
      this.#batchSize = this.settings.batchSize;
      this.report({ outcome: "rejected", reason, json: first.json });
    }
    await queue.acknowledge(first.number + batch.length - 1);
  }

  async #tryToBeat(): Promise<void> {
    this.#beatDue = performance.now() + this.settings.heartbeatMs;
    try {
      await this.spool.adopt();
      await this.#beat({ timeoutMs: TIMEOUT_MS, signal: this.#stopping.signal }, false);
      this.#beatError = null;
    } catch (error) {
      if (this.#stopping.signal.aborted) return;
      this.#beatError = inWords(error);
      this.#warn("a heartbeat failed", error);
    }
  }

  /** Speak for this client, and sign off each adopted producer that has nothing left. */
  async #beat(limits: { timeoutMs: number; signal?: AbortSignal }, last: boolean): Promise<void> {
    const { own, adopted } = this.spool;
    const say = async (queue: Queue, last: boolean) => {
      // No further than any adopted event, since the server may never have heard of its producer.
      const queues = [own, ...this.spool.adopted];
      const at = queues.reduce((time, other) => other.vouchable(time), this.settings.now());
      const { producer, sent } = queue;
      const body = JSON.stringify({ at: rfc3339(at), producer, sent, last });
      const answer = await post(this.settings, { path: "v1/heartbeats", body, ...limits });
      if (answer.status !== 200) throw new NotTaken(answer);
      if (last) await this.spool.discard(queue);
    };
    // This one first, so that across a restart the source always waits for somebody.
    await say(own, last);
    for (const queue of adopted.filter(({ sent, added }) => sent === added)) await say(queue, true);
  }

  async #rest(): Promise<void> {
    if (!this.#isHurried) await this.#pause(this.settings.flushMs);
  }

  async #backOff(error: unknown, failures: number): Promise<void> {
    if (this.#stopping.signal.aborted) return;
    this.lastError = inWords(error);
    this.#warn("will try again, and nothing is lost", error);
    const longest = Math.min(FIRST_WAIT_MS * 2 ** failures, LONGEST_WAIT_MS);
    const asked = error instanceof NotTaken ? error.waitSeconds * 1_000 : 0;
    this.#isBackingOff = true;
    await this.#pause(asked + longest * (0.25 + 0.75 * Math.random()));
    this.#isBackingOff = false;
  }

  async #pause(ms: number): Promise<void> {
    if (this.#stopping.signal.aborted) return;
    let timer: NodeJS.Timeout | undefined;
    await new Promise<void>((resolve) => {
      this.#endPause = resolve;
      timer = setTimeout(resolve, ms).unref();
    });
    clearTimeout(timer);
  }

  #warn(what: string, error: unknown): void {
    this.settings.logger.warn(`meterbook: ${what}: ${inWords(error)}`);
  }
}

/** It stops at a gap in the numbers, because the server numbers a batch from its first event. */
function batchOf(waiting: readonly Entry[], most: number): Entry[] {
  const batch: Entry[] = [];
  let bytes = 0;
  for (const entry of waiting.slice(0, most)) {
    bytes += bytesOf([entry]);
    const previous = batch.at(-1);
    if (previous && (bytes > MOST_BYTES || entry.number !== previous.number + 1)) break;
    batch.push(entry);
  }
  return batch;
}
