// Each gateway's log as the hub sees it: who is running, on which rules, and what has not arrived.

import { get, poll } from "./api.js";
import { badge, counted, empty, figures, fill, h, link, notice, number, pager } from "./dom.js";
import { prose, table, tabs, when } from "./dom.js";

const PAGE = 50;
const STATES = {
  running: ["good", "Running"],
  sealed: ["plain", "Sealed"],
  lost: ["warn", "Lost"],
};
const FAULTS = { fork: "Forked", cut: "Cut short", damaged: "Damaged" };

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function fleetPage({ query, signal }) {
  const health = await get("v1/trace/health", { signal });
  if (!health.is_hub) return { title: "Fleet", body: h("div.card", noHub(health)) };

  const [all, top] = [query.all === "true", h("div.stack")];
  // A selection, such as of an origin that is being copied, would not survive a redraw.
  const isFree = () => !String(getSelection());
  const load = async (cursor) => {
    const logs = await get("v1/fleet", { signal, query: { all } });
    const usual = usualVersion(logs);
    for (const it of logs) it.differs = it.state === "running" && it.policy_version !== usual;
    if (isFree() || !top.firstChild) fill(top, summary(logs));
    const end = (cursor ?? 0) + PAGE;
    const rows = logs.toSorted((a, b) => rank(a) - rank(b)).slice(end - PAGE, end);
    return { rows, next: end < logs.length ? end : null };
  };
  const list = pager(load, logTable);
  poll(signal, 5000, () => list.refresh(isFree));
  return {
    title: "Fleet",
    lead: "Each gateway writes a log of its own. The hub copies and checks them all.",
    tools: tabs("Logs", [
      ["Current", "#/fleet", !all],
      ["With sealed logs", "#/fleet?all=true", all],
    ]),
    body: [top, h("div.card", list.element)],
  };
}

function noHub({ in_fleet: isMember, origin }) {
  const [command, own] = [h("code", "aegis hub"), link("#/trace", "Trace health")];
  if (isMember) {
    return empty(
      "This gateway is not the hub",
      ["It is one of a fleet, and has only its own log, ", h("code", origin), ": see ", own, ". "],
      ["For all the logs, and for incidents, open the console that ", command, " serves."],
    );
  }
  return empty(
    "This gateway runs alone",
    "Gateways that share a PostgreSQL database are a fleet, with one budget, approval queue and ",
    ["memory. The console of ", command, " lists them here. For this one, see ", own, "."],
  );
}

/** Among those that run, since an ended log keeps its last version. The hub's wins a tie. */
function usualVersion(logs) {
  const votes = new Map();
  for (const it of logs.filter(({ state }) => state === "running")) {
    votes.set(it.policy_version, (votes.get(it.policy_version) ?? 0) + (it.is_hub ? 1.5 : 1));
  }
  return [...votes].sort((a, b) => b[1] - a[1])[0]?.[0];
}

/** Faults first. Lost logs stay for good, so they must not push the running ones off the page. */
function rank(it) {
  if (it.fault) return 0;
  if (it.state === "running") return it.problems.length > 0 || it.differs ? 1 : 2;
  return it.state === "lost" || it.unshipped > 0 ? 3 : 4;
}

function summary(logs) {
  const count = (test) => logs.filter(test).length;
  const [faults, lost] = [count((it) => it.fault), count((it) => it.state === "lost")];
  const unwell = count((it) => it.state === "running" && (it.fault || it.problems.length > 0));
  const differing = count((it) => it.differs);
  return [
    faults > 0 &&
      notice(
        "bad",
        h("strong", `${counted(faults, "log")} cannot be trusted. `),
        "What is shipped is not what the hub saw before. Keep the object store as it is, and run ",
        [h("code", "aegis fleet verify"), "."],
      ),
    figures([
      {
        name: "Running",
        tone: unwell ? "warn" : "good",
        value: number(count((it) => it.state === "running")),
        note: unwell ? `${number(unwell)} with a problem` : "None has a problem",
      },
      {
        name: "On other rules",
        tone: differing ? "warn" : "plain",
        value: number(differing),
        note: "than most that are running",
      },
      {
        name: "Lost",
        tone: lost ? "warn" : "plain",
        value: number(lost),
        note: "fell silent without a seal",
      },
      {
        name: "Unshipped",
        value: number(logs.reduce((sum, it) => sum + it.unshipped, 0)),
        note: "records, as last reported",
      },
    ]),
  ];
}

function logTable(logs) {
  if (logs.length === 0) return empty("No logs here", "A gateway is listed once it has started.");
  const gateway = (it) => [
    h(
      "span.chips",
      h("strong", it.name || "Unknown"),
      it.is_hub && badge("info", "Hub"),
      it.mode === "shadow" && badge("trial", "Shadow mode"),
    ),
    h("small.mono", it.origin),
    it.version && h("small", `Aegis ${it.version}`),
  ];
  const state = (it) => [badge(...STATES[it.state]), h("small", "Heard ", when(it.seen))];
  const rules = (it) =>
    h(
      "span.chips",
      h("code", { title: it.policy_version }, it.policy_version.slice(0, 12)),
      it.differs && badge("warn", "Differs"),
    );
  const columns = [
    ["Gateway", gateway, "wide"],
    ["State", state, "tight"],
    ["Rules", rules, "named"],
    ["Shipped", (it) => number(it.records - it.unshipped), "count"],
    ["Unshipped", (it) => `${number(it.unshipped)}${it.state === "lost" ? "+" : ""}`, "count"],
    ["Health", condition, "wide"],
  ];
  return table(columns, logs);
}

function condition({ state, fault, detail, problems }) {
  const lost = state === "lost" && "it may have had more records than it last reported";
  const all = [detail, ...problems, lost].filter(Boolean);
  return [
    fault && badge("bad", FAULTS[fault] ?? fault),
    !fault && state === "running" && (all.length ? badge("warn", "Unwell") : badge("good", "Well")),
    all.map((text) => h("small", prose(text))),
  ];
}
