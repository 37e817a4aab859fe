//! What an agent asks for and what it is told, whichever protocol carried it.

mod caller;
mod cost;
mod digest;
mod form;
mod kind;
mod multipart;
mod part;
mod provenance;
mod refusal;
mod select;
mod shape;
mod text;
mod verdict;
pub mod vocabulary;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

pub use caller::{Caller, Credential, Grant, Lifetime, Spent};
pub use cost::Cost;
pub use digest::{Numbers, canonical};
pub use kind::Kind;
pub use multipart::Unread;
pub use part::{Arguments, Part, Place, splice};
pub use provenance::{Author, Provenance};
pub use refusal::{ApprovalId, Code, Details, Executed, Refusal};
pub use shape::{Field, Shape, same_but_for_case};
pub use text::{Escaping, Pointer, Role, Step, Text, each_json_text, percent_encode};
pub use verdict::{Decision, Observed, RuleError, Verdict};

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

impl Call {
    /// The call's own, and those of its items in other namespaces.
    pub fn subjects(&self) -> impl Iterator<Item = Cow<'_, Subject>> {
        let (own, mut seen) = (&self.subject, Vec::new());
        let others = self.items.iter().filter(|item| item.resource.is_some());
        let others = others.map(|item| own.of_item(item)).filter(move |other| {
            let pair = (other.action.clone(), other.resource.clone());
            let is_new =
                (&pair.0, &pair.1) != (&own.action, &own.resource) && !seen.contains(&pair);
            seen.extend(is_new.then_some(pair));
            is_new
        });
        std::iter::once(Cow::Borrowed(own)).chain(others)
    }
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
        let tool = (self.resource.upstream())
            .and_then(|upstream| name.strip_prefix(upstream)?.strip_prefix('.'));
        let is_tool = matches!(self.action, Action::Tool(_));
        let own = if is_tool { &self.tool.judged } else { self.action.name() };
        name == self.action.name() || tool.is_some_and(|tool| tool == "*" || tool == own)
    }

    /// What one item of the call is judged as.
    pub fn of_item(&self, item: &Item) -> Cow<'_, Self> {
        let mut subject = Cow::Borrowed(self);
        if let Some((action, tool)) = item.judged_as.clone() {
            let own = subject.to_mut();
            (own.action, own.tool) = (action, tool);
        }
        if let Some(resource) = item.resource.as_ref().filter(|it| **it != self.resource) {
            subject.to_mut().resource = resource.clone();
        }
        subject
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Action {
    /// `<upstream>.<tool>`, or `<upstream>.*` on an open upstream.
    Tool(Name),
    Write,
    Read,
    Delete,
    /// A model changing what a system or a person wrote.
    Override,
    Receive,
    /// Opening a handle.
    Reveal,
    /// An MCP message that carries no data of its own, such as `initialize` or `tools/list`.
    Protocol,
}

impl Action {
    pub const ON_MEMORY: [Self; 3] = [Self::Write, Self::Read, Self::Delete];

    pub const FIXED: [Self; 7] = [
        Self::Write,
        Self::Read,
        Self::Delete,
        Self::Override,
        Self::Receive,
        Self::Reveal,
        Self::Protocol,
    ];

    /// Reads what `name` gives.
    pub fn named(name: &str) -> Option<Self> {
        let fixed = Self::FIXED.into_iter().find(|it| it.name() == name);
        fixed.or_else(|| name.contains('.').then(|| Self::Tool(name.into())))
    }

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
            Self::Override => "override",
            Self::Receive => "receive",
            Self::Reveal => "reveal",
            Self::Protocol => "protocol",
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Resource {
    Upstream(Name),
    /// A native namespace, or `<upstream>/<collection>`.
    Memory(Name),
}

impl Resource {
    /// The application that `POST /v1/reveal` answers. No upstream may have this name.
    pub const APPLICATION: &str = "v1";

    pub fn name(&self) -> &Name {
        let (Self::Upstream(name) | Self::Memory(name)) = self;
        name
    }

    /// The upstream that it is, or is in.
    pub fn upstream(&self) -> Option<&str> {
        match self {
            Self::Upstream(name) => Some(name),
            Self::Memory(name) => name.split_once('/').map(|(upstream, _)| upstream),
        }
    }

    pub fn entity_type(&self) -> &'static str {
        match self {
            Self::Upstream(_) => "Upstream",
            Self::Memory(_) => "Memory",
        }
    }

    /// Reads what `uid` gives.
    pub fn of_uid(uid: &str) -> Option<Self> {
        match uid.strip_suffix('"')?.split_once("::\"")? {
            ("Memory", name) => Some(Self::Memory(name.into())),
            (_, name) => Some(Self::Upstream(name.into())),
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

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    /// The keyed hash by which records name the item.
    pub memory_key: Option<String>,
    /// Set when the item may be in another namespace than its call.
    pub resource: Option<Resource>,
    pub parts: Vec<Part>,
    /// Some of the content could not be scanned.
    pub unscanned: bool,
    /// Where a stored item came from.
    pub provenance: Option<Arc<Provenance>>,
    /// Set when this item rides in a call to another action, as an answer to a question does.
    pub judged_as: Option<(Action, Tool)>,
    /// For a call that is replayed, the results that its record has of checks.
    pub checks: Option<Arc<BTreeMap<Name, Option<bool>>>>,
}

impl Item {
    pub fn of(part: Part) -> Self {
        Self { parts: vec![part], ..Self::default() }
    }

    /// The same item with other content.
    pub fn with_parts(&self, parts: Vec<Part>) -> Self {
        Self {
            parts,
            key: self.key.clone(),
            memory_key: self.memory_key.clone(),
            resource: self.resource.clone(),
            unscanned: self.unscanned,
            provenance: self.provenance.clone(),
            judged_as: self.judged_as.clone(),
            checks: None,
        }
    }

    pub fn arguments(&self) -> impl Iterator<Item = Arguments<'_>> {
        self.parts.iter().filter_map(Part::arguments)
    }
}
