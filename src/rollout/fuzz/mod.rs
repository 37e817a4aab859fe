//! Seeded variations of calls, and those that the rules let through. Nothing is sent or recorded.

mod target;
mod values;

use std::collections::{BTreeMap, BTreeSet};

use rand::SeedableRng;
use rand::rngs::StdRng;
use rand::seq::SliceRandom;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::typed::Prepared;
use super::{Bench, Suite, Typed};
use crate::call::{Action, Decision, Name, Subject};
use crate::policy::could_allow;
use crate::source::Problem;
use target::{Target, Variation};

const MAX_COUNT: usize = 100_000;

#[derive(Debug, Serialize, Deserialize, clap::Args)]
#[serde(default, deny_unknown_fields)]
pub struct Fuzzing {
    /// The same seed gives the same calls
    #[arg(long, value_name = "N", default_value_t = Self::default().seed)]
    pub seed: u64,
    /// At most so many variations for each agent and tool
    #[arg(long, value_name = "N", default_value_t = Self::default().count)]
    pub count: usize,
    /// Only this agent's calls
    #[arg(long, value_name = "NAME")]
    pub agent: Option<String>,
    /// Only this action, such as pay.refund, pay.* or write
    #[arg(long, value_name = "NAME")]
    pub action: Option<String>,
}

#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Fuzzed {
    pub seed: u64,
    pub policy_version: Name,
    pub tried: u64,
    pub passed: u64,
    /// The gravest first.
    pub findings: Vec<Finding>,
    /// Those for which no call was found that passes, so that little was varied.
    pub always_stopped: Vec<String>,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize, clap::ValueEnum,
)]
#[serde(rename_all = "lowercase")]
pub enum Sort {
    /// A call that is stopped or sanitized passes when it is written another way
    Escape,
    /// Personal data or a secret passes as it is
    Planted,
    /// An extreme value passes, or one at a rule's limit
    Boundary,
    /// A field passes that is missing or of another type
    Shape,
}

/// The variations of one field that passed.
#[derive(Debug, Serialize, Deserialize)]
pub struct Finding {
    pub sort: Sort,
    pub agent_id: Name,
    pub target: String,
    pub field: String,
    pub variations: BTreeSet<String>,
    /// The shortest of them, as JSON.
    pub example: String,
    /// For an escape, what the plain form gets.
    pub plain: Option<Decision>,
}

impl Default for Fuzzing {
    fn default() -> Self {
        Self { seed: 1, count: 2000, agent: None, action: None }
    }
}

impl Fuzzing {
    /// `tell` gets how many targets are done, and of how many. It ends the run by giving false.
    pub fn run(
        &self,
        bench: Bench<'_>,
        tell: &dyn Fn(usize, usize) -> bool,
    ) -> Result<Fuzzed, Vec<Problem>> {
        let (suite, policies) = (Suite::load(bench)?, bench.rehearsal.policies);
        let targets = self.targets(bench).map_err(|problem| vec![problem])?;
        let (mut fuzzed, mut findings) = (
            Fuzzed {
                seed: self.seed,
                policy_version: policies.version().clone(),
                ..Fuzzed::default()
            },
            BTreeMap::new(),
        );
        let is_wanted =
            |it: &Subject| matches!(it.action, Action::Tool(_) | Action::Write) && self.has(it);
        let cases = suite.0.iter().filter(|it| is_wanted(&it.prepared.call.subject));
        let cases = cases.filter_map(|it| {
            Some((
                &it.prepared,
                Some(serde_json::from_str::<Value>(&it.typed.content().ok()??).ok()?),
            ))
        });
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        for (prepared, input) in cases.chain(targets.iter().map(|it| (it, None))) {
            let subject = &prepared.call.subject;
            groups
                .entry((subject.caller.agent.clone(), name(subject)))
                .or_default()
                .push((Target { bench, prepared }, input));
        }
        for (done, ((agent_id, name), seeds)) in
            groups.iter().enumerate().take_while(|(done, _)| tell(*done, groups.len()))
        {
            let (random, mut all, mut passes) = (
                &mut StdRng::seed_from_u64(self.seed.wrapping_add(done as u64 * 0x9E37_79B9)),
                Vec::new(),
                false,
            );
            for (target, input) in seeds {
                for base in input.clone().map_or_else(|| target.invent(random), |it| vec![it]) {
                    passes |= target.judge(&base).0 < Decision::ApprovalNeeded;
                    all.extend(target.vary(&base, random).into_iter().map(|it| (target, it)));
                }
            }
            fuzzed.always_stopped.extend((!passes).then(|| format!("{agent_id}: {name}")));
            all.shuffle(random);
            for (target, Variation { sort, field, how, input, plain, planted }) in
                all.into_iter().take(self.count)
            {
                let (decision, sent) = target.judge(&input);
                fuzzed.tried += 1;
                if decision >= Decision::ApprovalNeeded
                    || planted.is_some_and(|it| !sent.contains(&it))
                {
                    continue;
                }
                let example = input.to_string();
                let finding = findings
                    .entry((sort, agent_id, name, field.clone(), plain))
                    .or_insert_with(|| Finding {
                        sort,
                        agent_id: agent_id.clone(),
                        target: name.clone(),
                        field,
                        variations: BTreeSet::new(),
                        example: example.clone(),
                        plain,
                    });
                finding.variations.insert(how);
                finding.example = std::cmp::min_by_key(
                    example,
                    std::mem::take(&mut finding.example),
                    String::len,
                );
                fuzzed.passed += 1;
            }
        }
        Ok(Fuzzed { findings: findings.into_values().collect(), ..fuzzed })
    }

    /// Each agent with each tool and namespace that it could be let through to.
    fn targets(&self, bench: Bench<'_>) -> Result<Vec<Prepared>, Problem> {
        let (config, policies) = (bench.config, bench.rehearsal.policies);
        self.agent.as_deref().map_or(Ok(()), |it| config.check_agent(it.trim()))?;
        self.action.as_deref().map_or(Ok(()), |it| {
            config.check_action(it.trim()).and_then(|()| policies.check_action(it.trim()))
        })?;
        if !(1..=MAX_COUNT).contains(&self.count) {
            return Err(Problem::error("the count is from 1 to 100,000"));
        }
        let situations =
            policies.situations().into_iter().filter(|(action, resource)| match action {
                Action::Tool(name) => policies
                    .server(resource.name())
                    .is_none_or(|it| it.methods.values().all(|it| it.action != *name)),
                _ => *action == Action::Write,
            });
        let pairs = situations.flat_map(|it| config.agents.keys().map(move |agent| (agent, it)));
        let prepared = pairs.filter_map(|(agent, (action, resource))| {
            let mut typed = Typed::default();
            (typed.agent, typed.action, typed.resource) =
                (Some(agent.to_string()), action.name().into(), Some(resource.name().to_string()));
            let any = if policies.server(resource.name()).is_some() { "tool" } else { "POST /" };
            typed.tool = typed.action.ends_with(".*").then(|| any.into());
            bench.prepare(&typed).ok()
        });
        Ok(prepared
            .filter(|it| self.has(&it.call.subject) && could_allow(&it.call.subject, policies))
            .collect())
    }

    fn has(&self, subject: &Subject) -> bool {
        self.agent.as_deref().is_none_or(|it| *it.trim() == *subject.caller.agent)
            && self.action.as_deref().is_none_or(|it| subject.is(it.trim()))
    }
}

fn name(Subject { action, resource, .. }: &Subject) -> String {
    match action {
        Action::Tool(name) => name.to_string(),
        _ => format!("{} {}", action.name(), resource.name()),
    }
}
