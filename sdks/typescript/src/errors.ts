/** The root of every error that the SDK throws on purpose. */
export class MeterbookError extends Error {
  override name = this.constructor.name;
}

/** The caller's mistake. Nothing was queued or changed, and trying again will not help. */
export class Refused extends MeterbookError {}

/** The server gave no answer in time. It may still have done what was asked. */
export class Unreachable extends MeterbookError {}

/** The spool cannot be used, so the event was not taken. */
export class SpoolFailed extends MeterbookError {}

/** The spool, or its disk, has no room for the event. */
export class SpoolFull extends SpoolFailed {}

/** The message of the innermost cause, since `fetch` itself says only that it failed. */
export function inWords(error: unknown): string {
  if (!(error instanceof Error)) return String(error);
  if (error.cause && !(error instanceof MeterbookError)) return inWords(error.cause);
  return error.message || (codeOf(error) ?? error.name);
}

export function codeOf(error: unknown): string | undefined {
  return (error as NodeJS.ErrnoException | undefined)?.code;
}

export function required(name: unknown, otherwise: string): string {
  if (typeof name !== "string" || !name.trim()) throw new Refused(otherwise);
  return name;
}
