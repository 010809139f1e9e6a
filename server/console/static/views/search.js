// Whatever matches some text.

import { get } from "../lib/api.js";
import { fill, h } from "../lib/dom.js";
import { links } from "../lib/route.js";
import { incidentList, sessionTable } from "../parts/lists.js";
import { card, empty } from "../parts/page.js";

const HINT = "Search finds ids, agents, tools and the reasons of incidents. It never looks inside values.";

export function search(route) {
  const { q = "" } = route.query;
  const results = h(".stack");

  async function refresh() {
    const { agents = [], incidents = [], sessions = [] } = q ? await get("search", { q }) : {};
    const all = (section) => h("a", { href: links.list(section, { q }) }, "See all");
    const agentLinks = agents.map((id) => h("a.button", { href: links.agent(id) }, id));
    const cards = [
      agents.length > 0 && card("Agents", all(""), h(".wraps.padded", agentLinks)),
      incidents.length > 0 && card("Incidents", all("incidents"), incidentList(incidents)),
      sessions.length > 0 && card("Sessions", all("sessions"), sessionTable(sessions)),
    ];
    fill(results, cards.some(Boolean) ? cards : h("section.card", empty("Nothing matches", h("p", HINT))));
  }

  return { title: "Search", element: h(".page.stack", h("h1", `Results for “${q}”`), results), refresh };
}
