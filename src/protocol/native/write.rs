//! Writes and deletes. One by itself is a transaction of one.

use std::collections::HashSet;
use std::time::Duration;

use http::Response;
use serde_json::json;

use super::blob::Upload;
use super::input::{self, Fields, malformed};
use super::reply::{self, Page, Shown};
use super::{Job, Native, Parsed, at, embed};
use crate::call::{Action, Code, Item, Mode, Name, Refusal, Resource};
use crate::clock::Time;
use crate::config::Tier;
use crate::gateway::{Exchange, Preparation};
use crate::memory::{
    Absence, Address, Batch, Condition, End, Operation, Reference, Sight, Step, Vector, Verb,
};
use crate::protocol::Front;
use crate::trace::{Receipt, Version};
use crate::upstream::Body;

const MAX_OPERATIONS: usize = 100;

pub(super) struct Writing {
    /// One for each of the call's items.
    drafts: Vec<Draft>,
    is_transaction: bool,
    batch: Option<Batch>,
}

/// An operation whose value may yet be sanitized.
pub(super) struct Draft {
    pub place: Place,
    verb: Verb,
    condition: Condition,
    ttl: Option<Duration>,
    stale_after: Option<Duration>,
    vector: Option<Vector>,
}

pub(super) enum Place {
    Key(Address),
    /// A blob's address is that of its content as it is stored.
    Content(Upload),
}

pub(super) fn action(verb: Verb) -> Action {
    match verb {
        Verb::Put => Action::Write,
        Verb::End(_) | Verb::Revoke(_) => Action::Delete,
        Verb::Check => Action::Read,
    }
}

impl Draft {
    pub fn new(place: Place, verb: Verb) -> Self {
        Self { place, verb, condition: Condition::None, ttl: None, stale_after: None, vector: None }
    }

    /// What an approval is tied to, beside the item.
    fn options(&self) -> impl Iterator<Item = (&'static str, String)> {
        let periods = [("ttl", self.ttl), ("stale_after", self.stale_after)];
        let periods =
            periods.into_iter().filter_map(|(name, period)| Some((name, format!("{:?}", period?))));
        let condition = (!matches!(self.condition, Condition::None))
            .then(|| ("if", format!("{:?}", self.condition)));
        let vector = self.vector.as_ref().map(|vector| ("vector", vector.digest()));
        let media = if let Place::Content(upload) = &self.place {
            Some(("content_type", upload.content_type.clone()))
        } else {
            None
        };
        periods.chain(condition).chain(vector).chain(media)
    }
}

