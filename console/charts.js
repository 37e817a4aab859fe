// Drawings of counts over time, and the choice of the period that they cover.

import { clock, counted, duration, h, number, paged, route, svg, table, tabs } from "./dom.js";

/** @typedef {{time: string, decisions: number, blocked: number, would_block: number}} Step */

const PERIODS = [
  ["1h", "Hour"],
  ["24h", "Day"],
  ["7d", "Week"],
  ["30d", "30 days"],
];
const HEIGHT = 100;

/** From the bottom of a bar: the tone, the name and the count. */
const SERIES = [
  ["bad", "Blocked", (step) => step.blocked],
  ["trial", "Would block", (step) => step.would_block],
  ["rest", "Others", (step) => Math.max(0, step.decisions - step.blocked - step.would_block)],
];

/**
 * @param {string[]} path The page's address.
 * @param {Record<string, string>} query With the `since` that is shown.
 * @returns {HTMLElement}
 */
export function periods(path, query) {
  const tab = ([since, name]) => [name, route(path, { ...query, since }), since === query.since];
  return tabs("Period", PERIODS.map(tab));
}

/**
 * Decisions as stacked bars, with the same as a table.
 * @param {{trend: Step[], step_seconds: number}} report
 * @param {string} [only] The one series to draw, which the others would dwarf.
 * @returns {HTMLElement}
 */
export function trendChart({ trend, step_seconds: seconds }, only) {
  const series = SERIES.filter(([, name]) => !only || name === only);
  const heights = trend.map((step) => series.reduce((sum, [, , count]) => sum + count(step), 0));
  const top = ceiling(Math.max(...heights));
  const total = heights.reduce((sum, height) => sum + height, 0);
  const plot = svg(
    "svg",
    {
      viewBox: `0 0 ${trend.length} ${HEIGHT}`,
      preserveAspectRatio: "none",
      role: "img",
      "aria-label": `${counted(total, "decision")}, in steps of ${duration(seconds)}`,
    },
    [0, HEIGHT / 2, HEIGHT].map((y) => svg("path.rule", { d: `M0 ${y}H${trend.length}` })),
    trend.map((step, at) => bar(series, step, at, top)),
  );
  const ticks = new Set([trend[0], trend[trend.length >> 1], trend.at(-1)]);
  const columns = [
    ["From", (step) => clock(step.time, false), "wide"],
    ...SERIES.map(([, name, count]) => [name, (step) => number(count(step)), "count"]),
  ];
  const busy = trend.filter((step) => step.decisions > 0);
  return h(
    "div.chart",
    h(
      "div.legend",
      series.map(([tone, name]) => h(`span.${tone}`, name)),
    ),
    h(
      "div.plot",
      h(
        "div.scale",
        [top, top / 2, 0].map((count) => h("span", number(count))),
      ),
      plot,
      h(
        "div.ticks",
        [...ticks].map((step) => h("span", clock(step.time, false))),
      ),
    ),
    h(
      "details",
      h("summary", `A bar is ${duration(seconds)}. Show as a table`),
      paged(busy, (rows) => table(columns, rows), 12),
    ),
  );
}

function bar(series, step, at, top) {
  let y = HEIGHT;
  const parts = series.filter(([, , count]) => count(step) > 0).map(([tone, , count]) => {
    // One refusal among a million calls still shows.
    const height = Math.max(1, (HEIGHT * count(step)) / top);
    return svg(`rect.${tone}`, { x: at + 0.12, width: 0.76, y: (y -= height), height });
  });
  const lines = SERIES.map(([, name, count]) => `${name}: ${number(count(step))}`);
  const tip = svg("title", [clock(step.time, false), ...lines].join("\n"));
  return svg("g", tip, svg("rect.reach", { x: at, width: 1, height: HEIGHT }), parts);
}

/** The next round number that halves into a whole one. */
function ceiling(most) {
  const unit = 10 ** Math.floor(Math.log10(Math.max(most, 1)));
  return [1, 2, 4, 6, 8, 10].map((it) => it * unit).find((it) => it >= Math.max(most, 2));
}

/** @param {number[]} counts @returns {SVGElement} Bars of the height of a line of text. */
export function sparkline(counts) {
  const most = Math.max(1, ...counts);
  const bars = counts.map((count, at) => {
    const height = Math.max(8, (HEIGHT * count) / most);
    return count > 0 && svg("rect.trial", { x: at, width: 0.85, y: HEIGHT - height, height });
  });
  const shape = { viewBox: `0 0 ${counts.length || 1} ${HEIGHT}`, preserveAspectRatio: "none" };
  const label = `At most ${number(Math.max(0, ...counts))} in one step`;
  return svg("svg.spark", { ...shape, role: "img", "aria-label": label }, bars);
}

/** @param {number} used @param {number} max @param {string} label @returns {SVGElement} */
export function gauge(used, max, label) {
  const share = max > 0 ? Math.min(1, used / max) : 1;
  const tone = share >= 1 ? "bad" : share >= 0.8 ? "warn" : "info";
  const shape = { viewBox: "0 0 1 1", preserveAspectRatio: "none" };
  const level = svg(`rect.${tone}`, { width: share, height: 1 });
  return svg("svg.gauge", { ...shape, role: "img", "aria-label": label }, level);
}
