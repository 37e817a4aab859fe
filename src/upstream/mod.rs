//! The only way out to a tool: a pooled HTTP client that adds the upstream's credential, or a
//! [`child`] process.

pub mod child;
mod oauth;
pub mod tls;

use std::error::Error;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::AUTHORIZATION;
use http::uri::{Authority, Scheme};
use http::{HeaderName, HeaderValue, Request, Response, Uri};
use http_body::Body as _;
use http_body_util::BodyExt;
use http_body_util::combinators::UnsyncBoxBody;
use hyper::body::Incoming;
use hyper_rustls::{HttpsConnector, HttpsConnectorBuilder};
use hyper_util::client::legacy::{self, connect::HttpConnector};
use hyper_util::rt::{TokioExecutor, TokioTimer};

use crate::call::{Code, Executed, Name, Refusal};
use crate::config::{self, Credential, TokenSource};
use crate::keys::Keys;
use crate::source::Problem;
use crate::state::Store;
use crate::trace::Receipt;
use oauth::Renewer;

pub type BoxError = Box<dyn Error + Send + Sync>;
pub type Body = UnsyncBoxBody<Bytes, BoxError>;
type Header = (HeaderName, HeaderValue);
pub type Client = legacy::Client<HttpsConnector<HttpConnector>, Body>;

/// Under the 5 s after which Node and uvicorn close an idle connection. A request that meets such
/// a close may or may not have run, so it cannot be sent again.
const POOL_IDLE: Duration = Duration::from_secs(4);

pub fn full(bytes: impl Into<Bytes>) -> Body {
    http_body_util::Full::new(bytes.into()).map_err(|never| match never {}).boxed_unsync()
}

pub fn boxed(body: Incoming) -> Body {
    body.map_err(Into::into).boxed_unsync()
}

/// A client that never follows a redirect and never uses a proxy.
pub fn client(roots: tls::Roots<'_>, connect_timeout: Duration) -> Result<Client, Problem> {
    let mut tcp = HttpConnector::new();
    tcp.enforce_http(false);
    tcp.set_nodelay(true);
    tcp.set_connect_timeout(Some(connect_timeout));
    let builder = HttpsConnectorBuilder::new().with_tls_config(tls::client_config(roots)?);
    let connector = builder.https_or_http().enable_all_versions().wrap_connector(tcp);
    Ok(legacy::Client::builder(TokioExecutor::new())
        .pool_timer(TokioTimer::new())
        .pool_idle_timeout(POOL_IDLE)
        .build(connector))
}

/// A request of the gateway's own to a service, with its whole reply. The error never quotes either.
pub async fn fetch(
    client: &Client,
    request: Request<Body>,
    timeout: Duration,
    limit: usize,
) -> Result<Response<Bytes>, String> {
    let exchange = async {
        let reply = client.request(request).await.map_err(|error| match error.is_connect() {
            true => format!("cannot connect: {}", root_cause(&error)),
            false => "it closed the connection or did not answer in HTTP".to_owned(),
        })?;
        let (head, body) = reply.into_parts();
        let body = http_body_util::Limited::new(body, limit).collect().await;
        let body = body.map_err(|_| format!("its reply broke off or is over {limit} bytes"))?;
        Ok(Response::from_parts(head, body.to_bytes()))
    };
    tokio::time::timeout(timeout, exchange)
        .await
        .map_err(|_| format!("it did not answer within {timeout:?}"))?
}

/// After a failure to connect, nothing was sent, so the cause cannot quote a request.
pub fn root_cause(error: &legacy::Error) -> String {
    let cause = std::iter::successors(Some(error as &dyn Error), |error| (*error).source()).last();
    let cause = cause.map(ToString::to_string).unwrap_or_default();
    match cause.contains("CaUsedAsEndEntity") {
        true => {
            "its certificate is an authority's; give it one with basicConstraints=CA:FALSE".into()
        }
        false => cause,
    }
}

#[derive(Debug)]
pub struct Upstream {
    name: Name,
    client: Client,
    scheme: Scheme,
    authority: Authority,
    /// The URL's path, without a slash at its end.
    base: String,
    /// The URL's path as written.
    root: String,
    credential: Option<Credential>,
    header: ArcSwapOption<Header>,
    oauth: Option<Arc<Renewer>>,
    pub timeout: Duration,
}

