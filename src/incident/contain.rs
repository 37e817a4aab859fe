//! Hiding what an incident wrote and suspending whom it reached, and taking that back.

use serde::Serialize;

use super::{Error, Query, Scene, Scope};
use crate::call::Name;
use crate::clock::Time;
use crate::session::{Containment, Suspended, Suspension};
use crate::trace::Receipt;

/// It may spread while its scope is worked out, so that is done again until it no longer does.
const ROUNDS: usize = 5;

#[derive(Debug, Default, Serialize)]
pub struct Contained {
    incident: u64,
    items: usize,
    sessions: usize,
    /// The agents whose standing session is among them.
    standing: Vec<String>,
    caveats: Vec<String>,
}

impl Scene {
    /// Without `by`, which is an operator and their comment, it only says what it would do.
    pub async fn contain(
        &self,
        query: &Query,
        by: Option<(&Name, Option<String>)>,
        receipt: &Receipt,
    ) -> Result<Contained, Error> {
        let (gateway, _turn) = (&self.gateway, self.containing.lock().await);
        let mut scope = self.scope(query, u64::MAX).await?;
        let Some((operator, comment)) = by else { return Ok(Contained::of(&scope)) };
        let incident = scope.root.seq;
        for round in 1..=ROUNDS {
            let before = gateway.containments.get(incident).filter(|_| round > 1);
            let mut all = gateway
                .containments
                .get(incident)
                .map_or(Containment { incident, ..Containment::default() }, |it| (*it).clone());
            all.hidden.add(&scope.taint);
            all.sessions.extend(scope.sessions.iter().map(|it| it.session.clone()));
            if before.is_some_and(|before| {
                before.hidden == all.hidden && before.sessions == all.sessions
            }) {
                return Ok(Contained::of(&scope));
            }
            let sessions = scope.sessions.iter().map(|it| Suspended::Session(it.session.clone()));
            let suspensions =
                sessions.filter(|of| !gateway.suspensions.has(of)).map(|of| Suspension {
                    of,
                    since: Time::now(),
                    operator: operator.clone(),
                    comment: comment.clone(),
                    record: receipt.id().to_owned(),
                    incident: Some(incident),
                });
            let (hidden, suspended) = tokio::join!(
                gateway.containments.put(all, receipt),
                gateway.suspensions.suspend(suspensions.collect(), receipt)
            );
            hidden.and(suspended).map_err(|_| Error::Failed("it is contained, but that could not be stored, so it holds only at this gateway and may not survive a restart; try again".into()))?;
            self.gather().await?;
            scope = self.scope(query, u64::MAX).await?;
        }
        Err(Error::Failed("it is contained as far as it had spread, and it is still spreading; suspend its agents, and try again".into()))
    }

    /// Sessions that an operator or another incident has suspended stay so. With `keep_hidden`, only
    /// the sessions are released.
    pub async fn release(
        &self,
        incident: u64,
        keep_hidden: bool,
        receipt: Option<&Receipt>,
    ) -> Result<Contained, Error> {
        let (gateway, _turn) = (&self.gateway, self.containing.lock().await);
        let own = gateway.containments.get(incident).ok_or_else(|| {
            Error::Absent(format!("the incident at record {incident} is not contained"))
        })?;
        let others = gateway
            .containments
            .list()
            .into_iter()
            .filter(|it| it.incident != incident)
            .collect::<Vec<_>>();
        let is_free = |it: &Suspension| match (&it.of, it.incident) {
            (Suspended::Session(session), Some(_)) => {
                own.sessions.contains(session)
                    && !others.iter().any(|it| it.sessions.contains(session))
            }
            _ => false,
        };
        let sessions: Vec<_> =
            gateway.suspensions.list().into_iter().filter(is_free).map(|it| it.of).collect();
        if let Some(receipt) = receipt {
            gateway.suspensions.resume(&sessions, receipt).await?;
            match keep_hidden {
                true => {
                    gateway
                        .containments
                        .put(
                            Containment { sessions: Default::default(), ..(*own).clone() },
                            receipt,
                        )
                        .await?
                }
                false => gateway.containments.remove(incident, receipt).await?,
            }
        }
        Ok(Contained { incident, sessions: sessions.len(), ..Contained::default() })
    }
}

impl Contained {
    fn of(scope: &Scope) -> Self {
        let standing = scope
            .sessions
            .iter()
            .filter(|it| it.standing)
            .map(|it| it.agent_id.to_string())
            .collect();
        let (incident, caveats) =
            (scope.root.seq, scope.gaps.iter().chain(&scope.caveats).cloned().collect());
        Self {
            incident,
            items: scope.items.len(),
            sessions: scope.summary().totals.sessions,
            standing,
            caveats,
        }
    }
}
