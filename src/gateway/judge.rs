//! Inspect, decide, sanitize, and decide again. Like `decide`, this is pure.

use std::collections::BTreeSet;

use crate::call::{Call, Code, Decision, Finding, Item, Kind, Refusal, Subject, Verdict};
use crate::clock::Time;
use crate::dlp::{self, Scanner};
use crate::policy::{PolicySet, Question, decide};

#[derive(Debug)]
pub(super) struct Judged {
    pub verdict: Verdict,
    /// The kinds in the call as it came.
    pub dlp: BTreeSet<Kind>,
    /// All of the call's items, if sanitizing changed any.
    pub sanitized: Option<Vec<Item>>,
}

pub(super) fn judge(call: &Call, scanner: &Scanner, policies: &PolicySet, now: Time) -> Judged {
    let (mut dlp, mut changed) = (BTreeSet::new(), Vec::new());
    let judge = Judge { subject: &call.subject, scanner, policies, now };
    let verdict = match &call.flaw {
        Some(flaw) => Verdict::refusing(flaw),
        None => {
            let verdicts = call.items.iter().enumerate().map(|(index, item)| {
                let (verdict, sanitized) = judge.item(item, &mut dlp);
                changed.extend(sanitized.map(|item| (index, item)));
                verdict
            });
            verdicts.reduce(Verdict::and).unwrap_or_else(|| judge.decide(&Item::default(), &[]))
        }
    };
    let sanitized = (!changed.is_empty() && verdict.decision != Decision::Deny).then(|| {
        let mut changed = changed.into_iter().peekable();
        let mut pick = |index, item: &Item| {
            changed.next_if(|(at, _)| *at == index).map_or_else(|| item.clone(), |(_, new)| new)
        };
        call.items.iter().enumerate().map(|(index, item)| pick(index, item)).collect()
    });
    Judged { verdict, dlp, sanitized }
}

struct Judge<'a> {
    subject: &'a Subject,
    scanner: &'a Scanner,
    policies: &'a PolicySet,
    now: Time,
}

impl Judge<'_> {
    fn item(&self, item: &Item, dlp: &mut BTreeSet<Kind>) -> (Verdict, Option<Item>) {
        let findings = self.inspect(item);
        dlp.extend(findings.iter().flatten().flat_map(Finding::kinds));
        let verdict = self.decide(item, &findings);
        if verdict.sanitized.is_empty() {
            return (verdict, None);
        }
        let redact = |(part, findings): (_, &Vec<_>)| {
            dlp::redact(part, findings, &verdict.sanitized)
                .map(|changed| changed.unwrap_or_else(|| part.clone()))
        };
        let Ok(parts) = item.parts.iter().zip(&findings).map(redact).collect() else {
            let refusal = Refusal::new(
                Code::CannotSanitize,
                "the content would not be well formed once sanitized",
            );
            return (
                Verdict { policy_ids: verdict.policy_ids, ..Verdict::refusing(&refusal) },
                None,
            );
        };
        let Item { key, unscanned, provenance, judged_as, .. } = item;
        let sanitized = Item {
            parts,
            key: key.clone(),
            unscanned: *unscanned,
            provenance: provenance.clone(),
            judged_as: judged_as.clone(),
        };
        // The tool will get the changed values, so the rules must hold for those too.
        let again = self.decide(&sanitized, &self.inspect(&sanitized));
        match again.decision {
            Decision::Allow | Decision::Sanitize => (verdict, Some(sanitized)),
            _ => (
                verdict
                    .and(Verdict { reason: format!("once sanitized: {}", again.reason), ..again }),
                Some(sanitized),
            ),
        }
    }

    fn inspect(&self, item: &Item) -> Vec<Vec<Finding>> {
        item.parts.iter().map(|part| self.scanner.scan(part)).collect()
    }

    fn decide(&self, item: &Item, findings: &[Vec<Finding>]) -> Verdict {
        let dlp = &findings.iter().flatten().flat_map(Finding::kinds).collect();
        let own = item.judged_as.clone().map(|(action, tool)| Subject {
            action,
            tool,
            ..self.subject.clone()
        });
        decide(
            &Question { subject: own.as_ref().unwrap_or(self.subject), item, dlp },
            self.policies,
            self.now,
        )
    }
}
