// Calls that wait for a person: the queue with its batches, and the page that messages link to.

import { get, getPage, may, poll, post, session, tokens } from "./api.js";
import { callName } from "./decisions.js";
import { badge, brief, button, card, chips, commentField, confirmed, counted } from "./dom.js";
import { empty, facts, field, fill, form, h, input, jsonBlock, link, needs } from "./dom.js";
import {
  notice,
  pager,
  problem,
  prose,
  recordLink,
  route,
  seqOf,
  table,
  tabs,
  toast,
  when,
} from "./dom.js";

const PAGE = 25;
/** Of the arguments, in a row. */
const GLIMPSE = 240;
const verbatim = ["arguments", "cost"];

/** The tone, the word, and what it means. */
const STATUSES = {
  pending: ["warn", "Waiting"],
  approved: [
    "good",
    "Approved",
    "The call goes on, once, as soon as the agent sends or resumes it.",
  ],
  used: [
    "good",
    "Approved and sent",
    "The call has been sent. This approval cannot be used again.",
  ],
  denied: ["bad", "Denied", "The call is not sent. The agent is told, with the comment."],
  expired: ["plain", "Expired", "It was not used in time. The agent has to ask again."],
};

const status = (it) => badge(...STATUSES[it.status].slice(0, 2));
const isMine = (groups) => groups.some((group) => session.who.groups.includes(group));

/** As the gateway judges it: an admin may deny any, and approves only as a member. */
function rights(it) {
  const isOpen = may("approver") && it.status === "pending";
  const isMember = it.groups.length === 0 || isMine(it.groups);
  const reveal = may("approver") && (isMember || may("admin")) && it.status !== "expired";
  return {
    approve: isOpen && (it.groups.length === 0 || isMine(it.awaiting)),
    deny: reveal && (isOpen || it.status === "approved"),
    reveal,
  };
}

// The queue

/** @param {import("./dom.js").Visit} visit @returns {import("./dom.js").Page} */
export function approvalsPage({ query, signal }) {
  const all = query.all === "true";
  let [filters, shown] = [{ agent: query.agent, action: query.action }, []];
  const [chosen, bar, failures] = [new Set(), h("div.batch"), h("div")];

  const load = (after) => {
    const options = { signal, verbatim, query: { ...filters, all: all || null } };
    return getPage("v1/approvals", { key: "id", after, size: PAGE }, options);
  };
  const list = pager(load, (rows, isAll) => {
    shown = rows.filter((it) => it.status === "pending" && rights(it).deny);
    // A batch never holds what is out of sight.
    for (const id of chosen) if (!shown.some((it) => it.id === id)) chosen.delete(id);
    drawBar();
    if (rows.length === 0) return noApprovals(all, !isAll || Object.values(filters).some(Boolean));
    return table(columns(all, shown.length > 0 && tick), rows);
  });
  poll(signal, 2000, () => list.refresh());

  function choose(ids, isChosen) {
    ids.forEach((id) => (isChosen ? chosen.add(id) : chosen.delete(id)));
    list.element.querySelectorAll("input").forEach((box) => (box.checked = chosen.has(box.value)));
    drawBar();
  }

  function tick(it) {
    if (!shown.includes(it)) return null;
    const onchange = ({ target }) => choose([it.id], target.checked);
    const box = { type: "checkbox", value: it.id, checked: chosen.has(it.id), "data-key": it.id };
    return h("label.check", h("input", { ...box, "aria-label": `Select ${it.id}`, onchange }));
  }

  function drawBar() {
    if (shown.length === 0) return fill(bar);
    const picked = shown.filter((it) => chosen.has(it.id));
    // A repeat would run a call for the second time, so it has to be picked by itself.
    const usual = shown.filter((it) => !it.repeats).map((it) => it.id);
    const checked = usual.length > 0 && usual.every((id) => chosen.has(id));
    const onchange = () => (checked ? choose([...chosen], false) : choose(usual, true));
    const act = (verb, some, tone) =>
      some.length > 0 && button(`${verb} ${some.length}`, () => decide(verb, some), tone);
    const approvable = picked.filter((it) => rights(it).approve);
    const others = picked.length - approvable.length;
    const box = h("input", { type: "checkbox", checked, onchange, "data-key": "all" });
    fill(
      bar,
      h("label.check", box, "Select all on this page"),
      others > 0 && h("span.muted", `${others} of these can only be approved by another group.`),
      h("div.actions", act("Deny", picked, "risky"), act("Approve", approvable, "primary")),
    );
  }

  async function decide(verb, some) {
    const results = await confirmBatch(verb, some);
    if (!results) return;
    const failed = results.filter((it) => it.error);
    const done = counted(results.length - failed.length, "call");
    const open = results.filter((it) => it.status === "pending").length;
    const rest = open ? ` Another group must still approve ${open}.` : "";
    if (failed.length < results.length) {
      toast(`${verb === "Deny" ? "Denied" : "Approved"} ${done}.${rest}`);
    }
    fill(
      failures,
      failed.map((it) => problem(new Error(`${it.id} was not decided: ${it.error}`))),
    );
    choose([...chosen], false);
    dispatchEvent(new Event("approvalsdecided"));
    await list.restart();
  }

  const apply = (values) => {
    filters = values;
    history.replaceState(null, "", route(["approvals"], { ...filters, all: all || null }));
    list.restart();
  };
  const filter = (label, name) =>
    field(label, input(name, { value: query[name], placeholder: "Any" }));
  const finder = form(
    "filters",
    apply,
    filter("Agent", "agent"),
    filter("Action", "action"),
    h("button", "Filter"),
  );
  return {
    title: "Approvals",
    lead: "Calls that a rule has held until a person says yes.",
    tools: tabs("Status", [
      ["Waiting", "#/approvals", !all],
      ["All recent", "#/approvals?all=true", all],
    ]),
    body: [
      !may("approver") && needs("approver", "Approving or denying"),
      h("div.card", finder, failures, bar, list.element),
    ],
  };
}

