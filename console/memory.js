// Memory: the items of each namespace, who wrote each version, and what waits in quarantine.

import { get, getPage, may, post } from "./api.js";
import { badge, brief, button, card, chips, confirmed, empty, facts, field, fill } from "./dom.js";
import { form, h, input, itemLink, jsonBlock, link, needs, notice, paged, pager } from "./dom.js";
import { recordLink, route, select, seqOf, table, tabs, toast, when } from "./dom.js";

const PAGE = 50;
/** The gateway gives no more of an item's versions. */
const HISTORY = 100;
const AUTHORS = { model: "A model", system: "A program", human: "Approved by a person" };
const ENDS = {
  deleted: "Deleted",
  invalidated: "Invalidated",
  revoked: "Revoked",
  erased: "Erased",
};
const TIERS = {
  persistent: "facts with history",
  log: "a log",
  vector: "vectors",
  blob: "files",
  store: "an outside store",
  scratch: "scratch",
};
/** What names an item's owner, besides its key. */
const OWNERS = { agent: ["agent"], user: ["user"], session: ["agent", "session"] };

const withoutVersion = (ref) => ref.split("/").slice(0, 2).join("/");
const writer = (it) => (it.writer === "?" ? "Someone outside the gateway" : it.writer);

function sections(isQuarantine) {
  return tabs("Memory", [
    ["Items", "#/memory", !isQuarantine],
    ["Quarantine", "#/quarantine", isQuarantine],
  ]);
}

function states(it) {
  return [
    it.ended && badge("plain", ENDS[it.ended]),
    it.deletes && badge("plain", "A deletion"),
    it.discarded ? badge("bad", "Discarded") : it.quarantined && badge("warn", "In quarantine"),
    it.confirmed && badge("good", "Confirmed"),
    it.restored && badge("info", "Restored"),
  ].filter(Boolean);
}

function columns(last) {
  const item = (it) => {
    const element = itemLink(it.ref);
    element.classList.add("row");
    return [element, it.collection && h("small", it.collection)];
  };
  return [
    ["Item and version", item, "wide"],
    ["Writer", writer],
    ["Labels", (it) => chips(it.labels, "warn")],
    ["Written", (it) => when(it.written_at), "tight"],
    last,
  ];
}

// Items

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function memoryPage({ query, signal }) {
  const all = await get("v1/memory/namespaces", { signal });
  const page = {
    title: "Memory",
    lead: "What agents have stored, and where it came from. Keys show only as hashes.",
    tools: sections(false),
  };
  if (all.length === 0) {
    const advice = ["Add ", h("code", "[memory.NAME]"), " or a store's upstream to the config."];
    return { ...page, body: h("div.card", empty("This gateway has no memory", advice)) };
  }
  const chosen =
    all.find((it) => it.name === query.namespace) ??
    all.find((it) => it.tier !== "scratch") ??
    all[0];
  const options = all.map((it) => [it.name, `${it.name} (${TIERS[it.tier] ?? it.tier})`]);
  const picker = select("namespace", options, chosen.name);
  picker.dataset.key = "namespace";
  picker.addEventListener("change", () => {
    location.hash = route(["memory"], { namespace: picker.value });
  });
  return { ...page, body: h("div.card", finder(chosen, picker), items(chosen, signal)) };
}

function finder({ name, tier, owner }, picker) {
  const find = async ({ namespace, ...named }) => {
    const given = Object.entries(named).filter(([, value]) => value);
    const [newest] = await post("v1/memory/show", { item: name, ...Object.fromEntries(given) });
    location.hash = route(["memory", ...withoutVersion(newest.ref).split("/")]);
  };
  const byKey = [
    field("Key", input("key", { required: true, placeholder: "Exactly as it was written" })),
    OWNERS[owner]?.map((part) =>
      field(`Its ${part}`, input(part, { required: part !== "session" })),
    ),
    h("button", "Find"),
  ];
  const hasKeys = !["scratch", "store", "blob"].includes(tier);
  return form("filters", find, field("Namespace", picker), hasKeys && byKey);
}

function items({ name: namespace, tier }, signal) {
  if (tier === "scratch") {
    return empty("Scratch memory is private", "Only the session that wrote an item can see it.");
  }
  const load = async (after) => {
    const page = await get("v1/memory/items", { signal, query: { namespace, after, limit: PAGE } });
    return { rows: page.items, next: page.next };
  };
  const state = ["State", (it) => h("span.chips", states(it))];
  return pager(load, (rows, isAll) => {
    if (rows.length > 0) return table(columns(state), rows);
    if (!isAll) return empty("No items on this page", "Try the other pages.");
    return empty(`Nothing is stored in ${namespace}`, "Items show here once an agent writes them.");
  }).element;
}

// Quarantine

/** @param {import("./dom.js").Visit} visit @returns {import("./dom.js").Page} */
export function quarantinePage({ signal }) {
  const load = (after) =>
    getPage("v1/memory/quarantine", { key: "ref", after, size: PAGE }, { signal });
  const open = (it) => [
    states(it),
    " ",
    link(route(["memory", ...it.ref.split("/")]), may("approver") ? "Review" : "Open"),
  ];
  const none = () =>
    empty(
      "Nothing is in quarantine",
      ["In a namespace with ", h("code", "quarantine = true"), ", what a session writes after "],
      "it has seen labelled content waits here.",
    );
  const draw = (rows) => (rows.length ? table(columns(["Next", open]), rows) : none());
  return {
    title: "Quarantine",
    lead: "Writes that no agent can read until a person confirms them.",
    tools: sections(true),
    body: [
      !may("approver") && needs("approver", "Confirming or discarding"),
      h("div.card", pager(load, draw).element),
    ],
  };
}

