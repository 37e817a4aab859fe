//! What the rules stopped in some time, and what they would have.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::Tallies;
use super::tally::{Count, HOUR, Key};
use crate::call::{Action, Decision, Mode, Name, Resource};
use crate::clock::Time;
use crate::gateway::Gateway;
use crate::incident::Error;
use crate::incident::records::by_policy;

/// Of the steps of a trend, about.
const MAX_STEPS: i64 = 48;
const EXAMPLES: usize = 3;

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Report {
    pub since: Time,
    pub until: Time,
    pub policy_version: Name,
    pub mode: Mode,
    pub totals: Totals,
    pub step_seconds: u64,
    pub trend: Vec<Step>,
    /// Each with the most would-blocks first.
    pub by_rule: Vec<Row>,
    pub by_agent: Vec<Row>,
    pub by_tool: Vec<Row>,
    pub never_fired: Vec<Name>,
    pub candidates: Vec<Trial>,
    pub agents: Vec<Name>,
    pub actions: BTreeSet<String>,
    pub caveats: Vec<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Totals {
    pub decisions: u64,
    /// These four were enforced.
    pub allow: u64,
    pub sanitize: u64,
    pub approval_needed: u64,
    pub deny: u64,
    pub shadowed: u64,
    pub would_block: u64,
    pub would_sanitize: u64,
    pub memory_writes: u64,
    pub memory_writes_sanitized: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Step {
    pub time: Time,
    pub decisions: u64,
    pub blocked: u64,
    pub would_block: u64,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Row {
    pub name: String,
    pub would_deny: u64,
    pub would_hold: u64,
    /// All of an agent's or a tool's, or those in which a rule matched.
    pub decisions: u64,
    pub trend: Vec<u64>,
    pub examples: BTreeSet<u64>,
}

/// One version of the candidate policies.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Trial {
    pub policy_version: Name,
    pub same: u64,
    pub changes: Vec<Change>,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Change {
    pub was: Decision,
    pub now: Decision,
    pub policy_ids: Vec<Name>,
    pub count: u64,
    pub examples: BTreeSet<u64>,
}

/// All of one key's counts.
#[derive(Default)]
struct Sum {
    steps: BTreeMap<usize, u64>,
    count: u64,
    examples: BTreeSet<u64>,
}

impl Report {
    pub fn of(
        tally: &Tallies,
        gateway: &Gateway,
        (since, until): (Time, Time),
    ) -> Result<Self, Error> {
        if since >= until {
            return Err(Error::Bad("`since` must be before `until`".into()));
        }
        let [first, last] = [since.micros(), until.micros() - 1].map(|it| it.div_euclid(HOUR));
        let hours = if last - first <= MAX_STEPS {
            1
        } else {
            24 * (1 + (last - first) / (24 * MAX_STEPS))
        };
        let (step_of, mut sums) = (
            |hour: i64| (hour.div_euclid(hours) - first.div_euclid(hours)) as usize,
            std::collections::HashMap::<Key, Sum>::new(),
        );
        let caveats = tally.counts((since, until), &mut |key, hour, Count { count, seqs }| {
            if !sums.contains_key(key) {
                sums.insert(key.clone(), Sum::default());
            }
            let Some(sum) = sums.get_mut(key) else { return };
            *sum.steps.entry(step_of(hour)).or_default() += count;
            sum.count += count;
            keep_newest(&mut sum.examples, seqs);
        })?;
        let time = |step| Time::from_micros((first.div_euclid(hours) + step as i64) * hours * HOUR);
        let policies = gateway.policies.load_full();
        let mut report = Self {
            since,
            until,
            policy_version: policies.version().clone(),
            mode: gateway.config.mode,
            step_seconds: hours.unsigned_abs() * 3600,
            trend: (0..=step_of(last))
                .map(|step| Step { time: time(step), ..Step::default() })
                .collect(),
            agents: gateway.config.agents.keys().cloned().collect(),
            caveats,
            ..Self::default()
        };
        let (mut tables, mut fired) =
            (<[BTreeMap<String, Row>; 3]>::default(), BTreeSet::<&str>::new());
        for (key, sum) in &sums {
            report.add(key, sum, &mut tables);
            fired.extend(rules_of(key));
            // Such a record names only the stricter rule, though some `permit` matched too.
            if let Some(Decision::Sanitize | Decision::ApprovalNeeded) =
                by_policy(&key.code, key.decision)
                && let Some((action, resource)) =
                    Action::named(&key.action).zip(Resource::of_uid(&key.resource))
            {
                fired.extend(policies.permits(&action, &resource).map(|id| &**id));
            }
        }
        report.never_fired = policies.ids().filter(|id| !fired.contains(&***id)).cloned().collect();
        [report.by_rule, report.by_agent, report.by_tool] = tables.map(|table| {
            let mut rows: Vec<_> = table
                .into_iter()
                .filter(|(_, it)| !it.trend.is_empty())
                .map(|(name, row)| Row { name, ..row })
                .collect();
            rows.sort_by_key(|it| std::cmp::Reverse(it.would_deny + it.would_hold));
            rows
        });
        report.candidates.sort_by(|a, b| a.policy_version.cmp(&b.policy_version));
        for trial in &mut report.candidates {
            trial.changes.sort_by(|a, b| (b.count, &a.examples).cmp(&(a.count, &b.examples)));
        }
        Ok(report)
    }

    fn add(
        &mut self,
        key: &Key,
        sum: &Sum,
        [rules, agents, tools]: &mut [BTreeMap<String, Row>; 3],
    ) {
        let (would, totals, count) = (key.would_block(), &mut self.totals, sum.count);
        let only = |holds: bool, count: u64| if holds { count } else { 0 };
        *match key.decision {
            _ if !key.is_enforced() => &mut totals.shadowed,
            Decision::Allow => &mut totals.allow,
            Decision::Sanitize => &mut totals.sanitize,
            Decision::ApprovalNeeded => &mut totals.approval_needed,
            Decision::Deny => &mut totals.deny,
        } += count;
        let (sanitizes, writes) = (key.decision == Decision::Sanitize, key.action == "write");
        let on_trial = key
            .shadow
            .as_ref()
            .is_some_and(|it| it.decision == Decision::Sanitize && key.decision == Decision::Allow);
        totals.decisions += count;
        totals.would_block += only(would.is_some(), count);
        totals.would_sanitize += only((sanitizes && !key.is_enforced()) || on_trial, count);
        totals.memory_writes += only(writes, count);
        totals.memory_writes_sanitized += only(writes && sanitizes && key.is_enforced(), count);
        for (step, count) in &sum.steps {
            let Some(step) = self.trend.get_mut(*step) else { continue };
            step.decisions += count;
            step.blocked +=
                only(key.is_enforced() && key.decision >= Decision::ApprovalNeeded, *count);
            step.would_block += only(would.is_some(), *count);
        }
        self.actions.insert(key.action.to_string());

        let (decision, behind) = would.unwrap_or((Decision::Allow, Vec::new()));
        let note = |table: &mut BTreeMap<String, Row>, name: &str, is_behind: bool| {
            let row = table.entry(name.into()).or_default();
            row.decisions += count;
            if is_behind {
                *if decision == Decision::Deny {
                    &mut row.would_deny
                } else {
                    &mut row.would_hold
                } += count;
                row.trend.resize(self.trend.len(), 0);
                sum.steps.iter().for_each(|(step, count)| {
                    row.trend.get_mut(*step).into_iter().for_each(|it| *it += count)
                });
                keep_newest(&mut row.examples, sum.examples.iter().copied());
            }
        };
        let named: BTreeSet<_> = rules_of(key).chain(behind.iter().map(|id| &**id)).collect();
        named.into_iter().for_each(|id| note(rules, id, behind.iter().any(|it| **it == *id)));
        note(agents, key.agent_id.as_deref().unwrap_or("(unknown)"), !behind.is_empty());
        note(tools, &tool_of(key), !behind.is_empty());
        self.add_opinion(key, sum);
    }

    fn add_opinion(&mut self, key: &Key, sum: &Sum) -> Option<()> {
        let (opinion, trials) = (key.candidate.as_ref()?, &mut self.candidates);
        if trials.iter().all(|it| it.policy_version != opinion.policy_version) {
            trials
                .push(Trial { policy_version: opinion.policy_version.clone(), ..Trial::default() });
        }
        let Trial { same, changes, .. } =
            trials.iter_mut().find(|it| it.policy_version == opinion.policy_version)?;
        let Some(was) = opinion.instead_of else {
            *same += sum.count;
            return None;
        };
        let is_own = |it: &Change| {
            (it.was, it.now, &it.policy_ids) == (was, opinion.decision, &opinion.policy_ids)
        };
        if !changes.iter().any(is_own) {
            changes.push(Change {
                was,
                now: opinion.decision,
                policy_ids: opinion.policy_ids.clone(),
                count: 0,
                examples: BTreeSet::new(),
            });
        }
        let change = changes.iter_mut().find(|it| is_own(it))?;
        change.count += sum.count;
        keep_newest(&mut change.examples, sum.examples.iter().copied());
        Some(())
    }
}

fn rules_of(key: &Key) -> impl Iterator<Item = &str> {
    let observed = key.shadow.iter().flat_map(|it| &it.policy_ids).map(|id| &**id);
    key.policy_ids.iter().map(|id| &**id).chain(observed)
}

/// Such as `pay.refund`, `web: GET /page` or `write profile`.
fn tool_of(Key { action, resource, tool, .. }: &Key) -> String {
    match (action.strip_suffix(".*").zip(tool.as_ref()), resource.split('"').nth(1)) {
        (Some((upstream, tool)), _) => format!("{upstream}: {tool}"),
        (_, Some(place)) if !action.contains('.') => format!("{action} {place}"),
        _ => action.to_string(),
    }
}

fn keep_newest(examples: &mut BTreeSet<u64>, more: impl IntoIterator<Item = u64>) {
    examples.extend(more);
    while examples.len() > EXAMPLES {
        examples.pop_first();
    }
}
