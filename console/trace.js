// Whether the trace is whole, signed and being written, and how much room it has left.

import { get, poll } from "./api.js";
import { badge, button, card, counted, download, duration, facts, figures, fill } from "./dom.js";
import { h, notice, number, paged, problem, sentence, table, when } from "./dom.js";

/** A disk that will be full sooner than this is a trouble. */
const SOON = 3 * 86400;
/** So is a record that has waited this many seconds to be shipped. */
const LATE = 60;
const VERIFICATIONS = {
  ok: ["good", "Verified", "Checked after the last start"],
  running: ["info", "Checking", "The check is still running"],
  damaged: ["bad", "Damaged", "A record does not match"],
};

/**
 * What is wrong, the worst first.
 * @param {object} health As `/v1/trace/health` gives it.
 * @returns {[tone: import("./dom.js").Tone, title: string, advice: string][]}
 */
export function troubles(health) {
  const full = health.disk_full_in_seconds;
  const stale = "The last good ones stay in use. Run aegis policy check to see the error.";
  return [
    health.verification === "damaged" && [
      "bad",
      "The trace is damaged",
      `${sentence(health.damage ?? "a record does not match")} Keep the data folder as it is.`,
    ],
    !health.writable && [
      "bad",
      "The trace cannot be written",
      "Check the disk. Service returns by itself once it works.",
    ],
    health.services_down.length > 0 && [
      health.services_down.includes("postgres") ? "bad" : "warn",
      `No answer from ${health.services_down.join(", ")}`,
      "Run aegis doctor to see why. A server is used again as soon as it answers.",
    ],
    health.ship_lag_seconds > LATE && [
      "warn",
      `Shipping is ${duration(health.ship_lag_seconds)} behind`,
      "Check the object store. Calls are refused once a record has waited for max_lag.",
    ],
    full !== null &&
      full < SOON && [
        "warn",
        `The disk may be full in ${duration(full)}`,
        "That is at the rate of the last ten minutes. Make room, or set a retention.",
      ],
    health.gaps.length > 0 && [
      "warn",
      `The trace has ${counted(health.gaps.length, "gap")}`,
      "Calls went on without a record while it could not be written.",
    ],
    health.dropped_records > 0 && [
      "warn",
      `${counted(health.dropped_records, "record")} lost`,
      "Outcomes and events were dropped because the disk could not keep up.",
    ],
    health.policy_stale && ["warn", "An edit to the rules was rejected", stale],
    health.candidate_stale && ["warn", "An edit to the candidate rules was rejected", stale],
    health.clock_doubted && [
      "warn",
      "The clock is in doubt",
      "The clock has jumped. If it is right, run aegis compact --trust-clock.",
    ],
  ].filter(Boolean);
}

/** @param {import("./dom.js").Visit} visit @returns {Promise<import("./dom.js").Page>} */
export async function tracePage({ signal }) {
  const [failure, live, gaps, proof] = [h("div"), h("div.stack"), h("div"), h("div")];
  let shown = {};
  const look = async () => {
    const health = await get("v1/trace/health", { signal });
    fill(failure);
    if (String(getSelection())) return;
    fill(live, summary(health), h("div.halves", writing(health), storage(health)));
    if (health.checkpoint !== shown.checkpoint) fill(proof, signed(health));
    if (health.gaps.length !== shown.gaps?.length) fill(gaps, gapsCard(health.gaps));
    shown = health;
  };
  await look();
  poll(signal, 5000, () => look().catch((error) => fill(failure, problem(error))));
  return {
    title: "Trace health",
    lead: "The trace is the signed record of every decision.",
    body: [failure, live, gaps, proof],
  };
}

function summary(health) {
  const all = troubles(health);
  const [tone, value, note] = VERIFICATIONS[health.verification];
  const full = health.disk_full_in_seconds;
  return [
    all.map(([sort, title, advice]) => notice(sort, h("strong", `${title}. `), advice)),
    all.length === 0 &&
      tone === "good" &&
      notice("good", "The trace is whole, and is being written."),
    figures([
      { name: "Signatures", tone, value, note },
      {
        name: "Records",
        value: number(health.records),
        note: health.first > 0 ? `Pruned before #${health.first}` : "None pruned",
      },
      {
        name: "Time to sync",
        value: health.commits ? duration(health.commit_seconds / health.commits) : "None yet",
        note: `The mean of ${counted(health.commits, "write")}`,
      },
      {
        name: "Free on the disk",
        value: bytes(health.disk_free_bytes),
        note: full === null ? "Not filling" : `Full in ${duration(full)} at this rate`,
      },
    ]),
  ];
}

function writing(health) {
  return card(
    ["Writing", health.writable ? badge("good", "Working") : badge("bad", "Failing")],
    facts([
      ["Waiting for disk", bytes(health.queued_bytes)],
      ["Failed writes", number(health.failures)],
      ["Calls refused", number(health.refused_calls)],
      ["Calls unrecorded", number(health.unrecorded_calls)],
      ["Records lost", number(health.dropped_records)],
    ]),
  );
}

function storage(health) {
  return card(
    "Storage and rules",
    facts([
      ["Trace", bytes(health.trace_bytes)],
      ["Memory and state", bytes(health.journal_bytes)],
      ["Mode", health.mode === "shadow" ? "Shadow: rules only watch" : "Enforcing"],
      ["Rules in force", number(health.policies)],
      ["Their version", h("code", health.policy_version)],
      ["Candidate", health.candidate_version && h("code", health.candidate_version)],
    ]),
  );
}

function gapsCard(all) {
  const columns = [
    ["Noted in record", (it) => String(it.seq), "named"],
    ["From", (it) => when(it.since), "named"],
    ["To", (it) => when(it.until), "named"],
    ["Calls", (it) => number(it.count), "count"],
  ];
  return (
    all.length > 0 &&
    card(
      "Gaps",
      paged(all, (rows) => table(columns, rows), 10),
    )
  );
}

function signed({ key, checkpoint }) {
  const command = "aegis trace verify --key aegis.key --checkpoint aegis.checkpoint";
  return card(
    "Keep a checkpoint elsewhere",
    h(
      "p.muted",
      "Whoever holds the signing key could rewrite the trace. A checkpoint that you keep somewhere ",
      "else would show that.",
    ),
    facts([
      ["Public key", h("pre", key.trim())],
      ["Checkpoint", h("pre", checkpoint.trim())],
      ["Check it with", h("pre", command)],
    ]),
    h(
      "div.actions",
      button("Download the key", () => download("aegis.key", `${key.trim()}\n`)),
      button("Download the checkpoint", () => download("aegis.checkpoint", checkpoint)),
    ),
  );
}

function bytes(count) {
  if (count === null) return "Unknown";
  const power = Math.min(4, Math.floor(Math.log2(Math.max(count, 1)) / 10));
  const value = Number((count / 1024 ** power).toFixed(1));
  return `${number(value)} ${["bytes", "KiB", "MiB", "GiB", "TiB"][power]}`;
}
