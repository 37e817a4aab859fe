// Talking to the admin API: the operator's session, requests, polling, and JSON kept as written.

const PROOF = "aegis.proof";
const ROLES = ["viewer", "approver", "admin"];
/** Between polls, however long one took: the computer may have slept through it. */
const MAX_REST = 20_000;
const TOKENS = /"[^"\\]*(?:\\.[^"\\]*)*"|[{}[\],:]|[^\s{}[\],:"]+/g;

/**
 * @typedef {{operator: string, role: string, groups: string[]}} Operator
 * @typedef {object} Options
 * @property {AbortSignal} [signal]
 * @property {Record<string, unknown>} [query] Empty values are left out.
 * @property {string[]} [verbatim] Members whose values come as their JSON text, not parsed.
 */

/**
 * Who is signed in. `onchange` is told when that ends, or changes in another tab.
 * @type {{who: Operator | null, onchange: (notice?: string) => void}}
 */
export const session = { who: null, onchange() {} };

addEventListener("storage", (event) => {
  if (event.key === PROOF || event.key === null) session.onchange();
});

/** A request that failed. Its `status` is 0 if nothing answered. */
export class Failure extends Error {
  /** @param {number} status @param {string} detail */
  constructor(status, detail) {
    super(detail);
    this.status = status;
  }
}

/** @param {string} token Sent once, and kept nowhere. @returns {Promise<void>} */
export async function signIn(token) {
  const reply = await send("POST", "v1/console/session", { token }, {}, "new");
  const { proof, ...who } = await reply.json();
  localStorage.setItem(PROOF, proof);
  session.who = who;
}

/** Takes up the session that this browser has, if any. @returns {Promise<void>} */
export async function resume() {
  session.who = null;
  if (localStorage.getItem(PROOF)) session.who = await get("v1/console/session");
}

/** The cookie is no use without the proof, so that goes in any case. @returns {Promise<void>} */
export async function signOut() {
  try {
    await send("DELETE", "v1/console/session");
  } finally {
    forget("You are signed out.");
  }
}

function forget(notice) {
  localStorage.removeItem(PROOF);
  session.onchange(notice);
}

/** @param {"viewer" | "approver" | "admin"} least @returns {boolean} */
export function may(least) {
  return ROLES.indexOf(session.who?.role) >= ROLES.indexOf(least);
}

/** @param {string} path @param {Options} [options] @returns {Promise<any>} */
export async function get(path, options = {}) {
  return parse(await getText(path, options), options.verbatim);
}

/** @param {string} path @param {Options} [options] @returns {Promise<string>} */
export async function getText(path, options) {
  return (await send("GET", path, undefined, options)).text();
}

/** @param {string} path @param {object} body @param {Options} [options] @returns {Promise<any>} */
export async function post(path, body, options = {}) {
  return parse(await (await send("POST", path, body, options)).text(), options.verbatim);
}

/**
 * One page of a route that gives an array and takes `limit` and `after`.
 * @param {string} path
 * @param {{key: string, after: ?string, size: number}} page `key` is what names a row.
 * @param {Options} options
 * @returns {Promise<{rows: any[], next: ?string}>}
 */
export async function getPage(path, { key, after, size }, options) {
  const query = { ...options.query, after, limit: size + 1 };
  const rows = await get(path, { ...options, query });
  return { rows: rows.slice(0, size), next: rows.length > size ? rows[size - 1][key] : null };
}

/**
 * Runs a job that answers with lines of JSON, and gives its result.
 * @param {string} path
 * @param {object} body
 * @param {(progress: {done: number, total: number}) => void} onProgress
 * @returns {Promise<any>}
 */
export async function job(path, body, onProgress) {
  const reply = await send("POST", path, body);
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let rest = "";
  for (;;) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new Failure(0, "The connection broke. The gateway goes on with the work.");
    const lines = value.split("\n");
    lines[0] = rest + lines[0];
    rest = lines.pop();
    for (const line of lines.map((text) => JSON.parse(text))) {
      if (line.error) throw new Failure(line.error.status, line.error.detail);
      if (line.result) return line.result;
      onProgress(line.progress);
    }
  }
}

async function send(method, path, body, options = {}, proof = localStorage.getItem(PROOF)) {
  const headers = { "Aegis-Proof": proof ?? "" };
  if (body) headers["Content-Type"] = "application/json";
  const { signal, query } = options;
  const request = { method, headers, signal, body: JSON.stringify(body), cache: "no-store" };
  const reply = await fetch(`../${path}${search(query)}`, request).catch((error) => {
    throw signal?.aborted ? error : new Failure(0, "The gateway does not answer.");
  });
  if (reply.ok) return reply;
  // A late answer to an earlier session must not end the present one.
  if (reply.status === 401 && proof === localStorage.getItem(PROOF)) {
    forget("Your session has ended. Sign in again to go on.");
  }
  const problem = await reply.json().catch(() => null);
  throw new Failure(reply.status, problem?.detail ?? `The gateway answered ${reply.status}.`);
}

/** @param {Record<string, unknown>} [query] @returns {string} `?a=b`, or nothing. */
export function search(query = {}) {
  const given = Object.entries(query).filter(([, value]) => (value ?? "") !== "");
  return given.length ? `?${new URLSearchParams(given)}` : "";
}

/**
 * Repeats `work`, which handles its own failures, while the tab is in view. A gateway that is slow
 * to answer is asked less often.
 * @param {AbortSignal} signal
 * @param {number} milliseconds
 * @param {() => unknown} work
 */
export function poll(signal, milliseconds, work) {
  const round = async () => {
    if (signal.aborted) return;
    const began = performance.now();
    if (!document.hidden) await work();
    const rest = Math.min(5 * (performance.now() - began), MAX_REST);
    setTimeout(round, Math.max(milliseconds, rest));
  };
  setTimeout(round, milliseconds);
}

/** @param {string} json @returns {string[]} Its strings, numbers and marks, each as written. */
export function tokens(json) {
  return json.match(TOKENS) ?? [];
}

// JSON.parse rounds numbers, reorders some keys and drops repeated ones. What a person is to judge
// is therefore wrapped in a string first.
function parse(json, verbatim) {
  if (!verbatim) return JSON.parse(json);
  const [all, kept] = [tokens(json), []];
  const names = new Set(verbatim.map((name) => `"${name}"`));
  for (let at = 0; at < all.length;) {
    const start = at;
    if (all[at - 1] !== ":" || !names.has(all[at - 2]) || all[at] === "null") {
      kept.push(all[at++]);
      continue;
    }
    let depth = 0;
    do {
      if (all[at] === "{" || all[at] === "[") depth++;
      if (all[at] === "}" || all[at] === "]") depth--;
    } while (++at < all.length && depth > 0);
    kept.push(JSON.stringify(all.slice(start, at).join("")));
  }
  return JSON.parse(kept.join(""));
}
