//! Which headers cross the gateway.

use http::header::{self, CONNECTION, COOKIE};
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::call::{Code, Refusal};
use crate::protocol::coding::tokens;

/// Frameworks let these replace the method or the path that was judged.
const OVERRIDES: [&str; 5] = [
    "x-http-method-override",
    "x-http-method",
    "x-method-override",
    "x-original-url",
    "x-rewrite-url",
];

/// Done before the request is read, so that a header cannot be judged and then dropped.
pub fn drop_named_by_connection(headers: &mut HeaderMap) {
    let framing = |name: &String| matches!(name.as_str(), "transfer-encoding" | "content-length");
    for name in tokens(headers, CONNECTION).filter(|name| !framing(name)).collect::<Vec<_>>() {
        headers.remove(name);
    }
}

pub fn refuse_overrides(headers: &HeaderMap) -> Result<(), Refusal> {
    // CGI-style servers read `_` in a header's name as `-`.
    let same =
        |given: &str, name: &str| given.len() == name.len() && given.replace('_', "-") == name;
    match OVERRIDES.iter().find(|name| headers.keys().any(|given| same(given.as_str(), name))) {
        Some(name) => Err(Refusal::new(
            Code::Ambiguous,
            format!("`{name}` would change the request after it is judged"),
        )),
        None => Ok(()),
    }
}

pub fn prepare_request(headers: &mut HeaderMap, body_is_whole: bool) {
    // A GET's chunked body would otherwise be left behind by the client library.
    let chunked = !body_is_whole && !headers.contains_key(header::CONTENT_LENGTH);
    drop_where(headers, |name| {
        is_for_this_hop(name) || name == header::HOST || name == header::EXPECT
    });
    if chunked {
        headers.insert(header::TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
    }
    // HTTP/2 may split the cookie header, and HTTP/1.1 may not.
    if headers.get_all(COOKIE).iter().nth(1).is_some() {
        let crumbs: Vec<_> = headers.get_all(COOKIE).iter().map(HeaderValue::as_bytes).collect();
        if let Ok(joined) = HeaderValue::from_bytes(&crumbs.join(&b"; "[..])) {
            headers.insert(COOKIE, joined);
        }
    }
}

pub fn prepare_reply(headers: &mut HeaderMap) {
    drop_where(headers, |name| is_for_this_hop(name) || name == header::ALT_SVC);
}

/// Drops what described the bytes that a changed body replaces. The new one is not compressed.
pub fn describe_changed_body(headers: &mut HeaderMap) {
    for name in [
        "content-length",
        "content-encoding",
        "content-md5",
        "content-digest",
        "repr-digest",
        "digest",
        "etag",
    ] {
        headers.remove(name);
    }
}

/// `Aegis-*` headers are between the agent and this gateway, so neither side can forge the other's.
fn is_for_this_hop(name: &HeaderName) -> bool {
    let name = name.as_str();
    matches!(
        name,
        "connection"
            | "keep-alive"
            | "te"
            | "trailer"
            | "transfer-encoding"
            | "upgrade"
            | "http2-settings"
    ) || name.starts_with("proxy-")
        || name.starts_with("aegis-")
}

fn drop_where(headers: &mut HeaderMap, unwanted: impl Fn(&HeaderName) -> bool) {
    for name in headers.keys().filter(|name| unwanted(name)).cloned().collect::<Vec<_>>() {
        headers.remove(name);
    }
}
