/** How events are written in a file: one a line, as `CHECKSUM NUMBER MICROSECONDS JSON`. */

import { createHash } from "node:crypto";

import type { Entry } from "./spool.js";

export interface Contents {
  entries: Entry[];
  damaged: string[];
  /** How many of the damaged lines come after the last sound one. */
  damagedAtEnd: number;
}

export function lineOf({ number, at, json }: Entry): string {
  const record = `${number} ${String(at)} ${json}`;
  return `${checksum(record)} ${record}\n`;
}

export function contentsOf(text: string): Contents {
  const contents: Contents = { entries: [], damaged: [], damagedAtEnd: 0 };
  const lines = text.split("\n");
  // A last line with no end is torn: the `track` that wrote it never returned.
  for (const line of lines.slice(0, -1)) {
    const [, sum, record = "", number = "", at = "", json = ""] =
      /^(\w{8}) ((\d+) (\d+) (.*))$/s.exec(line) ?? [];
    if (sum === checksum(record)) {
      contents.entries.push({ number: Number(number), at: BigInt(at), json });
      contents.damagedAtEnd = 0;
    } else {
      contents.damaged.push(line);
      contents.damagedAtEnd += 1;
    }
  }
  return contents;
}

function checksum(record: string): string {
  return createHash("sha256").update(record).digest("hex").slice(0, 8);
}
