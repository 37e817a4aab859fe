//! An issuer of JWTs: its keys, as they rotate, and what its claims mean here.

use std::collections::BTreeSet;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use arc_swap::ArcSwap;
use base64::prelude::{BASE64_URL_SAFE_NO_PAD, Engine};
use jsonwebtoken::{Algorithm, AlgorithmFamily, DecodingKey};
use serde_json::Value;

use super::tokens::Digest;
use super::{jwt, unknown};
use crate::call::{Code, Lifetime, Name, Refusal};
use crate::clock::Time;
use crate::config::{self, Holders, Jwks, Role};
use crate::recent::Recent;
use crate::source::{Problem, read_text};
use crate::sync::lock;
use crate::upstream::{self, full, tls::Roots};

const TIMEOUT: Duration = Duration::from_secs(5);
/// Between two fetches, so that tokens with made-up key ids cannot flood the issuer.
const PAUSE: Duration = Duration::from_secs(1);
const MAX_KEYS: usize = 100;
const MAX_NAME: usize = 256;

#[derive(Debug)]
pub(super) struct Issuer {
    pub name: Name,
    pub config: config::Issuer,
    client: Option<upstream::Client>,
    keys: ArcSwap<KeySet>,
    /// When the last fetch began and ended.
    fetched: tokio::sync::Mutex<Option<[Instant; 2]>>,
}

#[derive(Debug)]
struct KeySet {
    text: String,
    keys: Vec<Key>,
    /// It goes with the keys, so a token stops working when its key does.
    verified: Mutex<Recent<Digest, Arc<Bearer>>>,
}

#[derive(Debug)]
struct Key {
    id: Option<String>,
    algorithm: Option<Algorithm>,
    key: DecodingKey,
}

/// What a valid token says, in the config's terms.
#[derive(Debug)]
pub(super) struct Bearer {
    pub issuer: Name,
    /// An agent's name, or an operator's.
    pub name: Name,
    pub groups: BTreeSet<Name>,
    pub role: Option<Role>,
    pub user: Option<String>,
    pub session: Option<String>,
    pub lifetime: Arc<Lifetime>,
}

/// What one of the issuers makes of a token. `None` if it is no JWT.
pub(super) async fn recognise(
    issuers: &[Arc<Issuer>],
    token: &[u8],
    digest: &Digest,
) -> Result<Option<Arc<Bearer>>, Refusal> {
    let cached = |issuer: &Arc<Issuer>| lock(&issuer.keys.load().verified).get(digest).cloned();
    if let Some(bearer) =
        issuers.iter().find_map(cached).filter(|it| !it.lifetime.has_expired(Time::now()))
    {
        return Ok(Some(bearer));
    }
    let mut pieces = token.split(|&byte| byte == b'.').map(|piece| {
        serde_json::from_slice::<Value>(&BASE64_URL_SAFE_NO_PAD.decode(piece).ok()?).ok()
    });
    let Some((header, claims)) = pieces.next().flatten().zip(pieces.next().flatten()) else {
        return Ok(None);
    };
    let named = claims.get("iss").and_then(Value::as_str);
    let issuer = choose(issuers, named, &values(claims.get("aud"), false))?;
    Box::pin(issuer.verify(token, &header, digest)).await.map(Some)
}

fn choose<'a>(
    issuers: &'a [Arc<Issuer>],
    named: Option<&str>,
    audiences: &BTreeSet<String>,
) -> Result<&'a Issuer, Refusal> {
    let mut same =
        issuers.iter().map(|it| &**it).filter(|it| named == Some(&it.config.issuer)).peekable();
    same.peek().ok_or_else(|| unknown("the JWT is from no issuer that this listener takes"))?;
    let issuer = same.find(|issuer| audiences.contains(&issuer.config.audience));
    issuer.ok_or_else(|| unknown("the JWT lacks `aud`, or is for another audience"))
}

impl Issuer {
    pub fn new(name: &Name, config: &config::Issuer) -> Result<Self, Problem> {
        let client = match &config.jwks {
            Jwks::Url { url, ca_file, .. } => {
                Some(upstream::client(Roots::of(url, ca_file.as_deref()), TIMEOUT)?)
            }
            Jwks::File(_) => None,
        };
        let keys = ArcSwap::from_pointee(KeySet::new(String::new(), Vec::new()));
        Ok(Self {
            name: name.clone(),
            config: config.clone(),
            client,
            keys,
            fetched: Default::default(),
        })
    }