// One item

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function itemPage({ path, signal }) {
  const [namespace, hash, wanted] = path;
  const item = `${namespace}/${hash}`;
  const body = h("div.columns");
  const draw = async () => {
    const all = await post("v1/memory/show", { item }, { signal });
    let shown = wanted ? all.find((it) => String(it.version) === wanted) : all[0];
    shown ??= (await post("v1/memory/show", { item: path.join("/") }, { signal }))[0];
    // Whoever reviews a version should come to its content before the buttons.
    const main = shown.quarantined
      ? [content(shown), review(shown, draw), provenance(shown, draw)]
      : [provenance(shown, draw), content(shown)];
    fill(body, h("div.stack", main), historyCard(all, shown));
  };
  await draw();
  return {
    title: `An item of ${namespace}`,
    back: [route(["memory"], { namespace }), "Memory"],
    lead: h("code", item),
    body,
  };
}

function review(it, redraw) {
  const act = (verb, effect, done, tone) => {
    const question = { title: `${verb} this version?`, body: h("p", effect), verb };
    const send = (comment) => post(`v1/memory/${verb.toLowerCase()}`, { item: it.ref, comment });
    const work = async () => {
      const result = await confirmed({ ...question, isRisky: tone === "risky" }, send);
      if (!result) return;
      toast([done, result.superseded && " A newer version has taken its place."]);
      await redraw();
    };
    return button(verb, work, tone);
  };
  const confirm = it.ended
    ? "The item will be deleted, as the agent asked."
    : "Agents will be able to read it. Its labels stay, and pass to whoever does.";
  const discard = "It stays unreadable and leaves the queue. It can still be confirmed later.";
  const choices = () =>
    h(
      "div.actions",
      !it.discarded && act("Discard", discard, "Discarded.", "risky"),
      act("Confirm", confirm, "Confirmed.", "primary"),
    );
  return notice(
    "warn",
    h(
      "div.stack",
      h("p", "No agent can read this version until a person confirms it."),
      may("approver") ? choices() : needs("approver", "Confirming or discarding"),
    ),
  );
}

function provenance(it, redraw) {
  const clear = (label) => async () => {
    const body = h("p", "Later readers will not get it. Sessions that have read it keep it.");
    const question = { title: `Clear the label ${label}?`, body, verb: "Clear", isRisky: true };
    const send = (comment) => post("v1/memory/clear-label", { item: it.ref, label, comment });
    if (!(await confirmed(question, send))) return;
    toast("The label is cleared.");
    await redraw();
  };
  const label = (name) => [
    badge("warn", name),
    may("admin") && button(`Clear ${name}`, clear(name), "quiet.small"),
  ];
  const operation = (record) => record && `By an operator, in record ${seqOf(record)}`;
  const source = it.copy_of ?? it.record;
  const isKnown = it.writer !== "?" && source;
  return card(
    [`Version ${it.version}`, h("span.chips", states(it))],
    facts([
      ["Writer", writer(it)],
      ["Author", AUTHORS[it.author]],
      ["Labels", it.labels.length ? h("span.chips", it.labels.map(label)) : "None"],
      ["Written", when(it.written_at)],
      ["Decision", isKnown && recordLink(source)],
      ["Collection", it.collection],
      ["Session", it.session && h("code", { title: it.session }, brief(it.session))],
      ["Restored", operation(it.restored)],
      ["Confirmed", operation(it.confirmed)],
      ["Discarded", operation(it.discarded)],
      ["Content hash", it.content_hash && h("code", it.content_hash)],
      ["Rules' version", it.policy_version && h("code", it.policy_version)],
    ]),
    h(
      "div.actions",
      isKnown && h("a.button", { href: route(["origin", seqOf(source)]) }, "What led to this?"),
      h("a.button", { href: route(["incidents", it.ref]) }, "What followed?"),
    ),
  );
}

function content(it) {
  const place = h("div.stack");
  const reveal = async () => {
    const options = { verbatim: ["key", "owner", "value", "earlier_value"] };
    const [found] = await post("v1/memory/show", { item: it.ref, value: true }, options);
    const none = h("span.muted", "None is kept");
    fill(
      place,
      facts([
        ["Key", found.key && jsonBlock(found.key)],
        ["Owner", found.owner && jsonBlock(found.owner)],
        ["Value", found.value ? jsonBlock(found.value) : none],
        ["It replaced", found.earlier_value && jsonBlock(found.earlier_value)],
      ]),
      h("p.muted", "Your look is on the record."),
    );
  };
  const note = h("span.muted", "It may hold personal data, so each look is recorded.");
  const offer = h("div.actions", button("Reveal the content", reveal), note);
  fill(place, may("approver") ? offer : needs("approver", "Reading the content"));
  return card("Content", place);
}

function historyCard(all, shown) {
  const entry = (it) =>
    h(
      "li",
      { "aria-current": it.version === shown.version && "true" },
      h(
        "div.chips",
        link(route(["memory", ...it.ref.split("/")]), `Version ${it.version}`),
        states(it),
        it.labels.map((label) => badge("warn", label)),
      ),
      h("small", writer(it), " · ", when(it.written_at)),
    );
  return card(
    "History",
    paged(all, (rows) => h("ol.history", rows.map(entry)), 20),
    all.length >= HISTORY && h("p.muted", `These are the newest ${HISTORY} versions.`),
  );
}
