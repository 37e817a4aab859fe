// What pages are built from. Every string becomes a text node, with its invisible characters shown.

import { search, session, tokens } from "./api.js";

/**
 * @typedef {Node | string | number | false | null | undefined | Child[]} Child
 * @typedef {Record<string, any>} Attributes `onclick` and the like are listeners.
 * @typedef {"good" | "bad" | "warn" | "info" | "trial" | "plain"} Tone
 * @typedef {{path: string[], query: Record<string, string>, signal: AbortSignal}} Visit
 * @typedef {{title: string, lead?: Child, back?: [string, string], tools?: Child, body: Child}} Page
 */

// Controls, odd spaces, what fonts draw as nothing, and marks piled up to cover other text.
const UNSEEN = /((?![ \n\t])[\p{C}\p{Z}\p{DI}\u2800]|(?<=\p{M}{3})\p{M})/u;
/** Past this many pieces, a text is one node, so that no agent can hang the page. */
const MAX_PIECES = 20_000;
/** In a fleet, a record's number is its log's times this, plus its `seq`. */
export const LOG = 100_000_000_000;

// Elements

/**
 * @param {string} name A tag and its classes, as in `p.muted`.
 * @param {Attributes | Child} [first]
 * @param {...Child} rest
 * @returns {HTMLElement}
 */
export function h(name, first, ...rest) {
  const [tag, ...classes] = name.split(".");
  return build(document.createElement(tag), classes, first, rest);
}

/** As `h`. @param {string} name @param {Attributes | Child} [first] @returns {SVGElement} */
export function svg(name, first, ...rest) {
  const [tag, ...classes] = name.split(".");
  return build(document.createElementNS("http://www.w3.org/2000/svg", tag), classes, first, rest);
}

function build(element, classes, first, rest) {
  const hasAttributes = first?.constructor === Object;
  element.classList.add(...classes.filter(Boolean));
  for (const [name, value] of Object.entries(hasAttributes ? first : {})) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value === true) element.setAttribute(name, "");
    else if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(fragment(hasAttributes ? rest : [first, rest]));
  return element;
}

function fragment(children) {
  const all = document.createDocumentFragment();
  for (const child of children.flat(Infinity)) {
    if (child instanceof Node) all.append(child);
    else if (child || child === 0) all.append(visible(String(child)));
  }
  return all;
}

function visible(text) {
  const pieces = text.split(UNSEEN);
  if (pieces.length === 1) return text;
  const code = (it) => `U+${it.codePointAt(0).toString(16).toUpperCase().padStart(4, "0")}`;
  if (pieces.length > MAX_PIECES) {
    return pieces.map((it, at) => (at % 2 ? `[${code(it)}]` : it)).join("");
  }
  const mark = (it) => h("mark.unseen", { title: "An invisible character" }, code(it));
  return fragment(pieces.map((it, at) => (at % 2 ? mark(it) : new Text(it))));
}

/**
 * Replaces an element's content. Focus stays on the control with the same `data-key` or address.
 * @param {HTMLElement} element
 * @param {...Child} children
 */
export function fill(element, ...children) {
  const name = (it) => it.dataset.key ?? it.getAttribute("href");
  const had = element.contains(document.activeElement) && document.activeElement;
  element.replaceChildren(fragment(children));
  if (!had || had === document.activeElement) return;
  const controls = [...element.querySelectorAll("[data-key]:not(:disabled), a[href]")];
  const same = controls.find((it) => name(it) === name(had));
  if (!same) element.tabIndex = -1;
  (same ?? element).focus({ preventScroll: true });
}

// Words and figures

/** @param {number} value @returns {string} */
export const number = (value) => value.toLocaleString("en-US");

/** @param {number} count @param {string} noun @returns {string} Such as `3 calls`. */
export const counted = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

/** @param {string} text @returns {string} A message of the gateway's, as a sentence. */
export const sentence = (text) =>
  text.replace(/^[a-z]+(?=[ ,])/, (word) => word[0].toUpperCase() + word.slice(1)) +
  (/[.!?]$/.test(text) ? "" : ".");

