//! Turns a call into its record. Content goes no further than here: it becomes keyed hashes.

use std::collections::{BTreeMap, BTreeSet};

use super::judge::Judged;
use crate::call::{Action, Call, Item, Mode, Name, Refusal, Shape, Subject, Verdict, vocabulary};
use crate::clock::Time;
use crate::json::Value;
use crate::keys::Keys;
use crate::policy::PolicySet;
use crate::telemetry::Link;
use crate::trace::{DecisionRecord, Versions};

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
    let Subject { caller, action, resource, tool, cost, mode } = &call.subject;
    let session = [Some(&*caller.agent), caller.session.as_deref()];
    let memory_key =
        |key: &String| keys.hash("memory key", [resource.name().as_bytes(), key.as_bytes()]);
    let enforced = *mode == Mode::Enforce;
    DecisionRecord {
        action: action.name().into(),
        resource: resource.uid(),
        tool: Some(tool.recorded.clone()),
        enforced,
        content_hash: Some(content_hash(&call.items, keys)),
        sanitized_hash: judged
            .sanitized
            .as_ref()
            .filter(|_| enforced)
            .map(|items| content_hash(items, keys)),
        session: Some(keys.hash("session", session.into_iter().flatten().map(str::as_bytes))),
        memory_key: call.items.first().and_then(|item| item.key.as_ref()).map(memory_key),
        dlp: judged.dlp.clone(),
        unscanned: call.items.iter().any(|item| item.unscanned),
        labels: caller.labels.clone(),
        chain: caller.chain.clone(),
        cost: *cost,
        arguments: arguments(call, policies.input(action, resource), keys),
        ..blank(Some(caller.agent.clone()), judged.verdict.clone(), policies, link, now)
    }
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
        policy_version: policies.version().clone(),
        content_hash: None,
        sanitized_hash: None,
        parent_span: link.and_then(|link| link.parent).map(|span| format!("{span:016x}")),
        trace_id: link.map(|link| format!("{:032x}", link.trace_id)),
        session: None,
        call: None,
        memory_key: None,
        dlp: BTreeSet::new(),
        unscanned: false,
        labels: BTreeSet::new(),
        chain: Vec::new(),
        cost: None,
        versions: Versions::default(),
        arguments: BTreeMap::new(),
        admitted: false,
    }
}

fn content_hash(items: &[Item], keys: &Keys) -> String {
    keys.hash("content", items.iter().flat_map(|item| &item.parts).map(|part| &part.raw()[..]))
}

/// The names and types of a tool's top-level arguments. An undeclared name is the agent's text.
fn arguments(call: &Call, input: Option<&Shape>, keys: &Keys) -> BTreeMap<String, &'static str> {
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
            if shown { name.into_owned() } else { keys.hash("name", [name.as_bytes()]) },
            value.ty().name(),
        )
    };
    members.take(MAX_ARGUMENTS).map(describe).collect()
}
