// Captured values, always as text.

import { h } from "../lib/dom.js";

const AROUND_CHARS = 200;

export const valueBlock = (value) => h("pre", typeof value === "string" ? value : JSON.stringify(value, null, 2));

const sentences = (text) => text.split(/(?<=[.!?]\s)/);

function* leaves(value) {
  if (value !== null && typeof value === "object") for (const inner of Object.values(value)) yield* leaves(inner);
  else if (value != null) yield String(value);
}

/** The sentences around an argument's value in the output that it came from, if both were captured. */
export function passage(output, input, key) {
  const needles = [...leaves(input?.[key] ?? input)].sort((a, b) => b.length - a.length);
  for (const needle of needles.filter(Boolean)) {
    for (const text of leaves(output)) {
      const at = text.indexOf(needle);
      if (at < 0) continue;
      const end = at + needle.length;
      const before = sentences(text.slice(Math.max(0, at - AROUND_CHARS), at))
        .slice(-2)
        .join("");
      const after = sentences(text.slice(end, end + AROUND_CHARS))
        .slice(0, 2)
        .join("");
      return h(
        "blockquote",
        before.length < at && "… ",
        before,
        h("mark", needle),
        after,
        end + after.length < text.length && "…",
      );
    }
  }
  return null;
}
