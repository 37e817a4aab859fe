//! Operators who have signed in to the console.
//!
//! A request needs both a cookie, which no script can read, and a header, which no other site can
//! send. Cookies go to every port of a host, so the cookie alone must be worth nothing. The token
//! stays here, in memory, and is checked again each time, so a visit ends when its token does.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use axum::extract::State;
use axum::response::IntoResponse;
use http::header::{AUTHORIZATION, COOKIE, ORIGIN, SET_COOKIE};
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::Deserialize;
use serde_json::{Value, json};

use super::desk::{Answer, Desk, Failure, Given, answer};
use crate::call::Name;
use crate::config::Role;
use crate::keys::new_token;
use crate::segment::sha256;
use crate::server::Node;
use crate::sync::lock;

pub(super) const PROOF: &str = "aegis-proof";
const LIFETIME: Duration = Duration::from_secs(12 * 3600);
/// Of one operator. Another ends the oldest.
const MAX_VISITS: usize = 20;

/// By a digest of the cookie and the proof.
#[derive(Default)]
pub(in crate::server) struct Visits(Mutex<HashMap<[u8; 32], Visit>>);

struct Visit {
    operator: Name,
    credential: HeaderMap,
    began: Instant,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Credential {
    token: String,
}

/// The desk of a request that the console has sent.
pub(super) async fn resume(node: &Arc<Node>, headers: &HeaderMap) -> Answer<Desk> {
    let credential = {
        let visits = lock(&node.visits.0);
        let visit = keys(node, headers).find_map(|key| visits.get(&key));
        visit.filter(|it| it.began.elapsed() < LIFETIME).map(|it| it.credential.clone())
    };
    let ended = || Failure(StatusCode::UNAUTHORIZED, "you are not signed in, or no longer".into());
    Desk::of(node, &credential.ok_or_else(ended)?).await
}

pub(super) async fn sign_in(
    State(node): State<Arc<Node>>,
    headers: HeaderMap,
    Given(given): Given<Credential>,
) -> Answer {
    if !headers.contains_key(PROOF) {
        return Err(Failure(
            StatusCode::FORBIDDEN,
            "only the console signs in; a program sends its token".into(),
        ));
    }
    let token = given.token.trim_matches(|c: char| c.is_whitespace() || c == '\u{FEFF}');
    let token = HeaderValue::try_from(format!("Bearer {token}")).ok();
    let credential = HeaderMap::from_iter(token.map(|it| (AUTHORIZATION, it)));
    let desk = Desk::of(&node, &credential).await?;
    // A trace that cannot be written is what an operator may have come to see.
    if node.gateway.trace.is_writable() {
        desk.begin(Role::Viewer, "console.sign_in", json!({})).await?;
    }
    let secret =
        || new_token().map_err(|it| Failure(StatusCode::SERVICE_UNAVAILABLE, it.to_string()));
    let (cookie, proof, operator) = (secret()?, secret()?, desk.operator.name.clone());
    let mut visits = lock(&node.visits.0);
    visits.retain(|_, it| it.began.elapsed() < LIFETIME);
    let own = || visits.iter().filter(|(_, it)| it.operator == operator);
    let oldest = own()
        .min_by_key(|(_, it)| it.began)
        .filter(|_| own().count() >= MAX_VISITS)
        .map(|(key, _)| *key);
    oldest.map(|key| visits.remove(&key));
    visits.insert(
        key(cookie.as_bytes(), proof.as_bytes()),
        Visit { operator, credential, began: Instant::now() },
    );
    let is_secure = node.config.admin_tls.is_some()
        || headers.get(ORIGIN).is_some_and(|it| it.as_bytes().starts_with(b"https:"));
    let cookie = set_cookie(&node, &cookie, LIFETIME) + if is_secure { "; Secure" } else { "" };
    Ok(([(SET_COOKIE, cookie)], answer(describe(&desk, Some(proof)))?).into_response())
}

pub(super) async fn show(desk: Desk) -> Answer {
    answer(describe(&desk, None))
}

pub(super) async fn sign_out(Desk { node, .. }: Desk, headers: HeaderMap) -> Answer {
    keys(&node, &headers).for_each(|key| drop(lock(&node.visits.0).remove(&key)));
    Ok(([(SET_COOKIE, set_cookie(&node, "", Duration::ZERO))], answer(json!({}))?).into_response())
}

fn describe(Desk { operator, .. }: &Desk, proof: Option<String>) -> Value {
    let all = [
        ("operator", json!(operator.name)),
        ("role", json!(operator.role)),
        ("groups", json!(operator.groups)),
    ];
    all.into_iter().chain(proof.map(|it| ("proof", it.into()))).collect()
}

fn keys<'a>(node: &Node, headers: &'a HeaderMap) -> impl Iterator<Item = [u8; 32]> + 'a {
    let (name, proof) =
        (cookie_name(node), headers.get(PROOF).map(HeaderValue::as_bytes).unwrap_or_default());
    let pairs =
        headers.get_all(COOKIE).iter().flat_map(|it| it.as_bytes().split(|byte| *byte == b';'));
    pairs.filter_map(move |pair| {
        Some(key(pair.trim_ascii().strip_prefix(name.as_bytes())?.strip_prefix(b"=")?, proof))
    })
}

fn key(cookie: &[u8], proof: &[u8]) -> [u8; 32] {
    sha256(&[cookie, b";", proof])
}

/// Gateways on other ports of one host must not replace it.
fn cookie_name(node: &Node) -> String {
    format!("aegis_{:.8}", hex::encode(sha256(&[node.gateway.trace.verifier().origin.as_bytes()])))
}

fn set_cookie(node: &Node, value: &str, life: Duration) -> String {
    format!(
        "{}={value}; Path=/; Max-Age={}; HttpOnly; SameSite=Strict",
        cookie_name(node),
        life.as_secs()
    )
}
