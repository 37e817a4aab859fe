//! The config file, read once and checked as a whole.
//!
//! Secrets are not read here, so that offline commands work where the secrets are absent.

mod approvals;
mod bundle;
mod check;
mod command;
mod dlp;
mod identity;
mod incidents;
mod issuer;
mod json_schema;
mod limit;
mod lock;
mod memory;
mod oauth;
mod once;
mod openapi;
mod price;
mod route;
mod schema;
mod secret;
mod services;
mod settings;
mod states;
mod store;
mod tool;
mod upstream;
mod validator;
mod value;
mod view;
mod whereabouts;

use std::collections::{BTreeMap, BTreeSet};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use toml::Spanned;

pub use approvals::{Approvals, Slack, SlackApp, Webhook};
pub use bundle::Bundle;
pub use check::{Check, Literal, PLACES, Quantifier, Test, normal_path};
pub use command::Command;
pub use dlp::{Dlp, FieldRule, Handles, Replacement, Scope};
pub use identity::{Agent, FIRST_OPERATOR, Operator, Peer, PeerKeys, Role, Sessions};
pub use incidents::{Incidents, Schedule};
pub use issuer::{Holders, Issuer, Jwks};
pub use limit::{By, Limit};
pub use lock::{Definitions, LOCK_FILE, Lock, Pin};
pub use memory::{Embeddings, Namespace, Owner, Tier};
pub use oauth::{ClientAuth, OAuth};
pub use once::Sameness;
pub use price::Price;
pub use route::{Route, Segment};
pub use schema::Constraints;
pub use secret::Secret;
pub use services::{BundleSource, Feed, Login, Master, ObjectStore, Place, Postgres, Redis, Vault};
pub use settings::{
    Http, Journal, Log, LogLevel, Mcp, OtlpProtocol, SessionSettings, Telemetry, Tls, Trace,
};
pub use states::States;
pub use store::{Store, StoreKind};
pub use tool::{ToolConfig, is_tool_name};
pub use upstream::{Callee, Credential, Endpoint, Protocol, Remote, Scheme, TokenSource, Upstream};
pub use value::Pointer;
pub use view::{Fact, KeyTemplate, View};
pub use whereabouts::Whereabouts;

use crate::call::{Mode, Name};
use crate::source::{Problem, Source};
use bundle::Files;
use validator::Validator;
use value::{Address, Identifier};

#[derive(Clone, Debug)]
pub struct Config {
    /// The file, and the folder that its paths start at.
    pub written: (Source, PathBuf),
    pub listen: SocketAddr,
    pub admin_listen: SocketAddr,
    pub data_dir: PathBuf,
    pub policies: PathBuf,
    /// The config names the folder, so its absence is a mistake.
    pub policies_named: bool,
    /// A second set, which is judged beside the first and only recorded.
    pub candidate_policies: Option<PathBuf>,
    pub mode: Mode,
    pub default_agent: Option<Name>,
    pub agents: BTreeMap<Name, Agent>,
    pub operators: BTreeMap<Name, Operator>,
    pub issuers: BTreeMap<Name, Issuer>,
    pub peers: BTreeMap<Name, Peer>,
    pub upstreams: BTreeMap<Name, Upstream>,
    pub limits: Vec<Limit>,
    pub approvals: Approvals,
    pub sessions: SessionSettings,
    pub memory: BTreeMap<Name, Namespace>,
    pub views: BTreeMap<Name, View>,
    pub checks: BTreeMap<Name, Check>,
    pub dlp: Dlp,
    pub handles: Handles,
    pub http: Http,
    pub tls: Option<Tls>,
    pub admin_tls: Option<Tls>,
    pub trace: Trace,
    pub journal: Journal,
    pub incidents: Incidents,
    pub snapshots: Vec<Schedule>,
    pub telemetry: Telemetry,
    pub log: Log,
    pub mcp: Mcp,
    /// With it, this is one gateway of a fleet.
    pub postgres: Option<Postgres>,
    pub redis: Option<Redis>,
    pub objects: ObjectStore,
    pub master: Option<Master>,
    /// It takes the place of the policy folder in a running gateway.
    pub bundle: Option<BundleSource>,
    /// It runs as `aegis hub`, and serves no agent.
    pub is_hub: bool,
    pub warnings: Vec<Problem>,
}

