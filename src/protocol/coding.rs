//! The content codings that the gateway can open: gzip and deflate.

use std::io::Write;

use bytes::Bytes;
use flate2::write::{MultiGzDecoder, ZlibDecoder};
use http::header::{ACCEPT_ENCODING, CONTENT_ENCODING, TRANSFER_ENCODING};
use http::{HeaderMap, HeaderName, HeaderValue};

use super::body::Stop;
use crate::call::{Code, Refusal};

/// Deflate expands about a thousandfold at most, so a step of input gives at most about 1 MiB.
pub(super) const STEP: usize = 1024;

#[derive(Debug)]
pub(super) enum Decoder {
    Gzip(Box<MultiGzDecoder<Vec<u8>>>),
    Deflate(Box<ZlibDecoder<Vec<u8>>>),
}

impl Decoder {
    /// `None` when the body is not encoded.
    pub fn of(headers: &HeaderMap) -> Result<Option<Self>, Refusal> {
        let mut codings = tokens(headers, CONTENT_ENCODING).filter(|coding| coding != "identity");
        let plain_transfer = tokens(headers, TRANSFER_ENCODING).all(|coding| coding == "chunked");
        match (codings.next().as_deref(), codings.next(), plain_transfer) {
            (None, _, true) => Ok(None),
            (Some("gzip" | "x-gzip"), None, true) => {
                Ok(Some(Self::Gzip(MultiGzDecoder::new(Vec::new()).into())))
            }
            (Some("deflate"), None, true) => {
                Ok(Some(Self::Deflate(ZlibDecoder::new(Vec::new()).into())))
            }
            _ => Err(Refusal::new(
                Code::UnsupportedEncoding,
                "the body's encoding cannot be opened; only one of gzip or deflate can",
            )),
        }
    }

    /// Decodes at most [`STEP`] bytes of input.
    pub fn step(&mut self, input: &[u8]) -> Result<Vec<u8>, Stop> {
        let writer: &mut dyn Write = match self {
            Self::Gzip(decoder) => decoder,
            Self::Deflate(decoder) => decoder,
        };
        writer.write_all(input).and_then(|()| writer.flush()).or(Err(Stop::Corrupt))?;
        Ok(std::mem::take(match self {
            Self::Gzip(decoder) => decoder.get_mut(),
            Self::Deflate(decoder) => decoder.get_mut(),
        }))
    }

    pub fn finish(self) -> Result<Vec<u8>, Stop> {
        match self {
            Self::Gzip(decoder) => decoder.finish(),
            Self::Deflate(decoder) => decoder.finish(),
        }
        .or(Err(Stop::Corrupt))
    }

    pub fn whole(mut self, input: &[u8], limit: usize) -> Result<Bytes, Stop> {
        let mut output = Vec::new();
        for step in input.chunks(STEP) {
            output.extend(self.step(step)?);
            if output.len() > limit {
                return Err(Stop::TooLarge);
            }
        }
        output.extend(self.finish()?);
        if output.len() > limit { Err(Stop::TooLarge) } else { Ok(output.into()) }
    }
}

/// Leaves in `Accept-Encoding` only what can be opened.
pub(super) fn offer_only_readable(headers: &mut HeaderMap) {
    if !headers.contains_key(ACCEPT_ENCODING) {
        return;
    }
    let readable = |offer: &String| {
        matches!(offer.split(';').next().map(str::trim), Some("gzip" | "deflate" | "identity"))
    };
    let offers: Vec<_> = tokens(headers, ACCEPT_ENCODING).filter(readable).collect();
    let value = HeaderValue::try_from(offers.join(", ")).ok().filter(|value| !value.is_empty());
    headers.insert(ACCEPT_ENCODING, value.unwrap_or(HeaderValue::from_static("identity")));
}

/// The members of a header that is a list, in lower case.
pub(super) fn tokens(headers: &HeaderMap, name: HeaderName) -> impl Iterator<Item = String> {
    let members = headers
        .get_all(name)
        .into_iter()
        .flat_map(|list| list.as_bytes().split(|&byte| byte == b','));
    members
        .map(|member| String::from_utf8_lossy(member.trim_ascii()).to_ascii_lowercase())
        .filter(|member| !member.is_empty())
}
