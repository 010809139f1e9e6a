// What a person can decide about an incident, and how to take it back.

import { ApiError, path, send } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { moment, now } from "../lib/format.js";
import { icon } from "./icons.js";

const SILENCES = { 60: "1 hour", 240: "4 hours", 720: "12 hours", 1440: "1 day", 10080: "1 week" };

/** The buttons for whatever has not been decided yet. */
export function decisionButtons(route, incident, decisions) {
  const decide = (verb, body) => send("POST", path`incidents/${incident.incidentId}/${verb}`, body).then(route.refresh);
  const isOpenTo = (kind) => !decisions.some((decision) => decision.kind === kind);
  const button = (click, ...words) => h("button", { on: { click } }, words);

  const silence = () =>
    ask("Silence this incident", "Nobody is paged for it. Its alerts are still recorded.", "Silence", {
      field: select("For", "minutes", Object.entries(SILENCES)),
      act: (form) => decide("silence", form),
    });
  const expect = () =>
    ask("Mark as expected", "This pattern raises no more alerts, and is learnt as normal.", "Mark as expected", {
      field: select("For", "agentId", [...incident.agentIds.map((id) => [id, id]), ["", "Every agent"]]),
      act: ({ agentId, note }) => decide("expect", { agentId: agentId || null, note }),
    });
  return [
    !incident.resolvedAt &&
      isOpenTo("acknowledge") &&
      button(() => decide("acknowledge").catch(tell), icon("check"), "Acknowledge"),
    isOpenTo("silence") && button(silence, icon("silence"), "Silence…"),
    !(incident.resolvedAt && !isOpenTo("expect")) && button(expect, "Mark as expected…"),
  ];
}

export const isInForce = (decision) => decision.kind !== "silence" || decision.until > now();

export function describeDecision(decision) {
  if (decision.kind === "acknowledge") return `Acknowledged ${moment(decision.at)}`;
  if (decision.kind === "silence") return `Silenced until ${moment(decision.until)}`;
  return `Expected of ${decision.agentId ?? "every agent"}`;
}

export function undoButton(route, address) {
  const click = () => send("DELETE", address).then(route.refresh, tell);
  return h("button.quiet", { on: { click } }, "Undo");
}

const select = (label, name, options) =>
  h(
    "label",
    label,
    h(
      "select",
      { name },
      options.map(([value, words]) => h("option", { value }, words)),
    ),
  );

function open(title, ...body) {
  const dialog = h("dialog", { "aria-label": title, on: { close: () => dialog.remove() } }, h("h2", title), body);
  document.body.append(dialog);
  dialog.showModal();
  return dialog;
}

function tell(error) {
  if (!(error instanceof ApiError)) throw error;
  const close = h("button", { on: { click: () => dialog.close() } }, "Close");
  const dialog = open("That was not saved", h("p.sentence", `${error.message}.`), h("footer", close));
}

function ask(title, consequence, verb, { field, act }) {
  const problem = h("p.problem.sentence", { role: "alert" });

  function submit(event) {
    event.preventDefault();
    act(Object.fromEntries(new FormData(event.target))).then(
      () => dialog.close(),
      (error) => fill(problem, `${error.message}.`),
    );
  }

  const cancel = h("button", { type: "button", on: { click: () => dialog.close() } }, "Cancel");
  const note = h("label", "Note", h("input", { name: "note", maxlength: 256, placeholder: "Optional" }));
  const form = h("form", { on: { submit } }, field, note, problem, h("footer", cancel, h("button.primary", verb)));
  const dialog = open(title, h("p", consequence), form);
}