/** @param {string} text @returns {Child} The same, with what it has in backticks as code. */
export const prose = (text) =>
  sentence(text)
    .split(/`([^`]*)`/)
    .map((piece, at) => (at % 2 ? h("code", piece) : piece));

/** @param {number} part @param {number} whole @returns {string} */
export function percent(part, whole) {
  const share = whole ? (100 * part) / whole : 0;
  if (share > 0 && share < 0.1) return "<0.1%";
  return share > 99.9 && share < 100 ? ">99.9%" : `${Number(share.toFixed(1))}%`;
}

/** @param {number} seconds @returns {string} In the largest unit that fits. */
export function duration(seconds) {
  const units = [
    [86400, "days"],
    [3600, "h"],
    [60, "min"],
    [1, "s"],
  ];
  const [size, unit] = units.find(([least]) => seconds >= least) ?? [0.001, "ms"];
  const value = seconds / size;
  const rounded = Number(value.toFixed(value < 10 ? 1 : 0));
  return unit === "days" ? counted(rounded, "day") : `${number(rounded)} ${unit}`;
}

/** @param {string} time @param {boolean} [seconds] @returns {string} In the browser's zone. */
export function clock(time, seconds = true) {
  const date = new Date(time);
  const day = date.toLocaleDateString("en-GB", { day: "numeric", month: "short" });
  const year = date.getFullYear() === new Date().getFullYear() ? "" : ` ${date.getFullYear()}`;
  return `${day}${year}, ${date.toTimeString().slice(0, seconds ? 8 : 5)}`;
}

/** @param {string} time RFC 3339, which is also its tooltip. @returns {HTMLElement} */
export const when = (time) => h("time", { datetime: time, title: time }, clock(time));

/**
 * A record's number. In a fleet, its `seq` alone would name a record of the wrong log.
 * @param {string | number} record `ORIGIN:SEQ`, or a number.
 * @returns {string}
 */
export function seqOf(record) {
  const [, log, seq] = /^[^/]+\/[^/]+\/(\d+):(\d+)$/.exec(record) ?? [];
  return log ? String(BigInt(log) * BigInt(LOG) + BigInt(seq)) : String(record).split(":").pop();
}

/** @param {string} resource Such as `Memory::"notes"`. @returns {string} */
export const nameOf = (resource) => resource.split('"')[1] ?? resource;

/** @param {string} text @returns {string} With its keyed hashes cut to eight digits. */
export const brief = (text) => text.replace(/h1:([0-9a-f]{8})[0-9a-f]{24}/g, "$1");

/**
 * JSON as it was written: no number is parsed, and no member moved or dropped.
 * @param {string} json
 * @returns {HTMLElement}
 */
export function jsonBlock(json) {
  const all = tokens(json);
  let depth = 0;
  const line = () => `\n${"  ".repeat(Math.min(depth, 12))}`;
  const opens = (token) => token === "{" || token === "[";
  const closes = (token) => token === "}" || token === "]";
  const pieces = all.map((token, at) => {
    if (opens(token)) return closes(all[at + 1]) ? token : (depth++, token + line());
    if (closes(token)) return opens(all[at - 1]) ? token : (depth--, line() + token);
    if (token === "," || token === ":") return token + (token === "," ? line() : " ");
    const isText = token.startsWith('"');
    const shown = isText ? JSON.stringify(JSON.parse(token)) : token;
    const sort = all[at + 1] === ":" ? "key" : isText ? "text" : "literal";
    return all.length > MAX_PIECES ? shown : h(`bdi.${sort}`, { dir: "ltr" }, shown);
  });
  return h("pre.json", all.length > MAX_PIECES ? pieces.join("") : pieces);
}

// Links

/** @param {unknown[]} path @param {Record<string, unknown>} [query] @returns {string} */
export const route = (path, query) => `#/${path.map(encodeURIComponent).join("/")}${search(query)}`;

/** @param {string} href @param {...Child} text @returns {HTMLElement} */
export const link = (href, ...text) => h("a", { href }, text);

/** @param {string | number} record @returns {HTMLElement} A link to a decision's explanation. */
export const recordLink = (record) =>
  link(route(["decisions", seqOf(record)]), `#${seqOf(record)}`);

/** @param {string} ref @returns {HTMLElement} A link to a memory item or version. */
export const itemLink = (ref) =>
  h("a.mono", { href: route(["memory", ...ref.split("/")]), title: ref }, brief(ref));

/** @param {string} label @param {[string, string, boolean][]} all @returns {HTMLElement} */
export function tabs(label, all) {
  const tab = ([text, href, isCurrent]) =>
    h("a", { href, "aria-current": isCurrent && "true" }, text);
  return h("nav.tabs", { "aria-label": label }, all.map(tab));
}

// Blocks

/** @param {Tone} tone @param {Child} text @returns {HTMLElement} */
export const badge = (tone, text) => h(`span.badge.${tone}`, text);

/** @param {string[]} [names] @param {Tone} [tone] @returns {Child} Nothing if there are none. */
export const chips = (names, tone = "plain") =>
  names?.length > 0 &&
  h(
    "span.chips",
    names.map((name) => badge(tone, name)),
  );

/** @param {Tone} tone @param {...Child} text @returns {HTMLElement} */
export const notice = (tone, ...text) => h(`div.notice.${tone}`, text);

/** @param {Error} error @returns {HTMLElement} */
export const problem = (error) => h("div.notice.bad", { role: "alert" }, prose(error.message));

