//! Why a call got its decision, or would get it.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;

use super::{Bench, Tallies, Typed};
use crate::call::{Decision, Name, Observed};
use crate::incident::records::{Joined, by_policy};
use crate::incident::{Again, Error, Recorded, Scene};
use crate::policy::{Outcome, Ruling};
use crate::source::Problem;
use crate::trace::Opinion;

/// Its fields have the names of a record's, so that most are read from one.
#[derive(Debug, Serialize, Deserialize)]
pub struct Explanation {
    #[serde(default)]
    pub record: Option<Box<RawValue>>,
    pub agent_id: Option<Name>,
    pub action: Name,
    pub resource: String,
    pub tool: Option<Name>,
    pub decision: Decision,
    pub enforced: bool,
    pub reason: String,
    pub policy_version: Name,
    pub policy_ids: Vec<Name>,
    #[serde(default)]
    pub rules: Vec<Ruling>,
    #[serde(default, alias = "dlp")]
    pub findings: Vec<String>,
    #[serde(default)]
    pub sanitized: Vec<String>,
    #[serde(default)]
    pub checks: BTreeMap<Name, Option<bool>>,
    #[serde(default)]
    pub labels: Vec<Name>,
    #[serde(default)]
    pub chain: Vec<Name>,
    pub shadow: Option<Observed>,
    pub candidate: Option<Opinion>,
    #[serde(default)]
    pub notes: Vec<String>,
}

impl Explanation {
    pub fn of_typed(typed: &Typed, bench: Bench<'_>) -> Result<Self, Problem> {
        if typed.name.is_some()
            || typed.expect.is_some()
            || typed.policies.is_some()
            || typed.sanitized.is_some()
        {
            return Err(Problem::error(
                "`name`, `expect`, `policies` and `sanitized` are for a test case",
            ));
        }
        let prepared = bench.prepare(typed).map_err(|mistake| mistake.1)?;
        let ((rehearsed, rules), subject) = (bench.judge(&prepared), &prepared.call.subject);
        let verdict = rehearsed.verdict;
        let [findings, sanitized] = [rehearsed.dlp, verdict.sanitized]
            .map(|all| all.iter().map(|it| it.0.into()).collect());
        Ok(Self {
            record: None,
            agent_id: Some(subject.caller.agent.clone()),
            action: subject.action.name().into(),
            resource: subject.resource.uid(),
            tool: Some(subject.tool.judged.clone()),
            decision: verdict.decision,
            enforced: true,
            reason: verdict.reason,
            policy_version: bench.rehearsal.policies.version().clone(),
            policy_ids: verdict.policy_ids,
            rules: in_order(rules),
            findings,
            sanitized,
            checks: verdict.checks,
            labels: subject.caller.labels.iter().cloned().collect(),
            chain: subject.caller.chain.clone(),
            shadow: verdict.shadow,
            candidate: None,
            notes: Vec::new(),
        })
    }

    /// An outcome stands for its call, and a summary for the refusal that it is like.
    pub async fn of_record(
        id: String,
        scene: &Scene,
        tally: &std::sync::Arc<Tallies>,
    ) -> Result<Self, Error> {
        let tally = tally.clone();
        let (line, mut recorded) = scene
            .with_logs(move |logs, _| {
                let mut seq = logs.number_of(&id).map_err(Error::Bad)?;
                for _ in 0..2 {
                    let line = tally.record(seq)?;
                    let joined = Joined { seq, kind: b"", lines: &[&line] };
                    let seen = joined.parse()?;
                    if seen.kind == "decision" {
                        let grounds = joined.grounds()?;
                        return Ok((line, Recorded { seen, grounds, captured: None }));
                    }
                    let like = serde_json::from_slice::<serde_json::Value>(&line).ok();
                    let like =
                        like.and_then(|it| crate::trace::number_in(it.get("like")?.as_str()?));
                    seq = seen.call.or(like).unwrap_or(seq);
                }
                Err(Error::Absent(format!(
                    "record {seq} is no decision; `aegis trace list` shows what it is"
                )))
            })
            .await?;
        let unreadable = |error| Error::Failed(format!("the record cannot be read: {error}"));
        let mut explanation: Self = serde_json::from_slice(&line).map_err(unreadable)?;
        explanation.record = Some(serde_json::from_slice(&line).map_err(unreadable)?);
        let policies = match scene.policies_of(&explanation.policy_version).await? {
            Ok(policies) => policies,
            Err(why) => {
                return Ok(Self {
                    notes: vec![format!("Its rules cannot be shown: {why}.")],
                    ..explanation
                });
            }
        };
        let Self { rules, notes, policy_ids, shadow, decision, .. } = &mut explanation;
        if by_policy(&recorded.seen.code, *decision).is_none()
            || recorded.seen.code == "unknown_tool"
        {
            notes.push("This was not decided by a policy.".into());
        } else if !recorded.seen.is_call() {
            notes.push(
                "Only the rules that its record names are shown, since its content is not kept."
                    .into(),
            );
        } else {
            recorded.captured = scene.captured(recorded.seen.seq).await?;
            match Again::new(policies.clone(), Some(policies.clone())).explain(&recorded) {
                Ok(all) => *rules = all,
                Err(why) => notes
                    .push(format!("Only the rules that its record names are shown, since {why}.")),
            }
        }
        let named = policy_ids.iter().chain(shadow.iter().flat_map(|it| &it.policy_ids));
        rules.extend(named.filter_map(|id| policies.ruling(id, Outcome::Matched)));
        Ok(Self { rules: in_order(std::mem::take(rules)), ..explanation })
    }
}

/// Each once, with those that matched first.
fn in_order(mut rules: Vec<Ruling>) -> Vec<Ruling> {
    let mut seen = std::collections::BTreeSet::new();
    rules.sort_by_key(|it| it.result);
    rules.retain(|it| seen.insert(it.id.clone()));
    rules
}
