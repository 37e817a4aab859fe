//! Waiting a while for a person's answer.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;

use super::case::Case;
use super::{Arrival, Gateway, Handled, Sent};
use crate::call::{Call, Code, Credential, Decision, Name};
use crate::clock::Time;
use crate::config::Config;

/// For each agent. Retries share an approval, and each takes a connection while it is held.
const MAX_HELD: usize = 256;
const LOOK_AT_TOKEN_EVERY: Duration = Duration::from_millis(250);

/// The calls that are waiting for a person.
#[derive(Debug)]
pub struct Held(HashMap<Name, Semaphore>);

impl Held {
    pub fn new(config: &Config) -> Self {
        Self(config.agents.keys().map(|agent| (agent.clone(), Semaphore::new(MAX_HELD))).collect())
    }

    pub fn count(&self) -> usize {
        self.0.values().map(|places| MAX_HELD - places.available_permits()).sum()
    }
}

impl Gateway {
    /// Gives the arrival with which the call is to be decided again. The hold runs from `came`.
    pub(super) async fn hold<R>(
        &self,
        arrival: Arrival,
        came: Instant,
        call: &Call,
        case: Case,
        sent: Sent<'_>,
    ) -> Result<Arrival, Handled<R>> {
        let (reason, session) = (case.record.verdict.reason.clone(), case.record.session.clone());
        let (approval, record) = self.ask(arrival, call, case, &sent).await?;
        let place = self
            .held
            .0
            .get(&call.subject.caller.agent)
            .and_then(|places| places.try_acquire().ok());
        let token_ended = async {
            while call.subject.caller.check_token(Time::now()).is_ok() {
                tokio::time::sleep(LOOK_AT_TOKEN_EVERY).await;
            }
        };
        let changed = place.is_some()
            && !arrival.from_elsewhere
            && tokio::select! {
                biased;
                // Nobody would learn that it ran. The approval stays for a retry.
                () = sent.hung_up.cancelled() => false,
                () = self.draining.cancelled() => false,
                _ = self.suspensions.watch(&call.subject, session.as_deref().unwrap_or_default()) => true,
                () = token_ended => true,
                () = self.approvals.decided(approval.id) => true,
                () = tokio::time::sleep(self.config.approvals.hold.saturating_sub(came.elapsed())) => false,
            };
        if !changed {
            let mut pending = approval.refusal(Code::ApprovalNeeded, reason);
            let is_remote = matches!(call.subject.caller.credential, Credential::Hop(_));
            let (details, earlier) = (
                pending.details.get_or_insert_default(),
                approval.repeats.and_then(|id| self.approvals.get(id)),
            );
            let first = earlier.and_then(|earlier| self.approvals.user_of(&earlier, Time::now()));
            (details.first_record, details.first_status) = (
                first.and_then(|it| it.seq).map(|seq| self.trace.id_of(seq)),
                first.and_then(|it| it.status),
            );
            details.from_afar = is_remote;
            return Err(Handled::refused(Decision::ApprovalNeeded, Some(record), pending));
        }
        let link = arrival.link.map(|link| link.sibling());
        Ok(Arrival {
            time: Time::now(),
            instant: Instant::now(),
            link,
            approval: Some(approval.id),
            ..arrival
        })
    }
}