impl Upstream {
    pub fn new(
        name: &Name,
        config: &config::Remote,
        timeout: Duration,
        store: &Arc<dyn Store>,
        keys: &Arc<Keys>,
    ) -> Result<Self, Problem> {
        let uri = config.url.as_str().parse::<Uri>().map(Uri::into_parts).ok();
        let (scheme, authority) =
            (uri.and_then(|uri| uri.scheme.zip(uri.authority))).ok_or_else(|| {
                Problem::error(format!("the URL of the upstream `{name}` is not valid"))
            })?;
        let oauth = match &config.credential {
            Some(Credential { source: TokenSource::OAuth(oauth), scheme }) => {
                Some(Renewer::new(name, oauth, scheme, store, keys)?.into())
            }
            _ => None,
        };
        let upstream = Self {
            oauth,
            name: name.clone(),
            client: client(
                tls::Roots::of(&config.url, config.ca_file.as_deref()),
                config.connect_timeout,
            )?,
            scheme,
            authority,
            base: config.url.path().trim_end_matches('/').to_owned(),
            root: config.url.path().to_owned(),
            credential: config.credential.clone(),
            header: ArcSwapOption::empty(),
            timeout,
        };
        upstream.reread().map(|()| upstream)
    }

    /// Reads the credential again, since mounted secrets rotate. On an error the last one stays.
    pub fn reread(&self) -> Result<(), Problem> {
        let Some(Credential { source: TokenSource::Secret(secret), scheme }) = &self.credential
        else {
            return Ok(());
        };
        let header = header(scheme, &secret.read()?).ok_or_else(|| {
            Problem::error(format!("the token of `{}` does not fit in a header", self.name))
        })?;
        self.header.store(Some(header));
        Ok(())
    }

    /// Sends a request to `path` below the upstream's URL, and waits for the head of the reply.
    pub async fn send(
        &self,
        mut request: Request<Body>,
        path: &str,
        query: Option<&str>,
        recorded: &Receipt,
    ) -> Result<Response<Body>, Refusal> {
        let base = if path.is_empty() { &self.root } else { &self.base };
        let target = [
            base.as_str(),
            path,
            if query.is_some() { "?" } else { "" },
            query.unwrap_or_default(),
        ]
        .concat();
        let uri = Uri::builder()
            .scheme(self.scheme.clone())
            .authority(self.authority.clone())
            .path_and_query(target);
        *request.uri_mut() = uri
            .build()
            .map_err(|_| Refusal::new(Code::Malformed, "the URL is too long or not valid"))?;
        let credential = match &self.oauth {
            Some(oauth) => Some(oauth.header(recorded).await?),
            None => self.header.load_full(),
        };
        if let Some((name, value)) = credential.as_deref() {
            request.headers_mut().insert(name, value.clone());
        }
        let (request, uploading) = watch_upload(request);
        let mut reply = std::pin::pin!(self.client.request(request));
        loop {
            match tokio::time::timeout(self.timeout, &mut reply).await {
                Ok(result) => {
                    let refused = result.as_ref().is_ok_and(|reply| reply.status() == 401);
                    if let Some((oauth, sent)) =
                        self.oauth.as_ref().zip(credential).filter(|_| refused)
                    {
                        oauth.discard(&sent);
                    }
                    return result
                        .map(|reply| reply.map(boxed))
                        .map_err(|error| self.failure(&error));
                }
                Err(_) if uploading.as_ref().is_some_and(|moved| moved.swap(false, Relaxed)) => {}
                Err(_) => {
                    let reason = format!(
                        "the upstream `{}` did not answer within {:?}",
                        self.name, self.timeout
                    );
                    return Err(
                        Refusal::new(Code::UpstreamTimeout, reason).executed(Executed::Unknown)
                    );
                }
            }
        }
    }

    fn failure(&self, error: &legacy::Error) -> Refusal {
        if !error.is_connect() {
            let reason = format!(
                "the upstream `{}` closed the connection or did not answer in HTTP",
                self.name
            );
            return Refusal::new(Code::UpstreamFailed, reason).executed(Executed::Unknown);
        }
        let cause = root_cause(error);
        Refusal::new(
            Code::UpstreamUnreachable,
            format!("cannot connect to the upstream `{}`: {cause}", self.name),
        )
    }
}

fn header(scheme: &config::Scheme, token: &str) -> Option<Arc<Header>> {
    let (name, value) = match scheme {
        config::Scheme::Bearer => (AUTHORIZATION, format!("Bearer {token}")),
        config::Scheme::Basic { username } => (
            AUTHORIZATION,
            format!("Basic {}", BASE64_STANDARD.encode(format!("{username}:{token}"))),
        ),
        config::Scheme::Header(name) => (name.clone(), token.to_owned()),
    };
    let mut value = HeaderValue::try_from(value).ok()?;
    value.set_sensitive(true);
    Some(Arc::new((name, value)))
}

/// A streamed upload may take longer than the timeout, as long as it moves. The flag says it did.
fn watch_upload(request: Request<Body>) -> (Request<Body>, Option<Arc<AtomicBool>>) {
    if request.body().size_hint().exact().is_some() {
        return (request, None);
    }
    let moved = Arc::new(AtomicBool::new(false));
    let flag = moved.clone();
    let note = move |frame| {
        flag.store(true, Relaxed);
        frame
    };
    (request.map(|body| body.map_frame(note).boxed_unsync()), Some(moved))
}
