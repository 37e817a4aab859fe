//! An upstream's reply: judged whole where it can be, and otherwise as it flows.

use std::time::Duration;

use bytes::Bytes;
use http::header::CONTENT_LENGTH;
use http::response::Parts;
use http::{HeaderMap, HeaderValue, Response};

use super::frames::{Framer, Framing};
use super::stream::{Reader, Stream};
use super::{Sieve, Terms, headers};
use crate::call::{Action, Code, Item, Part, Refusal};
use crate::gateway::Exchange;
use crate::protocol::Front;
use crate::protocol::body::{Inflow, Stop};
use crate::protocol::coding::Decoder;
use crate::protocol::media::Media;
use crate::upstream::{Body, full};

/// Text of unknown length that ends within this time is judged whole, so that a denial can still
/// be a clean 403. Text that takes longer is a stream.
const GRACE: Duration = Duration::from_millis(100);

pub enum Answer<S> {
    Whole(Parts, Bytes),
    Flowing(Parts, Box<Stream<S>>),
}

pub async fn inspect<S: Sieve>(
    response: Response<Body>,
    terms: Terms,
    mut sieve: S,
    front: &Front,
    exchange: &mut Exchange,
) -> Result<Answer<S>, Refusal> {
    let (mut head, body) = response.into_parts();
    exchange.answered(head.status.as_u16());
    let (limits, holds) = (front.config.http, sieve.holds(exchange));
    let media = Some(Media::of(&head.headers))
        .filter(|media| *media == Media::Events || !sieve.is_strict())
        .unwrap_or(Media::Json);
    let mut body = Inflow::reply(body, &front.budget);
    let mut decoder = Decoder::of(&head.headers);
    if let (Err(refusal), true) = (&decoder, holds && !body.is_complete() && !terms.opaque) {
        return Err(Refusal::new(Code::UpstreamFailed, refusal.reason.clone()));
    }
    let readable = body.is_complete() || (decoder.is_ok() && !terms.opaque);
    let mut unscanned = !readable;
    headers::drop_named_by_connection(&mut head.headers);
    reseal_headers(&mut head.headers, exchange)?;

    let wanted_whole = holds || exchange.keeps_reply();
    if let Some(patience) = patience(media, &body, wanted_whole, terms.timeout).filter(|_| readable)
    {
        match body.read_whole(decoder.ok().flatten(), limits.max_body, patience).await {
            Ok(decoded) => {
                exchange.keep_reply(&head, &decoded).await;
                let sifted = sieve.sift(decoded, media, exchange).await;
                exchange.settle(true);
                return Ok(whole(head, body, if holds { sifted? } else { None }));
            }
            Err(Stop::TimedOut) if patience == GRACE || !holds => {}
            Err(Stop::TooLarge | Stop::NoRoom) if !(holds && sieve.is_strict()) => unscanned = true,
            Err(Stop::Corrupt) if !holds => unscanned = true,
            Err(stop) => return Err(broken(stop)),
        }
        decoder = Decoder::of(&head.headers);
    }

    let framing = match media {
        _ if !readable || (unscanned && sieve.is_strict()) => None,
        Media::Events => Some(Framing::Events),
        Media::JsonLines => Some(Framing::Lines),
        _ if !holds && !unscanned => Some(Framing::Whole),
        Media::Json | Media::Form | Media::Text | Media::Flowing | Media::Unlabelled => {
            Some(Framing::Text)
        }
        Media::Multipart | Media::Other => None,
    };
    // Rules that need no content apply now, while a refusal can still have its own status.
    unscanned |= framing.is_none();
    if unscanned || !(sieve.is_strict() || exchange.could_allow(Action::Receive, None)) {
        exchange.receive(Item { unscanned, ..Item::default() }).await?;
    }
    let reader = framing.map(|framing| Reader {
        decoder: decoder.ok().flatten(),
        framer: Framer::new(framing, limits.max_body, front.budget.lease()),
        media: if framing == Framing::Text { Media::Flowing } else { media },
    });
    headers::prepare_reply(&mut head.headers);
    if holds && reader.is_some() {
        headers::describe_changed_body(&mut head.headers);
    }
    Ok(Answer::Flowing(
        head,
        Box::new(Stream { body, reader, sieve, terms, client_timeout: limits.client_timeout }),
    ))
}

/// A tool may echo an opened value in a header too, as in `Location`.
fn reseal_headers(headers: &mut HeaderMap, exchange: &mut Exchange) -> Result<(), Refusal> {
    if !exchange.has_opened() {
        return Ok(());
    }
    for (_, value) in headers.iter_mut().filter(|(name, _)| *name != CONTENT_LENGTH) {
        let resealed = exchange.reseal(&Item::of(Part::text(value.as_bytes().to_vec().into())))?;
        if let Some(part) = resealed.as_ref().and_then(|item| item.parts.first()) {
            *value = HeaderValue::from_bytes(part.raw()).unwrap_or(HeaderValue::from_static(""));
        }
    }
    Ok(())
}

/// How long to wait for the whole body. `None` is to stream it from the start.
fn patience(media: Media, body: &Inflow, holds: bool, timeout: Duration) -> Option<Duration> {
    match media {
        _ if body.is_complete() => Some(timeout),
        Media::Events | Media::JsonLines => None,
        Media::Multipart if holds => Some(timeout),
        Media::Json if holds || body.has_known_length() => Some(timeout),
        _ if holds && body.has_known_length() => Some(timeout),
        _ => (holds || body.has_known_length()).then_some(GRACE),
    }
}

fn whole<S>(mut head: Parts, mut body: Inflow, changed: Option<Bytes>) -> Answer<S> {
    headers::prepare_reply(&mut head.headers);
    let Some(changed) = changed else { return Answer::Whole(head, body.take_read()) };
    headers::describe_changed_body(&mut head.headers);
    head.headers.insert(CONTENT_LENGTH, changed.len().into());
    Answer::Whole(head, body.in_place_of_read(changed))
}

pub(super) fn broken(stop: Stop) -> Refusal {
    let code = if stop == Stop::TimedOut { Code::UpstreamTimeout } else { Code::UpstreamFailed };
    Refusal::new(code, format!("the upstream's reply cannot be read: {stop}"))
}

impl<S: Sieve> Answer<S> {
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
