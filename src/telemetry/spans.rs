//! One span for each decision.
//!
//! A call only puts its record in a bounded queue. Spans are built and sent on a thread of their
//! own, so a slow or dead collector costs spans and nothing else.

use std::sync::{Arc, Mutex};
use std::time::{Duration, SystemTime};

use opentelemetry::trace::{
    Event, SpanContext, SpanId, SpanKind, Status, TraceContextExt, TraceFlags, TraceId, TraceState,
};
use opentelemetry::{Array, Context, InstrumentationScope, KeyValue, StringValue, Value};
use opentelemetry_otlp::SpanExporter;
use opentelemetry_sdk::Resource;
use opentelemetry_sdk::trace::{
    self as sdk, SamplingDecision, ShouldSample, SpanData, SpanExporter as _,
};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::otlp::{Settings, variable};
use super::{Link, Metrics};
use crate::clock::Time;
use crate::source::Problem;
use crate::sync::lock;
use crate::trace::{DecisionRecord, Outcome};

/// How long a stop waits for the last spans to leave.
const LAST_EXPORT: Duration = Duration::from_secs(2);

#[derive(Debug)]
pub struct Span {
    pub link: Link,
    pub record: Arc<DecisionRecord>,
    pub record_id: Option<String>,
    pub start: Time,
    pub duration: Duration,
    /// What the gateway took to decide and to record.
    pub latency: Duration,
    pub outcome: Option<Outcome>,
    pub status: Option<u16>,
}

#[derive(Debug)]
enum Queued {
    Decision(Span),
    /// A span of no length that carries one event.
    Event(Box<Event>),
}

#[derive(Debug)]
pub struct Spans {
    queue: mpsc::Sender<Queued>,
    /// Every decision is exported unless `OTEL_TRACES_SAMPLER` says otherwise: an agent must not
    /// hide from analysts by sending an unsampled `traceparent`.
    sampler: Option<Box<dyn ShouldSample>>,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
    stopped: Mutex<std::sync::mpsc::Receiver<()>>,
}

impl Spans {
    pub(super) fn start(settings: Settings, metrics: Arc<Metrics>) -> Result<Self, Problem> {
        let failed = |error| Problem::error(format!("cannot start the OTLP exporter: {error}"));
        let runtime =
            tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(failed)?;
        let mut exporter = {
            let _inside = runtime.enter();
            settings.exporter()?
        };
        exporter.set_resource(&resource());
        let ((queue, waiting), stop) = (mpsc::channel(settings.queue), CancellationToken::new());
        let (running, stopped) = std::sync::mpsc::channel();
        let export = export(exporter, waiting, settings, metrics.clone(), stop.clone());
        let thread = std::thread::Builder::new().name("otlp".into());
        let run = move || {
            runtime.block_on(export);
            running.send(())
        };
        thread.spawn(run).map_err(failed)?;
        let sampler = variable("OTEL_TRACES_SAMPLER").map(|_| sdk::Config::default().sampler);
        Ok(Self { queue, sampler, metrics, stop, stopped: Mutex::new(stopped) })
    }

    /// Continues the caller's trace, or starts one.
    pub fn begin(&self, caller: Option<Link>) -> Link {
        let fresh = || Link {
            trace_id: rand::random::<u128>().max(1),
            parent: None,
            parent_sampled: false,
            span: None,
        };
        let link = caller.unwrap_or_else(fresh);
        let sampled = self.sampler.as_ref().is_none_or(|sampler| {
            let parent = link.parent.map(|id| {
                Context::new().with_remote_span_context(context(&link, id, link.parent_sampled))
            });
            let result = sampler.should_sample(
                parent.as_ref(),
                link.trace_id.into(),
                "",
                &SpanKind::Server,
                &[],
                &[],
            );
            result.decision == SamplingDecision::RecordAndSample
        });
        Link { span: sampled.then(new_span_id), ..link }
    }

    pub fn submit(&self, span: Span) {
        if span.link.span.is_some() && self.queue.try_send(Queued::Decision(span)).is_err() {
            self.metrics.spans_dropped.inc();
        }
    }

    /// Each member of `fields` becomes the attribute `aegis.NAME`. Gives whether there was room for it.
    pub fn event(&self, name: &'static str, fields: &serde_json::Value) -> bool {
        let attributes = fields.as_object().into_iter().flatten().map(|(name, value)| {
            let text = || value.as_str().map_or_else(|| value.to_string(), str::to_owned).into();
            KeyValue::new(format!("aegis.{name}"), value.as_i64().map_or_else(text, Value::I64))
        });
        let event = Event::new(name, SystemTime::now(), attributes.collect(), 0);
        self.queue.try_send(Queued::Event(event.into())).is_ok()
    }

    pub fn close(&self) {
        self.stop.cancel();
        let _ = lock(&self.stopped).recv_timeout(LAST_EXPORT);
    }
}

impl Link {
    /// The link of a span below this one.
    pub fn child(self) -> Self {
        Self { parent: self.span, ..self.sibling() }
    }

    /// Another span of ours under the same parent.
    pub fn sibling(self) -> Self {
        Self { span: self.span.map(|_| new_span_id()), ..self }
    }
}

fn new_span_id() -> u64 {
    rand::random::<u64>().max(1)
}

