//! Around a write to a store: what it will change is registered before, and confirmed after.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use serde_json::Value as Json;

use super::{Line, Planned, Setback, store_of};
use crate::call::{Author, Code, Executed, Provenance, Refusal};
use crate::clock::Time;
use crate::config::{Namespace, Owner};
use crate::gateway::{Exchange, Gateway};
use crate::memory::owner_of;
use crate::stores::{
    Adapter, Collection, Draft, Edit, Fields, Gate, Known, Plan, Print, Row, Select, Undo, Wanted,
    When, adapter,
};
use crate::trace::{Version, Versions};

/// Of the items that one call has to read first.
const MAX_EARLIER: usize = 64 << 20;

/// A write that has been registered. It has its items to itself until its outcome is stored.
pub struct Pending {
    drafts: Vec<Draft>,
    adapter: &'static dyn Adapter,
    collection: Collection,
    is_loose: bool,
    gate: Gate,
}

/// How the store answered a write.
pub enum Answered<'a> {
    Done,
    /// It found fault with the request. Some of a batch may be applied even so.
    Rejected,
    Broke(u16),
    Not(&'a Refusal),
}

/// An item that a write names, as the edits so far leave it.
#[derive(Default)]
struct Touched {
    hash: String,
    known: Known,
    /// `None` if it is not there, as far as the gateway knows.
    content: Option<Content>,
    /// What the store had, if it was read.
    seen: Option<Seen>,
    was: Option<Arc<Provenance>>,
    /// The last edit's.
    written: Option<Provenance>,
}

struct Content {
    print: Print,
    /// `None` if only their hashes are known.
    fields: Option<Fields>,
    provenance: Arc<Provenance>,
}

struct Seen {
    fields: Fields,
    value: String,
    vector: Option<String>,
    depends_on: Vec<String>,
    is_match: bool,
}

type Items = BTreeMap<String, Touched>;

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
        let named = plan.edits().filter_map(|edit| edit.select.key());
        let mut items: Items = named
            .map(|key| (key.into(), Touched { hash: hash(key), ..Touched::default() }))
            .collect();
        let is_open =
            adapter.is_serial() || plan.edits().any(|edit| !matches!(edit.select, Select::Key(_)));
        let gate = register
            .enter(&self.upstream, (!is_open).then(|| items.values().map(|it| &*it.hash).collect()))
            .await;
        recall(&mut items, gateway).await?;
        let reads = is_open
            || store.undo.is_some()
            || settings.owner != Owner::Shared
            || is_in_doubt(plan, &items, settings);
        if reads {
            let place = (adapter, &collection);
            Box::pin(self.read_first(line, place, &mut items, store.undo.is_some(), exchange))
                .await?;
            items
                .iter_mut()
                .filter(|(_, it)| it.hash.is_empty())
                .for_each(|(key, it)| it.hash = hash(key));
            recall(&mut items, gateway).await?;
        }
        items.values_mut().for_each(|item| item.start(reads, gateway));

        let owner =
            owner_of(settings, &exchange.subject().caller, &gateway.keys).unwrap_or_default();
        let existed: BTreeSet<_> = items
            .iter()
            .filter(|(_, it)| it.content.is_some())
            .map(|(key, _)| key.clone())
            .collect();
        let mut objection = None;
        for (entry, provenance) in plan.entries.iter().zip(&self.provenances) {
            let Some(edit) = &entry.edit else { continue };
            let provenance = Provenance {
                record: exchange.receipt().id().into(),
                owner: owner.clone(),
                ..provenance.clone()
            };
            for item in selected(&edit.select, &mut items) {
                let applies = match &edit.when {
                    When::Always => edit.fields.is_some() || item.content.is_some() || !reads,
                    When::Absent => item.content.is_none(),
                    When::Present => item.content.is_some(),
                    When::Without(other) => item.content.is_none() && !existed.contains(other),
                };
                let allowed = item.allows(edit, applies, &provenance, settings, exchange);
                let applied =
                    if applies { item.apply(edit, &provenance, settings, gateway) } else { Ok(()) };
                objection = objection.or(allowed.and(applied).err());
            }
        }
        objection.map_or(Ok(()), |refusal| exchange.object(refusal))?;
        let drafts = items
            .into_iter()
            .filter_map(|(key, item)| item.draft(key, &collection, store.undo.is_some(), exchange));
        let mut drafts: Vec<_> = drafts.collect();
        register.announce(&mut drafts, settings, store.undo, exchange.receipt()).await?;
        Ok(Some(Pending { drafts, adapter, collection, is_loose: plan.is_loose, gate }))
    }

    /// Reads the items that are named, and adds those that a filter or a cascade takes in.
    async fn read_first(
        &self,
        line: &Line<'_>,
        place: (&dyn Adapter, &Collection),
        items: &mut Items,
        vectors: bool,
        exchange: &mut Exchange,
    ) -> Result<(), Setback> {
        let (named, receipt, mut bytes): (Vec<_>, _, _) =
            (items.keys().cloned().collect(), exchange.shared_receipt(), 0);
        let is_family = |edit: &&Edit| matches!(edit.select, Select::Family(_));
        let families: BTreeSet<_> =
            self.plan.edits().filter(is_family).filter_map(|it| it.select.key()).collect();
        let mut keep = |rows: &[Row<'_>], is_match: bool| {
            for row in rows {
                if !(is_match
                    || items.contains_key(&row.key)
                    || row.depends_on.iter().any(|key| families.contains(&**key)))
                {
                    continue;
                }
                let (value, vector) = (row.json(), row.vector.map(|it| it.raw().to_owned()));
                bytes += value.len() + vector.as_ref().map_or(0, String::len);
                let seen = Seen {
                    fields: row.fields().unwrap_or_default(),
                    value,
                    vector,
                    depends_on: row.depends_on.clone(),
                    is_match,
                };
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
        Ok(())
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
            || (edit.merges && limits_whole)
            || (edit.fields.is_none() && settings.quarantine.is_some())
            || state.is_some_and(|state| {
                edit.when == When::Absent || !state.provenance.author.is_model()
            })
            || (state.is_none() && edit.when == When::Present)
    })
}

