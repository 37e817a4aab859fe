//! Calls to an outside memory store, over HTTP or MCP: its adapter's plan becomes the call's items.

mod adopt;
mod http;
mod line;
mod outcome;
mod place;
mod read;
mod survey;
mod touched;
mod write;

use std::ops::Range;
use std::sync::Arc;

use bytes::Bytes;

pub use adopt::Adoption;
pub(super) use http::Remote;
pub use line::Line;
pub(super) use line::{MAX_REPLY, Setback, whole};
pub(super) use outcome::Answered;
pub use place::Shelf;
pub(super) use read::Reading;
pub use survey::{Present, Survey, Surveyor};

use crate::call::{
    self, Action, Code, Item, Mode, Name, Part, Provenance, Refusal, Resource, Subject, Tool,
};
use crate::config::{self, Config, Namespace, Owner};
use crate::gateway::{Gateway, Preparation};
use crate::json::Rules;
use crate::memory::owner_of;
use crate::stores::{Adapter, Collection, Plan, adapter};

/// A request to a store, as its adapter has read it.
pub(super) struct Planned {
    upstream: Name,
    pub plan: Plan,
    /// One for each of the plan's entries, once the call is admitted.
    written: Vec<(Item, Provenance)>,
}

type Edit = (Range<usize>, Bytes);

impl Planned {
    pub fn new(upstream: &Name, plan: Plan) -> Self {
        Self { upstream: upstream.clone(), plan, written: Vec::new() }
    }

    /// Names the call's action and resource, and gives an item for each entry. `body` is what the
    /// plan's spans are in.
    pub fn items(
        &self,
        body: &Bytes,
        subject: &mut Subject,
        gateway: &Gateway,
    ) -> Result<Vec<Item>, Refusal> {
        let Plan { action, collection, entries, .. } = &self.plan;
        let Some(collection) = collection else { return Ok(Vec::new()) };
        let resource = gateway.register.resource(
            &self.upstream,
            collection.name.as_deref(),
            &gateway.policies.load(),
        );
        let on = |action: &Action| Subject {
            action: action.clone(),
            resource: resource.clone(),
            tool: Tool::named(action.name().into()),
            ..subject.clone()
        };
        // Clients get or create their collection as they start, also those that only read.
        let only_starts = self.plan.creates
            && entries.is_empty()
            && [Action::Read, Action::Write].iter().any(|it| gateway.could_pass(&on(it)));
        if only_starts {
            return Ok(Vec::new());
        }
        let own = if self.plan.creates && !gateway.could_pass(&on(action)) {
            on(&Action::Read)
        } else {
            on(action)
        };
        let items = entries.iter().map(|entry| {
            let key = entry.edit.as_ref().and_then(|edit| edit.select.key());
            let is_other = entry.action != *action;
            Ok(Item {
                parts: entry
                    .pieces
                    .iter()
                    .map(|(name, span)| part(name, body.slice(span.clone())))
                    .collect::<Result<_, _>>()?,
                key: key.map(str::to_owned),
                memory_key: key.map(|key| gateway.register.hash(&self.upstream, collection, key)),
                judged_as: is_other
                    .then(|| (entry.action.clone(), Tool::named(entry.action.name().into()))),
                resource: is_other.then(|| resource.clone()),
                ..Item::default()
            })
        });
        let items = items.collect();
        *subject = own;
        items
    }

    /// What turns the request into one that holds these items.
    pub fn edits(&self, changed: &[Item], body: &[u8]) -> Vec<Edit> {
        let each = self.plan.entries.iter().zip(changed);
        tidy(
            each.flat_map(|(entry, item)| edits(entry.pieces.iter().cloned(), item, body))
                .collect(),
        )
    }

    /// Takes the plan of the request as sanitizing has left it, since its keys may have changed.
    pub fn revise(&mut self, plan: Plan) -> Result<(), Refusal> {
        if plan.entries.len() != self.plan.entries.len() {
            return Err(Refusal::new(
                Code::CannotSanitize,
                "once sanitized, the request would mean something else",
            ));
        }
        self.plan = Plan { collection: self.plan.collection.take(), ..plan };
        Ok(())
    }

