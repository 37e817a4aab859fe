//! `*.test.toml`: calls, and what the policies must make of them.

use std::collections::BTreeSet;
use std::ops::Range;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::typed::{Bench, Mistake, Prepared, Typed, known, mistake};
use crate::call::{Decision, Name};
use crate::policy::{Outcome, test_files};
use crate::source::{Problem, Source};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    /// For the cases that name none.
    agent: Option<Spanned<String>>,
    #[serde(default)]
    case: Vec<Spanned<Typed>>,
}

/// All the cases beside the config's policies.
#[derive(Default)]
pub struct Suite(pub(super) Vec<Case>);

pub(super) struct Case {
    file: String,
    place: String,
    pub typed: Typed,
    pub prepared: Prepared,
}

#[derive(Debug, Serialize)]
pub struct Tested {
    pub file: String,
    /// `FILE:LINE`.
    pub place: String,
    pub name: String,
    pub decision: Decision,
    pub policy_ids: Vec<Name>,
    pub reason: String,
    pub failure: Option<String>,
}

impl Suite {
    /// Gives every mistake, each with its line.
    pub fn load(bench: Bench<'_>) -> Result<Self, Vec<Problem>> {
        let (mut suite, mut problems, folder) =
            (Self::default(), Vec::new(), &bench.config.policies);
        let files =
            if folder.exists() { test_files(folder).map_err(|it| vec![it])? } else { Vec::new() };
        for (file, source) in files {
            let parsed = source.toml::<File>(&[]).and_then(|it| it.checked(bench, &source));
            let Ok(File { agent, case }) = parsed.map_err(|it| problems.push(it)) else { continue };
            let ends: Vec<_> = case
                .iter()
                .skip(1)
                .map(|it| it.span().start)
                .chain([source.text().len()])
                .collect();
            for ((number, case), end) in (1..).zip(case).zip(ends) {
                let (start, mut typed) = (case.span().start, case.into_inner());
                typed.agent = typed.agent.or(agent.clone().map(Spanned::into_inner));
                typed.name.get_or_insert_with(|| format!("case {number}"));
                let prepared = check(&typed, bench).and_then(|()| bench.prepare(&typed));
                match prepared.and_then(|it| check_fields(&it, bench).map(|()| it)) {
                    Ok(prepared) => suite.0.push(Case {
                        file: file.clone(),
                        place: source.locate(start),
                        typed,
                        prepared,
                    }),
                    Err(Mistake(key, problem)) => {
                        problems.push(problem.at(&source, line_of(key, start..end, &source)))
                    }
                }
            }
        }
        if problems.is_empty() { Ok(suite) } else { Err(problems) }
    }

    /// Also gives the policies that matched in no case.
    pub fn run(&self, bench: Bench<'_>) -> (Vec<Tested>, Vec<Name>) {
        let mut exercised = BTreeSet::new();
        let test = |Case { file, place, typed, prepared }: &Case| {
            let (rehearsed, rules) = bench.judge(prepared);
            let verdict = rehearsed.verdict;
            let erred = BTreeSet::from_iter(
                rules.iter().filter(|it| it.result == Outcome::Error).map(|it| it.id.clone()),
            );
            let matched =
                rules.into_iter().filter(|it| it.result != Outcome::NotMatched).map(|it| it.id);
            let matched: BTreeSet<_> = matched.chain(verdict.policy_ids.iter().cloned()).collect();
            let kinds = BTreeSet::from_iter(verdict.sanitized.iter().map(|kind| kind.0.to_owned()));
            let list = |all: Vec<&str>| if all.is_empty() { "none".into() } else { all.join(", ") };
            let failure = if let Some(wanted) = typed.expect.filter(|it| *it != verdict.decision) {
                Some(format!(
                    "expected {}, got {}: {}",
                    wanted.name(),
                    verdict.decision.name(),
                    verdict.reason
                ))
            } else if let Some(id) =
                typed.policies.iter().flatten().find(|id| !matched.contains(*id))
            {
                Some(format!(
                    "expected `{id}` to match; those that did: {}",
                    list(matched.iter().map(|it| &**it).collect())
                ))
            } else {
                let [wanted, got] = [typed.sanitized.as_ref().unwrap_or(&kinds), &kinds]
                    .map(|it| list(it.iter().map(String::as_str).collect()));
                (wanted != got)
                    .then(|| format!("expected these kinds to be replaced: {wanted}; got: {got}"))
            };
            exercised.extend(matched.difference(&erred).cloned());
            Tested {
                file: file.clone(),
                place: place.clone(),
                name: typed.name.clone().unwrap_or_default(),
                decision: verdict.decision,
                policy_ids: verdict.policy_ids,
                reason: verdict.reason,
                failure,
            }
        };
        let tested = self.0.iter().map(test).collect();
        (
            tested,
            bench.rehearsal.policies.ids().filter(|id| !exercised.contains(*id)).cloned().collect(),
        )
    }
}

