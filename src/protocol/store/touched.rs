//! One item that a write to a store names: what it was, and what the write's edits make of it.

use std::sync::Arc;

use crate::call::{Author, Code, Item, Provenance, Refusal};
use crate::clock::Time;
use crate::config::{Namespace, Owner};
use crate::gateway::{Exchange, Gateway};
use crate::stores::{Collection, Draft, Edit, Fields, Known, Print, Undo, When};

#[derive(Default)]
pub(super) struct Touched {
    pub hash: String,
    pub known: Known,
    /// `None` if it is not there, as far as the gateway knows.
    pub content: Option<Content>,
    /// What the store had, if it was read.
    pub seen: Option<Seen>,
    pub before: Option<Print>,
    pub was: Option<Arc<Provenance>>,
    /// The last edit's.
    pub written: Option<Provenance>,
    /// Some of what it was is still in it.
    pub keeps: bool,
}

pub(super) struct Content {
    pub print: Print,
    /// `None` if only their hashes are known.
    pub fields: Option<Fields>,
    pub provenance: Arc<Provenance>,
}

pub(super) struct Seen {
    pub fields: Fields,
    pub value: String,
    pub vector: Option<String>,
}

impl Touched {
    /// `was_read` says that the store has been asked for it.
    pub fn start(&mut self, was_read: bool, gateway: &Gateway) {
        self.content = match (&self.seen, was_read) {
            (Some(Seen { fields, .. }), _) => {
                let print = Print::of(fields, &self.hash, &gateway.keys);
                let state = self.known.resolve(|known| known.is(&print), Time::now());
                self.known.prefer(state.number);
                Some(Content { print, fields: Some(fields.clone()), provenance: state.provenance })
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
        self.before = self.content.as_ref().map(|content| content.print.clone());
        self.was = self.content.as_ref().map(|content| content.provenance.clone());
    }

    pub fn check_owner(&self, new: &Provenance, settings: &Namespace) -> Result<(), Refusal> {
        match self
            .was
            .as_ref()
            .is_some_and(|old| settings.owner != Owner::Shared && old.owner != new.owner)
        {
            true => Err(Refusal::new(
                Code::NotOwner,
                "it would change an item that is another owner's, or nobody's",
            )),
            false => Ok(()),
        }
    }

    pub fn allows(
        &self,
        edit: &Edit,
        (item, new): (&Item, &Provenance),
        settings: &Namespace,
        exchange: &Exchange,
    ) -> Result<(), Refusal> {
        let Some(old) = &self.was else { return Ok(()) };
        if edit.fields.is_none() && settings.quarantines(new) {
            let reason =
                "this session's writes are quarantined here, and a delete could not be held back";
            return Err(Refusal::new(Code::Protected, reason));
        }
        exchange.may_replace((item, new.author), old)
    }

    /// The error is that of a value that its collection does not take. The edit is made even so,
    /// for shadow mode.
    pub fn apply(
        &mut self,
        edit: &Edit,
        new: &Provenance,
        settings: &Namespace,
        gateway: &Gateway,
    ) -> Result<(), Refusal> {
        let (old, mut provenance) = (self.content.take(), new.clone());
        let Some(given) = &edit.fields else {
            (self.written, self.keeps) = (Some(provenance), false);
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
        self.keeps = keeps_some && (self.keeps || self.written.is_none());
        // What is left of the earlier value keeps its labels, and is not raised to another author.
        if let Some(Content { provenance: old, .. }) = old.filter(|_| keeps_some) {
            provenance.labels.extend(old.labels.iter().cloned());
            if old.author.is_model() {
                provenance.author = Author::Model;
            }
            // A person has seen this write, though not what it is merged into.
            let is_seen = new.author == Author::Human && !settings.quarantines(&old);
            provenance.confirmed = is_seen.then(|| new.record.clone());
        }
        let limited =
            fields.as_ref().filter(|_| settings.has_schema() || settings.max_size < usize::MAX);
        let checked = limited.map_or(Ok(()), |fields| settings.check(&fields.to_json()));
        self.content = Some(Content { print, fields, provenance: provenance.clone().into() });
        self.written = Some(provenance);
        checked
    }

    pub fn draft(
        self,
        key: String,
        collection: &Collection,
        keeps_undo: bool,
        exchange: &Exchange,
    ) -> Option<Draft> {
        let Self { hash, mut known, content, seen, before, was, written, keeps } = self;
        known.propose(&exchange.subject().resource, written?, content.map(|content| content.print));
        let (value, vector) = seen.map(|seen| (seen.value, seen.vector)).unzip();
        let undo = known.states.first().filter(|_| keeps_undo).map(|state| Undo {
            number: state.number,
            provenance: state.provenance.clone(),
            deletes: state.print.is_none(),
            upstream: known.upstream().into(),
            collection: collection.clone(),
            key: key.clone(),
            value: value.clone(),
            vector: vector.flatten(),
            earlier: was.clone(),
            erased: false,
        });
        let keeps = was.filter(|_| keeps).map(|it| it.record.clone());
        Some(Draft { key, hash, known, undo, before, keeps })
    }
}
