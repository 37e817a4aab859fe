//! Blobs on their way in and out. Short text is judged like any value, and the rest is streamed.

use std::time::{Duration, Instant};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::HeaderValue;
use http::header::{
    CONTENT_DISPOSITION, CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, X_CONTENT_TYPE_OPTIONS,
};
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};

use super::input::{Fields, malformed};
use super::reply::{self, Answer, Page};
use super::write::{Draft, Place};
use super::{Native, Parsed, on};
use crate::call::{self, Action, Caller, Code, Item, Name, Part, Refusal};
use crate::gateway::Exchange;
use crate::memory::{Address, Blob, Content, Descriptor, Verb, Version, owner_of};
use crate::protocol::Front;
use crate::protocol::body::Stop;
use crate::upstream::{Body, BoxError, full};

const MAX_SCANNED: usize = 1 << 20;
/// In bytes a second, once `client_timeout` has passed. A slower upload only keeps others waiting.
const SLOWEST: usize = 64 << 10;

pub(super) struct Upload {
    namespace: Name,
    pub content_type: String,
    content: Source,
}

enum Source {
    /// It is the item's content.
    InItem,
    Spooled(Content),
    /// The call could not have been allowed.
    Unread,
}

impl Native<'_> {
    pub(super) async fn parse_upload(&mut self, namespace: &Name) -> Parsed {
        self.query(&[])?;
        let (headers, limits) = (&self.inbound.head.headers, &self.front.config.http);
        if headers.get(CONTENT_ENCODING).is_some_and(|coding| coding != "identity") {
            return Err(Refusal::new(
                Code::UnsupportedEncoding,
                "a blob is stored as it is sent, so it takes no Content-Encoding",
            ));
        }
        let content_type =
            media_type(headers.get(CONTENT_TYPE).map(|it| it.to_str().unwrap_or("?")))?;
        let (_, settings) = self.front.gateway.memory.namespace(namespace)?;
        owner_of(settings, &self.inbound.caller, &self.front.gateway.keys)?;
        settings.check_size(
            headers.get(CONTENT_LENGTH).and_then(|it| it.to_str().ok()?.parse().ok()).unwrap_or(0),
        )?;
        let mut item = on(Action::Write, namespace);
        let content =
            match self.inbound.body.read_whole(None, MAX_SCANNED, limits.client_timeout).await {
                Ok(bytes) => {
                    (self.body, item) = (Some(bytes.clone()), holding(bytes, item));
                    Source::InItem
                }
                Err(Stop::TooLarge) => {
                    (self.body, item.unscanned) = (None, true);
                    let could_pass = self.front.gateway.could_pass(&self.subject(&item));
                    let spooled =
                        if could_pass { Some(self.spool(namespace).await?) } else { None };
                    item.parts.extend(
                        spooled
                            .as_ref()
                            .map(|it| Part::binary(call::Place::Body, it.measure().0.into())),
                    );
                    spooled.map_or(Source::Unread, Source::Spooled)
                }
                Err(stop) => return Err(stop.refusal(limits)),
            };
        let upload = Upload { namespace: namespace.clone(), content_type, content };
        Ok(self.single(item, Draft::new(Place::Content(upload), Verb::Put)))
    }

    async fn spool(&mut self, namespace: &Name) -> Result<Content, Refusal> {
        let (memory, limits, began) =
            (&self.front.gateway.memory, &self.front.config.http, Instant::now());
        let mut spool = memory.spool().await?;
        loop {
            let allowed =
                limits.client_timeout + Duration::from_secs((spool.size() / SLOWEST) as u64);
            let patience = allowed.saturating_sub(began.elapsed()).min(limits.client_timeout);
            let Some(piece) =
                self.inbound.body.next(patience).await.map_err(|it| it.refusal(limits))?
            else {
                return Ok(Content::Spooled(spool));
            };
            memory.namespace(namespace)?.1.check_size(spool.size() + piece.len())?;
            spool = spool.push(piece).await?;
        }
    }

    /// A `put` in a transaction.
    pub(super) fn inline_blob(
        &self,
        namespace: &Name,
        fields: Fields<'_>,
    ) -> Result<(Item, Draft), Refusal> {
        let fields = fields.only("it", &["op", "namespace", "base64", "content_type"])?;
        let encoded: String = fields.required("base64")?.split_ascii_whitespace().collect();
        let bytes = BASE64_STANDARD
            .decode(encoded)
            .map_err(|_| malformed("`base64` is not valid base64"))?;
        let content_type = media_type(fields.text("content_type")?.as_deref())?;
        let upload = Upload { namespace: namespace.clone(), content_type, content: Source::InItem };
        Ok((
            holding(bytes.into(), on(Action::Write, namespace)),
            Draft::new(Place::Content(upload), Verb::Put),
        ))
    }
}