impl File {
    fn checked(self, bench: Bench<'_>, source: &Source) -> Result<Self, Problem> {
        if let Some(agent) = &self.agent {
            bench
                .config
                .check_agent(agent.get_ref().trim())
                .map_err(|it| it.at(source, agent.span()))?;
        }
        Ok(self)
    }
}

/// A case that names what is not there would pass or fail for the wrong reason.
fn check(typed: &Typed, bench: Bench<'_>) -> Result<(), Mistake> {
    typed.expect.ok_or_else(|| {
        mistake("expect", "this case needs `expect`: allow, sanitize, approval_needed or deny")
    })?;
    let ids: Vec<_> = bench.rehearsal.policies.ids().map(|id| &**id).collect();
    typed
        .policies
        .iter()
        .flatten()
        .try_for_each(|id| known("policies", id, "a policy's id", ids.iter().copied()))?;
    let kinds = bench.config.dlp.kinds.keys().map(|kind| kind.0);
    typed
        .sanitized
        .iter()
        .flatten()
        .try_for_each(|it| known("sanitized", it, "a kind that is on", kinds.clone()))
}

/// An undeclared field is fine, unless it is like a declared one that the call lacks.
fn check_fields(Prepared { call, .. }: &Prepared, bench: Bench<'_>) -> Result<(), Mistake> {
    let tool = bench.rehearsal.policies.tool(&call.subject.action, &call.subject.resource);
    let declared = Vec::from_iter(tool.iter().flat_map(|it| it.input.fields()).map(|it| &*it.name));
    let members = call.items.iter().flat_map(|it| it.arguments()).flat_map(|it| it.root.members());
    let given = Vec::from_iter(members.filter_map(|(name, _)| Some(name.as_str()?.into_owned())));
    for name in given.iter().filter(|name| !declared.contains(&name.as_str())) {
        let mut lacking = declared.iter().filter(|it| given.iter().all(|name| name != *it));
        // Another letter case is what the gateway refuses, and a case may well test that.
        let is_like = |it: &&&str| {
            !it.eq_ignore_ascii_case(name) && it.len() > 3 && strsim::osa_distance(it, name) == 1
        };
        if let Some(meant) = lacking.find(is_like) {
            return Err(mistake(
                "input",
                format!("the tool has no field `{name}`; did you mean `{meant}`?"),
            ));
        }
    }
    Ok(())
}

/// The line of a case that sets `key`, or else its first.
fn line_of(key: &str, case: Range<usize>, source: &Source) -> Range<usize> {
    let text = source.text().get(case.clone()).unwrap_or_default();
    let mut lines = text.split_inclusive('\n').scan(case.start, |at, line| {
        *at += line.len();
        Some((*at - line.trim_start().len(), line.trim()))
    });
    let first = lines.next().unwrap_or_default();
    let sets = |line: &str| {
        let line = line.strip_prefix("[case.").unwrap_or(line);
        line.strip_prefix(key).is_some_and(|rest| rest.trim_start().starts_with(['=', '.', ']']))
    };
    let (start, line) = lines.find(|(_, line)| sets(line)).unwrap_or(first);
    start..start + line.len()
}
