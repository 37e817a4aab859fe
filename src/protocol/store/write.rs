//! Before a write to a store: what it will change is checked and registered.

use std::collections::{BTreeMap, BTreeSet};

use serde_json::Value as Json;

use super::outcome::Pending;
use super::touched::{Seen, Touched};
use super::{Line, Planned, Setback, store_of};
use crate::call::{Code, Provenance, Refusal};
use crate::config::{Namespace, Owner};
use crate::gateway::{Exchange, Gateway};
use crate::memory::owner_of;
use crate::stores::{Adapter, Collection, Edit, Fields, Plan, Row, Select, Wanted, When, adapter};

/// Of the items that one call has to read first.
const MAX_EARLIER: usize = 64 << 20;

type Items = BTreeMap<String, Touched>;

/// The keys that the store's content has added to a write.
#[derive(Default)]
struct Reach {
    /// Those that its filter matches.
    matches: Vec<String>,
    /// For each item that it deletes, those that go with it.
    dependents: BTreeMap<String, Vec<String>>,
}

impl Planned {
    /// `None` if the request changes no item.
    pub async fn begin(
        &self,
        line: &Line<'_>,
        gateway: &Gateway,
        exchange: &mut Exchange,
    ) -> Result<Option<Pending>, Setback> {
        let (plan, register, collection) = (&self.plan, &gateway.register, self.collection());
        let (store, resource) =
            (store_of(&gateway.config, &self.upstream)?, exchange.subject().resource.clone());
        let (Some(settings), Some(_)) = (gateway.config.namespace(&resource), plan.edits().next())
        else {
            return Ok(None);
        };
        let (adapter, hash) =
            (adapter(store.kind), |key: &str| register.hash(&self.upstream, &collection, key));
        let named = plan
            .edits()
            .flat_map(|edit| edit.depends_on.iter().map(String::as_str).chain(edit.select.key()));
        let mut items: Items = named
            .map(|key| (key.into(), Touched { hash: hash(key), ..Touched::default() }))
            .collect();
        let is_open =
            adapter.is_serial() || plan.edits().any(|edit| !matches!(edit.select, Select::Key(_)));
        let gate = register
            .enter(&self.upstream, (!is_open).then(|| items.values().map(|it| &*it.hash).collect()))
            .await?;
        recall(&mut items, gateway).await?;
        let (keeps_undo, mut reach) = (store.undo.is_some(), Reach::default());
        let reads = is_open
            || keeps_undo
            || settings.owner != Owner::Shared
            || is_in_doubt(plan, &items, settings);
        if reads {
            reach = Box::pin(self.read_first(
                line,
                (adapter, &collection),
                &mut items,
                keeps_undo,
                exchange,
            ))
            .await?;
            items
                .iter_mut()
                .filter(|(_, it)| it.hash.is_empty())
                .for_each(|(key, it)| it.hash = hash(key));
            recall(&mut items, gateway).await?;
        }
        items.values_mut().for_each(|item| item.start(reads, gateway));
        let edited = self.edit(&mut items, reads.then_some(&reach), settings, gateway, exchange)?;
        edited.or_else(|refusal| exchange.object(refusal))?;
        let drafts = items
            .into_iter()
            .filter_map(|(key, item)| item.draft(key, &collection, keeps_undo, exchange));
        let mut drafts: Vec<_> = drafts.collect();
        register.announce(&mut drafts, settings, store.undo, exchange.receipt()).await?;
        let Plan { is_loose, is_stepwise, .. } = *plan;
        Ok(Some(Pending { drafts, adapter, collection, is_loose, is_stepwise, gate }))
    }

    /// Makes all of the edits, as shadow mode needs, and gives the first objection to one. There
    /// is a `reach` if the store has been read.
    fn edit(
        &self,
        items: &mut Items,
        reach: Option<&Reach>,
        settings: &Namespace,
        gateway: &Gateway,
        exchange: &Exchange,
    ) -> Result<Result<(), Refusal>, Refusal> {
        let owner =
            owner_of(settings, &exchange.subject().caller, &gateway.keys).unwrap_or_default();
        let mut allowed = Ok(());
        for (entry, (judged, new)) in self.plan.entries.iter().zip(&self.written) {
            let Some(edit) = &entry.edit else { continue };
            let new = Provenance {
                record: exchange.receipt().id().into(),
                owner: owner.clone(),
                ..new.clone()
            };
            let others = match &edit.select {
                Select::Key(_) => None,
                Select::Family(key) => reach.and_then(|reach| reach.dependents.get(key)),
                Select::Filter(_) => reach.map(|reach| &reach.matches),
            };
            if let Some(matches) = others {
                Plan::check_repeats(matches.len(), edit.fields.as_ref().map_or(0, Fields::bytes))?;
            }
            let existed = |key: &String| items.get(key).is_some_and(|item| item.was.is_some());
            let is_passed_over = matches!(&edit.when, When::Without(other) if existed(other));
            for parent in edit.depends_on.iter().filter_map(|key| items.get(key)) {
                allowed = allowed.and(parent.check_owner(&new, settings));
            }
            for key in edit
                .select
                .key()
                .into_iter()
                .chain(others.into_iter().flatten().map(String::as_str))
            {
                let Some(item) = items.get_mut(key) else { continue };
                let applies = match &edit.when {
                    When::Always => {
                        edit.fields.is_some() || item.content.is_some() || reach.is_none()
                    }
                    When::Absent | When::Without(_) => item.content.is_none() && !is_passed_over,
                    When::Present => item.content.is_some(),
                };
                allowed = allowed.and(item.check_owner(&new, settings));
                if applies {
                    allowed = allowed.and(item.allows(edit, (judged, &new), settings, exchange));
                    allowed = allowed.and(item.apply(edit, &new, settings, gateway));
                }
            }
        }
        Ok(allowed)
    }

