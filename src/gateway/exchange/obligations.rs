//! What a call that was let through owes: to its session, to the agent that it calls, to its
//! budgets and to its repeats.

use http::{HeaderMap, Response};

use super::Exchange;
use crate::call::{Executed, Item, Mode, Refusal, Resource, Subject};
use crate::clock::Time;
use crate::evidence::{Terms, Traces, recipients};
use crate::limits::{Closing, KeptReply};
use crate::trace::{ClaimSort, OutcomeRecord};
use crate::upstream::{Body, full};

impl Exchange {
    /// Renews the session's marks, and binds them to the agent that is called.
    pub(super) async fn pass_marks(&mut self) -> Result<(), Refusal> {
        let (gateway, caller) = (&self.gateway, &self.subject.caller);
        if !(caller.labels.is_empty() && caller.chain.is_empty()) {
            // A renewal that fails loses nothing yet.
            let _ = Box::pin(gateway.renew_session(caller, &self.receipt)).await;
        }
        if gateway.upstream(&self.subject.resource).is_some_and(|it| it.callee.is_some())
            && self.admission.first_reply.is_none()
        {
            let named = self.admission.named_session.as_deref();
            let bound = Box::pin(gateway.bind(&self.subject, named, &self.receipt)).await;
            self.visit = self.unless_shadow(bound)?;
        }
        Ok(())
    }

    /// Makes all that the reply so far depends on durable, before any of it leaves: the labels
    /// that it gives the session, the handles in it, and the record of the versions in it.
    pub async fn release(&mut self) -> Result<(), Refusal> {
        let (action, resource) = (&self.subject.action, &self.subject.resource);
        let upstream = self.gateway.upstream(resource).filter(|_| action.needs_permit());
        let tool = upstream.and_then(|_| self.policies.tool(action, resource));
        let labels: Vec<_> = (upstream.iter().flat_map(|upstream| &upstream.labels))
            .chain(tool.iter().flat_map(|tool| &tool.labels))
            .cloned()
            .collect();
        self.gain(labels);
        let Some(owed) = self.owed.take() else { return Ok(()) };
        let paid = Box::pin(self.pay(*owed)).await;
        self.unless_shadow(paid)
    }

    /// A store that fails stops no call in shadow mode.
    pub fn unless_shadow<T: Default>(&self, result: Result<T, Refusal>) -> Result<T, Refusal> {
        result.or_else(|refusal| {
            if self.subject.mode == Mode::Shadow { Ok(T::default()) } else { Err(refusal) }
        })
    }

    /// Adds the gateway's own headers to the request for the upstream.
    pub fn introduce(&self, headers: &mut HeaderMap) -> Result<(), Refusal> {
        self.gateway.introduce(&self.subject, headers)
    }

    /// Returns once an operator suspends the call. One to memory is over too soon to be cut off.
    pub fn suspended(&self) -> impl Future<Output = Refusal> + Send + use<> {
        let (gateway, subject, request) =
            (self.gateway.clone(), self.subject.clone(), self.request.clone());
        async move {
            if let Resource::Memory(_) = subject.resource {
                std::future::pending::<()>().await;
            }
            let session = request.session.as_deref().unwrap_or_default();
            gateway.suspensions.watch(&subject, session).await.executed(Executed::Unknown)
        }
    }

    /// For a repeat, what stands in for the upstream's reply.
    pub async fn first_reply(&mut self) -> Result<Option<Response<Body>>, Refusal> {
        let Some(kept) = self.admission.first_reply.take() else { return Ok(None) };
        // It may echo what was opened for the first call, and the rules would not open now.
        let opened: Vec<_> = self.opened.keys().chain(&*kept.opened).cloned().collect();
        Box::pin(self.expect_back(&opened)).await?;
        let mut response = Response::new(full(kept.body()));
        *response.status_mut() = kept.status.try_into().unwrap_or_default();
        let headers = kept.headers.iter().filter_map(|(name, value)| {
            Some((name.parse::<http::HeaderName>().ok()?, value.parse().ok()?))
        });
        response.headers_mut().extend(headers);
        response
            .headers_mut()
            .insert("idempotent-replayed", http::HeaderValue::from_static("true"));
        Ok(Some(response))
    }

    pub fn keeps_reply(&self) -> bool {
        self.admission.keep_as.is_some()
    }

    /// Keeps a whole reply for repeats. Without it they get a conflict, so a failure is none.
    pub async fn keep_reply(&mut self, head: &http::response::Parts, body: &[u8]) {
        let once = self.request.claims.iter().find(|claim| claim.sort == ClaimSort::Once);
        let kept = self
            .admission
            .keep_as
            .take()
            .and_then(|digest| KeptReply::new(digest, self.opened(), head, body));
        if let Some((kept, once)) = kept.zip(once) {
            let _ = Box::pin(self.gateway.replies.keep(&kept, once.expires, &self.receipt)).await;
        }
    }

    /// Has the call found by the ids in its reply.
    pub(super) fn note_ids(&self, item: &Item) {
        let (gateway, Subject { action, resource, .. }) = (&self.gateway, &self.subject);
        let Some(tool) = self.policies.tool(action, resource).filter(|it| !it.reply_ids.is_empty())
        else {
            return;
        };
        let mut terms = Terms::default();
        recipients(item, Some(&tool.reply_ids), &[]).iter().for_each(|id| terms.add(id));
        gateway
            .evidence
            .keep(Traces { clues: terms.clues(&gateway.keys), captured: None }, &self.receipt);
    }

    pub(super) fn measure(&mut self, item: &Item) {
        let Some(meter) = &mut self.admission.meter else { return };
        meter.read(item);
        if meter.has_ended() {
            self.settle(true);
        }
    }

    /// Notes that the tool has not done its work, and is to be called again.
    pub fn needs_input(&mut self) {
        self.outcome.needs_input = self.admission.ticket.is_some();
    }

    /// Charges the call what it cost, and frees its place. This is done as soon as the target has
    /// finished, since a client may send its next call before this one's stream has closed.
    /// `whole` says that all of the reply was seen.
    pub fn settle(&mut self, whole: bool) {
        let Some(mut ticket) = self.admission.ticket.take() else { return };
        let (meter, outcome) = (self.admission.meter.take(), &mut self.outcome);
        outcome.cost = meter
            .filter(|_| outcome.executed != Executed::No)
            .map(|it| it.settle(outcome.status, whole));
        outcome.cut_short =
            !whole && outcome.executed == Executed::Yes && !self.request.claims.is_empty();
        let &mut OutcomeRecord { executed, status, cost, needs_input, cut_short, .. } = outcome;
        ticket.settle(&Closing {
            time: Time::now(),
            executed,
            status,
            cost,
            needs_input,
            cut_short,
        });
        self.visit = None;
    }
}
