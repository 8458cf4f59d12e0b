/** Making files outlive a power cut. */

import { appendFile, open } from "node:fs/promises";
import { dirname } from "node:path";

import { codeOf } from "../errors.js";

/** A file or a folder. One that is gone held only what has been delivered. */
export async function sync(path: string): Promise<void> {
  try {
    const handle = await open(path, "r");
    await handle.sync().finally(() => handle.close());
  } catch (error) {
    unlessMissing(error);
  }
}

export async function appendDurably(path: string, lines: string[]): Promise<void> {
  await appendFile(path, lines.map((line) => `${line}\n`).join(""), { mode: 0o600 });
  await sync(path);
  await sync(dirname(path));
}

export function unlessMissing(error: unknown): void {
  if (codeOf(error) !== "ENOENT") throw error;
}
