//! Who is calling. All of it comes from credentials and from what the gateway has seen.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Action, Author, Code, Cost, Item, Label, Name, Refusal, Resource, Subject};
use crate::clock::Time;

#[derive(Clone, Debug, Default)]
pub struct Caller {
    pub agent: Name,
    pub credential: Credential,
    /// Of its token, if it has one.
    pub lifetime: Option<Arc<Lifetime>>,
    /// Those that its credential adds to the config's.
    pub groups: BTreeSet<Name>,
    pub author: Author,
    /// The session's name. `None` is the agent's standing session.
    pub session: Option<String>,
    /// Its credential names the session.
    pub session_is_fixed: bool,
    pub labels: BTreeSet<Label>,
    /// The agents that delegated this call.
    pub chain: Vec<Name>,
    /// How many hops led to it.
    pub depth: u8,
    /// The end user that the agent acts for.
    pub user: Option<String>,
    /// Against each limit that a rule reads, before this call.
    pub spent: BTreeMap<Name, Spent>,
    /// The memory items that the rules of this call's tool read.
    pub facts: BTreeMap<Name, Item>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Spent {
    pub calls: u64,
    pub cost: Cost,
}

#[derive(Clone, Debug, Default)]
pub enum Credential {
    /// The agent's own token, or none for the default agent.
    #[default]
    Static,
    Issued(Arc<Grant>),
    /// Of this issuer.
    Jwt(Name),
    Certificate,
    /// This peer vouched for the caller.
    Hop(Name),
}

/// What a token from `aegis token issue` stands for.
#[derive(Debug, Serialize, Deserialize)]
pub struct Grant {
    pub id: Name,
    pub agent: Name,
    /// If there are none, any.
    pub actions: BTreeSet<Name>,
    /// If there are none, any.
    pub namespaces: BTreeSet<Name>,
    pub session: Option<String>,
    pub user: Option<String>,
    pub lifetime: Arc<Lifetime>,
}

/// How long a token is good. A call can outlast that while it is held.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct Lifetime {
    pub expires: Option<Time>,
    /// The same by the wall clock, which runs on while a machine is paused.
    #[serde(skip)]
    by_the_wall: Option<Time>,
    #[serde(skip)]
    ended: AtomicBool,
}

impl Lifetime {
    pub fn of(length: Duration) -> Arc<Self> {
        let [expires, by_the_wall] =
            [Time::now(), Time::by_the_wall()].map(|now| Some(now.after(length)));
        Arc::new(Self { expires, by_the_wall, ended: false.into() })
    }

    pub fn end(&self) {
        self.ended.store(true, Relaxed);
    }

    pub fn has_expired(&self, now: Time) -> bool {
        self.expires.is_some_and(|expires| expires <= now)
            || self.by_the_wall.is_some_and(|expires| expires <= Time::by_the_wall())
    }
}

impl Caller {
    pub fn check_token(&self, now: Time) -> Result<(), Refusal> {
        match self.lifetime.as_ref().is_some_and(|it| it.ended.load(Relaxed) || it.has_expired(now))
        {
            true => {
                Err(Refusal::new(Code::Unauthenticated, "the token has expired or was revoked"))
            }
            false => Ok(()),
        }
    }
}

impl Credential {
    /// As the record names it.
    pub fn name(&self) -> Option<String> {
        match self {
            Self::Static => None,
            Self::Issued(grant) => Some(["token:", &grant.id].concat()),
            Self::Jwt(issuer) => Some(["jwt:", issuer].concat()),
            Self::Certificate => Some("spiffe".into()),
            Self::Hop(peer) => Some(["peer:", peer].concat()),
        }
    }

    /// Refuses what is beyond the credential's scope. It permits nothing.
    pub fn check(&self, subject: &Subject) -> Result<(), Refusal> {
        let Self::Issued(grant) = self else { return Ok(()) };
        let (resource, actions) = (subject.resource.name(), &grant.actions);
        // Whoever may call a tool of an MCP server has to be able to greet it.
        let greets = |name: &str| {
            subject.action == Action::Protocol
                && (name.split('.').next() == Some(resource)
                    || &**resource == Resource::APPLICATION)
        };
        let beyond = match &subject.resource {
            _ if !actions.is_empty() && !actions.iter().any(|to| subject.is(to) || greets(to)) => {
                format!("the action `{}` on `{resource}`", subject.action.name())
            }
            Resource::Memory(name)
                if !grant.namespaces.is_empty()
                    && !grant.namespaces.contains(subject.resource.upstream().unwrap_or(name)) =>
            {
                format!("the namespace `{name}`")
            }
            _ => return Ok(()),
        };
        Err(Refusal::new(Code::OutOfScope, format!("the token's scope does not include {beyond}")))
    }
}
