//! The path of a call. Every protocol hands its calls to [`Gateway::handle`].

mod admit;
mod ask;
mod case;
mod delegate;
mod evidence;
mod exchange;
mod facts;
mod hold;
mod inspect;
mod judge;
mod peers;
mod prepare;
mod record;
mod refusals;
mod rehearsal;
mod shares;

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::{ArcSwap, ArcSwapOption};
use bytes::Bytes;
use tokio_util::sync::CancellationToken;

pub use delegate::all_sessions;
pub use exchange::Exchange;
pub use hold::Held;
pub use peers::Peers;
pub use prepare::Preparation;
pub use refusals::Refusals;
pub use rehearsal::{Rehearsal, Rehearsed};
pub use shares::Shares;

use crate::approval::Approvals;
use crate::call::{ApprovalId, Call, Decision, Item, Refusal, Resource};
use crate::clock::Time;
use crate::config::{Config, Upstream};
use crate::dlp::Scanner;
use crate::evidence::Evidence;
use crate::handles::Vault;
use crate::keys::Keys;
use crate::limits::{Limits, Replies};
use crate::memory::Memory;
use crate::policy::PolicySet;
use crate::session::{Containments, Sessions, Suspensions};
use crate::stores::Register;
use crate::telemetry::{Link, Span, Telemetry};
use crate::trace::{DecisionRecord, OutcomeRecord, Receipt, Trace};
use admit::Halt;

#[derive(Debug)]
pub struct Gateway {
    pub config: Arc<Config>,
    pub policies: ArcSwap<PolicySet>,
    /// What these make of a call is only recorded.
    pub candidate: ArcSwapOption<PolicySet>,
    pub scanner: Scanner,
    pub vault: Vault,
    pub memory: Memory,
    pub register: Register,
    pub sessions: Sessions,
    pub suspensions: Suspensions,
    pub containments: Containments,
    pub evidence: Arc<Evidence>,
    pub approvals: Approvals,
    pub held: Held,
    pub shares: Shares,
    pub limits: Arc<Limits>,
    pub replies: Replies,
    pub refusals: Refusals,
    pub peers: Peers,
    pub keys: Arc<Keys>,
    pub trace: Trace,
    pub telemetry: Telemetry,
    /// Ends holds, and the streams that only listen.
    pub draining: CancellationToken,
}

/// Where a call goes once it is let through: an upstream, or memory.
pub trait Target {
    /// The target's answer, once `receive` has judged as much of it as has come.
    type Answer;
    type Reply;

    fn sent(&self) -> Sent<'_>;

    /// Runs before the record is written, and names the versions that the call reads and writes.
    fn prepare(
        &mut self,
        _: &mut Preparation<'_>,
    ) -> impl Future<Output = Result<(), Refusal>> + Send {
        std::future::ready(Ok(()))
    }

    /// `changed` takes the place of the call's items, if they were opened or sanitized.
    fn forward(
        self: Box<Self>,
        changed: Option<Vec<Item>>,
        receipt: &Receipt,
        exchange: &mut Exchange,
    ) -> impl Future<Output = Result<Self::Answer, Refusal>> + Send;

    /// The outcome is recorded when `exchange` is dropped, so a streamed reply keeps it.
    fn deliver(answer: Self::Answer, exchange: Exchange) -> Self::Reply;
}

/// The request that a call was read from, without its credentials.
pub struct Sent<'a> {
    pub head: &'a http::request::Parts,
    /// Decompressed. `None` if the call's items do not hold all that it says.
    pub body: Option<Bytes>,
    /// What the call does depends on these too, though they are not among its arguments.
    pub settings: Vec<(&'static str, Arc<str>)>,
    /// A session that the body names, which an agent that is called may take for its own.
    pub session: Option<&'a str>,
    /// The client no longer waits for the reply's head.
    pub hung_up: &'a CancellationToken,
}

impl<'a> Sent<'a> {
    pub fn new(
        head: &'a http::request::Parts,
        body: Option<Bytes>,
        hung_up: &'a CancellationToken,
    ) -> Self {
        Self { head, body, settings: Vec::new(), session: None, hung_up }
    }
}

/// When a request came, and in which distributed trace.
#[derive(Clone, Copy, Debug)]
pub struct Arrival {
    time: Time,
    instant: Instant,
    pub link: Option<Link>,
    /// The approval that the call was resumed by, or has been held for.
    pub approval: Option<ApprovalId>,
    /// It was resumed from another session. A hold would not see what becomes of its own meanwhile.
    pub from_elsewhere: bool,
    /// For a call that the gateway makes itself, the record of the call that needs it.
    pub parent: Option<u64>,
}

/// What became of a call.
#[derive(Debug)]
pub struct Handled<R> {
    /// The stricter of the decisions on the request and on its reply so far.
    pub decision: Decision,
    pub enforced: bool,
    /// The id of the request's decision record, unless that could not be written.
    pub record: Option<String>,
    pub result: Result<R, Refusal>,
}