async fn export(
    exporter: SpanExporter,
    mut waiting: mpsc::Receiver<Queued>,
    settings: Settings,
    metrics: Arc<Metrics>,
    stop: CancellationToken,
) {
    let scope =
        InstrumentationScope::builder("aegis").with_version(env!("CARGO_PKG_VERSION")).build();
    let mut failing = false;
    while let Some(first) =
        stop.run_until_cancelled(waiting.recv()).await.unwrap_or_else(|| waiting.try_recv().ok())
    {
        // Looking now and then is cheaper than being woken by every call.
        let due = tokio::time::Instant::now() + settings.delay;
        while waiting.len() + 1 < settings.batch
            && tokio::time::Instant::now() < due
            && !stop.is_cancelled()
        {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let spans = std::iter::once(first).chain(std::iter::from_fn(|| waiting.try_recv().ok()));
        let batch: Vec<_> = spans.take(settings.batch).map(|span| span.into_data(&scope)).collect();
        let count = batch.len() as u64;
        let result = tokio::time::timeout(settings.timeout, exporter.export(batch)).await;
        let error = result.map_or(Some("timed out".to_owned()), |result| {
            result.err().map(|error| error.to_string())
        });
        if let (Some(error), false) = (&error, failing) {
            tracing::warn!(
                error,
                "cannot export spans; they are dropped until the collector answers"
            );
        }
        failing = error.is_some();
        if failing { &metrics.spans_dropped } else { &metrics.spans_exported }.inc_by(count);
    }
}

pub(super) fn resource() -> Resource {
    let named = variable("OTEL_SERVICE_NAME").is_some()
        || variable("OTEL_RESOURCE_ATTRIBUTES").is_some_and(|list| list.contains("service.name="));
    if named { Resource::builder() } else { Resource::builder().with_service_name("aegis") }.build()
}

fn context(link: &Link, span: u64, sampled: bool) -> SpanContext {
    let flags = TraceFlags::default().with_sampled(sampled);
    SpanContext::new(
        TraceId::from(link.trace_id),
        SpanId::from(span),
        flags,
        false,
        TraceState::NONE,
    )
}

impl Queued {
    fn into_data(self, scope: &InstrumentationScope) -> SpanData {
        let event = match self {
            Self::Decision(span) => return span.into_data(scope),
            Self::Event(event) => *event,
        };
        let link = Link {
            trace_id: rand::random::<u128>().max(1),
            parent: None,
            parent_sampled: false,
            span: None,
        };
        let (name, time, attributes, mut events) = (
            event.name.clone(),
            event.timestamp,
            event.attributes.clone(),
            sdk::SpanEvents::default(),
        );
        events.events.push(event);
        SpanData {
            span_context: context(&link, new_span_id(), true),
            parent_span_id: SpanId::INVALID,
            parent_span_is_remote: false,
            span_kind: SpanKind::Internal,
            name,
            start_time: time,
            end_time: time,
            status: Status::Unset,
            attributes,
            dropped_attributes_count: 0,
            events,
            links: sdk::SpanLinks::default(),
            instrumentation_scope: scope.clone(),
        }
    }
}

impl Span {
    fn into_data(self, scope: &InstrumentationScope) -> SpanData {
        let start = SystemTime::from(self.start);
        let failed = matches!(self.outcome, Some(Outcome::Failed | Outcome::Unknown));
        let of_request = self.record.call.is_none();
        SpanData {
            span_context: context(&self.link, self.link.span.unwrap_or_default(), true),
            parent_span_id: self.link.parent.map_or(SpanId::INVALID, SpanId::from),
            parent_span_is_remote: of_request && self.link.parent.is_some(),
            span_kind: if of_request { SpanKind::Server } else { SpanKind::Internal },
            name: format!("aegis {}", self.record.action).into(),
            start_time: start,
            end_time: start + self.duration,
            status: if failed { Status::error("") } else { Status::Unset },
            attributes: self.attributes(),
            dropped_attributes_count: 0,
            events: sdk::SpanEvents::default(),
            links: sdk::SpanLinks::default(),
            instrumentation_scope: scope.clone(),
        }
    }

    fn attributes(self) -> Vec<KeyValue> {
        let list = |values: Vec<StringValue>| Value::Array(Array::String(values));
        let (record, verdict) = (&self.record, &self.record.verdict);
        let (agent, tool) = (
            record.agent_id.clone().unwrap_or_default(),
            record.tool.as_ref().unwrap_or(&record.action),
        );
        let mut attributes = vec![
            KeyValue::new("aegis.agent_id", agent.clone()),
            KeyValue::new("aegis.action", record.action.clone()),
            KeyValue::new("aegis.tool", tool.clone()),
            KeyValue::new("aegis.resource", record.resource.clone()),
            KeyValue::new("aegis.decision", verdict.decision.name()),
            KeyValue::new("aegis.enforced", record.enforced),
            KeyValue::new("aegis.reason", verdict.reason.clone()),
            KeyValue::new(
                "aegis.policy_ids",
                list(verdict.policy_ids.iter().take(64).map(|id| id.clone().into()).collect()),
            ),
            KeyValue::new("aegis.policy_version", record.policy_version.clone()),
            KeyValue::new("aegis.dlp", list(record.dlp.iter().map(|kind| kind.0.into()).collect())),
            KeyValue::new("aegis.latency_ms", self.latency.as_secs_f64() * 1e3),
            KeyValue::new(
                "aegis.estimated_cost",
                record.cost.map_or(0.0, |cost| cost.approximate()),
            ),
            // These two are not yet stable in the semantic conventions, so they are spelt out.
            KeyValue::new("gen_ai.agent.id", agent),
            KeyValue::new("gen_ai.tool.name", tool.clone()),
        ];
        attributes.extend(
            verdict
                .shadow
                .as_ref()
                .map(|s| KeyValue::new("aegis.shadow_decision", s.decision.name())),
        );
        attributes.extend(self.record_id.map(|id| KeyValue::new("aegis.record", id)));
        attributes
            .extend(self.outcome.map(|outcome| KeyValue::new("aegis.outcome", outcome.name())));
        attributes.extend(
            self.status.map(|status| KeyValue::new("http.response.status_code", i64::from(status))),
        );
        attributes
    }
}
