// Decisions as they are made, with filters, and the words for a verdict.

import { get, poll } from "./api.js";
import { badge, button, counted, empty, field, fill, form, h, input, link } from "./dom.js";
import { nameOf, pager, prose, route, select, table, when } from "./dom.js";

const PAGE = 50;
/** The gateway reads a bounded stretch for each request. One page asks for at most this many. */
const STRETCHES = 8;
const FILTERS = ["agent", "action", "decision", "policy", "would_block", "since", "until"];

/** The tone, what was done, and what would have been. */
const VERDICTS = {
  allow: ["good", "Allowed", "Would allow"],
  sanitize: ["info", "Sanitized", "Would sanitize"],
  approval_needed: ["warn", "Held", "Would hold"],
  deny: ["bad", "Denied", "Would deny"],
};

/** @param {string} decision @param {boolean} [enforced] @returns {HTMLElement} */
export function verdict(decision, enforced = true) {
  const [tone, done, would] = VERDICTS[decision] ?? ["plain", decision, decision];
  return enforced ? badge(tone, done) : badge("trial", would);
}

/** @param {{action: string, resource?: string}} call @returns {string} Such as `write notes`. */
export function callName({ action, resource }) {
  return action.includes(".") || !resource ? action : `${action} ${nameOf(resource)}`;
}

/**
 * @param {object[]} records Decisions, and summaries of repeated refusals.
 * @param {(record: object) => import("./dom.js").Child} [next] What to offer on each.
 * @returns {HTMLElement}
 */
export function decisionTable(records, next) {
  const record = (it) => h("a.row", { href: route(["decisions", it.seq]) }, `#${it.seq}`);
  const decision = (it) =>
    h(
      "span.chips",
      it.decision && verdict(it.decision, it.enforced !== false || it.decision === "allow"),
      it.shadow && it.shadow.decision !== it.decision && verdict(it.shadow.decision, false),
      it.kind === "summary" && badge("plain", counted(it.count, "time")),
    );
  const call = (it) => [
    h("span.mono", it.action ? callName(it) : it.kind),
    it.action?.endsWith(".*") && h("small.mono", it.tool),
  ];
  const columns = [
    ["Record", record, "tight"],
    ["Time", (it) => when(it.time), "tight"],
    ["Decision", decision],
    ["Agent", (it) => it.agent_id ?? h("span.muted", "Unidentified")],
    ["Action", call],
    ["Why", (it) => it.reason && h("span.muted", prose(it.reason)), "wide"],
  ];
  return table(next ? [...columns, ["Next", next, "tight"]] : columns, records);
}

/** @param {import("./dom.js").Visit} visit @returns {import("./dom.js").Page} */
export function decisionsPage({ query, signal }) {
  let filters = Object.fromEntries(FILTERS.map((name) => [name, query[name]]));
  const [status, names] = [h("span.live", { role: "status" }), suggestions()];
  let [isPaused, pointedAt] = [false, -Infinity];

  const draw = (records, isAll) => {
    names.learn(records);
    showStatus();
    return records.length ? decisionTable(records) : nothing(filters, isAll);
  };
  const list = pager((before) => load({ ...filters, before }, signal), draw);
  const apply = (values) => {
    filters = values;
    history.replaceState(null, "", route(["decisions"], filters));
    list.restart();
  };

  // Rows must not move from under the keyboard, the pointer or a selection.
  const isInUse = () =>
    list.element.querySelector("tbody:focus-within") ||
    (!getSelection().isCollapsed && list.element.contains(getSelection().anchorNode)) ||
    performance.now() - pointedAt < 1500;
  const isLive = () => !isPaused && list.isFirst() && !isInUse();
  function showStatus() {
    const why = list.isFirst() ? "Waiting while you read" : "Showing older ones";
    const text = isLive() ? "Live" : isPaused ? "Paused" : why;
    status.classList.toggle("on", isLive());
    if (status.textContent !== text) fill(status, text);
  }
  const pause = button("Pause", () => {
    isPaused = !isPaused;
    fill(pause, isPaused ? "Resume" : "Pause");
    showStatus();
    if (!isPaused) list.restart();
  });
  list.element.addEventListener("pointermove", () => (pointedAt = performance.now()));
  poll(signal, 1500, async () => {
    showStatus();
    if (isLive()) await list.refresh(isLive);
  });

  return {
    title: "Decisions",
    lead: "Every call that an agent makes, newest first. Open one to see why it went that way.",
    tools: [status, pause, h("a.button", { href: "#/try" }, "Try a call")],
    body: h("div.card", filterForm(filters, apply), names.lists, list.element),
  };
}

async function load(query, signal) {
  const rows = [];
  let next = query.before;
  for (let round = 0; round < STRETCHES; round++) {
    const rest = { ...query, before: next, limit: PAGE - rows.length };
    const page = await get("v1/decisions", { signal, query: rest });
    rows.push(...page.records);
    next = page.next;
    if (next === null || rows.length >= PAGE) break;
  }
  return { rows, next };
}

function nothing(filters, isAll) {
  if (!isAll) return empty("Nothing in this stretch of the trace", "Try the other pages.");
  if (Object.values(filters).some(Boolean)) {
    return empty("No decision fits these filters", "Names must be exact. Try a longer period.");
  }
  return empty(
    "No decisions yet",
    "They show here as soon as an agent calls through the gateway. Until then, you can ",
    link("#/try", "see what the rules would do"),
    ".",
  );
}

function filterForm(now, apply) {
  const text = (label, name) =>
    field(label, input(name, { value: now[name], list: `known-${name}`, placeholder: "Any" }));
  const decisions = Object.entries(VERDICTS).map(([value, [, name]]) => [value, name]);
  const ages = new Map([
    ["", "Any time"],
    ["1h", "Last hour"],
    ["24h", "Last day"],
    ["7d", "Last week"],
    ["30d", "Last 30 days"],
  ]);
  if (now.since && !ages.has(now.since)) ages.set(now.since, `Since ${now.since}`);
  const would = { type: "checkbox", value: "true", checked: now.would_block === "true" };
  const clear = () => {
    for (const control of element.querySelectorAll("input, select")) {
      if (control.type === "checkbox") control.checked = false;
      else control.value = "";
    }
    apply({});
  };
  const element = form(
    "filters",
    apply,
    text("Agent", "agent"),
    text("Action", "action"),
    text("Rule", "policy"),
    field("Decision", select("decision", [["", "Any"], ...decisions], now.decision)),
    field("Period", select("since", [...ages], now.since)),
    now.until && text("Until", "until"),
    h("label.check", input("would_block", would), "Would block"),
    h("button", { hidden: true }),
    button("Clear", clear, "quiet"),
  );
  element.addEventListener("change", () => element.requestSubmit());
  return element;
}

/** The names in the records seen so far, for the filters to offer. */
function suggestions() {
  const sources = { agent: "agent_id", action: "action", policy: "policy_ids" };
  const all = Object.entries(sources).map(([name, member]) => {
    return { member, seen: new Set(), list: h("datalist", { id: `known-${name}` }) };
  });
  const learn = (records) => {
    for (const { member, seen, list } of all) {
      for (const value of records.flatMap((it) => it[member] ?? [])) {
        if (!seen.has(value) && seen.size < 500) list.append(h("option", { value }));
        seen.add(value);
      }
    }
  };
  return { learn, lists: all.map((it) => it.list) };
}
