//! Reading bodies within limits of size, time and memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use bytes::Bytes;
use http::HeaderMap;
use http::header::EXPECT;
use http_body::{Body as _, Frame};
use http_body_util::{BodyExt, StreamBody};
use tokio::time::{Instant, timeout, timeout_at};

use super::coding::Decoder;
use crate::call::{Code, Refusal};
use crate::config::Http;
use crate::upstream::{Body, BoxError, full};

/// How long the unread rest of a refused request is taken in and dropped. A client that is still
/// sending would otherwise get a reset in place of the refusal.
const LINGER: Duration = Duration::from_secs(2);

/// The bytes of bodies that all calls together may hold in memory.
#[derive(Clone, Debug)]
pub(super) struct Budget {
    used: Arc<AtomicUsize>,
    most: usize,
}

/// One holder's share of the budget.
#[derive(Debug)]
pub(super) struct Lease {
    budget: Budget,
    bytes: usize,
}

impl Budget {
    pub fn new(most: usize) -> Self {
        Self { used: Arc::default(), most }
    }

    pub fn used(&self) -> usize {
        self.used.load(Relaxed)
    }

    pub fn lease(&self) -> Lease {
        Lease { budget: self.clone(), bytes: 0 }
    }
}

impl Lease {
    /// Sets the share. Gives false, and leaves it as it was, if the budget has no room.
    pub fn resize(&mut self, bytes: usize) -> bool {
        let Budget { used, most } = &self.budget;
        let update =
            |used: usize| Some(used - self.bytes + bytes).filter(|new| new <= most || *new <= used);
        let fits = used.fetch_update(Relaxed, Relaxed, update).is_ok();
        self.bytes = if fits { bytes } else { self.bytes };
        fits
    }

    /// Ties the share to `bytes`, so that it lasts until they have been written out.
    pub fn attach(self, bytes: Bytes) -> Bytes {
        struct Leased(Bytes, #[expect(dead_code, reason = "held until dropped")] Lease);
        impl AsRef<[u8]> for Leased {
            fn as_ref(&self) -> &[u8] {
                &self.0
            }
        }
        Bytes::from_owner(Leased(bytes, self))
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.budget.used.fetch_sub(self.bytes, Relaxed);
    }
}

/// Why a body was not read to its end.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Stop {
    #[error("it is too large")]
    TooLarge,
    #[error("the gateway holds as many bytes as it may")]
    NoRoom,
    #[error("it stalled")]
    TimedOut,
    #[error("the connection broke")]
    Broken,
    #[error("it is not valid in its Content-Encoding")]
    Corrupt,
}

impl Stop {
    /// For the body of a request.
    pub fn refusal(self, limits: &Http) -> Refusal {
        match self {
            Self::TooLarge => Refusal::new(
                Code::TooLarge,
                format!("the body is over the limit of {} bytes, `http.max_body`", limits.max_body),
            ),
            Self::NoRoom => Refusal::new(Code::Overloaded, format!("{self}; try again")),
            Self::TimedOut => Refusal::new(
                Code::ClientTimeout,
                format!("the body did not arrive within {:?}", limits.client_timeout),
            ),
            Self::Broken | Self::Corrupt => {
                Refusal::new(Code::Malformed, format!("the body cannot be read: {self}"))
            }
        }
    }
}

/// A body on its way in. What has been read is kept, so it can still be passed on whole.
#[derive(Debug)]
pub(super) struct Inflow {
    read: Bytes,
    rest: Option<Body>,
    lease: Lease,
    /// What is left unread is drained when this is dropped.
    lingers: bool,
    broken: bool,
}

impl Inflow {
    pub fn request(body: Body, headers: &HeaderMap, budget: &Budget) -> Self {
        let mut inflow = Self::reply(body, budget);
        // A client that waits for `100 Continue` has sent nothing yet.
        inflow.lingers = !headers.contains_key(EXPECT);
        inflow
    }

    pub fn reply(body: Body, budget: &Budget) -> Self {
        let rest = (!body.is_end_stream()).then_some(body);
        Self { read: Bytes::new(), rest, lease: budget.lease(), lingers: false, broken: false }
    }

    pub fn read_so_far(&self) -> &Bytes {
        &self.read
    }

    pub fn is_complete(&self) -> bool {
        self.rest.is_none()
    }

    pub fn is_broken(&self) -> bool {
        self.broken
    }

    pub fn has_known_length(&self) -> bool {
        self.rest.as_ref().is_none_or(|rest| rest.size_hint().exact().is_some())
    }

