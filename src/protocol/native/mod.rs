//! The native memory API. `docs/openapi.json` describes it.

mod blob;
mod embed;
mod input;
mod lists;
mod read;
mod reply;
mod search;
mod session;
mod view;
mod write;

use std::sync::Arc;

use bytes::Bytes;
use http::header::ALLOW;
use http::{HeaderValue, Response};

use super::problem::problem;
use super::{Front, Inbound, path};
use crate::call::{
    Action, Call, Code, Decision, Item, Mode, Name, Refusal, Resource, Subject, Tool,
};
use crate::config::Tier;
use crate::gateway::{Exchange, Handled, Preparation, Sent, Target};
use crate::memory::{Address, End, Reference, Verb};
use crate::trace::Receipt;
use crate::upstream::Body;
use read::Reading;
use session::Chore;
use write::Writing;

const OPENAPI: &str = include_str!("../../../docs/openapi.json");

/// A request, and the work that it asks for.
struct Native<'a> {
    front: &'a Front,
    inbound: Inbound,
    /// See [`Sent`].
    body: Option<Bytes>,
    settings: Vec<(&'static str, Arc<str>)>,
    job: Job,
}

enum Job {
    /// The request could not be read.
    None,
    Write(Writing),
    Read(Reading),
    Session(Chore),
}

/// The items of a call, and what is to be done with them.
type Parsed = Result<(Vec<Item>, Job), Refusal>;

