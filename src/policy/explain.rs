//! The rules of a set as people are shown them, and what each of them makes of a call.

use std::collections::BTreeMap;
use std::sync::Arc;

use cedar_policy_core::ast::Context;
use serde::{Deserialize, Serialize};

use super::PolicySet;
use super::context::Builder;
use super::decide::{Question, evaluate};
use super::rule::{Rule, in_scope};
use crate::call::{Action, Name, Resource};
use crate::clock::Time;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Ruling {
    pub id: Name,
    /// `permit`, `deny`, `approval` or `sanitize`.
    pub effect: String,
    pub shadow: bool,
    pub result: Outcome,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub error: Option<String>,
    /// `FILE:LINE`.
    pub place: String,
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Outcome {
    Error,
    Matched,
    NotMatched,
}

/// Every rule whose scope takes the call in. It decides nothing.
pub fn explain(question: &Question<'_>, policies: &PolicySet, now: Time) -> Vec<Ruling> {
    let subject = question.subject;
    let slice = policies.slice(&subject.action, &subject.resource);
    let Some((slice, (principal, entities))) = slice.zip(policies.entities.of(&subject.caller))
    else {
        return Vec::new();
    };
    let mut builder = Builder::default();
    let context = Context::Value(Arc::new(builder.build(question, slice, &policies.checks, now)));
    let matches = evaluate(policies, &entities, slice, &principal, context, &builder.faults);
    let judged = |rule: &Rule| match matches.iter().find(|(other, _)| other.id == rule.id) {
        Some((_, Some(error))) => {
            Ruling { error: Some(error.clone()), ..rule.ruling(Outcome::Error) }
        }
        Some(_) => rule.ruling(Outcome::Matched),
        None => rule.ruling(Outcome::NotMatched),
    };
    let rules = policies.rules_of(slice);
    rules.filter(|rule| in_scope(&rule.principal, &principal, &entities)).map(judged).collect()
}

impl PolicySet {
    pub fn ids(&self) -> impl Iterator<Item = &Name> {
        self.rules.iter().map(|rule| &rule.id)
    }

    pub fn ruling(&self, id: &str, result: Outcome) -> Option<Ruling> {
        self.rules.iter().find(|rule| *rule.id == *id).map(|rule| rule.ruling(result))
    }

    /// The `permit`s whose scope takes this in.
    pub fn permits<'a>(
        &'a self,
        action: &Action,
        resource: &Resource,
    ) -> impl Iterator<Item = &'a Name> + use<'a> {
        let rules = self.slice(action, resource).into_iter().flat_map(|slice| self.rules_of(slice));
        rules.filter(|rule| !rule.forbids).map(|rule| &rule.id)
    }

    /// The enforced rules on what is no request of an agent, such as a reply or a handle, each in a
    /// form that changes with its meaning.
    pub fn beyond_requests(&self) -> BTreeMap<&Name, String> {
        let is_request =
            |it: &Action| matches!(it, Action::Tool(_)) || Action::ON_MEMORY.contains(it);
        let slices = self.slices.values().filter(|it| !is_request(&it.situation.action));
        let mut rules = BTreeMap::new();
        for rule in slices.flat_map(|slice| self.rules_of(slice)).filter(|rule| !rule.shadow) {
            rules.entry(&rule.id).or_insert_with(|| {
                format!("{} {:?} {}", rule.forbids, rule.sanitize, rule.policy.condition())
            });
        }
        rules
    }

    /// The rules that read this part of the context.
    pub fn reading<'a>(&'a self, field: &'a str) -> impl Iterator<Item = &'a Name> {
        self.rules.iter().filter(|rule| super::lint::reads_field(rule, field)).map(|rule| &rule.id)
    }
}

impl Rule {
    fn ruling(&self, result: Outcome) -> Ruling {
        let span = self.policy.loc().map(|it| it.start()..it.end()).unwrap_or_default();
        let effect = match (self.forbids, &self.approval, &self.sanitize) {
            (false, ..) => "permit",
            (_, Some(_), _) => "approval",
            (_, _, Some(_)) => "sanitize",
            _ => "deny",
        };
        Ruling {
            id: self.id.clone(),
            effect: effect.into(),
            shadow: self.shadow,
            result,
            error: None,
            place: self.source.locate(span.start),
            text: self.source.text().get(span).unwrap_or_default().into(),
        }
    }
}
