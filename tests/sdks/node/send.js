// Sends 15.25 of usage through one vendor's own SDK: node send.js VENDOR URL KEY CUSTOMER
import { strictEqual } from "node:assert";
import process from "node:process";
import { URL } from "node:url";

import Metronome from "@metronome/sdk";
import { OpenMeter } from "@openmeter/sdk";
import { Client as Lago } from "lago-javascript-client";
import Orb from "orb-billing";
import Stripe from "stripe";

const [vendor, url, key, customer] = process.argv.slice(2);
const { hostname, port } = new URL(url);
strictEqual(hostname, "127.0.0.1");
const timestamp = "2026-03-10T00:00:00Z";
const seconds = Date.parse(timestamp) / 1000;

/** @param {string} secret */
const stripeWith = (secret) => new Stripe(secret, { host: hostname, port, protocol: "http" });

/** @type {Record<string, () => Promise<void>>} */
const senders = {
  async stripe() {
    /** @param {string} identifier @param {string} value */
    const event = (identifier, value) => ({
      event_name: "use",
      identifier,
      payload: { stripe_customer_id: customer, value },
    });
    const { billing, v2, customers } = stripeWith(key);
    const made = await billing.meterEvents.create({ ...event("a", "1.25"), timestamp: seconds });
    strictEqual(made.timestamp, seconds);
    await v2.billing.meterEvents.create({ ...event("b", "6"), timestamp });
    const session = await v2.billing.meterEventSession.create();
    const stream = stripeWith(session.authentication_token).v2.billing.meterEventStream;
    await stream.create({ events: [event("c", "8"), event("d", "100")] });
    await billing.meterEventAdjustments.create({
      event_name: "use",
      type: "cancel",
      cancel: { identifier: "d" },
    });
    // One route that does not exist, and one that is Meterbook's own and refuses this key.
    for (const call of [() => billing.meters.list(), () => customers.list()]) {
      strictEqual(await call().catch((e) => e instanceof Stripe.errors.StripeError), true);
    }
  },

  async openmeter() {
    const { events } = new OpenMeter({ baseUrl: url, apiKey: key });
    const event = { type: "use", subject: customer, time: new Date(timestamp) };
    await events.ingest({ ...event, id: "a", data: { value: 1.25 } });
    await events.ingest([{ ...event, id: "b", data: { value: 14 } }]);
  },

  async lago() {
    const { events } = Lago(key, { baseUrl: `${url}/api/v1` });
    const event = { external_subscription_id: customer, code: "use" };
    const { data } = await events.createEvent({
      event: { ...event, transaction_id: "a", timestamp: seconds, properties: { value: "1.25" } },
    });
    strictEqual(data.event.timestamp, timestamp);
    await events.createBatchEvents({
      events: [{ ...event, transaction_id: "b", properties: { value: "14" } }],
    });
  },

  async orb() {
    const { events } = new Orb({ apiKey: key, baseURL: `${url}/v1` });
    const event = { external_customer_id: customer, event_name: "use", timestamp };
    const answer = await events.ingest({
      events: [{ ...event, idempotency_key: "a", properties: { value: 15.25 } }],
    });
    strictEqual(answer.validation_failed.length, 0);
  },

  async metronome() {
    const { usage } = new Metronome({ bearerToken: key, baseURL: url }).v1;
    const event = { customer_id: customer, event_type: "use", timestamp };
    await usage.ingest({
      usage: [{ ...event, transaction_id: "a", properties: { value: "15.25" } }],
    });
  },
};

try {
  await senders[vendor]();
} catch (error) {
  const { status, statusCode } = /** @type {{ status?: number, statusCode?: number }} */ (error);
  process.stderr.write(`${error}\n`);
  process.stdout.write(`failed with ${status ?? statusCode}`);
  process.exitCode = 1;
}
