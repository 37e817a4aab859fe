//! The decision function. It does no I/O and reads no clock.
//!
//! Each policy is evaluated by itself. Cedar's own authorizer skips a `forbid` that errors, and
//! does not say whether a `permit` matched beside a `forbid`; both would let calls through.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use cedar_policy_core::ast::{
    Context, EntityUID, EntityUIDEntry, Expr, ExprKind, Literal, Request, SlotEnv, UnaryOp,
    ValueKind,
};
use cedar_policy_core::entities::Entities;
use cedar_policy_core::evaluator::{EvaluationError, Evaluator};
use cedar_policy_core::extensions::Extensions;

use super::context::{Builder, Fault};
use super::rule::{Rule, in_scope};
use super::{PolicySet, Slice, reads};
use crate::call::{
    Action, Code, Decision, Item, Kind, Name, Observed, RuleError, Subject, Verdict,
};
use crate::clock::Time;

/// Up to this many numbers are judged in every mix of rounded down and up. More are judged all
/// down and all up.
const MIXED_ROUNDINGS: u32 = 4;

/// One item of a call, with the kinds that DLP found in it.
#[derive(Debug)]
pub struct Question<'a> {
    pub subject: &'a Subject,
    pub item: &'a Item,
    pub dlp: &'a BTreeSet<Kind>,
    pub opening: Option<Opening<'a>>,
}

/// For `reveal`, the handle that is asked about.
#[derive(Clone, Copy, Debug)]
pub struct Opening<'a> {
    pub kind: &'a str,
    pub path: &'a str,
    /// The results of checks on this item, where an earlier question has given them.
    pub checks: &'a BTreeMap<Name, Option<bool>>,
}

pub fn decide(question: &Question<'_>, policies: &PolicySet, now: Time) -> Verdict {
    let Subject { action, resource, caller, .. } = question.subject;
    let slice = policies.slice(action, resource);
    let Some((slice, (principal, entities))) = slice.zip(policies.entities.of(caller)) else {
        return apply_table(question, &Matches::default(), false);
    };
    let judge = |round_up| {
        let mut builder = Builder::rounding(round_up);
        let context =
            Context::Value(Arc::new(builder.build(question, slice, &policies.checks, now)));
        let matches = evaluate(policies, &entities, slice, &principal, context, &builder.faults);
        (Verdict { checks: builder.checks, ..conclude(question, &matches) }, builder.inexact)
    };
    let (rounded_down, inexact) = judge(0);
    let others =
        if inexact <= MIXED_ROUNDINGS { 1..=(1 << inexact) - 1 } else { u64::MAX..=u64::MAX };
    others.fold(rounded_down, |verdict, round_up| verdict.and(judge(round_up).0))
}

/// The same for what an agent sends, which may be a filter.
pub fn decide_request(question: &Question<'_>, policies: &PolicySet, now: Time) -> Verdict {
    let is_filter = matches!(question.subject.action, Action::Read | Action::Delete);
    let sanitized =
        (is_filter && !question.dlp.is_empty()).then(|| as_if_written(question, policies, now));
    sanitized.flatten().into_iter().fold(decide(question, policies, now), Verdict::and)
}

/// The sanitizing that a `write` of this content would get, permitted or not. A filter has to get
/// the same, or it would not match what was stored.
fn as_if_written(question: &Question<'_>, policies: &PolicySet, now: Time) -> Option<Verdict> {
    let subject = &Subject { action: Action::Write, ..question.subject.clone() };
    let slice = policies.slice(&subject.action, &subject.resource)?;
    let ((principal, entities), mut builder) =
        (policies.entities.of(&subject.caller)?, Builder::default());
    let context = builder.build(&Question { subject, ..*question }, slice, &policies.checks, now);
    let context = Context::Value(Arc::new(context));
    let mut matches = evaluate(policies, &entities, slice, &principal, context, &builder.faults);
    matches.retain(|(rule, error)| {
        rule.sanitize.is_some() && rule.approval.is_none() && error.is_none()
    });
    // What needs no `permit` is judged by those rules alone.
    let subject = &Subject { action: Action::Receive, ..subject.clone() };
    Some(apply_table(&Question { subject, ..*question }, &matches, false))
        .filter(|verdict| verdict.decision == Decision::Sanitize)
}

