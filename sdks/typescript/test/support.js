/** A stub server on loopback, and clients that are aimed at it. Each ends with its test. */

import { once } from "node:events";
import { mkdtempSync, rmSync } from "node:fs";
import { createServer } from "node:http";
import { tmpdir } from "node:os";
import { join } from "node:path";
import { buffer } from "node:stream/consumers";
import { after } from "node:test";
import { setTimeout as sleep } from "node:timers/promises";
import { gunzipSync } from "node:zlib";

import { Client } from "../dist/index.js";

export const NOW = "2026-03-20T00:00:00Z";
export const USE = { customer: "acme", type: "use" };

const scratch = mkdtempSync(join(tmpdir(), "meterbook-"));
after(() => rmSync(scratch, { recursive: true }));

export function newFolder() {
  return mkdtempSync(join(scratch, "spool-"));
}

/** What a server that takes everything answers. */
export function taking({ path, body }) {
  const accepted = path === "/v1/events" ? body.length : 0;
  const receipt = { accepted, duplicate: 0, conflict: 0, rejected: 0, problems: [] };
  return { status: 200, body: JSON.stringify(receipt) };
}

/**
 * `answer` gives a status and a body, or "dropped", or "silence".
 * @param {(request: any) => any} answer
 */
export async function stub(t, answer = taking) {
  const heard = [];
  const server = createServer(async (request, response) => {
    const { url: path, headers } = request;
    const raw = await buffer(request).catch(() => undefined);
    if (!raw) return;
    const text = String(headers["content-encoding"] ? gunzipSync(raw) : raw);
    heard.push({ path, headers, text, body: JSON.parse(text) });
    const answered = await answer(heard.at(-1));
    if (answered === "dropped") request.socket.destroy();
    if (!answered.status) return;
    response.writeHead(answered.status, { Location: "/moved" }).end(answered.body);
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  const close = () => server.close().closeAllConnections();
  t.after(close);
  const to = (path) => heard.filter((request) => request.path === path);
  return {
    url: `http://127.0.0.1:${port}`,
    heard,
    close,
    batches: () => to("/v1/events"),
    ids: () => to("/v1/events").flatMap(({ body }) => body.map((event) => event.id)),
    beats: () => to("/v1/heartbeats").map(({ body }) => body),
  };
}

export async function closedPort(t) {
  const server = await stub(t);
  server.close();
  return server.url;
}

/** @param {Partial<import("../dist/index.js").ClientOptions>} options */
export function connect(t, url, options = {}) {
  const logger = { warn() {}, error() {} };
  const clock = () => new Date(NOW);
  const client = new Client({ url, key: "key", spool: null, logger, clock, ...options });
  t.after(() => client.close({ timeoutMs: 0 }));
  return client;
}

export async function eventually(isSo) {
  for (const deadline = Date.now() + 60_000; !isSo(); await sleep(10)) {
    if (Date.now() > deadline) throw new Error("it never happened");
  }
}
