//! Who is calling, from credentials alone, and in which session.

use std::collections::{BTreeSet, HashMap};
use std::net::IpAddr;
use std::sync::Arc;

use arc_swap::ArcSwap;
use base64::prelude::{BASE64_STANDARD, Engine};
use http::header::{AUTHORIZATION, HOST, ORIGIN};
use http::request::Parts;
use http::{HeaderMap, HeaderName, HeaderValue};
use percent_encoding::percent_decode_str;

use crate::call::{Author, Caller, Code, Name, Refusal};
use crate::config::{Config, Secret, Sessions};
use crate::segment::sha256;
use crate::source::Problem;

const API_KEY: HeaderName = HeaderName::from_static("x-api-key");
/// A shorter token could stand in an unrelated header by chance.
const SOUGHT_ELSEWHERE: usize = 12;

/// Tokens are looked up by their digest, so the time taken says nothing about them.
type Tokens = HashMap<[u8; 32], Name>;

#[derive(Debug)]
pub struct Identity {
    config: Arc<Config>,
    tokens: ArcSwap<Tokens>,
}

impl Identity {
    pub fn new(config: Arc<Config>) -> Result<Self, Problem> {
        let identity = Self { config, tokens: ArcSwap::default() };
        identity.reread().into_iter().next().map_or(Ok(identity), Err)
    }

    /// Reads the tokens again, since mounted secrets rotate. A token whose file is gone or invalid,
    /// or that two agents share, stops working.
    pub fn reread(&self) -> Vec<Problem> {
        let (mut tokens, mut shared, mut problems) = (Tokens::new(), Vec::new(), Vec::new());
        for (name, agent) in &self.config.agents {
            match agent
                .token
                .as_ref()
                .map(|token| token.read().map(|token| sha256(&[token.as_bytes()])))
            {
                None => {}
                Some(Err(problem)) => {
                    if agent.token.as_ref().is_some_and(Secret::is_out_of_reach) {
                        tokens.extend(
                            self.tokens
                                .load()
                                .iter()
                                .filter(|(_, owner)| *owner == name)
                                .map(|(digest, owner)| (*digest, owner.clone())),
                        );
                    }
                    problems.push(problem);
                }
                Some(Ok(digest)) => {
                    if let Some(other) = tokens.insert(digest, name.clone()) {
                        problems.push(Problem::error(format!(
                            "the agents `{other}` and `{name}` have the same token"
                        )));
                        shared.push(digest);
                    }
                }
            }
        }
        tokens.retain(|digest, _| !shared.contains(digest));
        self.tokens.store(Arc::new(tokens));
        problems
    }

    /// Names the caller and takes its credentials out of the request. `session` is from the URL.
    pub fn identify(
        &self,
        request: &mut Parts,
        peer: IpAddr,
        session: Option<String>,
    ) -> Result<Caller, Refusal> {
        let refuse = |reason| Err(Refusal::new(Code::Unauthenticated, reason));
        let (presented, tokens) = (presented_tokens(&request.headers), self.tokens.load());
        let mut known =
            presented.iter().filter_map(|token| Some((tokens.get(&sha256(&[token]))?, token)));
        let agent = match (known.next(), &self.config.default_agent) {
            (Some((agent, _)), _) if known.any(|(other, _)| other != agent) => {
                return refuse("the request carries the tokens of two agents");
            }
            (Some((_, token)), _)
                if request
                    .uri
                    .path_and_query()
                    .is_some_and(|url| repeats(url.as_str().as_bytes(), token)) =>
            {
                return refuse(
                    "the agent's token is also in the URL, where it would reach the upstream",
                );
            }
            (Some((agent, token)), _) => {
                remove_headers_with(&mut request.headers, token);
                agent
            }
            _ if !presented.is_empty() => {
                return refuse(
                    "the token is not that of any agent; send the agent's Aegis token, not the upstream's key",
                );
            }
            (None, Some(agent))
                if peer.to_canonical().is_loopback() && is_from_this_machine(request) =>
            {
                agent
            }
            (None, Some(_)) => {
                return refuse(
                    "no agent token was sent, and `default_agent` is only for loopback requests whose Host and Origin are loopback too",
                );
            }
            (None, None) => {
                return refuse(
                    "no agent token was sent; send it as a Bearer token, a Basic password or x-api-key",
                );
            }
        };
        request.headers.remove(AUTHORIZATION);
        request.headers.remove(API_KEY);
        let named =
            self.config.agents.get(agent).is_some_and(|agent| agent.sessions == Sessions::Named);
        Ok(Caller {
            agent: agent.clone(),
            author: Author::Model,
            session: named.then(|| session.or_else(|| named_session(&request.headers))).flatten(),
            labels: BTreeSet::new(),
            chain: Vec::new(),
            user: None,
        })
    }
}

/// Every credential in the headers. One that cannot be read is there too, and matches nothing.
pub fn presented_tokens(headers: &HeaderMap) -> Vec<Vec<u8>> {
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
    let keys = headers.get_all(API_KEY).iter().map(|value| value.as_bytes().trim_ascii().to_vec());
    headers
        .get_all(AUTHORIZATION)
        .iter()
        .map(|value| authorization(value).unwrap_or_default())
        .chain(keys)
        .collect()
}

fn repeats(value: &[u8], token: &[u8]) -> bool {
    value == token
        || (token.len() >= SOUGHT_ELSEWHERE && memchr::memmem::find(value, token).is_some())
}

/// Some clients repeat their key in a header of their own.
fn remove_headers_with(headers: &mut HeaderMap, token: &[u8]) {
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
fn is_from_this_machine(request: &Parts) -> bool {
    let is_local = |authority: &str| {
        let authority =
            authority.rsplit("://").next().unwrap_or_default().parse::<http::uri::Authority>();
        authority.is_ok_and(|authority| {
            let address = authority.host().trim_matches(['[', ']']).parse::<IpAddr>();
            address.map_or(authority.host().eq_ignore_ascii_case("localhost"), |ip| {
                ip.is_loopback() || ip.is_unspecified()
            })
        })
    };
    let named = [HOST, ORIGIN]
        .map(|name| request.headers.get(name).map(|value| value.to_str().unwrap_or("?")));
    named
        .into_iter()
        .chain([request.uri.authority().map(|authority| authority.as_str())])
        .flatten()
        .all(is_local)
        && request.headers.get("sec-fetch-site").is_none_or(|site| site != "cross-site")
}

fn named_session(headers: &HeaderMap) -> Option<String> {
    let header = headers.get("aegis-session").map(|name| String::from_utf8_lossy(name.as_bytes()));
    let baggage = || {
        let lists = headers.get_all("baggage").iter().filter_map(|list| list.to_str().ok());
        let mut members = lists
            .flat_map(|list| list.split(','))
            .filter_map(|member| member.split(';').next()?.split_once('='));
        members
            .find(|(key, _)| key.trim() == "aegis.session")
            .map(|(_, name)| percent_decode_str(name).decode_utf8_lossy())
    };
    header.or_else(baggage).map(|name| name.trim().to_owned()).filter(|name| !name.is_empty())
}
