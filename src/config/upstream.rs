//! `[upstreams.*]`.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::PathBuf;
use std::time::Duration;

use http::HeaderName;
use serde::Deserialize;
use toml::Spanned;

use super::command::{Command, Variable};
use super::oauth::OAuthFile;
use super::store::{Collections, Kind};
use super::tool::{MCP_ACTIONS, ToolConfig, ToolFile};
use super::value::{Identifier, List, Period, WebUrl};
use super::{Agent, Namespace, OAuth, Origin, Secret, Store, openapi};
use crate::call::{Label, Mode, Name};
use crate::source::{Problem, Source};

#[derive(Clone, Debug)]
pub struct Upstream {
    pub protocol: Protocol,
    pub endpoint: Endpoint,
    pub mode: Option<Mode>,
    pub timeout: Duration,
    pub stream_timeout: Duration,
    pub allow_encoded_slashes: bool,
    /// A session that gets a reply from it gains these.
    pub labels: BTreeSet<Label>,
    pub callee: Option<Callee>,
    /// Only its tools may be called. An open upstream has none.
    pub closed: bool,
    /// Its tools come from the lock file.
    pub pinned: bool,
    pub tools: BTreeMap<Name, ToolConfig>,
    /// MCP's other actions, by their methods.
    pub methods: BTreeMap<Name, ToolConfig>,
    /// Its calls are then those of memory, and it has no tools.
    pub store: Option<Store>,
}

