/** One request to the server, within one deadline. */

import { codeOf, inWords, Unreachable } from "./errors.js";
import { fieldsOf } from "./json.js";
import type { Settings } from "./settings.js";

export interface Answer {
  status: number;
  retryAfter: string;
  text: string;
}

export interface Post {
  path: string;
  body: string | Uint8Array;
  timeoutMs: number;
  headers?: Record<string, string>;
  signal?: AbortSignal;
}

// What a kept-alive connection gives if the server has just closed it.
const STALE = new Set<string | undefined>(["UND_ERR_SOCKET", "ECONNRESET", "EPIPE"]);

/** Every request that the SDK makes is harmless to repeat. */
export async function post({ url, key }: Settings, request: Post): Promise<Answer> {
  const ending = new AbortController();
  const end = () => {
    ending.abort(new Error(`no answer within ${request.timeoutMs} ms`));
  };
  const timer = setTimeout(end, request.timeoutMs);
  request.signal?.addEventListener("abort", end);

  const attempt = async (): Promise<Answer> => {
    request.signal?.throwIfAborted();
    const response = await fetch(new URL(request.path, url), {
      method: "POST",
      body: request.body,
      headers: {
        Authorization: `Bearer ${key}`,
        "Content-Type": "application/json",
        ...request.headers,
      },
      redirect: "manual",
      signal: ending.signal,
    });
    const retryAfter = response.headers.get("Retry-After") ?? "";
    return { status: response.status, retryAfter, text: await response.text() };
  };

  try {
    return await attempt().catch((error: unknown) => {
      if (error instanceof Error && STALE.has(codeOf(error.cause))) return attempt();
      throw error;
    });
  } catch (cause) {
    throw new Unreachable(`the server cannot be reached: ${inWords(cause)}`, { cause });
  } finally {
    clearTimeout(timer);
    request.signal?.removeEventListener("abort", end);
  }
}

export function described({ status, text }: Answer): string {
  const { detail } = fieldsOf(text);
  return `the server answered ${status}: ${typeof detail === "string" ? detail : text.slice(0, 300)}`;
}
