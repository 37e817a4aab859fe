//! The kill switch, sessions and budgets.

use serde::Deserialize;
use serde_json::{Value, json};

use super::desk::{Answer, Asked, Desk, Failure, Given, answer};
use crate::clock::Time;
use crate::config::Role;
use crate::gateway::all_sessions;
use crate::session::{Suspended, Suspension};

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Named {
    agent: Option<String>,
    /// A name, which needs `agent`, or a record's keyed hash.
    session: Option<String>,
    tool: Option<String>,
    comment: Option<String>,
}

impl Named {
    /// An agent or a tool that has left the config can still be resumed.
    fn suspended(&self, desk: &Desk) -> Answer<Suspended> {
        let (agent, tool) =
            (self.agent.as_deref().map(str::trim), self.tool.as_deref().map(str::trim));
        let (of, known) = match (agent, &self.session, tool) {
            (Some(agent), None, None) => {
                (Suspended::Agent(agent.into()), desk.node.config.check_agent(agent))
            }
            (None, None, Some(tool)) => {
                (Suspended::Tool(tool.into()), super::tokens::check_action(&desk.node, tool))
            }
            (_, Some(_), None) => (Suspended::Session(self.session(desk)?), Ok(())),
            _ => return Err(Failure::bad("name one of an agent, a session or a tool")),
        };
        if !desk.node.gateway.suspensions.has(&of) {
            known?;
        }
        Ok(of)
    }

    /// The keyed hash of the session, or of the agent's standing one.
    fn session(&self, desk: &Desk) -> Answer<String> {
        let (agent, name) =
            (self.agent.as_deref().map(str::trim), self.session.as_deref().map(str::trim));
        let is_hash = |text: &&str| {
            text.strip_prefix("h1:")
                .is_some_and(|digits| hex::decode(digits).is_ok_and(|it| it.len() == 16))
        };
        agent.map_or(Ok(()), |agent| desk.node.config.check_agent(agent))?;
        match (agent, name.filter(is_hash)) {
            _ if name == Some("") || self.tool.is_some() => {
                Err(Failure::bad("name a session, or only its agent"))
            }
            (_, Some(hash)) => Ok(hash.to_ascii_lowercase()),
            (Some(agent), None) => Ok(desk.node.gateway.keys.session(agent, name)),
            (None, None) => Err(Failure::bad(
                "a session's name needs its agent; a record's `session` hash does not",
            )),
        }
    }

    /// For an agent alone, also what is bound to all of its sessions.
    fn sessions(&self, desk: &Desk) -> Answer<Vec<String>> {
        let agent = self.agent.as_deref().filter(|_| self.session.is_none());
        let all = agent.map(|agent| all_sessions(&desk.node.gateway.keys, agent.trim()));
        Ok([self.session(desk)?].into_iter().chain(all).collect())
    }
}

pub(super) async fn suspensions(desk: Desk) -> Answer {
    answer(desk.node.gateway.suspensions.list())
}

pub(super) async fn suspend(desk: Desk, Given(named): Given<Named>) -> Answer {
    let (of, comment) = (named.suspended(&desk)?, desk.comment(named.comment.as_deref())?);
    let receipt = desk.begin(Role::Admin, "suspend", describe(&of, comment.as_deref())).await?;
    let (operator, record) = (desk.operator.name.clone(), receipt.id().to_owned());
    let suspension =
        Suspension { of, since: Time::now(), operator, comment, record, incident: None };
    desk.node.gateway.suspensions.suspend(vec![suspension.clone()], &receipt).await.map_err(|_| {
        let why = "it is suspended, but that could not be stored, so it holds only at this gateway and may not survive a restart; try again";
        Failure(http::StatusCode::SERVICE_UNAVAILABLE, why.into())
    })?;
    answer(suspension)
}

pub(super) async fn resume(desk: Desk, Given(named): Given<Named>) -> Answer {
    let (of, comment) = (named.suspended(&desk)?, desk.comment(named.comment.as_deref())?);
    let (suspensions, object) = (&desk.node.gateway.suspensions, describe(&of, comment.as_deref()));
    desk.require(Role::Admin, "resume", &object).await?;
    if !suspensions.has(&of) {
        return Err(Failure::absent("that is not suspended; `aegis suspend --list` shows what is"));
    }
    suspensions
        .resume(std::slice::from_ref(&of), &desk.begin(Role::Admin, "resume", object).await?)
        .await?;
    answer(of)
}

pub(super) async fn session(desk: Desk, Asked(named): Asked<Named>) -> Answer {
    let agent = named.agent.as_deref().and_then(|agent| desk.node.config.agents.get(agent.trim()));
    let labels = agent.map(|agent| agent.labels.clone()).unwrap_or_default();
    let mut caller = crate::call::Caller { labels, ..Default::default() };
    for session in named.sessions(&desk)? {
        desk.node.gateway.sessions.marks(&session).await?.inspect(|marks| marks.apply(&mut caller));
    }
    answer(
        json!({ "session": named.session(&desk)?, "labels": caller.labels, "chain": caller.chain }),
    )
}

pub(super) async fn reset(desk: Desk, Given(named): Given<Named>) -> Answer {
    let (session, comment) = (named.session(&desk)?, desk.comment(named.comment.as_deref())?);
    let object = json!({ "agent_id": named.agent.as_deref().map(str::trim), "session": session, "comment": comment });
    let receipt = desk.begin(Role::Admin, "session.reset", object).await?;
    let mut was_marked = false;
    for session in named.sessions(&desk)? {
        was_marked |= desk.node.gateway.sessions.marks(&session).await?.is_some();
        desk.node.gateway.sessions.reset(&session, &receipt).await?;
    }
    answer(json!({ "session": session, "was_marked": was_marked, "record": receipt.id() }))
}

pub(super) async fn budget(desk: Desk) -> Answer {
    desk.node.gateway.limits.reload_counters().await?;
    answer(desk.node.gateway.limits.standings(Time::now()))
}

fn describe(of: &Suspended, comment: Option<&str>) -> Value {
    match of {
        Suspended::Agent(agent) => json!({ "agent_id": agent, "comment": comment }),
        Suspended::Session(session) => json!({ "session": session, "comment": comment }),
        Suspended::Tool(tool) => json!({ "tool": tool, "comment": comment }),
    }
}
