//! Spans, metrics and logs. All of it is drawn from trace records, which hold no content.

mod export;
mod link;
mod metrics;
mod otlp;
mod spans;
mod timed;

use std::sync::Arc;

use tracing::Level;
use tracing_subscriber::filter::Targets;
use tracing_subscriber::prelude::*;

pub use export::{Exporting, Exports, Feed};
pub use link::Link;
pub use metrics::{Disk, Levels, Metrics};
pub use spans::{Span, Spans};
pub use timed::Timed;

use crate::config::{self, LogLevel};
use crate::source::Problem;

#[derive(Debug)]
pub struct Telemetry {
    pub metrics: Arc<Metrics>,
    /// `None` when no collector is configured.
    pub spans: Option<Spans>,
}

impl Telemetry {
    pub fn without_spans() -> Self {
        Self { metrics: Metrics::new().into(), spans: None }
    }

    pub fn start(config: &config::Telemetry) -> Result<Self, Problem> {
        let metrics = Arc::new(Metrics::new());
        let settings = otlp::Settings::resolve(config, "TRACES")?;
        let spans = settings.map(|settings| Spans::start(settings, metrics.clone())).transpose()?;
        Ok(Self { metrics, spans })
    }
}

/// The URL of each signal that is exported, and the authorities to trust there.
pub fn collectors(
    config: &config::Telemetry,
) -> Result<Vec<(url::Url, Option<std::path::PathBuf>)>, Problem> {
    let all = otlp::SIGNALS
        .into_iter()
        .filter_map(|signal| otlp::Settings::resolve(config, signal).transpose());
    all.map(|settings| settings.map(|it| (it.url, it.ca_file))).collect()
}

/// Writes this crate's events to standard error, as one JSON object a line. Libraries' events are
/// left out: they can quote a URL or a header.
pub fn start_logs(level: LogLevel) {
    let level = match level {
        LogLevel::Error => Level::ERROR,
        LogLevel::Warn => Level::WARN,
        LogLevel::Info => Level::INFO,
        LogLevel::Debug => Level::DEBUG,
    };
    let format = tracing_subscriber::fmt::layer().json().flatten_event(true).with_target(false);
    let _ = tracing_subscriber::registry()
        .with(format.log_internal_errors(false).with_writer(std::io::stderr))
        .with(Targets::new().with_target(env!("CARGO_CRATE_NAME"), level))
        .try_init();
}
