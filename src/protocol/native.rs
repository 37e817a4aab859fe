//! The native memory API: `PUT`, `GET` and `DELETE` on `/v1/memory/{namespace}/{key}`.

use std::time::Duration;

use bytes::Bytes;
use http::header::{ALLOW, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderValue, Method, Response};
use tokio_util::sync::CancellationToken;

use super::problem::problem;
use super::{Front, Inbound, path};
use crate::call::{
    Action, Call, Code, Decision, Item, Mode, Name, Part, Provenance, Refusal, Resource, Subject,
    Tool,
};
use crate::clock::{self, Time};
use crate::config::{Namespace, Tier};
use crate::gateway::{Exchange, Handled, Sent, Target};
use crate::json::{Rules, Type, Value};
use crate::memory::{ItemVersion, Memory, Slot};
use crate::trace::{DecisionRecord, Receipt, Version, Versions};
use crate::upstream::{Body, full};

const MAX_KEY: usize = 1024;

pub(super) async fn serve(front: &Front, mut inbound: Inbound) -> Handled<Response<Body>> {
    let (action, namespace, key) = match route(front, &inbound) {
        Ok(routed) => routed,
        Err(refusal) => return refuse(front, inbound, refusal, "GET, PUT, DELETE").await,
    };
    let (mut item, mut ttl, mut body, mut flaw) = (Item::default(), None, Bytes::new(), None);
    match read(front, &mut inbound, &action, &key).await {
        Ok(None) => {}
        Ok(Some((value, given, whole))) => (item, ttl, body) = (Item::of(value), given, whole),
        Err(refusal) => flaw = Some(refusal),
    }
    item.key = Some(key.clone());
    let subject = Subject {
        // The gateway is the store here, so even shadow mode has nowhere to pass a bad request.
        mode: if flaw.is_some() { Mode::Enforce } else { front.mode(&inbound, None) },
        caller: inbound.caller.clone(),
        tool: Tool::named(action.name().into()),
        action: action.clone(),
        resource: Resource::Memory(namespace.clone()),
    };
    let value = item.parts.first().map(|part| part.raw().clone()).unwrap_or_default();
    let (memory, Inbound { arrival, head, hung_up, .. }) = (&front.memory, &inbound);
    let request = (head, body, hung_up);
    let operation = Operation {
        memory,
        request,
        action,
        namespace,
        key,
        value,
        ttl,
        slot: None,
        current: None,
    };
    front.gateway.handle(*arrival, Call { subject, items: vec![item], flaw }, operation).await
}

/// `allowed` are the methods that the route takes.
pub(super) async fn refuse(
    front: &Front,
    inbound: Inbound,
    refusal: Refusal,
    allowed: &'static str,
) -> Handled<Response<Body>> {
    let mut handled =
        front.gateway.turn_away(inbound.arrival, Some(inbound.caller.agent.clone()), refusal).await;
    if let Err(refusal @ Refusal { code: Code::MethodNotAllowed, .. }) = &handled.result {
        let mut response = problem(refusal, Decision::Deny, handled.record.as_deref());
        response.headers_mut().insert(ALLOW, HeaderValue::from_static(allowed));
        handled.result = Ok(response);
    }
    handled
}

fn route(front: &Front, inbound: &Inbound) -> Result<(Action, Name, String), Refusal> {
    let unknown = |reason| Refusal::new(Code::UnknownRoute, reason);
    let (namespace, key) = match inbound.path.segments.as_slice() {
        [memory, namespace, key @ ..] if memory == "memory" && !key.is_empty() => {
            (path::decode(namespace), key)
        }
        _ => {
            return Err(unknown(
                "there is no such route; there are /v1/memory/{namespace}/{key}, /v1/reveal and /v1/approvals/{id}",
            ));
        }
    };
    let (namespace, Namespace { tier: Tier::Persistent }) =
        (front.config.memory.get_key_value(&*namespace))
            .ok_or_else(|| unknown("the config has no such memory namespace"))?;
    let action = match inbound.head.method {
        Method::PUT => Action::Write,
        Method::GET => Action::Read,
        Method::DELETE => Action::Delete,
        _ => {
            return Err(Refusal::new(
                Code::MethodNotAllowed,
                "a memory item takes GET, PUT and DELETE",
            ));
        }
    };
    Ok((action, namespace.clone(), path::decode(&key.join("/")).into_owned()))
}

/// The value and the lifetime of a write, and all of its body.
async fn read(
    front: &Front,
    inbound: &mut Inbound,
    action: &Action,
    key: &str,
) -> Result<Option<(Part, Option<Duration>, Bytes)>, Refusal> {
    let malformed = |reason: &str| Refusal::new(Code::Malformed, reason);
    inbound.path.check(true)?;
    if key.len() > MAX_KEY {
        return Err(malformed(&format!("a key is at most {MAX_KEY} bytes")));
    } else if inbound.head.uri.query().is_some_and(|query| !query.is_empty()) {
        return Err(malformed("this route takes no query; write a `?` in a key as %3F"));
    } else if ["if-match", "if-none-match"]
        .iter()
        .any(|name| inbound.head.headers.contains_key(*name))
    {
        return Err(malformed("conditional requests are not supported"));
    } else if *action != Action::Write {
        return Ok(None);
    }
    let rules = Rules::strict(front.config.http.max_json_depth);
    let body = Part::json(
        inbound.body.read_request(&inbound.head.headers, &front.config.http).await?,
        rules,
    )?;
    let root = body.arguments().map(|arguments| arguments.root);
    let only_known = |root: &Value<'_>| {
        root.members().all(|(key, _)| matches!(key.as_str().as_deref(), Some("value" | "ttl")))
    };
    let value = (root.filter(only_known).and_then(|root| root.get("value"))).ok_or_else(|| {
        malformed(r#"the body must be {"value": ...}, with an optional "ttl" and nothing else"#)
    })?;
    let ttl = root.and_then(|root| root.get("ttl")).filter(|ttl| ttl.ty() != Type::Null);
    let ttl = ttl.map(|ttl| clock::parse_duration(&ttl.as_str().unwrap_or_default()));
    let ttl = ttl.transpose().map_err(|error| malformed(&format!("`ttl`: {error}")))?;
    Ok(Some((Part::json(body.raw().slice(value.span()), rules)?, ttl, body.raw().clone())))
}

