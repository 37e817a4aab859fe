//! The OTLP exporter, set up from the config and the standard `OTEL_*` variables.
//!
//! The library reads the variables for headers, compression, timeout, sampling and the resource.
//! The rest are read here.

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

#[derive(Debug)]
pub(super) struct Settings {
    url: Url,
    protocol: OtlpProtocol,
    ca_file: Option<PathBuf>,
    pub timeout: Duration,
    pub delay: Duration,
    pub queue: usize,
    pub batch: usize,
}

impl Settings {
    /// `None` when nothing is to be exported. The config wins over the variables.
    pub fn resolve(config: &config::Telemetry) -> Result<Option<Self>, Problem> {
        let is = |name, value: &str| {
            variable(name).is_some_and(|given| given.eq_ignore_ascii_case(value))
        };
        let endpoint = match (&config.otlp_endpoint, variable("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"))
        {
            _ if is("OTEL_SDK_DISABLED", "true") || is("OTEL_TRACES_EXPORTER", "none") => {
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
            return config.otlp_protocol.map_or(Ok(None), |_| Err(unused()));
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
        if protocol == OtlpProtocol::Http && !whole && !url.path().ends_with("/v1/traces") {
            url.set_path(&format!("{}/v1/traces", url.path().trim_end_matches('/')));
        }
        if exporter_variable("CLIENT_CERTIFICATE").is_some() {
            return Err(Problem::error(
                "a client certificate for the OTLP collector is not supported",
            ));
        }
        let milliseconds =
            |given, default| number(given, default).map(|n| Duration::from_millis(n as u64));
        Ok(Some(Self {
            url,
            protocol,
            ca_file: exporter_variable("CERTIFICATE").map(Into::into),
            timeout: milliseconds("OTEL_BSP_EXPORT_TIMEOUT", 10_000)?,
            delay: milliseconds("OTEL_BSP_SCHEDULE_DELAY", 500)?,
            queue: number("OTEL_BSP_MAX_QUEUE_SIZE", 8192)?,
            batch: number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512)?,
        }))
    }

    /// Must be called inside the runtime that will run the exporter.
    pub fn exporter(&self) -> Result<SpanExporter, Problem> {
        let failed = |error: &dyn std::fmt::Display| {
            Problem::error(format!("cannot set up the OTLP exporter: {error}"))
        };
        let built = match self.protocol {
            OtlpProtocol::Http => {
                let client =
                    upstream::client(Roots::of(&self.url, self.ca_file.as_deref()), self.timeout)?;
                let timeout = exporter_variable("TIMEOUT").and_then(|given| given.parse().ok());
                let client = Collector {
                    client,
                    timeout: timeout.map_or(self.timeout, Duration::from_millis),
                };
                let builder =
                    SpanExporter::builder().with_http().with_protocol(Protocol::HttpBinary);
                builder.with_http_client(client).with_endpoint(self.url.as_str()).build()
            }
            OtlpProtocol::Grpc => {
                let builder = SpanExporter::builder().with_tonic().with_protocol(Protocol::Grpc);
                let builder = match Roots::of(&self.url, self.ca_file.as_deref()) {
                    Roots::None => builder,
                    Roots::System => {
                        builder.with_tls_config(ClientTlsConfig::new().with_native_roots())
                    }
                    Roots::File(path) | Roots::Own(path) => {
                        let pem = read_text(path)
                            .map_err(|error| failed(&format!("{}: {error}", path.display())))?;
                        builder.with_tls_config(
                            ClientTlsConfig::new().ca_certificate(Certificate::from_pem(pem)),
                        )
                    }
                };
                builder.with_endpoint(self.url.as_str()).build()
            }
        };
        built.map_err(|error| failed(&error))
    }
}

pub(super) fn variable(name: &str) -> Option<String> {
    std::env::var(name).ok().map(|value| value.trim().to_owned()).filter(|value| !value.is_empty())
}

fn exporter_variable(name: &str) -> Option<String> {
    variable(&format!("OTEL_EXPORTER_OTLP_TRACES_{name}"))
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
