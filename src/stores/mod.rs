//! Outside memory stores. An adapter maps a store's wire forms onto reads, writes and deletes of
//! items, and does no I/O. The [`Register`] keeps the items' provenance.

mod chroma;
mod fields;
mod graph;
mod langgraph;
mod plan;
mod qdrant;
mod register;
mod row;

use std::collections::BTreeMap;

use http::Method;
use serde_json::Value as Json;
use serde_json::value::RawValue;

pub use fields::{Fields, Print};
pub use graph::is_memory_server;
pub use plan::{Edit, Plan, Select, When};
pub use register::{Draft, Gate, Known, Register, State, Undo};
pub use row::{Row, cut_out};

use crate::call::{Code, Refusal};
use crate::config::StoreKind;
use crate::json::Value;

/// Of the items that the gateway asks for at once.
pub const PAGE: usize = 200;

pub trait Adapter: Sync {
    fn plan(&self, request: &Request<'_>) -> Result<Plan, Refusal>;

    /// The items in a reply. `None` if it is not of that form.
    fn rows<'a>(&self, form: Form, reply: Value<'a>) -> Option<Vec<Row<'a>>>;

    /// The requests that read these items, with their vectors or without.
    fn fetch(&self, collection: &Collection, wanted: Wanted<'_>, vectors: bool) -> Vec<Errand>;

    /// The requests that leave these items exactly so.
    fn put_back(&self, collection: &Collection, items: &[Placing<'_>]) -> Vec<Errand>;

    /// Whether an item's value is several pieces, each under its name.
    fn has_pieces(&self) -> bool {
        false
    }

    /// Where the page after this one starts.
    fn next(&self, _reply: Value<'_>, rows: usize, start: &Json) -> Option<Json> {
        (rows == PAGE).then(|| (start.as_u64().unwrap_or(0) + PAGE as u64).into())
    }

    /// The request that lists the collections, unless one read covers them all.
    fn catalogue(&self, _database: Option<&str>) -> Option<Errand> {
        None
    }

    /// Those in the reply to that request, or to a collection's `look_up`.
    fn collections(&self, _reply: &Json) -> Option<Vec<Collection>> {
        None
    }

    /// What must be in a write's query.
    fn write_query(&self, _given: Option<&str>) -> Option<String> {
        None
    }

    /// Whether it loses writes that overlap.
    fn is_serial(&self) -> bool {
        false
    }
}

/// For MCP, `method` is the tool's name and `body` its arguments.
pub struct Request<'a> {
    pub method: &'a str,
    /// The path's segments, percent-encoded.
    pub steps: &'a [&'a str],
    pub query: &'a str,
    pub body: Option<Value<'a>>,
}

#[derive(Clone, Debug, Default, serde::Serialize, serde::Deserialize)]
pub struct Collection {
    /// As rules know it. `None` is all of them.
    pub name: Option<String>,
    /// What its items are registered under.
    pub id: String,
    /// Where its routes are.
    pub path: String,
}

/// How a reply holds items.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Form {
    One,
    List,
    /// A list for each query.
    Lists,
    Groups,
}

#[derive(Clone, Copy, Debug)]
pub enum Wanted<'a> {
    /// At most [`PAGE`] of them.
    Keys(&'a [&'a str]),
    /// A filter, or null for all; and where the page starts, or null.
    Matching(&'a Json, &'a Json),
}

/// What an item is to be. The values are JSON as [`Row::json`] gives it, and `None` is absent.
#[derive(Clone, Copy, Debug)]
pub struct Placing<'a> {
    pub key: &'a str,
    pub value: Option<&'a str>,
    pub vector: Option<&'a str>,
    /// What the store has now.
    pub present: Option<&'a str>,
}

/// A request of the gateway's own. For MCP, `path` is a tool's name.
#[derive(Debug)]
pub struct Errand {
    pub method: Method,
    pub path: String,
    pub query: Option<String>,
    /// JSON.
    pub body: String,
    pub form: Form,
}

impl Errand {
    fn get(path: String) -> Self {
        Self { method: Method::GET, path, query: None, body: String::new(), form: Form::One }
    }

    fn post(path: String, body: impl ToString) -> Self {
        Self { method: Method::POST, path, query: None, body: body.to_string(), form: Form::List }
    }
}

/// A JSON list of texts that are JSON already, so that no number in them is encoded again.
fn joined(elements: impl Iterator<Item = impl Into<String>>) -> String {
    format!("[{}]", elements.map(Into::into).collect::<Vec<_>>().join(","))
}

/// The members of a JSON object, each as it is written. Anything else has none.
fn members_of(json: &str) -> BTreeMap<String, &RawValue> {
    serde_json::from_str(json).unwrap_or_default()
}

pub fn adapter(kind: StoreKind) -> &'static dyn Adapter {
    match kind {
        StoreKind::Chroma => &chroma::Chroma,
        StoreKind::LangGraph => &langgraph::LangGraph,
        StoreKind::Qdrant => &qdrant::Qdrant,
        StoreKind::McpMemory => &graph::Graph,
    }
}

fn unknown_route() -> Refusal {
    Refusal::new(
        Code::UnknownTool,
        "the gateway does not know what this does to the store's items, so it is refused",
    )
}

fn malformed(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::InvalidArguments, reason)
}

fn decode(step: &str) -> String {
    percent_encoding::percent_decode_str(step).decode_utf8_lossy().into_owned()
}

fn encode(name: &str) -> String {
    percent_encoding::utf8_percent_encode(name, percent_encoding::NON_ALPHANUMERIC).to_string()
}
