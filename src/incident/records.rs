//! Records as they are read back: each with its continuations, and parsed only when it matters.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use memchr::memmem::Finder;
use serde::Deserialize;
use smol_str::SmolStr;

pub use super::merge::each;
use super::{Error, Query};
use crate::call::{
    Action, Author, Caller, Cost, Decision, Executed, Label, Mode, Name, Resource, Spent, Subject,
    Tool,
};
use crate::clock::Time;
use crate::trace::{Approver, Fault, Held, LOG, Logs, Version, Walk};

static HASH: LazyLock<Finder<'_>> = LazyLock::new(|| Finder::new(r#""h1:"#));

/// A record of any kind. See `docs/trace.md`.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Seen {
    pub seq: u64,
    pub kind: SmolStr,
    pub time: Time,
    pub agent_id: Option<SmolStr>,
    pub action: SmolStr,
    pub resource: SmolStr,
    pub tool: Option<SmolStr>,
    pub also: Vec<String>,
    pub decision: Option<Decision>,
    pub code: SmolStr,
    pub admitted: bool,
    pub enforced: bool,
    pub policy_version: String,
    pub session: Option<String>,
    pub callee_session: Option<String>,
    pub user: Option<String>,
    pub groups: BTreeSet<Name>,
    pub labels: BTreeSet<Label>,
    pub labels_gained: BTreeSet<Label>,
    pub chain: Vec<Name>,
    pub author: Author,
    pub cost: Option<Cost>,
    pub approvers: Vec<Approver>,
    pub call: Option<u64>,
    pub outcome: SmolStr,
    pub executed: Option<Executed>,
    pub versions_read: Vec<Version>,
    pub versions_written: Vec<Version>,
    pub versions_unknown: Vec<Version>,
    pub facts_read: Vec<Version>,
    pub volatile: bool,
    pub part_of: Option<u64>,
    pub upstream: Option<Name>,
    pub operator: Option<Name>,
    pub comment: Option<String>,
    pub refused: Option<String>,
    pub apply: bool,
    pub incident: Option<u64>,
    pub query: Option<Box<Query>>,
    pub snapshot: Option<String>,
}

/// What else of a decision deciding it again needs.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Grounds {
    pub reason: String,
    pub policy_ids: Vec<Name>,
    pub dlp: Vec<String>,
    pub sanitized: BTreeSet<SmolStr>,
    pub approval_groups: BTreeSet<Name>,
    pub unscanned: bool,
    pub arguments: BTreeMap<SmolStr, SmolStr>,
    pub checks: BTreeMap<Name, Option<bool>>,
    pub spent: BTreeMap<Name, Spent>,
}

/// A record's line, and those that continue it.
pub struct Joined<'a> {
    /// Here and in what is parsed from it, a record has its number in the fleet.
    pub seq: u64,
    pub kind: &'a [u8],
    pub lines: &'a [&'a [u8]],
}

