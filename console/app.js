// The frame around the pages: signing in, navigation, and which page an address names.

import { get, poll, resume, session, signIn, signOut } from "./api.js";
import { approvalPage, approvalsPage } from "./approvals.js";
import { decisionsPage } from "./decisions.js";
import { badge, button, empty, field, fill, form, h, input, link } from "./dom.js";
import { notice, number, problem, select, svg, waiting } from "./dom.js";
import { explainPage, tryPage } from "./explain.js";
import { fleetPage } from "./fleet.js";
import { incidentPage, incidentsPage, originPage } from "./incident.js";
import { itemPage, memoryPage, quarantinePage } from "./memory.js";
import { overviewPage } from "./overview.js";
import { reportPage } from "./report.js";
import { tracePage } from "./trace.js";

const THEME = "aegis.theme";

/** Each has its address, its name and the path of its icon. */
const SECTIONS = [
  ["", "Overview", "M3 3h6v8H3zM12 3h5v5h-5zM12 11h5v6h-5zM3 14h6v3H3z"],
  ["decisions", "Decisions", "M2 10h3.5L8 4l4 12 2.5-6H18"],
  ["report", "Shadow report", "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14v14M10 8l4-3M10 13l6.5-5"],
  ["approvals", "Approvals", "M10 3a7 7 0 1 0 0 14 7 7 0 0 0 0-14M7 10l2 2.5L13 8"],
  ["memory", "Memory", "M10 3 3 6.5 10 10l7-3.5zM3 10l7 3.5 7-3.5M3 13.5 10 17l7-3.5"],
  ["incidents", "Incidents", "M10 3 2.5 16.5h15zM10 8.5v3.5M10 14.2v.1"],
  ["trace", "Trace health", "M10 2.5 4 5v5c0 3.5 2.5 6 6 7.5 3.5-1.5 6-4 6-7.5V5z"],
  ["fleet", "Fleet", "M7.5 3h5v4h-5zM2.5 13h5v4h-5zM12.5 13h5v4h-5zM10 7v3M5 13v-3h10v3"],
];

/** By an address's first segment: the section, the page for that alone, and the page below it. */
const PAGES = new Map([
  ["", ["", overviewPage]],
  ["decisions", ["decisions", decisionsPage, explainPage]],
  ["try", ["decisions", tryPage]],
  ["report", ["report", reportPage]],
  ["approvals", ["approvals", approvalsPage, approvalPage]],
  ["memory", ["memory", memoryPage, itemPage]],
  ["quarantine", ["memory", quarantinePage]],
  ["incidents", ["incidents", incidentsPage, incidentPage]],
  ["origin", ["incidents", incidentsPage, originPage]],
  ["trace", ["trace", tracePage]],
  ["fleet", ["fleet", fleetPage]],
]);

const app = document.getElementById("app");
let [frame, visit] = [null, new AbortController()];

document.documentElement.dataset.theme = localStorage.getItem(THEME) ?? "system";
addEventListener("hashchange", () => frame && open());
session.onchange = start;
start();

async function start(message) {
  leave();
  frame?.life.abort();
  frame = null;
  fill(app);
  fill(document.getElementById("toasts"));
  try {
    await resume();
  } catch (error) {
    // A 401 has started over already.
    if (error.status === 401) return;
    const again = button("Try again", start);
    return fill(app, h("main.gate", h("div.card.stack", brand(), problem(error), again)));
  }
  if (session.who) enter();
  else showSignIn(message);
}

function leave() {
  visit.abort();
  document.querySelectorAll("dialog").forEach((dialog) => dialog.close());
}

function brand() {
  return h("div.brand", h("img", { src: "icon.svg", alt: "", width: 26, height: 26 }), "Aegis");
}

function showSignIn(message) {
  const token = input("token", { type: "password", required: true });
  const submit = async (values) => {
    await signIn(values.token).catch((error) => {
      token.select();
      throw error.status === 401 ? new Error("That is not an operator's token.") : error;
    });
    enter();
  };
  const content = form(
    "card.stack",
    submit,
    brand(),
    h("h1", "Sign in"),
    message && notice("info", message),
    location.hash.startsWith("#/approvals/") && h("p", "The approval opens once you are in."),
    field("Operator token", token),
    h("button.primary", "Sign in"),
  );
  const help = h(
    "p.muted",
    [
      "Whoever runs this gateway can give you a token. The first admin's is in ",
      h("code", "admin.token"),
    ],
    ", in its data folder.",
  );
  document.title = "Sign in · Aegis";
  fill(app, h("main.gate", content, help));
  token.focus();
}