struct Operation<'a> {
    memory: &'a Memory,
    request: (&'a Parts, Bytes, &'a CancellationToken),
    action: Action,
    namespace: Name,
    key: String,
    value: Bytes,
    ttl: Option<Duration>,
    slot: Option<Slot>,
    /// What a read or a delete found.
    current: Option<ItemVersion>,
}

impl Target for Operation<'_> {
    type Answer = Response<Body>;
    type Reply = Response<Body>;

    fn sent(&self) -> Sent<'_> {
        let (head, body, hung_up) = &self.request;
        let settings = Vec::from_iter(self.ttl.map(|ttl| ("ttl", format!("{ttl:?}").into())));
        Sent { settings, ..Sent::new(head, Some(body.clone()), hung_up) }
    }

    async fn prepare(&mut self, record: &DecisionRecord) -> Result<Versions, Refusal> {
        let memory_key = record.memory_key.clone().unwrap_or_default();
        let slot = self.memory.slot(&memory_key, self.action != Action::Read, record.time).await?;
        if self.action != Action::Write {
            self.current = self.memory.read(&slot, record.time).await?;
        }
        let version = |version, record| Version { memory_key: memory_key.clone(), version, record };
        let read = self
            .current
            .iter()
            .map(|found| version(found.version, Some(found.provenance.record.clone())));
        let writes = self.action == Action::Write
            || (self.action == Action::Delete && self.current.is_some());
        let versions = Versions {
            read: read.collect(),
            written: Vec::from_iter(writes.then(|| version(slot.newest + 1, None))),
        };
        self.slot = writes.then_some(slot);
        Ok(versions)
    }

    async fn forward(
        mut self,
        sanitized: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        if let Some(part) = sanitized.iter().flatten().flat_map(|item| &item.parts).next() {
            self.value = part.raw().clone();
        }
        if let Some(slot) = self.slot.take() {
            let written = self.next_version(&slot, exchange, receipt);
            self.memory.write(slot, &written, receipt).await?;
            if self.action == Action::Write {
                exchange.answered(200);
                return Ok(reply(&written, None));
            }
        }
        let Some(found) = self.current else {
            exchange.answered(404);
            let absent = Refusal::new(Code::NotFound, "there is no such item");
            return Ok(problem(&absent, exchange.request().verdict.decision, Some(receipt.id())));
        };
        exchange.answered(200);
        let value = Part::json(found.value.clone(), Rules::lenient(512))?;
        let item = Item {
            key: Some(self.key),
            provenance: Some(found.provenance.clone()),
            ..Item::of(value)
        };
        // The right to delete an item is no right to see it.
        let visible = self.action == Action::Read || exchange.would_allow(Action::Read);
        let received = if visible { Some(exchange.receive(item).await) } else { None };
        let value = match received {
            Some(Ok(None)) => Some(found.value.clone()),
            Some(Ok(Some(sanitized))) => sanitized.parts.first().map(|part| part.raw().clone()),
            Some(Err(refusal)) if self.action == Action::Read => return Err(refusal),
            Some(Err(_)) | None => None,
        };
        Ok(reply(&found, value))
    }

    fn deliver(answer: Response<Body>, exchange: Exchange) -> Response<Body> {
        exchange.complete();
        answer
    }
}

impl Operation<'_> {
    fn next_version(&self, slot: &Slot, exchange: &Exchange, receipt: &Receipt) -> ItemVersion {
        let (caller, record) = (&exchange.subject().caller, exchange.request());
        let provenance = Provenance {
            writer: caller.agent.clone(),
            author: caller.author,
            session: record.session.clone().unwrap_or_default(),
            labels: caller.labels.clone(),
            written_at: record.time,
            record: receipt.id().to_owned(),
            policy_version: record.policy_version.clone(),
            parent_span: record.parent_span.clone(),
            content_hash: record
                .sanitized_hash
                .clone()
                .or(record.content_hash.clone())
                .unwrap_or_default(),
        };
        ItemVersion {
            namespace: self.namespace.clone(),
            key: self.key.clone(),
            version: slot.newest + 1,
            provenance,
            expires_at: self.ttl.map(|ttl| Time::now().after(ttl)),
            value: self.value.clone(),
        }
    }
}

/// The value is spliced in as it was stored, so its numbers are never encoded again.
fn reply(item: &ItemVersion, value: Option<Bytes>) -> Response<Body> {
    let fields = serde_json::json!({ "version": item.version, "expires_at": item.expires_at, "provenance": item.provenance });
    let mut body = fields.to_string().into_bytes();
    if let Some(value) = value {
        body.splice(..1, [&br#"{"value":"#[..], &value, b","].concat());
    }
    let mut response = Response::new(full(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}
