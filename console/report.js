// The shadow report: what would be stopped if all that is on trial were enforced.

import { get } from "./api.js";
import { periods, sparkline, trendChart } from "./charts.js";
import { verdict } from "./decisions.js";
import { card, chips, clock, counted, empty, field, figures, fill, h, input, link } from "./dom.js";
import { notes, number, paged, percent, recordLink, route, table } from "./dom.js";

/** The report's member, what its rows are, and the filter that lists their decisions. */
const BREAKDOWNS = [
  ["by_rule", "Rule", "policy"],
  ["by_agent", "Agent", "agent"],
  ["by_tool", "Tool", "action"],
];
const PAGE = 10;

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function reportPage({ query, signal }) {
  const period = { since: query.since ?? "7d", until: query.until };
  const report = await get("v1/policy/report", { signal, query: period });
  const { totals } = report;
  const span = `${clock(report.since, false)} to ${clock(report.until, false)}`;
  return {
    title: "Shadow report",
    lead: "What would be stopped if the rules on trial were enforced. These calls went through.",
    tools: periods(["report"], period),
    body: [
      headline(report, period),
      totals.would_block > 0
        ? card(["Over time", h("span.muted", span)], trendChart(report, "Would block"))
        : h("div.card", nothingBlocked(report)),
      totals.would_block > 0 && BREAKDOWNS.map((it) => breakdown(report, it, period)),
      report.candidates.map((it) => candidate(it, report.mode)),
      neverFired(report.never_fired),
      notes(report.caveats),
    ],
  };
}

function headline({ totals, mode }, period) {
  const share = (count) => `${percent(count, totals.decisions)} of decisions`;
  return figures([
    {
      name: "Would block",
      tone: "trial",
      value: number(totals.would_block),
      note: share(totals.would_block),
      href: route(["decisions"], { would_block: true, ...period }),
    },
    {
      name: "Would sanitize",
      tone: "info",
      value: number(totals.would_sanitize),
      note: share(totals.would_sanitize),
    },
    { name: "In shadow mode", value: number(totals.shadowed), note: share(totals.shadowed) },
    {
      name: "Decisions",
      value: number(totals.decisions),
      note: mode === "shadow" ? "The gateway only watches" : "The gateway is enforcing",
    },
  ]);
}

function nothingBlocked({ totals, mode }) {
  const how = [
    ["To put a rule on trial, write ", h("code", "@shadow"), " above it. To try them all, set "],
    [h("code", 'mode = "shadow"'), " in the config."],
  ];
  if (totals.decisions === 0) return empty("No calls in this period", mode !== "shadow" && how);
  const safe = "Enforcing the rules would have stopped none of these calls.";
  return empty("Nothing would be blocked", mode === "shadow" ? safe : how);
}

function breakdown(report, [member, noun, filter], period) {
  const all = report[member].filter((it) => it.would_deny + it.would_hold > 0);
  // A row such as that of calls which no rule permits has no name to filter by.
  const name = (it) =>
    /[\s(]/.test(it.name)
      ? it.name
      : link(route(["decisions"], { [filter]: it.name, would_block: true, ...period }), it.name);
  const columns = [
    [noun, name, "wide.third"],
    ["Would deny", (it) => number(it.would_deny), "count"],
    ["Would hold", (it) => number(it.would_hold), "count"],
    ["Decisions", (it) => number(it.decisions), "count"],
    ["Trend", (it) => sparkline(it.trend)],
    ["Examples", (it) => examples(it.examples), "named"],
  ];
  const list = h("div");
  const show = (text) => {
    const rows = all.filter((it) => it.name.toLowerCase().includes(text.trim().toLowerCase()));
    const none = empty("None", text && "No name has this text.");
    fill(list, rows.length ? paged(rows, (some) => table(columns, some), PAGE) : none);
  };
  show("");
  const sought = input(member, { type: "search", oninput: ({ target }) => show(target.value) });
  const finder = all.length > PAGE && field(`Find among ${number(all.length)}`, sought);
  return card([`By ${noun.toLowerCase()}`, finder], list);
}

function examples(records) {
  return h("span.chips", records.slice(0, 3).map(recordLink));
}

function candidate({ policy_version: version, same, changes }, mode) {
  const changed = changes.reduce((sum, it) => sum + it.count, 0);
  const columns = [
    ["In force", (it) => verdict(it.was, mode !== "shadow")],
    ["Candidate", (it) => verdict(it.now, false)],
    ["Rules", (it) => chips(it.policy_ids), "wide"],
    ["Calls", (it) => number(it.count), "count"],
    ["Examples", (it) => examples(it.examples), "named"],
  ];
  return card(
    ["Candidate rules", h("code", version)],
    h("p", `They decide ${counted(changed, "call")} differently, and ${number(same)} the same.`),
    changed > 0 && paged(changes, (rows) => table(columns, rows), PAGE),
  );
}

function neverFired(ids) {
  if (ids.length === 0) return null;
  return card(
    "Rules that never applied",
    h("p.muted", "No call in this period met them, so the report cannot say what they would do."),
    paged(ids, (some) => chips(some), 60),
  );
}
