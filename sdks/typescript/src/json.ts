/** JSON in which no value is changed. `JSON.stringify` writes NaN as null, and a Map as {}. */

import { Refused } from "./errors.js";

const DEEPEST = 32;
// The server cannot parse numbers far beyond this, and would refuse the whole batch for ever.
const LONGEST_NUMBER = 1_000;

export function exactJson(value: unknown, depth = 0): string {
  switch (typeof value) {
    case "bigint":
      if (String(value).length > LONGEST_NUMBER) throw unwritable("a number is out of all range");
      return String(value);
    case "boolean":
      return String(value);
    case "number":
      if (!Number.isFinite(value)) throw unwritable(`${value} is not a finite number`);
      if (Math.abs(value) > Number.MAX_SAFE_INTEGER) {
        throw unwritable(`${value} may have lost digits; give a bigint or a string`);
      }
      return String(value);
    case "string":
      if (!value.isWellFormed()) throw unwritable("a string holds a lone surrogate");
      return JSON.stringify(value);
    case "object":
      return value === null ? "null" : objectJson(value, depth);
    default:
      throw unwritable(`it holds a value of the type ${typeof value}`);
  }
}

function objectJson(given: object, depth: number): string {
  const value = withoutWrapper(given);
  if (typeof value !== "object" || value === null) return exactJson(value);
  if (depth > DEEPEST) throw new Refused(`the event's data nests more than ${DEEPEST} deep`);
  if (Array.isArray(value)) {
    return `[${Array.from(value, (item) => exactJson(item, depth + 1)).join(",")}]`;
  }
  const kind = Object.prototype.toString.call(value);
  if (kind !== "[object Object]") throw unwritable(`it holds an ${kind}`);
  const fields = Object.entries(value)
    .filter(([, item]) => item !== undefined)
    .map(([name, item]) => `${exactJson(name)}:${exactJson(item, depth + 1)}`);
  return `{${fields.join(",")}}`;
}

/** A Date, or a decimal from a library, says how it is to be written. */
function withoutWrapper(value: object): unknown {
  if (!("toJSON" in value && typeof value.toJSON === "function")) return value;
  const plain = (value as { toJSON(): unknown }).toJSON();
  if (plain === null || (typeof plain === "string" && /^(NaN|-?Infinity)$/.test(plain))) {
    throw unwritable("it holds an invalid date, or a decimal that is not finite");
  }
  return plain;
}

function unwritable(why: string): Refused {
  return new Refused(`this cannot be written as JSON: ${why}`);
}

/** The fields of a JSON object, or none if the text is anything else. */
export function fieldsOf(text: string): Record<string, unknown> {
  try {
    return { ...(JSON.parse(text) as object) };
  } catch {
    return {};
  }
}
