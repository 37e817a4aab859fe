//! Issuing and revoking short-lived tokens.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::Path;
use http::StatusCode;
use serde::Deserialize;
use serde_json::{Value, json};

use super::desk::{Answer, Desk, Failure, Given, answer};
use crate::call::{Action, Grant, Lifetime, Name};
use crate::clock::{Time, parse_duration};
use crate::config::{Role, Sessions};
use crate::identity::Issued;
use crate::keys::random;
use crate::server::Node;
use crate::source::Problem;
use crate::state::Withdrawn;

const USUAL_LIFE: Duration = Duration::from_secs(15 * 60);
const LONGEST_LIFE: Duration = Duration::from_secs(24 * 3600);
const MAX_TOKENS: usize = 100_000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Order {
    agent: String,
    actions: Option<Vec<String>>,
    namespaces: Option<Vec<String>>,
    session: Option<String>,
    user: Option<String>,
    ttl: Option<String>,
}

pub(super) async fn list(desk: Desk) -> Answer {
    let all = desk.node.identity.issued.list(Time::now());
    answer(all.iter().map(|grant| describe(grant, &desk.node)).collect::<Vec<_>>())
}

pub(super) async fn issue(desk: Desk, Given(order): Given<Order>) -> Answer {
    let (node, unavailable) =
        (&desk.node, |why: String| Failure(StatusCode::SERVICE_UNAVAILABLE, why));
    let (id, secret) = random::<8>()
        .and_then(|id| Ok((id, random::<24>()?)))
        .map_err(|it| unavailable(it.to_string()))?;
    let grant = Arc::new(order.grant(format!("tok_{}", hex::encode(id)).into(), node)?);
    if node.identity.issued.count() >= MAX_TOKENS {
        return Err(unavailable(format!(
            "{MAX_TOKENS} tokens are valid already; revoke some, or let them expire"
        )));
    }
    let (token, mut described) =
        ([Issued::MARK, &hex::encode(secret)].concat(), describe(&grant, node));
    let receipt = desk.begin(Role::Admin, "token.issue", described.clone()).await?;
    node.identity.issued.add(&token, grant, &*node.store, &receipt).await?;
    described.as_object_mut().map(|fields| fields.insert("token".into(), token.into()));
    answer(described)
}

pub(super) async fn revoke(desk: Desk, Path(id): Path<String>) -> Answer {
    let (node, all) = (&desk.node, desk.node.identity.issued.list(Time::now()));
    let grant = all.iter().find(|grant| grant.id.eq_ignore_ascii_case(id.trim()));
    let grant = grant.ok_or_else(|| {
        Failure::absent("no valid token has this id; `aegis token list` shows the ids")
    })?;
    let receipt = desk.begin(Role::Admin, "token.revoke", describe(grant, node)).await?;
    node.identity.issued.revoke(grant, &*node.store, &receipt).await?;
    node.scene.ledger.note(Withdrawn::Token(grant.id.clone()), &receipt).await?;
    answer(describe(grant, node))
}

impl Order {
    fn grant(self, id: Name, node: &Node) -> Answer<Grant> {
        let names = |given: &Option<Vec<String>>| match given.as_deref() {
            Some([]) => Err(Failure::bad("a scope is empty; leave it out to mean all")),
            given => Ok(given
                .into_iter()
                .flatten()
                .map(|name| name.trim().into())
                .collect::<BTreeSet<Name>>()),
        };
        let (agent, mut actions, namespaces) =
            (self.agent.trim(), names(&self.actions)?, names(&self.namespaces)?);
        node.config.check_agent(agent)?;
        actions.iter().try_for_each(|name| check_action(node, name))?;
        namespaces.iter().try_for_each(|name| node.config.check_namespace(name))?;
        // Whoever names a namespace means it to be used, and means no tool that they have not named.
        let on_memory =
            [Action::Read, Action::Write, Action::Delete].map(|it| Name::from(it.name()));
        if !namespaces.is_empty() && !on_memory.iter().any(|name| actions.contains(name)) {
            actions.extend(on_memory);
        }
        let life = self.ttl.as_deref().map_or(Ok(USUAL_LIFE), parse_duration);
        let life = life.ok().filter(|life| *life <= LONGEST_LIFE);
        let life = life
            .ok_or_else(|| Failure::bad("`ttl` is a duration of at most 24h, such as \"15m\""))?;
        let [session, user] =
            [self.session, self.user].map(|name| name.map(|name| name.trim().to_owned()));
        if session.iter().chain(&user).any(|name| !(1..=256).contains(&name.len())) {
            return Err(Failure::bad("a session's name and a user's are 1 to 256 bytes"));
        }
        if session.is_some()
            && node.config.agents.get(agent).is_some_and(|it| it.sessions == Sessions::Standing)
        {
            return Err(Failure::bad("this agent has only its standing session"));
        }
        let lifetime = Lifetime::of(life);
        Ok(Grant { id, agent: agent.into(), actions, namespaces, session, user, lifetime })
    }
}

pub(super) fn check_action(node: &Node, name: &str) -> Result<(), Problem> {
    node.config.check_action(name).and_then(|()| node.gateway.policies.load().check_action(name))
}

fn describe(
    Grant { id, agent, actions, namespaces, session, user, lifetime }: &Grant,
    node: &Node,
) -> Value {
    let keys = &node.gateway.keys;
    json!({
        "token_id": id,
        "agent_id": agent,
        "actions": actions,
        "namespaces": namespaces,
        "session": session.as_deref().map(|name| keys.session(agent, Some(name))),
        "user": user.as_deref().map(|name| keys.user(name)),
        "expires": lifetime.expires,
    })
}
