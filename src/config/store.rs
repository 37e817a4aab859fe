//! An upstream that is a memory store.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::memory::NamespaceFile;
use super::value::Period;
use super::{Namespace, Origin, Protocol};
use crate::call::Name;
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Store {
    pub kind: StoreKind,
    /// How long earlier values are kept, if they are.
    pub undo: Option<Duration>,
    pub collections: BTreeMap<Name, Namespace>,
    pub others: Namespace,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StoreKind {
    Chroma,
    LangGraph,
    Qdrant,
    McpMemory,
}

/// An upstream's `kind`.
#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub(super) enum Kind {
    Http,
    Mcp,
    Local,
    Chroma,
    Langgraph,
    Qdrant,
    McpMemory,
}

pub(super) type Collections = BTreeMap<Spanned<String>, NamespaceFile>;

impl Kind {
    pub fn split(self) -> (Protocol, Option<StoreKind>) {
        match self {
            Self::Http | Self::Local => (Protocol::Http, None),
            Self::Mcp => (Protocol::Mcp, None),
            Self::Chroma => (Protocol::Http, Some(StoreKind::Chroma)),
            Self::Langgraph => (Protocol::Http, Some(StoreKind::LangGraph)),
            Self::Qdrant => (Protocol::Http, Some(StoreKind::Qdrant)),
            Self::McpMemory => (Protocol::Mcp, Some(StoreKind::McpMemory)),
        }
    }
}

impl Store {
    /// Stands for every collection that has no name of its own in the config or the policies.
    pub const OTHERS: &str = "*";
    /// The one collection of the MCP memory server.
    pub const GRAPH: &str = "graph";

    pub fn collection(&self, name: &str) -> &Namespace {
        self.collections.get(name).unwrap_or(&self.others)
    }

    pub(super) fn compile(
        kind: StoreKind,
        (undo, retention): (bool, Option<Spanned<Period>>),
        files: Collections,
        origin: &Origin<'_>,
    ) -> Result<Self, Problem> {
        if let Some(retention) = retention.as_ref().filter(|_| !undo) {
            return Err(origin.source.error(retention.span(), "this needs `undo = true`"));
        }
        let mut collections = BTreeMap::new();
        for (name, file) in files {
            let given = name.get_ref().trim();
            if let Err(message) = kind.check_collection(given) {
                return Err(origin.source.error(name.span(), message));
            }
            collections.insert(given.into(), file.compile(name.span(), false, origin)?);
        }
        let week = Duration::from_secs(7 * 24 * 3600);
        Ok(Self {
            kind,
            undo: undo.then(|| retention.map_or(week, |period| period.get_ref().0)),
            others: collections.remove(Self::OTHERS).unwrap_or_else(Namespace::of_collection),
            collections,
        })
    }
}

impl StoreKind {
    pub fn check_collection(self, name: &str) -> Result<(), &'static str> {
        match name {
            Store::OTHERS => Ok(()),
            _ if self == Self::McpMemory && name != Store::GRAPH => {
                Err("the MCP memory server has one collection, `graph`")
            }
            _ if name.is_empty() || name.contains(['*', '"', '\\']) => {
                Err("a collection is named in full, without `*`, quotes or `\\`")
            }
            _ => Ok(()),
        }
    }
}
