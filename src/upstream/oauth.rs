//! An upstream's access token, from OAuth's client credentials or refresh token grant (RFC 6749).
//!
//! A server that rotates refresh tokens voids the one in the config at its first use. So the newest
//! is kept under `oauth/HASH`, where the hash is of the one that it descends from.

use std::sync::Arc;
use std::time::{Duration, Instant};

use arc_swap::ArcSwapOption;
use http::Request;
use http::header::{ACCEPT, CONTENT_TYPE};
use serde_json::Value;
use tokio::sync::{Mutex, OwnedMutexGuard};
use url::form_urlencoded::{Serializer, byte_serialize};

use super::{Client, Header, client, fetch, full, header, tls::Roots};
use crate::call::{Code, Name, Refusal};
use crate::config::{ClientAuth, OAuth, Scheme, Secret};
use crate::keys::Keys;
use crate::source::Problem;
use crate::state::{Change, Store};
use crate::trace::Receipt;

const TIMEOUT: Duration = Duration::from_secs(10);
/// Between two requests for a token, so that calls in a loop cannot flood the server.
const PAUSE: Duration = Duration::from_secs(1);
/// For a token that does not say.
const USUAL_LIFE: u64 = 300;
/// RFC 6749's. Any other text of the server's could hold a secret.
const ERRORS: [&str; 6] = [
    "invalid_request",
    "invalid_client",
    "invalid_grant",
    "unauthorized_client",
    "unsupported_grant_type",
    "invalid_scope",
];

#[derive(Debug)]
pub(super) struct Renewer {
    upstream: Name,
    config: OAuth,
    scheme: Scheme,
    client: Client,
    store: Arc<dyn Store>,
    keys: Arc<Keys>,
    token: ArcSwapOption<Token>,
    attempt: Arc<Mutex<Attempt>>,
}

#[derive(Debug)]
struct Token {
    header: Arc<Header>,
    renew: Instant,
    expires: Instant,
}

#[derive(Default)]
struct Attempt {
    /// When the last one ended, and why it failed.
    last: Option<(Instant, Option<String>)>,
    /// The key and the value of a rotated refresh token that could not be stored.
    unsaved: Option<(String, String)>,
}

impl Renewer {
    pub fn new(
        upstream: &Name,
        config: &OAuth,
        scheme: &Scheme,
        store: &Arc<dyn Store>,
        keys: &Arc<Keys>,
    ) -> Result<Self, Problem> {
        config
            .client_secret
            .iter()
            .chain(&config.refresh_token)
            .try_for_each(|it| it.read().map(drop))?;
        Ok(Self {
            upstream: upstream.clone(),
            client: client(Roots::of(&config.token_url, config.ca_file.as_deref()), TIMEOUT)?,
            config: config.clone(),
            scheme: scheme.clone(),
            store: store.clone(),
            keys: keys.clone(),
            token: ArcSwapOption::empty(),
            attempt: Arc::default(),
        })
    }

    /// A call waits only if there is no valid token. One that is getting old is renewed beside it.
    pub async fn header(self: &Arc<Self>, receipt: &Receipt) -> Result<Arc<Header>, Refusal> {
        // In a task of its own, so that a call that is dropped cannot lose a rotated refresh token.
        let renew = |attempt| tokio::spawn(self.clone().renew(attempt, receipt.clone()));
        if let Some(token) = self.token.load_full().filter(|token| Instant::now() < token.expires) {
            if token.renew <= Instant::now() {
                let _ = self.attempt.clone().try_lock_owned().map(renew);
            }
            return Ok(token.header.clone());
        }
        let renewed = renew(self.attempt.clone().lock_owned().await).await;
        renewed.unwrap_or_else(|_| Err("the gateway is stopping".into())).map_err(|cause| {
            let reason =
                format!("cannot get an access token for the upstream `{}`: {cause}", self.upstream);
            Refusal::new(Code::UpstreamUnreachable, reason)
        })
    }

    /// Has the next call get a new token, since the upstream refused this one.
    pub fn discard(&self, refused: &Arc<Header>) {
        self.token.rcu(|token| token.clone().filter(|token| !Arc::ptr_eq(&token.header, refused)));
    }

