//! Call chains, and the marks of sessions: what a call inherits, and what it passes on.
//!
//! The chain is bound to the callee's sessions before the callee hears of the call. Whatever
//! headers it then sends or drops, its own calls have the chain.

use std::sync::Arc;

use http::{HeaderMap, HeaderName, HeaderValue};

use super::Gateway;
use crate::call::{Caller, Code, Name, Refusal, Subject};
use crate::clock::Time;
use crate::config::{Callee, Sessions};
use crate::identity::{CHAIN_HEADER, attest, session_in_baggage};
use crate::keys::Keys;
use crate::session::{Marks, Visit};
use crate::trace::Receipt;

const BAGGAGE: HeaderName = HeaderName::from_static("baggage");

/// Stands for every session of an agent whose token names them, since the gateway cannot choose one.
pub fn all_sessions(keys: &Keys, agent: &str) -> String {
    keys.hash("all sessions", [agent.as_bytes()])
}

impl Gateway {
    /// Gives the caller its agent's author and labels, and the labels and the chain of its session.
    pub(super) async fn recall_session(&self, subject: &mut Subject) -> Result<(), Refusal> {
        let agent = self.config.agents.get(&subject.caller.agent);
        if let Some(agent) = agent.filter(|it| !(it.author.is_model() && it.labels.is_empty())) {
            let caller = Arc::make_mut(&mut subject.caller);
            caller.author = agent.author;
            caller.labels.extend(agent.labels.iter().cloned());
        }
        if !self.sessions.any_marked() {
            return Ok(());
        }
        let Caller { agent, session, .. } = &*subject.caller;
        let own =
            Box::pin(self.sessions.marks(&self.keys.session(agent, session.as_deref()))).await?;
        let shared = match self.naming(agent) {
            Sessions::Token => {
                Box::pin(self.sessions.marks(&all_sessions(&self.keys, agent))).await?
            }
            _ => None,
        };
        // In a session that we did not make, any call that is under way may be the cause.
        let is_apart = own.as_ref().is_some_and(|marks| marks.delegated);
        let visiting = (!is_apart).then(|| self.sessions.visiting(agent)).flatten();
        for marks in [own.as_deref(), shared.as_deref(), visiting.as_ref()].into_iter().flatten() {
            marks.apply(Arc::make_mut(&mut subject.caller));
        }
        Ok(())
    }

    /// Keeps the caller's marks from expiring.
    pub(super) async fn renew_session(
        &self,
        Caller { agent, session, .. }: &Caller,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let shared =
            (self.naming(agent) == Sessions::Token).then(|| all_sessions(&self.keys, agent));
        for session in shared.into_iter().chain([self.keys.session(agent, session.as_deref())]) {
            self.sessions.mark(&session, &Marks::default(), receipt).await?;
        }
        Ok(())
    }

    /// For a call into one of our agents, the keyed hash of the session that it is told to go on in.
    pub(super) fn callee_session(&self, subject: &Subject) -> Result<Option<String>, Refusal> {
        let Some(callee) = self.callee(subject) else { return Ok(None) };
        let most = self.config.sessions.max_chain_depth.get();
        if subject.caller.depth >= most {
            let reason = format!(
                "the chain of agents calling agents would pass its `max_chain_depth` of {most}"
            );
            return Err(Refusal::new(Code::ChainTooDeep, reason));
        }
        let Callee::Local(agent) = callee else { return Ok(None) };
        Ok(Some(match self.naming(agent) {
            Sessions::Token => all_sessions(&self.keys, agent),
            _ => self.keys.session(agent, self.session_for(&subject.caller, agent).as_deref()),
        }))
    }

    /// Binds the chain to the agent that is called. `named` is a session that the call's body names.
    pub(super) async fn bind(
        &self,
        subject: &Subject,
        named: Option<&str>,
        receipt: &Receipt,
    ) -> Result<Option<Visit>, Refusal> {
        let (Some(Callee::Local(agent)), true) =
            (self.callee(subject), subject.action.needs_permit())
        else {
            return Ok(None);
        };
        let (caller, marks) = (&subject.caller, Marks::passed_on_by(&subject.caller));
        // In a session that many share, depth would only ever grow. There the visit has it.
        let shared = Marks { depth: 1, ..marks.clone() };
        let fallback = match self.naming(agent) {
            Sessions::Token => all_sessions(&self.keys, agent),
            _ => self.keys.session(agent, None),
        };
        self.sessions.mark(&fallback, &shared, receipt).await?;
        if let Some(name) = self.session_for(caller, agent) {
            let own = Marks { delegated: true, user: caller.user.clone(), ..marks.clone() };
            self.sessions.mark(&self.keys.session(agent, Some(&name)), &own, receipt).await?;
            if named.is_some() {
                self.sessions.mark(&self.keys.session(agent, named), &shared, receipt).await?;
            }
        }
        Ok(Some(self.sessions.visit(agent.clone(), marks)))
    }

    /// Tells the next gateway, or the agent itself, who is calling.
    pub(super) fn introduce(
        &self,
        subject: &Subject,
        headers: &mut HeaderMap,
    ) -> Result<(), Refusal> {
        let (caller, value) =
            (&subject.caller, |text: &str| HeaderValue::from_bytes(text.as_bytes()).ok());
        match self.callee(subject) {
            None => {}
            Some(Callee::Remote(agent)) => {
                let unfit = || Refusal::new(Code::TooLarge, "the chain does not fit in a header");
                headers.insert(
                    CHAIN_HEADER,
                    attest(caller, agent, &self.keys, Time::by_the_wall()).ok_or_else(unfit)?,
                );
            }
            Some(Callee::Local(agent)) => {
                headers.extend(
                    value(&caller.agent)
                        .map(|name| (HeaderName::from_static("aegis-caller"), name)),
                );
                let Some(session) = self.session_for(caller, agent) else { return Ok(()) };
                // The caller must not choose the session that an instrumented callee goes on in.
                let lists = headers.get_all(BAGGAGE).iter().filter_map(|list| list.to_str().ok());
                let others = lists
                    .flat_map(|list| list.split(','))
                    .filter(|member| session_in_baggage(member).is_none());
                let own = format!("aegis.session={session}");
                let baggage =
                    [own.as_str()].into_iter().chain(others).collect::<Vec<_>>().join(",");
                let both =
                    [(BAGGAGE, baggage), (HeaderName::from_static("aegis-session"), session)];
                for (name, text) in both {
                    value(&text).map(|text| headers.insert(name, text));
                }
            }
        }
        Ok(())
    }

    fn callee(&self, subject: &Subject) -> Option<&Callee> {
        self.upstream(&subject.resource)?.callee.as_ref()
    }

    /// One for each session and end user of each caller, if the callee's requests can name one.
    fn session_for(&self, caller: &Caller, callee: &Name) -> Option<String> {
        (self.naming(callee) == Sessions::Named).then(|| {
            let pieces = [Some(&*caller.agent), caller.session.as_deref(), caller.user.as_deref()];
            let hash = self
                .keys
                .hash("delegation", pieces.map(|piece| piece.unwrap_or_default().as_bytes()));
            hash.replacen("h1:", "chain-", 1)
        })
    }

    fn naming(&self, agent: &str) -> Sessions {
        self.config.agents.get(agent).map(|agent| agent.sessions).unwrap_or_default()
    }
}
