/** The stand-in for a spool where there is no disk. What it holds ends with the process. */

import { SpoolFull } from "../errors.js";
import { earliest } from "../time.js";
import { bytesOf, type Entry, newToken, producerName, type Queue, type Spool } from "./spool.js";

export class MemorySpool implements Spool, Queue {
  readonly producer = producerName(newToken());
  readonly own = this;
  readonly adopted = [];
  readonly isDurable = false;
  sent = 0;
  readonly #entries: Entry[] = [];
  #room: number;

  constructor(mostBytes: number) {
    this.#room = mostBytes;
  }

  get added(): number {
    return this.sent + this.#entries.length;
  }

  add(entry: Entry): void {
    const bytes = bytesOf([entry]);
    if (bytes > this.#room) throw new SpoolFull("the queue in memory is full");
    this.#room -= bytes;
    this.#entries.push(entry);
  }

  vouchable(now: bigint): bigint {
    return this.#entries.reduce((time, entry) => earliest(time, entry.at - 1n), now);
  }

  /** All of them. */
  oldest(): Promise<readonly Entry[]> {
    return Promise.resolve(this.#entries);
  }

  acknowledge(through: number): Promise<void> {
    this.#room += bytesOf(this.#entries.splice(0, through - this.sent));
    this.sent = through;
    return Promise.resolve();
  }

  setAside(): Promise<string> {
    return Promise.resolve("there is no spool to keep it in");
  }

  // No other client can have left anything here, and there is nothing to clear away.
  adopt = () => Promise.resolve();
  discard = () => Promise.resolve();
  close = () => Promise.resolve();
}
