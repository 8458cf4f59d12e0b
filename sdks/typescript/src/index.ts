export type { Check, CheckResult, Reason, WhenUnreachable } from "./checks.js";
export { Client } from "./client.js";
export { MeterbookError, Refused, SpoolFailed, SpoolFull, Unreachable } from "./errors.js";
export type { UsageEvent } from "./events.js";
export type { ClientOptions, Logger, Problem } from "./settings.js";
