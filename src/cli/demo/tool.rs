//! The payment API that the demo's agent calls.

use std::convert::Infallible;
use std::io;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};

use http::Response;
use http::header::{CONTENT_TYPE, HeaderValue};
use hyper_util::rt::TokioIo;
use tokio::net::TcpListener;

use crate::upstream::full;

/// Serves on a free loopback port, and counts the refunds that reach it.
pub(super) async fn start() -> io::Result<(SocketAddr, Arc<AtomicUsize>)> {
    let (listener, refunds) =
        (TcpListener::bind("127.0.0.1:0").await?, Arc::new(AtomicUsize::new(0)));
    let (address, counter) = (listener.local_addr()?, refunds.clone());
    let service = hyper::service::service_fn(move |_| {
        let mut response =
            Response::new(full(format!(r#"{{"refund":{}}}"#, counter.fetch_add(1, SeqCst) + 1)));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        async { Ok::<_, Infallible>(response) }
    });
    tokio::spawn(async move {
        while let Ok((stream, _)) = listener.accept().await {
            tokio::spawn(
                hyper::server::conn::http1::Builder::new()
                    .serve_connection(TokioIo::new(stream), service.clone()),
            );
        }
    });
    Ok((address, refunds))
}
