//! Memory items within a call: each is judged on its way back, and those that are given mark the
//! session.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::Exchange;
use crate::call::{
    Action, Author, Decision, Item, Kind, Label, Mode, Part, Provenance, Refusal, Resource,
};
use crate::clock::Time;
use crate::dlp::Spelling;
use crate::gateway::{Arrival, prepare};
use crate::handles::Values;
use crate::session::Marks;
use crate::trace::{DecisionRecord, DeliveryRecord, Version, Versions};

/// What must be durable before the reply leaves. One sync then covers all of its items.
#[derive(Debug, Default)]
pub(super) struct Owed {
    labels: BTreeSet<Label>,
    versions: Vec<Version>,
    issued: Values,
    handles: BTreeSet<String>,
}

impl Exchange {
    /// Gives the item as the agent may have it.
    pub fn receive_stored(&mut self, item: Item) -> Result<Item, Refusal> {
        self.unless_shadow(self.gateway.containments.check(&item))?;
        let (inspection, mut issued, changed) =
            self.judge_now(Action::Receive, self.subject.tool.clone(), item.clone())?;
        if !(issued.is_empty() && inspection.handles.is_empty()) {
            let owed = self.owed.get_or_insert_default();
            owed.issued.append(&mut issued);
            owed.handles.extend(inspection.handles);
        }
        Ok(changed.unwrap_or(item))
    }

    /// Notes that a version is in the reply.
    pub fn give(&mut self, version: Version, provenance: &Provenance) {
        self.gain(provenance.labels.iter().cloned());
        if !self.request.versions.read.contains(&version) {
            self.owed.get_or_insert_default().versions.push(version);
        }
    }

    /// Notes that the reply goes on without one of its items.
    pub fn leave_out(&mut self) {
        self.outcome.withheld += 1;
        if self.subject.mode == Mode::Enforce {
            self.decision = Decision::Sanitize;
        }
    }

    pub fn gain(&mut self, labels: impl IntoIterator<Item = Label>) {
        for label in labels {
            self.owed.get_or_insert_default().labels.insert(label);
        }
    }

    pub(super) async fn pay(&mut self, owed: Owed) -> Result<(), Refusal> {
        let Owed { labels, versions, issued, handles } = owed;
        let (gateway, caller, receipt) = (&self.gateway, &self.subject.caller, &self.receipt);
        let marks = Marks { labels, ..Marks::default() };
        let marked = async {
            let Some(session) = self.request.session.as_ref().filter(|_| !marks.labels.is_empty())
            else {
                return Ok(());
            };
            if caller.session.is_none() && self.policies.reads_labels() {
                gateway.sessions.warn_of_standing(&caller.agent);
            }
            Ok(gateway.sessions.mark(session, &marks, receipt).await?)
        };
        let recorded = async {
            let record = DeliveryRecord {
                time: Time::now(),
                call: self.outcome.call,
                agent_id: caller.agent.clone(),
                session: self.request.session.clone(),
                versions_read: versions,
            };
            match record.versions_read.is_empty() || receipt.is_waiver() {
                true => Ok(()),
                false => gateway.trace.commit_delivery(&record).await.map(drop),
            }
        };
        let kept = async { Ok(gateway.vault.keep(&issued, &handles, caller, receipt).await?) };
        let (marked, recorded, kept) = tokio::join!(marked, recorded, kept);
        self.outcome.handles.issued += issued.len();
        self.outcome.labels_gained.extend(marks.labels.difference(&caller.labels).cloned());
        marked.and(recorded).and(kept)
    }

    pub fn may_replace(&self, new: (&Item, Author), old: &Arc<Provenance>) -> Result<(), Refusal> {
        prepare::may_replace(&self.subject, &self.request, &self.policies, new, old).map(drop)
    }

    /// Records a denial that only the store's content could show. In shadow mode the call goes on.
    pub fn object(&mut self, refusal: Refusal) -> Result<(), Refusal> {
        let mut record = DecisionRecord::clone(&self.request);
        (record.call, record.admitted, record.cost) = (Some(self.outcome.call), false, None);
        (record.limits, record.claims, record.details, record.candidate) = Default::default();
        record.verdict = crate::call::Verdict {
            policy_ids: refusal.policy_ids.clone(),
            ..crate::call::Verdict::refusing(&refusal)
        };
        self.gateway.trace.append(&record);
        self.publish(record, None, self.begin());
        self.decision = Decision::Deny;
        self.unless_shadow(Err(refusal))
    }

    /// Notes what an outside store has done.
    pub fn applied(&mut self, versions: Versions) {
        self.outcome.versions = versions;
    }

    /// With every kind that DLP finds replaced, whatever the rules say. Its handles never open.
    pub fn scrub(&self, part: Part, resource: &Resource) -> Result<Item, Refusal> {
        let gateway = &self.gateway;
        let kinds = gateway.scanner.kinds().filter(|kind| *kind != Kind::INJECTION).collect();
        let (lens, caller) = (gateway.scanner.lens(Some((resource, ""))), &self.subject.caller);
        let clean = gateway.vault.mint.sanitize(
            &Item::of(part),
            &kinds,
            &lens,
            caller,
            Spelling::Bracketed,
        );
        clean.map(|clean| clean.item)
    }

    /// The arrival of a call that the gateway makes for this one.
    pub fn child(&self) -> Arrival {
        Arrival {
            approval: None,
            parent: self.receipt.record().map(|_| self.outcome.call),
            ..self.begin()
        }
    }
}
