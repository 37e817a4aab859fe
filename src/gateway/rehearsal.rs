//! Judging a call that is not being made, by the same steps as one that is.

use std::collections::BTreeSet;

use super::inspect::Inspection;
use super::judge::{Judge, Judged};
use super::{Gateway, unblocking};
use crate::call::{Call, Decision, Item, Kind, Mode, Subject, Verdict};
use crate::clock::Time;
use crate::dlp::Scanner;
use crate::handles::{Mint, Values};
use crate::policy::PolicySet;
use crate::trace::Opinion;

/// It looks nothing up, so no handle is opened.
#[derive(Clone, Copy)]
pub struct Rehearsal<'a> {
    pub scanner: &'a Scanner,
    pub mint: &'a Mint,
    pub policies: &'a PolicySet,
}

pub struct Rehearsed {
    pub verdict: Verdict,
    pub dlp: BTreeSet<Kind>,
    /// The items, if they change.
    pub changed: Option<Vec<Item>>,
    /// The values of the handles in those.
    pub issued: Values,
}

impl Rehearsal<'_> {
    pub fn judge(self, call: &Call, now: Time) -> Rehearsed {
        let (Self { scanner, mint, policies }, subject) = (self, &call.subject);
        let lens = scanner.lens(Some((&subject.resource, &subject.tool.judged)));
        let judge = Judge { subject, lens, mint, policies, now };
        let Judged { verdict, dlp, changed, issued, .. } =
            judge.judge(call, &judge.inspect(call, false));
        Rehearsed { verdict, dlp, changed, issued }
    }
}

impl Gateway {
    pub fn rehearsal<'a>(&'a self, policies: &'a PolicySet) -> Rehearsal<'a> {
        Rehearsal { scanner: &self.scanner, mint: &self.vault.mint, policies }
    }

    /// The candidate sees the handles that the set in force has opened, which gave `verdict`.
    pub(super) fn second_opinion(
        &self,
        call: &Call,
        (inspection, verdict): (&Inspection, &Verdict),
        now: Time,
    ) -> Option<Box<Opinion>> {
        let candidate = self.candidate.load_full().filter(|_| inspection.flaw.is_none())?;
        let mut subject = Subject { mode: Mode::Shadow, ..call.subject.clone() };
        if !candidate.limits_read().is_empty() {
            std::sync::Arc::make_mut(&mut subject.caller).spent =
                self.limits.spent_as_known(candidate.limits_read(), &call.subject, now);
        }
        let judge = self.judge_of(&subject, &candidate, now);
        let Verdict { decision, policy_ids, sanitized, approval_groups, .. } =
            unblocking(&call.items, || judge.judge(call, inspection)).verdict;
        let does_the_same =
            (&sanitized, &approval_groups) == (&verdict.sanitized, &verdict.approval_groups);
        let differs =
            decision != verdict.decision || (decision != Decision::Deny && !does_the_same);
        let instead_of = differs.then_some(verdict.decision);
        Some(
            Opinion {
                policy_version: candidate.version().clone(),
                decision,
                policy_ids,
                instead_of,
            }
            .into(),
        )
    }
}