impl Upstream {
    pub fn is_http_tool(&self) -> bool {
        self.protocol == Protocol::Http && self.store.is_none()
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Protocol {
    Http,
    Mcp,
}

/// The agent that an upstream is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Callee {
    /// Its own calls pass through this gateway.
    Local(Name),
    /// The URL is that of its gateway.
    Remote(Name),
}

#[derive(Clone, Debug)]
pub enum Endpoint {
    Remote(Remote),
    Command(Command),
    /// Its tools run in the agent's own process.
    Local,
}

#[derive(Clone, Debug)]
pub struct Remote {
    pub url: url::Url,
    pub credential: Option<Credential>,
    pub ca_file: Option<PathBuf>,
    pub connect_timeout: Duration,
}

#[derive(Clone, Debug)]
pub struct Credential {
    pub source: TokenSource,
    pub scheme: Scheme,
}

#[derive(Clone, Debug)]
pub enum TokenSource {
    Secret(Secret),
    OAuth(Box<OAuth>),
}

#[derive(Clone, Debug)]
pub enum Scheme {
    Bearer,
    Basic { username: String },
    Header(HeaderName),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct UpstreamFile {
    kind: Option<Kind>,
    mode: Option<Mode>,
    timeout: Option<Period>,
    stream_timeout: Option<Period>,
    #[serde(default)]
    tools: BTreeMap<Spanned<String>, ToolFile>,
    #[serde(default)]
    labels: List<Identifier>,
    agent: Option<Spanned<Identifier>>,

    url: Option<Spanned<WebUrl>>,
    token_file: Option<Spanned<String>>,
    token_env: Option<Spanned<String>>,
    token_header: Option<Spanned<String>>,
    token_username: Option<Spanned<String>>,
    oauth: Option<Spanned<OAuthFile>>,
    remote_agent: Option<Spanned<Identifier>>,
    ca_file: Option<Spanned<String>>,
    connect_timeout: Option<Spanned<Period>>,
    openapi: Option<Spanned<String>>,
    allow_encoded_slashes: Option<Spanned<bool>>,

    command: Option<Spanned<Vec<String>>>,
    env: Option<Spanned<BTreeMap<String, Variable>>>,
    cwd: Option<Spanned<String>>,
    shared: Option<Spanned<bool>>,
    max_sessions: Option<Spanned<std::num::NonZeroU16>>,
    session_timeout: Option<Spanned<Period>>,

    undo: Option<Spanned<bool>>,
    undo_retention: Option<Spanned<Period>>,
    #[serde(default)]
    collections: Collections,
}

impl UpstreamFile {
    pub fn compile(
        mut self,
        name: &Spanned<Identifier>,
        origin: &Origin<'_>,
        (agents, memory): (&BTreeMap<Name, Agent>, &BTreeMap<Name, Namespace>),
        warnings: &mut Vec<Problem>,
    ) -> Result<Upstream, Problem> {
        let (source, upstream) = (origin.source, &name.get_ref().0);
        if &**upstream == "v1" || upstream.contains(['.', ':']) {
            let message = "an upstream's name has no `.` or `:`, and `v1` is the native API's";
            return Err(source.error(name.span(), message));
        }
        let usual = if self.command.is_some() { Kind::Mcp } else { Kind::Http };
        let (protocol, store) = self.kind.unwrap_or(usual).split();
        self.refuse_idle_keys(protocol, store.is_some(), source)?;
        let store = store.map(|kind| {
            let undo =
                (self.undo.take().is_some_and(Spanned::into_inner), self.undo_retention.take());
            Store::compile(kind, undo, std::mem::take(&mut self.collections), origin)
        });
        let store = store.transpose()?;
        let is_local = matches!(self.kind, Some(Kind::Local));
        let is_idle =
            self.openapi.is_some() || self.agent.is_some() || self.stream_timeout.is_some();
        let endpoint = match (self.url.take(), self.command.take()) {
            (None, None) if is_local && !is_idle => Endpoint::Local,
            _ if is_local => {
                let message =
                    "a `local` upstream takes only `tools`, `labels`, `mode` and `timeout`";
                return Err(source.error(name.span(), message));
            }
            (Some(url), None) => Endpoint::Remote(self.remote(url, protocol, origin)?),
            (None, Some(words)) => Endpoint::Command(self.command(words, origin)?),
            _ => {
                return Err(
                    source.error(name.span(), "an upstream has either a `url` or a `command`")
                );
            }
        };
        let callee = match (self.agent, self.remote_agent) {
            (Some(_), Some(remote)) => {
                return Err(source.error(remote.span(), "give `agent` or `remote_agent`, not both"));
            }
            (Some(agent), None) => Some(Callee::Local(origin.known(&agent, agents, "agents")?)),
            (None, remote) => remote.map(|agent| Callee::Remote(agent.into_inner().0)),
        };
        // An MCP tool may wait for a person, or work for minutes before it says anything.
        let usual_timeout =
            Duration::from_secs(if protocol == Protocol::Mcp || is_local { 300 } else { 60 });
        let timeout = self.timeout.map_or(usual_timeout, |period| period.0);
        let load = |file: Spanned<String>| {
            openapi::load(&origin.file(file.get_ref(), Source::read_exactly)?, upstream, warnings)
        };
        let mut tools = self.openapi.map(load).transpose()?.unwrap_or_default();
        let mut patterns: HashMap<_, Name> =
            tools.iter().map(|(name, tool)| (tool.route.pattern(), name.clone())).collect();
        for (name, mut file) in self.tools {
            if is_local {
                file.route_by_name(&name, source)?;
            }
            let tool = file.compile(
                upstream,
                (protocol, timeout),
                &name,
                tools.remove(name.get_ref().as_str()),
                memory,
                source,
            )?;
            if let Some(other) =
                patterns.insert(tool.route.pattern(), name.get_ref().as_str().into())
                && protocol == Protocol::Http
                && *other != **name.get_ref()
            {
                return Err(source.error(name.span(), format!("`{other}` has the same route")));
            }
            tools.insert(name.into_inner().into(), tool);
        }
        let methods =
            MCP_ACTIONS.into_iter().filter(|_| protocol == Protocol::Mcp && store.is_none());
        Ok(Upstream {
            protocol,
            endpoint,
            mode: self.mode,
            timeout,
            labels: self.labels.names(),
            callee,
            stream_timeout: self.stream_timeout.map_or(Duration::from_secs(300), |period| period.0),
            allow_encoded_slashes: self.allow_encoded_slashes.is_some_and(Spanned::into_inner),
            closed: !tools.is_empty() || store.is_some(),
            pinned: false,
            tools,
            methods: methods
                .map(|method| (method.into(), ToolConfig::of_method(upstream, method)))
                .collect(),
            store,
        })
    }

