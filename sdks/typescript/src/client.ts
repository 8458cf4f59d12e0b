/** `Client`: what a producer calls. */

import { setTimeout as sleep } from "node:timers/promises";

import { type Check, check, type CheckResult, release } from "./checks.js";
import { Refused } from "./errors.js";
import { type UsageEvent, written } from "./events.js";
import { Sender } from "./sender.js";
import { type ClientOptions, type Settings, settingsOf } from "./settings.js";
import { DiskSpool } from "./spool/disk.js";
import { MemorySpool } from "./spool/memory.js";
import type { Spool } from "./spool/spool.js";

const POLL_MS = 10;

const open = new Set<Client>();

function closeAll(): void {
  for (const client of open) void client.close();
}

/** Records usage at once, and delivers it in the background. Keep one for the life of a process. */
export class Client {
  readonly #settings: Settings;
  readonly #spool: Spool;
  readonly #sender: Sender;
  #closing: Promise<boolean> | undefined;
  #isClosed = false;

  constructor(options: ClientOptions) {
    const { spool, maxSpoolBytes, logger } = (this.#settings = settingsOf(options));
    this.#spool =
      spool === null ? new MemorySpool(maxSpoolBytes) : new DiskSpool(spool, maxSpoolBytes, logger);
    this.#sender = new Sender(this.#spool, this.#settings);
    if (open.size === 0) process.on("beforeExit", closeAll);
    open.add(this);
  }

  /** The name that the server knows this client by. */
  get producer(): string {
    return this.#spool.own.producer;
  }

  /** The events, its own and those it has adopted, that the server has yet to acknowledge. */
  get pending(): number {
    const { own, adopted } = this.#spool;
    return [own, ...adopted].reduce((sum, queue) => sum + queue.added - queue.sent, 0);
  }

  /** Why delivery is failing, if it is. */
  get lastError(): string | null {
    return this.#sender.lastError;
  }

  /** Put an event in the spool, and give its id. If this throws, the event was not taken. */
  track(event: UsageEvent): string {
    this.#refuseIfClosed();
    const number = this.#spool.own.added + 1;
    const { id, at, json } = written(event, this.#settings.now, this.producer, number);
    this.#spool.add({ number, at, json });
    // An event with a requestId may end a reservation.
    if (event.requestId || number % this.#settings.batchSize === 0) this.#sender.hurry();
    return id;
  }

  /** Ask whether a customer may go on, and reserve money or a quantity for the request. */
  async check(asked: Check): Promise<CheckResult> {
    this.#refuseIfClosed();
    return check(this.#settings, asked);
  }

  /** End the reservation of a request that will have no event. False if there was none. */
  async release(asked: {
    customer: string;
    requestId: string;
    timeoutMs?: number | undefined;
  }): Promise<boolean> {
    this.#refuseIfClosed();
    return release(this.#settings, asked.customer, asked.requestId, asked.timeoutMs);
  }

  /** Wait until the server has all that was tracked or left here so far. False if time ran out. */
  async flush({ timeoutMs = 30_000 } = {}): Promise<boolean> {
    const deadline = performance.now() + timeoutMs;
    const spool = this.#spool;
    const { added } = spool.own;
    const isDelivered = () =>
      spool.own.sent >= added && spool.adopted.every((queue) => queue.sent === queue.added);
    if (this.#isClosed) return isDelivered();
    // The sender meets the same failure at its next heartbeat, and reports it.
    const hasSearched = await spool.adopt().then(
      () => true,
      () => false,
    );
    while (!isDelivered() && this.#mayWait(deadline)) {
      this.#sender.hurry();
      await sleep(POLL_MS);
    }
    return hasSearched && isDelivered();
  }

  /**
   * Flush and stop. False if events stay in the spool, for the next client to send.
   *
   * Without `signOff`, the source goes on waiting for this spool, as across a restart. With no disk
   * there is no next client: it always signs off, and hands what is undelivered to `onProblem`.
   */
  close({ timeoutMs = 10_000, signOff = true } = {}): Promise<boolean> {
    return (this.#closing ??= this.#close(timeoutMs, signOff));
  }

  async #close(timeoutMs: number, signOff: boolean): Promise<boolean> {
    const deadline = performance.now() + timeoutMs;
    const { own, isDurable } = this.#spool;
    open.delete(this);
    if (open.size === 0) process.off("beforeExit", closeAll);
    let isFlushed: boolean;
    // Requests that are still finishing may track more meanwhile.
    do isFlushed = await this.flush({ timeoutMs: deadline - performance.now() });
    while (isFlushed && this.pending > 0);
    this.#isClosed = true;
    await this.#sender.stop();

    if (isFlushed && (isDurable || own.added > 0)) {
      await this.#sender.leave(Math.min(Math.max(timeoutMs, 1_000), 30_000), signOff || !isDurable);
    } else if (!isDurable) {
      const reason = "the client closed, and has no spool";
      for (const { json } of await own.oldest()) {
        this.#sender.report({ outcome: "undelivered", reason, json });
      }
    } else {
      const { logger, spool } = this.#settings;
      logger.error(`meterbook: ${this.pending} events stay in the spool at ${String(spool)}`);
    }
    await this.#spool.close();
    return isFlushed;
  }

  #mayWait(deadline: number): boolean {
    return !this.#isClosed && performance.now() < deadline;
  }

  #refuseIfClosed(): void {
    if (this.#isClosed) throw new Refused("the client is closed");
  }
}
