//! `/{upstream}/...` for the stores that speak HTTP.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use bytes::Bytes;
use http::request::Parts;
use http::{Method, Response};
use tokio_util::sync::CancellationToken;

use super::{Answered, Line, Planned, Reading, Setback, line, subject};
use crate::call::{
    self, Action, Call, Code, Item, Mode, Name, Part, Place, Refusal, Subject, Tool,
};
use crate::config;
use crate::gateway::{Exchange, Gateway, Handled, Preparation, Sent, Target};
use crate::json::Rules;
use crate::protocol::media::Media;
use crate::protocol::relay::{self, Answer, Plain, Sieve, Terms, headers};
use crate::protocol::{Front, Inbound};
use crate::recent::Recent;
use crate::segment::sha256;
use crate::stores::{Adapter, Collection, Errand, Plan, Request, adapter};
use crate::sync::lock;
use crate::trace::Receipt;
use crate::upstream::{Body, Upstream, full};

/// How long a collection that is renamed behind our back goes by its earlier name.
const NAMED_FOR: Duration = Duration::from_secs(60);

#[derive(Debug)]
pub struct Remote {
    pub upstream: Upstream,
    name: Name,
    kind: config::StoreKind,
    mode: Option<Mode>,
    terms: Terms,
    /// By the paths that they were looked up at.
    collections: Mutex<Recent<String, (Collection, Instant)>>,
}

struct Passing<'a> {
    front: &'a Front,
    store: &'a Remote,
    inbound: Inbound,
    /// The body as it was judged.
    body: Bytes,
    /// `None` for what shadow mode passes on unread.
    planned: Option<Planned>,
}

/// The gateway's own call for a collection's name and id.
struct LookUp<'a> {
    store: &'a Remote,
    errand: &'a Errand,
    request: (&'a Parts, &'a CancellationToken),
}

/// Judges a reply: by its items if it has any, and otherwise as a whole.
pub(super) struct Returned {
    items: Option<(Reading, Arc<Gateway>)>,
    plain: Plain,
}

impl Remote {
    pub fn new(
        name: &Name,
        config: &config::Upstream,
        store: &config::Store,
        upstream: Upstream,
    ) -> Self {
        let (name, kind, mode, terms) = (name.clone(), store.kind, config.mode, Terms::of(config));
        Self { upstream, name, kind, mode, terms, collections: Recent::new(1024).into() }
    }

    pub(in crate::protocol) async fn serve(
        &self,
        front: &Front,
        mut inbound: Inbound,
    ) -> Handled<Response<Body>> {
        headers::drop_named_by_connection(&mut inbound.head.headers);
        inbound.arrival.link.inspect(|link| link.pass_on(&mut inbound.head.headers));
        let (method, path) = (inbound.head.method.as_str(), &inbound.path);
        let shown =
            if ["GET", "POST", "PUT", "DELETE"].contains(&method) { method } else { "OTHER" };
        let tool = Tool {
            judged: format!("{method} {}", path.normal()).into(),
            recorded: format!("{shown} {}", path.template()).into(),
        };
        let mut subject =
            subject(&self.name, inbound.caller.clone(), front.mode(&inbound, self.mode), tool);
        let mut passing =
            Passing { front, store: self, inbound, body: Bytes::new(), planned: None };
        let (items, flaw) = match passing.read(&mut subject).await {
            Ok(items) => (items, None),
            // What the store says of a collection that it does not have is the answer to the call.
            Err(Ok(handled)) => return *handled,
            Err(Err(flaw)) => {
                let unread = Part::binary(Place::Body, passing.inbound.body.read_so_far().clone());
                (vec![Item { unscanned: true, ..Item::of(unread) }], Some(flaw))
            }
        };
        // A request that was cut off cannot be passed on, even in shadow mode.
        subject.mode = if passing.inbound.body.is_broken() { Mode::Enforce } else { subject.mode };
        front.gateway.handle(passing.inbound.arrival, Call { subject, items, flaw }, passing).await
    }

    fn adapter(&self) -> &'static dyn Adapter {
        adapter(self.kind)
    }
}

/// Why a request is no call that can be judged: it has been answered, or it has a flaw.
type Unread = Result<Box<Handled<Response<Body>>>, Refusal>;