    /// Reads the items that are named, and adds those that a filter or a cascade takes in.
    async fn read_first(
        &self,
        line: &Line<'_>,
        place: (&dyn Adapter, &Collection),
        items: &mut Items,
        vectors: bool,
        exchange: &mut Exchange,
    ) -> Result<Reach, Setback> {
        let mut reach = Reach::default();
        let (named, receipt, mut bytes): (Vec<_>, _, _) =
            (items.keys().cloned().collect(), exchange.shared_receipt(), 0);
        let is_family = |edit: &&Edit| matches!(edit.select, Select::Family(_));
        let families: BTreeSet<_> =
            self.plan.edits().filter(is_family).filter_map(|it| it.select.key()).collect();
        let mut keep = |rows: &[Row<'_>], is_match: bool| {
            for row in rows {
                let heads: Vec<_> =
                    row.depends_on.iter().filter(|key| families.contains(&***key)).collect();
                if !is_match && heads.is_empty() && !items.contains_key(&row.key) {
                    continue;
                }
                reach.matches.extend(is_match.then(|| row.key.clone()));
                heads.into_iter().for_each(|head| {
                    reach.dependents.entry(head.clone()).or_default().push(row.key.clone())
                });
                let (value, vector) = (row.json(), row.vector.map(|it| it.raw().to_owned()));
                bytes += value.len() + vector.as_ref().map_or(0, String::len);
                let seen = Seen { fields: row.fields().unwrap_or_default(), value, vector };
                items.entry(row.key.clone()).or_default().seen.get_or_insert(seen);
                if bytes > MAX_EARLIER || items.len() > Plan::MAX_ITEMS {
                    let reason = format!(
                        "one call changes at most {} items and 64 MiB; do it in parts",
                        Plan::MAX_ITEMS
                    );
                    return Err(Refusal::new(Code::TooLarge, reason));
                }
            }
            Ok(())
        };
        let named: Vec<_> = named.iter().map(String::as_str).collect();
        line.keys(place, &named, vectors, &receipt, &mut |rows| keep(rows, false)).await?;
        for edit in self.plan.edits() {
            let Select::Filter(filter) = &edit.select else { continue };
            let mut start = Some(Json::Null);
            while let Some(from) = start {
                start = line
                    .page(place, Wanted::Matching(filter, &from), vectors, &receipt, &mut |rows| {
                        keep(rows, true)
                    })
                    .await?;
            }
        }
        Ok(reach)
    }
}

async fn recall(items: &mut Items, gateway: &Gateway) -> Result<(), Setback> {
    let hashes: Vec<_> = items.values().map(|item| &*item.hash).collect();
    let known = gateway.register.known(hashes.into_iter()).await?;
    items.values_mut().zip(known).for_each(|(item, known)| item.known = known);
    Ok(())
}

/// Whether what the register says of the items is not enough to tell what the write will do.
fn is_in_doubt(plan: &Plan, items: &Items, settings: &Namespace) -> bool {
    plan.edits().any(|edit| {
        let Some(item) = edit.select.key().and_then(|key| items.get(key)) else { return true };
        let state = item.known.possible().next().filter(|state| state.print.is_some());
        let limits_whole = settings.has_schema() || settings.max_size < usize::MAX;
        item.known.possible().nth(1).is_some()
            || (plan.is_stepwise && state.is_none())
            || (edit.merges && limits_whole)
            || (edit.fields.is_none() && settings.quarantine.is_some())
            || state.is_some_and(|state| {
                edit.when == When::Absent || !state.provenance.author.is_model()
            })
            || (state.is_none() && edit.when == When::Present)
    })
}
