//! `Aegis-Chain`: one gateway's word to another on who is calling, and on whose behalf.
//!
//! It is a JWT under the sender's chain key, for one callee, for a minute and for one use.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use arc_swap::ArcSwap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use http::{HeaderName, HeaderValue};
use jsonwebtoken::{Algorithm, DecodingKey};
use ring::signature::KeyPair;
use serde::{Deserialize, Serialize};

use super::{jwt, unknown};
use crate::call::{Caller, Code, Credential, Label, Name, Refusal, is_name};
use crate::clock::Time;
use crate::config::{Config, PeerKeys};
use crate::keys::Keys;
use crate::source::{Problem, read_text};
use crate::sync::lock;

pub const CHAIN_HEADER: HeaderName = HeaderName::from_static("aegis-chain");
const KEY_PREFIX: &str = "aegis-chain-1:";
const TYPE: &str = "aegis-chain-1+jwt";
/// In seconds.
const LIFE: i64 = 60;

#[derive(Serialize, Deserialize)]
struct Hop {
    /// The calling agent.
    sub: Name,
    /// The agent that is called.
    aud: Name,
    nbf: i64,
    exp: i64,
    jti: String,
    /// The keyed hash of the caller's session.
    sid: String,
    chain: Vec<Name>,
    depth: u8,
    labels: BTreeSet<Label>,
    #[serde(skip_serializing_if = "Option::is_none")]
    user: Option<String>,
}

#[derive(Debug, Default)]
pub(super) struct Peers {
    /// Whose each key is, by its text. That is also the `kid` of what it signs.
    keys: ArcSwap<Vec<(String, Name)>>,
    /// The ids of the hops that were taken and have not expired, and how many there may be before
    /// they are looked through again.
    taken: Mutex<(HashMap<String, i64>, usize)>,
}

/// The public key, as a peer's config takes it.
pub fn chain_key(keys: &Keys) -> String {
    [KEY_PREFIX, &BASE64_URL_SAFE_NO_PAD.encode(keys.chain.public_key())].concat()
}

pub fn attest(caller: &Caller, callee: &Name, keys: &Keys, now: Time) -> Option<HeaderValue> {
    let (Caller { agent, chain, depth, labels, user, session, .. }, now) =
        (caller.clone(), now.micros() / 1_000_000);
    let hop = Hop {
        sid: keys.session(&agent, session.as_deref()),
        sub: agent,
        aud: callee.clone(),
        nbf: now,
        exp: now + LIFE,
        jti: format!("{:032x}", rand::random::<u128>()),
        chain,
        depth,
        labels,
        user,
    };
    let header =
        serde_json::json!({ "alg": "EdDSA", "typ": TYPE, "kid": chain_key(keys) }).to_string();
    let signed = [header, serde_json::to_string(&hop).ok()?]
        .map(|json| BASE64_URL_SAFE_NO_PAD.encode(json))
        .join(".");
    let signature = BASE64_URL_SAFE_NO_PAD.encode(keys.chain.sign(signed.as_bytes()));
    let mut value = HeaderValue::try_from([signed, signature].join(".")).ok()?;
    value.set_sensitive(true);
    Some(value)
}

impl Peers {
    /// A peer whose file is gone or invalid is no longer believed.
    pub fn reread(&self, config: &Config) -> Vec<Problem> {
        let (mut keys, mut problems) = (Vec::new(), Vec::new());
        for (name, peer) in &config.peers {
            let text = match &peer.keys {
                PeerKeys::Given(key) => Ok(key.clone()),
                PeerKeys::File(path) => {
                    read_text(path).map_err(|error| format!("{}: {error}", path.display()))
                }
            };
            let valid = |text: &String| {
                !text.trim().is_empty()
                    && text.split_whitespace().all(|key| public_key(key).is_some())
            };
            match text.and_then(|text| {
                Some(text).filter(valid).ok_or("it is not what `aegis chain key` prints".into())
            }) {
                Ok(text) => {
                    keys.extend(text.split_whitespace().map(|key| (key.to_owned(), name.clone())))
                }
                Err(cause) => problems.push(Problem::error(format!(
                    "cannot use the key of the peer `{name}`: {cause}"
                ))),
            }
        }
        self.keys.store(Arc::new(keys));
        problems
    }

    /// The caller that a peer vouches for. `callee` is the agent that the request is to.
    pub fn verify(
        &self,
        header: &[u8],
        callee: Option<&Name>,
        config: &Config,
    ) -> Result<Caller, Refusal> {
        let refuse = |why: &str| unknown(format!("the `Aegis-Chain` header {why}"));
        let callee =
            callee.ok_or_else(|| refuse("is only for a call to an upstream with `agent`"))?;
        let head = jsonwebtoken::decode_header(header)
            .ok()
            .filter(|head| head.typ.as_deref() == Some(TYPE));
        let (id, keys) = (
            head.and_then(|head| head.kid).ok_or_else(|| refuse("is malformed"))?,
            self.keys.load(),
        );
        let peers: Vec<_> =
            keys.iter().filter(|(key, _)| *key == id).map(|(_, peer)| peer).collect();
        let key = public_key(&id).filter(|_| !peers.is_empty());
        let key = key.ok_or_else(|| refuse("is from a gateway whose key is not in `[peers]`"))?;
        let hop: Hop =
            jwt::verify(header, (&key, Algorithm::EdDSA), None, callee).map_err(refuse)?;

        let may_name =
            |peer: &&Name| config.peers.get(*peer).is_some_and(|it| it.agents.contains(&hop.sub));
        let peer = peers
            .into_iter()
            .find(may_name)
            .ok_or_else(|| refuse("names a caller that is not in its peer's `agents`"))?;
        if !hop.chain.iter().chain(&hop.labels).all(|name| is_name(name))
            || hop.exp.saturating_sub(hop.nbf) > LIFE
        {
            return Err(refuse("is malformed"));
        }
        if !self.take(hop.jti, hop.exp) {
            return Err(Refusal::new(
                Code::Unauthenticated,
                "the `Aegis-Chain` header has been used before",
            ));
        }
        let Hop { sub: agent, sid, chain, depth, labels, user, .. } = hop;
        let credential = Credential::Hop(peer.clone());
        Ok(Caller {
            agent,
            credential,
            session: Some(sid),
            session_is_fixed: true,
            chain,
            depth,
            labels,
            user,
            ..Caller::default()
        })
    }

    /// False if it was taken before.
    fn take(&self, id: String, expires: i64) -> bool {
        let (taken, room) = &mut *lock(&self.taken);
        if taken.len() >= *room {
            let now = Time::by_the_wall().micros() / 1_000_000;
            taken.retain(|_, expires| now <= *expires);
            *room = (taken.len() * 2).max(1024);
        }
        taken.insert(id, expires).is_none()
    }
}

fn public_key(text: &str) -> Option<DecodingKey> {
    let bytes = BASE64_URL_SAFE_NO_PAD.decode(text.strip_prefix(KEY_PREFIX)?).ok()?;
    (bytes.len() == 32).then(|| DecodingKey::from_ed_der(&bytes))
}
