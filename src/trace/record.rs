//! What the trace says. No field here may hold an agent's or a tool's content.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use smol_str::SmolStr;

use crate::call::{
    Author, Code, Cost, Decision, Details, Executed, Kind, Label, Name, Spent, Unread, Verdict,
};
use crate::clock::Time;
use crate::config::Role;

#[derive(Clone, Debug, Serialize)]
pub struct DecisionRecord {
    pub time: Time,
    /// Null when the caller was not identified.
    pub agent_id: Option<Name>,
    pub action: Name,
    pub resource: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tool: Option<Name>,
    /// Budgets are rebuilt from this and from `claims`. They are the first lists, so that they
    /// never run on into a continuation.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub limits: Vec<Charge>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub claims: Vec<Claim>,
    #[serde(flatten)]
    pub verdict: Verdict,
    pub enforced: bool,
    /// It went on in shadow mode without what the store could not give or take.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub degraded: bool,
    pub policy_version: Name,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub candidate: Option<Box<Opinion>>,
    /// Of the content as it came. Null when the request was refused unread.
    pub content_hash: Option<String>,
    /// Of the content as it was passed on, when sanitizing changed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sanitized_hash: Option<String>,
    pub parent_span: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub trace_id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub session: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub user: Option<String>,
    /// Absent for an agent's own token.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub credential: Option<String>,
    /// Those that the credential gave.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub groups: BTreeSet<Name>,
    /// For a decision on a reply or on a handle, the decision on its request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub call: Option<u64>,
    /// For a call that the gateway made itself, the decision on the call that needed it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent_call: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memory_key: Option<String>,
    /// The call's other actions and resources, such as `delete Memory::"carts"`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub also: Vec<String>,
    #[serde(skip_serializing_if = "Author::is_model")]
    pub author: Author,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dlp: BTreeSet<Kind>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unscanned: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unscanned_parts: Vec<Unread>,
    #[serde(flatten)]
    pub handles: HandleCounts,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reveal: Option<Reveal>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub labels: BTreeSet<Label>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub chain: Vec<Name>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// As the rules saw it.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub spent: BTreeMap<Name, Spent>,
    #[serde(flatten)]
    pub details: Option<Box<Details>>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub approvers: Vec<Approver>,
    /// For a call into an agent, the session that its chain was bound to.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub callee_session: Option<String>,
    #[serde(flatten)]
    pub versions: Versions,
    /// The versions that the rules read at `context.memory`.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub facts_read: Vec<Version>,
    /// The names and types of the top-level arguments.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub arguments: BTreeMap<SmolStr, &'static str>,
    /// The call goes on to its target, so an outcome will follow.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub admitted: bool,
}

/// What the candidate policies make of a call.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Opinion {
    pub policy_version: Name,
    pub decision: Decision,
    pub policy_ids: Vec<Name>,
    /// What the policies in force decided, if that differs, or its kinds or its groups do.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub instead_of: Option<Decision>,
}

/// A counter that a call is charged to.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Charge {
    /// The limit's.
    pub id: Name,
    /// Such as `agent=billing`.
    pub counter: String,
}