fn selected<'a>(select: &'a Select, items: &'a mut Items) -> Vec<&'a mut Touched> {
    match select {
        Select::Key(key) => Vec::from_iter(items.get_mut(key)),
        Select::Filter(_) => {
            items.values_mut().filter(|it| it.seen.as_ref().is_some_and(|it| it.is_match)).collect()
        }
        Select::Family(head) => {
            let depends = |item: &Touched| {
                item.seen.as_ref().is_some_and(|seen| seen.depends_on.contains(head))
            };
            items
                .iter_mut()
                .filter(|(key, item)| *key == head || depends(item))
                .map(|(_, item)| item)
                .collect()
        }
    }
}

impl Touched {
    /// `was_read` says that the store has been asked for it.
    fn start(&mut self, was_read: bool, gateway: &Gateway) {
        self.content = match (&self.seen, was_read) {
            (Some(Seen { fields, .. }), _) => {
                let print = Print::of(fields, &self.hash, &gateway.keys);
                let provenance =
                    self.known.resolve(|known| *known == print, Time::now()).provenance;
                Some(Content { print, fields: Some(fields.clone()), provenance })
            }
            (None, true) => None,
            (None, false) => self.known.possible().next().and_then(|state| {
                Some(Content {
                    print: state.print.clone()?,
                    fields: None,
                    provenance: state.provenance.clone(),
                })
            }),
        };
        self.was = self.content.as_ref().map(|content| content.provenance.clone());
    }

    fn allows(
        &self,
        edit: &Edit,
        applies: bool,
        new: &Provenance,
        settings: &Namespace,
        exchange: &Exchange,
    ) -> Result<(), Refusal> {
        let Some(old) = &self.was else { return Ok(()) };
        if settings.owner != Owner::Shared && old.owner != new.owner {
            Err(Refusal::new(
                Code::NotOwner,
                "it would change an item that is another owner's, or nobody's",
            ))
        } else if applies && edit.fields.is_none() && settings.quarantines(new) {
            Err(Refusal::new(
                Code::Protected,
                "this session's writes are quarantined here, and a delete could not be held back",
            ))
        } else if applies {
            exchange.may_replace(old)
        } else {
            Ok(())
        }
    }

