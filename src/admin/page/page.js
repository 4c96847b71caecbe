// Keys come from clients, so everything reaches the page through textContent.
"use strict";

const REFRESH_MS = 2000;
const ROWS = 12;
const SERIES = ["publishes", "unroutable", "refused"];

const byId = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en", { maximumFractionDigits: 1 });
const shown = (name, empty) => (name === "" ? empty : name);

function element(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

function ago(time) {
  if (time === null) return "never";
  const seconds = Math.max(0, (Date.now() - Date.parse(time)) / 1000);
  const [unit, size] = [["d", 86400], ["h", 3600], ["min", 60]].find(([, size]) => seconds >= size) ?? ["s", 1];
  return `${Math.floor(seconds / size)} ${unit} ago`;
}

async function get(path) {
  // From the origin, since fetch refuses a URL that holds the token.
  const response = await fetch(new URL(path, location.origin + location.pathname));
  if (!response.ok) throw new Error(await response.text());
  return response.json();
}

// A column is its heading, a function from a row to text, and a class or a function that gives one.
const tenant = ["Tenant", (row) => row.tenant];
const exchange = ["Exchange", (row) => shown(row.exchange, "(default)")];
const publishes = ["Publishes", (row) => count(row.count), "number"];
const shapeColumns = [["Key", (row) => shown(row.shape, "(empty)"), "key"], tenant, exchange, publishes];
const ruleColumns = [
  ["Rule", (row) => row.rule, "key"],
  ["Exchange", (row) => (row.tenant === null ? row.exchange : `${row.exchange} of ${row.tenant}`)],
  ["Hits", (row) => count(row.hits), "number"],
  ["Last used", (row) => ago(row.last_used), "number"],
];
const upstreamColumns = [
  ["Name", (row) => row.name],
  ["Address", (row) => row.endpoints.join(", "), "key"],
  ["State", (row) => (row.blocked ? "blocked" : row.up ? "up" : `down: ${row.error}`), (row) => (row.up && !row.blocked ? "good" : "bad")],
  ["Delivered", (row) => count(row.delivered), "number"],
  ["Failed", (row) => count(row.failed), "number"],
];
const TABLES = {
  "unknown-prefixes": [
    ["Prefix", (row) => shown(row.prefix, "(empty)"), "key"],
    ["Did they mean", (row) => row.nearest ?? "", "key good"],
    tenant, exchange, publishes,
  ],
  unroutable: shapeColumns,
  shapes: shapeColumns,
  refused: shapeColumns,
  reported: shapeColumns,
  "high-cardinality": [["Folded as", (row) => `${row.after}.{any}`, "key"], exchange],
  bindings: ruleColumns,
  renames: ruleColumns,
};

function fillTable(id, columns, rows) {
  const line = (cells) => {
    const row = document.createElement("tr");
    row.append(...cells);
    return row;
  };
  const headings = columns.map(([heading, , style]) => element("th", heading, style === "number" ? style : ""));
  const cell = (row, [, text, style]) => element("td", text(row), typeof style === "function" ? style(row) : style);
  const lines = rows.map((row) => line(columns.map((column) => cell(row, column))));
  byId(id).replaceChildren(...(rows.length ? [line(headings), ...lines] : [line([element("th", "None")])]));
}

function drawRates({ history, totals }) {
  const ratesOf = (name) => history.slice(1).map((second, index) => second[name] - history[index][name]);
  const top = Math.max(1, ...SERIES.flatMap(ratesOf));
  const seconds = Math.max(30, history.length - 2);
  for (const name of SERIES) {
    const rates = ratesOf(name);
    const point = (rate, index) => `${1000 - ((rates.length - 1 - index) * 1000) / seconds},${100 - (rate * 100) / top}`;
    const recent = rates.slice(-5);
    byId(`line-${name}`).setAttribute("points", rates.map(point).join(" "));
    byId(`rate-${name}`).textContent = count(recent.reduce((sum, rate) => sum + rate, 0) / (recent.length || 1));
    byId(`total-${name}`).textContent = `· ${count(totals[name])} in all`;
  }
  byId("chart-top").textContent = `${count(top)}/s`;
  byId("chart-start").textContent = `${seconds} s ago`;
}

function showBadge(text, isGood) {
  Object.assign(byId("ready"), { textContent: text, className: `badge ${isGood ? "good" : "bad"}` });
}

function showStatus(status) {
  const { version, connections, rules, reload } = status;
  showBadge(status.ready ? "ready" : "not ready", status.ready);
  byId("summary").textContent =
    `version ${version} · open connections: ${count(connections)} · ` +
    `rules ${rules.hash} with ${count(rules.bindings)} bindings, last read ${ago(reload.time)}`;
  byId("reload-failure").hidden = reload.error === null;
  byId("reload-error").textContent = reload.error;
  fillTable("upstreams", upstreamColumns, status.upstreams);
  drawRates(status);
}

async function refresh() {
  const table = async ([id, columns]) => fillTable(id, columns, await get(`v1/${id}?limit=${ROWS}`));
  try {
    await Promise.all([get("v1/status").then(showStatus), ...Object.entries(TABLES).map(table)]);
  } catch (error) {
    showBadge(`no answer: ${error.message}`, false);
  }
  setTimeout(refresh, REFRESH_MS);
}

function describe({ outcome, routing_key, reason, reported = [], deliveries }) {
  const target = (to) => ("queue" in to ? `queue ${to.queue}` : `exchange ${shown(to.exchange, "(default)")} with key ${to.routing_key}`);
  const bcc = (to) => (to.bcc ? ` and BCC ${to.bcc.join(", ")}` : "");
  return [
    `${outcome}, with key ${routing_key}`,
    ...(reason ? [reason] : []),
    ...reported.map((text) => `in report mode: ${text}`),
    ...deliveries.map((to) => `→ ${to.upstream}: ${target(to)}${bcc(to)}${to.optional ? ", optional" : ""}`),
  ].join("\n");
}

// The question stands in the address, so that an explanation can be linked to.
async function explain() {
  const question = new URLSearchParams(location.hash.slice(1));
  if (!question.has("key")) return;
  for (const input of byId("question").querySelectorAll("input")) input.value = question.get(input.name) ?? "";
  byId("explanation").textContent = await get(`v1/explain?${question}`).then(describe, (error) => error.message);
}

byId("question").addEventListener("submit", (event) => {
  event.preventDefault();
  location.hash = new URLSearchParams(new FormData(event.target));
  explain();
});
addEventListener("hashchange", explain);
explain();
refresh();
