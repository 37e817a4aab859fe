//! Who may call, and who vouches for them: `[agents.*]`, `[operators.*]` and `[peers.*]`.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;

use serde::{Deserialize, Serialize};
use toml::Spanned;

use super::value::{Identifier, List};
use super::{Origin, Secret};
use crate::call::{Author, Label, Mode, Name};
use crate::source::Problem;

/// Whoever holds the data folder's admin token.
pub const FIRST_OPERATOR: &str = "admin";

#[derive(Clone, Debug, Default)]
pub struct Agent {
    pub token: Option<Secret>,
    pub spiffe_id: Option<String>,
    pub groups: BTreeSet<Name>,
    pub sessions: Sessions,
    /// It is trusted to name the end user that it acts for.
    pub asserts_user: bool,
    pub author: Author,
    /// Every session of its has these.
    pub labels: BTreeSet<Label>,
    pub mode: Option<Mode>,
}

/// Who names an agent's sessions.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Sessions {
    #[default]
    Named,
    Token,
    Standing,
}

#[derive(Clone, Debug)]
pub struct Operator {
    pub token: Option<Secret>,
    pub role: Role,
    /// For `@approval("group")`.
    pub groups: BTreeSet<Name>,
}

/// Each may do all that those before it may.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Role {
    Viewer,
    Approver,
    Admin,
}

impl Role {
    pub fn name(self) -> &'static str {
        match self {
            Self::Viewer => "viewer",
            Self::Approver => "approver",
            Self::Admin => "admin",
        }
    }
}

/// Another gateway, whose word on a hop is taken.
#[derive(Clone, Debug)]
pub struct Peer {
    pub keys: PeerKeys,
    /// Those that it may name as the caller.
    pub agents: BTreeSet<Name>,
}

#[derive(Clone, Debug)]
pub enum PeerKeys {
    Given(String),
    File(PathBuf),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct AgentFile {
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
    spiffe_id: Option<Spanned<String>>,
    #[serde(default)]
    groups: List<Identifier>,
    #[serde(default)]
    sessions: Sessions,
    #[serde(default)]
    asserts_user: bool,
    author: Option<Spanned<Author>>,
    #[serde(default)]
    labels: List<Identifier>,
    mode: Option<Mode>,
}

impl AgentFile {
    /// `taken` are the SPIFFE ids so far, or `None` if no client certificates are asked for.
    pub fn compile(
        self,
        origin: &Origin<'_>,
        taken: Option<&mut BTreeSet<String>>,
    ) -> Result<Agent, Problem> {
        let spiffe_id = self.spiffe_id.map(|given| {
            let id = given.get_ref().trim().to_owned();
            let message = match taken.map(|taken| taken.insert(id.clone())) {
                _ if !id.starts_with("spiffe://") => "a SPIFFE id starts with spiffe://",
                None => "this needs `client_ca_file` in [tls]",
                Some(false) => "another agent has this SPIFFE id",
                Some(true) => return Ok(id),
            };
            Err(origin.source.error(given.span(), message))
        });
        if let Some(author) = self.author.as_ref().filter(|it| *it.get_ref() == Author::Human) {
            let message = "an agent is `model` or `system`; a write is `human` once it is approved";
            return Err(origin.source.error(author.span(), message));
        }
        Ok(Agent {
            author: self.author.map(Spanned::into_inner).unwrap_or_default(),
            labels: self.labels.names(),
            token: origin.secret("token", self.token_file, self.token_env)?,
            spiffe_id: spiffe_id.transpose()?,
            groups: self.groups.names(),
            sessions: self.sessions,
            asserts_user: self.asserts_user,
            mode: self.mode,
        })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct OperatorFile {
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
    role: Role,
    #[serde(default)]
    groups: List<Identifier>,
}

impl OperatorFile {
    pub fn compile(
        self,
        name: &Spanned<Identifier>,
        origin: &Origin<'_>,
    ) -> Result<Operator, Problem> {
        let message = if &*name.get_ref().0 == FIRST_OPERATOR || name.get_ref().0.contains(':') {
            "an operator's name has no `:`, and `admin` is that of the data folder's admin.token"
        } else if self.role == Role::Viewer && !self.groups.0.is_empty() {
            "`groups` are for approving, which a viewer may not do"
        } else {
            let token = origin.secret("token", self.token_file, self.token_env)?;
            return Ok(Operator { token, role: self.role, groups: self.groups.names() });
        };
        Err(origin.source.error(name.span(), message))
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct PeerFile {
    key: Option<String>,
    key_file: Option<String>,
    agents: Spanned<List<Identifier>>,
}

impl PeerFile {
    pub fn compile(
        self,
        name: &Spanned<Identifier>,
        agents: &BTreeMap<Name, Agent>,
        origin: &Origin<'_>,
    ) -> Result<Peer, Problem> {
        let keys = match (self.key, self.key_file) {
            (Some(key), None) => PeerKeys::Given(key),
            (None, Some(file)) => PeerKeys::File(origin.path(&file)),
            _ => {
                let problem = origin.source.error(name.span(), "a peer has `key` or `key_file`");
                return Err(problem.help("`aegis chain key` prints the key of a gateway"));
            }
        };
        let span = self.agents.span();
        let known = |agent| origin.known(&Spanned::new(span.clone(), agent), agents, "agents");
        let agents = self.agents.into_inner().0.into_iter().map(known).collect::<Result<_, _>>()?;
        Ok(Peer { keys, agents })
    }
}