/// False when the subject is denied whatever its content, its session and the time.
pub fn could_allow(subject: &Subject, policies: &PolicySet) -> bool {
    let slice = policies.slice(&subject.action, &subject.resource);
    let Some((slice, (principal, entities))) = slice.zip(policies.entities.of(&subject.caller))
    else {
        return false;
    };
    let known = Context::Value(Arc::new([("tool".into(), (*subject.tool.judged).into())].into()));
    let evaluator = evaluator(&entities, slice, &principal, known);
    let leaf = &mut |expr: &Expr, _| match reads::of(expr).iter().all(|read| read.path == ["tool"])
    {
        true => holds(expr, &evaluator, &[]).ok(),
        false => None,
    };
    let mut permitted = !subject.action.needs_permit();
    for rule in policies.rules_of(slice) {
        if rule.shadow || !in_scope(&rule.principal, &principal, &entities) {
            continue;
        }
        match rule
            .policy
            .non_scope_constraints()
            .map_or(Some(true), |condition| reads::settle(condition, None, leaf))
        {
            Some(true) if rule.forbids && !rule.is_liftable(&subject.action) => return false,
            matches => permitted |= !rule.forbids && matches != Some(false),
        }
    }
    permitted
}

/// The rules that matched, and those that could not be evaluated, with the reason.
pub(super) type Matches<'a> = Vec<(&'a Rule, Option<String>)>;

pub(super) fn evaluate<'a>(
    policies: &'a PolicySet,
    entities: &Entities,
    slice: &'a Slice,
    principal: &Arc<EntityUID>,
    context: Context,
    faults: &[Fault],
) -> Matches<'a> {
    let evaluator = evaluator(entities, slice, principal, context);
    let judge = |rule: &'a Rule| match rule
        .policy
        .non_scope_constraints()
        .map(|c| holds(c, &evaluator, faults))
    {
        None | Some(Ok(true)) => Some((rule, None)),
        Some(Ok(false)) => None,
        Some(Err(error)) => Some((rule, Some(error))),
    };
    policies
        .rules_of(slice)
        .filter(|rule| in_scope(&rule.principal, principal, entities))
        .filter_map(judge)
        .collect()
}

fn evaluator<'a>(
    entities: &'a Entities,
    slice: &Slice,
    principal: &Arc<EntityUID>,
    context: Context,
) -> Evaluator<'a> {
    let [agent, action, resource] =
        [principal, &slice.situation.action_uid, &slice.situation.resource_uid]
            .map(|uid| EntityUIDEntry::Known { euid: uid.clone(), loc: None });
    let request = Request::new_unchecked(agent, action, resource, Some(context));
    Evaluator::new(request, entities, Extensions::all_available())
}

/// Evaluates a condition. Reaching a faulty field is an error, even with `has`, which Cedar would
/// answer with false. A branch that is not taken reads nothing.
fn holds(expr: &Expr, evaluator: &Evaluator<'_>, faults: &[Fault]) -> Result<bool, String> {
    if !faults.is_empty() {
        let holds = |expr| holds(expr, evaluator, faults);
        match expr.expr_kind() {
            ExprKind::And { left, right } => return Ok(holds(left)? && holds(right)?),
            ExprKind::Or { left, right } => return Ok(holds(left)? || holds(right)?),
            ExprKind::UnaryApp { op: UnaryOp::Not, arg } => return Ok(!holds(arg)?),
            ExprKind::If { test_expr, then_expr, else_expr } => {
                return holds(if holds(test_expr)? { then_expr } else { else_expr });
            }
            _ => {}
        }
        let reads = reads::of(expr);
        if let Some(fault) =
            faults.iter().find(|fault| reads.iter().any(|read| read.touches(&fault.path)))
        {
            return Err(fault.message.clone());
        }
    }
    // Cedar's own messages quote values, which are content.
    match evaluator.interpret(expr, &SlotEnv::new()).map(|value| value.value) {
        Ok(ValueKind::Lit(Literal::Bool(result))) => Ok(result),
        Err(EvaluationError::IntegerOverflow(_)) => Err("an integer overflowed".into()),
        _ => Err("an expression could not be evaluated".into()),
    }
}

