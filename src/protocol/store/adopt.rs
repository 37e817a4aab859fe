//! Taking a store's present content as the baseline.

use std::collections::BTreeMap;

use serde::Serialize;

use super::survey::{Present, Surveyor};
use super::{Survey, line};
use crate::call::{Author, Caller, Provenance, Refusal};
use crate::clock::Time;
use crate::memory::owner_of;
use crate::stores::Draft;

/// What an operator asks for.
pub struct Adoption {
    pub author: Author,
    /// Whose the items are to be, in a collection that has an `owner`.
    pub owner: Option<Caller>,
    /// Otherwise they are only counted.
    pub apply: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    collection: String,
    items: usize,
    unverified: usize,
    adopted: usize,
}

struct Adopter<'a> {
    adoption: Adoption,
    survey: &'a Survey<'a>,
    tallies: BTreeMap<String, Tally>,
}

impl Survey<'_> {
    pub async fn adopt(&self, adoption: Adoption) -> Result<Vec<Tally>, Refusal> {
        let mut adopter = Adopter { adoption, survey: self, tallies: BTreeMap::new() };
        self.walk(&mut adopter).await?;
        Ok(adopter
            .tallies
            .into_iter()
            .map(|(collection, tally)| Tally { collection, ..tally })
            .collect())
    }
}

impl Surveyor for Adopter<'_> {
    async fn take(&mut self, items: &mut [Present]) -> Result<bool, Refusal> {
        let (Survey { upstream, gateway, receipt, .. }, adoption) = (self.survey, &self.adoption);
        let (register, policies, now) =
            (&gateway.register, gateway.policies.load_full(), Time::now());
        let collection = items.first().and_then(|it| it.collection.name.as_deref());
        let resource = register.resource(upstream, collection, &policies);
        let settings = gateway
            .config
            .namespace(&resource)
            .ok_or_else(|| line::failed("the config does not have it"))?;
        let owner = adoption
            .owner
            .as_ref()
            .and_then(|owner| owner_of(settings, owner, &gateway.keys).ok().flatten());
        let (owner, mut drafts) = (owner.filter(|owner| !owner.is_empty()), Vec::new());
        let tally = self
            .tallies
            .entry(format!("{upstream}/{}", collection.unwrap_or_default()))
            .or_default();
        let hashes: Vec<_> = items.iter().map(|item| &*item.hash).collect();
        for (item, mut known) in items.iter().zip(register.known(hashes.into_iter()).await?) {
            let state = known.resolve(|print| print.is(&item.print), now);
            let mut provenance = Provenance::clone(&state.provenance);
            (tally.items, tally.unverified) =
                (tally.items + 1, tally.unverified + usize::from(state.number == 0));
            if state.number == 0 {
                provenance.labels.remove(Provenance::UNVERIFIED);
                (provenance.author, provenance.written_at) = (adoption.author, now);
                (provenance.record, provenance.policy_version) =
                    (receipt.id().into(), policies.version().clone());
            } else if provenance.owner.is_some() || owner.is_none() {
                continue;
            }
            provenance.owner = provenance.owner.or_else(|| owner.clone());
            known.propose(&resource, provenance, Some(item.print.clone()));
            drafts.push(Draft {
                key: item.key.clone(),
                hash: item.hash.clone(),
                known,
                undo: None,
                before: None,
                keeps: None,
            });
        }
        if adoption.apply {
            register.announce(&mut drafts, settings, None, receipt).await?;
            tally.adopted += drafts.len();
            register
                .settle(drafts.into_iter().map(|draft| (draft, true)).collect(), settings, receipt)
                .await?;
        }
        Ok(true)
    }
}