/** @param {string[]} [texts] @returns {Child} The gateway's caveats. */
export const notes = (texts) =>
  texts?.length > 0 &&
  h(
    "ul.notes",
    texts.map((text) => h("li", prose(text))),
  );

/** @param {string} role @param {string} what @returns {HTMLElement} Why it is not offered. */
export const needs = (role, what) =>
  h("p.locked", `${what} needs the ${role} role. Your role is ${session.who.role}.`);

/** @param {string} title @param {...Child} advice @returns {HTMLElement} */
export const empty = (title, ...advice) => h("div.empty", h("strong", title), h("p", advice));

/** @param {string} [text] @returns {HTMLElement} */
export const waiting = (text = "Loading…") => h("p.waiting", { role: "status" }, text);

/** @param {string | [string, Child]} head A title, or that and tools. @returns {HTMLElement} */
export function card(head, ...body) {
  const [title, tools] = Array.isArray(head) ? head : [head];
  return h("section.card", { "aria-label": title }, h("header", h("h2", title), tools), body);
}

/** @param {[string, Child][]} pairs Those without a value are left out. @returns {HTMLElement} */
export function facts(pairs) {
  const given = pairs.filter(([, value]) => value || value === 0);
  return h(
    "dl.facts",
    given.map(([name, value]) => [h("dt", name), h("dd", value)]),
  );
}

/**
 * @param {{name: string, value: string, note?: string, tone?: Tone, href?: string}[]} all
 * @returns {HTMLElement}
 */
export function figures(all) {
  const figure = ({ name, value, note, tone = "plain", href }) =>
    h(
      `${href ? "a" : "div"}.figure.${tone}`,
      { href },
      h("span", name),
      h("b", value),
      h("small", note),
    );
  return h("div.figures", all.map(figure));
}

/**
 * A column's sort is `count`, `tight`, `wide` (a line of its own on a phone), `named` (shown with its
 * heading there) or none. A click on a row follows its `a.row`.
 * @template Row
 * @param {[heading: Child, cell: (row: Row) => Child, sort?: string][]} columns
 * @param {Row[]} rows
 * @returns {HTMLElement}
 */
export function table(columns, rows) {
  const onclick = ({ target, currentTarget }) => {
    if (target.closest("a, button, label") || String(getSelection())) return;
    currentTarget.querySelector("a.row")?.click();
  };
  const head = ([name, , sort = ""]) => h(`th.${sort}`, { scope: "col" }, name);
  const line = (row) =>
    columns.map(([name, cell, sort = ""]) => h(`td.${sort}`, { "data-name": name }, cell(row)));
  const body = rows.map((row) => h("tr", { onclick }, line(row)));
  return h("table", h("thead", h("tr", columns.map(head))), h("tbody", body));
}

// Listings

/**
 * A listing that is fetched a page at a time. `refresh` redraws the page only if it has changed,
 * and if `isWanted` still holds once it has come.
 * @template Row
 * @param {(cursor: any) => Promise<{rows: Row[], next: any}>} load The first cursor is null.
 * @param {(rows: Row[], isAll: boolean) => Child} draw
 * @returns {{element: HTMLElement, isFirst: () => boolean, restart: () => Promise<void>,
 *   refresh: (isWanted?: () => boolean) => Promise<void>}}
 */
export function pager(load, draw) {
  const [trouble, content] = [h("div"), h("div", waiting())];
  let [cursors, shown, turn, isTurning] = [[null], null, 0, false];

  async function show(wanted, isWanted = () => true) {
    const mine = ++turn;
    isTurning = wanted !== cursors || !shown;
    try {
      const { rows, next = null } = await load(wanted.at(-1));
      if (mine !== turn || !isWanted()) return;
      fill(trouble);
      const state = JSON.stringify([wanted, rows, next === null]);
      if (state === shown && rows.length > 0) return;
      [cursors, shown] = [wanted, state];
      const isAll = next === null && cursors.length === 1;
      fill(content, draw(rows, isAll), !isAll && controls(next));
    } catch (error) {
      if (mine !== turn || error.name === "AbortError") return;
      if (trouble.textContent !== problem(error).textContent) fill(trouble, problem(error));
      if (isTurning) fill(content);
      if (isTurning) [cursors, shown] = [[null], null];
    } finally {
      if (mine === turn) isTurning = false;
    }
  }

  function controls(next) {
    const turner = (text, to) => {
      const onclick = async () => {
        await show(to);
        if (content.getBoundingClientRect().top < 0) content.scrollIntoView();
      };
      return h("button", { type: "button", "data-key": text, disabled: !to, onclick }, text);
    };
    return h(
      "nav.pager",
      { "aria-label": "Pages" },
      h("span", `Page ${cursors.length}`),
      turner("Previous", cursors.length > 1 && cursors.slice(0, -1)),
      turner("Next", next !== null && [...cursors, next]),
    );
  }

  show(cursors);
  return {
    element: h("div.listing", trouble, content),
    isFirst: () => cursors.length === 1,
    restart: () => show([null]),
    refresh: async (isWanted) => (isTurning ? undefined : show(cursors, isWanted)),
  };
}

