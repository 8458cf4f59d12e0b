import assert from "node:assert/strict";
import { spawn } from "node:child_process";
import { once } from "node:events";
import fs from "node:fs";
import { syncBuiltinESMExports } from "node:module";
import { join } from "node:path";
import { test } from "node:test";

import { SpoolFailed, SpoolFull } from "../dist/index.js";
import { closedPort, connect, eventually, newFolder, NOW, stub, taking, USE } from "./support.js";

/** A client that tracks these events during an outage, and ends. */
async function leftBehind(t, spool, events) {
  const client = connect(t, await closedPort(t), { spool });
  const ids = events.map((event) => client.track({ ...USE, ...event }));
  assert.equal(await client.close({ timeoutMs: 0 }), false);
  return { ids, producer: client.producer };
}

/** A client in another process, where `script` calls `start` to make it and `die` to kill it. */
function killed(url, spool, script) {
  const program = `
    import fs from "node:fs";
    import { syncBuiltinESMExports } from "node:module";
    import { Client } from ${JSON.stringify(new URL("../dist/index.js", import.meta.url))};
    const die = () => process.kill(process.pid, "SIGKILL");
    function start() {
      syncBuiltinESMExports();
      return new Client(${JSON.stringify({ url, key: "key", spool })});
    }
    ${script}`;
  const child = spawn(process.execPath, ["--input-type=module", "--eval", program]);
  return once(child, "exit").then(([, signal]) => assert.equal(signal, "SIGKILL"));
}

function segments(spool) {
  const names = fs.readdirSync(spool, { recursive: true, encoding: "utf8" });
  return names.filter((name) => /\d\.log$/.test(name)).map((name) => join(spool, name));
}

function bulky(count) {
  return Array.from({ length: count }, (_, n) => ({ data: { n, note: "é\u2028".repeat(2_000) } }));
}

function signOffs(server) {
  const lasts = server.beats().filter(({ last }) => last);
  return Object.fromEntries(lasts.map(({ producer, sent }) => [producer, sent]));
}

test("the next client delivers a backlog in order, signs it off and clears it away", async (t) => {
  const [spool, server] = [join(newFolder(), "a-long-path-".repeat(12)), await stub(t)];
  const { ids, producer } = await leftBehind(t, spool, bulky(350));
  assert.equal(segments(spool).length, 4);
  const next = connect(t, server.url, { spool });
  assert.ok(await next.close());
  assert.deepEqual(server.ids(), ids);
  assert.deepEqual(signOffs(server), { [producer]: 350, [next.producer]: 0 });
  assert.deepEqual(fs.readdirSync(spool), []);
});

test("delivery makes room, on the disk too", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const client = connect(t, server.url, { spool, maxSpoolBytes: 3 << 20 });
  const ids = [];
  for (let round = 0; round < 3; round++) {
    assert.throws(() => {
      for (const event of bulky(400)) ids.push(client.track({ ...USE, ...event }));
    }, SpoolFull);
    assert.ok(await client.flush());
  }
  assert.ok(ids.length > 900);
  assert.deepEqual(server.ids(), ids);
  await eventually(() => segments(spool).length === 1);
});

test("what was acknowledged is not sent again", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const first = connect(t, server.url, { spool });
  first.track({ ...USE, id: "a" });
  assert.ok(await first.close({ signOff: false }));
  assert.deepEqual(signOffs(server), {});
  connect(t, server.url, { spool });
  await eventually(() => signOffs(server)[first.producer] === 1);
  assert.deepEqual(server.ids(), ["a"]);
});

test("a torn last line is no event, and a garbled count only causes repeats", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const { ids, producer } = await leftBehind(t, spool, [{}, {}, {}]);
  const [path] = segments(spool);
  fs.truncateSync(path, fs.statSync(path).size - 20);
  fs.writeFileSync(join(path, "../sent"), "\0".repeat(16));
  assert.ok(await connect(t, server.url, { spool }).close());
  assert.deepEqual([server.ids(), signOffs(server)[producer]], [ids.slice(0, 2), 2]);
});

test("a damaged line is kept and never billed, and the server sees the gap", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const events = [1, 7, 1, 7].map((units) => ({ data: { units } }));
  const { ids, producer } = await leftBehind(t, spool, events);
  const [path] = segments(spool);
  fs.writeFileSync(path, fs.readFileSync(path, "utf8").replaceAll('"units":7', '"units":9'));
  assert.ok(await connect(t, server.url, { spool }).close());
  const firsts = server.batches().map(({ headers }) => headers["meterbook-first"]);
  assert.deepEqual([server.ids(), firsts], [[ids[0], ids[2]], ["1", "3"]]);
  assert.equal(signOffs(server)[producer], 4);
  assert.equal(fs.readFileSync(join(spool, "damaged.log"), "utf8").match(/"units":9/g)?.length, 2);
});

