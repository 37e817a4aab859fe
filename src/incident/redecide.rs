//! Deciding recorded calls again. Nothing is sent, looked up or charged.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use smol_str::SmolStr;
use tokio::sync::mpsc;

use super::records::{self, Grounds, Seen};
use super::{Error, Scene};
use crate::call::{Action, Decision, Item, Kind, Name, Subject, Verdict};
use crate::clock::Time;
use crate::evidence::{CAPTURE, Captured};
use crate::policy::{PolicySet, Question, Written, decide_request};
use crate::source::Problem;

const MAX_LISTED: usize = 10_000;
const NOT_CAPTURED: &str =
    "the rules read its arguments, which were not captured, or have expired or been erased";
const SANITIZED: &str = "the rules read an argument that was captured only in its sanitized form";

#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Selection {
    pub since: Option<Time>,
    pub until: Option<Time>,
    pub agent: Option<String>,
    pub action: Option<String>,
}

/// The policies to decide by, in place of those of each record's time.
#[derive(Debug, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Candidate {
    /// One that is kept, or `current`.
    Version(String),
    /// They are compiled with today's config.
    Written(Written),
}

#[derive(Debug, Default, Serialize)]
pub struct Replayed {
    same: u64,
    different: u64,
    /// By why.
    undecided: BTreeMap<String, Tally>,
    /// Refused by something else than the policies, such as a limit.
    not_by_policy: u64,
    differences: Vec<Difference>,
}

#[derive(Debug, Serialize)]
struct Tally {
    count: u64,
    first: u64,
}

#[derive(Debug, Serialize)]
struct Difference {
    seq: u64,
    time: Time,
    agent_id: Option<SmolStr>,
    action: SmolStr,
    was: Decision,
    was_by: Vec<Name>,
    now: Decision,
    now_by: Vec<Name>,
    reason: String,
}

/// One recorded call.
struct Recorded {
    seen: Seen,
    grounds: Grounds,
    captured: Option<Captured>,
}

type Versions = HashMap<String, Result<Arc<PolicySet>, String>>;

impl Scene {
    pub async fn redecide(
        &self,
        selection: Selection,
        candidate: Option<Candidate>,
    ) -> Result<Replayed, Error> {
        let candidate = match candidate {
            Some(candidate) => Some(self.candidate(candidate).await?),
            None => None,
        };
        self.gateway.evidence.flush().await;
        let (found, mut records) = mpsc::channel(256);
        let end = self.gateway.trace.size();
        let read = self.with_trace(move |stored, _| {
            records::each(stored.walk()?, (0, end), |record| {
                let seen = if record.kind == b"decision" { record.parse()? } else { return Ok(()) };
                let sent = selection
                    .has(&seen)
                    .then(|| record.grounds())
                    .transpose()?
                    .map(|it| found.blocking_send((seen, it)).is_ok());
                (sent != Some(false))
                    .then_some(())
                    .ok_or_else(|| Error::Failed("the replay was given up".into()))
            })
        });
        let decide = async move {
            let (mut replayed, mut versions) = (Replayed::default(), Versions::new());
            let (mut pages, mut ahead, mut read_to) =
                (self.store.pages(CAPTURE, Time::now()), BTreeMap::new(), 0);
            while let Some((seen, grounds)) = records.recv().await {
                while read_to <= seen.seq {
                    let page = pages.next().await?.unwrap_or_default();
                    read_to = page
                        .last()
                        .and_then(|(key, _)| key.split('/').nth(1)?.parse().ok())
                        .unwrap_or(u64::MAX);
                    for (_, entry) in page {
                        ahead.extend(
                            entry
                                .parse::<Vec<Captured>>()?
                                .into_iter()
                                .filter(|it| it.seq >= seen.seq)
                                .map(|it| (it.seq, it)),
                        );
                    }
                }
                ahead = ahead.split_off(&seen.seq);
                if !versions.contains_key(&seen.policy_version) {
                    versions.insert(
                        seen.policy_version.clone(),
                        self.policies_of(&seen.policy_version).await?.map(Arc::new),
                    );
                }
                let then =
                    versions.get(&seen.policy_version).cloned().unwrap_or(Err(String::new()));
                let recorded = Recorded { captured: ahead.remove(&seen.seq), seen, grounds };
                replayed.add(&recorded, || {
                    let policies = candidate.clone().map_or_else(|| then.clone(), Ok)?;
                    Ok(recorded.decide(&policies, then.as_deref().ok(), self)?)
                });
            }
            Ok::<_, Error>(replayed)
        };
        let (read, replayed) = tokio::join!(read, decide);
        replayed.and_then(|replayed| read.map(|()| replayed))
    }