/**
 * Pages through rows that are all here.
 * @template Row
 * @param {Row[]} all @param {(rows: Row[]) => Child} draw @param {number} [size]
 * @returns {HTMLElement}
 */
export function paged(all, draw, size = 25) {
  const load = async (cursor) => {
    const end = (cursor ?? 0) + size;
    return { rows: all.slice(end - size, end), next: end < all.length ? end : null };
  };
  return pager(load, draw).element;
}

// Controls

/** @param {string} label @param {HTMLElement} control @returns {HTMLElement} */
export const field = (label, control) => h("label.field", h("span", label), control);

/** @param {string} name @param {Attributes} [more] @returns {HTMLElement} */
export const input = (name, more) =>
  h("input", { name, autocomplete: "off", autocapitalize: "off", spellcheck: "false", ...more });

/** @param {string} name @param {string[][]} options @param {string} [now] @returns {HTMLElement} */
export function select(name, options, now) {
  const option = ([value, text]) => h("option", { value, selected: value === now }, text);
  return h("select", { name }, options.map(option));
}

/**
 * A form that is never sent. `work` gets its fields, trimmed, and a failure is shown in it.
 * @param {string} classes
 * @param {(values: Record<string, string>) => unknown} work
 * @param {...Child} children
 * @returns {HTMLFormElement}
 */
export function form(classes, work, ...children) {
  const trouble = h("div.trouble");
  const element = h(`form.${classes}`, children, trouble);
  element.addEventListener("submit", (event) => {
    event.preventDefault();
    const values = [...new FormData(element)].map(([name, value]) => [name, value.trim()]);
    fill(trouble);
    const tell = (error) => fill(trouble, problem(error));
    once(element, () => work(Object.fromEntries(values)), tell);
  });
  return element;
}

/** @param {Child} text @param {() => unknown} work @param {string} [classes] @returns {HTMLElement} */
export function button(text, work, classes = "") {
  const tell = (error) => toast(prose(error.message), "bad");
  const onclick = () => once(element, work, tell);
  const element = h(`button.${classes}`, { type: "button", "data-key": text, onclick }, text);
  return element;
}

// Disabling the control while it works would lose the keyboard's place.
async function once(element, work, tell) {
  if (element.hasAttribute("aria-busy")) return;
  element.setAttribute("aria-busy", "true");
  try {
    await work();
  } catch (error) {
    if (error.name !== "AbortError") tell(error);
  } finally {
    element.removeAttribute("aria-busy");
  }
}

/** @returns {HTMLElement} The field `comment`. A line break in it sends nothing. */
export const commentField = () =>
  field("Comment (optional)", h("textarea", { name: "comment", rows: 2, maxlength: 1000 }));

/**
 * Asks before a change, and makes it. A failure is shown in the dialog, which stays.
 * @template Result
 * @param {{title: string, body: Child, verb: string, isRisky?: boolean}} question
 * @param {(comment: string) => Promise<Result>} work
 * @returns {Promise<Result | undefined>} Nothing if it was cancelled.
 */
export function confirmed({ title, body, verb, isRisky }, work) {
  return new Promise((resolve) => {
    let started;
    const submit = async ({ comment }) => {
      await (started = work(comment));
      dialog.close();
    };
    const cancel = h("button", { type: "button", onclick: () => dialog.close() }, "Cancel");
    const choices = h("div.actions", cancel, h(`button.${isRisky ? "danger" : "primary"}`, verb));
    const content = form("stack", submit, h("h2", title), body, commentField(), choices);
    const dialog = h("dialog", { "aria-label": title }, content);
    dialog.addEventListener("close", () => {
      dialog.remove();
      // Closing it does not stop work that has begun, so the page still hears of that.
      resolve(started?.catch(() => undefined));
    });
    document.body.append(dialog);
    dialog.showModal();
  });
}

/** Says how something went. A failure stays. @param {Child} text @param {Tone} [tone] */
export function toast(text, tone = "good") {
  const close = h("button.quiet", { type: "button", onclick: () => element.remove() }, "Dismiss");
  const element = h(`div.notice.${tone}`, h("span", text), close);
  fill(document.getElementById("toasts"), element);
  if (tone !== "bad") setTimeout(() => element.remove(), 8000);
}

/** Saves a file. @param {string} name @param {string} text */
export function download(name, text) {
  const href = URL.createObjectURL(new Blob([text], { type: "application/octet-stream" }));
  h("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