function columns(all, tick) {
  const call = (it) => [
    h("a.row", { href: route(["approvals", it.id]) }, `${it.agent_id}: ${callName(it)}`),
    h("small", prose(it.reason)),
  ];
  const waitsFor = (it) => chips(it.awaiting) || h("span.muted.unbroken", "Any approver");
  return [
    tick && ["Pick", tick, "tight"],
    ["Call", call, "third"],
    ["Arguments", glimpse, "wide"],
    all ? ["Status", status] : ["Waits for", waitsFor, "named"],
    ["Asked", (it) => when(it.created), "tight.named"],
  ].filter(Boolean);
}

/** With a space after each mark, where a line can break. */
function spaced(json) {
  return tokens(json)
    .map((token) => (token === "," || token === ":" ? `${token} ` : token))
    .join("");
}

function glimpse(it) {
  const text = it.arguments ? spaced(it.arguments) : (it.excerpt ?? "");
  const isCut = !isShownWhole(it);
  return [
    h("code.glimpse", text.slice(0, GLIMPSE), text.length > GLIMPSE && "…"),
    h(
      "span.chips",
      it.repeats && badge("bad", "Repeats a call that was sent"),
      isCut && badge("warn", "Not all shown here"),
      it.labels.map((label) => badge("warn", label)),
    ),
  ];
}

function isShownWhole(it) {
  const fits = Boolean(it.arguments) && spaced(it.arguments).length <= GLIMPSE;
  return fits && it.hidden.length === 0 && !it.unscanned;
}

function noApprovals(all, isNarrowed) {
  if (isNarrowed) return empty("No approvals here", "Clear the filters, or go back a page.");
  return empty(all ? "No recent approvals" : "Nothing is waiting for approval", [
    "When a rule marked ",
    h("code", "@approval"),
    " holds a call, it shows here at once.",
  ]);
}

function confirmBatch(verb, some) {
  const unseen = some.filter((it) => !isShownWhole(it)).length;
  const item = (it) => h("li", h("strong", `${it.agent_id}: ${callName(it)}`), glimpse(it));
  const caution = `${unseen} of these cannot be shown whole here. Open those to see what you approve.`;
  const body = [
    h("ul.rules.scrolls", { tabindex: 0, "aria-label": "The calls" }, some.map(item)),
    verb === "Approve" && unseen > 0 && notice("warn", caution),
  ];
  const title = `${verb} ${counted(some.length, "call")}?`;
  return confirmed({ title, body, verb, isRisky: verb === "Deny" }, (comment) =>
    post(`v1/approvals/${verb.toLowerCase()}`, { ids: some.map((it) => it.id), comment }),
  );
}