impl Gateway {
    /// A future is copied whole into each one that awaits it, so what is large here is boxed.
    pub fn handle<T: Target>(
        self: &Arc<Self>,
        arrival: Arrival,
        call: Call,
        target: T,
    ) -> impl Future<Output = Handled<T::Reply>> {
        Box::pin(self.pass(arrival, call, Box::new(target)))
    }

    async fn pass<T: Target>(
        self: &Arc<Self>,
        mut arrival: Arrival,
        mut call: Call,
        mut target: Box<T>,
    ) -> Handled<T::Reply> {
        // Inspect, open, decide and admit. After a hold, all of that is done afresh.
        let came = arrival.instant;
        let (mut case, admission) = loop {
            let mut case = self.decide(&mut call, arrival).await;
            let halt = match self.admit(&call, &mut case, &mut *target, arrival.approval).await {
                Ok(admission) => break (case, admission),
                Err(halt) => halt,
            };
            match halt {
                Halt::Stale => tokio::task::yield_now().await,
                Halt::Refused(refusal) => {
                    return Box::pin(self.refuse(arrival, (case.record, case.traces), refusal))
                        .await;
                }
                Halt::Unapproved => {
                    match Box::pin(self.hold(arrival, came, &call, *case, target.sent())).await {
                        Ok(again) => arrival = again,
                        Err(refused) => return refused,
                    }
                }
            }
        };
        drop(call.items);

        // Record.
        let receipt = match self.commit(&case.record, case.record.enforced).await {
            Ok(receipt) => Arc::new(receipt),
            Err(failure) => return Handled::refused(Decision::Deny, None, failure),
        };

        self.evidence.keep(case.traces, &receipt);

        // Forward, and inspect and decide the reply. The exchange records the outcome.
        let (enforced, record) = (case.record.enforced, receipt.record().map(str::to_owned));
        let mut exchange = Box::new(Exchange::open(
            self.clone(),
            case.policies,
            call.subject,
            case.record,
            admission,
            receipt.clone(),
            arrival,
        ));
        let answer = async {
            let _place = self.shares.take(exchange.subject())?;
            exchange.hand_over(&mut case.inspection, &case.judged.issued).await?;
            let suspended = exchange.suspended();
            let answer = tokio::select! {
                biased;
                answer = Box::pin(target.forward(case.judged.changed.take(), &receipt, &mut exchange)) => answer?,
                refusal = suspended => return Err(refusal),
            };
            exchange.release().await.map(|()| answer)
        };
        let answer = answer.await.map_err(|failure| exchange.fail(failure));
        let decision = exchange.decision();
        Handled {
            decision,
            enforced,
            record,
            result: answer.map(|answer| T::deliver(answer, *exchange)),
        }
    }

    pub fn arrive(&self, traceparent: Option<&str>) -> Arrival {
        let caller = traceparent.and_then(Link::of_caller);
        let link = self.telemetry.spans.as_ref().map_or(caller, |spans| Some(spans.begin(caller)));
        Arrival {
            time: Time::now(),
            instant: Instant::now(),
            link,
            approval: None,
            from_elsewhere: false,
            parent: None,
        }
    }

    async fn commit(&self, record: &DecisionRecord, enforced: bool) -> Result<Receipt, Refusal> {
        match enforced {
            true => self.trace.commit(record).await,
            false => self.trace.commit_in_shadow(record).await,
        }
    }

    fn upstream(&self, resource: &Resource) -> Option<&Upstream> {
        self.config.upstreams.get(resource.upstream()?)
    }

    fn count(&self, record: &DecisionRecord, latency: Option<Duration>) {
        self.telemetry.metrics.decided(record, latency);
        tracing::debug!(
            agent_id = record.agent_id.as_deref(),
            action = &*record.action,
            decision = record.verdict.decision.name(),
            enforced = record.enforced,
            reason = record.verdict.reason,
            "decided"
        );
    }

    fn export(
        &self,
        arrival: Arrival,
        record: &Arc<DecisionRecord>,
        id: Option<&str>,
        latency: Duration,
        outcome: Option<&OutcomeRecord>,
    ) {
        let Some((spans, link)) = self.telemetry.spans.as_ref().zip(arrival.link) else { return };
        spans.submit(Span {
            link,
            record: record.clone(),
            record_id: id.map(str::to_owned),
            start: arrival.time,
            duration: arrival.instant.elapsed(),
            latency,
            outcome: outcome.map(|outcome| outcome.outcome),
            status: outcome.and_then(|outcome| outcome.status),
        });
    }
}

/// Runs `work` on the items. If they are large, other calls move to another thread meanwhile.
fn unblocking<T>(items: &[Item], work: impl FnOnce() -> T) -> T {
    let bytes: usize = items.iter().flat_map(|item| &item.parts).map(|part| part.raw().len()).sum();
    if bytes > 256 << 10 { tokio::task::block_in_place(work) } else { work() }
}

impl<R> Handled<R> {
    pub fn refused(decision: Decision, record: Option<String>, refusal: Refusal) -> Self {
        Self { decision, enforced: true, record, result: Err(refusal) }
    }
}