function enter() {
  frame?.life.abort();
  const [main, pending, mode] = [h("main", { tabindex: -1 }), h("span.count"), h("div.mode")];
  const entry = ([path, name, d]) => {
    const icon = svg("svg", { viewBox: "0 0 20 20", "aria-hidden": "true" }, svg("path", { d }));
    return link(`#/${path}`, icon, name, path === "approvals" && pending);
  };
  const nav = h("nav", { "aria-label": "Sections" }, SECTIONS.map(entry));
  const menu = h("button.menu", { type: "button", "aria-expanded": "false" }, "Menu");
  menu.addEventListener("click", () => (menu.ariaExpanded = String(menu.ariaExpanded !== "true")));
  nav.addEventListener("click", () => (menu.ariaExpanded = "false"));
  const skip = h("button.skip", { type: "button", onclick: () => main.focus() }, "Skip to content");
  const side = h("header.side", brand(), menu, h("div.drawer", nav, mode, account()));
  fill(app, h("div.frame", skip, side, main));

  const life = new AbortController();
  const look = async () => {
    const health = await get("v1/trace/health", { signal: life.signal }).catch(() => null);
    fill(pending, health?.approvals_pending > 0 && number(health.approvals_pending));
    if (!health) fill(mode, badge("bad", "Gateway not answering"));
    else if (health.mode === "shadow") fill(mode, badge("trial", "Shadow mode"));
    else fill(mode, badge("good", "Enforcing"));
  };
  frame = { main, nav, life, place: null };
  addEventListener("approvalsdecided", look, { signal: life.signal });
  poll(life.signal, 10_000, look);
  look();
  open();
}

function account() {
  const { operator, role, groups } = session.who;
  const themes = [
    ["system", "Auto theme"],
    ["light", "Light"],
    ["dark", "Dark"],
  ];
  const theme = select("theme", themes, document.documentElement.dataset.theme);
  theme.ariaLabel = "Theme";
  theme.addEventListener("change", () => {
    localStorage.setItem(THEME, (document.documentElement.dataset.theme = theme.value));
  });
  const who = h("p", h("strong", operator), h("small", "Role: ", [role, ...groups].join(" · ")));
  return h("div.account", who, h("div.actions", theme, button("Sign out", signOut)));
}

async function open() {
  leave();
  const { signal } = (visit = new AbortController());
  const [place, query = ""] = location.hash.replace(/^#\/?/, "").split(/\?(.*)/);
  const [name, ...below] = place.split("/").filter(Boolean);
  const [section, ...pages] = PAGES.get(name ?? "") ?? [];
  const { main, nav } = frame;
  // Another tab or period of the same page leaves the reader where they are.
  const isSame = frame.place === place;
  frame.place = place;
  for (const entry of nav.children) {
    entry.ariaCurrent = entry.getAttribute("href") === `#/${section}` ? "page" : null;
  }
  if (!isSame) fill(main, waiting());
  main.ariaBusy = "true";
  const page = await load(pages[below.length ? 1 : 0] ?? missingPage, below, query, signal);
  if (signal.aborted) return;
  const title = h("h1", { tabindex: -1 }, page.title);
  const back = page.back && h("a.back", { href: page.back[0] }, page.back[1]);
  const words = h("div", back, title, page.lead && h("p.muted", page.lead));
  fill(main, h("header.head", words, page.tools && h("div.actions", page.tools)), page.body);
  main.ariaBusy = null;
  document.title = `${title.textContent} · Aegis`;
  if (isSame) return;
  title.focus();
  scrollTo(0, 0);
}

async function load(page, below, query, signal) {
  try {
    const path = below.map(decodeURIComponent);
    return await page({ path, query: Object.fromEntries(new URLSearchParams(query)), signal });
  } catch (error) {
    const title = error.status === 404 ? "Not found" : "This page cannot be shown";
    const isFinal = error.status === 400 || error.status === 404;
    const next = isFinal ? button("Go back", () => history.back()) : button("Try again", open);
    return { title, body: [problem(error), h("div.actions", next)] };
  }
}

function missingPage() {
  const advice = empty("Nothing has this address", link("#/", "Go to the overview"));
  return { title: "Not found", body: h("div.card", advice) };
}