// One approval

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function approvalPage({ path: [id], signal }) {
  const look = () => get(`v1/approvals/${encodeURIComponent(id)}`, { signal, verbatim });
  const first = await look();
  const [decision, comment] = [h("div"), commentField()];
  let [state, turn] = [null, 0];

  const draw = (it) => {
    const now = JSON.stringify([it.status, it.votes, it.used_by]);
    if (now !== state) fill(decision, decisionCard(it, comment, decide));
    state = now;
  };
  const refresh = async () => {
    const mine = ++turn;
    const it = await look().catch(() => null);
    if (it && mine === turn) draw(it);
  };
  async function decide(verb) {
    const box = comment.querySelector("textarea");
    try {
      draw(await post(`v1/approvals/${first.id}/${verb}`, { comment: box.value }));
      box.value = "";
      toast(verb === "approve" ? "Your approval is recorded." : "Your denial is recorded.");
    } finally {
      dispatchEvent(new Event("approvalsdecided"));
      await refresh();
    }
  }
  draw(first);
  poll(signal, 2000, () => /^\["(pending|approved)"/.test(state) && refresh());

  return {
    title: `${first.agent_id} asks for ${callName(first)}`,
    back: ["#/approvals", "Approvals"],
    lead: prose(first.reason),
    body: [
      warnings(first),
      h("div.columns", h("div.stack", argumentsCard(first), particulars(first)), decision),
    ],
  };
}

function warnings({ repeats, labels, hidden, unscanned }) {
  const earlier = repeats && link(route(["approvals", repeats]), repeats);
  return [
    earlier && notice("bad", "The very same call was approved as ", earlier, ", and sent."),
    labels.length > 0 &&
      notice(
        "warn",
        "The agent's session has seen content labelled ",
        h("b", labels.join(", ")),
        ".",
      ),
    hidden.length > 0 &&
      notice(
        "warn",
        `Some values are hidden (${hidden.join(", ")}). An agent can make any text look like a `,
        "secret, so reveal them before you approve.",
      ),
    unscanned && notice("warn", "Some of the content could not be scanned, and is not shown."),
  ];
}

function argumentsCard(it) {
  const start = [h("pre", it.excerpt), h("p.muted", "Only the start of the arguments is kept.")];
  const content = h("div.stack", it.arguments ? jsonBlock(it.arguments) : start);
  const hides = it.hidden.length > 0 || it.user || /_h1_/.test(it.arguments);
  const reveal = async () => {
    const opened = await post(`v1/approvals/${it.id}/reveal`, {}, { verbatim });
    const quoted = (value) => h("code", JSON.stringify(value));
    const handles = Object.entries(opened.handles).map(([handle, value]) =>
      h("li", h("code", handle), " is ", quoted(value)),
    );
    const user = opened.user && h("li", "The end user is ", quoted(opened.user));
    const isNone = !user && !opened.arguments && handles.length === 0;
    fill(
      content,
      jsonBlock(opened.arguments ?? it.arguments),
      (user || handles.length > 0) && h("ul.opened", user, handles),
      h("p.muted", isNone && "Nothing here could be opened. ", "Your look is on the record."),
    );
  };
  if (hides && rights(it).reveal) {
    const note = h("span.muted", "Sensitive values are replaced. Revealing them is recorded.");
    content.append(h("div.actions", button("Reveal hidden values", reveal), note));
  }
  return card("Arguments", content);
}

function particulars(it) {
  const origin = link(route(["origin", seqOf(it.record)]), "What had this session seen?");
  return card(
    "Details",
    facts([
      ["Held by", chips(it.policy_ids)],
      ["Delegated by", it.chain.join(", ")],
      ["End user", it.user && h("code", brief(it.user))],
      ["Cost", it.cost],
      ["Asked", when(it.created)],
      ["Expires", when(it.expires)],
      ["Decision", h("span.chips", recordLink(it.record), origin)],
      ["Id", h("code", it.id)],
    ]),
  );
}

function decisionCard(it, comment, decide) {
  const { approve, deny } = rights(it);
  const isPending = it.status === "pending";
  const vote = ({ operator, approved, comment: text, time }) =>
    h(
      "li",
      `${approved ? "Approved" : "Denied"} by ${operator}`,
      text && h("q", text),
      h("small", when(time)),
    );
  const groups = it.awaiting.join(" and ");
  const waits = groups ? `It waits for someone in ${groups}.` : "Any approver can decide it.";
  const why = isMine(it.groups)
    ? "Your groups have approved it already."
    : `Only members of ${it.groups.join(" or ")} can approve it, and you are not one.`;
  return card(
    ["Your decision", status(it)],
    h("p", isPending ? waits : STATUSES[it.status][2]),
    it.votes.length > 0 && h("ul.rules", it.votes.map(vote)),
    it.used_by && h("p", "It was sent as ", recordLink(it.used_by), "."),
    isPending && !may("approver") && needs("approver", "Approving or denying"),
    isPending && may("approver") && !approve && h("p.locked", why),
    deny && comment,
    deny &&
      h(
        "div.actions.even",
        button(isPending ? "Deny" : "Withdraw the approval", () => decide("deny"), "risky"),
        approve && button("Approve", () => decide("approve"), "primary"),
      ),
  );
}
