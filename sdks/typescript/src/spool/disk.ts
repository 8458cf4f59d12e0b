/**
 * Events on disk, from the moment that they happen until the server has them.
 *
 * Each client is a producer, and writes only to a queue of its own, in the folder `OWNER.PRODUCER`.
 * When an owner has ended, another client adopts its queues by renaming them, which only one can do.
 */

import { mkdirSync } from "node:fs";
import { readdir, rename, rm } from "node:fs/promises";
import { join, resolve } from "node:path";

import { codeOf, inWords, SpoolFailed, SpoolFull } from "../errors.js";
import type { Logger } from "../settings.js";
import { DiskQueue } from "./disk-queue.js";
import { appendDurably, unlessMissing } from "./files.js";
import { Presence } from "./presence.js";
import { bytesOf, type Entry, newToken, producerName, type Queue, type Spool } from "./spool.js";

const SYNC_MS = 1_000;
const SPENT = /^spent-.*-[0-9a-f]{12}$/;

export class DiskSpool implements Spool {
  readonly own: DiskQueue;
  adopted: DiskQueue[] = [];
  readonly isDurable = true;
  readonly #folder: string;
  readonly #token = newToken();
  readonly #presence: Presence;
  readonly #syncing: NodeJS.Timeout;
  readonly #known = new Set<string>();
  readonly #damaged = new Set<string>();
  #adopting: Promise<unknown> = Promise.resolve();
  #isClosed = false;

  constructor(
    folder: string,
    private readonly mostBytes: number,
    private readonly logger: Logger,
  ) {
    this.#folder = resolve(folder);
    this.own = this.#queueOf(producerName(this.#token));
    this.#known.add(this.own.producer);
    let presence: Presence | undefined;
    try {
      mkdirSync(this.#folder, { recursive: true, mode: 0o700 });
      // First, so that no other client sees a queue whose owner is not yet there.
      this.#presence = presence = new Presence(this.#folder, this.#token);
      this.own.create();
    } catch (error) {
      presence?.close();
      throw this.#explained(error);
    }
    this.#syncing = setInterval(() => void this.#sync(), SYNC_MS).unref();
  }

  add(entry: Entry): void {
    const used = this.adopted.reduce((sum, queue) => sum + queue.bytes, this.own.bytes);
    if (used + bytesOf([entry]) > this.mostBytes) {
      throw new SpoolFull(`the spool at ${this.#folder} is full`);
    }
    try {
      this.own.append(entry);
    } catch (error) {
      throw this.#explained(error);
    }
  }

  /** One search at a time. */
  adopt(): Promise<void> {
    const search = this.#adopting.then(() => this.#search());
    this.#adopting = search.catch(() => undefined);
    return search;
  }

  async discard(queue: Queue): Promise<void> {
    this.adopted = this.adopted.filter((other) => other !== queue);
    // Renamed first: a queue that is half removed must not be adopted.
    const spent = join(this.#folder, `spent-${queue.producer}`);
    await rename(this.#folderOf(queue.producer), spent);
    await rm(spent, { recursive: true, force: true });
  }

  async setAside(json: string): Promise<string> {
    const path = join(this.#folder, "too-large.jsonl");
    await appendDurably(path, [json]);
    return `it is kept in ${path}`;
  }

  async close(): Promise<void> {
    this.#isClosed = true;
    clearInterval(this.#syncing);
    await this.#adopting;
    this.own.stopWriting();
    await this.#sync();
    this.#presence.close();
  }

  async #search(): Promise<void> {
    const names = await readdir(this.#folder);
    for (const name of names) {
      const [, owner, producer] = /^([0-9a-f]{12})\.(.*-[0-9a-f]{12})$/.exec(name) ?? [];
      if (this.#isClosed || !owner || !producer || this.#known.has(producer)) continue;
      const queue = this.#queueOf(producer);
      // One that is ours already could not be read the last time.
      if (owner !== this.#token && !(await this.#take(name, owner, queue.folder))) continue;
      await queue.load();
      this.adopted.push(queue);
      this.#known.add(producer);
    }
    if (!this.#isClosed) await this.#clearLeftovers(names);
  }

  async #take(name: string, owner: string, ours: string): Promise<boolean> {
    if (!(await this.#presence.hasEnded(owner))) return false;
    // First, since a kill may come between the two, and a queue with no socket is still adopted.
    await this.#presence.forget(owner);
    try {
      await rename(join(this.#folder, name), ours);
    } catch (error) {
      unlessMissing(error); // another client was quicker
      return false;
    }
    return true;
  }

  /** A client may be killed while it discards a queue, or while it has a socket and no queue. */
  async #clearLeftovers(names: string[]): Promise<void> {
    for (const name of names.filter((name) => SPENT.test(name))) {
      await rm(join(this.#folder, name), { recursive: true, force: true });
    }
    await this.#presence.forgetEnded(names);
  }

  #folderOf(producer: string): string {
    return join(this.#folder, `${this.#token}.${producer}`);
  }

  #queueOf(producer: string): DiskQueue {
    return new DiskQueue(this.#folderOf(producer), producer, (lines) => this.#keepDamaged(lines));
  }

  async #keepDamaged(lines: string[]): Promise<void> {
    const fresh = lines.filter((line) => !this.#damaged.has(line));
    if (!fresh.length) return;
    const path = join(this.#folder, "damaged.log");
    await appendDurably(path, fresh);
    for (const line of fresh) this.#damaged.add(line);
    this.logger.error(`meterbook: ${fresh.length} lines of the spool are damaged; see ${path}`);
  }

  async #sync(): Promise<void> {
    await this.own.sync().catch((error: unknown) => {
      this.logger.error(`meterbook: ${this.#explained(error).message}`);
    });
  }

  #explained(cause: unknown): SpoolFailed {
    const spool = `the spool at ${this.#folder}`;
    return codeOf(cause) === "ENOSPC" || codeOf(cause) === "EDQUOT"
      ? new SpoolFull(`the disk of ${spool} is full`, { cause })
      : new SpoolFailed(`${spool} cannot be used: ${inWords(cause)}`, { cause });
  }
}
