//! The small sections, which set limits and tune the process.

use std::collections::BTreeSet;
use std::num::NonZeroU8;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Deserializer};
use toml::Spanned;

use super::Origin;
use super::value::{WebUrl, capacity, duration, size};
use crate::call::Label;
use crate::source::{Problem, Source};

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Http {
    #[serde(deserialize_with = "size")]
    pub max_body: usize,
    pub max_json_depth: usize,
    #[serde(deserialize_with = "size")]
    pub max_in_flight: usize,
    pub max_connections: usize,
    #[serde(deserialize_with = "duration")]
    pub client_timeout: Duration,
    #[serde(deserialize_with = "duration")]
    pub drain_timeout: Duration,
}

impl Default for Http {
    fn default() -> Self {
        Self {
            max_body: 8 << 20,
            max_json_depth: 64,
            max_in_flight: 128 << 20,
            max_connections: 4096,
            client_timeout: Duration::from_secs(30),
            // Kubernetes kills a pod 30 s after SIGTERM.
            drain_timeout: Duration::from_secs(25),
        }
    }
}

impl Http {
    pub(super) fn checked(given: Spanned<Self>, source: &Source) -> Result<Self, Problem> {
        let http = *given.get_ref();
        let message = if !(1..=512).contains(&http.max_json_depth) {
            "`max_json_depth` must be from 1 to 512"
        } else if !(1..=1_000_000).contains(&http.max_connections) {
            "`max_connections` must be from 1 to 1,000,000"
        } else if http.max_in_flight / 2 < http.max_body {
            "`max_in_flight` must be at least twice `max_body`"
        } else {
            return Ok(http);
        };
        Err(source.error(given.span(), message))
    }
}

/// Who may reach an MCP endpoint besides loopback, which always may.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Mcp {
    pub allowed_hosts: Vec<String>,
    pub allowed_origins: Vec<String>,
}

#[derive(Clone, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct SessionSettings {
    /// How long an idle session keeps its labels and its chain.
    #[serde(deserialize_with = "duration")]
    pub retention: Duration,
    pub max_chain_depth: NonZeroU8,
    /// Labels that only a harness reports.
    #[serde(deserialize_with = "super::value::names")]
    pub labels: BTreeSet<Label>,
}

impl Default for SessionSettings {
    fn default() -> Self {
        let retention = Duration::from_secs(30 * 24 * 3600);
        Self {
            retention,
            max_chain_depth: NonZeroU8::MIN.saturating_add(4),
            labels: BTreeSet::new(),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Tls {
    pub cert_file: PathBuf,
    pub key_file: PathBuf,
    /// The authorities of client certificates, if those are asked for.
    pub client_ca_file: Option<PathBuf>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct TlsFile {
    cert_file: String,
    key_file: String,
    pub client_ca_file: Option<Spanned<String>>,
}

impl TlsFile {
    pub fn resolve(self, origin: &Origin<'_>) -> Tls {
        Tls {
            cert_file: origin.path(&self.cert_file),
            key_file: origin.path(&self.key_file),
            client_ca_file: self.client_ca_file.map(|file| origin.path(file.get_ref())),
        }
    }
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Trace {
    #[serde(deserialize_with = "duration")]
    pub timeout: Duration,
    #[serde(deserialize_with = "size")]
    pub segment_size: usize,
    #[serde(deserialize_with = "period")]
    pub retention: Option<Duration>,
    #[serde(deserialize_with = "capacity")]
    pub max_bytes: Option<u64>,
    /// The config has `on_trace_failure = "forward"`.
    #[serde(skip)]
    pub may_be_waived: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Journal {
    /// How long a version is kept after another has taken its place.
    #[serde(deserialize_with = "period")]
    pub history_retention: Option<Duration>,
    #[serde(deserialize_with = "capacity")]
    pub max_bytes: Option<u64>,
}

fn period<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Duration>, D::Error> {
    duration(from).map(Some)
}

impl Default for Trace {
    fn default() -> Self {
        Self {
            timeout: Duration::from_secs(5),
            segment_size: 32 << 20,
            retention: None,
            max_bytes: None,
            may_be_waived: false,
        }
    }
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Telemetry {
    #[serde(deserialize_with = "endpoint")]
    pub otlp_endpoint: Option<url::Url>,
    pub otlp_protocol: Option<OtlpProtocol>,
}

fn endpoint<'de, D: Deserializer<'de>>(from: D) -> Result<Option<url::Url>, D::Error> {
    WebUrl::deserialize(from).map(|url| Some(url.0))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub enum OtlpProtocol {
    #[serde(rename = "grpc")]
    Grpc,
    #[serde(rename = "http/protobuf")]
    Http,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Log {
    pub level: LogLevel,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum LogLevel {
    Error,
    Warn,
    #[default]
    Info,
    Debug,
}