test("a write that fails halfway takes no event, and spoils no other", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const client = connect(t, await closedPort(t), { spool });
  client.track({ ...USE, id: "before" });
  const { writeSync } = fs;
  const filling = t.mock.method(fs, "writeSync", (file, bytes, offset, length, position) => {
    if (offset) throw Object.assign(new Error("no space"), { code: "ENOSPC" });
    return writeSync(file, bytes, offset, length - 1, position);
  });
  syncBuiltinESMExports();
  assert.throws(() => client.track({ ...USE, ...bulky(1)[0] }), SpoolFull);
  filling.mock.restore();
  syncBuiltinESMExports();
  client.track({ ...USE, id: "after" });
  await client.close({ timeoutMs: 0 });
  assert.ok(await connect(t, server.url, { spool }).close());
  assert.deepEqual([server.ids(), fs.readdirSync(spool)], [["before", "after"], []]);
});

test("a living client's queue is left alone, and an ended one's is adopted once", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const living = connect(t, await closedPort(t), { spool });
  const ids = [living.track(USE), living.track(USE)];
  const others = [1, 2, 3, 4].map(() => connect(t, server.url, { spool }));
  const flushed = async () => (await Promise.all(others.map((c) => c.flush()))).every(Boolean);
  assert.deepEqual([await flushed(), server.ids()], [true, []]);
  await living.close({ timeoutMs: 0 });
  assert.deepEqual([await flushed(), server.ids()], [true, ids]);
});

for (const [moment, target] of [["adopts a queue", /./], ["clears a queue away", /spent-/]]) {
  test(`a client that is killed as it ${moment} leaves nothing behind`, async (t) => {
    const [spool, server] = [newFolder(), await stub(t)];
    const event = JSON.stringify({ ...USE, id: "a" });
    await killed(server.url, spool, `start().track(${event}); die()`);
    const script = `
      const { rename } = fs.promises;
      fs.promises.rename = (from, to) => rename(from, to).then(() => ${target}.test(to) && die());
      await start().close()`;
    await killed(server.url, spool, script);
    assert.ok(await connect(t, server.url, { spool }).close());
    assert.deepEqual([server.ids(), fs.readdirSync(spool)], [["a"], []]);
  });
}

test("a socket with no queue is removed, unless its client may be starting", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const sockets = () => fs.readdirSync(spool).filter((name) => name.endsWith(".sock"));
  const living = connect(t, server.url, { spool });
  const livings = sockets();
  await killed(server.url, spool, "fs.mkdirSync = (_, how) => how.recursive || die(); start()");
  assert.ok(await connect(t, server.url, { spool }).close());
  assert.equal(sockets().length, 2);

  const earlier = new Date(Date.now() - 61_000);
  for (const name of sockets()) fs.utimesSync(join(spool, name), earlier, earlier);
  assert.ok(await connect(t, server.url, { spool }).close());
  assert.deepEqual(sockets(), livings);
  assert.deepEqual([await living.close(), fs.readdirSync(spool)], [true, []]);
});

test("a heartbeat vouches for no more than the earliest adopted event", async (t) => {
  const spool = newFolder();
  await leftBehind(t, spool, [...bulky(150), { occurredAt: "2026-03-01T00:00:00Z" }]);
  let isDown = true;
  const server = await stub(t, (request) => {
    return isDown && request.path === "/v1/events" ? { status: 503 } : taking(request);
  });
  const client = connect(t, server.url, { spool });
  await eventually(() => client.lastError);
  assert.deepEqual([server.beats()[0].at, client.pending], ["2026-02-28T23:59:59.999999Z", 151]);
  isDown = false;
  assert.ok(await client.close({ timeoutMs: 60_000 }));
  assert.equal(server.beats().at(-1).at, NOW);
});

test("a queue that cannot be read stops heartbeats, but no other event", async (t) => {
  const [spool, server] = [newFolder(), await stub(t)];
  const { ids } = await leftBehind(t, spool, [{}]);
  fs.mkdirSync(join(segments(spool)[0], "../9.log"));
  const client = connect(t, server.url, { spool });
  client.track({ ...USE, id: "own" });
  assert.deepEqual([await client.flush(), server.ids(), server.beats()], [false, ["own"], []]);
  assert.match(client.lastError ?? "", /EISDIR/);
  fs.rmdirSync(segments(spool).find((path) => path.endsWith("/9.log")) ?? "");
  assert.deepEqual([await client.close(), server.ids()], [true, ["own", ...ids]]);
});

test("a spool that is deleted or cannot be made fails loudly", async (t) => {
  const [spool, url] = [newFolder(), await closedPort(t)];
  const client = connect(t, url, { spool });
  client.track(USE);
  assert.throws(() => connect(t, url, { spool: segments(spool)[0] }), SpoolFailed);
  fs.rmSync(spool, { recursive: true });
  assert.throws(() => client.track(USE), SpoolFailed);
});
