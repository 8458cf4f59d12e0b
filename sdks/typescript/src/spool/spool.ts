/** What the sender needs of a spool, whether it is on disk or in memory. */

import { randomBytes } from "node:crypto";
import { hostname } from "node:os";

export interface Entry {
  number: number;
  at: bigint;
  json: string;
}

/** The events of one producer, which are numbered from 1. */
export interface Queue {
  readonly producer: string;
  /** The number up to which events have been acknowledged. */
  readonly sent: number;
  readonly added: number;
  /** The time up to which every event has been acknowledged. */
  vouchable(now: bigint): bigint;
  /** Some of the oldest events that wait, in order. It is empty only if none does. */
  oldest(): Promise<readonly Entry[]>;
  acknowledge(through: number): Promise<void>;
}

export interface Spool {
  readonly own: Queue;
  /** The queues that clients which have ended left behind, and that this one now delivers. */
  readonly adopted: readonly Queue[];
  /** Whether events outlive the client. */
  readonly isDurable: boolean;
  /** Put the next event in the client's own queue. If this throws, the event was not taken. */
  add(entry: Entry): void;
  /** Look for more queues to adopt. */
  adopt(): Promise<void>;
  /** Forget a queue whose producer has signed off. */
  discard(queue: Queue): Promise<void>;
  /** Keep an event that cannot be delivered, and say where. */
  setAside(json: string): Promise<string>;
  close(): Promise<void>;
}

export function newToken(): string {
  return randomBytes(6).toString("hex");
}

export function producerName(token: string): string {
  const host = hostname().replace(/[^A-Za-z0-9.-]/g, "");
  return `${host.slice(0, 64)}-${token}`;
}

export function bytesOf(entries: readonly Entry[]): number {
  return entries.reduce((sum, entry) => sum + Buffer.byteLength(entry.json), 0);
}
