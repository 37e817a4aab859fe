// The first page: what needs a person now, and how the gateway has been deciding.

import { get, getText, poll } from "./api.js";
import { gauge, periods, trendChart } from "./charts.js";
import { badge, brief, card, counted, duration, empty, facts, figures, fill, h } from "./dom.js";
import { link, number, paged, percent, problem, route, table, waiting } from "./dom.js";
import { troubles } from "./trace.js";

const QUARANTINE_COUNTED = 100;

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function overviewPage({ query, signal }) {
  const since = query.since ?? "24h";
  // Each part comes by itself, so a slow or failing one does not hide what is urgent.
  const part = (draw) => {
    const element = h("div.stack", waiting());
    let shown;
    const look = async () => {
      const content = h("div.stack", await draw(signal, since).catch(problem));
      if (signal.aborted || content.textContent === shown) return;
      shown = content.textContent;
      fill(element, content);
    };
    // Drawing it again would close a table that has been opened, or turn its page back.
    const isInUse = () => element.querySelector("details[open], button:focus");
    poll(signal, 10_000, () => isInUse() || look());
    look();
    return element;
  };
  return {
    title: "Overview",
    lead: "What your agents asked for, and what Aegis did about it.",
    tools: periods([], { since }),
    body: [
      part(attention),
      part(activity),
      h(
        "div.halves",
        card("Since the gateway started", part(speed)),
        card("Budgets", part(budgets)),
      ),
    ],
  };
}

async function attention(signal) {
  const [health, quarantined, contained, suspensions] = await Promise.all([
    get("v1/trace/health", { signal }),
    get("v1/memory/quarantine", { signal, query: { limit: QUARANTINE_COUNTED } }),
    get("v1/incident/contained", { signal }),
    get("v1/suspensions", { signal }),
  ]);
  const writes = counted(quarantined.length, "memory write");
  const more = quarantined.length < QUARANTINE_COUNTED ? "" : " or more";
  const suspended = suspensions.filter((it) => it.incident === undefined);
  const all = [
    ...troubles(health).map(([tone, title]) => [1, tone, title, "#/trace"]),
    [
      health.approvals_pending,
      "warn",
      `${counted(health.approvals_pending, "call")} waiting for approval`,
      "#/approvals",
    ],
    [quarantined.length, "warn", `${writes}${more} in quarantine`, "#/quarantine"],
    [contained.length, "info", `${counted(contained.length, "incident")} contained`, "#/incidents"],
    [
      suspended.length,
      "info",
      `${counted(suspended.length, "suspension")} in force`,
      "#/incidents",
    ],
  ].filter(([count]) => count > 0);
  const items = all.map(([, tone, text, href]) => h(`a.notice.${tone}`, { href }, text));
  const isCalm = health.approvals_pending + quarantined.length === 0;
  const calm = isCalm && h("p.notice.good", "No call or write is waiting for a person.");
  return h("section.attention", { "aria-label": "Needs attention" }, items, calm);
}

async function activity(signal, since) {
  const report = await get("v1/policy/report", { signal, query: { since } });
  const { totals } = report;
  if (totals.decisions === 0) {
    const advice = empty(
      "No calls in this period",
      "Point an agent at the gateway in place of its tool, and its calls show here. You can also ",
      link("#/try", "try a call against the rules"),
      " without sending anything.",
    );
    return h("div.card", advice);
  }
  const of = (count, name, tone, filter) => ({
    name,
    tone,
    value: number(count),
    note: `${percent(count, totals.decisions)} of decisions`,
    href: route(["decisions"], { ...filter, since }),
  });
  const { memory_writes: writes, memory_writes_sanitized: cleaned } = totals;
  return [
    figures([
      { ...of(totals.decisions, "Decisions", "plain"), note: `${number(totals.allow)} allowed` },
      of(totals.deny, "Denied", "bad", { decision: "deny" }),
      of(totals.approval_needed, "Held", "warn", { decision: "approval_needed" }),
      of(totals.sanitize, "Sanitized", "info", { decision: "sanitize" }),
      { ...of(totals.would_block, "Would block", "trial"), href: route(["report"], { since }) },
      {
        name: "Memory writes",
        value: number(writes),
        note: `${percent(cleaned, writes)} sanitized`,
        href: route(["decisions"], { action: "write", since }),
      },
    ]),
    card(["Decisions over time", link("#/decisions", "Watch them live")], trendChart(report)),
  ];
}

async function speed(signal) {
  const metrics = await getText("metrics", { signal });
  const restores = (result) => sum(samples(metrics, "restores_total"), `result="${result}"`);
  const typical = (name, none) => {
    const [half, most] = [0.5, 0.95].map((share) => bound(metrics, name, share));
    if (!half) return h("span.muted", none);
    return half === most ? `95% ${most}` : `Half ${half}, 95% ${most}`;
  };
  const rollbacks = `${number(restores("succeeded"))} of ${number(restores("tried"))} succeeded`;
  return facts([
    ["Time to decide", typical("decision_seconds", "No call yet")],
    ["Time to approve", typical("approval_seconds", "No approval decided yet")],
    ["Rollbacks, restores", restores("tried") ? rollbacks : h("span.muted", "None yet")],
    ["Time to restore", restores("tried") > 0 && typical("restore_seconds", "Not measured")],
  ]);
}

/** Each sample of a metric, as its labels' text and its value. */
function samples(metrics, name) {
  const lines = metrics.matchAll(new RegExp(`^aegis_${name}(\\{.*\\})? (\\S+)`, "gm"));
  return [...lines].map(([, labels = "", value]) => [labels, Number(value)]);
}

function sum(all, label) {
  return all.reduce((total, [labels, value]) => total + (labels.includes(label) ? value : 0), 0);
}

/** A histogram knows only the bucket that a share of its values is within. */
function bound(metrics, name, share) {
  const buckets = samples(metrics, `${name}_bucket`);
  const total = sum(buckets, 'le="+Inf"');
  if (total === 0) return null;
  const edges = buckets.map(([labels]) => labels.match(/le="([^"]+)"/)[1]);
  const finite = edges.filter((edge) => edge !== "+Inf").sort((a, b) => a - b);
  const edge = finite.find((it) => sum(buckets, `le="${it}"`) >= share * total);
  return `${edge ? "within" : "over"} ${duration(Number(edge ?? finite.at(-1)))}`;
}

async function budgets(signal) {
  const all = await get("v1/budget", { signal, verbatim: ["cost", "max_cost"] });
  if (all.length === 0) {
    const advice = ["Add ", h("code", "[[limits]]"), " to the config to cap calls or cost."];
    return empty("No limits are set", advice);
  }
  const measures = all.flatMap((it) =>
    [
      [it.calls, it.max_calls, `calls in ${it.per}`],
      [it.cost, it.max_cost, `spent in ${it.per}`],
      [it.concurrent, it.max_concurrent, "at once"],
    ]
      .filter(([, max]) => max !== null)
      .map(([used, max, unit]) => ({ ...it, used, max, text: `${used} of ${max} ${unit}` })),
  );
  measures.sort((a, b) => b.used / b.max - a.used / a.max);
  const limit = (it) => [
    [it.limit, " ", !it.enforced && badge("trial", "Shadow")],
    h("small", brief(it.counter ?? "")),
  ];
  const used = (it) => [gauge(it.used, it.max, percent(it.used, it.max)), h("small", it.text)];
  return paged(
    measures,
    (rows) =>
      table(
        [
          ["Limit", limit],
          ["Used", used, "wide"],
        ],
        rows,
      ),
    5,
  );
}
