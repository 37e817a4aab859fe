// Why a call was decided as it was, for someone who does not read Cedar; and trying a call out.

import { get, post } from "./api.js";
import { callName, verdict } from "./decisions.js";
import { badge, brief, card, chips, counted, empty, facts, field, fill, form } from "./dom.js";
import { h, input, jsonBlock, link, nameOf, notes, paged, prose, recordLink } from "./dom.js";
import { LOG, notice, route, select, seqOf, when } from "./dom.js";

/** The tone, and what a rule does where it applies. */
const EFFECTS = {
  deny: ["bad", "Denies the call"],
  approval: ["warn", "Holds it for a person"],
  sanitize: ["info", "Replaces sensitive values"],
  permit: ["good", "Allows the call"],
};

/** What was done, and what would be. */
const MEANINGS = {
  allow: ["The call was let through.", "The call would go through."],
  sanitize: ["Sensitive values were replaced first.", "Sensitive values would be replaced first."],
  approval_needed: ["The call had to wait for a person.", "The call would wait for a person."],
  deny: ["The call was refused.", "The call would be refused."],
};

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function explainPage({ path: [seq], signal }) {
  const found = await post("v1/policy/explain", { record: seq }, { signal });
  const record = found.record ?? {};
  const follow = (page, text) =>
    h("a.button", { href: route([page, callOf(record) ?? record.seq]) }, text);
  const standIn = `Record ${seq} is about this decision: it is its outcome, a read or a repeat.`;
  const asked =
    found.action === "unknown"
      ? " sent a request that was refused before its action was known."
      : [" asked for ", h("code", callName(found))];
  const raw = h("details", h("summary", "The record as JSON"), jsonBlock(JSON.stringify(record)));
  return {
    title: `Decision #${record.seq}`,
    back: ["#/decisions", "Decisions"],
    lead: [found.agent_id ?? "An unidentified caller", asked],
    tools: record.session && [
      follow("origin", "What led to this?"),
      (record.admitted || record.call) && follow("incidents", "What followed?"),
    ],
    body: h(
      "div.columns",
      h(
        "div.stack",
        record.seq % LOG !== seqOf(seq) % LOG && notice("info", standIn),
        outcome(found),
        rules(found.rules),
      ),
      card("The call", particulars(found, record), raw),
    ),
  };
}

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function tryPage({ query, signal }) {
  const known = await get("v1/policy/report", { signal, query: { since: "24h" } });
  const hint = empty("Nothing tried yet", "Describe a call to see which rules apply to it.");
  const result = h("div.stack", { "aria-live": "polite" }, h("div.card", hint));
  const submit = async ({ labels, ...values }) => {
    fill(result);
    const call = Object.fromEntries(Object.entries(values).filter(([, value]) => value));
    call.labels = labels.split(/[\s,]+/).filter(Boolean);
    const found = await post("v1/policy/explain", { call }, { signal });
    fill(result, outcome(found), rules(found.rules), card("The call", particulars(found, {})));
    result.firstChild.scrollIntoView({ block: "nearest" });
  };
  const actions = known.actions.slice(0, 500).map((value) => h("option", { value }));
  const action = {
    value: query.action,
    required: true,
    list: "actions",
    placeholder: "pay.refund",
  };
  const json = { name: "json", rows: 6, spellcheck: "false", placeholder: '{"amount": 900}' };
  const question = form(
    "stack",
    submit,
    field(
      "Agent",
      select(
        "agent",
        known.agents.map((name) => [name, name]),
        query.agent,
      ),
    ),
    field("Action", input("action", action)),
    h("datalist", { id: "actions" }, actions),
    field("Arguments, as JSON", h("textarea.mono", json)),
    field("Session's labels", input("labels", { placeholder: "untrusted" })),
    field("Namespace, for memory", input("resource")),
    field("Request, for an open upstream", input("tool", { placeholder: "GET /search" })),
    h("button.primary", "Explain"),
  );
  return {
    title: "Try a call",
    back: ["#/decisions", "Decisions"],
    lead: "See what today's rules would do. Nothing is sent to a tool.",
    body: h("div.columns.flipped", card("A call", question), result),
  };
}

/** The hub renumbers a record's `seq`, but its `call` still counts within its own log. */
function callOf({ seq, call }) {
  return call === undefined ? undefined : seq - (seq % LOG) + (call % LOG);
}

