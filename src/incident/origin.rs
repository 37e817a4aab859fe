//! From a bad call back to what its session had seen.

use std::collections::{BTreeMap, BTreeSet};

use serde::Serialize;
use smol_str::SmolStr;

use super::records::{self, Seen, short};
use super::{Error, Scene};
use crate::call::{Action, Label, Provenance, Resource};
use crate::clock::Time;
use crate::gateway::Gateway;
use crate::trace::{Logs, Version, number_in};

/// Beyond this, the older replies without a label are forgotten.
const MAX_SUSPECTS: usize = 20_000;

#[derive(Debug, Serialize)]
pub struct Origin {
    record: u64,
    agent_id: Option<SmolStr>,
    session: String,
    total: usize,
    /// The labelled first, and then the most recent.
    suspects: Vec<Suspect>,
    caveats: Vec<String>,
}

#[derive(Debug, Serialize)]
struct Suspect {
    /// What `aegis incident scope` takes: a `seq`, or an unverified item's reference.
    scope: String,
    /// `memory`, `reply` or `caller`.
    sort: &'static str,
    /// When the session last got it, and by which record.
    seen: Time,
    seen_in: u64,
    agent_id: Option<SmolStr>,
    /// A version's reference, or an action.
    what: String,
    labels: BTreeSet<Label>,
}

/// By the record that they came from, and their item.
type Suspects = BTreeMap<(Option<u64>, String), Suspect>;

impl Scene {
    pub async fn origin(&self, record: String, limit: usize) -> Result<Origin, Error> {
        let mut origin =
            self.with_logs(move |logs, gateway| walk_back(logs, &record, limit, gateway)).await?;
        origin.caveats.extend(self.gaps(Time::default()));
        Ok(origin)
    }
}

fn walk_back(logs: &Logs, id: &str, limit: usize, gateway: &Gateway) -> Result<Origin, Error> {
    let mut bad = records::named(logs, id)?;
    if let Some(call) = bad.call {
        bad = records::numbered(logs, call)?;
    }
    let session = bad.session.clone().filter(|_| bad.kind == "decision");
    let session =
        session.ok_or_else(|| Error::Bad(format!("record {} is no call of an agent", bad.seq)))?;
    let (wanted, mut suspects, mut open, mut caveats) =
        (short(session.as_bytes()), Suspects::new(), BTreeMap::new(), Vec::new());
    let (mut room, mut is_before) = (MAX_SUSPECTS, true);
    // An earlier call's outcome may come after it.
    records::each(logs, (None, u64::MAX), |record| {
        is_before &= record.seq != bad.seq;
        let closes = record.kind == b"outcome"
            && !open.is_empty()
            && record.call().is_some_and(|call| open.contains_key(&call));
        if !(closes || (is_before && record.hashes().any(|hash| hash == wanted))) {
            return Ok(());
        }
        let seen = record.parse()?;
        match (&*seen.kind, seen.call) {
            ("operator", _) if seen.action == "session.reset" && seen.refused.is_none() => {
                (suspects, open) = Default::default();
                caveats = vec![format!(
                    "The session was reset by record {}; what it saw before is left out.",
                    seen.seq
                )];
            }
            ("decision", None) if seen.admitted && seen.session.as_ref() == Some(&session) => {
                drop(open.insert(seen.seq, seen))
            }
            ("decision", None) if seen.admitted => {
                suspect(&mut suspects, &seen, "caller", seen.labels.clone())
            }
            ("delivery", Some(call)) => {
                let read = Seen {
                    resource: open.get(&call).map(|it| it.resource.clone()).unwrap_or_default(),
                    ..seen
                };
                read.versions_read
                    .iter()
                    .for_each(|version| remember(&mut suspects, &read, version));
            }
            ("outcome", Some(call)) => {
                let delivered =
                    open.remove(&call).filter(|_| !matches!(&*seen.outcome, "withheld" | "failed"));
                delivered
                    .inspect(|request| got(&mut suspects, request, &seen.labels_gained, gateway));
            }
            _ => {}
        }
        if suspects.len() > room {
            let mut order: Vec<_> = suspects.values().map(|it| it.seen).collect();
            let middle = *order.select_nth_unstable(room / 2).1;
            suspects
                .retain(|_, it| it.seen >= middle || !it.labels.is_empty() || it.sort == "memory");
            room = room.max(suspects.len() * 2);
        }
        Ok(())
    })?;
    open.values().for_each(|request| got(&mut suspects, request, &BTreeSet::new(), gateway));
    bad.facts_read.iter().for_each(|version| remember(&mut suspects, &bad, version));
    name_writers(logs, &mut suspects)?;
    if gateway.keys.session(bad.agent_id.as_deref().unwrap_or_default(), None) == session {
        caveats.push(
            "This is the agent's standing session, so it has all that the agent saw for any task."
                .into(),
        );
    }
    caveats.extend(logs.pruned_before().map(|first| {
        format!("The trace is pruned before record {first}, so what the session saw earlier is not known.")
    }));
    caveats.extend(logs.unread.iter().cloned());
    let (total, mut suspects) = (suspects.len(), suspects.into_values().collect::<Vec<_>>());
    suspects.sort_by_key(|it| (it.labels.is_empty(), std::cmp::Reverse((it.seen, it.seen_in))));
    suspects.truncate(limit);
    Ok(Origin { record: bad.seq, agent_id: bad.agent_id, session, total, suspects, caveats })
}

