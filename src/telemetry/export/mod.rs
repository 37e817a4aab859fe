//! Log records and metrics over OTLP. They leave from a thread of their own, and no call waits for it.

mod logs;
mod points;
mod sender;

use std::sync::{Arc, mpsc};
use std::time::Duration;

use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::common::v1::any_value::Value as Any;
use opentelemetry_proto::tonic::common::v1::{AnyValue, InstrumentationScope, KeyValue};
use opentelemetry_proto::tonic::logs::v1::{ResourceLogs, ScopeLogs};
use opentelemetry_proto::tonic::metrics::v1::{ResourceMetrics, ScopeMetrics};
use opentelemetry_proto::tonic::resource::v1::Resource;
use tokio::runtime::Runtime;
use tokio_util::sync::CancellationToken;

use super::Metrics;
use super::otlp::{Settings, failed};
use crate::clock::Time;
use crate::config;
use crate::segment::Folder;
use crate::source::Problem;
use crate::trace::Trace;
use logs::Cursor;
use sender::{Batch, Sender, Setback};

/// How long a stop waits for the last of them to leave.
const LAST_EXPORT: Duration = Duration::from_secs(2);

/// What they are drawn from.
pub trait Feed: Send + Sync + 'static {
    fn trace(&self) -> &Trace;
    fn metrics(&self) -> &Metrics;
    /// As `/metrics` gives it.
    fn metrics_text(&self) -> String;
}

/// Set up, and not started yet.
pub struct Exports {
    runtime: Runtime,
    logs: Option<Sender>,
    metrics: Option<Sender>,
}

pub struct Exporting {
    stop: CancellationToken,
    stopped: mpsc::Receiver<()>,
}

struct Task<'a> {
    sender: &'a Sender,
    feed: &'a dyn Feed,
    stop: &'a CancellationToken,
    is_failing: bool,
}

impl Exports {
    /// `None` when neither is to be exported.
    pub fn new(config: &config::Telemetry) -> Result<Option<Self>, Problem> {
        let (logs, metrics) =
            (Settings::resolve(config, "LOGS")?, Settings::resolve(config, "METRICS")?);
        if logs.is_none() && metrics.is_none() {
            return Ok(None);
        }
        let runtime = tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build()
            .map_err(|it| failed(&it))?;
        let [logs, metrics] = {
            let _inside = runtime.enter();
            [logs, metrics].map(|settings| settings.map(Sender::new).transpose())
        };
        Ok(Some(Self { logs: logs?, metrics: metrics?, runtime }))
    }

    /// The log records start at the trace's present end.
    pub fn start(self, feed: Arc<dyn Feed>, folder: Folder) -> Result<Exporting, Problem> {
        let (stop, (running, stopped)) = (CancellationToken::new(), mpsc::channel());
        let (cursor, own) =
            (Cursor { folder, next: feed.trace().size(), walk: None }, stop.clone());
        let run = move || {
            let task = |sender| Task { sender, feed: &*feed, stop: &own, is_failing: false };
            let logs = futures_util::future::OptionFuture::from(
                self.logs.as_ref().map(|it| task(it).logs(cursor)),
            );
            let metrics = futures_util::future::OptionFuture::from(
                self.metrics.as_ref().map(|it| task(it).metrics()),
            );
            self.runtime.block_on(async { tokio::join!(logs, metrics) });
            running.send(())
        };
        std::thread::Builder::new()
            .name("otlp-logs".into())
            .spawn(run)
            .map_err(|it| failed(&it))?;
        Ok(Exporting { stop, stopped })
    }
}

impl Exporting {
    pub fn close(self) {
        self.stop.cancel();
        let _ = self.stopped.recv_timeout(LAST_EXPORT);
    }
}