    /// On an error the last keys stay.
    pub fn reread(&self) -> Result<(), Problem> {
        let Jwks::File(path) = &self.config.jwks else { return Ok(()) };
        let taken =
            read_text(path).map_err(|error| error.to_string()).and_then(|text| self.take(text));
        taken.map_err(|cause| Problem::error(format!("cannot use {}: {cause}", path.display())))
    }

    pub async fn follow(&self) {
        let Jwks::Url { refresh, .. } = self.config.jwks else { return };
        loop {
            let fetched = self.fetch().await;
            tokio::time::sleep(if fetched { refresh } else { refresh.min(TIMEOUT * 2) }).await;
        }
    }

    async fn verify(
        &self,
        token: &[u8],
        header: &Value,
        digest: &Digest,
    ) -> Result<Arc<Bearer>, Refusal> {
        let refuse = |why: &str| unknown(format!("the JWT of `{}` {why}", self.name));
        let algorithm =
            header.get("alg").and_then(Value::as_str).and_then(|name| name.parse().ok());
        let algorithm = (algorithm.filter(|given| self.config.algorithms.contains(given)))
            .ok_or_else(|| refuse("is not signed with one of its `algorithms`"))?;
        let id = header.get("kid").and_then(Value::as_str);
        let fits = |key: &&Key| {
            (id.is_none() || key.id.is_none() || key.id.as_deref() == id)
                && key.key.family() == algorithm.family()
                && key.algorithm.is_none_or(|only| only == algorithm)
        };
        if !self.keys.load().keys.iter().any(|key| fits(&key)) {
            self.fetch().await;
        }
        let set = self.keys.load_full();
        if set.text.is_empty() {
            let reason = format!("the keys of the issuer `{}` could not be fetched yet", self.name);
            return Err(Refusal::new(Code::IssuerUnavailable, reason));
        }
        let (issuer, audience) = (Some(&*self.config.issuer), &self.config.audience);
        let attempts = set
            .keys
            .iter()
            .filter(fits)
            .map(|key| jwt::verify(token, (&key.key, algorithm), issuer, audience));
        let mut result = Err("is signed with a key that the issuer does not list");
        for attempt in attempts {
            result = attempt;
            if result != Err(jwt::WRONG_SIGNATURE) {
                break;
            }
        }
        let bearer = Arc::new(result.and_then(|claims| self.read(&claims)).map_err(refuse)?);
        lock(&set.verified).insert(*digest, bearer.clone());
        Ok(bearer)
    }

