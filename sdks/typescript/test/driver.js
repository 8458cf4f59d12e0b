/**
 * A producer for tests/sdks/test_typescript.py. Its argument is the client's options. Each line of
 * its input names a command and an argument, and each line of its output is a result.
 */

import { writeSync } from "node:fs";
import { createInterface } from "node:readline";
import { setImmediate } from "node:timers/promises";

import { Client } from "../dist/index.js";

let now = new Date("2026-03-20T00:00:00Z");
const problems = [];
const client = new Client({
  ...JSON.parse(process.argv[2]),
  clock: () => now,
  onProblem: ({ outcome, id }) => problems.push([outcome, id]),
});

// Not through `process.stdout`, whose buffer a kill would lose.
const say = (result) => writeSync(1, `${JSON.stringify(result)}\n`);

const commands = {
  at: (time) => (now = new Date(time)),
  track: (events) => events.map((event) => client.track(event)),
  async trackForEver(event) {
    for (let count = 1; ; count++) {
      client.track(event);
      say(count);
      if (count % 10 === 0) await setImmediate();
    }
  },
  check: (asked) => client.check(asked),
  release: (asked) => client.release(asked),
  flush: () => client.flush({ timeoutMs: 90_000 }),
  close: (options) => client.close({ timeoutMs: 90_000, ...options }),
  producer: () => client.producer,
  lastError: () => client.lastError,
  problems: () => problems,
};

for await (const line of createInterface({ input: process.stdin })) {
  const [name, argument] = JSON.parse(line);
  try {
    say(await commands[name](argument));
  } catch (error) {
    say({ threw: /** @type {Error} */ (error).name });
  }
}