impl Task<'_> {
    async fn logs(mut self, mut cursor: Cursor) {
        let (trace, counts) = (self.feed.trace(), &self.feed.metrics().logs);
        let (mut records, mut first, mut is_last) = (Vec::new(), cursor.next, false);
        while !is_last {
            is_last = self.pause().await;
            while !records.is_empty() || cursor.next < trace.size() {
                counts.behind.set((trace.size() - first).cast_signed());
                if records.is_empty() {
                    match cursor.read(trace.size(), self.sender.settings.batch, |seq| trace.id(seq))
                    {
                        Ok(read) if cursor.next > first => records = read,
                        unread => {
                            self.note(
                                unread
                                    .err()
                                    .map(|fault| Setback {
                                        cause: fault.to_string(),
                                        is_final: true,
                                    })
                                    .as_ref(),
                            );
                            counts
                                .dropped
                                .inc_by(cursor.next - std::mem::replace(&mut first, cursor.next));
                            break;
                        }
                    }
                }
                let (count, log_records) = (records.len() as u64, records.clone());
                let scope_logs =
                    vec![ScopeLogs { scope: scope(), log_records, ..Default::default() }];
                let resource_logs = vec![ResourceLogs {
                    resource: self.resource(),
                    scope_logs,
                    ..Default::default()
                }];
                let sent = if count == 0 {
                    Ok(())
                } else {
                    self.send(Batch::Logs(ExportLogsServiceRequest { resource_logs })).await
                };
                match sent {
                    Ok(()) => counts.exported.inc_by(count),
                    Err(Setback { is_final: true, .. }) => counts.dropped.inc_by(count),
                    Err(_) => break,
                };
                (records, first) = (Vec::new(), cursor.next);
            }
            counts.behind.set(trace.size().saturating_sub(first).cast_signed());
        }
    }

    async fn metrics(mut self) {
        let (start, mut is_last) = (nanos(Time::now()), false);
        while !is_last {
            is_last = self.pause().await;
            let metrics = points::of(&self.feed.metrics_text(), (start, nanos(Time::now())));
            let scope_metrics =
                vec![ScopeMetrics { scope: scope(), metrics, ..Default::default() }];
            let resource_metrics = vec![ResourceMetrics {
                resource: self.resource(),
                scope_metrics,
                ..Default::default()
            }];
            // They are cumulative, so the next export makes up for one that fails.
            let _ =
                self.send(Batch::Metrics(ExportMetricsServiceRequest { resource_metrics })).await;
        }
    }

    /// Gives whether the gateway is stopping.
    async fn pause(&self) -> bool {
        self.stop
            .run_until_cancelled(tokio::time::sleep(self.sender.settings.delay))
            .await
            .is_none()
    }

    async fn send(&mut self, batch: Batch) -> Result<(), Setback> {
        let sent = self.sender.send(batch).await;
        self.note(sent.as_ref().err());
        sent
    }

    fn note(&mut self, setback: Option<&Setback>) {
        if let (false, Some(Setback { cause, .. })) =
            (std::mem::replace(&mut self.is_failing, setback.is_some()), setback)
        {
            let signal = self.sender.settings.signal;
            tracing::warn!(
                signal,
                cause,
                "cannot export over OTLP; OTEL_{signal}_EXPORTER=none turns that off"
            );
        }
    }

    /// Replicas' metrics must not pass for one series, so each has its trace's origin as its instance.
    fn resource(&self) -> Option<Resource> {
        const INSTANCE: &str = "service.instance.id";
        let given = super::spans::resource();
        let mut all: Vec<_> =
            given.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect();
        if all.iter().all(|(key, _)| key != INSTANCE) {
            all.push((INSTANCE.into(), self.feed.trace().verifier().origin.clone()));
        }
        let attributes =
            all.into_iter().map(|(key, value)| attribute(key, Any::StringValue(value))).collect();
        Some(Resource { attributes, ..Default::default() })
    }
}

fn scope() -> Option<InstrumentationScope> {
    Some(InstrumentationScope {
        name: "aegis".into(),
        version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    })
}

fn attribute(key: String, value: Any) -> KeyValue {
    KeyValue { key, value: Some(AnyValue { value: Some(value) }), ..Default::default() }
}

fn nanos(time: Time) -> u64 {
    time.micros().unsigned_abs().saturating_mul(1000)
}
