//! The agents' side: requests become calls, and what became of them becomes replies.

mod body;
mod coding;
#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
pub mod mcp;
mod media;
mod native;
mod path;
mod problem;
mod proxy;
mod relay;
mod resume;
mod reveal;
pub mod store;

use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use http::header::{CONTENT_TYPE, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response};
use rustc_hash::FxHashMap;
use tokio_util::sync::CancellationToken;

use crate::call::{Caller, Code, Mode, Name, Refusal};
use crate::config::{Callee, Config, Endpoint, Protocol};
use crate::gateway::{Arrival, Gateway, Handled};
use crate::identity::{Client, Identity};
use crate::session::Claims;
use crate::source::Problem;
use crate::state::Store;
use crate::upstream::{Body, Upstream};
use body::{Budget, Inflow};
use path::Path;
use proxy::Proxy;
pub use proxy::Routes;

/// Everything that the agents' listener serves.
#[derive(Debug)]
pub struct Front {
    config: Arc<Config>,
    gateway: Arc<Gateway>,
    identity: Arc<Identity>,
    proxies: FxHashMap<Name, Proxy>,
    servers: FxHashMap<Name, Arc<mcp::Server>>,
    stores: FxHashMap<Name, store::Remote>,
    local_calls: proxy::Calls,
    claims: Claims,
    budget: Budget,
}

/// A request whose caller is known, with the routing prefix taken off its path.
struct Inbound {
    arrival: Arrival,
    caller: Arc<Caller>,
    head: Parts,
    path: Path,
    body: Inflow,
    hung_up: CancellationToken,
}

impl Front {
    pub fn new(
        gateway: Arc<Gateway>,
        identity: Arc<Identity>,
        store: Arc<dyn Store>,
    ) -> Result<Self, Problem> {
        let config = gateway.config.clone();
        let (mut proxies, mut servers, mut stores) =
            (FxHashMap::default(), FxHashMap::default(), FxHashMap::default());
        for (name, upstream) in &config.upstreams {
            match (upstream.protocol, &upstream.endpoint) {
                (Protocol::Http, Endpoint::Remote(remote))
                    if let Some(settings) = &upstream.store =>
                {
                    let link =
                        Upstream::new(name, remote, upstream.timeout, &store, &gateway.keys)?;
                    stores.insert(name.clone(), store::Remote::new(name, upstream, settings, link));
                }
                (Protocol::Http, Endpoint::Remote(remote)) => drop(proxies.insert(
                    name.clone(),
                    Proxy::new(name, upstream, Some(remote), &store, &gateway.keys)?,
                )),
                (_, Endpoint::Local) => drop(proxies.insert(
                    name.clone(),
                    Proxy::new(name, upstream, None, &store, &gateway.keys)?,
                )),
                _ => drop(servers.insert(
                    name.clone(),
                    mcp::Server::new(name, upstream, &gateway, &store)?.into(),
                )),
            }
        }
        let claims = Claims::new(store, gateway.keys.clone());
        let budget = Budget::new(config.http.max_in_flight);
        Ok(Self {
            config,
            gateway,
            identity,
            claims,
            proxies,
            servers,
            stores,
            local_calls: Default::default(),
            budget,
        })
    }

    /// `hung_up` says that the client no longer waits for the reply's head.
    pub fn serve(
        self: &Arc<Self>,
        request: Request<Body>,
        client: &Client,
        hung_up: CancellationToken,
    ) -> impl Future<Output = Response<Body>> {
        self.route(request, client, hung_up).map(problem::respond)
    }

