//! The records of what happened to the node itself.

use serde::Serialize;
use serde_json::Value;

use super::Verifier;
use crate::call::{ApprovalId, Name};
use crate::clock::Time;

#[derive(Debug, Serialize)]
#[serde(tag = "event", rename_all = "snake_case")]
pub enum Event {
    PolicyLoaded {
        policy_version: Name,
        policies: usize,
    },
    /// `policy_version` stays in force. Errors can quote a policy, so only their places are kept.
    PolicyRejected {
        policy_version: Name,
        errors: Vec<String>,
    },
    /// The same two for `candidate_policies`.
    CandidateLoaded {
        policy_version: Name,
        policies: usize,
    },
    CandidateRejected {
        errors: Vec<String>,
    },
    /// Calls went on in shadow mode while the trace could not be written.
    Gap {
        since: Time,
        until: Time,
        count: u64,
        calls: Vec<Value>,
    },
    TornTailCut {
        log: &'static str,
        bytes: usize,
    },
    /// An MCP server offered a tool that is `new`, or `changed` since it was pinned.
    ToolChanged {
        upstream: Name,
        tool: Name,
        change: &'static str,
    },
    /// A server that the gateway started `exited`, or wrote `noise` or an `oversized` line.
    ServerFault {
        upstream: Name,
        fault: String,
    },
    DamageFound {
        fault: String,
    },
    /// The scratch memory of these sessions is about to be stored.
    Checkpoint {
        sessions: Vec<String>,
    },
    /// The trace goes on under another key, or after a restore under another origin.
    HandedOver {
        from: Verifier,
        to: Verifier,
        checkpoint: String,
    },
    /// The records before this one are about to be deleted.
    Pruned {
        before: u64,
    },
    /// Old versions, undo data and evidence are about to be deleted.
    Trimmed,
    /// The gateway goes by `trusted`, since the clock has stepped.
    ClockJumped {
        trusted: Time,
    },
    /// Work that an operator began is taken up again after a stop.
    Resumed {
        part_of: u64,
    },
    /// A rollback, a restore or a replay has ended.
    Restored {
        part_of: u64,
        #[serde(flatten)]
        totals: Value,
    },
    /// The receipt of an erasure.
    Erased {
        #[serde(flatten)]
        receipt: Value,
    },
    /// One that a schedule has taken.
    Snapshot {
        #[serde(flatten)]
        about: Value,
    },
    /// The folder has come from a backup.
    BackupRestored {
        taken: Time,
        ledger_lines: usize,
    },
    /// The gateway has stopped in good order, and its log is about to be shipped whole.
    Sealed,
    /// The hub has found another gateway's log to be a `fork`, `cut` or `damaged`.
    LogFault {
        origin: String,
        fault: &'static str,
        detail: String,
    },
    /// A policy bundle is about to be kept, or was refused.
    Bundle {
        name: Name,
        serial: Option<u64>,
        #[serde(skip_serializing_if = "Option::is_none")]
        refused: Option<String>,
    },
    /// The node's state is about to be moved into a fleet's database.
    Moved,
    /// A channel has taken a message about an approval.
    Notified {
        approval_id: ApprovalId,
        channel: &'static str,
        status: &'static str,
    },
}
