//! Turns a call into its record. Content goes no further than here: it becomes keyed hashes.

use std::collections::{BTreeMap, BTreeSet};

use smol_str::SmolStr;

use super::inspect::Inspection;
use super::judge::Judged;
use crate::call::{
    Action, Author, Call, Code, Item, Mode, Name, Part, Refusal, Shape, Subject, Unread, Verdict,
    vocabulary,
};
use crate::clock::Time;
use crate::handles::Mint;
use crate::json::Value;
use crate::keys::Keys;
use crate::policy::PolicySet;
use crate::telemetry::Link;
use crate::trace::{DecisionRecord, HandleCounts, Reveal, Versions};

/// An agent chooses how many arguments it sends, and must not choose how large its record is.
const MAX_ARGUMENTS: usize = 32;

pub(super) fn describe(
    call: &Call,
    judged: &Judged,
    policies: &PolicySet,
    keys: &Keys,
    link: Option<Link>,
    now: Time,
) -> DecisionRecord {
    let Subject { caller, action, resource, tool, mode } = &call.subject;
    let declared = policies.tool(action, resource);
    let also =
        call.subjects().skip(1).map(|it| format!("{} {}", it.action.name(), it.resource.uid()));
    let changes_memory =
        call.subjects().any(|it| matches!(it.action, Action::Write | Action::Delete));
    let enforced = *mode == Mode::Enforce;
    DecisionRecord {
        action: action.name().into(),
        resource: resource.uid(),
        tool: Some(tool.recorded.clone()),
        enforced,
        content_hash: Some(content_hash(&call.items, keys)),
        sanitized_hash: judged.changed.as_ref().map(|items| content_hash(items, keys)),
        user: caller.user.as_ref().map(|user| keys.user(user)),
        session: Some(keys.session(&caller.agent, caller.session.as_deref())),
        credential: caller.credential.name(),
        groups: caller.groups.clone(),
        memory_key: call.items.first().and_then(|item| item.memory_key.clone()),
        also: also.collect(),
        author: if changes_memory { caller.author } else { Author::Model },
        dlp: judged.dlp.clone(),
        unscanned: call.items.iter().any(|item| item.unscanned),
        unscanned_parts: unread(&call.items),
        handles: HandleCounts { issued: judged.issued.len(), ..HandleCounts::default() },
        labels: caller.labels.clone(),
        chain: caller.chain.clone(),
        cost: declared.and_then(|tool| tool.cost.as_ref()).map(|price| price.fixed),
        spent: caller.spent.clone(),
        arguments: arguments(call, declared.map(|tool| &tool.input), keys),
        ..blank(Some(caller.agent.clone()), judged.verdict.clone(), policies, link, now)
    }
}

/// A record for the handles that a call has opened, and for those that a `forbid` kept closed.
/// Those of one kind, at like places and on the same grounds, share one.
pub(super) fn describe_openings(
    inspection: &Inspection,
    request: &DecisionRecord,
    call: u64,
    mint: &Mint,
) -> Vec<DecisionRecord> {
    let mut records = BTreeMap::new();
    for opening in inspection.openings.values() {
        let (kind, verdict) = (opening.kind, &opening.verdict);
        let concerned =
            |handle: &&String| !opening.is_permitted() || inspection.values.contains_key(*handle);
        let handles = opening.handles.iter().filter(concerned).map(|handle| mint.recorded(handle));
        let grounds = (kind, &opening.template, verdict.decision, &verdict.policy_ids);
        if verdict.code != Code::NotPermitted {
            records.entry(grounds).or_insert((verdict, BTreeSet::new())).1.extend(handles);
        }
    }
    let described = records.into_iter().filter(|(_, (_, handles))| !handles.is_empty());
    let describe = |((kind, path, ..), (verdict, handles)): ((_, &String, _, _), (&Verdict, _))| {
        let (versions, arguments, dlp, unscanned_parts) = Default::default();
        let (limits, claims, details, approvers, callee_session) = Default::default();
        DecisionRecord {
            action: Action::Reveal.name().into(),
            verdict: verdict.clone(),
            // Handles open in shadow mode too, and only as the rules say.
            enforced: true,
            call: Some(call),
            candidate: None,
            reveal: Some(Reveal { kind, path: path.clone(), handles }),
            handles: HandleCounts::default(),
            cost: None,
            admitted: false,
            versions,
            arguments,
            dlp,
            unscanned_parts,
            limits,
            claims,
            details,
            approvers,
            callee_session,
            ..request.clone()
        }
    };
    described.map(describe).collect()
}

pub(super) fn unread(items: &[Item]) -> Vec<Unread> {
    items.iter().flat_map(|item| &item.parts).flat_map(Part::unread).take(MAX_ARGUMENTS).collect()
}

/// The record of a request that never became a call.
pub(super) fn describe_stray(
    agent: Option<Name>,
    refusal: &Refusal,
    policies: &PolicySet,
    link: Option<Link>,
    now: Time,
) -> DecisionRecord {
    DecisionRecord {
        action: "unknown".into(),
        ..blank(agent, Verdict::refusing(refusal), policies, link, now)
    }
}

fn blank(
    agent_id: Option<Name>,
    verdict: Verdict,
    policies: &PolicySet,
    link: Option<Link>,
    time: Time,
) -> DecisionRecord {
    DecisionRecord {
        time,
        agent_id,
        action: Name::default(),
        resource: String::new(),
        tool: None,
        verdict,
        enforced: true,
        degraded: false,
        policy_version: policies.version().clone(),
        candidate: None,
        content_hash: None,
        sanitized_hash: None,
        parent_span: link.and_then(|link| link.parent).map(|span| format!("{span:016x}")),
        trace_id: link.map(|link| format!("{:032x}", link.trace_id)),
        session: None,
        user: None,
        call: None,
        parent_call: None,
        memory_key: None,
        also: Vec::new(),
        author: Author::Model,
        facts_read: Vec::new(),
        dlp: BTreeSet::new(),
        unscanned: false,
        unscanned_parts: Vec::new(),
        handles: HandleCounts::default(),
        reveal: None,
        labels: BTreeSet::new(),
        chain: Vec::new(),
        cost: None,
        limits: Vec::new(),
        claims: Vec::new(),
        credential: None,
        groups: BTreeSet::new(),
        spent: BTreeMap::new(),
        details: None,
        approvers: Vec::new(),
        callee_session: None,
        versions: Versions::default(),
        arguments: BTreeMap::new(),
        admitted: false,
    }
}

pub(super) fn content_hash(items: &[Item], keys: &Keys) -> String {
    keys.digest("content", items.iter().flat_map(|item| &item.parts).map(|part| &part.raw()[..]))
}

/// The names and types of a tool's top-level arguments. An undeclared name is the agent's text.
fn arguments(call: &Call, input: Option<&Shape>, keys: &Keys) -> BTreeMap<SmolStr, &'static str> {
    if !matches!(call.subject.action, Action::Tool(_)) {
        return BTreeMap::new();
    }
    let members =
        call.items.iter().flat_map(Item::arguments).flat_map(|arguments| arguments.root.members());
    let describe = |(key, value): (Value<'_>, Value<'_>)| {
        let name = key.as_str().unwrap_or_default();
        let declared = input.is_some_and(|input| input.field(&name).is_some());
        let shown = declared || vocabulary::is_common(&name);
        (
            if shown { (*name).into() } else { keys.digest("name", [name.as_bytes()]).into() },
            value.ty().name(),
        )
    };
    members.take(MAX_ARGUMENTS).map(describe).collect()
}
