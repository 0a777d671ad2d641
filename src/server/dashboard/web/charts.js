// The last two minutes, from the differences between one poll's totals and the next.
import { byId, count, duration, element, percent, rate, size } from "./common.js";

const SPAN = 120; // seconds

// `of` gets the totals and how much each has grown. Where nothing happened it gives NaN, and the line skips that time.
const charts = [
  { title: "Prefill", show: rate, of: (_, more) => (more.prompt_tokens - more.cached_tokens) / more.prefill_seconds },
  { title: "Decode", show: rate, of: (_, more) => more.generated_tokens / more.time },
  { title: "First token", show: duration, of: (_, more) => more.first_token_seconds / more.first_tokens },
  { title: "Running", show: count, of: (totals) => totals.running },
  { title: "Cache hits", show: percent, top: 1, of: (_, more) => more.cached_tokens / more.prompt_tokens },
  { title: "Drafts accepted", show: percent, top: 1, of: (_, more) => more.accepted_drafts / more.drafts },
  { title: "Weights and KV", show: size, of: (totals) => totals.memory },
  { title: "Queue", show: count, of: (totals) => totals.waiting },
];

const svg = (tag) => document.createElementNS("http://www.w3.org/2000/svg", tag);

for (const chart of charts) {
  Object.assign(chart, { points: [], path: svg("path"), latest: element("b"), peak: element("span") });
  const picture = svg("svg");
  picture.setAttribute("viewBox", "0 0 1 1");
  picture.setAttribute("preserveAspectRatio", "none");
  picture.append(chart.path);
  byId("charts").append(
    element("figure", {}, element("figcaption", {}, element("span", {}, chart.title), chart.peak), chart.latest, picture),
  );
}

function draw(chart, now) {
  chart.points = chart.points.filter((point) => point.time > now - SPAN);
  const peak = Math.max(...chart.points.map((point) => point.value));
  const top = chart.top ?? (peak || 1);
  const places = chart.points.map((point) => `${1 - (now - point.time) / SPAN} ${1 - point.value / top}`);
  chart.path.setAttribute("d", places.length ? `M ${places[0]} L ${places.join(" ")}` : "");
  chart.latest.textContent = chart.show(chart.points.at(-1)?.value);
  chart.peak.textContent = peak > 0 ? `peak ${chart.show(peak)}` : "";
}

let last = null;

export function updateCharts(status) {
  const totals = { time: performance.now() / 1000 };
  for (const model of status.models)
    for (const [name, value] of Object.entries(model.totals)) totals[name] = (totals[name] ?? 0) + value;
  const before = last?.started === status.started ? last.totals : totals;
  const more = Object.fromEntries(Object.entries(totals).map(([name, value]) => [name, value - before[name]]));
  last = { started: status.started, totals };
  for (const chart of charts) {
    const value = chart.of(totals, more);
    if (Number.isFinite(value)) chart.points.push({ time: totals.time, value });
    draw(chart, totals.time);
  }
}
