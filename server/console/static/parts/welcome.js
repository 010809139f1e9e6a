// What an empty console shows: how to send it something.

import { h } from "../lib/dom.js";

export function welcome() {
  const url = new URL(".", location).href.replace(/\/$/, "");
  const ways = {
    "From Python": `import straywatch

sw = straywatch.init(endpoint="${url}")
with sw.session(agent_id="my-agent", goal="Find tide tables"):
    sw.trace("web_search", lambda: "High tide is at 06:12", input={"query": "tides"})`,
    "From anything that exports OpenTelemetry": `export OTEL_EXPORTER_OTLP_ENDPOINT=${url}`,
    "From a file of records": `straywatch send traces.jsonl --endpoint ${url}`,
    "Or watch a simulated fleet": "straywatch demo",
  };
  return h(
    "section.welcome",
    h("h1", "No agent has reported yet"),
    h("p", "Send something, and this page fills by itself. If the server has API keys, senders need one too."),
    Object.entries(ways).map(([title, code]) => [h("h2", title), h("pre", code)]),
  );
}
