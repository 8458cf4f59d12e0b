/**
 * One producer's events in a folder: append-only segments, each named for its first event's
 * number, and a file `sent`. Only the oldest segment is kept in memory.
 */

import { closeSync, mkdirSync, openSync, statSync, writeFileSync, writeSync } from "node:fs";
import { readdir, readFile, rm, writeFile } from "node:fs/promises";
import { dirname, join } from "node:path";

import { earliest } from "../time.js";
import { sync, unlessMissing } from "./files.js";
import { contentsOf, lineOf } from "./lines.js";
import { bytesOf, type Entry, type Queue } from "./spool.js";

/** The figures are of the events in it that still wait. */
interface Segment {
  path: string;
  last: number;
  bytes: number;
  earliestAt: bigint | undefined;
  entries: Entry[] | undefined;
}

export type OnDamage = (lines: string[]) => Promise<void>;

const SEGMENT_BYTES = 1 << 20;
const DIGITS = 16;

export class DiskQueue implements Queue {
  sent = 0;
  added = 0;
  bytes = 0;
  readonly #segments: Segment[] = [];
  readonly #unsynced = new Set<string>();
  #writing: { segment: Segment; file: number; size: number } | undefined;

  constructor(
    readonly folder: string,
    readonly producer: string,
    private readonly onDamage: OnDamage,
  ) {}

  create(): void {
    mkdirSync(this.folder, { mode: 0o700 });
    writeFileSync(join(this.folder, "sent"), padded(0), { mode: 0o600 });
  }

  /** Read what another client wrote. Nothing is ever appended to it. */
  async load(): Promise<void> {
    const noted = await readFile(join(this.folder, "sent"), "utf8").catch(unlessMissing);
    const names = (await readdir(this.folder)).filter((name) => /^\d+\.log$/.test(name)).sort();
    // A count that a power cut has set back only causes repeats, which the server drops.
    this.sent = this.added = noted?.length === DIGITS && /^\d+$/.test(noted) ? Number(noted) : 0;
    for (const name of names) {
      const segment = this.#newSegment(name);
      const { entries, damaged, damagedAtEnd } = contentsOf(await readFile(segment.path, "utf8"));
      if (damaged.length) await this.onDamage(damaged);
      // Damaged lines keep their numbers, so the server sees a gap and holds the close.
      segment.last = (entries.at(-1)?.number ?? parseInt(name, 10) - 1) + damagedAtEnd;
      this.added = Math.max(this.added, segment.last);
      this.#keepWaiting(segment, entries);
      segment.entries = undefined;
    }
  }

  append(entry: Entry): void {
    const line = Buffer.from(lineOf(entry));
    const writing = this.#withRoom(entry.number);
    // At a stated position, so that the next line overwrites what a failed write has left.
    for (let done = 0; done < line.length; ) {
      done += writeSync(writing.file, line, done, line.length - done, writing.size + done);
    }
    // If the folder has been deleted or adopted, nobody may ever read that line.
    statSync(writing.segment.path);
    writing.size += line.length;

    const { segment } = writing;
    const bytes = bytesOf([entry]);
    segment.entries?.push(entry);
    segment.earliestAt = earliest(segment.earliestAt ?? entry.at, entry.at);
    segment.bytes += bytes;
    this.bytes += bytes;
    this.added = segment.last = entry.number;
    this.#unsynced.add(segment.path);
  }

  vouchable(now: bigint): bigint {
    return this.#segments.reduce(
      (time, { earliestAt }) => (earliestAt === undefined ? time : earliest(time, earliestAt - 1n)),
      now,
    );
  }

  async oldest(): Promise<readonly Entry[]> {
    while (this.sent < this.added && this.#segments[0]) {
      const segment = this.#segments[0];
      if (!segment.entries) {
        const { entries, damaged } = contentsOf(await readFile(segment.path, "utf8"));
        if (damaged.length) await this.onDamage(damaged);
        this.#keepWaiting(segment, entries);
      }
      if (segment.entries?.length) return segment.entries;
      await this.acknowledge(segment.last);
    }
    return [];
  }

  async acknowledge(through: number): Promise<void> {
    const sent = Math.max(this.sent, through);
    // In place, which works on a full disk too.
    await writeFile(join(this.folder, "sent"), padded(sent), { flag: "r+" }).catch(unlessMissing);
    this.sent = sent;
    const [segment] = this.#segments;
    if (!segment?.entries) return;
    this.#keepWaiting(segment, segment.entries);
    if (segment.last <= sent && segment !== this.#writing?.segment) {
      this.#segments.shift();
      await rm(segment.path, { force: true });
    }
  }

  /** Make what has been appended outlive a power cut. */
  async sync(): Promise<void> {
    const paths = [...this.#unsynced];
    this.#unsynced.clear();
    await Promise.all(paths.map(sync));
  }

  stopWriting(): void {
    const writing = this.#writing;
    this.#writing = undefined;
    if (!writing) return;
    if (writing.segment !== this.#segments[0]) writing.segment.entries = undefined;
    closeSync(writing.file);
  }

  #withRoom(number: number): { segment: Segment; file: number; size: number } {
    if (this.#writing && this.#writing.size < SEGMENT_BYTES) return this.#writing;
    this.stopWriting();
    const name = `${padded(number)}.log`;
    const file = openSync(join(this.folder, name), "wx", 0o600);
    this.#unsynced.add(this.folder).add(dirname(this.folder));
    return (this.#writing = { segment: this.#newSegment(name), file, size: 0 });
  }

  #newSegment(name: string): Segment {
    const path = join(this.folder, name);
    const segment = { path, last: this.added, bytes: 0, earliestAt: undefined, entries: [] };
    this.#segments.push(segment);
    return segment;
  }

  #keepWaiting(segment: Segment, entries: Entry[]): void {
    const waiting = entries.filter((entry) => entry.number > this.sent);
    const bytes = bytesOf(waiting);
    this.bytes += bytes - segment.bytes;
    segment.bytes = bytes;
    segment.entries = waiting;
    segment.earliestAt = waiting.length ? waiting.map(({ at }) => at).reduce(earliest) : undefined;
  }
}

function padded(number: number): string {
  return String(number).padStart(DIGITS, "0");
}
