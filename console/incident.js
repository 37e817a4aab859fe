// The runbook as pages: find the bad call, go back to its cause, see what followed, and undo it.
// The gateway records these requests and can take seconds over each, so none is ever repeated.

import { get, job, may, post } from "./api.js";
import { decisionTable } from "./decisions.js";
import { badge, brief, button, card, chips, confirmed, counted, download, empty } from "./dom.js";
import { field, figures, fill, form, h, input, itemLink, link, needs, notes } from "./dom.js";
import { notice, number, paged, problem, prose, recordLink, route, seqOf, table } from "./dom.js";
import { toast, waiting, when } from "./dom.js";
import { lineage, rootName } from "./lineage.js";

const BACK = ["#/incidents", "Incidents"];
const FOUND = 500;
/** How a caveat begins that names what the hub lacks of a log. */
const GAP = "It is incomplete";
const SORTS = { memory: "Read from memory", reply: "A tool's reply", caller: "A calling agent" };

/** The tone, what a preview says, what a result says, and the member of the totals. */
const CHANGES = {
  failed: ["bad", "Cannot be restored", "Failed", "failed"],
  conflict: ["warn", "Changed since, left alone", "Changed since, left alone", "conflicts"],
  restored: ["info", "Will be restored", "Restored", "restored"],
  deleted: ["info", "Will be deleted", "Deleted", "deleted"],
  unchanged: ["good", "Already undone", "Already undone", "unchanged"],
};

