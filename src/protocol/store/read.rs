//! A store's reply to a read: each item gets its provenance, and is judged by itself.

use std::collections::HashMap;

use bytes::Bytes;

use super::line::MAX_DEPTH;
use super::{adapter_of, edits, part, tidy};
use crate::call::{Action, Code, Item, Mode, Name, Part, Refusal, Resource, splice};
use crate::clock::Time;
use crate::gateway::{Exchange, Gateway};
use crate::json::Rules;
use crate::memory::owner_of;
use crate::stores::{Collection, Form, State, cut_out};
use crate::trace::Version;

pub struct Reading {
    pub upstream: Name,
    pub collection: Collection,
    pub form: Form,
    pub is_partial: bool,
}

impl Reading {
    /// Gives what takes the reply's place, if anything does.
    pub async fn govern(
        &self,
        reply: Bytes,
        gateway: &Gateway,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>, Refusal> {
        let (register, adapter) = (&gateway.register, adapter_of(&gateway.config, &self.upstream)?);
        let parsed = Part::json(reply.clone(), Rules::strict(MAX_DEPTH)).ok();
        let rows = parsed.as_ref().and_then(|it| adapter.rows(self.form, it.arguments()?.root));
        let rows = rows.ok_or_else(|| {
            Refusal::new(
                Code::UpstreamFailed,
                "the store's reply is not of the form that this route has",
            )
        })?;
        let own =
            register.resource(&self.upstream, self.collection.name.as_deref(), exchange.policies());
        let hashes: Vec<_> = rows
            .iter()
            .map(|row| register.hash(&self.upstream, &self.collection, &row.key))
            .collect();
        let known = register.known(hashes.iter().map(String::as_str)).await?;
        let (mut changes, mut withheld, mut others) = (Vec::new(), Vec::new(), HashMap::new());
        let mut counts = HashMap::new();
        for ((row, hash), known) in rows.iter().zip(hashes).zip(known) {
            let (resource, is_readable) = match row
                .collection
                .as_deref()
                .filter(|it| Some(*it) != self.collection.name.as_deref())
            {
                None => (own.clone(), true),
                Some(name) => Clone::clone(others.entry(name).or_insert_with(|| {
                    let resource =
                        register.resource(&self.upstream, Some(name), exchange.policies());
                    (resource.clone(), exchange.would_allow(Action::Read, &resource))
                })),
            };
            let count = counts.entry(resource.clone()).or_insert(0);
            *count += 1;
            if let Some(most) = gateway
                .config
                .namespace(&resource)
                .map(|it| it.max_results)
                .filter(|most| *count == most + 1)
            {
                let reason = format!(
                    "it has more items than its collection's `max_results` of {most}; ask for fewer"
                );
                exchange.object(Refusal::new(Code::TooManyResults, reason))?;
            }
            let state = known.resolve(
                row.matcher(&hash, self.is_partial, &gateway.keys),
                exchange.request().time,
            );
            let pieces = row.pieces.iter().copied().chain(row.echo.map(|echo| ("", echo)));
            let pieces = pieces.map(|(name, value)| (name, value.span()));
            let is_hidden = !is_readable
                || row.parent.is_some_and(|parent| withheld.get(parent) == Some(&true))
                || !is_there(&state, &resource, gateway, exchange);
            let item = Item {
                parts: pieces
                    .clone()
                    .map(|(name, span)| part(name, reply.slice(span)))
                    .collect::<Result<_, _>>()?,
                memory_key: Some(hash.clone()),
                resource: Some(resource),
                provenance: Some(state.provenance.clone()),
                ..Item::default()
            };
            let is_judged = !is_hidden || exchange.subject().mode == Mode::Shadow;
            let received = match is_judged.then(|| exchange.receive_stored(item)) {
                Some(Err(denial)) if self.form == Form::One => return Err(denial),
                judged => judged.and_then(Result::ok),
            };
            if is_hidden || received.is_none() {
                exchange.leave_out();
            }
            if let Some(item) = &received {
                let record = Some(state.provenance.record.clone()).filter(|id| !id.is_empty());
                exchange.give(
                    Version { memory_key: hash, version: state.number, record },
                    &state.provenance,
                );
                changes.extend(edits(pieces, item, &reply));
            }
            withheld.push(received.is_none());
        }
        exchange.release().await?;
        changes
            .extend(cut_out(rows.iter().zip(&withheld).filter(|(_, is)| **is).map(|(row, _)| row)));
        Ok((!changes.is_empty()).then(|| splice(&reply, tidy(changes))))
    }
}

/// Whether its collection's settings let the caller have it.
fn is_there(state: &State, resource: &Resource, gateway: &Gateway, exchange: &Exchange) -> bool {
    let (Some(settings), provenance) = (gateway.config.namespace(resource), &state.provenance)
    else {
        return false;
    };
    let owner = owner_of(settings, &exchange.subject().caller, &gateway.keys);
    // Nobody knows when an item was written that the gateway never saw.
    let has_expired = provenance.written_at != Time::default()
        && settings.retains_until(provenance).is_some_and(|time| time <= exchange.request().time);
    owner.is_ok_and(|owner| owner.is_none() || owner == provenance.owner)
        && !has_expired
        && !settings.quarantines(provenance)
}