    async fn renew(
        self: Arc<Self>,
        mut attempt: OwnedMutexGuard<Attempt>,
        receipt: Receipt,
    ) -> Result<Arc<Header>, String> {
        if let Some(token) = self.token.load_full().filter(|token| Instant::now() < token.renew) {
            return Ok(token.header.clone());
        }
        match attempt.last.as_ref().filter(|(ended, _)| ended.elapsed() < PAUSE) {
            Some((_, Some(failure))) => return Err(failure.clone()),
            Some((ended, None)) => tokio::time::sleep_until((*ended + PAUSE).into()).await,
            None => {}
        }
        let token = self.request(&mut attempt, &receipt).await;
        attempt.last = Some((Instant::now(), token.as_ref().err().cloned()));
        let token = token.inspect_err(|cause| {
            tracing::warn!(upstream = &*self.upstream, cause, "cannot renew an access token");
        })?;
        let header = token.header.clone();
        self.token.store(Some(token.into()));
        Ok(header)
    }

    async fn request(&self, attempt: &mut Attempt, receipt: &Receipt) -> Result<Token, String> {
        let read = |secret: &Option<Secret>| {
            secret.as_ref().map(Secret::read).transpose().map_err(|problem| problem.brief())
        };
        let (secret, first) =
            (read(&self.config.client_secret)?, read(&self.config.refresh_token)?);
        let key = ["oauth/", &self.keys.hash("refresh token", first.iter().map(String::as_bytes))]
            .concat();
        let refresh = match (first, &attempt.unsaved) {
            (None, _) => None,
            (_, Some((of, newest))) if *of == key => Some(newest.clone()),
            (first, _) => {
                self.store.read(key.clone()).await.map_err(|error| error.to_string())?.or(first)
            }
        };
        let asked = Instant::now();
        let reply =
            fetch(&self.client, self.form(secret, refresh.as_deref())?, TIMEOUT, 256 << 10).await?;
        let answer: Value = serde_json::from_slice(reply.body()).unwrap_or_default();
        let text = |name| answer.get(name).and_then(Value::as_str);
        if let Some(rotated) =
            text("refresh_token").filter(|new| refresh.is_some_and(|old| old != *new))
        {
            attempt.unsaved = Some((key, rotated.to_owned()));
        }
        if let Some((key, newest)) = &attempt.unsaved {
            match async { self.store.write(Change::put(key.clone(), newest, None)?, receipt).await }
                .await
            {
                Ok(()) => attempt.unsaved = None,
                Err(error) => {
                    tracing::error!(%error, "cannot store a refresh token; a restart would lose it")
                }
            }
        }
        let token = text("access_token").filter(|_| reply.status().is_success());
        let header = token.and_then(|token| header(&self.scheme, token)).ok_or_else(|| {
            let error = text("error").filter(|error| ERRORS.contains(error)).unwrap_or("no token");
            format!("its token server answered {} with {error}", reply.status().as_u16())
        })?;
        // Some servers give the number as a string.
        let life = answer
            .get("expires_in")
            .and_then(|life| life.to_string().trim_matches('"').parse::<f64>().ok());
        let life = Duration::from_secs(
            life.map_or(USUAL_LIFE, |life| life as u64).clamp(1, 30 * 24 * 3600),
        );
        Ok(Token { header, renew: asked + life * 3 / 4, expires: asked + life * 19 / 20 })
    }

    fn form(
        &self,
        secret: Option<String>,
        refresh: Option<&str>,
    ) -> Result<Request<super::Body>, String> {
        let OAuth { token_url, client_id, client_auth, parameters, .. } = &self.config;
        let mut form = Serializer::new(String::new());
        match refresh {
            Some(token) => {
                form.append_pair("grant_type", "refresh_token").append_pair("refresh_token", token)
            }
            None => form.append_pair("grant_type", "client_credentials"),
        };
        form.extend_pairs(parameters);
        let mut request = Request::post(token_url.as_str())
            .header(CONTENT_TYPE, "application/x-www-form-urlencoded")
            .header(ACCEPT, "application/json");
        match secret {
            Some(secret) if *client_auth == ClientAuth::Basic => {
                let [username, secret] = [client_id, &secret]
                    .map(|text| byte_serialize(text.as_bytes()).collect::<String>());
                let (name, value) = header(&Scheme::Basic { username }, &secret)
                    .as_deref()
                    .cloned()
                    .ok_or("the secret is too long")?;
                request = request.header(name, value);
            }
            secret => drop(
                form.append_pair("client_id", client_id)
                    .extend_pairs(secret.map(|it| ("client_secret", it))),
            ),
        }
        request.body(full(form.finish())).map_err(|_| "its `token_url` is not valid".into())
    }
}

impl std::fmt::Debug for Attempt {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Attempt").field("last", &self.last).finish_non_exhaustive()
    }
}
