import assert from "node:assert/strict";
import { execFile } from "node:child_process";
import { test } from "node:test";
import { fileURLToPath } from "node:url";
import { promisify } from "node:util";

import { Refused, SpoolFull } from "../dist/index.js";
import { closedPort, connect, eventually, NOW, stub, taking, USE } from "./support.js";

const HOUR = 3_600_000;

test("values that JSON.stringify would change are refused", async (t) => {
  const client = connect(t, await closedPort(t));
  const cycle = {};
  cycle.again = cycle;
  const notFinite = { toJSON: () => "NaN" };
  const values = [2 ** 53, 10n ** 5000n, new Map(), new Date(NaN), notFinite, [undefined], () => 1, cycle];
  for (const units of values) assert.throws(() => client.track({ ...USE, data: { units } }), Refused);
  assert.throws(() => client.track({ ...USE, data: [1] }), Refused);
  for (const occurredAt of ["2026-02-30T00:00:00Z", "2026-13-01T00:00:00Z", new Date(NaN)]) {
    assert.throws(() => client.track({ ...USE, occurredAt }), Refused);
  }
  assert.equal(client.pending, 0);
});

test("dates and decimals write themselves, and an undefined field is left out", async (t) => {
  const server = await stub(t);
  const client = connect(t, server.url);
  const data = { cost: { toJSON: () => "0.10" }, began: new Date(NOW), model: undefined };
  client.track({ ...USE, data, occurredAt: new Date("2026-03-01T00:00:00.007Z") });
  await client.close();
  const [event] = server.batches()[0].body;
  assert.deepEqual(event.data, { cost: "0.10", began: "2026-03-20T00:00:00.000Z" });
  assert.equal(event.occurred_at, "2026-03-01T00:00:00.007000Z");
});

test("the spool and the choice for an outage must be stated", async (t) => {
  const url = await closedPort(t);
  for (const spool of [undefined, ""]) assert.throws(() => connect(t, url, { spool }), Refused);
  // @ts-expect-error: it has no whenUnreachable
  await assert.rejects(connect(t, url).check({ customer: "acme" }), /whenUnreachable/);
});

test("events in one instant stay apart, unless they are of one request", async (t) => {
  const client = connect(t, await closedPort(t));
  const distinct = (requestId) => new Set([1, 2].map(() => client.track({ ...USE, requestId })));
  assert.deepEqual([undefined, "undefined", "r"].map(distinct).map((ids) => ids.size), [2, 2, 1]);
});

test("by the system's clock, one request's events in one millisecond stay apart", async (t) => {
  const client = connect(t, await closedPort(t), { clock: undefined });
  t.mock.method(Date, "now", () => Date.parse(NOW));
  const ids = Array.from({ length: 100 }, () => client.track({ ...USE, requestId: "r" }));
  assert.equal(new Set(ids).size, 100);
});

test("events with a requestId go at once, and together", async (t) => {
  const server = await stub(t);
  const client = connect(t, server.url, { flushMs: HOUR });
  for (const round of ["a", "b"]) {
    for (const n of [1, 2, 3]) client.track({ ...USE, requestId: round + n });
    await eventually(() => client.pending === 0);
  }
  const sent = server.batches().map(({ headers, body }) => [headers["meterbook-first"], body.length]);
  assert.deepEqual(sent, [["1", 3], ["4", 3]]);
});

test("only a receipt empties the queue", async (t) => {
  const mishaps = [{ status: 200, body: "<html>" }, "dropped", { status: 401 }];
  const server = await stub(t, (request) => {
    return (request.path === "/v1/events" && mishaps.shift()) || taking(request);
  });
  const client = connect(t, server.url);
  const id = client.track(USE);
  assert.ok(await client.close({ timeoutMs: 60_000 }));
  assert.deepEqual([server.ids(), client.lastError], [[id, id, id, id], null]);
});

test("a check is tried again on a connection that was dropped", async (t) => {
  const answers = ["dropped", { status: 200, body: `{"allowed": true, "as_of": "${NOW}"}` }];
  const client = connect(t, (await stub(t, () => answers.shift())).url);
  const asked = { customer: "acme", timeoutMs: 60_000 };
  assert.ok((await client.check({ ...asked, whenUnreachable: "deny" })).allowed);
});

test("a heartbeat that fails is seen, and holds up no event", async (t) => {
  const server = await stub(t, (request) => {
    return request.path === "/v1/events" ? taking(request) : { status: 403 };
  });
  const client = connect(t, server.url);
  client.track(USE);
  assert.ok(await client.flush());
  assert.match(client.lastError ?? "", /403/);
});

test("what is tracked while the client closes is delivered before it signs off", async (t) => {
  const server = await stub(t, (request) => {
    if (server.ids().join() === "early") client.track({ ...USE, id: "late" });
    return taking(request);
  });
  const client = connect(t, server.url);
  client.track({ ...USE, id: "early" });
  assert.ok(await client.close({ signOff: false }));
  assert.deepEqual(server.ids(), ["early", "late"]);
  assert.deepEqual(server.beats().at(-1), { at: NOW, producer: client.producer, sent: 2, last: true });
  assert.throws(() => client.track(USE), /closed/);
});

test("with no disk, the queue is bounded and what is left is handed back", async (t) => {
  const [taken, problems] = [[], []].map(() => /** @type {any[]} */ ([]));
  const onProblem = async ({ outcome, id }) => {
    problems.push([outcome, id]);
    throw new Error("a handler's failure stops nothing");
  };
  const client = connect(t, await closedPort(t), { maxSpoolBytes: 1_000, onProblem });
  assert.throws(() => {
    for (let n = 0; n < 100; n++) taken.push(["undelivered", client.track(USE)]);
  }, SpoolFull);
  assert.equal(await client.close({ timeoutMs: 0 }), false);
  assert.deepEqual([problems, taken.length], [taken, 8]);
});

test("with no disk, a program that may write no file delivers as it exits", async (t) => {
  const server = await stub(t);
  const dist = new URL("../dist/", import.meta.url);
  const program = `
    import { Client } from "${dist}index.js";
    const client = new Client({ url: "${server.url}", key: "key", spool: null, flushMs: ${HOUR} });
    setTimeout(() => client.track({ customer: "acme", type: "use", id: "e" }));`;
  const flags = process.allowedNodeEnvironmentFlags;
  await promisify(execFile)(process.execPath, [
    flags.has("--permission") ? "--permission" : "--experimental-permission",
    ...(flags.has("--allow-net") ? ["--allow-net"] : []),
    `--allow-fs-read=${fileURLToPath(new URL("..", dist))}*`,
    "--input-type=module",
    `--eval=${program}`,
  ]);
  assert.deepEqual([server.ids(), server.beats().at(-1).last], [["e"], true]);
});