    pub fn prepare(
        &mut self,
        preparation: &mut Preparation<'_>,
        gateway: &Gateway,
    ) -> Result<(), Refusal> {
        let Some(settings) = gateway.config.namespace(&preparation.subject.resource) else {
            return Ok(());
        };
        if self.plan.edits().next().is_some() {
            let items = preparation.items.iter().enumerate();
            self.written =
                items.map(|(index, item)| (item.clone(), preparation.provenance(index))).collect();
        }
        let store = store_of(&gateway.config, &self.upstream)?;
        let is_owned = |settings: &Namespace| settings.owner != Owner::Shared;
        let spans_all = self.plan.collection.as_ref().is_some_and(|it| it.name.is_none());
        if self.plan.is_summary
            && (is_owned(settings) || (spans_all && store.collections.values().any(is_owned)))
        {
            let reason = "this would tell of other owners' items, so it is refused where a collection has an `owner`";
            preparation.object(Refusal::new(Code::NotOwner, reason))?;
        }
        let is_closed = |resource: &Resource| {
            !gateway
                .could_pass(&Subject { resource: resource.clone(), ..preparation.subject.clone() })
        };
        if self.plan.is_summary
            && spans_all
            && gateway.policies.load().collections(&self.upstream).any(is_closed)
        {
            let reason = "this would tell of a collection that the agent may not read; name one in the prefix";
            preparation.object(Refusal::new(Code::NotPermitted, reason))?;
        }
        let owner = owner_of(settings, &preparation.subject.caller, &gateway.keys).map(drop);
        owner.or_else(|refusal| {
            if spans_all || self.plan.creates { Ok(()) } else { preparation.object(refusal) }
        })
    }

    /// How the reply's items are to be judged, if it has any.
    pub fn reading(&self) -> Option<Reading> {
        let (form, collection) = (self.plan.form?, self.plan.collection.clone()?);
        Some(Reading {
            upstream: self.upstream.clone(),
            collection,
            form,
            is_partial: self.plan.is_partial,
        })
    }

    fn collection(&self) -> Collection {
        self.plan.collection.clone().unwrap_or_default()
    }
}

/// That of a call before its request has been read.
pub(super) fn subject(
    upstream: &Name,
    caller: Arc<call::Caller>,
    mode: Mode,
    tool: Tool,
) -> Subject {
    Subject {
        caller,
        action: Action::Protocol,
        resource: Resource::Upstream(upstream.clone()),
        tool,
        mode,
    }
}

fn store_of<'a>(config: &'a Config, upstream: &str) -> Result<&'a config::Store, Refusal> {
    let store = config.upstreams.get(upstream).and_then(|upstream| upstream.store.as_ref());
    store.ok_or_else(|| Refusal::new(Code::UnknownRoute, "this upstream is no memory store"))
}

pub fn adapter_of(config: &Config, upstream: &str) -> Result<&'static dyn Adapter, Refusal> {
    store_of(config, upstream).map(|store| adapter(store.kind))
}

/// A piece with a name is judged as an object with that one field.
fn part(name: &str, raw: Bytes) -> Result<Part, Refusal> {
    let raw = if name.is_empty() {
        raw
    } else {
        [b"{\"", name.as_bytes(), b"\":", &raw, b"}"].concat().into()
    };
    // What it is a piece of has been read within a limit of depth.
    Part::json(raw, Rules::strict(usize::MAX))
}

/// The edits for those pieces that are otherwise in `item` than in `body`.
fn edits(
    pieces: impl Iterator<Item = (&'static str, Range<usize>)>,
    item: &Item,
    body: &[u8],
) -> Vec<Edit> {
    let each = pieces.zip(&item.parts).filter_map(|((name, span), part)| {
        let inner =
            part.arguments().and_then(|it| it.root.members().next()).filter(|_| !name.is_empty());
        let value = inner.map_or(part.raw().clone(), |(_, value)| part.raw().slice(value.span()));
        (body.get(span.clone()) != Some(&value)).then_some((span, value))
    });
    each.collect()
}

/// Puts edits in order, and drops each that is within another. Items can share a piece.
fn tidy(mut edits: Vec<Edit>) -> Vec<Edit> {
    edits.sort_by_key(|(span, bytes)| (span.start, std::cmp::Reverse(span.end), bytes.len()));
    let mut end = 0;
    edits.retain(|(span, _)| {
        let is_apart = span.start >= end;
        end = end.max(span.end);
        is_apart
    });
    edits
}