/// Something that only one call may have.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Claim {
    pub sort: ClaimSort,
    /// A keyed hash, or an approval's id.
    pub key: String,
    pub expires: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ClaimSort {
    Once,
    OneAtATime,
    Approval,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Approver {
    pub operator: Name,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub comment: Option<String>,
    /// The id of the record of their decision.
    pub record: String,
}

/// What an operator did, or was refused.
#[derive(Debug, Serialize)]
pub struct OperatorRecord {
    pub time: Time,
    pub operator: Name,
    pub role: Role,
    /// `token`, `jwt` or `slack`.
    pub via: &'static str,
    pub action: &'static str,
    /// What it was done to: names from the config, ids and keyed hashes.
    #[serde(flatten)]
    pub object: Value,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub refused: Option<String>,
}

/// Refusals that were counted in place of being recorded one by one.
#[derive(Clone, Debug, Serialize)]
pub struct SummaryRecord {
    /// Of the last of them.
    pub time: Time,
    pub since: Time,
    pub count: u64,
    pub agent_id: Option<Name>,
    pub action: Name,
    pub decision: Decision,
    pub code: Code,
    pub reason: String,
    pub policy_ids: Vec<Name>,
    /// The id of the newest record of such a refusal.
    pub like: String,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct HandleCounts {
    #[serde(rename = "handles_issued", skip_serializing_if = "is_zero")]
    pub issued: usize,
    #[serde(rename = "handles_opened", skip_serializing_if = "is_zero")]
    pub opened: usize,
    #[serde(rename = "handles_closed", skip_serializing_if = "is_zero")]
    pub closed: usize,
    /// Opened values that came back, and became their handles again.
    #[serde(rename = "handles_returned", skip_serializing_if = "is_zero")]
    pub returned: usize,
}

fn is_zero(count: &usize) -> bool {
    *count == 0
}

/// What a decision on `reveal` is about.
#[derive(Clone, Debug, Serialize)]
pub struct Reveal {
    pub kind: Kind,
    /// A template of the JSON Pointer.
    pub path: String,
    /// Keyed hashes.
    pub handles: BTreeSet<String>,
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct Versions {
    #[serde(rename = "versions_read", skip_serializing_if = "Vec::is_empty")]
    pub read: Vec<Version>,
    #[serde(rename = "versions_written", skip_serializing_if = "Vec::is_empty")]
    pub written: Vec<Version>,
    /// A store failed, and may or may not have these.
    #[serde(rename = "versions_unknown", skip_serializing_if = "Vec::is_empty")]
    pub unknown: Vec<Version>,
    /// What is written is scratch memory, which the journal does not hold.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub volatile: bool,
}

/// The versions that a read returned, where its decision could not name them yet.
#[derive(Debug, Serialize)]
pub struct DeliveryRecord {
    pub time: Time,
    pub call: u64,
    pub agent_id: Name,
    pub session: Option<String>,
    pub versions_read: Vec<Version>,
}

/// Some of the writes of a rollback, a restore or a replay.
#[derive(Debug, Serialize)]
pub struct RestoreRecord {
    pub time: Time,
    /// The `seq` of the operator's record.
    pub part_of: u64,
    /// A store's upstream. Absent for the native tiers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub upstream: Option<Name>,
    pub versions_written: Vec<Version>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Version {
    pub memory_key: String,
    pub version: u64,
    /// For a version that was read, the record that wrote it. For one that is written, the record
    /// of an earlier version whose content it has some or all of.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub record: Option<String>,
}

#[derive(Debug, Serialize)]
pub struct OutcomeRecord {
    pub time: Time,
    /// The `seq` of the call's decision.
    pub call: u64,
    pub outcome: Outcome,
    pub executed: Executed,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub code: Option<Code>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_us: Option<u64>,
    /// What the call is charged in the end, where its reply tells.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cost: Option<Cost>,
    /// The tool asked for input, and is to be called again with it.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub needs_input: bool,
    /// The reply of a call that has a claim ended early, so the tool may still be at work.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub cut_short: bool,
    /// The kinds found in the reply.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub dlp: BTreeSet<Kind>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub unscanned: bool,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unscanned_parts: Vec<Unread>,
    #[serde(flatten)]
    pub handles: HandleCounts,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub labels_gained: BTreeSet<Label>,
    /// The memory items that were left out of the reply.
    #[serde(skip_serializing_if = "is_zero")]
    pub withheld: usize,
    /// What an outside store has applied.
    #[serde(flatten)]
    pub versions: Versions,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    /// The target answered, with whatever status, and the answer was passed on.
    Completed,
    /// The target answered, and a rule kept the answer from the agent.
    Withheld,
    /// A streamed answer ended early.
    Interrupted,
    Failed,
    /// The gateway stopped before the call had an outcome.
    Unknown,
}

impl Outcome {
    pub fn name(self) -> &'static str {
        match self {
            Self::Completed => "completed",
            Self::Withheld => "withheld",
            Self::Interrupted => "interrupted",
            Self::Failed => "failed",
            Self::Unknown => "unknown",
        }
    }
}

impl OutcomeRecord {
    pub fn new(call: u64, outcome: Outcome, executed: Executed) -> Self {
        Self {
            time: Time::now(),
            call,
            outcome,
            executed,
            status: None,
            code: None,
            reason: None,
            duration_us: None,
            cost: None,
            needs_input: false,
            cut_short: false,
            dlp: BTreeSet::new(),
            unscanned: false,
            unscanned_parts: Vec::new(),
            handles: HandleCounts::default(),
            labels_gained: BTreeSet::new(),
            withheld: 0,
            versions: Versions::default(),
        }
    }
}

/// The fields by which records are told apart when they are read back.
#[derive(Debug, Deserialize)]
pub struct Summary {
    pub seq: u64,
    pub kind: String,
    pub time: Option<Time>,
    pub agent_id: Option<String>,
    pub action: Option<String>,
    pub decision: Option<Decision>,
    pub call: Option<u64>,
    #[serde(default)]
    pub admitted: bool,
    pub executed: Option<Executed>,
    pub versions_written: Option<serde::de::IgnoredAny>,
    #[serde(default)]
    pub volatile: bool,
}
