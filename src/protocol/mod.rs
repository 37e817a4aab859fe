//! The agents' side: requests become calls, and what became of them becomes replies.

mod body;
mod coding;
mod media;
mod native;
mod path;
mod problem;
mod proxy;

use std::collections::HashMap;
use std::net::IpAddr;
use std::sync::Arc;

use http::header::{CONTENT_TYPE, UPGRADE};
use http::request::Parts;
use http::{Method, Request, Response};
use hyper::body::Incoming;

use crate::call::{Caller, Code, Mode, Name, Refusal};
use crate::config::Config;
use crate::gateway::{Arrival, Gateway, Handled};
use crate::identity::Identity;
use crate::memory::Memory;
use crate::source::Problem;
use crate::upstream::Body;
use body::{Budget, Inflow};
use path::Path;
use proxy::Proxy;

/// Everything that the agents' listener serves.
#[derive(Debug)]
pub struct Front {
    config: Arc<Config>,
    gateway: Arc<Gateway>,
    identity: Identity,
    memory: Memory,
    proxies: HashMap<Name, Proxy>,
    budget: Budget,
}

/// A request whose caller is known, with the routing prefix taken off its path.
struct Inbound {
    arrival: Arrival,
    caller: Arc<Caller>,
    head: Parts,
    path: Path,
    body: Inflow,
}

impl Front {
    pub fn new(
        config: Arc<Config>,
        gateway: Arc<Gateway>,
        identity: Identity,
        memory: Memory,
    ) -> Result<Self, Problem> {
        let proxy = |(name, upstream): (&Name, _)| Ok((name.clone(), Proxy::new(name, upstream)?));
        let proxies = config.upstreams.iter().map(proxy).collect::<Result<_, Problem>>()?;
        let budget = Budget::new(config.http.max_in_flight);
        Ok(Self { config, gateway, identity, memory, proxies, budget })
    }

    pub async fn serve(&self, request: Request<Incoming>, peer: IpAddr) -> Response<Body> {
        problem::respond(self.route(request, peer).await)
    }

    async fn route(&self, request: Request<Incoming>, peer: IpAddr) -> Handled<Response<Body>> {
        let (mut head, body) = request.into_parts();
        let arrival = self.gateway.arrive(&head.headers);
        let body = Inflow::request(body, &head.headers, &self.budget);
        let mut path = Path::normalise(head.uri.path());
        let session = path.take_session();
        let caller = match self.identity.identify(&mut head, peer, session) {
            Ok(caller) => Arc::new(caller),
            Err(refusal) => return self.gateway.turn_away(arrival, None, refusal).await,
        };
        let (agent, first) = (caller.agent.clone(), path.take_first().unwrap_or_default());
        let unsupported = unsupported(&head);
        let inbound = Inbound { arrival, caller, head, path, body };
        let refusal = match (unsupported, self.proxies.get(first.as_str())) {
            (Some(refusal), _) => refusal,
            (None, Some(proxy)) => return proxy.serve(self, inbound).await,
            (None, None) if first == "v1" => return Box::pin(native::serve(self, inbound)).await,
            (None, None) => Refusal::new(
                Code::UnknownRoute,
                "the path starts with no upstream's name; it should be /{upstream}/... or /v1/...",
            ),
        };
        self.gateway.turn_away(arrival, Some(agent), refusal).await
    }

    /// Reads agents' tokens and upstreams' credentials again.
    pub fn reread_secrets(&self) -> Vec<Problem> {
        let upstreams = self.proxies.values().filter_map(|proxy| proxy.upstream.reread().err());
        self.identity.reread().into_iter().chain(upstreams).collect()
    }

    pub fn bytes_in_flight(&self) -> usize {
        self.budget.used()
    }

    fn mode(&self, caller: &Caller, upstream: Option<Mode>) -> Mode {
        self.config.mode.overridden(
            self.config.agents.get(&caller.agent).and_then(|agent| agent.mode),
            upstream,
        )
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
