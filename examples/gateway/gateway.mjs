// A gateway that checks before each request, and reports the usage after it.

import { randomUUID } from "node:crypto";
import { createServer } from "node:http";

// Build it first, with `npm run build` there. In your own project, import from "meterbook".
import { Client } from "../../sdks/typescript/dist/index.js";

const { METERBOOK_URL = "", METERBOOK_KEY = "", SPOOL = "", PORT = "0" } = process.env;
const meterbook = new Client({ url: METERBOOK_URL, key: METERBOOK_KEY, spool: SPOOL });

/** @type {(path: string) => Promise<[status: number, text: string]>} */
async function complete(path) {
  const { pathname, searchParams: query } = new URL(path, "http://127.0.0.1");
  const customer = query.get("customer");
  const tokens = query.get("tokens") ?? "";
  if (pathname !== "/complete" || !customer || !/^\d+$/.test(tokens)) {
    return [400, "POST /complete?customer=C&tokens=N"];
  }

  // Never take the id from the caller, who could use one reservation again and again.
  const requestId = randomUUID();
  const { allowed, reason } = await meterbook.check({
    customer,
    reserve: "1.00",
    requestId,
    whenUnreachable: "deny",
  });
  if (!allowed) return [reason === "unreachable" ? 503 : 402, String(reason)];
  // The real work goes here. If it fails, call meterbook.release({ customer, requestId }).
  meterbook.track({ customer, type: "llm.call", requestId, data: { tokens: BigInt(tokens) } });
  return [200, "done"];
}

const server = createServer(async (request, response) => {
  if (request.method !== "POST") return response.writeHead(405).end();
  try {
    const [status, text] = await complete(request.url ?? "");
    response.writeHead(status).end(text);
  } catch (error) {
    console.error(error);
    response.writeHead(500).end("billing failed");
  }
});

server.listen(Number(PORT), "127.0.0.1", () => {
  const { port } = /** @type {import("node:net").AddressInfo} */ (server.address());
  console.log(`listening on ${port}`);
});
// Requests finish, and track their usage, before the client closes.
process.once("SIGTERM", () => server.close(() => meterbook.close()));
