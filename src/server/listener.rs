//! Accepts connections and serves HTTP/1.1 and HTTP/2 on them, with or without TLS.

use std::convert::Infallible;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::Duration;

use arc_swap::ArcSwap;
use hyper::body::Incoming;
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::server::conn::auto::Builder;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::{TcpListener, TcpSocket};
use tokio::sync::Semaphore;
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::activity::Activity;
use crate::config::{Http, Tls};
use crate::identity::Client;
use crate::source::Problem;
use crate::upstream::{Body, tls};

pub(super) type Request = http::Request<Incoming>;
pub(super) type Response = http::Response<Body>;

/// The most that a request's line and headers may take.
const MAX_HEAD: u32 = 64 << 10;
const MAX_STREAMS: u32 = 128;

pub(super) struct Listener {
    pub address: SocketAddr,
    socket: TcpListener,
    pub certificates: Option<Arc<Certificates>>,
    limits: Http,
}

/// A listener's TLS files, which rotate.
pub(super) struct Certificates {
    files: Tls,
    /// What was in them when they were last used, and what came of that.
    current: ArcSwap<(Vec<Vec<u8>>, TlsAcceptor)>,
}

impl Certificates {
    fn new(files: &Tls) -> Result<Self, Problem> {
        let current = (contents(files), Arc::new(tls::server_config(files)?).into());
        Ok(Self { files: files.clone(), current: ArcSwap::from_pointee(current) })
    }

    /// On an error, as between the writes of a certificate and its key, the last ones stay.
    pub fn reread(&self) -> Result<(), Problem> {
        if contents(&self.files) != self.current.load().0 {
            self.current.store(Self::new(&self.files)?.current.into_inner());
        }
        Ok(())
    }
}

fn contents(Tls { cert_file, key_file, client_ca_file }: &Tls) -> Vec<Vec<u8>> {
    let files = [cert_file, key_file].into_iter().chain(client_ca_file);
    files.map(|file| std::fs::read(file).unwrap_or_default()).collect()
}

impl Listener {
    pub fn bind(address: SocketAddr, tls: Option<&Tls>, limits: Http) -> Result<Self, Problem> {
        let certificates = tls.map(Certificates::new).transpose()?.map(Arc::new);
        let bind = || {
            let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
            socket.set_reuseaddr(true)?;
            socket.bind(address)?;
            let socket = socket.listen(1024)?;
            Ok(Self { address: socket.local_addr()?, socket, certificates, limits })
        };
        bind().map_err(|error: std::io::Error| {
            Problem::error(format!("cannot listen on {address}: {error}"))
        })
    }

    pub async fn serve<H, F>(self, tasks: TaskTracker, draining: CancellationToken, handler: H)
    where
        H: Fn(Request, Client) -> F + Clone + Send + Sync + 'static,
        F: Future<Output = Response> + Send + 'static,
    {
        let places = Arc::new(Semaphore::new(self.limits.max_connections));
        let accept = async || (places.clone().acquire_owned().await, self.socket.accept().await);
        while let Some((place, accepted)) = draining.run_until_cancelled(accept()).await {
            let Ok((stream, peer)) = accepted else {
                // Out of file descriptors, most likely. Trying again at once would spin.
                tokio::time::sleep(Duration::from_millis(20)).await;
                continue;
            };
            let _ = stream.set_nodelay(true);
            let tls = self.certificates.as_ref().map(|it| it.current.load().1.clone());
            let (timeout, handler, draining) =
                (self.limits.client_timeout, handler.clone(), draining.child_token());
            let handler = move |spiffe_id| {
                let client = Client { address: peer.ip(), spiffe_id };
                move |request| handler(request, client.clone())
            };
            tasks.spawn(async move {
                let _place = place;
                let Some(tls) = tls else {
                    return converse(stream, handler(None), timeout, draining).await;
                };
                let handshake = tokio::time::timeout(timeout, tls.accept(stream));
                if let Some(Ok(Ok(stream))) = draining.run_until_cancelled(handshake).await {
                    let handler = handler(tls::spiffe_id(stream.get_ref().1));
                    Box::pin(converse(stream, handler, timeout, draining)).await;
                }
            });
        }
    }
}

async fn converse<F>(
    stream: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    handler: impl Fn(Request) -> F + Send + 'static,
    timeout: Duration,
    draining: CancellationToken,
) where
    F: Future<Output = Response> + Send + 'static,
{
    let activity = Activity::default();
    let watched = activity.clone();
    let service = hyper::service::service_fn(move |request| {
        let (busy, response) = (watched.busy(), handler(request));
        async move { Ok::<_, Infallible>(response.await.map(|body| busy.watch_body(body))) }
    });
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().max_buf_size(MAX_HEAD as usize).title_case_headers(true);
    builder.http2().max_header_list_size(MAX_HEAD).max_concurrent_streams(MAX_STREAMS);
    let mut connection = std::pin::pin!(
        builder.serve_connection(TokioIo::new(activity.watch_writes(stream)), service)
    );
    let mut stalled = std::pin::pin!(activity.stalled(timeout));
    tokio::select! {
        biased;
        _ = connection.as_mut() => return,
        () = stalled.as_mut() => return,
        () = draining.cancelled() => connection.as_mut().graceful_shutdown(),
    }
    tokio::select! {
        _ = connection => {}
        () = stalled => {}
    }
}
