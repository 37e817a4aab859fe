//! The answer of the policies to one call.

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};

use super::{Code, Kind, Name, Refusal};

/// Ordered from the mildest to the strictest.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Decision {
    Allow,
    Sanitize,
    ApprovalNeeded,
    Deny,
}

impl Decision {
    pub const ALL: [Self; 4] = [Self::Allow, Self::Sanitize, Self::ApprovalNeeded, Self::Deny];

    pub fn name(self) -> &'static str {
        match self {
            Self::Allow => "allow",
            Self::Sanitize => "sanitize",
            Self::ApprovalNeeded => "approval_needed",
            Self::Deny => "deny",
        }
    }
}

/// A decision with its grounds. Its fields are those of the trace record.
#[derive(Clone, Debug, Serialize)]
pub struct Verdict {
    pub decision: Decision,
    pub code: Code,
    pub reason: String,
    /// The policies that led to the decision.
    pub policy_ids: Vec<Name>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub policy_errors: Vec<RuleError>,
    /// The kinds to replace.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub sanitized: BTreeSet<Kind>,
    /// The groups that must each approve.
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub approval_groups: BTreeSet<Name>,
    /// The checks that the applicable policies read. `None` means that a value did not fit.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub checks: BTreeMap<Name, Option<bool>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub shadow: Option<Observed>,
}

/// The `@shadow` policies that matched, and the decision had they been enforced.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Observed {
    pub decision: Decision,
    pub policy_ids: Vec<Name>,
}

/// A policy that could not be evaluated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct RuleError {
    pub policy_id: Name,
    pub error: String,
}

impl Verdict {
    pub fn new(decision: Decision, code: Code, reason: String, policy_ids: Vec<Name>) -> Self {
        Self {
            decision,
            code,
            reason,
            policy_ids,
            policy_errors: Vec::new(),
            sanitized: BTreeSet::new(),
            approval_groups: BTreeSet::new(),
            checks: BTreeMap::new(),
            shadow: None,
        }
    }

    /// The denial of a call that never reached the policies.
    pub fn refusing(refusal: &Refusal) -> Self {
        Self::new(Decision::Deny, refusal.code, refusal.reason.clone(), Vec::new())
    }

    /// Joins the verdicts on two items, or on two readings of one. The stricter gives the reason.
    pub fn and(self, other: Self) -> Self {
        let (mut kept, lesser) =
            if other.decision > self.decision { (other, self) } else { (self, other) };
        if lesser.decision == kept.decision {
            unite(&mut kept.policy_ids, lesser.policy_ids);
        }
        unite(&mut kept.policy_errors, lesser.policy_errors);
        if kept.decision != Decision::Deny {
            kept.sanitized.extend(lesser.sanitized);
            kept.approval_groups.extend(lesser.approval_groups);
        }
        for (name, result) in lesser.checks {
            kept.checks.entry(name).or_insert(result);
        }
        if let Some(also) = lesser.shadow {
            let decision = kept.decision.max(also.decision);
            let shadow = kept.shadow.get_or_insert(Observed { decision, policy_ids: Vec::new() });
            shadow.decision = shadow.decision.max(decision);
            unite(&mut shadow.policy_ids, also.policy_ids);
        }
        kept
    }
}

fn unite<T: PartialEq>(into: &mut Vec<T>, more: Vec<T>) {
    for value in more {
        if !into.contains(&value) {
            into.push(value);
        }
    }
}
