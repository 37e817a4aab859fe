//! The servers that a fleet shares, what wraps the keys, and where policy bundles come from.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Deserialize;
use toml::Spanned;
use url::Url;

use super::value::{Identifier, Period, WebUrl};
use super::{Config, Origin, Secret, Tier};
use crate::call::Name;
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Postgres {
    pub url: Secret,
    pub ca_file: Option<PathBuf>,
    pub pool: usize,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Redis {
    pub url: Secret,
    pub ca_file: Option<PathBuf>,
    pub cache_ttl: Duration,
    pub timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct ObjectStore {
    pub trace: Option<Place>,
    pub blobs: Option<Place>,
    pub ship_every: Duration,
    pub max_lag: Duration,
    pub endpoint: Option<Url>,
    pub region: Option<String>,
    pub ca_file: Option<PathBuf>,
    pub timeout: Duration,
}

/// Where objects are.
#[derive(Clone, Debug)]
pub enum Place {
    Folder(PathBuf),
    /// `s3://` or `gs://`.
    Bucket(Url),
}

/// What wraps the keys.
#[derive(Clone, Debug)]
pub enum Master {
    Key(Secret),
    Vault(Box<Vault>),
}

#[derive(Clone, Debug)]
pub struct Vault {
    pub url: Url,
    pub ca_file: Option<PathBuf>,
    pub namespace: Option<String>,
    pub mount: Name,
    pub key: Name,
    pub login: Login,
}

#[derive(Clone, Debug)]
pub enum Login {
    Token(Secret),
    Kubernetes { mount: Name, role: Name, jwt: Secret },
}

#[derive(Clone, Debug)]
pub struct BundleSource {
    pub from: Feed,
    pub name: Name,
    /// Ed25519 public keys.
    pub keys: Vec<Vec<u8>>,
    pub every: Duration,
}

#[derive(Clone, Debug)]
pub enum Feed {
    Web {
        url: Url,
        ca_file: Option<PathBuf>,
        token: Option<Secret>,
    },
    /// And the object's name there.
    Object(Place, String),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PostgresFile {
    url_file: Option<String>,
    url_env: Option<Spanned<String>>,
    ca_file: Option<String>,
    pool: Option<NonZeroU16>,
    timeout: Option<Period>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct RedisFile {
    url_file: Option<String>,
    url_env: Option<Spanned<String>>,
    ca_file: Option<String>,
    cache_ttl: Option<Period>,
    timeout: Option<Period>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ObjectStoreFile {
    trace: Option<Spanned<String>>,
    blobs: Option<Spanned<String>>,
    ship_every: Option<Period>,
    max_lag: Option<Spanned<Period>>,
    endpoint: Option<WebUrl>,
    region: Option<String>,
    ca_file: Option<String>,
    timeout: Option<Period>,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct KeysFile {
    master_key_file: Option<String>,
    master_key_env: Option<Spanned<String>>,
    vault: Option<Spanned<VaultFile>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct VaultFile {
    url: WebUrl,
    ca_file: Option<Spanned<String>>,
    namespace: Option<String>,
    mount: Option<Identifier>,
    key: Identifier,
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
    kubernetes_role: Option<Identifier>,
    kubernetes_mount: Option<Identifier>,
    kubernetes_token_file: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct BundleFile {
    url: Spanned<String>,
    name: Identifier,
    keys: Vec<Spanned<String>>,
    every: Option<Period>,
    ca_file: Option<Spanned<String>>,
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
}

fn seconds(given: Option<Period>, usual: f64) -> Duration {
    given.map_or(Duration::from_secs_f64(usual), |it| it.0)
}

impl PostgresFile {
    pub fn compile(
        given: Spanned<Self>,
        config: &Config,
        origin: &Origin<'_>,
    ) -> Result<Postgres, Problem> {
        let (section, file) = (given.span(), given.into_inner());
        let blobs = config.memory.iter().find(|(_, it)| matches!(it.tier, Tier::Blob));
        let (message, help) = if config.master.is_none() {
            (
                "the fleet's keys are kept in the database, so they must be wrapped".into(),
                "set `keys.master_key_file`, or [keys.vault]",
            )
        } else if let Some((name, _)) = blobs.filter(|_| config.objects.blobs.is_none()) {
            (
                format!("the blobs of `{name}` would stay on one gateway's disk"),
                "set `object_store.blobs`",
            )
        } else if config.journal.max_bytes.is_some() {
            (
                "there is no journal for `journal.max_bytes` to bound".into(),
                "use `journal.history_retention`",
            )
        } else {
            return Ok(Postgres {
                url: origin.required_secret("url", file.url_file, file.url_env, section)?,
                ca_file: file.ca_file.map(|it| origin.path(&it)),
                pool: file.pool.map_or(8, |it| it.get().into()),
                timeout: seconds(file.timeout, 2.0),
            });
        };
        Err(origin.source.error(section, message).help(help))
    }
}

impl RedisFile {
    pub fn compile(
        given: Spanned<Self>,
        config: &Config,
        origin: &Origin<'_>,
    ) -> Result<Redis, Problem> {
        let (section, file) = (given.span(), given.into_inner());
        if config.postgres.is_none() {
            return Err(origin.source.error(section, "this is for a fleet, and needs [postgres]"));
        }
        Ok(Redis {
            url: origin.required_secret("url", file.url_file, file.url_env, section)?,
            ca_file: file.ca_file.map(|it| origin.path(&it)),
            cache_ttl: seconds(file.cache_ttl, 10.0),
            timeout: seconds(file.timeout, 0.25),
        })
    }
}

impl ObjectStoreFile {
    pub fn compile(self, is_fleet: bool, origin: &Origin<'_>) -> Result<ObjectStore, Problem> {
        if let Some(blobs) = self.blobs.as_ref().filter(|_| !is_fleet) {
            return Err(origin
                .source
                .error(blobs.span(), "this is for a fleet, and needs [postgres]"));
        }
        let ship_every = seconds(self.ship_every, 5.0);
        if let Some(lag) = self.max_lag.as_ref().filter(|it| it.get_ref().0 < 2 * ship_every) {
            return Err(origin
                .source
                .error(lag.span(), "this must be at least twice `ship_every`"));
        }
        let [trace, blobs] =
            [self.trace, self.blobs].map(|it| it.map(|it| origin.place(&it)).transpose());
        Ok(ObjectStore {
            trace: trace?,
            blobs: blobs?,
            ship_every,
            max_lag: seconds(self.max_lag.map(Spanned::into_inner), 900.0).max(2 * ship_every),
            endpoint: self.endpoint.map(|it| it.0),
            region: self.region.map(|it| it.trim().to_owned()),
            ca_file: self.ca_file.map(|it| origin.path(&it)),
            timeout: seconds(self.timeout, 10.0),
        })
    }
}

impl ObjectStore {
    pub(super) fn check_use(&self, bundle: Option<&BundleSource>) -> Result<(), Problem> {
        let feed = bundle
            .and_then(|it| if let Feed::Object(place, _) = &it.from { Some(place) } else { None });
        let has_bucket = self
            .trace
            .iter()
            .chain(&self.blobs)
            .chain(feed)
            .any(|it| matches!(it, Place::Bucket(_)));
        if !has_bucket
            && (self.endpoint.is_some() || self.region.is_some() || self.ca_file.is_some())
        {
            let problem = Problem::error(
                "[object_store] has an `endpoint`, a `region` or a `ca_file`, and nothing is in a bucket",
            );
            return Err(
                problem.help("a bucket is written s3://BUCKET/PREFIX; without that it is a folder")
            );
        }
        Ok(())
    }
}

impl KeysFile {
    pub fn compile(self, origin: &Origin<'_>) -> Result<Option<Master>, Problem> {
        let key = origin.secret("master_key", self.master_key_file, self.master_key_env)?;
        let Some(vault) = self.vault else { return Ok(key.map(Master::Key)) };
        let (section, file) = (vault.span(), vault.into_inner());
        let wrong = |message| Err(origin.source.error(section.clone(), message));
        let is_for_kubernetes =
            file.kubernetes_mount.is_some() || file.kubernetes_token_file.is_some();
        let login = match (
            origin.secret("token", file.token_file, file.token_env)?,
            file.kubernetes_role,
        ) {
            _ if key.is_some() => return wrong("give a master key or Vault, not both"),
            (Some(token), None) if !is_for_kubernetes => Login::Token(token),
            (None, Some(role)) => {
                let jwt = file
                    .kubernetes_token_file
                    .as_deref()
                    .unwrap_or("/var/run/secrets/kubernetes.io/serviceaccount/token");
                let mount = file.kubernetes_mount.map_or("kubernetes".into(), |it| it.0);
                Login::Kubernetes { mount, role: role.0, jwt: Secret::File(origin.path(jwt)) }
            }
            _ => {
                return wrong(
                    "this needs one way to log in: `token_file`, `token_env` or `kubernetes_role`",
                );
            }
        };
        Ok(Some(Master::Vault(Box::new(Vault {
            ca_file: origin.ca_file(file.ca_file, &file.url.0)?,
            url: file.url.0,
            namespace: file.namespace,
            mount: file.mount.map_or("transit".into(), |it| it.0),
            key: file.key.0,
            login,
        }))))
    }
}

impl BundleSource {
    /// Starts a public key.
    pub const MARK: &str = "ed25519:";
}

impl BundleFile {
    pub fn compile(self, origin: &Origin<'_>) -> Result<BundleSource, Problem> {
        let error = |span, message: &str| origin.source.error(span, message);
        let (text, span) = (self.url.get_ref().trim(), self.url.span());
        let token = origin.secret("token", self.token_file, self.token_env)?;
        let from = if text.to_ascii_lowercase().starts_with("http") && text.contains("://") {
            let WebUrl(url) = text.to_owned().try_into().map_err(|why| error(span.clone(), why))?;
            Feed::Web { ca_file: origin.ca_file(self.ca_file, &url)?, url, token }
        } else if token.is_some() || self.ca_file.is_some() {
            return Err(error(
                span,
                "a token and `ca_file` are for an https:// URL; a bucket is reached as [object_store] says",
            ));
        } else {
            let (place, name) = text.rsplit_once('/').unwrap_or((".", text));
            if name.is_empty() || place.ends_with(":/") {
                return Err(error(span, "this must name the bundle's file"));
            }
            Feed::Object(
                origin.place(&Spanned::new(span.clone(), format!("{place}/")))?,
                name.into(),
            )
        };
        let key = |given: &Spanned<String>| {
            let encoded = given.get_ref().trim().strip_prefix(BundleSource::MARK);
            let key =
                encoded.and_then(|it| BASE64_STANDARD.decode(it).ok()).filter(|it| it.len() == 32);
            key.ok_or_else(|| {
                error(given.span(), "this is not a public key as `aegis policy key` prints it")
            })
        };
        if self.keys.is_empty() {
            return Err(error(span, "`keys` needs the public key that signs this bundle"));
        }
        Ok(BundleSource {
            from,
            name: self.name.0,
            keys: self.keys.iter().map(key).collect::<Result<_, _>>()?,
            every: seconds(self.every, 30.0),
        })
    }
}

impl Origin<'_> {
    fn place(&self, given: &Spanned<String>) -> Result<Place, Problem> {
        let text = given.get_ref().trim();
        let has_scheme = text.contains("://")
            || ["s3:", "gs:"].iter().any(|it| text.to_ascii_lowercase().starts_with(it));
        if !has_scheme && !text.is_empty() {
            return Ok(Place::Folder(self.path(text)));
        }
        let is_plain = |url: &Url| {
            url.has_host()
                && url.username().is_empty()
                && url.password().is_none()
                && url.port().is_none()
                && url.query().is_none()
                && url.fragment().is_none()
        };
        let place = Url::parse(text).ok().and_then(|url| match url.scheme() {
            "file" => url.to_file_path().ok().map(Place::Folder),
            "s3" | "gs" => is_plain(&url).then_some(Place::Bucket(url)),
            _ => None,
        });
        place.ok_or_else(|| {
            let problem = self
                .source
                .error(given.span(), "expected s3://BUCKET/PREFIX, gs://BUCKET/PREFIX or a folder");
            problem.help("another server's address goes in `object_store.endpoint`")
        })
    }
}

impl Place {
    pub fn is_missing(&self) -> bool {
        matches!(self, Self::Folder(path) if !path.exists())
    }
}

impl std::fmt::Display for Place {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Folder(path) => path.display().fmt(f),
            Self::Bucket(url) => url.fmt(f),
        }
    }
}
