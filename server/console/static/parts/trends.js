// Small charts of activity over time. plotly.js is large, so it loads only once they are in sight.
// It would read markup in a label, so it is given nothing but numbers and our own words.

import { fill, h } from "../lib/dom.js";
import { compact, duration, now, percent, plural } from "../lib/format.js";

const MERGED = 2;

const total = (points, field) => points.reduce((sum, point) => sum + point[field], 0);

/** `of` takes some points and the minutes that they span. An axis reaches at `least` that high, so calm looks flat. */
const MEASURES = [
  {
    title: "Steps a minute",
    show: compact,
    axis: "~s",
    showsAlerts: true,
    of: (points, minutes) => total(points, "steps") / minutes,
  },
  {
    title: "Failed calls",
    show: percent,
    axis: "~%",
    least: 0.04,
    of: (points) => total(points, "errors") / total(points, "calls"),
  },
  {
    title: "Mean latency",
    show: duration,
    axis: "~s",
    unit: "s", // With the prefix that the axis adds, 0.2 reads as 200ms.
    scale: 1 / 1000,
    of(points) {
      const timed = points.filter((point) => point.meanLatencyMs != null);
      return timed.reduce((sum, point) => sum + point.meanLatencyMs * point.calls, 0) / total(timed, "calls");
    },
  },
  {
    title: "Tokens a minute",
    show: compact,
    axis: "~s",
    of: (points, minutes) => (total(points, "inputTokens") + total(points, "outputTokens")) / minutes,
  },
];

let library;

const loadLibrary = () =>
  (library ??= new Promise((resolve) => {
    const on = { load: () => resolve(window.Plotly), error: () => (library = null) }; // The next refresh tries again.
    document.head.append(h("script", { src: "console/plotly.js", on }));
  }));

const idle = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));

/** Plotly shows times as it is given them, with no zone. */
const local = (epochMs) => epochMs - new Date(epochMs).getTimezoneOffset() * 60_000;

/** `update(trend, onsetMs)` redraws. Ticks along the foot mark alerts, and a line marks the onset. */
export function createTrends(route) {
  const panels = MEASURES.map((measure) => ({ measure, value: h(".value"), plot: h(".plot") }));
  const element = h(
    ".trends",
    panels.map((p) => h("figure.card", h(".label", p.measure.title), p.value, p.plot)),
  );
  let latest, drawn, isInSight;

  async function draw() {
    if (!isInSight || !latest) return;
    const plotly = await loadLibrary();
    if (drawn === latest) return;
    drawn = latest;
    for (const { measure, plot } of panels) {
      await idle();
      if (!element.isConnected) return;
      plotly.react(plot, figure(measure, latest));
    }
  }

  const observer = new IntersectionObserver((changes) => {
    isInSight = changes.at(-1).isIntersecting;
    draw();
  });
  observer.observe(element);
  route.signal.addEventListener("abort", () => {
    observer.disconnect();
    for (const { plot } of panels) window.Plotly?.purge(plot);
  });

  function update({ points, stepMs }, onsetMs) {
    const active = points.slice(
      Math.max(
        points.findIndex((point) => point.steps),
        0,
      ),
    );
    const [minutes, alerts] = [Math.max(now() - active[0].at, 10_000) / 60_000, total(points, "alerts")];
    for (const { measure, value } of panels) {
      const key = measure.showsAlerts && alerts > 0 && h("small.alerts", `▲ ${plural(alerts, "alert")}`);
      fill(value, measure.show(measure.of(active, minutes)), h("small", "overall"), key);
    }
    const next = { points, stepMs, onsetMs };
    if (JSON.stringify(next) !== JSON.stringify(latest)) latest = next;
    draw();
  }

  return { element, update };
}

/** Colours come from the style sheet, so that they follow the theme. */
function figure(measure, { points, stepMs, onsetMs }) {
  // A panel is too narrow for every point. Groups keep to the clock, so that the line holds its shape as time passes.
  const groups = [...Map.groupBy(points, (point) => Math.floor(point.at / (MERGED * stepMs))).values()];
  // The last point is still filling. By itself it would look like a fall.
  const finished = groups.at(-1).length === 1 ? groups.slice(0, -1) : groups;
  const minutes = (group) => (Math.min(group.at(-1).at + stepMs, now()) - group[0].at) / 60_000;
  const values = finished.map((group) => measure.of(group, minutes(group)));
  const alerted = measure.showsAlerts ? groups.filter((group) => total(group, "alerts")) : [];
  const middle = (group) => local(group[0].at + (group.length * stepMs) / 2);
  const axis = { fixedrange: true, ticklabelstandoff: 4, zeroline: false, showline: false };
  const x = local(onsetMs);
  return {
    data: [
      {
        x: finished.map(middle),
        y: values.map((value) => (Number.isFinite(value) ? value * (measure.scale ?? 1) : null)),
        text: values.map(measure.show),
        mode: values.filter(Number.isFinite).length > 1 ? "lines" : "markers",
        fill: "tozeroy",
        connectgaps: true,
        line: { width: 1.5 },
        hovertemplate: "%{x|%H:%M}  %{text}<extra></extra>",
      },
      {
        x: alerted.map(middle),
        y: alerted.map(() => 0),
        text: alerted.map((group) => total(group, "alerts")),
        mode: "markers",
        marker: { symbol: "triangle-up", size: 7 },
        cliponaxis: false,
        hovertemplate: "%{x|%H:%M}  alerts: %{text}<extra></extra>",
      },
    ],
    layout: {
      showlegend: false,
      hovermode: "closest",
      hoverdistance: -1,
      margin: { l: 44, r: 12, t: 6, b: 22 },
      paper_bgcolor: "rgba(0,0,0,0)",
      plot_bgcolor: "rgba(0,0,0,0)",
      font: { size: 10 },
      hoverlabel: { bgcolor: "#232a3b", bordercolor: "#232a3b", font: { color: "#fff", size: 12 } },
      xaxis: {
        ...axis,
        type: "date",
        showgrid: false,
        nticks: 5,
        range: [local(points[0].at), local(points.at(-1).at + stepMs)],
        tickformat: stepMs * points.length > 2 * 86_400_000 ? "%b %-d" : "%H:%M",
      },
      yaxis: {
        ...axis,
        nticks: 4,
        tickformat: measure.axis,
        ticksuffix: measure.unit,
        range: [0, 1.1 * (measure.scale ?? 1) * Math.max(measure.least ?? 4, ...values.filter(Number.isFinite))],
      },
      shapes: onsetMs
        ? [{ type: "line", x0: x, x1: x, y0: 0, y1: 1, yref: "paper", line: { width: 1, dash: "dot" } }]
        : [],
    },
    config: { displayModeBar: false, responsive: true },
  };
}