    fn refuse_idle_keys(
        &self,
        protocol: Protocol,
        is_store: bool,
        source: &Source,
    ) -> Result<(), Problem> {
        fn at<T>(key: &Option<Spanned<T>>) -> Option<std::ops::Range<usize>> {
            key.as_ref().map(Spanned::span)
        }
        let of_url = [
            &self.token_file,
            &self.token_env,
            &self.token_header,
            &self.token_username,
            &self.ca_file,
        ]
        .into_iter()
        .find_map(at)
        .or(at(&self.connect_timeout))
        .or(at(&self.oauth))
        .or(at(&self.remote_agent));
        let of_command = at(&self.env)
            .or(at(&self.cwd))
            .or(at(&self.shared))
            .or(at(&self.max_sessions))
            .or(at(&self.session_timeout));
        let of_store = at(&self.undo).or(at(&self.undo_retention)).or(self
            .collections
            .keys()
            .next()
            .map(Spanned::span));
        let of_tools = (self.tools.keys().next().map(Spanned::span))
            .or(at(&self.openapi))
            .or(at(&self.allow_encoded_slashes))
            .or(at(&self.agent))
            .or(at(&self.remote_agent));
        let needs = [
            (of_store, is_store, "the `kind` of a memory store"),
            (of_tools, !is_store, "tools, which a memory store has not"),
            (of_url, self.url.is_some(), "a `url`"),
            (of_command, self.command.is_some(), "a `command`"),
            (at(&self.command), protocol == Protocol::Mcp, "`kind = \"mcp\"`"),
            (
                at(&self.openapi).or(at(&self.allow_encoded_slashes)),
                protocol == Protocol::Http,
                "`kind = \"http\"`",
            ),
        ];
        let idle =
            needs.into_iter().find_map(|(span, met, need)| Some((span.filter(|_| !met)?, need)));
        idle.map_or(Ok(()), |(span, need)| {
            Err(source.error(span, format!("this key is for an upstream with {need}")))
        })
    }

    fn remote(
        &mut self,
        url: Spanned<WebUrl>,
        protocol: Protocol,
        origin: &Origin<'_>,
    ) -> Result<Remote, Problem> {
        let (source, span, WebUrl(url)) = (origin.source, url.span(), url.into_inner());
        if url.query().is_some() && protocol == Protocol::Http {
            return Err(
                source.error(span, "paths are added to this URL, so it may not have a query")
            );
        }
        let ca_file = origin.ca_file(self.ca_file.take(), &url)?;
        let secret = origin.secret(
            "token",
            self.token_file.take().map(Spanned::into_inner),
            self.token_env.take(),
        )?;
        let token = match (secret, self.oauth.take()) {
            (Some(_), Some(oauth)) => {
                return Err(source.error(oauth.span(), "give a token or `oauth`, not both"));
            }
            (None, Some(oauth)) => Some(TokenSource::OAuth(OAuth::compile(oauth, origin)?.into())),
            (secret, None) => secret.map(TokenSource::Secret),
        };
        Ok(Remote {
            url,
            credential: credential(
                token,
                self.token_header.take(),
                self.token_username.take(),
                source,
            )?,
            ca_file,
            connect_timeout: self
                .connect_timeout
                .as_ref()
                .map_or(Duration::from_secs(5), |period| period.get_ref().0),
        })
    }

    fn command(
        &mut self,
        words: Spanned<Vec<String>>,
        origin: &Origin<'_>,
    ) -> Result<Command, Problem> {
        let empty = origin.source.error(
            words.span(),
            r#"a command is a program and its arguments, as in ["server", "--flag"]"#,
        );
        let (cwd, env) =
            (self.cwd.take().map(Spanned::into_inner), self.env.take().map(Spanned::into_inner));
        let usual =
            Command::new(words.into_inner(), cwd, env.unwrap_or_default(), origin).ok_or(empty)?;
        Ok(Command {
            shared: self.shared.take().is_some_and(Spanned::into_inner),
            max_sessions: self
                .max_sessions
                .take()
                .map_or(usual.max_sessions, |most| most.get_ref().get().into()),
            session_timeout: self
                .session_timeout
                .take()
                .map_or(usual.session_timeout, |period| period.get_ref().0),
            ..usual
        })
    }
}

fn credential(
    token: Option<TokenSource>,
    header: Option<Spanned<String>>,
    username: Option<Spanned<String>>,
    source: &Source,
) -> Result<Option<Credential>, Problem> {
    let Some(token) = token else {
        return header.or(username).map_or(Ok(None), |given| {
            Err(source.error(given.span(), "this needs `token_file` or `token_env`"))
        });
    };
    let scheme = match (header, username) {
        (None, None) => Scheme::Bearer,
        (None, Some(username)) => Scheme::Basic { username: username.into_inner() },
        (Some(header), None) => Scheme::Header(
            (header.get_ref().trim().parse())
                .map_err(|_| source.error(header.span(), "this is not a header's name"))?,
        ),
        (Some(header), Some(_)) => {
            let message = "give `token_header` or `token_username`, not both";
            return Err(source.error(header.span(), message));
        }
    };
    Ok(Some(Credential { source: token, scheme }))
}
