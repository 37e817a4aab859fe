//! One request for approval, and who may decide it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::call::{ApprovalId, Code, Cost, Decision, Details, Label, Name, Refusal, Verdict};
use crate::clock::Time;
use crate::config::Role;
use crate::identity::Operator;
use crate::trace::{Approver, Claim, ClaimSort};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Approval {
    pub id: ApprovalId,
    /// A keyed hash of the agent, its end user, the action and the arguments.
    pub digest: String,
    pub agent_id: Name,
    pub action: Name,
    pub resource: String,
    /// Keyed hashes, as in records.
    pub session: Option<String>,
    pub user: Option<String>,
    pub labels: BTreeSet<Label>,
    pub chain: Vec<Name>,
    pub cost: Option<Cost>,
    pub reason: String,
    /// The `@approval` policies that asked for it.
    pub policy_ids: Vec<Name>,
    /// Each must approve. If there are none, any approver may.
    pub groups: BTreeSet<Name>,
    /// The start of the sanitized arguments.
    pub excerpt: String,
    pub excerpt_is_whole: bool,
    /// Some of the call could not be scanned, and is not shown.
    pub unscanned: bool,
    /// The kinds that are redacted, masked or hashed in what approvers see.
    pub hidden: Vec<Name>,
    /// Of the call as it is stored.
    pub bytes: usize,
    /// An earlier approval of the very same call, which was used.
    pub repeats: Option<ApprovalId>,
    pub created: Time,
    pub expires: Time,
    /// The id of the decision that asked for it.
    pub record: String,
    pub votes: Vec<Vote>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Vote {
    #[serde(flatten)]
    pub by: Approver,
    pub approved: bool,
    /// Those of the approval's groups that it is for.
    pub groups: BTreeSet<Name>,
    pub time: Time,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Denied,
    Approved,
    Pending,
    Used,
    Expired,
}

impl Status {
    pub fn name(self) -> &'static str {
        match self {
            Self::Denied => "denied",
            Self::Approved => "approved",
            Self::Pending => "pending",
            Self::Used => "used",
            Self::Expired => "expired",
        }
    }
}

impl Approval {
    pub fn status(&self, used: bool, now: Time) -> Status {
        match self.denial() {
            Some(_) => Status::Denied,
            None if used => Status::Used,
            None if self.expires <= now => Status::Expired,
            None if self.is_approved() => Status::Approved,
            None => Status::Pending,
        }
    }

    pub fn is_approved(&self) -> bool {
        !self.votes.is_empty() && self.denial().is_none() && self.awaited().next().is_none()
    }

    pub fn denial(&self) -> Option<&Vote> {
        self.votes.iter().find(|vote| !vote.approved)
    }

    /// The groups that have yet to approve.
    pub fn awaited(&self) -> impl Iterator<Item = &Name> {
        let has = |group| {
            self.votes.iter().any(|vote| vote.approved && vote.groups.contains::<Name>(group))
        };
        self.groups.iter().filter(move |group| !has(group))
    }

    /// An approval lifts only the rules that its approvers were told of.
    pub fn covers(&self, verdict: &Verdict) -> bool {
        verdict.decision != Decision::ApprovalNeeded
            || (verdict.approval_groups.is_subset(&self.groups)
                && verdict.policy_ids.iter().all(|id| self.policy_ids.contains(id)))
    }

    /// What became of it can be asked for as long again as it was valid.
    pub fn kept_until(&self) -> Time {
        self.expires.after(self.expires.since(self.created))
    }

    /// What a call takes by using it.
    pub fn claim(&self) -> Claim {
        Claim { sort: ClaimSort::Approval, key: self.id.to_string(), expires: self.kept_until() }
    }

    /// Whether it is this operator's business. An admin may deny or look into any, and may approve
    /// only as a member of its groups.
    pub fn admits(&self, operator: &Operator, to_approve: bool) -> Result<(), String> {
        let is_member = self.groups.is_empty() || !self.groups.is_disjoint(&operator.groups);
        if is_member || (operator.role == Role::Admin && !to_approve) {
            return Ok(());
        }
        let groups: Vec<_> = self.groups.iter().map(|group| format!("`{group}`")).collect();
        Err(format!("this approval is for members of {}", groups.join(" and ")))
    }

    /// What an approver should know besides the arguments, under headings. No agent wrote any of it.
    pub fn facts(&self) -> Vec<(&'static str, String)> {
        let list = |names: Vec<&str>| names.join(", ");
        let repeats =
            self.repeats.map(|id| format!("the very same call was approved as {id}, and sent"));
        let facts = [
            ("Agent", self.agent_id.to_string()),
            ("Action", format!("{} on {}", self.action, self.resource)),
            ("Reason", self.reason.clone()),
            ("End user", self.user.clone().unwrap_or_default()),
            ("Labels", list(self.labels.iter().map(|it| &**it).collect())),
            ("Delegated by", list(self.chain.iter().map(|it| &**it).collect())),
            ("Groups", list(self.groups.iter().map(|it| &**it).collect())),
            ("Cost", self.cost.map(|cost| cost.to_string()).unwrap_or_default()),
            ("Hidden until revealed", list(self.hidden.iter().map(|it| &**it).collect())),
            ("Repeat", repeats.unwrap_or_default()),
            (
                "Unscanned",
                if self.unscanned { "some of the content is not shown" } else { "" }.into(),
            ),
            ("Expires", format!("{:.19}Z", self.expires.to_string())),
            ("Id", self.id.to_string()),
        ];
        facts.into_iter().filter(|(_, text)| !text.is_empty()).collect()
    }

    /// Whether a message can show all that is being approved. An agent could push what matters out
    /// of the excerpt, or dress it up as a secret.
    pub fn fits_a_message(&self) -> bool {
        self.excerpt_is_whole && self.hidden.is_empty() && !self.unscanned
    }

    pub fn refusal(&self, code: Code, reason: String) -> Refusal {
        let refusal = Refusal { policy_ids: self.policy_ids.clone(), ..Refusal::new(code, reason) };
        refusal.with(Details { approval_id: Some(self.id), ..Details::default() })
    }
}
