//! Who is calling, from credentials alone: an agent in some session, or an operator.

mod agent;
mod hop;
mod issued;
mod issuer;
mod jwt;
mod operator;
mod request;
mod tokens;

use std::net::IpAddr;
use std::path::PathBuf;
use std::sync::Arc;

pub use hop::{CHAIN_HEADER, attest, chain_key};
pub use issued::Issued;
pub use operator::Operator;
pub use request::{hosts, is_loopback, origin, session_in_baggage};

use crate::call::{Code, Refusal};
use crate::config::{Config, Holders};
use crate::source::Problem;
use hop::Peers;
use issuer::Issuer;
use tokens::Tokens;

#[derive(Debug)]
pub struct Identity {
    config: Arc<Config>,
    tokens: Tokens,
    pub issued: Arc<Issued>,
    of_agents: Vec<Arc<Issuer>>,
    of_operators: Vec<Arc<Issuer>>,
    peers: Peers,
}

/// The other end of a connection.
#[derive(Clone, Debug)]
pub struct Client {
    pub address: IpAddr,
    /// From a certificate that was verified.
    pub spiffe_id: Option<Arc<str>>,
}

impl Identity {
    /// It knows nobody until [`Self::reread`] is called.
    pub fn new(config: Arc<Config>, admin_token: PathBuf) -> Result<Self, Problem> {
        let issuers = config
            .issuers
            .iter()
            .filter(|(_, it)| !(config.is_hub && matches!(it.holders, Holders::Agents { .. })))
            .map(|(name, issuer)| Issuer::new(name, issuer).map(Arc::new));
        let (of_agents, of_operators) = (issuers.collect::<Result<Vec<_>, _>>()?.into_iter())
            .partition(|issuer| matches!(issuer.config.holders, Holders::Agents { .. }));
        let (tokens, peers) = (Tokens::new(&config, admin_token), Peers::default());
        Ok(Self { config, tokens, issued: Arc::default(), of_agents, of_operators, peers })
    }

    /// Reads tokens and keys again, since mounted secrets rotate.
    pub fn reread(&self) -> Vec<Problem> {
        let keys = self.issuers().filter_map(|issuer| issuer.reread().err());
        let peers = (!self.config.is_hub).then(|| self.peers.reread(&self.config));
        (self.tokens.reread().into_iter().chain(keys).chain(peers.into_iter().flatten())).collect()
    }

    /// Keeps the keys that come from URLs fresh, for ever.
    pub async fn follow_keys(&self) {
        futures_util::future::join_all(self.issuers().map(|issuer| issuer.follow())).await;
    }

    fn issuers(&self) -> impl Iterator<Item = &Arc<Issuer>> {
        self.of_agents.iter().chain(&self.of_operators)
    }
}

/// The reason is recorded, so it never quotes a credential or a claim.
fn unknown(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::Unauthenticated, reason)
}