// Finding

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function incidentsPage({ signal }) {
  const [contained, suspensions] = await Promise.all([
    get("v1/incident/contained", { signal }),
    get("v1/suspensions", { signal }),
  ]);
  const results = h("div", { "aria-live": "polite" });
  // The value is someone's data, so it stays out of the address and the browser's history.
  const find = async ({ value }) => {
    fill(results, found(await post("v1/trace/find", { value, limit: FOUND }, { signal })));
  };
  const value = input("value", { required: true, placeholder: "chen@example.com" });
  const record = input("record", { required: true, placeholder: "42" });
  const go = (page) => (values) => (location.hash = route([page, values.record.replace(/^#/, "")]));
  const forward = () => record.reportValidity() && go("incidents")({ record: record.value.trim() });
  const byValue = card(
    "Start from a complaint",
    h("p.muted", "Find the calls that had a recipient, a message id or a memory's key."),
    may("approver")
      ? form("filters", find, field("Exact value", value), h("button.primary", "Find calls"))
      : needs("approver", "Searching by value"),
  );
  const byRecord = card(
    "Start from a record",
    h("p.muted", "Go back from a bad call to its cause, or forward from the cause."),
    form(
      "filters",
      go("origin"),
      field("Record number or id", record),
      h("button", "What led to it?"),
      button("What followed?", forward),
    ),
  );
  return {
    title: "Incidents",
    lead: "When an agent was misled: find the cause, see all that followed, and undo it.",
    body: [
      h("div.halves", byValue, byRecord),
      results,
      containedCard(contained),
      suspendedCard(suspensions.filter((it) => it.incident === undefined)),
    ],
  };
}

function found({ total, records }) {
  if (total === 0) {
    const advice =
      "The whole value must match. Values are kept for 30 days, unless that was changed.";
    return h("div.card", empty("No call had this value", advice));
  }
  const all = records.map((text) => JSON.parse(text)).reverse();
  const next = (it) => link(route(["origin", it.seq]), "What led to this?");
  return card(
    [`${counted(total, "call")} had this value`, total > all.length && `The newest ${all.length}`],
    paged(all, (rows) => decisionTable(rows, next)),
  );
}

function containedCard(all) {
  const open = ({ incident }) =>
    h("a.row", { href: route(["incidents", incident]) }, `Incident #${incident}`);
  const columns = [
    ["Incident", open, "wide"],
    ["Writes hidden", (it) => number(it.writes), "count"],
    ["Sessions suspended", (it) => number(it.sessions), "count"],
  ];
  const advice = "Containing one hides what it wrote and suspends the sessions that it reached.";
  const none = empty("No incident is contained", advice);
  return card("Contained", all.length ? paged(all, (rows) => table(columns, rows)) : none);
}

function suspendedCard(all) {
  if (all.length === 0) return null;
  const kind = (it) => ["agent", "tool", "session"].find((name) => name in it);
  const columns = [
    ["What", (it) => [`The ${kind(it)} `, h("code", it[kind(it)])], "wide"],
    ["By", (it) => it.operator],
    ["Since", (it) => when(it.since), "tight"],
    ["Comment", (it) => it.comment, "wide"],
  ];
  const how = h("span.muted", "End one with ", h("code", "aegis resume"));
  return card(
    ["Suspended by an operator", how],
    paged(all, (rows) => table(columns, rows)),
  );
}

// Going back

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function originPage({ path: [record], signal }) {
  const origin = await post("v1/incident/origin", { record, limit: FOUND }, { signal });
  const follow = (scope, text) => h("a.button", { href: route(["incidents", scope]) }, text);
  const what = (it) => [
    it.sort === "memory" ? itemLink(it.what) : [h("code", it.what), " ", recordLink(it.scope)],
    h("small", SORTS[it.sort]),
  ];
  const next = ({ scope, sort }) =>
    h(
      "div.actions",
      sort !== "reply" &&
        /^\d+$/.test(scope) &&
        h("a.button", { href: route(["origin", scope]) }, "Go further back"),
      follow(scope, "What followed?"),
    );
  const columns = [
    ["What it saw", what, "wide"],
    ["Labels", (it) => chips(it.labels, "warn")],
    ["Agent", (it) => it.agent_id],
    ["Seen", (it) => when(it.seen), "tight"],
    ["Next", next, "wide"],
  ];
  const { suspects, total } = origin;
  const advice =
    "Its session had read no memory and had no reply from a tool. It may be the start.";
  return {
    title: `What led to #${origin.record}`,
    back: BACK,
    lead: [
      [`What this session of ${origin.agent_id} had seen before `, recordLink(origin.record)],
      ", the likeliest cause first. Go back until nothing suspect is left, then see what followed.",
    ],
    tools: follow(origin.record, `Take #${origin.record} as the cause`),
    body: [
      origin.caveats.some(isGap) && incomplete("This list", origin.caveats),
      h(
        "div.card",
        total
          ? paged(suspects, (rows) => table(columns, rows))
          : empty("Nothing came before", advice),
        total > suspects.length &&
          h("p.muted", `The first ${suspects.length} of ${number(total)}.`),
      ),
      notes(origin.caveats.filter((it) => !isGap(it))),
    ],
  };
}

// Going forward

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function incidentPage({ path: [record], query, signal }) {
  const exclude = records(query.exclude ?? "");
  const asked = { record, since: query.since, until: query.until, exclude };
  const scope = await post("v1/incident/scope", asked, { signal });
  const { root, totals } = scope;
  const caveats = scope.caveats.filter((it) => !isGap(it));
  const [containing, releasing, state] = [h("div.stack"), h("div.stack"), h("div")];
  const redraw = async () => {
    const all = await get("v1/incident/contained", { signal });
    const held = all.find((it) => it.incident === root.seq);
    fill(state, held ? badge("info", "Contained") : badge("plain", "Not contained"));
    fill(containing, containStep(asked, held, redraw));
    fill(releasing, releaseStep(root.seq, held, redraw));
  };
  await redraw();
  const step = (title, body) =>
    h("li", h("section", { "aria-label": title }, h("h3", title), body));
  return {
    title: `Incident #${root.seq}`,
    back: BACK,
    lead: [`${rootName(root)}, on `, when(root.time), "."],
    tools: state,
    body: [
      !scope.is_complete && incomplete("This scope", scope.caveats),
      reach(totals),
      card("Lineage", lineage(scope, signal), notes(caveats), narrowing(asked)),
      card(
        "Put it right",
        h(
          "ol.steps",
          step("Contain", containing),
          step("Roll back", rollbackStep(asked)),
          step("Report", reportStep(asked, root.seq)),
          step("Release", releasing),
        ),
      ),
    ],
  };
}

function isGap(caveat) {
  return caveat.startsWith(GAP);
}

function incomplete(what, caveats) {
  return h(
    "section.notice.warn.stack",
    { "aria-label": "Incomplete" },
    h(
      "p",
      h("strong", `${what} is incomplete. `),
      "The hub lacks records that may matter, so more may have happened than is shown. ",
      link("#/fleet", "See the fleet"),
    ),
    notes(caveats.filter(isGap).map((it) => it.replace(`${GAP}: `, ""))),
  );
}

function records(text) {
  const words = text.split(/[\s,#]+/).filter(Boolean);
  const numbers = words.map((it) => (/^(aegis\/.+:)?\d+$/.test(it) ? Number(seqOf(it)) : NaN));
  if (numbers.every(Number.isSafeInteger)) return numbers;
  throw new Error("Harmless records are given by their numbers, such as 34, 40.");
}

function reach({ agents, sessions, writes, items, calls, unknown, stopped, cost }) {
  const lasting = [
    cost > 0 && `cost ${cost}`,
    unknown > 0 && `${number(unknown)} outcomes unknown`,
  ];
  return figures([
    {
      name: "Reached",
      value: counted(sessions, "session"),
      note: `of ${counted(agents, "agent")}`,
    },
    {
      name: "Can be undone",
      tone: "info",
      value: counted(writes, "write"),
      note: `to ${counted(items, "item")}`,
    },
    {
      name: "Cannot be undone",
      tone: "bad",
      value: counted(calls, "call"),
      note: ["to tools", ...lasting.filter(Boolean)].join(", "),
    },
    { name: "Stopped", tone: "good", value: number(stopped), note: "refused, held or never sent" },
  ]);
}

function narrowing({ record, since, until, exclude }) {
  const local = (time) => {
    const date = new Date(time);
    return new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);
  };
  const moment = (name, time) =>
    input(name, { type: "datetime-local", step: 1, value: time && local(time) });
  const apply = (values) => {
    const [from, to] = [values.since, values.until].map((it) => it && new Date(it).toISOString());
    const harmless = records(values.exclude).join(",");
    location.hash = route(["incidents", record], { since: from, until: to, exclude: harmless });
  };
  return h(
    "details",
    { open: Boolean(since || until || exclude.length) },
    h("summary", "Narrow it"),
    form(
      "filters",
      apply,
      field("Ignore reads before", moment("since", since)),
      field("Ignore all from", moment("until", until)),
      field(
        "Harmless records",
        input("exclude", { value: exclude.join(", "), placeholder: "34, 40" }),
      ),
      h("button", { "data-key": "narrow" }, "Draw again"),
    ),
  );
}

function containStep(asked, held, redraw) {
  const contain = async () => {
    const preview = await post("v1/incident/contain", asked);
    const standing = preview.standing.join(", ");
    const body = [
      h(
        "p",
        `This hides what it wrote to ${counted(preview.items, "item")}, and suspends `,
        `${counted(preview.sessions, "session")}. You can release it again.`,
      ),
      standing && notice("warn", `It stops every call of ${standing} that names no session.`),
      notes(preview.caveats),
    ];
    const question = { title: "Contain this incident?", body, verb: "Contain", isRisky: true };
    const send = (comment) => post("v1/incident/contain", { ...asked, apply: true, comment });
    if (!(await confirmed(question, send))) return;
    toast("The incident is contained.");
    await redraw();
  };
  if (held) {
    const [writes, sessions] = [counted(held.writes, "write"), counted(held.sessions, "session")];
    return h("p", `Contained: ${writes} hidden, ${sessions} suspended.`);
  }
  return [
    h("p.muted", "Hide what it wrote, and suspend the sessions it reached. Other work goes on."),
    may("admin") ? h("div.actions", button("Contain…", contain)) : needs("admin", "Containing"),
  ];
}

function rollbackStep(asked) {
  const [result, progress] = [h("div.stack"), h("div")];
  const run = async (more, place) => {
    fill(place, waiting("Working…"));
    const tell = ({ done, total }) =>
      fill(place, waiting(`${number(done)} of ${counted(total, "item")}`));
    return job("v1/incident/rollback", { ...asked, ...more }, tell).finally(() => fill(place));
  };
  const preview = async () => {
    fill(result);
    const plan = await run({}, progress).catch((error) => fill(result, problem(error)));
    if (!plan) return;
    const count = plan.totals.restored + plan.totals.deleted;
    const offer = may("admin")
      ? h(
          "div.actions",
          button(`Roll back ${counted(count, "item")}…`, () => apply(plan), "danger"),
        )
      : needs("admin", "Rolling back");
    fill(
      result,
      planView(plan),
      count > 0 ? offer : notice("good", "There is nothing to roll back."),
    );
  };
  const apply = async ({ totals }) => {
    const place = h("div");
    const body = [
      h(
        "p",
        `By the preview, this restores ${counted(totals.restored, "item")} and deletes `,
        `${number(totals.deleted)}. Whatever the incident has written since is undone too.`,
      ),
      h("p.muted", "Calls to tools stay done. The rollback is recorded, and can itself be undone."),
      place,
    ];
    const question = { title: "Roll back this incident?", body, verb: "Roll back", isRisky: true };
    const done = await confirmed(question, (comment) => run({ apply: true, comment }, place));
    if (done) fill(result, outcome(done), planView(done));
  };
  return h(
    "div.stack",
    h("p.muted", "Give each item its last clean content. The preview changes nothing."),
    h("div.actions", button("Preview the rollback", preview, "primary")),
    progress,
    result,
  );
}

function outcome({ totals, record }) {
  const left = totals.failed + totals.conflicts;
  return h(
    `div.notice.${totals.failed ? "bad" : left ? "warn" : "good"}`,
    { role: "status" },
    `Rolled back: ${number(totals.restored)} restored, ${number(totals.deleted)} deleted. `,
    left > 0 && `${counted(left, "item")} could not be, and will need a person. `,
    link(route(["incidents", seqOf(record)]), "Undo this rollback"),
  );
}

function planView({ applied, totals, items, notes: remarks }) {
  const order = Object.keys(CHANGES);
  const word = (change, count = "") => {
    const [tone, will, did] = CHANGES[change] ?? ["plain", change, change];
    return badge(tone, `${applied ? did : will}${count}`);
  };
  const detail = (it) => [it.to !== undefined && `To version ${it.to}. `, it.why && prose(it.why)];
  const columns = [
    ["Item", (it) => itemLink(it.ref)],
    [applied ? "Result" : "Preview", (it) => word(it.change)],
    ["Detail", detail, "wide"],
  ];
  const sorted = items.toSorted((a, b) => order.indexOf(a.change) - order.indexOf(b.change));
  const counts = order
    .map((change) => [change, totals[CHANGES[change][3]]])
    .filter(([, count]) => count > 0)
    .map(([change, count]) => word(change, `: ${number(count)}`));
  return [
    items.length > 5 && h("div.chips", counts),
    items.length > 0 && paged(sorted, (rows) => table(columns, rows)),
    notes(remarks),
  ];
}

function reportStep(asked, seq) {
  const result = h("div", { role: "status" });
  const report = async () => {
    const { html, lines } = await post("v1/incident/report", asked);
    download(`incident-${seq}.html`, html);
    fill(result, notes(lines.slice(1).map(brief)));
  };
  const recipients = async () => {
    const { csv, not_captured: missing } = await post("v1/incident/recipients", asked);
    download(`incident-${seq}-recipients.csv`, csv);
    const gap = `The recipients of ${counted(missing, "call")} were not captured.`;
    fill(result, missing > 0 && notice("warn", gap));
  };
  return h(
    "div.stack",
    h(
      "p.muted",
      "One file with the timeline and its proofs, and a list of whom the calls reached.",
    ),
    h(
      "div.actions",
      button("Download the report", report),
      may("admin") && button("Download the recipients", recipients),
    ),
    !may("admin") && needs("admin", "Listing the recipients"),
    result,
  );
}

function releaseStep(seq, held, redraw) {
  if (!held) return h("p.muted", "Nothing is contained, so there is nothing to release.");
  const release = (verb, effect, keepHidden) => {
    const asked = { record: String(seq), apply: true, keep_hidden: keepHidden };
    const question = { title: `${verb}?`, body: h("p", effect), verb, isRisky: !keepHidden };
    const send = (comment) => post("v1/incident/release", { ...asked, comment });
    return button(`${verb}…`, async () => {
      const done = await confirmed(question, send);
      if (!done) return;
      toast(`Resumed ${counted(done.sessions, "session")}.`);
      await redraw();
    });
  };
  const resume = "They can make calls again. The poisoned versions stay hidden, in histories too.";
  const everything = "For a false alarm: the sessions resume, and agents can read what it wrote.";
  const choices = h(
    "div.actions",
    held.sessions > 0 && release("Resume the sessions", resume, true),
    release("Release everything", everything, false),
  );
  const advice = held.sessions
    ? "Resume sessions once their agents have dropped their context, which has the poison."
    : "No session is suspended. What it wrote stays hidden, unless this was a false alarm.";
  return [
    h("p.muted", advice),
    may("admin") ? choices : needs("admin", "Releasing"),
  ];
}