impl Passing<'_> {
    async fn read(&mut self, subject: &mut Subject) -> Result<Vec<Item>, Unread> {
        let Inbound { head, path, body, .. } = &mut self.inbound;
        path.check(false).and_then(|()| headers::refuse_overrides(&head.headers)).map_err(Err)?;
        self.body = body.read_request(&head.headers, &self.front.config.http).await.map_err(Err)?;
        let mut plan = self.plan(&self.body).map_err(Err)?;
        if let Some(errand) = plan.look_up.take() {
            plan.collection = Some(Box::pin(self.look_up(&errand, subject)).await?);
        }
        let planned = Planned::new(&self.store.name, plan);
        let items = planned.items(&self.body, subject, &self.front.gateway).map_err(Err)?;
        self.planned = Some(planned);
        Ok(items)
    }

    fn plan(&self, body: &Bytes) -> Result<Plan, Refusal> {
        let (Inbound { head, path, .. }, rules) =
            (&self.inbound, Rules::strict(self.front.config.http.max_json_depth));
        let body = (!body.is_empty()).then(|| Part::json(body.clone(), rules));
        let steps: Vec<_> = path.segments.iter().map(String::as_str).collect();
        let root = body.iter().flatten().find_map(Part::arguments).map(|arguments| arguments.root);
        let request = Request {
            method: head.method.as_str(),
            steps: &steps,
            query: head.uri.query().unwrap_or_default(),
            body: root,
        };
        match (self.store.adapter().plan(&request), body) {
            (Err(unknown @ Refusal { code: Code::UnknownTool, .. }), _) => Err(unknown),
            (_, Some(Err(unread))) => Err(unread),
            (plan, _) => plan,
        }
    }

    async fn look_up(&mut self, errand: &Errand, subject: &Subject) -> Result<Collection, Unread> {
        let (store, Inbound { arrival, head, hung_up, .. }) = (self.store, &self.inbound);
        // A name can go to another collection at any time, and an id cannot.
        let known = lock(&store.collections)
            .get(&errand.path)
            .cloned()
            .filter(|_| head.method != Method::DELETE);
        if let Some((collection, _)) = known.filter(|(_, since)| since.elapsed() < NAMED_FOR) {
            return Ok(collection);
        }
        let call = Call {
            subject: Subject { tool: Tool::named("look-up".into()), ..subject.clone() },
            items: Vec::new(),
            flaw: None,
        };
        let mut arrival = *arrival;
        (arrival.approval, arrival.link) = (None, arrival.link.map(|link| link.sibling()));
        let Handled { decision, enforced, record, result } = self
            .front
            .gateway
            .handle(arrival, call, LookUp { store, errand, request: (head, hung_up) })
            .await;
        let result = match result {
            Ok(Ok(reply)) => {
                let found = serde_json::from_slice(&reply)
                    .ok()
                    .and_then(|it| store.adapter().collections(&it)?.pop());
                let found =
                    found.ok_or_else(|| Err(line::failed("it did not describe the collection")))?;
                lock(&store.collections)
                    .insert(errand.path.clone(), (found.clone(), Instant::now()));
                return Ok(found);
            }
            _ if subject.mode == Mode::Shadow => {
                return Err(Err(line::failed("it does not tell which collection this is")));
            }
            Ok(Err(mut reply)) => {
                headers::prepare_reply(reply.headers_mut());
                Ok(reply.map(full))
            }
            Err(refusal) => Err(refusal),
        };
        Err(Ok(Handled { decision, enforced, record, result }.into()))
    }
}

impl Target for LookUp<'_> {
    type Answer = Result<Bytes, Box<Response<Bytes>>>;
    type Reply = Self::Answer;

    fn sent(&self) -> Sent<'_> {
        Sent::new(self.request.0, None, self.request.1)
    }

    async fn forward(
        self: Box<Self>,
        _: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Self::Answer, Refusal> {
        let answer = match Line::Http(&self.store.upstream).ask(self.errand, receipt).await {
            Ok(reply) => Ok(reply),
            Err(Setback::Store(reply)) => Err(reply),
            Err(Setback::Refused(refusal)) => return Err(refusal),
        };
        exchange.answered(answer.as_ref().map_or_else(|reply| reply.status().as_u16(), |_| 200));
        Ok(answer)
    }

    fn deliver(answer: Self::Answer, exchange: Exchange) -> Self::Reply {
        exchange.complete();
        answer
    }
}