    /// Reads a request's body to its end and undoes its `Content-Encoding`.
    pub async fn read_request(
        &mut self,
        headers: &HeaderMap,
        limits: &Http,
    ) -> Result<Bytes, Refusal> {
        let decoder = Decoder::of(headers)?;
        let read = self.read_whole(decoder, limits.max_body, limits.client_timeout).await;
        self.lingers = (self.lingers || !self.read.is_empty()) && read != Err(Stop::TimedOut);
        read.map_err(|stop| stop.refusal(limits))
    }

    /// Reads to the end, and gives the decoded bytes. `limit` holds before and after decoding.
    pub async fn read_whole(
        &mut self,
        decoder: Option<Decoder>,
        limit: usize,
        patience: Duration,
    ) -> Result<Bytes, Stop> {
        let mut buffer = Vec::new();
        let filled = self.fill(&mut buffer, limit, patience).await;
        if !buffer.is_empty() {
            self.read = buffer.into();
        }
        filled?;
        let Some(decoder) = decoder.filter(|_| !self.read.is_empty()) else {
            return Ok(self.read.clone());
        };
        let decoded = decoder.whole(&self.read, limit)?;
        self.lease.resize(self.read.len() + decoded.len()).then_some(decoded).ok_or(Stop::NoRoom)
    }

    /// A body that comes in one piece stays in `read`, uncopied. Otherwise it grows in `buffer`.
    async fn fill(
        &mut self,
        buffer: &mut Vec<u8>,
        limit: usize,
        patience: Duration,
    ) -> Result<(), Stop> {
        let deadline = Instant::now() + patience;
        let announced = self.rest.as_ref().map_or(0, |rest| rest.size_hint().lower());
        if announced > limit as u64 {
            return Err(Stop::TooLarge);
        }
        while let Some(chunk) =
            timeout_at(deadline, self.receive()).await.or(Err(Stop::TimedOut))??
        {
            if self.read.is_empty() && buffer.is_empty() {
                self.read = chunk;
            } else {
                buffer.reserve((announced as usize).saturating_sub(buffer.len()));
                buffer.extend_from_slice(&std::mem::take(&mut self.read));
                buffer.extend_from_slice(&chunk);
            }
            let held = self.read.len() + buffer.len();
            if held > limit {
                return Err(Stop::TooLarge);
            } else if !self.lease.resize(held) {
                return Err(Stop::NoRoom);
            }
        }
        Ok(())
    }

    async fn receive(&mut self) -> Result<Option<Bytes>, Stop> {
        while let Some(rest) = &mut self.rest {
            let frame = rest.frame().await.transpose();
            self.broken |= frame.is_err();
            let frame = frame.or(Err(Stop::Broken))?;
            if frame.is_none() || rest.is_end_stream() {
                self.rest = None;
            }
            // Trailers are dropped: they would pass unjudged.
            if let Some(Ok(chunk)) = frame.map(Frame::into_data) {
                return Ok(Some(chunk));
            }
        }
        Ok(None)
    }

    /// The next piece, starting with what was read before.
    pub async fn next(&mut self, patience: Duration) -> Result<Option<Bytes>, Stop> {
        if !self.read.is_empty() {
            return Ok(Some(self.take_read()));
        }
        timeout(patience, self.receive()).await.or(Err(Stop::TimedOut))?
    }

    pub fn take_read(&mut self) -> Bytes {
        let read = std::mem::take(&mut self.read);
        self.in_place_of_read(read)
    }

    /// Has `bytes` take over the share of the budget that the body held.
    pub fn in_place_of_read(&mut self, bytes: Bytes) -> Bytes {
        self.read = Bytes::new();
        let unused = self.lease.budget.lease();
        std::mem::replace(&mut self.lease, unused).attach(bytes)
    }

    /// The whole body as it came, whether or not some of it has been read.
    pub fn relay(mut self, patience: Duration) -> Body {
        if self.is_complete() {
            return full(self.take_read());
        }
        let chunks = futures_util::stream::try_unfold(self, move |mut inflow| async move {
            Ok::<_, BoxError>(
                inflow.next(patience).await?.map(|chunk| (Frame::data(chunk), inflow)),
            )
        });
        StreamBody::new(chunks).boxed_unsync()
    }
}

impl Drop for Inflow {
    fn drop(&mut self) {
        if let (Some(mut rest), true, Ok(runtime)) =
            (self.rest.take(), self.lingers, tokio::runtime::Handle::try_current())
        {
            runtime.spawn(timeout(
                LINGER,
                async move { while let Some(Ok(_)) = rest.frame().await {} },
            ));
        }
    }
}
