//! What an agent asks for and what it is told, whichever protocol carried it.

mod caller;
mod cost;
mod digest;
mod form;
mod kind;
mod multipart;
mod part;
mod refusal;
mod select;
mod shape;
mod text;
mod verdict;
pub mod vocabulary;

use std::collections::BTreeSet;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use caller::{Caller, Credential, Grant, Lifetime, Spent};
pub use cost::Cost;
pub use digest::{Numbers, canonical};
pub use kind::Kind;
pub use multipart::Unread;
pub use part::{Arguments, Part, Place, splice};
pub use refusal::{ApprovalId, Code, Details, Executed, Refusal};
pub use shape::{Field, Shape, same_but_for_case};
pub use text::{Escaping, Pointer, Role, Step, Text, each_json_text, percent_encode};
pub use verdict::{Decision, Observed, RuleError, Verdict};

use crate::clock::Time;

/// A name from the config or the policies. It is never an agent's text, so it may be recorded.
pub type Name = Arc<str>;

/// Whether a name is safe in a URL, a Cedar literal, a header and a metric's label.
pub fn is_name(name: &str) -> bool {
    name.len() <= 128
        && name.starts_with(|c: char| c.is_ascii_alphanumeric() || c == '_')
        && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-.:".contains(c))
}

/// A mark that a session or a memory item carries, such as `untrusted`.
pub type Label = Name;

/// One request of an agent. All of its items stand or fall under one verdict.
#[derive(Debug)]
pub struct Call {
    pub subject: Subject,
    pub items: Vec<Item>,
    /// Set when the adapter could not read the request in exactly one way. Such a call is denied
    /// without asking the policies.
    pub flaw: Option<Refusal>,
}

/// Who wants to do what to which resource.
#[derive(Clone, Debug)]
pub struct Subject {
    pub caller: Arc<Caller>,
    pub action: Action,
    pub resource: Resource,
    pub tool: Tool,
    pub mode: Mode,
}

impl Subject {
    /// Whether `name` is this action, as limits, scopes and suspensions write it: `write`,
    /// `pay.refund`, or `pay.*` for all of an upstream. On an open MCP upstream, `web.search` is
    /// its tool `search`.
    pub fn is(&self, name: &str) -> bool {
        let tool = match &self.resource {
            Resource::Upstream(upstream) => {
                name.strip_prefix(&**upstream).and_then(|rest| rest.strip_prefix('.'))
            }
            Resource::Memory(_) => None,
        };
        let is_tool = matches!(self.action, Action::Tool(_));
        name == self.action.name()
            || tool.is_some_and(|tool| tool == "*" || (is_tool && tool == &*self.tool.judged))
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// `<upstream>.<tool>`, or `<upstream>.*` on an open upstream.
    Tool(Name),
    Write,
    Read,
    Delete,
    Receive,
    /// Opening a handle.
    Reveal,
    /// An MCP message that carries no data of its own, such as `initialize` or `tools/list`.
    Protocol,
}

impl Action {
    /// What needs none is restricted only by `forbid`s, and cannot wait for an approval.
    pub fn needs_permit(&self) -> bool {
        !matches!(self, Self::Receive | Self::Protocol)
    }

    pub fn name(&self) -> &str {
        match self {
            Self::Tool(name) => name,
            Self::Write => "write",
            Self::Read => "read",
            Self::Delete => "delete",
            Self::Receive => "receive",
            Self::Reveal => "reveal",
            Self::Protocol => "protocol",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Upstream(Name),
    Memory(Name),
}

impl Resource {
    /// The application that `POST /v1/reveal` answers. No upstream may have this name.
    pub const APPLICATION: &str = "v1";

    pub fn name(&self) -> &Name {
        let (Self::Upstream(name) | Self::Memory(name)) = self;
        name
    }

    pub fn entity_type(&self) -> &'static str {
        match self {
            Self::Upstream(_) => "Upstream",
            Self::Memory(_) => "Memory",
        }
    }

    /// As a policy writes it: `Upstream::"pay"`.
    pub fn uid(&self) -> String {
        [self.entity_type(), "::\"", self.name(), "\""].concat()
    }
}

/// A tool's name for rules, and the form of it that is fit to record.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Tool {
    /// On an open upstream this holds the request's path, which is content.
    pub judged: Arc<str>,
    pub recorded: Name,
}

impl Tool {
    pub fn named(name: Name) -> Self {
        Self { judged: name.clone(), recorded: name }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
}

impl Mode {
    /// An agent's or an upstream's own mode overrides the gateway's. If both have one, enforcing wins.
    pub fn overridden(self, agent: Option<Self>, upstream: Option<Self>) -> Self {
        match (agent, upstream) {
            (None, None) => self,
            (Some(Self::Enforce), _) | (_, Some(Self::Enforce)) => Self::Enforce,
            _ => Self::Shadow,
        }
    }
}

/// The unit that rules judge: a tool's arguments, one memory item, or one piece of a reply.
#[derive(Clone, Debug, Default)]
pub struct Item {
    /// The memory key.
    pub key: Option<String>,
    pub parts: Vec<Part>,
    /// Some of the content could not be scanned.
    pub unscanned: bool,
    /// Where a stored item came from.
    pub provenance: Option<Provenance>,
    /// Set when this item rides in a call to another action, as an answer to a question does.
    pub judged_as: Option<(Action, Tool)>,
}

impl Item {
    pub fn of(part: Part) -> Self {
        Self { parts: vec![part], ..Self::default() }
    }

    /// The same item with other content.
    pub fn with_parts(&self, parts: Vec<Part>) -> Self {
        let Self { key, unscanned, provenance, judged_as, .. } = self;
        let (key, provenance, judged_as) = (key.clone(), provenance.clone(), judged_as.clone());
        Self { parts, key, unscanned: *unscanned, provenance, judged_as }
    }

    pub fn arguments(&self) -> impl Iterator<Item = Arguments<'_>> {
        self.parts.iter().filter_map(Part::arguments)
    }
}

/// The origin of one version of a memory item. The gateway assigns all of it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Provenance {
    pub writer: Name,
    pub author: Author,
    pub session: String,
    pub labels: BTreeSet<Label>,
    pub written_at: Time,
    /// The id of the decision record that let the write through.
    pub record: String,
    pub policy_version: Name,
    pub parent_span: Option<String>,
    pub content_hash: String,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Author {
    #[default]
    Model,
    System,
    Human,
}

impl Author {
    pub const ALL: [Self; 3] = [Self::Model, Self::System, Self::Human];

    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::System => "system",
            Self::Human => "human",
        }
    }
}
