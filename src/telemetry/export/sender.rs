//! One OTLP request, over HTTP or gRPC.

use std::io::Write;
use std::time::Duration;

use http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderName, HeaderValue, Request};
use opentelemetry_proto::tonic::collector::logs::v1::ExportLogsServiceRequest;
use opentelemetry_proto::tonic::collector::logs::v1::logs_service_client::LogsServiceClient;
use opentelemetry_proto::tonic::collector::metrics::v1::ExportMetricsServiceRequest;
use opentelemetry_proto::tonic::collector::metrics::v1::metrics_service_client::MetricsServiceClient;
use percent_encoding::percent_decode_str;
use prost::Message;
use tonic::Code;
use tonic::codec::CompressionEncoding::Gzip;
use tonic::metadata::MetadataMap;
use tonic::transport::Channel;

use crate::config::OtlpProtocol;
use crate::source::Problem;
use crate::telemetry::otlp::{Settings, exporter_variable, failed};
use crate::upstream::{self, Client, tls::Roots};

pub(super) struct Sender {
    pub settings: Settings,
    way: Way,
    headers: HeaderMap,
    gzip: bool,
    timeout: Duration,
}

enum Way {
    Http(Box<Client>),
    Grpc(Channel),
}

pub(super) enum Batch {
    Logs(ExportLogsServiceRequest),
    Metrics(ExportMetricsServiceRequest),
}

pub(super) struct Setback {
    pub cause: String,
    /// The collector will never take this.
    pub is_final: bool,
}

impl Sender {
    /// Must be called inside the runtime that will run it.
    pub fn new(settings: Settings) -> Result<Self, Problem> {
        let (given, timeout) =
            (|name| exporter_variable(settings.signal, name), settings.patience());
        let header = |pair: &str| {
            let (name, value) = pair.split_once('=')?;
            let value =
                HeaderValue::from_bytes(&percent_decode_str(value.trim()).collect::<Vec<_>>())
                    .ok()?;
            Some((name.trim().parse::<HeaderName>().ok()?, value))
        };
        let headers = given("HEADERS").unwrap_or_default().split(',').filter_map(header).collect();
        let gzip = match given("COMPRESSION").as_deref() {
            None | Some("none") => false,
            Some("gzip") => true,
            Some(other) => {
                return Err(failed(&format!("the compression `{other}` is not supported")));
            }
        };
        let way = match settings.protocol {
            OtlpProtocol::Http => Way::Http(
                upstream::client(Roots::of(&settings.url, settings.ca_file.as_deref()), timeout)?
                    .into(),
            ),
            OtlpProtocol::Grpc => {
                let endpoint =
                    Channel::from_shared(settings.url.to_string()).map_err(|it| failed(&it))?;
                let secured = settings.grpc_tls()?.map(|tls| endpoint.clone().tls_config(tls));
                Way::Grpc(secured.unwrap_or(Ok(endpoint)).map_err(|it| failed(&it))?.connect_lazy())
            }
        };
        Ok(Self { settings, way, headers, gzip, timeout })
    }

    pub async fn send(&self, batch: Batch) -> Result<(), Setback> {
        let sent = async {
            match &self.way {
                Way::Http(client) => self.post(client, batch).await,
                Way::Grpc(channel) => {
                    self.call(channel.clone(), batch).await.map_err(|status| Setback {
                        cause: status.code().to_string(),
                        is_final: matches!(
                            status.code(),
                            Code::InvalidArgument
                                | Code::Unimplemented
                                | Code::NotFound
                                | Code::OutOfRange
                        ),
                    })
                }
            }
        };
        tokio::time::timeout(self.timeout, sent)
            .await
            .unwrap_or_else(|_| Err(passing("it timed out")))
    }

    async fn post(&self, client: &Client, batch: Batch) -> Result<(), Setback> {
        let mut body = match batch {
            Batch::Logs(batch) => batch.encode_to_vec(),
            Batch::Metrics(batch) => batch.encode_to_vec(),
        };
        let mut request = Request::post(self.settings.url.as_str())
            .header(CONTENT_TYPE, "application/x-protobuf");
        if self.gzip {
            let mut encoder =
                flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
            body = encoder.write_all(&body).and_then(|()| encoder.finish()).map_err(passing)?;
            request = request.header(CONTENT_ENCODING, "gzip");
        }
        let mut request = request.body(upstream::full(body)).map_err(passing)?;
        request.headers_mut().extend(self.headers.clone());
        let status = upstream::fetch(client, request, self.timeout, 1 << 20)
            .await
            .map_err(passing)?
            .status();
        // A credential can be mended, so what it kept out is not given up.
        let is_final =
            !(status.is_server_error() || [401, 403, 408, 429].contains(&status.as_u16()));
        status
            .is_success()
            .then_some(())
            .ok_or_else(|| Setback { cause: format!("it answered {status}"), is_final })
    }

    async fn call(&self, channel: Channel, batch: Batch) -> Result<(), tonic::Status> {
        let metadata = MetadataMap::from_headers(self.headers.clone());
        match batch {
            Batch::Logs(batch) => {
                let client = LogsServiceClient::new(channel);
                let mut client = if self.gzip { client.send_compressed(Gzip) } else { client };
                client
                    .export(tonic::Request::from_parts(metadata, Default::default(), batch))
                    .await
                    .map(drop)
            }
            Batch::Metrics(batch) => {
                let client = MetricsServiceClient::new(channel);
                let mut client = if self.gzip { client.send_compressed(Gzip) } else { client };
                client
                    .export(tonic::Request::from_parts(metadata, Default::default(), batch))
                    .await
                    .map(drop)
            }
        }
    }
}

fn passing(cause: impl ToString) -> Setback {
    Setback { cause: cause.to_string(), is_final: false }
}