impl Native<'_> {
    pub(super) async fn parse_change(&mut self, namespace: &Name, key: &str, verb: Verb) -> Parsed {
        let address = self.address(namespace, key)?;
        let body = self.json(verb == Verb::Put).await?;
        let (item, mut draft) = self.draft(address, verb, Fields::of(&body), ("the body", &[]))?;
        draft.condition =
            input::condition(&self.inbound.head.headers)?.map(Into::into).unwrap_or_default();
        if self.is_scratch(namespace) {
            // A call that waits for an approval is stored.
            self.body = None;
        }
        Ok(self.single(item, draft))
    }

    pub(super) async fn parse_revoke(&mut self, reference: &Reference) -> Parsed {
        self.query(&[])?;
        // Shadow mode's sight reaches a version in quarantine. What may be done to it is asked later.
        let sight = Sight { mode: Mode::Shadow, now: Time::now() };
        let mut fetch =
            self.front.gateway.memory.fetch(vec![reference.clone().into()], sight).await?;
        let version = fetch.only().await?.or_else(|absence| match absence {
            Absence::Ended(version) => Ok(*version),
            _ => Err(Refusal::from(&Absence::NotFound)),
        })?;
        let address = self.address(&reference.namespace, &version.key)?;
        if address.hash != reference.hash {
            return Err((&Absence::NotFound).into());
        }
        Ok(self.single(
            at(Action::Delete, &address),
            Draft::new(Place::Key(address), Verb::Revoke(version.number)),
        ))
    }

    pub(super) fn single(&mut self, item: Item, draft: Draft) -> (Vec<Item>, Job) {
        self.settings.extend(draft.options().map(|(name, text)| (name, text.into())));
        (
            vec![item],
            Job::Write(Writing { drafts: vec![draft], is_transaction: false, batch: None }),
        )
    }

    pub(super) async fn parse_transaction(&mut self) -> Parsed {
        let body = self.json(true).await?;
        let fields = Fields::of(&body).only("the body", &["operations"])?;
        let given: Vec<_> = fields
            .get("operations")
            .iter()
            .flat_map(|it| it.elements())
            .take(MAX_OPERATIONS + 1)
            .collect();
        if given.is_empty() || given.len() > MAX_OPERATIONS {
            let code = if given.is_empty() { Code::Malformed } else { Code::TooLarge };
            return Err(Refusal::new(
                code,
                format!("`operations` must be a list of 1 to {MAX_OPERATIONS}"),
            ));
        }
        let (mut items, mut drafts, mut summary, mut named) =
            (Vec::new(), Vec::new(), Vec::new(), [HashSet::new(), HashSet::new()]);
        for (number, object) in (1..).zip(given) {
            let numbered = |refusal: Refusal| Refusal {
                reason: format!("operation {number}: {refusal}"),
                ..refusal
            };
            let (op, item, draft) = self.operation(fields.within(object)).map_err(numbered)?;
            let [appended, others] = &mut named;
            let is_repeat = item.memory_key.clone().is_some_and(|hash| match &*op {
                "append" => {
                    others.contains(&hash)
                        || !(appended.insert(hash) || matches!(draft.condition, Condition::None))
                }
                _ => appended.contains(&hash) || !others.insert(hash),
            });
            if is_repeat {
                let reason = "it names the key of an earlier one, which only `append` without `if_match` may";
                return Err(numbered(Refusal::new(Code::Ambiguous, reason)));
            }
            summary.push(
                draft.options().fold(op, |text, (name, value)| format!("{text} {name}={value}")),
            );
            items.push(item);
            drafts.push(draft);
        }
        self.settings.push(("operations", summary.join("; ").into()));
        Ok((items, Job::Write(Writing { drafts, is_transaction: true, batch: None })))
    }

    fn operation(&self, fields: Fields<'_>) -> Result<(String, Item, Draft), Refusal> {
        let (op, namespace) =
            (fields.required("op")?.trim().to_ascii_lowercase(), fields.required("namespace")?);
        let (namespace, settings) = self.front.gateway.memory.namespace(namespace.trim())?;
        let verb = match (&*op, &settings.tier) {
            (_, Tier::Scratch { .. }) => {
                return Err(malformed("scratch memory is not durable, so it is in no transaction"));
            }
            ("put", Tier::Blob) => {
                let (item, draft) = self.inline_blob(namespace, fields)?;
                return Ok((op, item, draft));
            }
            ("append", Tier::Log { .. }) => Verb::Put,
            ("put" | "invalidate", Tier::Log { .. }) => {
                return Err(malformed("a log takes `append`, `delete` and `check`"));
            }
            ("put", _) => Verb::Put,
            ("delete", _) => Verb::End(End::Deleted),
            ("invalidate", _) => Verb::End(End::Invalidated),
            ("check", _) if fields.get("if_match").is_some() => Verb::Check,
            ("check", _) => return Err(malformed("`check` needs `if_match`")),
            _ => {
                return Err(malformed(
                    "`op` must be `put`, `delete`, `invalidate`, `check`, or for a log `append`",
                ));
            }
        };
        let address = self.address(namespace, &fields.required("key")?)?;
        let (item, mut draft) =
            self.draft(address, verb, fields, ("it", &["op", "namespace", "key", "if_match"]))?;
        draft.condition = match fields.number("if_match")? {
            None => Condition::None,
            Some(0) => Condition::Absent,
            Some(number) => Condition::OneOf(vec![number]),
        };
        Ok((op, item, draft))
    }

    /// `what` names the object, which may have the fields `also` beside those of a write.
    fn draft(
        &self,
        address: Address,
        verb: Verb,
        fields: Fields<'_>,
        (what, also): (&str, &[&str]),
    ) -> Result<(Item, Draft), Refusal> {
        let (tier, mut item) = (
            &self.front.gateway.memory.namespace(&address.namespace)?.1.tier,
            at(action(verb), &address),
        );
        let own: &[&str] = match (verb, tier) {
            (Verb::Put, Tier::Vector { .. }) => &["value", "vector", "ttl", "stale_after"],
            (Verb::Put, _) => &["value", "ttl", "stale_after"],
            _ => &[],
        };
        let (fields, mut draft) =
            (fields.only(what, &[also, own].concat())?, Draft::new(Place::Key(address), verb));
        if verb == Verb::Put {
            item.parts.push(
                fields.part("value")?.ok_or_else(|| malformed(format!("{what} lacks `value`")))?,
            );
            (draft.ttl, draft.stale_after) =
                (fields.duration("ttl")?, fields.duration("stale_after")?);
        }
        if let (Verb::Put, Tier::Vector { dimensions, embeddings }) = (verb, tier) {
            let vector = fields.get("vector").map(|given| input::vector(given, *dimensions));
            draft.vector =
                vector.transpose().map_err(|cause| malformed(format!("`vector` {cause}")))?;
            if draft.vector.is_none() && embeddings.is_none() {
                return Err(malformed(
                    "`vector` is missing, and the namespace has no `embeddings`",
                ));
            }
        }
        Ok((item, draft))
    }

    pub(super) fn is_scratch(&self, namespace: &str) -> bool {
        matches!(
            self.front.config.memory.get(namespace).map(|it| &it.tier),
            Some(Tier::Scratch { .. })
        )
    }
}

