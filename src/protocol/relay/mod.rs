//! Passing an HTTP request on and its reply back, for every protocol that rides on HTTP.

pub mod frames;
pub mod headers;
mod reply;
mod stream;

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::{HeaderMap, Method, Request};
use tokio_util::sync::CancellationToken;

pub use reply::{Answer, inspect};

use super::body::Inflow;
use super::media::{Media, read_reply};
use super::{Front, coding, problem};
use crate::call::{Code, Decision, Mode, Part, Refusal};
use crate::config;
use crate::gateway::Exchange;
use crate::upstream::{Body, full};
use frames::{event_data, event_fields, write_event};

/// How one reply is to be read.
#[derive(Clone, Debug)]
pub struct Terms {
    pub opaque: bool,
    pub timeout: Duration,
    pub stream_timeout: Duration,
    /// Ends a stream that would never end by itself.
    pub until: Option<CancellationToken>,
}

impl Terms {
    pub fn of(config: &config::Upstream) -> Self {
        Self {
            opaque: false,
            timeout: config.timeout,
            stream_timeout: config.stream_timeout,
            until: None,
        }
    }
}

/// A protocol's way of judging what comes back.
pub trait Sieve: Send + 'static {
    /// Whether anything could be changed, so that pieces must be judged before they leave.
    fn holds(&self, exchange: &Exchange) -> bool;

    /// Whether the reply is JSON messages, of which no part may pass unread.
    fn is_strict(&self) -> bool {
        false
    }

    /// Judges a whole body or one piece of a stream, which for [`Media::Events`] is an event.
    /// Gives what takes its place, if anything does.
    fn sift(
        &mut self,
        piece: Bytes,
        media: Media,
        exchange: &mut Exchange,
    ) -> impl Future<Output = Result<Option<Bytes>, Refusal>> + Send;

    /// Called when a stream has ended cleanly.
    fn finish(&self) -> Result<(), Refusal> {
        Ok(())
    }

    /// The last event of a stream that ends early. Without one, the connection is aborted.
    fn farewell(&self, refusal: &Refusal) -> Option<String>;
}

/// Judges a reply as it stands.
pub struct Plain {
    max_depth: usize,
}

impl Plain {
    pub fn new(front: &Front) -> Self {
        Self { max_depth: front.config.http.max_json_depth }
    }
}

impl Sieve for Plain {
    fn holds(&self, exchange: &Exchange) -> bool {
        exchange.filters()
    }

    async fn sift(
        &mut self,
        piece: Bytes,
        media: Media,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>, Refusal> {
        if media != Media::Events {
            let sanitized = exchange.receive(read_reply(piece, media, self.max_depth))?;
            return Ok(sanitized.and_then(|item| Some(item.parts.first()?.raw().clone())));
        }
        let mut item = read_reply(event_data(&piece), Media::Text, self.max_depth);
        item.parts.extend(
            event_fields(&piece).map(|line| Part::text(piece.slice_ref(line)).in_envelope()),
        );
        Ok(exchange.receive(item)?.map(|sanitized| {
            let mut parts = sanitized.parts.iter().map(|part| &part.raw()[..]);
            write_event(&piece, parts.next().unwrap_or_default(), parts)
        }))
    }

    fn farewell(&self, refusal: &Refusal) -> Option<String> {
        let by_upstream = matches!(refusal.code, Code::UpstreamFailed | Code::UpstreamTimeout);
        (!by_upstream).then(|| {
            format!("event: error\ndata: {}\n\n", problem::document(refusal, Decision::Deny, None))
        })
    }
}

/// The request for the upstream, with `changed` in place of the body if sanitizing changed that.
pub(super) fn request(
    method: Method,
    mut headers: HeaderMap,
    mut body: Inflow,
    changed: Option<Bytes>,
    mode: Mode,
    front: &Front,
) -> Request<Body> {
    headers::prepare_request(&mut headers, body.is_complete());
    if mode == Mode::Enforce {
        coding::offer_only_readable(&mut headers);
    }
    let mut request = Request::new(match changed {
        Some(changed) => {
            headers::describe_changed_body(&mut headers);
            headers.insert(CONTENT_LENGTH, changed.len().into());
            full(body.in_place_of_read(changed))
        }
        None => body.relay(front.config.http.client_timeout),
    });
    (*request.method_mut(), *request.headers_mut()) = (method, headers);
    request
}
