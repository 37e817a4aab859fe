//! One JSON-RPC message, kept as it came. It is changed only by splicing.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;

use crate::call::{Code, Refusal, same_but_for_case};
use crate::json::{Document, Rules, Scaled, Type, Value};

pub const VERSION_KEY: &str = "io.modelcontextprotocol/protocolVersion";
/// The longest id, method or tool name. These are kept while a call is under way.
pub(super) const LONGEST_NAME: usize = 256;

const ENVELOPE: [&str; 6] = ["jsonrpc", "id", "method", "params", "result", "error"];
/// The members of `params` and `result` that the gateway acts on.
const ACTED_ON: [&str; 10] = [
    "name",
    "arguments",
    "uri",
    "_meta",
    "task",
    "tasks",
    "taskId",
    "tools",
    "inputRequests",
    "inputResponses",
];

#[derive(Debug)]
pub(super) struct Message {
    raw: Bytes,
    document: Document,
    pub rules: Rules,
}

/// Bytes to put in place of a span of a message.
pub(super) type Edit = (Range<usize>, Bytes);

impl Message {
    /// Reads JSON. [`Self::check`] says whether it is JSON-RPC.
    pub fn parse(raw: Bytes, rules: Rules) -> Result<Self, Refusal> {
        let text = ByteString::try_from(raw.clone())
            .map_err(|_| Refusal::new(Code::Malformed, "the message is not UTF-8"))?;
        Ok(Self { document: Document::parse(text, rules)?, raw, rules })
    }

    pub fn check(&self) -> Result<(), Refusal> {
        let root = self.root();
        let [id, method, params, result, error] =
            ["id", "method", "params", "result", "error"].map(|key| root.get(key));
        let lookalike = |object: Value<'_>, known: &[&str]| {
            let mut keys = object.members().filter_map(|(key, _)| key.as_str());
            keys.any(|key| {
                known.iter().any(|known| *known != key && same_but_for_case(known, &key))
            })
        };
        let reason = if root.ty() == Type::Array {
            "a batch is not judged; send one message at a time"
        } else if self.text(&["jsonrpc"]).as_deref() != Some("2.0") {
            r#"a message is an object with "jsonrpc": "2.0""#
        } else if [method, result, error].iter().flatten().count() != 1 {
            "a message has exactly one of `method`, `result` and `error`"
        } else if method
            .is_some_and(|method| method.ty() != Type::String || method.raw().len() > LONGEST_NAME)
        {
            "`method` must be a string of at most 256 bytes"
        } else if id.map_or(result.is_some(), |id| {
            self.id().is_none() && (error.is_none() || id.ty() != Type::Null)
        }) {
            "`id` must be a number, or a string of at most 256 bytes"
        } else if params.is_some_and(|params| !matches!(params.ty(), Type::Object | Type::Null)) {
            "`params` must be an object"
        } else if lookalike(root, &ENVELOPE)
            || params.or(result).is_some_and(|inner| lookalike(inner, &ACTED_ON))
        {
            "a member of the message is given in another letter case"
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::Ambiguous, reason))
    }

    pub fn raw(&self) -> &Bytes {
        &self.raw
    }

    pub fn root(&self) -> Value<'_> {
        self.document.root()
    }

    pub fn at(&self, path: &[&str]) -> Option<Value<'_>> {
        path.iter().try_fold(self.root(), |value, key| value.get(key))
    }

    pub fn text(&self, path: &[&str]) -> Option<Cow<'_, str>> {
        self.at(path)?.as_str()
    }

    pub fn id(&self) -> Option<Value<'_>> {
        self.at(&["id"]).filter(|id| {
            matches!(id.ty(), Type::Number | Type::String) && id.raw().len() <= LONGEST_NAME
        })
    }

    pub fn method(&self) -> Option<Cow<'_, str>> {
        self.text(&["method"])
    }

    /// Whether it is of a revision without sessions, 2026-07-28 or later.
    pub fn is_modern(&self) -> bool {
        self.at(&["params", "_meta", VERSION_KEY]).is_some()
    }

    /// Of a message without a session, what another must have in its `_meta` to be of the same client.
    pub fn own_meta(&self) -> Option<serde_json::Value> {
        let members = self.at(&["params", "_meta"]).filter(|_| self.is_modern())?.members();
        let each = members.filter_map(|(key, value)| {
            let key = key.as_str().filter(|key| key.starts_with("io.modelcontextprotocol/"))?;
            Some((key.into_owned(), serde_json::from_str::<serde_json::Value>(value.raw()).ok()?))
        });
        Some(each.collect())
    }

    /// Applies edits, and reads the result afresh. Gives whether there were any.
    pub fn apply(&mut self, edits: Vec<Edit>) -> Result<bool, Refusal> {
        if edits.is_empty() {
            return Ok(false);
        }
        *self = Self::parse(splice(&self.raw, edits), self.rules)?;
        Ok(true)
    }
}

/// The edits must not overlap.
pub(super) fn splice(raw: &Bytes, mut edits: Vec<Edit>) -> Bytes {
    edits.sort_by_key(|(span, _)| span.start);
    crate::call::splice(raw, edits)
}

/// The edit that leaves only `kept` in an array, unless that is all of it.
pub(super) fn keep_only(array: Value<'_>, kept: &[Value<'_>]) -> Option<Edit> {
    let elements: Vec<_> = kept.iter().map(|element| element.raw()).collect();
    (kept.len() < array.elements().count())
        .then(|| (array.span(), format!("[{}]", elements.join(",")).into()))
}

/// An id or a progress token, the same however it is spelt.
pub(super) fn key(id: Value<'_>) -> String {
    let whole = || Some(Scaled::parse(id.raw(), 0)?.exact()?.to_string());
    id.as_str()
        .map(|text| format!("\"{text}"))
        .or_else(whole)
        .unwrap_or_else(|| id.raw().to_owned())
}
