/**
 * Tells which clients of a spool are alive. Node has no file locks, and a process id means nothing
 * in another container, so each client listens on a Unix socket in the spool's folder. The kernel
 * stops that when the process ends, however it ends.
 */

import { closeSync, openSync } from "node:fs";
import { rm, stat } from "node:fs/promises";
import { connect, createServer } from "node:net";
import { join } from "node:path";

import { codeOf } from "../errors.js";
import { unlessMissing } from "./files.js";

const LONGEST_SOCKET_PATH = 103;
const LONGEST_START_MS = 60_000;

export class Presence {
  readonly #server = createServer((visitor) => visitor.destroy());
  readonly #folder: string;
  readonly #descriptor: number | undefined;

  constructor(folder: string, token: string) {
    if (process.platform === "win32") throw new Error("on Windows, only `spool: null` works");
    this.#folder = folder;
    if (Buffer.byteLength(this.#socketOf(token)) > LONGEST_SOCKET_PATH) {
      if (process.platform !== "linux") throw new Error("its path is longer than 85 bytes");
      this.#descriptor = openSync(folder, "r");
      this.#folder = `/proc/self/fd/${this.#descriptor}`;
    }
    // A failure to listen is thrown below, and a failure to accept does not hide this client.
    this.#server.on("error", () => undefined);
    // `exclusive`, or a cluster's primary would listen in its worker's place.
    this.#server.listen({ path: this.#socketOf(token), exclusive: true }).unref();
    if (!this.#server.listening) {
      this.close();
      throw new Error("a Unix socket cannot be made in it");
    }
  }

  /** When in doubt, a client is alive. */
  hasEnded(token: string): Promise<boolean> {
    return new Promise((resolve) => {
      const visit = connect(this.#socketOf(token), () => {
        visit.destroy();
        resolve(false);
      });
      visit.on("error", (error) => {
        resolve(codeOf(error) === "ECONNREFUSED" || codeOf(error) === "ENOENT");
      });
    });
  }

  forget(token: string): Promise<void> {
    return rm(this.#socketOf(token), { force: true });
  }

  /** Remove the sockets among these names that nobody will listen on again. */
  async forgetEnded(names: string[]): Promise<void> {
    for (const token of names.flatMap((name) => /^([0-9a-f]{12})\.sock$/.exec(name)?.[1] ?? [])) {
      const file = await stat(this.#socketOf(token)).catch(unlessMissing);
      // A socket's file is there a moment before it listens, so a new one may only seem ended.
      const isOld = file && Date.now() - file.mtimeMs > LONGEST_START_MS;
      if (isOld && (await this.hasEnded(token))) await this.forget(token);
    }
  }

  close(): void {
    this.#server.close();
    if (this.#descriptor !== undefined) closeSync(this.#descriptor);
  }

  #socketOf(token: string): string {
    return join(this.#folder, `${token}.sock`);
  }
}
