//! Rules that can never apply. What is said here is sure; a rule that passes may still be idle.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use cedar_policy_core::ast::{ActionConstraint, Expr, PrincipalOrResourceConstraint as Scope};
use rustc_hash::FxHashMap;

use super::Slice;
use super::bounds::{Bound, Comparison};
use super::reads::settle;
use super::rule::Rule;
use super::schema::Situation;
use crate::call::{Action, Resource};
use crate::source::Problem;

/// A condition with more mixes of values than this is taken to hold for some.
const MAX_MIXES: usize = 512;

/// `situations` are those that the rule's scope takes in.
pub(super) fn applies(
    rule: &Rule,
    situations: &[&Situation],
    (rules, slices): (&[Rule], &FxHashMap<(Action, Resource), Slice>),
) -> Option<Problem> {
    let overruled_in = |it: &Situation| {
        let others = &slices.get(&(it.action.clone(), it.resource.clone()))?.rules;
        others.iter().filter_map(|index| rules.get(*index)).find(|other| {
            (other.forbids && !other.shadow && !other.is_liftable(&it.action))
                && (other.principal == Scope::Any || other.principal == rule.principal)
                && other
                    .policy
                    .non_scope_constraints()
                    .is_none_or(|it| settle(it, None, &mut |_, _| None) == Some(true))
        })
    };
    let why = if situations.is_empty() {
        // A rule for every tool of a config that has none yet is no mistake.
        let names_actions = match rule.policy.action_constraint() {
            ActionConstraint::Any => false,
            ActionConstraint::Eq(_) => true,
            ActionConstraint::In(all) => all.iter().any(|it| it.eid().as_ref() != "call"),
        };
        let is_reply =
            rule.policy.action_constraint().iter_euids().any(|it| it.eid().as_ref() == "receive");
        match names_actions && matches!(rule.resource, Scope::Eq(_) | Scope::In(_)) {
            _ if is_reply && !rule.forbids => "a reply needs no `permit`".to_owned(),
            true => "its action is never done to its resource".into(),
            false => return None,
        }
    } else if !can_hold(&rule.policy.condition()) {
        let rest = if rule.forbids {
            ", so it denies only a call that it cannot be applied to"
        } else {
            ""
        };
        format!("its conditions contradict each other{rest}")
    } else if !rule.forbids
        && let Some(all) = situations.iter().map(|it| overruled_in(it)).collect::<Option<Vec<_>>>()
    {
        format!("`{}` always denies what it permits", all.first()?.id)
    } else {
        return None;
    };
    Some(rule.error(None, format!("`{}` can never apply: {why}", rule.id)).into_warning())
}

/// Tries each value at and beside the literals that it is compared with, and any other part of the
/// condition both ways.
fn can_hold(condition: &Expr) -> bool {
    let (mut values, mut others) = (BTreeMap::<_, BTreeSet<_>>::new(), BTreeSet::new());
    let mut leaves = HashMap::new();
    settle(condition, None, &mut |leaf, _| {
        let part = Comparison::of(leaf).ok_or_else(|| leaf.to_string());
        match &part {
            Ok(it) => {
                values.entry(it.path.clone()).or_default().extend(it.bounds.iter().flat_map(around))
            }
            Err(text) => drop(others.insert(text.clone())),
        }
        leaves.insert(std::ptr::from_ref(leaf), part);
        None
    });
    let sizes = values.values().map(|it| it.len().max(1)).chain(others.iter().map(|_| 2));
    let mixes = sizes.fold(1, usize::saturating_mul);
    mixes > MAX_MIXES
        || (0..mixes).any(|mut mix| {
            let mut digit = |base: usize| {
                let own = mix % base.max(1);
                mix /= base.max(1);
                own
            };
            let chosen = BTreeMap::from_iter(
                values.iter().map(|(path, all)| (path, all.iter().nth(digit(all.len())))),
            );
            let truths = BTreeMap::from_iter(others.iter().map(|text| (text, digit(2) == 1)));
            let leaf = &mut |leaf: &Expr, _| match leaves.get(&std::ptr::from_ref(leaf))? {
                Ok(it) => Some(chosen.get(&it.path)?.is_some_and(|value| it.holds(value))),
                Err(text) => truths.get(text).copied(),
            };
            settle(condition, None, leaf) != Some(false)
        })
}

fn around(bound: &Bound) -> Vec<Bound> {
    match bound {
        Bound::Number(number) => (number - 1..=number + 1).map(Bound::Number).collect(),
        Bound::Text(_) => vec![bound.clone(), Bound::Text("\0".into())],
    }
}