impl Writing {
    pub async fn prepare(
        &mut self,
        front: &Front,
        preparation: &mut Preparation<'_>,
    ) -> Result<(), Refusal> {
        let (memory, mut operations, mut authors) = (&front.gateway.memory, Vec::new(), Vec::new());
        for (number, (draft, item)) in (1..).zip(self.drafts.drain(..).zip(preparation.items)) {
            let Draft { place, verb, condition, ttl, stale_after, vector } = draft;
            let content = item.parts.first().map(|part| part.raw().clone()).unwrap_or_default();
            let checked = match place {
                Place::Content(upload) => {
                    upload.resolve(content, front, &preparation.subject.caller)
                }
                Place::Key(address) if verb == Verb::Put => memory
                    .namespace(&address.namespace)?
                    .1
                    .check(&content)
                    .map(|()| (address, content, None)),
                Place::Key(address) => Ok((address, content, None)),
            };
            let (address, value, blob) = checked.map_err(|refusal| match self.is_transaction {
                true => Refusal { reason: format!("operation {number}: {refusal}"), ..refusal },
                false => refusal,
            })?;
            preparation.record.memory_key.get_or_insert_with(|| address.hash.clone());
            preparation.record.versions.volatile =
                matches!(memory.namespace(&address.namespace)?.1.tier, Tier::Scratch { .. });
            let provenance = preparation.provenance(number - 1);
            authors.push(provenance.author);
            operations.push(Operation {
                address,
                verb,
                condition,
                value,
                provenance,
                ttl,
                stale_after,
                vector,
                blob,
            });
        }
        let sight = Sight { mode: preparation.subject.mode, now: preparation.record.time };
        let batch = memory.stage(operations, sight).await?;
        for ((step, item), author) in batch.steps.iter().zip(preparation.items).zip(authors) {
            let Step { address, written, replaces, .. } = step;
            if let Some(old) = replaces {
                preparation.may_replace(item, author, old)?;
            }
            let named =
                |version: u64| Version { memory_key: address.hash.clone(), version, record: None };
            preparation.record.versions.written.extend(written.as_ref().map(|it| named(it.number)));
        }
        self.batch = Some(batch);
        Ok(())
    }

    pub async fn apply(
        self,
        front: &Front,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let mut batch = self.batch.ok_or_else(|| malformed("there is nothing to write"))?;
        embed::fill(front, &mut batch, exchange).await?;
        front
            .gateway
            .memory
            .commit(&mut batch, exchange.request().user.as_deref(), receipt)
            .await?;
        let (mut page, steps) = (Page::new(front), batch.into_steps());
        let hides = exchange.subject().mode == Mode::Enforce;
        fn result(step: &Step, hides: bool) -> Option<Shown<'_>> {
            let mut shown = Shown::about(step.written.as_ref().or(step.same.as_ref())?);
            shown.quarantined = step.quarantined && hides;
            // Whoever revokes has given only a reference, and a key is its writer's text.
            shown.key = shown
                .key
                .filter(|_| step.written.as_ref().is_none_or(|it| it.ended != Some(End::Revoked)));
            Some(shown)
        }
        let (false, [step]) = (self.is_transaction, &*steps) else {
            let each = steps
                .iter()
                .map(|step| result(step, hides).map_or(b"null".into(), |it| it.write()));
            page.items = each.collect();
            return Ok(page.finish("results", &json!({})));
        };
        let Some(shown) = result(step, hides) else {
            return Ok(reply::absent(
                step.found.as_ref().err().unwrap_or(&Absence::NotFound),
                exchange,
            ));
        };
        let resource = Resource::Memory(step.address.namespace.clone());
        let is_log = matches!(
            front.gateway.memory.namespace(&step.address.namespace)?.1.tier,
            Tier::Log { .. }
        );
        let ends = step
            .written
            .as_ref()
            .is_some_and(|it| matches!(it.ended, Some(End::Deleted | End::Invalidated)));
        let (Ok(found), true) = (&step.found, ends && !is_log) else { return Ok(page.one(&shown)) };
        // The right to delete an item is no right to see it.
        let visible = exchange.would_allow(Action::Read, &resource)
            && page.makes_room(found).unwrap_or(false);
        let received = visible.then(|| reply::sift(found.clone(), exchange)).flatten();
        let mut old =
            received.as_ref().map_or(Shown::about(found), |it| Shown::given(it, exchange));
        old.quarantined = shown.quarantined;
        Ok(page.one(&old))
    }
}
