/** The cases in sdks/vectors.json, which the SDKs for Python and Go run too. */

import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";

import { Refused, Unreachable } from "../dist/index.js";
import { NotTaken, problemsIn } from "../dist/receipts.js";
import { privateUrl } from "../dist/settings.js";
import { closedPort, connect, stub } from "./support.js";

const vectors = JSON.parse(readFileSync(new URL("../../vectors.json", import.meta.url), "utf8"));
const TAGS = {
  $decimal: String,
  $integer: BigInt,
  $float: Number,
  $repeat: (count) => "x".repeat(count),
  $nest: (depth) => JSON.parse(`${'{"a":'.repeat(depth)}1${"}".repeat(depth)}`),
  $broken_text: () => "\ud800",
};

function each(section, run) {
  assert.ok(vectors[section].length);
  for (const vector of vectors[section]) {
    test(`${section}: ${vector.name ?? vector.url ?? vector.header}`, (t) => run(vector, t));
  }
}

function native(value, tags = TAGS) {
  return JSON.parse(JSON.stringify(value), (_, item) => {
    const [tag] = Object.keys(item ?? {});
    return tag in tags ? tags[tag](item[tag]) : item;
  });
}

/** @returns {any} */
function camelCased(fields) {
  const renamed = (name) => name.replace(/_(.)/g, (_, letter) => letter.toUpperCase());
  return Object.fromEntries(Object.entries(fields).map(([name, item]) => [renamed(name), item]));
}

function checkOf(vector, whenUnreachable) {
  const { expiresInSeconds: seconds, ...rest } = camelCased(native(vector.check));
  return { ...rest, expiresInMs: seconds && seconds * 1_000, whenUnreachable, timeoutMs: 60_000 };
}

async function facing(vector, t) {
  if (vector.failure === "closed_port") return connect(t, await closedPort(t));
  return connect(t, (await stub(t, () => vector.failure ?? vector)).url);
}

function saying(kind, why = "") {
  return (error) => error instanceof kind && error.message.includes(why);
}

each("refused_events", async (vector, t) => {
  const server = await stub(t);
  const client = connect(t, server.url);
  assert.throws(() => client.track(camelCased(native(vector.event))), saying(Refused, vector.why));
  assert.deepEqual([await client.close(), server.heard], [true, []]);
});

each("written_events", async (vector, t) => {
  const server = await stub(t);
  const client = connect(t, server.url);
  client.track(camelCased(native(vector.event)));
  assert.ok(await client.close());
  const [{ body, text }] = server.batches();
  // JSON.parse rounds large integers, so `contains` checks their digits.
  assert.deepEqual(body, [native(vector.wire, { ...TAGS, $integer: /** @type {any} */ (Number) })]);
  for (const part of vector.contains ?? []) assert.ok(text.includes(part), part);
});

each("derived_ids", async (vector, t) => {
  const client = connect(t, (await stub(t)).url);
  assert.equal(client.track(camelCased(vector.event)), vector.id);
  await client.close();
});

each("receipts", ({ status, body, receipt }) => {
  const events = ["first", "second"];
  const read = () => problemsIn({ status, text: body, retryAfter: "" }, events);
  if (!receipt) return assert.throws(read, NotTaken);
  assert.deepEqual(
    read().map((problem) => problem.json),
    JSON.parse(body).problems.map((problem) => events[problem.index]),
  );
});

each("retry_after", ({ header, seconds }) => {
  assert.equal(new NotTaken({ status: 429, text: "", retryAfter: header }).waitSeconds, seconds);
});

each("check_requests", async (vector, t) => {
  const server = await stub(t, () => vectors.check_answers[0]);
  const client = connect(t, server.url);
  await client.check(checkOf(vector, "throw"));
  await client.close();
  assert.deepEqual(
    server.heard.map(({ path, body }) => [path, body]),
    [["/v1/checks", vector.body]],
  );
});

each("refused_checks", async (vector, t) => {
  const server = await stub(t);
  await assert.rejects(connect(t, server.url).check(checkOf(vector, "allow")), Refused);
  assert.deepEqual(server.heard, []);
});

each("check_answers", async (vector, t) => {
  const client = await facing(vector, t);
  const timeoutMs = vector.failure === "silence" ? 50 : 60_000;
  for (const [choice, expected] of Object.entries(vectors.check_outcomes[vector.outcome])) {
    const whenUnreachable = /** @type {any} */ (choice.replace("raise", "throw"));
    const asking = client.check({ customer: "acme", whenUnreachable, timeoutMs });
    if (expected === "refused_error") await assert.rejects(asking, saying(Refused, vector.why));
    else if (expected === "unreachable_error") await assert.rejects(asking, Unreachable);
    else if (expected === "answer") assert.deepEqual(await asking, camelCased(vector.answer));
    else {
      const { allowed, reason } = await asking;
      assert.deepEqual({ allowed, reason }, expected);
    }
  }
});

each("release_answers", async (vector, t) => {
  const client = await facing(vector, t);
  const asking = client.release({ customer: "acme", requestId: "r", timeoutMs: 60_000 });
  if (vector.outcome === "answer") return assert.equal(await asking, vector.released);
  await assert.rejects(asking, saying(vector.why ? Refused : Unreachable, vector.why));
});

each("urls", ({ url, allow_http = false, ok, events }) => {
  if (ok) assert.equal(new URL("v1/events", privateUrl(url, allow_http)).href, events);
  else assert.throws(() => privateUrl(url, allow_http), Refused);
});
