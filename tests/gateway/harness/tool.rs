//! A stand-in server that keeps what it is sent and answers as it is told.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::{Arc, Mutex};

use bytes::Bytes;
use futures_util::future::{BoxFuture, FutureExt};
use http::{HeaderMap, Response};
use http_body::Frame;
use http_body_util::combinators::BoxBody;
use http_body_util::{BodyExt, Full, StreamBody};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::{mpsc, watch};
use tokio_rustls::TlsAcceptor;

use super::{crypto, runtime};

type Answer = Response<BoxBody<Bytes, std::io::Error>>;
type Handler = Box<dyn FnMut() -> BoxFuture<'static, Answer> + Send>;

#[derive(Clone)]
pub struct Tool {
    pub address: SocketAddr,
    seen: Arc<Mutex<Vec<Seen>>>,
    handler: Arc<Mutex<Handler>>,
}

#[derive(Clone, Debug)]
pub struct Seen {
    /// The method and the target.
    pub line: String,
    pub headers: HeaderMap,
    pub body: Bytes,
    pub peer: SocketAddr,
}

/// Feeds a streamed answer. Dropping it ends the stream.
pub struct Feed(mpsc::UnboundedSender<std::io::Result<Frame<Bytes>>>);

impl Tool {
    pub fn start() -> Self {
        Self::listen(None)
    }

    fn listen(tls: Option<TlsAcceptor>) -> Self {
        let listener = runtime().block_on(tokio::net::TcpListener::bind("127.0.0.1:0")).unwrap();
        let handler: Handler = Box::new(|| {
            async { respond(200, &[("content-type", "application/json")], "{}") }.boxed()
        });
        let tool = Self {
            address: listener.local_addr().unwrap(),
            seen: Arc::default(),
            handler: Arc::new(Mutex::new(handler)),
        };
        let served = tool.clone();
        runtime().spawn(async move {
            while let Ok((stream, peer)) = listener.accept().await {
                stream.set_nodelay(true).unwrap();
                let (tool, tls) = (served.clone(), tls.clone());
                tokio::spawn(async move {
                    let Some(tls) = tls else { return tool.converse(stream, peer).await };
                    if let Ok(stream) = tls.accept(stream).await {
                        tool.converse(stream, peer).await;
                    }
                });
            }
        });
        tool
    }

    fn converse(
        self,
        stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
        peer: SocketAddr,
    ) -> BoxFuture<'static, ()> {
        let service =
            hyper::service::service_fn(move |request: http::Request<hyper::body::Incoming>| {
                let tool = self.clone();
                async move {
                    let (head, body) = request.into_parts();
                    let body = body.collect().await.map(|body| body.to_bytes()).unwrap_or_default();
                    let line = format!("{} {}", head.method, head.uri.path_and_query().unwrap());
                    tool.seen.lock().unwrap().push(Seen {
                        line,
                        headers: head.headers,
                        body,
                        peer,
                    });
                    let answer = tool.handler.lock().unwrap()();
                    Ok::<_, Infallible>(answer.await)
                }
            });
        let builder = hyper_util::server::conn::auto::Builder::new(TokioExecutor::new());
        builder.serve_connection(TokioIo::new(stream), service).into_owned().map(drop).boxed()
    }

    pub fn seen(&self) -> Vec<Seen> {
        self.seen.lock().unwrap().clone()
    }

    pub fn last(&self) -> Seen {
        self.seen().pop().expect("the tool was never called")
    }

    pub fn answers_with(&self, mut answer: impl FnMut() -> Answer + Send + 'static) {
        *self.handler.lock().unwrap() = Box::new(move || std::future::ready(answer()).boxed());
    }

    /// Answers by what the request's JSON body says.
    pub fn serves(&self, mut answer: impl FnMut(&serde_json::Value) -> Answer + Send + 'static) {
        let tool = self.clone();
        self.answers_with(move || {
            answer(&serde_json::from_slice(&tool.last().body).unwrap_or_default())
        });
    }

    pub fn answers(&self, status: u16, headers: &'static [(&str, &str)], body: impl Into<Bytes>) {
        let body = body.into();
        self.answers_with(move || respond(status, headers, body.clone()));
    }

    /// Answers nothing until the returned value is dropped.
    pub fn hangs(&self) -> impl Drop + use<> {
        let (release, released) = watch::channel(());
        *self.handler.lock().unwrap() = Box::new(move || {
            let mut released = released.clone();
            async move {
                released
                    .changed()
                    .await
                    .map_or_else(|_| respond(200, &[], "late"), |()| unreachable!())
            }
            .boxed()
        });
        release
    }

    /// Streams the next answer.
    pub fn streams(&self, headers: &'static [(&str, &str)]) -> Feed {
        let (feed, frames) = mpsc::unbounded_channel();
        let mut frames = Some(frames);
        self.answers_with(move || {
            let mut frames = frames.take().unwrap();
            let frames = futures_util::stream::poll_fn(move |cx| frames.poll_recv(cx));
            respond(200, headers, "").map(|_| BodyExt::boxed(StreamBody::new(frames)))
        });
        Feed(feed)
    }
}

impl Feed {
    pub fn send(&self, chunk: impl AsRef<[u8]>) {
        self.0.send(Ok(Frame::data(chunk.as_ref().to_vec().into()))).unwrap();
    }

    pub fn break_off(self) {
        self.0.send(Err(std::io::ErrorKind::BrokenPipe.into())).unwrap();
    }

    /// Whether the other side has gone.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

pub fn respond(status: u16, headers: &[(&str, &str)], body: impl Into<Bytes>) -> Answer {
    let builder =
        headers.iter().fold(Response::builder().status(status), |builder, (name, value)| {
            builder.header(*name, *value)
        });
    builder.body(Full::new(body.into()).map_err(|never| match never {}).boxed()).unwrap()
}

/// A stand-in that speaks HTTP/2 or HTTP/1.1 over TLS.
pub fn serve_tls(certificate: &str, key: &str) -> Tool {
    let chain = vec![CertificateDer::from_pem_slice(certificate.as_bytes()).unwrap()];
    let builder = rustls::ServerConfig::builder_with_provider(crypto())
        .with_safe_default_protocol_versions()
        .unwrap();
    let mut config = builder
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_slice(key.as_bytes()).unwrap())
        .unwrap();
    config.alpn_protocols = vec![b"h2".to_vec(), b"http/1.1".to_vec()];
    Tool::listen(Some(Arc::new(config).into()))
}