    async fn candidate(&self, candidate: Candidate) -> Result<Arc<PolicySet>, Error> {
        let version = match candidate {
            Candidate::Version(version) => version.trim().to_ascii_lowercase(),
            Candidate::Written(written) => {
                let compiled =
                    tokio::task::block_in_place(|| written.compile(&self.gateway.config));
                let errors = |all: Vec<Problem>| {
                    all.iter()
                        .filter(|it| !it.is_warning())
                        .map(Problem::brief)
                        .collect::<Vec<_>>()
                        .join("; ")
                };
                return compiled.map(Arc::new).map_err(|problems| Error::Bad(errors(problems)));
            }
        };
        let current = self.gateway.policies.load_full();
        if current.written().is_some() && (version == "current" || *version == **current.version())
        {
            return Ok(current);
        } else if version == "current" {
            return Box::pin(self.candidate(Candidate::Written(
                Written::read(&self.gateway.config).map_err(|it| Error::Bad(it.brief()))?,
            )))
            .await;
        }
        self.policies_of(&version)
            .await?
            .map(Arc::new)
            .map_err(|why| Error::Absent(why.replacen("its", "that", 1)))
    }
}

impl Selection {
    fn has(&self, seen: &Seen) -> bool {
        let is = |wanted: &Option<String>, found: Option<&str>| {
            wanted.as_deref().is_none_or(|it| found == Some(it.trim()))
        };
        seen.is_request()
            && (seen.is_tool() || Action::ON_MEMORY.iter().any(|it| it.name() == seen.action))
            && is(&self.agent, seen.agent_id.as_deref())
            && is(&self.action, Some(&seen.action))
            && self.since.is_none_or(|since| seen.time >= since)
            && self.until.is_none_or(|until| seen.time < until)
    }
}

impl Replayed {
    fn add(
        &mut self,
        Recorded { seen, grounds, .. }: &Recorded,
        decide: impl FnOnce() -> Result<Verdict, String>,
    ) {
        let was = match &*seen.code {
            "permitted" | "sanitized" | "forbidden" | "not_permitted" | "policy_error" => {
                seen.decision.unwrap_or(Decision::Deny)
            }
            code if code.starts_with("approv")
                || ["cannot_hold", "too_many_approvals"].contains(&code) =>
            {
                Decision::ApprovalNeeded
            }
            _ => return self.not_by_policy += 1,
        };
        match decide() {
            Err(why) => {
                self.undecided.entry(why).or_insert(Tally { count: 0, first: seen.seq }).count += 1
            }
            Ok(verdict) if verdict.decision == was => self.same += 1,
            Ok(Verdict { decision: now, policy_ids: now_by, reason, .. }) => {
                let (agent_id, action, was_by) =
                    (seen.agent_id.clone(), seen.action.clone(), grounds.policy_ids.clone());
                let difference = Difference {
                    seq: seen.seq,
                    time: seen.time,
                    agent_id,
                    action,
                    was,
                    was_by,
                    now,
                    now_by,
                    reason,
                };
                self.differences
                    .extend((self.differences.len() < MAX_LISTED).then_some(difference));
                self.different += 1;
            }
        }
    }
}

