// An incident's lineage, drawn: nested lists that a screen reader can follow, with arrows over them.

import { callName } from "./decisions.js";
import { badge, button, chips, clock, counted, fill, h, nameOf, number } from "./dom.js";
import { recordLink, svg } from "./dom.js";

/** How many branches of one box are drawn at a time. */
const BRANCHES = 8;
/** The least width of a box with its arrow. Where they do not fit, the tree runs downward. */
const COLUMN = 180;
/** From a box's top to where its arrows meet it. */
const ANCHOR = 24;
/** The gateway lets this generation stand for all later ones. */
const DEEPEST = 5;

/** @param {object} root A scope's `root`. @returns {string} How the incident began. */
export function rootName({ start, agent_id: agent, action, resource }) {
  if (start === "write") return `${agent ?? "An operator"} wrote to ${nameOf(resource)}`;
  if (start === "reply" && action === "read") return `${agent} read from ${nameOf(resource)}`;
  if (start === "reply") return `${agent} got the reply of ${action}`;
  if (start === "unverified") return `An unverified item of ${nameOf(resource)} was read`;
  return `An operator's ${action}`;
}

/**
 * @param {object} scope As `/v1/incident/scope` gives it.
 * @param {AbortSignal} signal Ends the watch on its size.
 * @returns {HTMLElement}
 */
export function lineage(scope, signal) {
  const [top, arrows] = [tree(scope), svg("svg.arrows", { "aria-hidden": "true" })];
  const list = h("ul", branch(top));
  const element = h("div.lineage", arrows, list);
  const columns = depth(top);
  // A layout that changed inside the observer's own round would set it off again.
  const watch = new ResizeObserver(() =>
    requestAnimationFrame(() => {
      element.classList.toggle("across", element.clientWidth >= columns * COLUMN);
      element.style.setProperty("--column", `${Math.min(340, element.clientWidth / columns)}px`);
      connect(element, arrows);
    }),
  );
  watch.observe(list);
  signal.addEventListener("abort", () => watch.disconnect());
  return element;
}

function tree({ root, direct, groups }) {
  const start = box("bad.root", "Where it began", rootName(root), chips(root.labels, "warn"), [
    root.start === "restore" ? `#${root.seq}` : recordLink(root.seq),
    ` · ${clock(root.time)}`,
  ]);
  const top = { box: start, below: direct.filter((it) => it.last[0] !== root.seq).map(effect) };
  const nodes = groups.map((it) => ({ box: sessions(it), below: it.effects.map(effect) }));
  groups.forEach((group, at) => {
    const parent = nodes[group.parent] ?? top;
    // If its parent wrote to one place only, that is what it read.
    const writes = parent.below.filter((it) => it.isWrite);
    const isKnown = parent !== top && group.by === "read" && group.generation < DEEPEST;
    (isKnown && writes.length === 1 ? writes[0] : parent).below.push(nodes[at]);
  });
  return top;
}

function sessions({ agent_id: agent, by, sessions: count, standing, generation, time }) {
  const called = count === 1 ? "was called" : "were called";
  const how = { read: "read it", call: called }[by] ?? "got the reply";
  const later = generation === DEEPEST ? ", here or further on" : "";
  const mark = standing && badge("warn", "Standing session");
  return box("plain", agent, `${counted(count, "session")} ${how}${later}`, mark, clock(time));
}

function effect(it) {
  const happened = it.done + it.unknown > 0;
  const [tone, kind] = !happened
    ? ["good", "Stopped"]
    : it.can_be_undone
      ? ["info", "Can be undone"]
      : ["bad", "Cannot be undone"];
  const counts = ["done", "unknown", "stopped"].filter((fate) => it[fate] > 0);
  const tally = h("span", counts.map((fate) => `${number(it[fate])} ${fate}`).join(", "));
  const [[first], [last]] = [it.first, it.last];
  const records = [recordLink(first), last !== first && [" to ", recordLink(last)]];
  const isWrite = it.can_be_undone && happened;
  return { box: box(tone, kind, callName(it), tally, records), below: [], isWrite };
}

function box(classes, kind, title, detail, foot) {
  return h(
    `div.node.${classes}`,
    h("span.kind", kind),
    h("strong", title),
    detail,
    h("small", foot),
  );
}

function branch({ box: own, below }) {
  const list = h("ul");
  const extend = (from) => {
    const left = below.length - from - BRANCHES;
    const added = below.slice(from, from + BRANCHES).map(branch);
    list.append(...added);
    if (left <= 0) return added[0];
    const onward = () => {
      more.remove();
      const first = extend(from + BRANCHES);
      first.tabIndex = -1;
      first.focus();
    };
    const more = h("li", h("div.node.plain", button(`${number(left)} more`, onward, "quiet")));
    list.append(more);
    return added[0];
  };
  extend(0);
  return h("li", own, below.length > 0 && list);
}

function depth({ below }) {
  return 1 + below.reduce((most, it) => Math.max(most, depth(it)), 0);
}

function connect(element, arrows) {
  const frame = element.getBoundingClientRect();
  const paths = [...element.querySelectorAll("li li > .node")].map((node) => {
    const from = node.parentElement.parentElement.previousElementSibling.getBoundingClientRect();
    const to = node.getBoundingClientRect();
    const [x, y] = [to.left - frame.left - 2, to.top - frame.top + ANCHOR];
    const tip = `M${x - 5} ${y - 4}l5 4-5 4`;
    if (!element.classList.contains("across")) {
      const start = `M${from.left - frame.left + 7} ${from.bottom - frame.top}`;
      return svg("path", { d: `${start}V${y - 5}q0 5 5 5H${x}${tip}` });
    }
    const [left, top] = [from.right - frame.left, from.top - frame.top + ANCHOR];
    const bend = Math.min(6, y - top);
    const down = `h6q6 0 6 ${bend}V${Math.max(top + bend, y - bend)}q0 ${bend} 6 ${bend}`;
    return svg("path", { d: `M${left} ${top}${down}H${x}${tip}` });
  });
  fill(arrows, paths);
}