    async fn route(
        self: &Arc<Self>,
        request: Request<Body>,
        client: &Client,
        hung_up: CancellationToken,
    ) -> Handled<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let arrival = self
            .gateway
            .arrive(head.headers.get("traceparent").and_then(|value| value.to_str().ok()));
        let body = Inflow::request(body, &head.headers, &self.budget);
        let mut path = Path::normalise(head.uri.path());
        let (session, first) = (path.take_session(), path.take_first().unwrap_or_default());
        let welcome = self
            .servers
            .get(first.as_str())
            .map_or(Ok(()), |_| mcp::check_origin(&head, &self.config));
        let callee =
            match self.config.upstreams.get(first.as_str()).and_then(|it| it.callee.as_ref()) {
                Some(Callee::Local(agent)) => Some(agent),
                _ => None,
            };
        let identified = async {
            welcome?;
            if self.gateway.peers.exist() && self.identity.issued.lacks(&head.headers) {
                Box::pin(self.gateway.catch_up()).await?;
            }
            self.identity.identify(&mut head, client, session, callee).await
        };
        let caller = match identified.await {
            Ok(caller) => Arc::new(caller),
            Err(refusal) => return Box::pin(self.gateway.turn_away(arrival, None, refusal)).await,
        };
        let inbound = Inbound { arrival, caller, head, path, body, hung_up };
        if first == "v1" && inbound.path.segments.first().is_some_and(|it| it == "approvals") {
            return Box::pin(resume::serve(self, inbound)).await;
        }
        self.dispatch(&first, inbound).await
    }

    /// `first` is the segment that has been taken off the path.
    fn dispatch<'a>(
        self: &'a Arc<Self>,
        first: &str,
        inbound: Inbound,
    ) -> BoxFuture<'a, Handled<Response<Body>>> {
        let refusal = match (
            unsupported(&inbound.head),
            self.proxies.get(first),
            self.servers.get(first),
        ) {
            (Some(refusal), ..) => refusal,
            (_, Some(proxy), _) => return proxy.serve(self, inbound),
            (_, _, Some(server)) => return Box::pin(server.serve(self, inbound)),
            _ if let Some(store) = self.stores.get(first) => {
                return Box::pin(store.serve(self, inbound));
            }
            _ if first == "v1" && inbound.path.segments == ["reveal"] => {
                return Box::pin(reveal::serve(self, inbound));
            }
            _ if first == "v1" && inbound.path.segments.first().is_some_and(|it| it == "calls") => {
                return Box::pin(self.local_calls.finish(self, inbound));
            }
            _ if first == "v1" => return Box::pin(native::serve(self, inbound)),
            _ => Refusal::new(
                Code::UnknownRoute,
                "the path starts with no upstream's name; it should be /{upstream}/... or /v1/...",
            ),
        };
        Box::pin(self.gateway.turn_away(
            inbound.arrival,
            Some(inbound.caller.agent.clone()),
            refusal,
        ))
    }

    /// Reads upstreams' credentials again, and ends idle MCP servers.
    pub fn upkeep(&self) -> Vec<Problem> {
        self.local_calls.forget_old();
        let proxies =
            self.proxies.values().filter_map(|proxy| Some(proxy.upstream.as_ref()?.reread()));
        let stores = self.stores.values().map(|store| store.upstream.reread());
        let upstreams =
            proxies.chain(stores).chain(self.servers.values().map(|server| server.upkeep()));
        upstreams.filter_map(Result::err).collect()
    }

    /// Ends the MCP servers that the gateway started.
    pub async fn close(&self) {
        futures_util::future::join_all(self.servers.values().map(|server| server.close())).await;
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.budget.used()
    }

    /// A call that is resumed goes only as its approval says, whatever the mode has become.
    fn mode(&self, inbound: &Inbound, upstream: Option<Mode>) -> Mode {
        let own = self.config.agents.get(&inbound.caller.agent).and_then(|agent| agent.mode);
        inbound
            .arrival
            .approval
            .map_or(self.config.mode.overridden(own, upstream), |_| Mode::Enforce)
    }
}

/// What cannot be relayed as a request and a reply, in any mode.
fn unsupported(head: &Parts) -> Option<Refusal> {
    let grpc = |value: &[u8]| {
        value.get(..16).is_some_and(|start| start.eq_ignore_ascii_case(b"application/grpc"))
    };
    // Java's client offers h2c on every plain request. Declining it is no refusal.
    let reason = if head.headers.get_all(UPGRADE).iter().any(|protocol| protocol != "h2c") {
        "upgrades, such as to WebSocket, are not supported"
    } else if head.method == Method::CONNECT {
        "CONNECT is not supported; point the client's base URL at /{upstream}"
    } else if head.method == Method::TRACE {
        "TRACE is not supported, since it would echo the upstream's credential"
    } else if head.headers.get(CONTENT_TYPE).is_some_and(|value| grpc(value.as_bytes())) {
        return Some(Refusal::new(Code::UnsupportedEncoding, "gRPC is not supported"));
    } else {
        return None;
    };
    Some(Refusal::new(Code::UnsupportedProtocol, reason))
}