fn conclude(question: &Question<'_>, matches: &Matches<'_>) -> Verdict {
    let mut verdict = apply_table(question, matches, false);
    let observed: Vec<_> =
        matches.iter().filter(|(rule, _)| rule.shadow).map(|(rule, _)| rule.id.clone()).collect();
    if !observed.is_empty() {
        let decision = apply_table(question, matches, true).decision;
        verdict.shadow = Some(Observed { decision, policy_ids: observed });
    }
    let errors = matches.iter().filter_map(|(rule, error)| Some((rule.id.clone(), error.clone()?)));
    verdict.policy_errors =
        errors.map(|(policy_id, error)| RuleError { policy_id, error }).collect();
    verdict
}

/// The decision table, from its first row down.
fn apply_table(question: &Question<'_>, matches: &Matches<'_>, with_shadow: bool) -> Verdict {
    let action = &question.subject.action;
    let rules = || matches.iter().filter(|(rule, _)| with_shadow || !rule.shadow);
    let matching = |test: &dyn Fn(&Rule) -> bool| -> Vec<&Rule> {
        rules()
            .filter(|(rule, error)| error.is_none() && test(rule))
            .map(|(rule, _)| *rule)
            .collect()
    };

    let denying = || {
        rules()
            .filter(|(rule, error)| rule.forbids && (error.is_some() || !rule.is_liftable(action)))
    };
    if let Some((rule, error)) = denying().next() {
        let (code, reason) = match error {
            Some(error) => {
                (Code::PolicyError, format!("policy `{}` cannot be applied: {error}", rule.id))
            }
            None => (Code::Forbidden, reason(rule, "denied")),
        };
        return Verdict::new(
            Decision::Deny,
            code,
            reason,
            denying().map(|(rule, _)| rule.id.clone()).collect(),
        );
    }
    let permits = matching(&|rule| !rule.forbids);
    if permits.is_empty() && action.needs_permit() {
        let Subject { caller, resource, .. } = question.subject;
        let mut reason = format!(
            "no policy permits `{}` to do `{}` on `{}`",
            caller.agent,
            action.name(),
            resource.name()
        );
        if let Some((rule, Some(error))) = rules().find(|(_, error)| error.is_some()) {
            reason = format!("{reason}; policy `{}` cannot be applied: {error}", rule.id);
        }
        return Verdict::new(Decision::Deny, Code::NotPermitted, reason, Vec::new());
    }

    let approvals = matching(&|rule| rule.approval.is_some());
    let sanitizers = matching(&|rule| {
        rule.sanitize.as_ref().is_some_and(|kinds| !kinds.is_disjoint(question.dlp))
    });
    let mut verdict = match (approvals.first(), sanitizers.first(), permits.first()) {
        (Some(rule), ..) => Verdict::new(
            Decision::ApprovalNeeded,
            Code::ApprovalNeeded,
            reason(rule, "approval is required"),
            ids(&approvals),
        ),
        (_, Some(rule), _) => Verdict::new(
            Decision::Sanitize,
            Code::Sanitized,
            reason(rule, "sanitized"),
            ids(&sanitizers),
        ),
        (_, _, permit) => {
            let reason = permit
                .map_or_else(|| "no policy forbids it".into(), |rule| reason(rule, "permitted"));
            Verdict::new(Decision::Allow, Code::Permitted, reason, ids(&permits))
        }
    };
    verdict.approval_groups =
        approvals.iter().flat_map(|rule| rule.approval.iter().flatten().cloned()).collect();
    let kinds = sanitizers.iter().flat_map(|rule| rule.sanitize.iter().flatten().copied());
    verdict.sanitized = kinds.filter(|kind| question.dlp.contains(kind)).collect();
    verdict
}

fn reason(rule: &Rule, what: &str) -> String {
    rule.reason.clone().unwrap_or_else(|| [what, " by policy `", &rule.id, "`"].concat())
}

fn ids(rules: &[&Rule]) -> Vec<Name> {
    rules.iter().map(|rule| rule.id.clone()).collect()
}
