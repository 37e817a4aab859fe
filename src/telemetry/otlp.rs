//! Where each OTLP signal goes, by the config and the standard `OTEL_*` variables, and the exporter
//! of spans. The library reads the variables for sampling and the resource, and for spans those for
//! headers and compression.

use std::path::PathBuf;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use http::{Request, Response};
use http_body_util::{BodyExt, Limited};
use opentelemetry_http::{HttpClient, HttpError};
use opentelemetry_otlp::tonic_types::transport::{Certificate, ClientTlsConfig};
use opentelemetry_otlp::{
    Protocol, SpanExporter, WithExportConfig, WithHttpConfig, WithTonicConfig,
};
use url::Url;

use crate::config::{self, OtlpProtocol};
use crate::source::{Problem, read_text};
use crate::upstream::{self, tls::Roots};

/// Each as it is spelt in the variables.
pub(super) const SIGNALS: [&str; 3] = ["TRACES", "LOGS", "METRICS"];

#[derive(Debug)]
pub(super) struct Settings {
    pub signal: &'static str,
    pub url: Url,
    pub protocol: OtlpProtocol,
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
    pub delay: Duration,
    pub queue: usize,
    pub batch: usize,
}

impl Settings {
    /// `None` when nothing is to be exported. The config wins over the variables.
    pub fn resolve(
        config: &config::Telemetry,
        signal: &'static str,
    ) -> Result<Option<Self>, Problem> {
        let own = |signal| variable(&format!("OTEL_EXPORTER_OTLP_{signal}_ENDPOINT"));
        let exporter_variable = |name| exporter_variable(signal, name);
        let is = |name: &str, value: &str| {
            variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value))
        };
        let endpoint = match (&config.otlp_endpoint, own(signal)) {
            _ if is("OTEL_SDK_DISABLED", "true")
                || is(&format!("OTEL_{signal}_EXPORTER"), "none") =>
            {
                return Ok(None);
            }
            (Some(url), _) => Some((url.to_string(), false)),
            (None, Some(whole)) => Some((whole, true)),
            (None, None) => variable("OTEL_EXPORTER_OTLP_ENDPOINT").map(|base| (base, false)),
        };
        let Some((endpoint, whole)) = endpoint else {
            let unused = || {
                Problem::error(
                    "`otlp_protocol` needs `otlp_endpoint` or OTEL_EXPORTER_OTLP_ENDPOINT",
                )
            };
            let given =
                config.otlp_protocol.filter(|_| SIGNALS.into_iter().all(|it| own(it).is_none()));
            return given.map_or(Ok(None), |_| Err(unused()));
        };
        let mut url = (Url::parse(&endpoint)
            .ok()
            .filter(|url| matches!(url.scheme(), "http" | "https")))
        .ok_or_else(|| {
            Problem::error("the OTLP endpoint must be a URL that starts with http:// or https://")
        })?;
        let protocol = match (config.otlp_protocol, exporter_variable("PROTOCOL").as_deref()) {
            (Some(protocol), _) => protocol,
            (None, None) if url.port() == Some(4317) => OtlpProtocol::Grpc,
            (None, Some("grpc")) => OtlpProtocol::Grpc,
            (None, None | Some("http/protobuf")) => OtlpProtocol::Http,
            (None, Some(other)) => {
                return Err(Problem::error(format!(
                    "the OTLP protocol `{other}` is not supported; use grpc or http/protobuf"
                )));
            }
        };
        if protocol == OtlpProtocol::Http && !whole {
            let base = url.path().trim_end_matches('/').trim_end_matches("/v1/traces");
            url.set_path(&format!("{base}/v1/{}", signal.to_ascii_lowercase()));
        }
        if exporter_variable("CLIENT_CERTIFICATE").is_some() {
            return Err(Problem::error(
                "a client certificate for the OTLP collector is not supported",
            ));
        }
        let milliseconds =
            |given, default| number(given, default).map(|n| Duration::from_millis(n as u64));
        let (timeout, delay) = match signal {
            "TRACES" => ("OTEL_BSP_EXPORT_TIMEOUT", ("OTEL_BSP_SCHEDULE_DELAY", 500)),
            "LOGS" => ("OTEL_BLRP_EXPORT_TIMEOUT", ("OTEL_BLRP_SCHEDULE_DELAY", 1000)),
            _ => ("OTEL_METRIC_EXPORT_TIMEOUT", ("OTEL_METRIC_EXPORT_INTERVAL", 60_000)),
        };
        let batch = if signal == "LOGS" {
            "OTEL_BLRP_MAX_EXPORT_BATCH_SIZE"
        } else {
            "OTEL_BSP_MAX_EXPORT_BATCH_SIZE"
        };
        Ok(Some(Self {
            signal,
            url,
            protocol,
            ca_file: exporter_variable("CERTIFICATE").map(Into::into),
            timeout: milliseconds(timeout, 10_000)?,
            delay: milliseconds(delay.0, delay.1)?,
            queue: number("OTEL_BSP_MAX_QUEUE_SIZE", 8192)?,
            batch: number(batch, 512)?,
        }))
    }

    /// For one request.
    pub fn patience(&self) -> Duration {
        let given = exporter_variable(self.signal, "TIMEOUT").and_then(|given| given.parse().ok());
        given.map_or(self.timeout, Duration::from_millis)
    }

    pub fn grpc_tls(&self) -> Result<Option<ClientTlsConfig>, Problem> {
        Ok(match Roots::of(&self.url, self.ca_file.as_deref()) {
            Roots::None => None,
            Roots::System => Some(ClientTlsConfig::new().with_native_roots()),
            Roots::File(path) | Roots::Own(path) => {
                let pem = read_text(path)
                    .map_err(|error| failed(&format!("{}: {error}", path.display())))?;
                Some(ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)))
            }
        })
    }

    /// Must be called inside the runtime that will run the exporter.
    pub fn exporter(&self) -> Result<SpanExporter, Problem> {
        let built = match self.protocol {
            OtlpProtocol::Http => {
                let client =
                    upstream::client(Roots::of(&self.url, self.ca_file.as_deref()), self.timeout)?;
                let client = Collector { client, timeout: self.patience() };
                let builder =
                    SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
                builder.with_http_client(client).with_endpoint(self.url.as_str()).build()
            }
            OtlpProtocol::Grpc => {
                let builder = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc);
                let builder = match self.grpc_tls()? {
                    Some(tls) => builder.with_tls_config(tls),
                    None => builder,
                };
                builder.with_endpoint(self.url.as_str()).build()
            }
        };
        built.map_err(|error| failed(&error))
    }
}

pub(super) fn failed(error: &dyn std::fmt::Display) -> Problem {
    Problem::error(format!("cannot set up the OTLP exporter: {error}"))
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

pub(super) fn exporter_variable(signal: &str, name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_{signal}_{name}"))
        .or_else(|| variable(&format!("OTEL_EXPORTER_OTLP_{name}")))
}

fn number(name: &str, default: usize) -> Result<usize, Problem> {
    let given = variable(name).map_or(Some(default), |given| given.parse().ok());
    (given.filter(|number| (1..=10_000_000).contains(number))).ok_or_else(|| {
        Problem::error(format!("{name} must be a whole number from 1 to 10,000,000"))
    })
}

#[derive(Debug)]
struct Collector {
    client: upstream::Client,
    timeout: Duration,
}

#[async_trait]
impl HttpClient for Collector {
    async fn send_bytes(&self, request: Request<Bytes>) -> Result<Response<Bytes>, HttpError> {
        let exchange = async {
            let (head, body) = self.client.request(request.map(upstream::full)).await?.into_parts();
            Ok(Response::from_parts(head, Limited::new(body, 1 << 20).collect().await?.to_bytes()))
        };
        tokio::time::timeout(self.timeout, exchange).await?
    }
}