enum Route {
    Read(Name, String),
    Change(Name, String, Verb),
    History(Name, String),
    List(Name),
    Upload(Name),
    Search(Name),
    Cite(Reference),
    Revoke(Reference),
    View(Name),
    Transaction,
    Session(&'static str),
}

/// A refusal, and for a wrong method those that the route takes.
type Astray = (Refusal, &'static str);

pub(super) async fn serve(front: &Front, inbound: Inbound) -> Handled<Response<Body>> {
    if inbound.path.segments == ["openapi.json"] && inbound.head.method == "GET" {
        let result = Ok(reply::json(OPENAPI));
        return Handled { decision: Decision::Allow, enforced: true, record: None, result };
    }
    let route = match route(front, &inbound) {
        Ok(route) => route,
        Err((refusal, allowed)) => return refuse(front, inbound, refusal, allowed).await,
    };
    let memory = &front.gateway.memory;
    if route.subject().is_none_or(|(_, namespace)| memory.is_scratch(namespace)) {
        memory.pull_scratch(&inbound.caller).await;
    }
    let mut native =
        Native { front, inbound, body: Some(Bytes::new()), settings: Vec::new(), job: Job::None };
    let (items, flaw) = match (native.parse(&route).await, route.subject()) {
        (Ok((items, job)), _) => {
            native.job = job;
            (items, None)
        }
        (Err(flaw), Some((action, namespace))) => (vec![on(action, namespace)], Some(flaw)),
        (Err(refusal), None) => return refuse(front, native.inbound, refusal, "").await,
    };
    let mut subject = native.subject(items.first().unwrap_or(&Item::default()));
    // The gateway is the store here, so even shadow mode has nowhere to pass a bad request.
    subject.mode = if flaw.is_some() { Mode::Enforce } else { subject.mode };
    front.gateway.handle(native.inbound.arrival, Call { subject, items, flaw }, native).await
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

fn route(front: &Front, inbound: &Inbound) -> Result<Route, Astray> {
    let steps: Vec<_> = inbound.path.segments.iter().map(|it| path::decode(it)).collect();
    let steps: Vec<_> = steps.iter().map(|step| &**step).collect();
    let unknown = |reason: &str| (Refusal::new(Code::UnknownRoute, reason), "");
    let method = inbound.head.method.as_str();
    let takes = |allowed: &'static str| match allowed.split(", ").any(|one| one == method) {
        true => Ok(method),
        false => Err((
            Refusal::new(Code::MethodNotAllowed, format!("this route takes {allowed}")),
            allowed,
        )),
    };
    let namespace = |name| {
        let found = front.gateway.memory.namespace(name);
        found.map(|(name, settings)| (name.clone(), &settings.tier)).map_err(|it| (it, ""))
    };
    Ok(match steps.as_slice() {
        ["memory", name] => {
            let (name, tier) = namespace(name)?;
            match takes(if let Tier::Blob = tier { "GET, POST" } else { "GET" })? {
                "GET" => Route::List(name),
                _ => Route::Upload(name),
            }
        }
        ["memory", name, key @ ..] => {
            let (name, tier) = namespace(name)?;
            let (allowed, key) = match tier {
                Tier::Log { .. } => ("GET, POST, DELETE", key.join("/")),
                Tier::Blob => ("GET, DELETE", key.join("/").to_ascii_lowercase()),
                _ => ("GET, PUT, DELETE", key.join("/")),
            };
            match takes(allowed)? {
                "GET" => Route::Read(name, key),
                "DELETE" => Route::Change(name, key, Verb::End(End::Deleted)),
                _ => Route::Change(name, key, Verb::Put),
            }
        }
        ["invalidate", name, key @ ..] => match namespace(name)? {
            (_, Tier::Log { .. }) => {
                return Err(unknown("a log is not invalidated; revoke an entry by its `ref`"));
            }
            (name, _) => takes("POST")
                .map(|_| Route::Change(name, key.join("/"), Verb::End(End::Invalidated)))?,
        },
        ["history", name, key @ ..] => match namespace(name)? {
            (_, Tier::Scratch { .. }) => return Err(unknown("scratch memory has no history")),
            (name, _) => takes("GET").map(|_| Route::History(name, key.join("/")))?,
        },
        ["search", name] => match namespace(name)? {
            (name, Tier::Vector { .. }) => takes("POST").map(|_| Route::Search(name))?,
            _ => return Err(unknown("only a namespace of the vector tier can be searched")),
        },
        ["refs", reference @ ..] => {
            let reference = reference
                .join("/")
                .parse::<Reference>()
                .and_then(|it| it.version.map(|_| it).ok_or("this reference lacks its version"));
            let reference =
                reference.map_err(|cause| (Refusal::new(Code::Malformed, cause), ""))?;
            front.gateway.memory.namespace(&reference.namespace).map_err(|it| (it, ""))?;
            if takes("GET, DELETE")? == "GET" {
                Route::Cite(reference)
            } else {
                Route::Revoke(reference)
            }
        }
        ["views", name] => {
            let found = front.config.views.get_key_value(*name);
            let (name, _) = found.ok_or_else(|| unknown("the config has no such view"))?;
            takes("GET").map(|_| Route::View(name.clone()))?
        }
        ["transaction"] => takes("POST").map(|_| Route::Transaction)?,
        ["session"] => takes("GET").map(|_| Route::Session("session"))?,
        ["session", chore] if let Some(chore) = session::CHORES.iter().find(|it| *it == chore) => {
            takes("POST").map(|_| Route::Session(chore))?
        }
        _ => {
            return Err(unknown(
                "there is no such route; /v1/openapi.json has them all, such as /v1/memory/{namespace}/{key}",
            ));
        }
    })
}

impl Route {
    /// What it does where, if that is known without reading the request.
    fn subject(&self) -> Option<(Action, &Name)> {
        Some(match self {
            Self::Read(name, _)
            | Self::History(name, _)
            | Self::List(name)
            | Self::Search(name) => (Action::Read, name),
            Self::Change(name, _, verb) => (write::action(*verb), name),
            Self::Upload(name) => (Action::Write, name),
            Self::Cite(reference) => (Action::Read, &reference.namespace),
            Self::Revoke(reference) => (Action::Delete, &reference.namespace),
            Self::View(_) | Self::Transaction | Self::Session(_) => return None,
        })
    }
}

/// An item without content yet.
fn on(action: Action, namespace: &Name) -> Item {
    let tool = Tool::named(action.name().into());
    let resource = Some(Resource::Memory(namespace.clone()));
    Item { judged_as: Some((action, tool)), resource, ..Item::default() }
}

fn at(action: Action, address: &Address) -> Item {
    let (key, memory_key) = (Some(address.key.clone()), Some(address.hash.clone()));
    Item { key, memory_key, ..on(action, &address.namespace) }
}

impl Native<'_> {
    async fn parse(&mut self, route: &Route) -> Parsed {
        self.inbound.path.check(true)?;
        let (head, path) = (&self.inbound.head, &self.inbound.path);
        let is_item = matches!(
            route,
            Route::Read(..) | Route::Change(_, _, Verb::Put | Verb::End(End::Deleted))
        );
        if !is_item || head.uri.query().is_some() {
            let query = head.uri.query().map(|query| ["?", query].concat()).unwrap_or_default();
            self.settings
                .push(("request", format!("{} /v1{}{query}", head.method, path.normal()).into()));
        }
        if !matches!(route, Route::Read(..) | Route::Change(..))
            && input::condition(&head.headers)?.is_some()
        {
            return Err(input::malformed("this route takes no `If-Match` or `If-None-Match`"));
        }
        match route {
            Route::Read(namespace, key) => self.parse_read(namespace, key),
            Route::Change(namespace, key, verb) => self.parse_change(namespace, key, *verb).await,
            Route::History(namespace, key) => self.parse_history(namespace, key),
            Route::List(namespace) => self.parse_list(namespace),
            Route::Upload(namespace) => self.parse_upload(namespace).await,
            Route::Search(namespace) => self.parse_search(namespace).await,
            Route::Cite(reference) => self.parse_cite(reference),
            Route::Revoke(reference) => self.parse_revoke(reference).await,
            Route::View(name) => self.parse_view(name),
            Route::Transaction => self.parse_transaction().await,
            Route::Session(chore) => self.parse_session(chore).await,
        }
    }

    /// That of a call whose first item this is.
    fn subject(&self, first: &Item) -> Subject {
        let own = Subject {
            caller: self.inbound.caller.clone(),
            action: Action::Protocol,
            resource: Resource::Upstream(Resource::APPLICATION.into()),
            tool: Tool::named("session".into()),
            mode: self.front.mode(&self.inbound, None),
        };
        own.of_item(first).into_owned()
    }

    fn address(&self, namespace: &str, key: &str) -> Result<Address, Refusal> {
        self.front.gateway.memory.address(namespace, key, &self.inbound.caller)
    }
}

impl Target for Native<'_> {
    type Answer = reply::Answer;
    type Reply = Response<Body>;