impl Target for Passing<'_> {
    type Answer = Answer<Returned>;
    type Reply = Response<Body>;

    /// Ids, vectors and limits are in no item, and an approval has to be tied to them too.
    fn sent(&self) -> Sent<'_> {
        let Inbound { head, path, hung_up, .. } = &self.inbound;
        let query = head.uri.query().map(|query| ["?", query].concat()).unwrap_or_default();
        let settings = vec![
            ("request", format!("{} {}{query}", head.method, path.normal()).into()),
            ("sha256", hex::encode(sha256(&[&self.body])).into()),
        ];
        Sent { settings, ..Sent::new(head, Some(self.body.clone()), hung_up) }
    }

    async fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<(), Refusal> {
        self.planned
            .as_mut()
            .map_or(Ok(()), |planned| planned.prepare(preparation, &self.front.gateway))
    }

    async fn forward(
        mut self: Box<Self>,
        changed: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Self::Answer, Refusal> {
        let edits = self
            .planned
            .as_ref()
            .zip(changed)
            .map(|(planned, items)| planned.edits(&items, &self.body));
        let changed =
            edits.filter(|edits| !edits.is_empty()).map(|edits| call::splice(&self.body, edits));
        if let Some(plan) = changed.as_ref().map(|body| self.plan(body)).transpose()? {
            self.planned.as_mut().map_or(Ok(()), |planned| planned.revise(plan))?;
        }
        let Self { front, store, inbound: Inbound { head, path, body, .. }, planned, .. } = *self;
        let (gateway, mode, line) =
            (&front.gateway, exchange.subject().mode, Line::Http(&store.upstream));
        let begun = match &planned {
            Some(planned) => Box::pin(planned.begin(&line, gateway, exchange)).await,
            None => Ok(None),
        };
        let writes = mode == Mode::Enforce
            && matches!(exchange.subject().action, Action::Write | Action::Delete);
        let query = writes.then(|| store.adapter().write_query(head.uri.query())).flatten();
        let path = if mode == Mode::Shadow { path.as_sent() } else { path.normal() };
        let request = relay::request(head.method, head.headers, body, changed, mode, front);
        let send =
            store.upstream.send(request, &path, query.as_deref().or(head.uri.query()), receipt);
        let response = match begun {
            Err(Setback::Refused(refusal)) if mode == Mode::Enforce => return Err(refusal),
            Err(Setback::Store(reply)) if mode == Mode::Enforce => reply.map(full),
            Err(_) | Ok(None) => send.await?,
            Ok(Some(pending)) => {
                let sent = send.await;
                let answered = match sent.as_ref().map(|response| response.status().as_u16()) {
                    Ok(200..300) => Answered::Done,
                    Ok(status @ 500..) => Answered::Broke(status),
                    Ok(_) => Answered::Rejected,
                    Err(refusal) => Answered::Not(refusal),
                };
                let concluded =
                    Box::pin(pending.conclude(answered, &line, gateway, exchange)).await;
                exchange.unless_shadow(concluded).and(sent)?
            }
        };
        let reading = planned
            .and_then(|planned| planned.reading())
            .filter(|_| response.status().is_success());
        let sieve = Returned {
            items: reading.map(|it| (it, gateway.clone())),
            plain: Plain::new(front, response.headers()),
        };
        relay::inspect(response, store.terms.clone(), sieve, front, exchange).await
    }

    fn deliver(answer: Self::Answer, exchange: Exchange) -> Response<Body> {
        answer.deliver(exchange)
    }
}

impl Sieve for Returned {
    fn holds(&self, exchange: &Exchange) -> bool {
        self.plain.holds(exchange)
            || (self.items.is_some() && exchange.subject().mode == Mode::Enforce)
    }

    fn is_strict(&self) -> bool {
        self.items.is_some()
    }

    async fn sift(
        &mut self,
        piece: Bytes,
        media: Media,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>, Refusal> {
        match &self.items {
            Some((reading, gateway)) => Box::pin(reading.govern(piece, gateway, exchange)).await,
            None => self.plain.sift(piece, media, exchange).await,
        }
    }

    async fn finish(&mut self, exchange: &mut Exchange) -> Result<Bytes, Refusal> {
        self.plain.finish(exchange).await
    }

    fn farewell(&self, refusal: &Refusal) -> Option<String> {
        self.plain.farewell(refusal)
    }
}
