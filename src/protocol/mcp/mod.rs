//! `/{upstream}` for MCP servers: Streamable HTTP of every revision since 2025-03-26, relayed as
//! it comes. A server that speaks stdio is put behind the same interface.

mod content;
mod events;
mod forward;
mod memory;
mod message;
pub mod mirror;
mod refusal;
mod request;
mod resume;
mod sieve;
mod stdio;
mod tools;

use std::hash::{BuildHasher, RandomState};
use std::sync::{Arc, Mutex};

use futures_util::future::BoxFuture;
use http::header::{ACCEPT, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, Method, Request, Response, StatusCode};
use tokio_util::sync::CancellationToken;

pub use events::Messages;
pub(super) use memory::Conversation;
pub use message::VERSION_KEY;

use super::body::Inflow;
use super::path::Path;
use super::relay::Terms;
use super::{Front, Inbound, problem};
use crate::call::{Caller, Code, Mode, Name, Refusal};
use crate::config::{self, Config, Endpoint};
use crate::gateway::{Gateway, Handled};
use crate::identity::{hosts, is_loopback, origin};
use crate::recent::Recent;
use crate::session::{Claim, Origin};
use crate::source::Problem;
use crate::state::Store;
use crate::sync::lock;
use crate::trace::Receipt;
use crate::upstream::{Body, Upstream, full};
use refusal::Addressee;
use request::Passage;
use stdio::Bridge;
use tools::Watch;

/// How many requests are remembered, for results that come on a resumed stream.
const REMEMBERED: usize = 16_384;

#[derive(Debug)]
pub(super) struct Server {
    name: Name,
    mode: Option<Mode>,
    /// It is the MCP memory server.
    is_store: bool,
    terms: Terms,
    link: Link,
    watch: Watch,
    asked: Mutex<Recent<u64, Open>>,
    /// What ends the hold of each recent request, if its client cancels it.
    holds: Mutex<Recent<u64, CancellationToken>>,
    hasher: RandomState,
}

#[derive(Debug)]
enum Link {
    Remote { upstream: Box<Upstream>, query: Option<String> },
    Stdio(Bridge),
}

/// The requests that have used one id.
#[derive(Debug, Default)]
struct Open {
    asked: Vec<Asked>,
    unanswered: usize,
}

/// A request, as far as its response is judged by it.
#[derive(Clone, Debug, PartialEq, Eq)]
struct Asked {
    /// For a task's status or result, the call that started the task.
    origin: Origin,
    sort: Sort,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Sort {
    ToolResult,
    /// The answer to another action, or a task that was asked for.
    Data,
    Tools {
        first_page: bool,
    },
    Protocol,
}

impl Server {
    pub fn new(
        name: &Name,
        config: &config::Upstream,
        gateway: &Arc<Gateway>,
        store: &Arc<dyn Store>,
    ) -> Result<Self, Problem> {
        let link = match &config.endpoint {
            Endpoint::Remote(remote) => Link::Remote {
                upstream: Upstream::new(name, remote, config.timeout, store, &gateway.keys)?.into(),
                query: remote.url.query().map(str::to_owned),
            },
            Endpoint::Command(command) => Link::Stdio(Bridge::new(
                name,
                command,
                gateway,
                config.timeout,
                gateway.config.http,
            )?),
            Endpoint::Local => return Err(Problem::error(format!("`{name}` is no MCP server"))),
        };
        Ok(Self {
            name: name.clone(),
            mode: config.mode,
            is_store: config.store.is_some(),
            terms: Terms::of(config),
            link,
            watch: Watch::new(),
            asked: Mutex::new(Recent::new(REMEMBERED)),
            holds: Mutex::new(Recent::new(4096)),
            hasher: RandomState::new(),
        })
    }

    pub async fn serve(
        self: &Arc<Self>,
        front: &Arc<Front>,
        inbound: Inbound,
    ) -> Handled<Response<Body>> {
        let (arrival, call, passage) = Passage::read(front, self, inbound).await;
        let (addressee, answer) = (passage.addressee.clone(), passage.answers.clone());
        let (caller, headers) = (call.subject.caller.clone(), passage.conversation());
        let mut handled = front.gateway.handle(arrival, call, passage).await;
        if let Err(refusal) = &handled.result {
            let by_rule = matches!(problem::status(refusal.code).as_u16(), 403 | 429);
            let response = match answer.filter(|_| by_rule) {
                // The server is waiting for this answer, and the client can do nothing about it.
                Some(id) => {
                    let error =
                        Addressee { id: Some(id), ..Addressee::default() }.message(refusal, None);
                    self.call_own(front, caller, headers, error).await;
                    empty(StatusCode::ACCEPTED)
                }
                None => addressee.respond(refusal, handled.record.as_deref()),
            };
            handled.result = Ok(response);
        }
        handled
    }