/// Notes what a call's reply had. Only the first reply with a label is recorded as giving it.
fn got(suspects: &mut Suspects, request: &Seen, gained: &BTreeSet<Label>, gateway: &Gateway) {
    request.versions_read.iter().for_each(|version| remember(suspects, request, version));
    if request.is_tool() || request.tool.as_deref() == Some("inbound") {
        let (policies, resource) = (gateway.policies.load(), Resource::of_uid(&request.resource));
        let upstream = resource.as_ref().and_then(|it| gateway.config.upstreams.get(it.name()));
        let tool = resource
            .as_ref()
            .and_then(|it| policies.tool(&Action::Tool((*request.action).into()), it));
        let labels =
            upstream.iter().flat_map(|it| &it.labels).chain(tool.iter().flat_map(|it| &it.labels));
        suspect(suspects, request, "reply", labels.chain(gained).cloned().collect());
    }
}

fn suspect(suspects: &mut Suspects, call: &Seen, sort: &'static str, labels: BTreeSet<Label>) {
    let what = if call.is_tool() { &*call.action } else { "an inbound message" }.to_owned();
    let (scope, agent_id) = (call.seq.to_string(), call.agent_id.clone());
    suspects.insert(
        (Some(call.seq), String::new()),
        Suspect { scope, sort, seen: call.time, seen_in: call.seq, agent_id, what, labels },
    );
}

fn remember(suspects: &mut Suspects, read: &Seen, version: &Version) {
    let (writer, namespace) = (
        version.record.as_deref().and_then(number_in),
        read.resource.split(['"', '/']).nth(1).unwrap_or_default(),
    );
    let what = format!("{namespace}/{}/{}", version.memory_key, version.version);
    let labels = writer.is_none().then(|| Provenance::UNVERIFIED.into()).into_iter().collect();
    let scope = writer.map_or(what.clone(), |seq| seq.to_string());
    suspects.insert(
        (writer, version.memory_key.clone()),
        Suspect {
            scope,
            sort: "memory",
            seen: read.time,
            seen_in: read.seq,
            agent_id: None,
            what,
            labels,
        },
    );
}

/// Gives each version the agent and the labels of the record that wrote it.
fn name_writers(logs: &Logs, suspects: &mut Suspects) -> Result<(), Error> {
    let versions = suspects.iter().filter(|(_, it)| it.sort == "memory");
    let writers = logs.fetch(&versions.filter_map(|((writer, _), _)| *writer).collect())?;
    for ((writer, key), suspect) in suspects.iter_mut().filter(|(_, it)| it.sort == "memory") {
        let Some(seen) =
            writer.and_then(|seq| serde_json::from_slice::<Seen>(writers.get(&seq)?).ok())
        else {
            continue;
        };
        if let Some(namespace) =
            seen.resource.split(['"', '/']).nth(1).filter(|_| seen.also.is_empty())
        {
            suspect.what = format!(
                "{namespace}/{key}/{}",
                suspect.what.rsplit('/').next().unwrap_or_default()
            );
        }
        // A restore's record is of many items.
        if seen.kind != "decision" {
            suspect.scope.clone_from(&suspect.what);
        }
        (suspect.agent_id, suspect.labels) = (seen.agent_id, seen.labels);
    }
    Ok(())
}