function outcome({ record, decision, enforced, reason, shadow, candidate, notes: caveats }) {
  const isDone = Boolean(record) && (enforced || decision === "allow");
  const other = (text, it) =>
    it.decision !== decision &&
    h("p.aside", verdict(it.decision, false), h("span", text), chips(it.policy_ids));
  return card(
    [record ? "What Aegis decided" : "What Aegis would decide", verdict(decision, isDone)],
    h("p.large", prose(reason)),
    h(
      "p.muted",
      MEANINGS[decision]?.[isDone ? 0 : 1],
      !enforced && decision !== "allow" && " In shadow mode, that is only recorded.",
    ),
    shadow && other("if the rules on trial were enforced:", shadow),
    candidate && other("under the candidate rules:", candidate),
    notes(caveats),
  );
}

function rules(all) {
  const rank = (rule) => Object.keys(EFFECTS).indexOf(rule.effect) + (rule.shadow ? 10 : 0);
  const applied = all.filter((it) => it.result !== "not_matched").sort((a, b) => rank(a) - rank(b));
  const others = all.filter((it) => it.result === "not_matched");
  const list = (some) => paged(some, (rows) => h("ul.rules", rows.map(ruleItem)));
  return card(
    "Rules",
    h(
      "p.muted",
      "A call needs a rule that allows it. Of the rules that apply, the strictest wins.",
    ),
    applied.length ? list(applied) : h("p", "No rule applied to this call."),
    others.length > 0 &&
      h("details", h("summary", `${counted(others.length, "rule")} did not apply`), list(others)),
  );
}

function ruleItem({ id, effect, shadow, result, error, place, text }) {
  const [tone, does] = EFFECTS[effect] ?? ["plain", effect];
  const consequence = effect === "permit" ? "it allows nothing" : "it counts as a denial";
  return h(
    "li",
    h(
      "div.chips",
      h("a.mono", { href: route(["decisions"], { policy: id }) }, id),
      result === "error" && badge("bad", "Could not be checked"),
      result !== "error" && badge(result === "matched" && !shadow ? tone : "plain", does),
      shadow && badge("trial", "On trial, not enforced"),
    ),
    result === "error" && h("p", error && prose(error), ` So ${consequence}.`),
    h(
      "details",
      h("summary", { title: place }, `Its text, at ${place.split("/").pop()}`),
      h("pre", text.replaceAll("\r\n", "\n")),
    ),
  );
}

function particulars(found, record) {
  const checks = Object.entries(found.checks ?? {}).map(([name, passed]) =>
    h("div", `${name}: ${passed === null ? "a value did not fit" : passed ? "yes" : "no"}`),
  );
  const approvers = record.approvers?.map(({ operator, comment }) =>
    h("div", operator, comment && [": ", h("q", comment)]),
  );
  const names = Object.keys(record.arguments ?? {});
  const versions = (all) => all?.length > 0 && counted(all.length, "version");
  const { agent_id: agent, resource } = found;
  const approval = record.approval_id;
  return facts([
    ["Time", record.time && when(record.time)],
    ["Agent", agent && link(route(["decisions"], { agent }), agent)],
    ["Action", h("code", found.action)],
    [resource?.startsWith("Memory") ? "Memory" : "Upstream", resource && nameOf(resource)],
    ["Tool", found.tool && h("code", found.tool)],
    ["Part of", record.call !== undefined && recordLink(callOf(record))],
    ["Arguments", chips(names.map(brief))],
    ["Session", record.session && h("code", { title: record.session }, brief(record.session))],
    ["Labels", chips(found.labels, "warn")],
    ["Delegated by", found.chain?.join(", ")],
    ["Data found", chips(found.findings)],
    ["Replaced", chips(found.sanitized, "info")],
    ["Not scanned", record.unscanned && "Some of the content"],
    ["Checks", checks.length > 0 && checks],
    ["Read", versions(record.versions_read)],
    ["Wrote", versions(record.versions_written)],
    ["Approval", approval && link(route(["approvals", approval]), approval)],
    ["Approved by", approvers?.length > 0 && approvers],
    ["Limit reached", record.limit],
    ["Rules' version", h("code", found.policy_version)],
  ]);
}
