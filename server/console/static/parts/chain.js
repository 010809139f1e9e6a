// The verdict on a session's hash chains, in words.

import { tag } from "./page.js";

const VERDICTS = {
  valid: ["Verified", "good", "Every record is present and unchanged."],
  unchained: ["Unchained", null, "The sender did not chain its records, so they cannot be checked."],
  untrusted: ["Untrusted key", null, "The chain is intact, but the key that signed it is not among the trusted ones."],
  cut: ["Cut short", "warning", "The chain has no end. The session may still be running, or its process died."],
  missing: ["Records missing", "warning", "Some records never arrived. Those that did are unchanged."],
  edited: ["Edited", "critical", "A record was changed after it was written."],
  forged: ["Forged", "critical", "A signature does not match its chain."],
};

export const chainTag = (verdict) => tag(...VERDICTS[verdict]);
