// A reason's figures: what was observed, against what is usual.

import { h } from "../lib/dom.js";
import { bytes, compact, duration, percent } from "../lib/format.js";
import { meter } from "./page.js";

const UNITS = new Map([
  ...["latency", "hung-call", "stalled-run", "silence"].map((detector) => [detector, duration]),
  ["errors", percent],
  ["size", bytes],
]);

const line = (label, share, words, tone) => [h("span.label", label), meter(share, tone), h("b", words)];

/** Nothing, if the reason has no figures. */
export function comparison({ detector, observed, usual }, tone) {
  const show = UNITS.get(detector) ?? compact;
  if (usual == null) {
    const none = [h("span.label", "Usual"), h("span.faint", "This was judged without a baseline.")];
    return observed != null && h(".comparison", line("Observed", 1, show(observed), tone), none);
  }
  if (observed == null) {
    // Something that a session either does or does not do. The usual figure is the share of sessions that do.
    return h(
      ".comparison",
      line("Observed", 1, "in this session", tone),
      line("Usual", usual, `in ${percent(usual)} of sessions`),
    );
  }
  const most = Math.max(observed, usual) || 1;
  const times = usual > 0 && observed >= 2 * usual ? ` (${compact(Math.round(observed / usual))}×)` : "";
  return h(
    ".comparison",
    line("Observed", observed / most, show(observed) + times, tone),
    line("Usual", usual / most, show(usual)),
  );
}
