//! After a write to a store: finding out what it applied.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::Line;
use crate::call::{Code, Executed, Refusal};
use crate::gateway::{Exchange, Gateway};
use crate::stores::{Adapter, Collection, Draft, Gate, Print, Row};
use crate::trace::{Version, Versions};

/// A write that has been registered. It has its items to itself until its outcome is stored.
pub struct Pending {
    pub(super) drafts: Vec<Draft>,
    pub(super) adapter: &'static dyn Adapter,
    pub(super) collection: Collection,
    pub(super) is_loose: bool,
    pub(super) is_stepwise: bool,
    pub(super) gate: Gate,
}

/// How the store answered a write.
pub enum Answered<'a> {
    Done,
    /// It found fault with the request. Some of a batch may be applied even so.
    Rejected,
    Broke(u16),
    Not(&'a Refusal),
}

/// What became of one item's change.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Fate {
    Applied,
    Not,
    /// It would have left the fields as they were, as a change to a vector does.
    Unseen,
    Unknown,
}

impl Pending {
    /// Finds out what was applied, and has the outcome say so. The error is for the client, in
    /// place of the store's own answer.
    pub async fn conclude(
        self,
        answered: Answered<'_>,
        line: &Line<'_>,
        gateway: &Arc<Gateway>,
        exchange: &mut Exchange,
    ) -> Result<(), Refusal> {
        let total = self.drafts.len();
        let fates = match &answered {
            Answered::Done if !self.is_loose => vec![Fate::Applied; total],
            Answered::Rejected if !self.is_stepwise => vec![Fate::Not; total],
            Answered::Not(refusal) if refusal.executed == Executed::No => vec![Fate::Not; total],
            _ => Box::pin(self.read_back(&answered, line, gateway, exchange)).await,
        };
        let (mut versions, mut settled) = (Versions::default(), Vec::new());
        for (draft, fate) in self.drafts.into_iter().zip(&fates) {
            let version = Version {
                memory_key: draft.hash.clone(),
                version: draft.known.newest,
                record: draft.keeps.clone(),
            };
            match fate {
                Fate::Applied => versions.written.push(version),
                Fate::Not => {}
                Fate::Unseen | Fate::Unknown => versions.unknown.push(version),
            }
            settled.extend(
                matches!(fate, Fate::Applied | Fate::Not)
                    .then_some((draft, *fate == Fate::Applied)),
            );
        }
        let (applied, unknown) = (versions.written.len(), versions.unknown.len());
        exchange.applied(versions);
        let (gateway, resource, receipt, gate) = (
            gateway.clone(),
            exchange.subject().resource.clone(),
            exchange.shared_receipt(),
            self.gate,
        );
        // If this is lost, both states stay possible, and the next write reads the item first.
        let settling = tokio::spawn(async move {
            let settings = gateway.config.namespace(&resource)?;
            let _gate = gate;
            gateway.register.settle(settled, settings, &receipt).await.ok()
        });
        if applied < total {
            let _ = settling.await;
        }
        let (code, cause) = match answered {
            Answered::Done => return Ok(()),
            Answered::Rejected if applied == 0 && !fates.contains(&Fate::Unknown) => return Ok(()),
            Answered::Not(refusal) if refusal.executed == Executed::No => {
                return Err(refusal.clone());
            }
            Answered::Not(refusal) => (refusal.code, refusal.reason.clone()),
            Answered::Rejected => (Code::UpstreamFailed, "the store rejected the rest".into()),
            Answered::Broke(status) => {
                (Code::UpstreamFailed, format!("the store answered {status}"))
            }
        };
        let doubt =
            if unknown > 0 { format!(", and {unknown} may have been") } else { String::new() };
        let executed = if unknown > 0 {
            Executed::Unknown
        } else if applied > 0 {
            Executed::Yes
        } else {
            Executed::No
        };
        Err(Refusal::new(code, format!("{applied} of {total} items were applied{doubt}: {cause}"))
            .executed(executed))
    }

    async fn read_back(
        &self,
        answered: &Answered<'_>,
        line: &Line<'_>,
        gateway: &Gateway,
        exchange: &mut Exchange,
    ) -> Vec<Fate> {
        let by_key: BTreeMap<_, _> = self.drafts.iter().map(|draft| (&*draft.key, draft)).collect();
        let (keys, mut found, receipt): (Vec<_>, _, _) =
            (by_key.keys().copied().collect(), BTreeMap::new(), exchange.shared_receipt());
        let visit = &mut |rows: &[Row<'_>]| {
            for (row, draft) in rows.iter().filter_map(|row| Some((row, by_key.get(&*row.key)?))) {
                found.insert(
                    &*draft.key,
                    Print::of(&row.fields().unwrap_or_default(), &draft.hash, &gateway.keys),
                );
            }
            Ok(())
        };
        let is_read = line
            .keys((self.adapter, &self.collection), &keys, false, &receipt, visit)
            .await
            .is_ok();
        let each = self.drafts.iter().map(|draft| {
            let now = found.get(&*draft.key);
            let is = |print: Option<&Print>| {
                print
                    .zip(now)
                    .map_or(print.is_none() && now.is_none(), |(print, now)| print.is(now))
            };
            match (
                is(draft.known.states.first().and_then(|new| new.print.as_ref())),
                is(draft.before.as_ref()),
            ) {
                _ if !is_read => Fate::Unknown,
                (true, false) => Fate::Applied,
                // A store that has not answered may still be at work.
                _ if matches!(answered, Answered::Not(_)) => Fate::Unknown,
                (false, true) => Fate::Not,
                (true, true) if now.is_none() => Fate::Not,
                (true, true) => Fate::Unseen,
                (false, false) => Fate::Unknown,
            }
        });
        each.collect()
    }
}