impl Upload {
    /// Its address, its value and its content. `judged` is the content of its item.
    pub fn resolve(
        self,
        judged: Bytes,
        front: &Front,
        caller: &Caller,
    ) -> Result<(Address, Bytes, Option<Content>), Refusal> {
        let content = match self.content {
            Source::InItem => Content::Whole(judged),
            Source::Spooled(content) => content,
            Source::Unread => {
                return Err(Refusal::new(
                    Code::Overloaded,
                    "the policies changed as it came; try again",
                ));
            }
        };
        let ((key, size), memory) = (content.measure(), &front.gateway.memory);
        memory.namespace(&self.namespace)?.1.check_size(size)?;
        let value = serde_json::to_vec(&Descriptor { size, content_type: self.content_type })
            .unwrap_or_default();
        Ok((memory.address(&self.namespace, &key, caller)?, value.into(), Some(content)))
    }
}

fn holding(bytes: Bytes, item: Item) -> Item {
    let unscanned = bytes.len() > MAX_SCANNED || str::from_utf8(&bytes).is_err();
    let part = if unscanned { Part::binary(call::Place::Body, bytes) } else { Part::text(bytes) };
    Item { parts: vec![part], unscanned, ..item }
}

/// It is not scanned, so it has room for little but a type.
fn media_type(given: Option<&str>) -> Result<String, Refusal> {
    let text =
        given.map(str::trim).filter(|it| !it.is_empty()).unwrap_or("application/octet-stream");
    let fits = text.len() <= 128
        && text.contains('/')
        && text.chars().all(|c| c.is_ascii_alphanumeric() || "/.+-_;= \"".contains(c));
    fits.then(|| text.to_owned())
        .ok_or_else(|| malformed("the content type must be a media type of at most 128 bytes"))
}

pub(super) async fn download(
    front: &Front,
    version: Version,
    exchange: &mut Exchange,
) -> Result<Answer, Refusal> {
    let damaged = |_| Refusal::new(Code::StoreUnavailable, "this item is no blob");
    let Descriptor { size, content_type } =
        serde_json::from_slice(&version.value).map_err(damaged)?;
    let (mut blob, item) = (front.gateway.memory.open_blob(&version, size).await?, version.item()?);
    let label = |body| {
        let mut response = reply::tagged(reply::json(""), version.number).map(|_| body);
        let headers = response.headers_mut();
        HeaderValue::try_from(&content_type).ok().map(|value| headers.insert(CONTENT_TYPE, value));
        headers.insert(CONTENT_DISPOSITION, HeaderValue::from_static("attachment"));
        headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
        response
    };
    if size > MAX_SCANNED {
        exchange.answered(200);
        exchange.receive_stored(Item { parts: Vec::new(), unscanned: true, ..item })?;
        exchange.give(version.recorded(), &version.provenance);
        let mut response = label(full("")).map(|_| blob);
        response.headers_mut().insert(CONTENT_LENGTH, size.into());
        return Ok(Answer::Streamed(response.into()));
    }
    let (mut page, mut bytes) = (Page::new(front), Vec::new());
    while let Some((chunk, rest)) = blob.next().await? {
        bytes.extend(chunk);
        blob = rest;
    }
    let whole = Version { value: bytes.into(), ..version.clone() };
    page.makes_room(&whole)?;
    exchange.answered(200);
    let received = exchange.receive_stored(holding(whole.value, item))?;
    exchange.give(version.recorded(), &version.provenance);
    Ok(label(full(
        page.hold(received.parts.first().map(|it| it.raw().clone()).unwrap_or_default()),
    ))
    .into())
}

pub(super) fn stream(blob: Blob, exchange: Exchange) -> Body {
    let chunks = futures_util::stream::try_unfold(Some((blob, exchange)), async |state| {
        let Some((blob, mut exchange)) = state else { return Ok::<_, BoxError>(None) };
        let next = blob.next().await.map_err(|refusal| exchange.fail(refusal))?;
        // With its length known, the body is not asked for anything after its last chunk.
        Ok(next.map(|(chunk, rest)| match rest.is_read() {
            true => {
                exchange.complete();
                (Frame::data(chunk), None)
            }
            false => (Frame::data(chunk), Some((rest, exchange))),
        }))
    });
    StreamBody::new(chunks).boxed_unsync()
}