    fn sent(&self) -> Sent<'_> {
        let Inbound { head, hung_up, .. } = &self.inbound;
        Sent { settings: self.settings.clone(), ..Sent::new(head, self.body.clone(), hung_up) }
    }

    async fn prepare(&mut self, preparation: &mut Preparation<'_>) -> Result<(), Refusal> {
        match &mut self.job {
            Job::Write(writing) => writing.prepare(self.front, preparation).await,
            Job::Read(reading) => reading.prepare(self.front, preparation).await,
            Job::Session(_) | Job::None => Ok(()),
        }
    }

    async fn forward(
        self: Box<Self>,
        _: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<reply::Answer, Refusal> {
        let Self { front, inbound, job, .. } = *self;
        let answer = match job {
            Job::Write(writing) => writing.apply(front, receipt, exchange).await?.into(),
            Job::Read(reading) => reading.answer(front, exchange).await?,
            Job::Session(chore) => chore.apply(front, receipt, exchange).await?.into(),
            Job::None => return Err(input::malformed("the request cannot be read")),
        };
        front.gateway.memory.push_scratch(&inbound.caller).await;
        // Until now the request has held its share of the memory for bodies.
        drop(inbound);
        exchange.answered(answer.status());
        Ok(answer)
    }

    fn deliver(answer: reply::Answer, exchange: Exchange) -> Response<Body> {
        answer.deliver(exchange)
    }
}