/// Visits the records of one log from the `seq` `first` up to `end`.
pub fn each_of(
    (mut walk, base): (Walk, u64),
    (first, end): (u64, u64),
    mut visit: impl FnMut(&Joined<'_>) -> Result<(), Error>,
) -> Result<(), Error> {
    while walk.checkpoint().size < end && walk.advance()? {
        let lines: Vec<_> = walk.records().map(|record| record.bytes).collect();
        let mut seq = walk.checkpoint().size - lines.len() as u64;
        for lines in lines.chunk_by(|_, next| kind_of(next) == b"continuation") {
            if (first..end).contains(&seq) {
                visit(&Joined {
                    seq: base + seq,
                    kind: lines.first().map_or(&[], |line| kind_of(line)),
                    lines,
                })?;
            }
            seq += lines.len() as u64;
        }
    }
    Ok(())
}

/// The record that an operator has named.
pub fn named(logs: &Logs, id: &str) -> Result<Seen, Error> {
    numbered(logs, logs.number_of(id).map_err(Error::Bad)?)
}

pub fn numbered(logs: &Logs, seq: u64) -> Result<Seen, Error> {
    let held =
        logs.holding(seq).ok_or_else(|| Error::Absent(format!("there is no record {seq}")))?;
    let (own, mut found) = (seq - held.base, None);
    each_of((walk_to(held, own)?, held.base), (own, own + 1), |record| {
        record.parse().map(|it| found = Some(it))
    })?;
    found.ok_or_else(|| {
        Error::Absent(format!("there is no record {seq}, or it only continues another"))
    })
}

pub fn walk_to(Held { stored, .. }: &Held, seq: u64) -> Result<Walk, Error> {
    stored.walk_to(seq).map_err(|fault| match seq < stored.first() {
        true => Error::Absent(fault.to_string()),
        false => fault.into(),
    })
}

/// A record's line with its number in the fleet as its `seq`, for a listing of several logs.
pub fn renumbered(line: Vec<u8>, number: u64) -> Vec<u8> {
    let rest = line
        .strip_prefix(format!(r#"{{"v":1,"seq":{},"#, number % LOG).as_bytes())
        .filter(|_| number >= LOG);
    rest.map(|rest| [format!(r#"{{"v":1,"seq":{number},"#).as_bytes(), rest].concat())
        .unwrap_or(line)
}

/// What the policies decided, by a record's `code`. `None` if something else refused the call.
pub fn by_policy(code: &str, decision: Decision) -> Option<Decision> {
    match code {
        "permitted" | "sanitized" | "forbidden" | "not_permitted" | "policy_error"
        | "unknown_tool" => Some(decision),
        "cannot_hold" | "too_many_approvals" => Some(Decision::ApprovalNeeded),
        _ => code.starts_with("approv").then_some(Decision::ApprovalNeeded),
    }
}

/// A line starts with `{"v":1,"seq":N,"kind":"`.
pub fn kind_of(line: &[u8]) -> &[u8] {
    let rest = line.iter().position(|byte| *byte == b'k').and_then(|at| line.get(at + 7..));
    rest.and_then(|rest| rest.split(|byte| *byte == b'"').next()).unwrap_or_default()
}

/// The first half of a keyed hash's digits, which is as good as all of them for a look-up.
pub fn short(hash: &[u8]) -> u128 {
    u128::from_le_bytes(hash.get(3..).and_then(<[u8]>::first_chunk).copied().unwrap_or_default())
}

impl Joined<'_> {
    pub fn parse(&self) -> Result<Seen, Error> {
        let mut lines = self.lines.iter().map(|line| self.read::<Seen>(line));
        let mut seen = lines.next().transpose()?.unwrap_or_default();
        let number = |seq: u64| if seq < LOG { self.base() + seq } else { seq };
        (seen.seq, seen.call, seen.part_of) =
            (self.seq, seen.call.map(number), seen.part_of.map(number));
        for more in lines {
            let more = more?;
            seen.versions_read.extend(more.versions_read);
            seen.versions_written.extend(more.versions_written);
            seen.versions_unknown.extend(more.versions_unknown);
            seen.facts_read.extend(more.facts_read);
            seen.labels.extend(more.labels);
            seen.approvers.extend(more.approvers);
        }
        Ok(seen)
    }

    pub fn grounds(&self) -> Result<Grounds, Error> {
        self.read(self.lines.first().copied().unwrap_or_default())
    }

    /// Those of its keyed hashes that name sessions, users and items, each as [`short`] gives it.
    pub fn hashes(&self) -> impl Iterator<Item = u128> {
        self.lines.iter().flat_map(|line| {
            HASH.find_iter(line).map(|at| short(line.get(at + 1..).unwrap_or_default()))
        })
    }

    pub fn has(&self, text: &Finder<'_>) -> bool {
        self.lines.iter().any(|line| text.find(line).is_some())
    }

    /// An outcome's `call`, which follows its `time`.
    pub fn call(&self) -> Option<u64> {
        let mut fields = self.lines.first()?.split(|byte| *byte == b',');
        let seq = str::from_utf8(fields.nth(4)?.strip_prefix(br#""call":"#)?).ok()?.parse::<u64>();
        Some(self.base() + seq.ok()?)
    }

    fn base(&self) -> u64 {
        self.seq - self.seq % LOG
    }

    fn read<'a, T: Deserialize<'a>>(&self, line: &'a [u8]) -> Result<T, Error> {
        let parsed = simdutf8::basic::from_utf8(line).map_err(|it| it.to_string());
        let parsed =
            parsed.and_then(|line| serde_json::from_str(line).map_err(|it| it.to_string()));
        Ok(parsed.map_err(|cause| Fault::Record { seq: self.seq, cause })?)
    }
}

impl Seen {
    /// Whether it is the decision on what an agent sent.
    pub fn is_request(&self) -> bool {
        self.kind == "decision" && self.call.is_none()
    }

    pub fn changes_memory(&self) -> bool {
        let changes = |action: &str| action.starts_with("write") || action.starts_with("delete");
        matches!(&*self.action, "write" | "delete") || self.also.iter().any(|it| changes(it))
    }

    pub fn is_tool(&self) -> bool {
        self.action.contains('.') && self.kind == "decision"
    }

    /// Whether it is an agent's call to a tool or to memory.
    pub fn is_call(&self) -> bool {
        self.is_request()
            && (self.is_tool() || Action::ON_MEMORY.iter().any(|it| it.name() == self.action))
    }

    /// The upstream of the store that it is a call to.
    pub fn store(&self) -> Option<Name> {
        self.resource
            .strip_prefix("Memory::\"")?
            .split_once('/')
            .map(|(upstream, _)| upstream.into())
    }

    /// As the rules saw it, but for what only its arguments could tell.
    pub fn subject(&self, action: &str, resource: &str, user: Option<String>) -> Option<Subject> {
        let caller = Caller {
            agent: self.agent_id.as_deref()?.into(),
            groups: self.groups.clone(),
            author: if self.approvers.is_empty() { self.author } else { Author::Model },
            labels: self.labels.clone(),
            chain: self.chain.clone(),
            user,
            ..Caller::default()
        };
        let action = Action::named(action)?;
        let tool = Tool::named(self.tool.as_deref().unwrap_or_default().into());
        Some(Subject {
            caller: caller.into(),
            action,
            resource: Resource::of_uid(resource)?,
            tool,
            mode: Mode::Enforce,
        })
    }
}
