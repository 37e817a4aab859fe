//! Tells when a connection is only waiting on its client: for a request that never finishes its
//! headers, for a reply that is not read, or for nothing at all.
//!
//! Bytes that come in are no sign of life, or a client could drip them for ever.

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::Relaxed};
use std::task::{Context, Poll};
use std::time::Duration;

use bytes::Bytes;
use http_body::{Frame, SizeHint};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::upstream::{Body, BoxError};

const LOOKS: u32 = 4;

#[derive(Clone, Default)]
pub(super) struct Activity(Arc<State>);

#[derive(Default)]
struct State {
    /// How many requests are waiting on the gateway or an upstream.
    busy: AtomicUsize,
    moved: AtomicBool,
}

/// While this is held, the wait is not the client's fault.
pub(super) struct Busy(Activity);

pub(super) struct Watched<T> {
    inner: T,
    activity: Activity,
}

impl Activity {
    pub fn busy(&self) -> Busy {
        self.0.busy.fetch_add(1, Relaxed);
        Busy(self.clone())
    }

    pub fn watch_writes<T>(&self, inner: T) -> Watched<T> {
        Watched { inner, activity: self.clone() }
    }

    /// Returns once nothing has happened for `timeout`.
    pub async fn stalled(&self, timeout: Duration) {
        let mut quiet = 0;
        while quiet < LOOKS {
            tokio::time::sleep(timeout / LOOKS).await;
            let alive = self.0.moved.swap(false, Relaxed) || self.0.busy.load(Relaxed) > 0;
            quiet = if alive { 0 } else { quiet + 1 };
        }
    }
}

impl Busy {
    pub fn watch_body(self, body: Body) -> WatchedBody {
        WatchedBody { inner: body, activity: self.0.clone(), _busy: None }
    }
}

impl Drop for Busy {
    fn drop(&mut self) {
        self.0.0.moved.store(true, Relaxed);
        self.0.0.busy.fetch_sub(1, Relaxed);
    }
}

/// A reply's body. The connection is busy while the next piece of it has yet to come.
pub(super) struct WatchedBody {
    inner: Body,
    activity: Activity,
    _busy: Option<Busy>,
}

impl http_body::Body for WatchedBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        let frame = Pin::new(&mut self.inner).poll_frame(cx);
        self._busy = frame.is_pending().then(|| self.activity.busy());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.inner.size_hint()
    }
}

impl<T> Watched<T> {
    fn note(&self, written: Poll<io::Result<usize>>) -> Poll<io::Result<usize>> {
        if written.is_ready() {
            self.activity.0.moved.store(true, Relaxed);
        }
        written
    }
}

impl<T: AsyncRead + Unpin> AsyncRead for Watched<T> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_read(cx, buffer)
    }
}

impl<T: AsyncWrite + Unpin> AsyncWrite for Watched<T> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.inner).poll_write(cx, bytes);
        self.note(written)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        slices: &[io::IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let written = Pin::new(&mut self.inner).poll_write_vectored(cx, slices);
        self.note(written)
    }

    fn is_write_vectored(&self) -> bool {
        self.inner.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.inner).poll_shutdown(cx)
    }
}
