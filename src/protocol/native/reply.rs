//! Items as replies have them. Values are spliced in, so their numbers are never encoded again.

use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, ETAG};
use http::{HeaderValue, Response};
use serde::Serialize;
use serde_json::Value;

use super::blob;
use crate::call::{Provenance, Refusal};
use crate::clock::Time;
use crate::config::Http;
use crate::gateway::Exchange;
use crate::memory::{Absence, Blob, End, Reference, Version};
use crate::protocol::Front;
use crate::protocol::body::{Lease, Stop};
use crate::protocol::problem::problem;
use crate::upstream::{Body, full};

pub(super) enum Answer {
    Whole(Response<Body>),
    Streamed(Box<Response<Blob>>),
}

#[derive(Serialize)]
pub(super) struct Shown<'a> {
    version: u64,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub key: Option<&'a str>,
    #[serde(rename = "ref")]
    reference: Reference,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    stale: bool,
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub quarantined: bool,
    #[serde(skip_serializing_if = "Option::is_none")]
    ended: Option<End>,
    expires_at: Option<Time>,
    provenance: &'a Provenance,
    #[serde(skip)]
    pub value: Option<&'a [u8]>,
}

/// The items of one reply, within the limits of memory.
pub(super) struct Page {
    pub items: Vec<Vec<u8>>,
    lease: Lease,
    bytes: usize,
    limits: Http,
}

impl<'a> Shown<'a> {
    /// Without its value.
    pub fn about(version: &'a Version) -> Self {
        Self {
            version: version.number,
            key: Some(&version.key),
            reference: version.reference(),
            score: None,
            stale: version.is_stale,
            quarantined: false,
            ended: version.ended,
            expires_at: version.expires_at,
            provenance: &version.provenance,
            value: None,
        }
    }

    /// With its value, which marks the session.
    pub fn given(version: &'a Version, exchange: &mut Exchange) -> Self {
        exchange.give(version.recorded(), &version.provenance);
        Self { value: Some(&version.value), ..Self::about(version) }
    }

    pub fn write(&self) -> Vec<u8> {
        let mut json = serde_json::to_vec(self).unwrap_or_default();
        if let Some(value) = self.value {
            json.splice(..json.len().min(1), [&br#"{"value":"#[..], value, b","].concat());
        }
        json
    }
}

/// The version as `receive` rules let the agent have it.
pub(super) fn receive(version: Version, exchange: &mut Exchange) -> Result<Version, Refusal> {
    let item = exchange.receive_stored(version.item()?)?;
    Ok(Version {
        value: item.parts.first().map(|part| part.raw().clone()).unwrap_or_default(),
        ..version
    })
}

/// The same for one of many, which is left out if it is withheld.
pub(super) fn sift(version: Version, exchange: &mut Exchange) -> Option<Version> {
    receive(version, exchange).inspect_err(|_| exchange.leave_out()).ok()
}

impl Page {
    pub fn new(front: &Front) -> Self {
        Self { items: Vec::new(), lease: front.budget.lease(), bytes: 0, limits: front.config.http }
    }

    /// Takes room for a version, unless the page is full. The first always fits.
    pub fn makes_room(&mut self, version: &Version) -> Result<bool, Refusal> {
        let bytes = self.bytes + version.key.len() + version.value.len();
        if self.bytes > 0 && bytes > self.limits.max_body {
            return Ok(false);
        }
        self.bytes = bytes;
        self.lease.resize(bytes).then_some(true).ok_or_else(|| Stop::NoRoom.refusal(&self.limits))
    }

    /// An object with the items as `name`, and with the members of `more`.
    pub fn finish(self, name: &str, more: &Value) -> Response<Body> {
        let more = more.to_string();
        let rest = more
            .strip_prefix('{')
            .filter(|rest| *rest != "}")
            .map_or("}".into(), |rest| [",", rest].concat());
        let body =
            [b"{\"", name.as_bytes(), b"\":[", &self.items.join(&b',')[..], b"]", rest.as_bytes()]
                .concat();
        json(self.lease.attach(body.into()))
    }

    pub fn one(self, shown: &Shown<'_>) -> Response<Body> {
        tagged(json(self.lease.attach(shown.write().into())), shown.version)
    }

    pub fn hold(self, bytes: Bytes) -> Bytes {
        self.lease.attach(bytes)
    }
}

pub(super) fn json(body: impl Into<Bytes>) -> Response<Body> {
    let mut response = Response::new(full(body));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    // A cache that answered in our place would give an item without its labels.
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

pub(super) fn tagged<B>(mut response: Response<B>, version: u64) -> Response<B> {
    response
        .headers_mut()
        .extend(HeaderValue::try_from(format!("\"{version}\"")).ok().map(|tag| (ETAG, tag)));
    response
}

/// An answer like any other: the call was let through.
pub(super) fn failed(refusal: &Refusal, exchange: &Exchange) -> Response<Body> {
    problem(refusal, exchange.request().verdict.decision, Some(exchange.receipt().id()))
}

pub(super) fn absent(absence: &Absence, exchange: &Exchange) -> Response<Body> {
    failed(&absence.into(), exchange)
}

impl Answer {
    pub fn status(&self) -> u16 {
        if let Self::Whole(response) = self { response.status().as_u16() } else { 200 }
    }

    pub fn deliver(self, exchange: Exchange) -> Response<Body> {
        match self {
            Self::Streamed(response) => response.map(|blob| blob::stream(blob, exchange)),
            Self::Whole(response) => {
                exchange.complete();
                response
            }
        }
    }
}

impl From<Response<Body>> for Answer {
    fn from(response: Response<Body>) -> Self {
        Self::Whole(response)
    }
}