impl Config {
    pub fn load(path: &Path) -> Result<Self, Problem> {
        let source = Source::read(path).map_err(|problem| {
            let hint = "name the config with --config FILE, or make one with `aegis init`";
            if path.exists() { problem } else { problem.help(hint) }
        })?;
        Self::parse(&source, path.parent().unwrap_or(Path::new("")))
    }

    /// Relative paths start at `folder`.
    pub fn parse(source: &Source, folder: &Path) -> Result<Self, Problem> {
        Self::parse_with(Origin { source, folder, files: &Files::Disk })
    }

    fn parse_with(origin: Origin<'_>) -> Result<Self, Problem> {
        let Origin { source, folder, .. } = origin;
        let file: File = source.toml(&[
            "listen",
            "admin_listen",
            "data_dir",
            "policies",
            "candidate_policies",
            "on_trace_failure",
            "default_agent",
        ])?;
        let forwards = file.on_trace_failure.filter(|it| *it.get_ref() == OnTraceFailure::Forward);
        if let Some(given) = forwards.as_ref().filter(|_| file.mode != Mode::Shadow) {
            let hint = "an enforced call never leaves without its record; remove this line";
            return Err(source.error(given.span(), r#"this needs `mode = "shadow"`"#).help(hint));
        }
        if let Some(file) = file.admin_tls.as_ref().and_then(|tls| tls.client_ca_file.as_ref()) {
            return Err(source.error(file.span(), "client certificates are for agents, in [tls]"));
        }
        let certificates = file.tls.as_ref().and_then(|tls| tls.client_ca_file.as_ref());
        let mut spiffe_ids = certificates.map(|_| BTreeSet::new());
        let agents =
            origin.table(file.agents, |_, file| file.compile(&origin, spiffe_ids.as_mut()))?;
        if let Some(file) = certificates.filter(|_| spiffe_ids.is_some_and(|ids| ids.is_empty())) {
            return Err(source.error(file.span(), "no agent has a `spiffe_id`, so this has no use"));
        }
        let operators = origin.table(file.operators, |name, file| file.compile(name, &origin))?;
        let sections = file.memory.keys().map(|name| (name.get_ref().0.clone(), name.span()));
        let sections = sections.collect();
        let memory =
            origin.table(file.memory, |name, file| file.compile(name.span(), true, &origin))?;
        let taken = &mut BTreeSet::new();
        let mut warnings = Vec::new();
        let loopback = |port| SocketAddr::from(([127, 0, 0, 1], port));
        let mut config = Self {
            written: (source.clone(), folder.to_owned()),
            listen: file.listen.map_or(loopback(7070), |address| address.0),
            admin_listen: file.admin_listen.map_or(loopback(7071), |address| address.0),
            data_dir: origin.path(file.data_dir.as_deref().unwrap_or("data")),
            policies: origin.path(file.policies.as_deref().unwrap_or("policies")),
            policies_named: file.policies.is_some(),
            candidate_policies: file.candidate_policies.map(|folder| origin.path(&folder)),
            mode: file.mode,
            default_agent: (file.default_agent.map(|name| origin.known(&name, &agents, "agents")))
                .transpose()?,
            issuers: origin
                .table(file.issuers, |name, file| file.compile(name, &agents, taken, &origin))?,
            peers: origin.table(file.peers, |name, file| file.compile(name, &agents, &origin))?,
            upstreams: origin.table(file.upstreams, |name, file| {
                file.compile(name, &origin, (&agents, &memory), &mut warnings)
            })?,
            limits: Vec::new(),
            approvals: file.approvals.compile(&operators, &origin)?,
            sessions: file.sessions,
            agents,
            operators,
            memory,
            views: BTreeMap::new(),
            checks: origin.table(file.checks, |name, file| file.compile(name, source))?,
            dlp: Dlp::default(),
            handles: file.handles,
            http: file.http.map_or(Ok(Http::default()), |http| Http::checked(http, source))?,
            tls: file.tls.map(|tls| tls.resolve(&origin)),
            admin_tls: file.admin_tls.map(|tls| tls.resolve(&origin)),
            trace: Trace { may_be_waived: forwards.is_some(), ..file.trace },
            journal: file.journal,
            incidents: file.incidents.compile(&origin)?,
            snapshots: Vec::new(),
            telemetry: file.telemetry,
            log: file.log,
            mcp: file.mcp,
            postgres: None,
            redis: None,
            objects: file.object_store.compile(file.postgres.is_some(), &origin)?,
            master: file.keys.compile(&origin)?,
            bundle: file.bundle.map(|it| it.compile(&origin)).transpose()?,
            is_hub: false,
            warnings,
        };
        config.objects.check_use(config.bundle.as_ref())?;
        config.check_memory(sections, source)?;
        config.postgres = file
            .postgres
            .map(|it| services::PostgresFile::compile(it, &config, &origin))
            .transpose()?;
        config.redis =
            file.redis.map(|it| services::RedisFile::compile(it, &config, &origin)).transpose()?;
        config.views = origin.table(file.views, |_, file| file.compile(&config, source))?;
        for limit in file.limits {
            config.limits.push(limit.compile(&config, &origin)?);
        }
        for schedule in file.snapshots {
            config.snapshots.push(schedule.compile(&config, &origin)?);
        }
        config.warnings.extend(config.doubts().map(Problem::into_warning).collect::<Vec<_>>());
        Ok(Self { dlp: file.dlp.compile(&config, &origin)?, ..config })
    }

    /// What is likely a mistake, and may not be.
    fn doubts(&self) -> impl Iterator<Item = Problem> {
        let by_user = self.handles.scope == Scope::User
            || self.namespaces().any(|namespace| namespace.owner == Owner::User)
            || self.limits.iter().any(|limit| limit.by.contains(&By::User));
        let no_users = (by_user && !self.names_users()).then(|| {
            Problem::error("handles, limits or memory go by the end user, and only `aegis token issue --user` can name one")
                .help("set `asserts_user = true` on the agents that send `Aegis-User`, or an issuer's `user_claim`")
        });
        let in_the_clear = self.issuers.iter().filter(|(_, issuer)| {
            matches!(&issuer.jwks, Jwks::Url { url, .. } if url.scheme() == "http"
                && !matches!(url.host_str(), Some("localhost" | "127.0.0.1" | "[::1]")))
        });
        let (known, held) =
            (self.labels(), self.namespaces().filter_map(|it| it.quarantine.as_ref()));
        let unknown_labels = held.flatten().filter_map(move |label| {
            let problem = Problem::error(format!(
                "`quarantine` has `{label}`, which nothing gives a session"
            ));
            (self.peers.is_empty() && !known.contains(&**label))
                .then(|| problem.suggest(label, known.iter().copied()))
        });
        no_users.into_iter().chain(unknown_labels).chain(in_the_clear.map(|(name, _)| {
            Problem::error(format!("the keys of `{name}` come over plain HTTP, so whoever is on the way can forge its tokens"))
        }))
    }

    /// Whether anything but an issued token can name an end user.
    pub fn names_users(&self) -> bool {
        let has_claim =
            |issuer: &Issuer| matches!(issuer.holders, Holders::Agents { user_claim: Some(_), .. });
        self.agents.values().any(|agent| agent.asserts_user)
            || self.issuers.values().any(has_claim)
            || !self.peers.is_empty()
    }

    /// Those that an agent can be in.
    pub fn groups(&self) -> BTreeSet<&str> {
        let own = self.agents.values().flat_map(|agent| &agent.groups);
        own.chain(self.claimed_groups(false)).map(|group| &**group).collect()
    }

    /// Those that an operator can be in.
    pub fn approval_groups(&self) -> BTreeSet<&str> {
        let own = self.operators.values().flat_map(|operator| &operator.groups);
        own.chain(self.claimed_groups(true)).map(|group| &**group).collect()
    }

    fn claimed_groups(&self, of_operators: bool) -> impl Iterator<Item = &Name> {
        let issuers = self.issuers.values();
        issuers
            .filter(move |issuer| {
                matches!(issuer.holders, Holders::Operators { .. }) == of_operators
            })
            .flat_map(|issuer| issuer.groups.values())
    }
}

type Table<T> = BTreeMap<Spanned<Identifier>, T>;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    listen: Option<Address>,
    admin_listen: Option<Address>,
    data_dir: Option<String>,
    policies: Option<String>,
    candidate_policies: Option<String>,
    #[serde(default)]
    mode: Mode,
    on_trace_failure: Option<Spanned<OnTraceFailure>>,
    default_agent: Option<Spanned<Identifier>>,
    #[serde(default)]
    agents: Table<identity::AgentFile>,
    #[serde(default)]
    operators: Table<identity::OperatorFile>,
    #[serde(default)]
    issuers: Table<issuer::IssuerFile>,
    #[serde(default)]
    peers: Table<identity::PeerFile>,
    #[serde(default)]
    limits: Vec<limit::LimitFile>,
    #[serde(default)]
    approvals: approvals::ApprovalsFile,
    #[serde(default)]
    sessions: SessionSettings,
    #[serde(default)]
    upstreams: Table<upstream::UpstreamFile>,
    #[serde(default)]
    memory: Table<memory::NamespaceFile>,
    #[serde(default)]
    views: Table<view::ViewFile>,
    #[serde(default)]
    checks: Table<check::CheckFile>,
    #[serde(default)]
    dlp: dlp::DlpFile,
    #[serde(default)]
    handles: Handles,
    http: Option<Spanned<Http>>,
    tls: Option<settings::TlsFile>,
    admin_tls: Option<settings::TlsFile>,
    #[serde(default)]
    trace: Trace,
    #[serde(default)]
    journal: Journal,
    #[serde(default)]
    incidents: incidents::IncidentsFile,
    #[serde(default)]
    snapshots: Vec<incidents::ScheduleFile>,
    #[serde(default)]
    telemetry: Telemetry,
    #[serde(default)]
    log: Log,
    #[serde(default)]
    mcp: Mcp,
    postgres: Option<Spanned<services::PostgresFile>>,
    redis: Option<Spanned<services::RedisFile>>,
    #[serde(default)]
    object_store: services::ObjectStoreFile,
    #[serde(default)]
    keys: services::KeysFile,
    bundle: Option<services::BundleFile>,
}

#[derive(Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum OnTraceFailure {
    Refuse,
    Forward,
}

