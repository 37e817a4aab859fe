//! An upstream's reply: judged whole where it can be, and otherwise as it flows.

use std::time::Duration;

use bytes::Bytes;
use http::Response;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use hyper::body::Incoming;

use super::frames::{Framer, Framing};
use super::stream::{Reader, Stream};
use super::{Proxy, headers};
use crate::call::{Action, Code, Item, Refusal};
use crate::gateway::Exchange;
use crate::protocol::Front;
use crate::protocol::body::{Inflow, Stop};
use crate::protocol::coding::Decoder;
use crate::protocol::media::{self, Media};
use crate::upstream::{Body, full};

/// Text of unknown length that ends within this time is judged whole, so that a denial can still
/// be a clean 403. Text that takes longer is a stream.
const GRACE: Duration = Duration::from_millis(100);

pub(super) enum Answer {
    Whole(Parts, Bytes),
    Flowing(Parts, Box<Stream>),
}

pub(super) async fn inspect(
    response: Response<Incoming>,
    opaque: bool,
    front: &Front,
    proxy: &Proxy,
    exchange: &mut Exchange,
) -> Result<Answer, Refusal> {
    let (mut head, body) = response.into_parts();
    exchange.answered(head.status.as_u16());
    let (limits, filters, media) =
        (front.config.http, exchange.filters(), Media::of(&head.headers));
    let mut body = Inflow::reply(body, &front.budget);
    let mut decoder = Decoder::of(&head.headers);
    if let (Err(refusal), true) = (&decoder, filters && !body.is_complete() && !opaque) {
        return Err(Refusal::new(Code::UpstreamFailed, refusal.reason.clone()));
    }
    let readable = body.is_complete() || (decoder.is_ok() && !opaque);
    let mut unscanned = !readable;

    if let Some(patience) = patience(media, &body, filters, proxy.timeout).filter(|_| readable) {
        match body.read_whole(decoder.ok().flatten(), limits.max_body, patience).await {
            Ok(decoded) => {
                return whole(
                    head,
                    body,
                    media::read_reply(decoded, media, limits.max_json_depth),
                    exchange,
                );
            }
            Err(Stop::TimedOut) if patience == GRACE || !filters => {}
            Err(Stop::TooLarge | Stop::NoRoom) => unscanned = true,
            Err(Stop::Corrupt) if !filters => unscanned = true,
            Err(stop) => return Err(broken(stop)),
        }
        decoder = Decoder::of(&head.headers);
    }

    let framing = match media {
        _ if !readable => None,
        Media::Events => Some(Framing::Events),
        Media::JsonLines => Some(Framing::Lines),
        _ if !filters && !unscanned => Some(Framing::Whole),
        Media::Json | Media::Form | Media::Text | Media::Unlabelled => Some(Framing::Text),
        Media::Multipart | Media::Other => None,
    };
    // Rules that need no content apply now, while a refusal can still have its own status.
    unscanned |= framing.is_none();
    if unscanned || !exchange.could_allow(Action::Receive, None) {
        exchange.receive(Item { unscanned, ..Item::default() })?;
    }
    let reader = framing.map(|framing| Reader {
        decoder: decoder.ok().flatten(),
        framer: Framer::new(framing, limits.max_body, front.budget.lease()),
        media,
        max_depth: limits.max_json_depth,
    });
    headers::prepare_reply(&mut head.headers);
    if filters && reader.is_some() {
        headers::describe_changed_body(&mut head.headers);
    }
    let (upstream_timeout, client_timeout) = (proxy.stream_timeout, limits.client_timeout);
    Ok(Answer::Flowing(head, Box::new(Stream { body, reader, upstream_timeout, client_timeout })))
}

/// How long to wait for the whole body. `None` is to stream it from the start.
fn patience(media: Media, body: &Inflow, filters: bool, timeout: Duration) -> Option<Duration> {
    match media {
        _ if body.is_complete() => Some(timeout),
        Media::Events | Media::JsonLines => None,
        Media::Json if filters || body.has_known_length() => Some(timeout),
        _ if filters && body.has_known_length() => Some(timeout),
        _ => (filters || body.has_known_length()).then_some(GRACE),
    }
}

fn whole(
    mut head: Parts,
    mut body: Inflow,
    item: Item,
    exchange: &mut Exchange,
) -> Result<Answer, Refusal> {
    headers::prepare_reply(&mut head.headers);
    let Some(sanitized) = exchange.receive(item)?.and_then(|mut item| item.parts.pop()) else {
        return Ok(Answer::Whole(head, body.take_read()));
    };
    headers::describe_changed_body(&mut head.headers);
    head.headers.insert(CONTENT_LENGTH, sanitized.raw().len().into());
    Ok(Answer::Whole(head, body.in_place_of_read(sanitized.raw().clone())))
}

pub(super) fn broken(stop: Stop) -> Refusal {
    let code = if stop == Stop::TimedOut { Code::UpstreamTimeout } else { Code::UpstreamFailed };
    Refusal::new(code, format!("the upstream's reply cannot be read: {stop}"))
}

impl Answer {
    pub fn deliver(self, exchange: Exchange) -> Response<Body> {
        let (head, body) = match self {
            Self::Flowing(head, stream) => (head, stream.start(exchange)),
            Self::Whole(head, bytes) => {
                exchange.complete();
                (head, full(bytes))
            }
        };
        let mut response = Response::new(body);
        (*response.status_mut(), *response.headers_mut()) = (head.status, head.headers);
        response
    }
}