impl Recorded {
    /// `then` are the policies of its own time, if they can be had.
    fn decide(
        &self,
        policies: &PolicySet,
        then: Option<&PolicySet>,
        scene: &Scene,
    ) -> Result<Verdict, &'static str> {
        let Self { seen, grounds, captured } = self;
        let (user, items) =
            captured.as_ref().map(|it| (it.user.clone(), it.items.as_deref())).unwrap_or_default();
        let items = items.filter(|items| !items.is_empty());
        if grounds.reason.starts_with("once sanitized") {
            return Err("it was decided again once it was sanitized");
        } else if items.is_none() && !seen.also.is_empty() {
            return Err(NOT_CAPTURED);
        }
        // A recorded result holds as long as its check is the same one.
        let is_same = |name: &Name| {
            then.is_some_and(|then| {
                format!("{:?}", then.check(name)) == format!("{:?}", policies.check(name))
            })
        };
        let checks = grounds.checks.iter().filter(|(name, _)| seen.is_tool() && is_same(name));
        let checks: Arc<BTreeMap<_, _>> =
            Arc::new(checks.map(|(name, result)| (name.clone(), *result)).collect());
        let one = |(action, resource, dlp): (&str, &str, &[String]),
                   item: Option<Item>,
                   altered: Option<&BTreeSet<String>>| {
            let mut subject = seen
                .subject(action, resource, user.clone())
                .ok_or("its record lacks its agent or its resource")?;
            Arc::make_mut(&mut subject.caller).spent.clone_from(&grounds.spent);
            let reads = policies
                .reads(&subject)
                .ok_or("those policies do not know its agent, its action or its resource")?;
            reads
                .iter()
                .try_for_each(|path| self.knows(path, &subject, policies, (&checks, altered)))?;
            let dlp: BTreeSet<Kind> = scene
                .gateway
                .scanner
                .kinds()
                .filter(|kind| dlp.iter().any(|it| it == kind.0))
                .collect();
            let item = Item {
                checks: Some(checks.clone()),
                ..item.unwrap_or(Item { unscanned: grounds.unscanned, ..Item::default() })
            };
            Ok(decide_request(
                &Question { subject: &subject, item: &item, dlp: &dlp, opening: None },
                policies,
                seen.time,
            ))
        };
        let Some(items) = items else {
            return one((&seen.action, &seen.resource, &grounds.dlp), None, None);
        };
        let each = items.iter().map(|it| {
            one(
                (&it.action, &it.resource, &it.dlp),
                Some(it.item().ok_or(NOT_CAPTURED)?),
                Some(&it.altered),
            )
        });
        each.reduce(|all, next| Ok(all?.and(next?))).unwrap_or(Err(NOT_CAPTURED))
    }

    /// Says why a part of the context cannot be known. `altered` is there if the arguments are.
    fn knows(
        &self,
        path: &[SmolStr],
        subject: &Subject,
        policies: &PolicySet,
        (checks, altered): (&BTreeMap<Name, Option<bool>>, Option<&BTreeSet<String>>),
    ) -> Result<(), &'static str> {
        let field = |name: Option<&str>| match altered.ok_or(NOT_CAPTURED)? {
            altered
                if altered.is_empty()
                    || name.is_some_and(|it| {
                        it != "*" && !altered.contains(it) && !altered.contains("")
                    }) =>
            {
                Ok(())
            }
            _ => Err(SANITIZED),
        };
        let (second, tool) = (path.get(1).map(|it| &**it), &subject.tool.recorded);
        match path.first().map(|it| &**it) {
            Some("input") => field(second),
            Some("checks") if second.is_some_and(|name| checks.contains_key(name)) => Ok(()),
            Some("checks") => {
                field(second.and_then(|name| policies.check(name)?.pointer.first()).map(|it| &**it))
            }
            Some("user") if self.seen.user.is_some() && subject.caller.user.is_none() => {
                Err("the rules read its end user, who was not captured")
            }
            Some("spent") if second.is_none_or(|id| !subject.caller.spent.contains_key(id)) => {
                Err("the rules read a budget that its record does not have")
            }
            Some("tool") if tool.contains("{}") || tool.contains("h1:") => {
                Err("the rules read its path or its tool's name, which is content")
            }
            Some("memory") => Err("the rules read memory"),
            None => Err("the rules read the whole context"),
            _ => Ok(()),
        }
    }
}