/// Where the config came from, for its errors and its relative paths.
struct Origin<'a> {
    source: &'a Source,
    folder: &'a Path,
    files: &'a Files<'a>,
}

impl Origin<'_> {
    fn path(&self, given: &str) -> PathBuf {
        self.folder.join(given.trim())
    }

    /// The secret that the keys `NAME_file` and `NAME_env` give.
    fn secret(
        &self,
        name: &str,
        file: Option<String>,
        env: Option<Spanned<String>>,
    ) -> Result<Option<Secret>, Problem> {
        match (file, env) {
            (Some(_), Some(env)) => Err(self
                .source
                .error(env.span(), format!("give `{name}_file` or `{name}_env`, not both"))),
            (Some(file), None) => Ok(Some(Secret::File(self.path(&file)))),
            (None, env) => Ok(env.map(|env| Secret::Env(env.get_ref().trim().to_owned()))),
        }
    }

    fn required_secret(
        &self,
        name: &str,
        file: Option<String>,
        env: Option<Spanned<String>>,
        section: std::ops::Range<usize>,
    ) -> Result<Secret, Problem> {
        let missing =
            || self.source.error(section, format!("this needs `{name}_file` or `{name}_env`"));
        self.secret(name, file, env)?.ok_or_else(missing)
    }

    fn ca_file(
        &self,
        given: Option<Spanned<String>>,
        url: &url::Url,
    ) -> Result<Option<PathBuf>, Problem> {
        match given {
            Some(file) if url.scheme() != "https" => {
                Err(self.source.error(file.span(), "`ca_file` needs an https:// URL"))
            }
            _ => Ok(given.map(|file| self.path(file.get_ref()))),
        }
    }

    /// A name that must be one of another section's.
    fn known<T>(
        &self,
        given: &Spanned<Identifier>,
        all: &BTreeMap<Name, T>,
        section: &str,
    ) -> Result<Name, Problem> {
        let name = &given.get_ref().0;
        all.contains_key(name).then(|| name.clone()).ok_or_else(|| {
            let problem =
                self.source.error(given.span(), format!("`{name}` is not one of `[{section}]`"));
            problem.suggest(name, all.keys().map(|name| &**name))
        })
    }

    fn table<F, T>(
        &self,
        table: Table<F>,
        mut compile: impl FnMut(&Spanned<Identifier>, F) -> Result<T, Problem>,
    ) -> Result<BTreeMap<Name, T>, Problem> {
        let mut compiled = BTreeMap::new();
        for (name, file) in table {
            compiled.insert(name.get_ref().0.clone(), compile(&name, file)?);
        }
        Ok(compiled)
    }
}

#[cfg(test)]
pub mod tests;
