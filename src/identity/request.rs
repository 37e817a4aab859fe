//! What a request's head says of its caller.

use std::net::IpAddr;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::request::Parts;
use http::uri::Authority;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

pub(super) const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// A shorter token could stand in an unrelated header by chance.
const SOUGHT_ELSEWHERE: usize = 12;
/// Each may cost a signature check.
const MAX_TOKENS: usize = 4;

/// Every credential in the headers. One that cannot be read is there too, and matches nothing.
pub(super) fn presented_tokens(headers: &HeaderMap) -> Vec<Vec<u8>> {
    let authorization = |value: &HeaderValue| {
        let (scheme, rest) = value.to_str().ok()?.trim().split_once(' ')?;
        if !scheme.eq_ignore_ascii_case("basic") {
            return scheme.eq_ignore_ascii_case("bearer").then(|| rest.trim().into());
        }
        let pair = String::from_utf8(BASE64_STANDARD.decode(rest.trim()).ok()?).ok()?;
        // Some clients, such as `curl -u TOKEN:`, send a key as the user with no password.
        pair.split_once(':')
            .map(|(user, password)| if password.is_empty() { user } else { password }.into())
    };
    // Qdrant's client has a header of its own. Beside another, it is an upstream's key.
    let is_alone = !headers.contains_key(AUTHORIZATION) && !headers.contains_key(API_KEY);
    let name = if is_alone { HeaderName::from_static("api-key") } else { API_KEY };
    let keys = headers.get_all(name).iter().map(|value| value.as_bytes().trim_ascii().to_vec());
    headers
        .get_all(AUTHORIZATION)
        .iter()
        .map(|value| authorization(value).unwrap_or_default())
        .chain(keys)
        .take(MAX_TOKENS)
        .collect()
}

pub(super) fn repeats(value: &[u8], token: &[u8]) -> bool {
    value == token
        || (token.len() >= SOUGHT_ELSEWHERE && memchr::memmem::find(value, token).is_some())
}

/// Some clients repeat their key in a header of their own.
pub(super) fn remove_headers_with(headers: &mut HeaderMap, token: &[u8]) {
    let names: Vec<_> = (headers.iter())
        .filter(|(name, value)| **name != AUTHORIZATION && repeats(value.as_bytes(), token))
        .map(|(name, _)| name.clone())
        .collect();
    for name in names {
        headers.remove(name);
    }
}

/// A web page can make a browser call loopback, by its address or by rebinding its own name.
/// Neither may pass for the default agent.
pub(super) fn is_from_this_machine(request: &Parts) -> bool {
    hosts(request).chain(origin(request)).all(is_loopback)
        && request.headers.get("sec-fetch-site").is_none_or(|site| site != "cross-site")
}

/// The names by which a request addresses us: HTTP/1.1's `Host` and HTTP/2's authority.
pub fn hosts(request: &Parts) -> impl Iterator<Item = &str> {
    let header = request.headers.get(HOST).map(|value| value.to_str().unwrap_or("?"));
    header.into_iter().chain(request.uri.authority().map(Authority::as_str))
}

pub fn origin(request: &Parts) -> Option<&str> {
    request.headers.get(ORIGIN).map(|value| value.to_str().unwrap_or("?"))
}

/// Whether a host or an origin names this machine.
pub fn is_loopback(name: &str) -> bool {
    name.rsplit("://").next().unwrap_or_default().parse::<Authority>().is_ok_and(|authority| {
        let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
        address.map_or(authority.host().eq_ignore_ascii_case("localhost"), |ip| {
            ip.is_loopback() || ip.is_unspecified()
        })
    })
}

pub(super) fn named_session(headers: &HeaderMap) -> Option<String> {
    let header = headers
        .get("aegis-session")
        .map(|name| String::from_utf8_lossy(name.as_bytes()).trim().to_owned());
    let baggage = || {
        headers.get_all("baggage").iter().find_map(|list| session_in_baggage(list.to_str().ok()?))
    };
    header.filter(|name| !name.is_empty()).or_else(baggage)
}

pub fn session_in_baggage(list: &str) -> Option<String> {
    let mut members =
        list.split(',').filter_map(|member| member.split(';').next()?.split_once('='));
    let (_, name) = members.find(|(key, _)| key.trim() == "aegis.session")?;
    Some(percent_decode_str(name).decode_utf8_lossy().trim().to_owned())
        .filter(|name| !name.is_empty())
}