    fn read(&self, claims: &Value) -> Result<Bearer, &'static str> {
        // A name with dots, such as `kubernetes.io`, is one claim. A pointer goes deeper.
        let claim = |name: &str| {
            if name.starts_with('/') { claims.pointer(name) } else { claims.get(name) }
        };
        let text = |name: &str| match claim(name).filter(|value| !value.is_null()) {
            None => Ok(None),
            Some(Value::Number(number)) => Ok(Some(number.to_string())),
            Some(Value::String(text)) if text.len() <= MAX_NAME => {
                Ok(Some(text.clone()).filter(|it| !it.is_empty()))
            }
            Some(_) => {
                Err("has a name, a user or a session that is no string of at most 256 bytes")
            }
        };
        let optional = |name: &Option<String>| name.as_deref().map_or(Ok(None), text);
        let subject =
            text(&self.config.name_claim)?.ok_or("lacks the claim that names its holder")?;
        let claimed = values(claim(&self.config.groups_claim), true);
        let expires = claims.get("exp").and_then(Value::as_f64).unwrap_or_default();
        let bearer = Bearer {
            issuer: self.name.clone(),
            name: format!("{}:{subject}", self.name).replace(char::is_control, " ").into(),
            groups: claimed
                .iter()
                .filter_map(|value| self.config.groups.get(value))
                .cloned()
                .collect(),
            role: None,
            user: None,
            session: None,
            lifetime: Lifetime::of(
                Time::from_micros((expires * 1e6) as i64).since(Time::by_the_wall()),
            ),
        };
        Ok(match &self.config.holders {
            Holders::Agents { agents, user_claim, session_claim } => Bearer {
                name: agents.get(&subject).ok_or("names none of its `agents`")?.clone(),
                user: optional(user_claim)?,
                session: optional(session_claim)?,
                ..bearer
            },
            Holders::Operators { roles } => {
                let role = claimed.iter().filter_map(|value| roles.get(value)).max();
                Bearer {
                    role: Some(*role.ok_or("has no group that `roles` gives a role")?),
                    ..bearer
                }
            }
        })
    }

    /// Gives whether the keys are as fresh as they can be. If not, the last ones stay.
    async fn fetch(&self) -> bool {
        let (Jwks::Url { url, token, .. }, Some(client)) = (&self.config.jwks, &self.client) else {
            return true;
        };
        let (asked, mut fetched) = (Instant::now(), self.fetched.lock().await);
        match *fetched {
            // All who waited for the same fetch share it.
            Some([began, _]) if asked <= began => return true,
            Some([_, ended]) => tokio::time::sleep_until((ended + PAUSE).into()).await,
            None => {}
        }
        let began = Instant::now();
        let result = async {
            let mut request = http::Request::get(url.as_str())
                .header("accept", "application/jwk-set+json, application/json");
            if let Some(token) = token {
                request = request.header(
                    "authorization",
                    format!("Bearer {}", token.read().map_err(|it| it.brief())?),
                );
            }
            let request = request.body(full("")).map_err(|error| error.to_string())?;
            let reply = upstream::fetch(client, request, TIMEOUT, 1 << 20).await?;
            match reply.status().is_success() {
                true => self
                    .take(crate::source::decode(reply.body()).map_err(|error| error.to_string())?),
                false => Err(format!("it answered {}", reply.status().as_u16())),
            }
        };
        *fetched = Some([began, began]);
        let result = result.await;
        *fetched = Some([began, Instant::now()]);
        let warn = |cause: &String| {
            tracing::warn!(issuer = &*self.name, cause, "cannot fetch keys; the last ones stay")
        };
        result.inspect_err(warn).is_ok()
    }

    /// Keys of other types and for other uses are passed over, as RFC 7517 says.
    fn take(&self, text: String) -> Result<(), String> {
        if !text.is_empty() && text == self.keys.load().text {
            return Ok(());
        }
        let set: Value =
            serde_json::from_str(&text).map_err(|error| format!("it is no JWK set: {error}"))?;
        let listed = set
            .get("keys")
            .and_then(Value::as_array)
            .ok_or(r#"it is no JWK set: {"keys": [...]}"#)?;
        let keys: Vec<_> = listed.iter().filter_map(Key::read).take(MAX_KEYS).collect();
        if keys.is_empty() && !listed.is_empty() {
            return Err("it has no RSA, EC or Ed25519 public key for signatures".into());
        }
        self.keys.store(Arc::new(KeySet::new(text, keys)));
        Ok(())
    }
}

impl KeySet {
    fn new(text: String, keys: Vec<Key>) -> Self {
        Self { text, keys, verified: Mutex::new(Recent::new(4096)) }
    }
}

impl Key {
    fn read(jwk: &Value) -> Option<Self> {
        let text =
            |name| jwk.get(name).and_then(Value::as_str).map(|text| text.trim_end_matches('='));
        let key = match text("kty")? {
            _ if text("use").is_some_and(|purpose| purpose == "enc") => return None,
            "RSA" => DecodingKey::from_rsa_components(text("n")?, text("e")?),
            "EC" => DecodingKey::from_ec_components(text("x")?, text("y")?),
            "OKP" if text("crv")? == "Ed25519" => DecodingKey::from_ed_components(text("x")?),
            _ => return None,
        };
        let algorithm = text("alg").map(str::parse::<Algorithm>).transpose().ok()?;
        let id = jwk.get("kid").and_then(Value::as_str).map(str::to_owned);
        key.ok().filter(|key| key.family() != AlgorithmFamily::Hmac).map(|key| Self {
            id,
            algorithm,
            key,
        })
    }
}

/// A claim that is a list, or one string. `spaced` also takes that string's words, as `scope` has them.
fn values(claim: Option<&Value>, spaced: bool) -> BTreeSet<String> {
    match claim {
        Some(Value::Array(list)) => {
            list.iter().filter_map(Value::as_str).map(str::to_owned).collect()
        }
        Some(Value::String(text)) if spaced => text.split_whitespace().map(str::to_owned).collect(),
        Some(Value::String(text)) => [text.clone()].into(),
        _ => BTreeSet::new(),
    }
}
