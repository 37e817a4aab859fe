//! `/v1/session`: what a harness tells of its session, and asks for it.

use std::collections::BTreeSet;

use http::Response;
use serde_json::json;

use super::input::{Fields, malformed};
use super::{Job, Native, Parsed, on, reply};
use crate::call::{Action, Code, Item, Label, Name, Refusal, Tool};
use crate::gateway::Exchange;
use crate::json::Type;
use crate::memory::Checkpoint;
use crate::protocol::Front;
use crate::protocol::body::Stop;
use crate::trace::Receipt;
use crate::upstream::Body;

/// The routes below it.
pub(super) const CHORES: [&str; 4] = ["inbound", "end", "checkpoint", "hydrate"];

pub(super) enum Chore {
    /// Adds these labels, which may be none.
    Mark(BTreeSet<Label>),
    End,
    Checkpoint(Vec<Name>),
    Hydrate(Vec<Checkpoint>),
}

impl Native<'_> {
    pub(super) async fn parse_session(&mut self, name: &'static str) -> Parsed {
        let body = self.json(false).await?;
        let known: &[&str] = match name {
            "inbound" => &["labels", "message"],
            "hydrate" => &["checkpoint"],
            _ => &[],
        };
        let (fields, gateway, caller) =
            (Fields::of(&body).only("the body", known)?, &self.front.gateway, &self.inbound.caller);
        let own = Item {
            judged_as: Some((Action::Protocol, Tool::named(name.into()))),
            ..Item::default()
        };
        let (items, chore) = match name {
            "inbound" => (
                vec![own.with_parts(Vec::from_iter(fields.part("message")?))],
                Chore::Mark(self.labels(fields)?),
            ),
            "end" => (vec![own], Chore::End),
            "checkpoint" => {
                let all = gateway
                    .memory
                    .scratch_of(&gateway.keys.session(&caller.agent, caller.session.as_deref()));
                let mut used: Vec<_> = all
                    .iter()
                    .filter(|(_, bytes)| *bytes > 0)
                    .map(|(name, _)| name.clone())
                    .collect();
                // A session without items still has labels to hand on.
                if used.is_empty() {
                    let none =
                        || Refusal::new(Code::UnknownRoute, "the config has no scratch namespace");
                    used.push(all.first().ok_or_else(none)?.0.clone());
                }
                (used.iter().map(|name| on(Action::Write, name)).collect(), Chore::Checkpoint(used))
            }
            "hydrate" => {
                let id = fields.required("checkpoint")?.trim().to_ascii_lowercase();
                let (mut parts, user) = (
                    gateway.memory.saved(&id).await?,
                    caller.user.as_ref().map(|it| gateway.keys.user(it)),
                );
                parts.retain(|part| part.agent == caller.agent && part.user == user);
                if parts.is_empty() {
                    return Err(Refusal::new(
                        Code::NotFound,
                        "this agent and end user have no such checkpoint, or it has expired",
                    ));
                }
                self.settings.push(("checkpoint", id.into()));
                (
                    parts.iter().map(|part| on(Action::Read, &part.namespace)).collect(),
                    Chore::Hydrate(parts),
                )
            }
            _ => (vec![own], Chore::Mark(BTreeSet::new())),
        };
        Ok((items, Job::Session(chore)))
    }

    /// A label is recorded, so it cannot be any text.
    fn labels(&self, fields: Fields<'_>) -> Result<BTreeSet<Label>, Refusal> {
        let known = self.front.config.labels();
        let given = fields.get("labels").ok_or_else(|| malformed("`labels` is missing"))?;
        let each = given.elements().chain((given.ty() != Type::Array).then_some(given));
        let labels =
            each.map(|label| known.get(label.as_str()?.trim()).map(|label| Label::from(*label)));
        labels.collect::<Option<_>>().ok_or_else(|| {
            let known = known.iter().map(|label| format!("`{label}`")).collect::<Vec<_>>().join(", ");
            malformed(format!("`labels` takes only those that the config names, in `sessions.labels` or elsewhere: [{known}]"))
        })
    }
}

impl Chore {
    pub async fn apply(
        self,
        front: &Front,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let (memory, caller) = (&front.gateway.memory, exchange.subject().caller.clone());
        let (session, user) = (
            exchange.request().session.clone().unwrap_or_default(),
            exchange.request().user.clone(),
        );
        let mut labels = caller.labels.clone();
        let (mut lease, bytes) = (
            front.budget.lease(),
            match &self {
                Self::Checkpoint(_) => {
                    memory.scratch_of(&session).iter().map(|(_, bytes)| bytes).sum()
                }
                Self::Hydrate(parts) => parts.iter().map(|part| part.bytes).sum(),
                _ => 0,
            },
        );
        // One by itself always fits, however large the config lets scratch memory be.
        if !lease.resize(usize::min(bytes, front.config.http.max_in_flight * 3 / 4)) {
            return Err(Stop::NoRoom.refusal(&front.config.http));
        }
        let items = match self {
            Self::Mark(more) => {
                exchange.gain(more.iter().cloned());
                labels.extend(more);
                None
            }
            Self::End => Some(memory.end_session(&session, receipt)),
            Self::Checkpoint(namespaces) => {
                let parts = namespaces.into_iter().map(|namespace| {
                    let mut part = Checkpoint::new(
                        namespace,
                        caller.agent.clone(),
                        session.clone(),
                        user.clone(),
                    );
                    part.labels.clone_from(&labels);
                    part
                });
                Some(memory.checkpoint(parts.collect(), true, receipt).await?)
            }
            Self::Hydrate(parts) => {
                let mut items = Vec::new();
                for part in &parts {
                    labels.extend(part.labels.iter().cloned());
                    items.extend(memory.saved_items(part).await?);
                }
                let containments = &front.gateway.containments;
                items.retain(|(it, _)| {
                    exchange.unless_shadow(it.item().and_then(|it| containments.check(&it))).is_ok()
                });
                for (version, _) in &items {
                    labels.extend(version.provenance.labels.iter().cloned());
                    exchange.give(version.recorded(), &version.provenance);
                }
                exchange.gain(labels.iter().cloned());
                exchange.release().await?;
                let count = items.len();
                memory.hydrate(items, &session, user.as_deref(), receipt);
                Some(count)
            }
        };
        let mut answer = json!({ "session": session, "labels": labels, "checkpoint": memory.checkpoint_id(&session) });
        answer
            .as_object_mut()
            .zip(items)
            .map(|(answer, items)| answer.insert("items".into(), items.into()));
        Ok(reply::json(answer.to_string()))
    }
}