    /// Sends a message of the gateway's own, as a call on the same path.
    fn call_own(
        self: &Arc<Self>,
        front: &Arc<Front>,
        caller: Arc<Caller>,
        headers: HeaderMap,
        message: String,
    ) -> BoxFuture<'static, Response<Body>> {
        let (server, front) = (self.clone(), front.clone());
        let (mut head, ()) = Request::new(()).into_parts();
        (head.method, head.headers) = (Method::POST, headers);
        head.headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        head.headers
            .insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        let (arrival, body) =
            (front.gateway.arrive(None), Inflow::reply(full(message), &front.budget));
        let inbound = Inbound {
            arrival,
            caller,
            head,
            path: Path::default(),
            body,
            hung_up: CancellationToken::new(),
        };
        Box::pin(async move { problem::respond(server.serve(&front, inbound).await) })
    }

    async fn send(
        &self,
        request: Request<Body>,
        caller: &Caller,
        receipt: &Receipt,
    ) -> Result<Response<Body>, Refusal> {
        match &self.link {
            Link::Remote { upstream, query } => {
                upstream.send(request, "", query.as_deref(), receipt).await
            }
            Link::Stdio(bridge) => bridge.send(request, caller, receipt).await,
        }
    }

    /// Renews the credential, and ends the servers that have been idle for long.
    pub fn upkeep(&self) -> Result<(), Problem> {
        match &self.link {
            Link::Remote { upstream, .. } => return upstream.reread(),
            Link::Stdio(bridge) => bridge.end_idle(),
        }
        Ok(())
    }

    pub async fn close(&self) {
        if let Link::Stdio(bridge) = &self.link {
            bridge.close().await;
        }
    }

    fn claim<'a>(&'a self, sort: &'static str, caller: &'a Caller, id: &'a str) -> Claim<'a> {
        Claim { sort, upstream: &self.name, agent: &caller.agent, id }
    }

    /// Notes a request whose response may come late, twice or on another stream. An id that is
    /// used twice keeps both, so that the second cannot stand in for the first.
    fn remember(
        &self,
        caller: &Caller,
        session: Option<&str>,
        id: &str,
        asked: &Asked,
    ) -> Result<(), Refusal> {
        let key = self.hasher.hash_one((&caller.agent, session, id));
        let mut table = lock(&self.asked);
        let Open { asked: mut known, unanswered } = table.remove(&key).unwrap_or_default();
        known.extend((!known.contains(asked) && known.len() < 256).then(|| asked.clone()));
        let noted = known.contains(asked);
        table.insert(key, Open { asked: known, unanswered: unanswered + 1 });
        noted.then_some(()).ok_or_else(|| {
            Refusal::new(Code::Ambiguous, "this id has been used for too many other requests")
        })
    }

    /// Forgets an id once each request that used it has had its only response.
    fn settle(&self, caller: &Caller, session: &str, id: &str) {
        let (key, mut table) =
            (self.hasher.hash_one((&caller.agent, Some(session), id)), lock(&self.asked));
        if let Some(open) = table.remove(&key).filter(|open| open.unanswered > 1) {
            table.insert(key, Open { unanswered: open.unanswered - 1, ..open });
        }
    }

    /// Tells apart the conversations that may be with different processes of the server.
    fn conversation_key(&self, caller: &Caller, session: Option<&str>) -> u64 {
        let own_process = matches!(self.link, Link::Stdio(_)) && session.is_none();
        self.hasher.hash_one((
            &caller.agent,
            session,
            caller.session.as_ref().filter(|_| own_process),
        ))
    }

    fn recall(&self, caller: &Caller, session: Option<&str>, id: &str) -> Vec<Asked> {
        let key = self.hasher.hash_one((&caller.agent, session, id));
        lock(&self.asked).get(&key).map(|open| open.asked.clone()).unwrap_or_default()
    }
}

/// Keeps web pages from a server, by their origin or by a name that they have rebound to us.
pub(super) fn check_origin(head: &Parts, config: &Config) -> Result<(), Refusal> {
    let listed = |list: &[String], name: &str| {
        let bare = name
            .rsplit_once(':')
            .filter(|(_, port)| port.parse::<u16>().is_ok())
            .map_or(name, |(bare, _)| bare);
        is_loopback(name)
            || list.iter().any(|listed| {
                [name, bare]
                    .iter()
                    .any(|name| listed.trim().trim_end_matches('/').eq_ignore_ascii_case(name))
            })
    };
    // Beyond loopback the gateway cannot know its own names, and every call needs a token.
    let any_host = config.mcp.allowed_hosts.is_empty() && !config.listen.ip().is_loopback();
    let reason = if origin(head).is_some_and(|origin| !listed(&config.mcp.allowed_origins, origin))
    {
        "this Origin is not in `mcp.allowed_origins`"
    } else if !any_host && !hosts(head).all(|host| listed(&config.mcp.allowed_hosts, host)) {
        "this Host is not in `mcp.allowed_hosts`"
    } else {
        return Ok(());
    };
    Err(Refusal::new(Code::ForbiddenOrigin, reason))
}

fn empty(status: StatusCode) -> Response<Body> {
    let mut response = Response::new(full(""));
    *response.status_mut() = status;
    response
}

fn session_ended() -> Refusal {
    Refusal::new(Code::UnknownSession, "the MCP session has ended; start a new one")
}

fn no_such_task() -> Refusal {
    Refusal::new(Code::UnknownTask, "this agent has no such task")
}