    /// The error is that of a value that its collection does not take. The edit is made even so,
    /// for shadow mode.
    fn apply(
        &mut self,
        edit: &Edit,
        new: &Provenance,
        settings: &Namespace,
        gateway: &Gateway,
    ) -> Result<(), Refusal> {
        let (old, mut provenance) = (self.content.take(), new.clone());
        let Some(given) = &edit.fields else {
            self.written = Some(provenance);
            return Ok(());
        };
        let (mut print, mut fields) = match old.as_ref().filter(|_| edit.merges) {
            Some(old) => (old.print.clone(), old.fields.clone()),
            None => (Print::default(), Some(Fields::default())),
        };
        let keeps_some =
            print.merge(given, &self.hash, &gateway.keys) || edit.when == When::Present;
        match &mut fields {
            Some(fields) if edit.merges => fields.merge(given),
            fields => *fields = Some(given.clone()).filter(|_| !edit.merges),
        }
        // What is left of the earlier value keeps its labels, and is not raised to another author.
        if let Some(Content { provenance: old, .. }) = old.filter(|_| keeps_some) {
            provenance.labels.extend(old.labels.iter().cloned());
            provenance.author =
                if old.author.is_model() { Author::Model } else { provenance.author };
        }
        let limited =
            fields.as_ref().filter(|_| settings.has_schema() || settings.max_size < usize::MAX);
        let checked = limited.map_or(Ok(()), |fields| settings.check(&fields.to_json()));
        self.content = Some(Content { print, fields, provenance: provenance.clone().into() });
        self.written = Some(provenance);
        checked
    }

    fn draft(
        self,
        key: String,
        collection: &Collection,
        keeps_undo: bool,
        exchange: &Exchange,
    ) -> Option<Draft> {
        let Self { hash, mut known, content, seen, was, written } = self;
        known.propose(&exchange.subject().resource, written?, content.map(|content| content.print));
        let (value, vector) = seen.map(|seen| (seen.value, seen.vector)).unzip();
        let undo = known.states.first().filter(|_| keeps_undo).map(|state| Undo {
            number: state.number,
            provenance: state.provenance.clone(),
            deletes: state.print.is_none(),
            collection: collection.clone(),
            key: key.clone(),
            value: value.clone(),
            vector: vector.flatten(),
            earlier: was.clone(),
        });
        Some(Draft { key, hash, known, undo, existed: was.is_some() })
    }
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
        let results = match &answered {
            Answered::Done if !self.is_loose => vec![Some(true); self.drafts.len()],
            Answered::Not(refusal) if refusal.executed == Executed::No => {
                vec![Some(false); self.drafts.len()]
            }
            _ => Box::pin(self.read_back(&answered, line, gateway, exchange)).await,
        };
        let (mut versions, mut settled, total) = (Versions::default(), Vec::new(), results.len());
        for (draft, result) in self.drafts.into_iter().zip(results) {
            let version = Version {
                memory_key: draft.hash.clone(),
                version: draft.known.newest,
                record: None,
            };
            match result {
                Some(true) => versions.written.push(version),
                Some(false) => {}
                None => versions.unknown.push(version),
            }
            settled.extend(result.map(|applied| (draft, applied)));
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
            Answered::Rejected if applied + unknown == 0 => return Ok(()),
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

    /// Whether each draft was applied, where that can be told.
    async fn read_back(
        &self,
        answered: &Answered<'_>,
        line: &Line<'_>,
        gateway: &Gateway,
        exchange: &mut Exchange,
    ) -> Vec<Option<bool>> {
        let by_key: BTreeMap<_, _> = self.drafts.iter().map(|draft| (&*draft.key, draft)).collect();
        let (keys, mut found, receipt): (Vec<_>, _, _) =
            (by_key.keys().copied().collect(), BTreeMap::new(), exchange.shared_receipt());
        let visit = &mut |rows: &[Row<'_>]| {
            for (row, draft) in rows.iter().filter_map(|row| Some((row, by_key.get(&*row.key)?))) {
                let print =
                    Print::of(&row.fields().unwrap_or_default(), &draft.hash, &gateway.keys);
                found.insert(&*draft.key, print);
            }
            Ok(())
        };
        let is_read = line
            .keys((self.adapter, &self.collection), &keys, false, &receipt, visit)
            .await
            .is_ok();
        let each = self.drafts.iter().map(|draft| {
            let (now, mut states) =
                (found.get(&*draft.key), draft.known.possible().map(|it| it.print.as_ref()));
            // Content that was there before shows nothing.
            let is_new = states.next() == Some(now)
                && states.all(|old| old != now)
                && (now.is_some() || draft.existed);
            match answered {
                _ if is_read && is_new => Some(true),
                Answered::Rejected => Some(false),
                // A store that has not answered may still be at work.
                Answered::Not(_) => None,
                _ => is_read.then_some(false),
            }
        });
        each.collect()
    }
}
