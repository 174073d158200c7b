// Polls status.json and draws it. Names from the cluster only ever become text nodes.
"use strict";

const POLL_MS = 1000;
const WINDOW_MS = 120_000;
const SVG = "http://www.w3.org/2000/svg";

const count = (n) => Math.round(n).toLocaleString("en");
const percent = (share) => `${(100 * share).toFixed(1)}%`;
const sum = (items, field) => items.reduce((total, item) => total + item[field], 0);

function bytes(n) {
  const power = Math.min(5, Math.floor(Math.log2(Math.max(n, 1)) / 10));
  return `${(n / 1024 ** power).toFixed(power ? 1 : 0)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
}

// Each series reads one sample of rates. NaN leaves a gap.
const CHARTS = [
  {
    title: "Throughput",
    format: (n) => `${bytes(n)}/s`,
    series: { get: (r) => r.get_bytes, put: (r) => r.put_bytes },
  },
  {
    title: "Hit rate",
    format: percent,
    top: 1,
    series: { hits: (r) => r.hits / (r.hits + r.misses) },
  },
  {
    title: "Keys",
    format: (n) => `${count(n)}/s`,
    series: { get: (r) => r.gets, put: (r) => r.puts },
  },
  {
    title: "Evictions and repairs",
    format: (n) => `${count(n)}/s`,
    series: { evicted: (r) => r.evictions, repaired: (r) => r.repairs },
  },
];

let samples = [];
let previous = null;

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

function fill(selector, children) {
  document.querySelector(selector).replaceChildren(...children);
}

// Counters start again with each leader, so a rate never spans two terms.
function record(cluster) {
  const at = performance.now();
  const rates = {};
  if (cluster && previous?.cluster?.term === cluster.term && previous.cluster.cluster === cluster.cluster) {
    for (const [name, total] of Object.entries(cluster.counters)) {
      rates[name] = (1000 * (total - previous.cluster.counters[name])) / (at - previous.at);
    }
  }
  previous = { at, cluster };
  samples = [...samples.filter((sample) => at - sample.at < WINDOW_MS), { at, rates }];
}

function drawChart({ title, format, top, series }) {
  const lines = Object.entries(series).map(([name, read]) => [name, samples.map((it) => read(it.rates))]);
  const highest = top ?? Math.max(1, ...lines.flatMap(([, values]) => values.filter(Number.isFinite)));
  const now = samples.at(-1).at;
  const span = Math.max(10_000, now - samples[0].at);
  const caption = element("figcaption", "", element("b", "", title));
  const plot = document.createElementNS(SVG, "svg");
  plot.setAttribute("viewBox", "0 0 100 100");
  plot.setAttribute("preserveAspectRatio", "none");
  lines.forEach(([name, values], place) => {
    const latest = values.at(-1);
    caption.append(element("span", `series-${place}`, `${name} ${Number.isFinite(latest) ? format(latest) : "–"}`));
    const points = values.map((value, at) =>
      Number.isFinite(value) ? `${100 - (100 * (now - samples[at].at)) / span},${100 - (100 * value) / highest}` : "|");
    for (const run of points.join(" ").split("|").filter((text) => text.trim())) {
      const line = plot.appendChild(document.createElementNS(SVG, "polyline"));
      line.setAttribute("class", `series-${place}`);
      // The first point is repeated, so that a sample on its own shows as a dot.
      line.setAttribute("points", `${run.trim().split(" ")[0]} ${run}`);
    }
  });
  const axis = element("small", "axis", element("span", "", `${count(span / 1000)} s ago`), element("span", "", "now"));
  return element("figure", "", caption, element("small", "", format(highest)), plot, axis);
}

function advice({ masters, stores, away_stores, failing_disks }) {
  return [
    ...(stores.length ? [] : ["No store lends memory. Start one: kvmesh store --memory SIZE"]),
    ...(stores.length && stores.every((it) => it.state.startsWith("drain"))
      ? ["No store takes writes. Start one, or: kvmesh node undrain HOST"] : []),
    ...(away_stores ?? []).map((it) =>
      `The store at ${it.address} is away. Start it again, or if it is gone for good: kvmesh node remove ${it.address}`),
    ...(failing_disks ?? []).map(([id, { path, cause }]) =>
      `The disk at ${path} on ${stores.find((it) => it.id === id)?.host} fails to write: ${cause}`),
    ...masters.filter((it) => it.role === "unreachable").map((it) =>
      `Master ${it.id} does not answer. Restart it, or if it is gone for good: kvmesh member remove ${it.id}`),
    ...stores.filter((it) => it.state === "suspect").map((it) =>
      `The store at ${it.address} is suspect. If it is gone for good: kvmesh node remove ${it.address}`),
  ];
}

function drawCluster(cluster) {
  const { counters, masters, stores } = cluster;
  const asked = counters.hits + counters.misses;
  const figures = {
    Objects: count(cluster.objects),
    [`Memory used, of ${bytes(sum(stores, "capacity_bytes"))}`]: bytes(sum(stores, "used_bytes")),
    "Hit rate under this leader": asked ? percent(counters.hits / asked) : "–",
    "Short of replicas": count(cluster.under_replicated),
    "Raft log": cluster.durable ? "on disk" : "in memory only",
  };
  fill("#figures", Object.entries(figures).map(([name, text]) =>
    element("div", "", element("dt", "", name), element("dd", "", text))));

  const cell = (...content) => element("td", "", ...content);
  const number = (text) => element("td", "number", text);
  const state = (word) => element("td", ["unreachable", "suspect"].includes(word) ? "bad" : "", word);
  const usage = ({ tier, used_bytes, capacity_bytes }) => element("div", "",
    Object.assign(element("progress", ""), { max: capacity_bytes, value: used_bytes }),
    `${tier} ${bytes(used_bytes)} of ${bytes(capacity_bytes)}`);
  fill("#masters tbody", masters.map((it) =>
    element("tr", "", cell(it.id), cell(it.address), state(it.role), number(count(it.log_index)))));
  stores.sort((one, other) => one.host.localeCompare(other.host, "en", { numeric: true }));
  fill("#stores tbody", stores.map((it) => element("tr", "",
    cell(it.host), cell(it.address), state(it.state), cell(...it.tiers.map(usage)),
    number(count(it.replicas)), number(bytes(it.quarantined_bytes)),
    number(it.silent_ms < 1000 ? "now" : `${count(it.silent_ms / 1000)} s ago`))));
}

function draw({ master, cluster }) {
  let [verdict, remedies] = ["this master does not answer", ["Open the page of another master."]];
  if (cluster) {
    [verdict, remedies] = [cluster.healthy ? "healthy" : "degraded", advice(cluster)];
    drawCluster(cluster);
  } else if (master) {
    [verdict, remedies] = ["no leader", ["Most of the masters must be running and able to reach each other."]];
  }
  if (master) {
    fill("#whoami", [`master ${master.id}, term ${master.term}, cluster ${master.cluster ?? "not yet founded"}`]);
  }
  document.title = `kvmesh: ${verdict}`;
  fill("#verdict", [element("span", cluster?.healthy ? "good" : "bad", verdict)]);
  fill("#advice", remedies.map((text) => element("li", "", text)));
  document.querySelector("main").classList.toggle("stale", !cluster);
  record(cluster);
  fill("#charts", CHARTS.map(drawChart));
}

async function poll() {
  const answer = fetch("status.json", { signal: AbortSignal.timeout(5 * POLL_MS) });
  const status = await answer.then((response) => response.json()).catch(() => ({}));
  setTimeout(poll, POLL_MS);
  draw(status);
}

poll();
