//! Cuts a message into the parts that are judged.
//!
//! Everything is content, unknown members too, except what the protocol needs back unchanged:
//! redacting a cursor or a progress token would break the conversation.

use std::ops::Range;

use super::message::{Edit, Message};
use crate::call::{Code, Item, Part, Refusal};
use crate::json::{Type, Value};

const MAX_PARTS: usize = 10_000;

/// Strings and numbers that only the peers' software reads.
const TOKENS: [&str; 14] = [
    "cursor",
    "nextCursor",
    "requestState",
    "progressToken",
    "requestId",
    "taskId",
    "elicitationId",
    "protocolVersion",
    "resultType",
    "cacheScope",
    "ttlMs",
    "traceparent",
    "tracestate",
    "baggage",
];
/// What the peers say of themselves.
const GREETINGS: [&str; 4] = ["capabilities", "clientInfo", "serverInfo", "supportedVersions"];
/// The keys of `_meta`, under MCP's own prefix, that hold the same sorts of thing.
const RESERVED: [&str; 7] = [
    "protocolVersion",
    "clientCapabilities",
    "clientInfo",
    "serverInfo",
    "logLevel",
    "subscriptionId",
    "related-task",
];
/// The members within which images, audio and other binary data may stand.
const HOLDERS: [&str; 7] =
    ["content", "contents", "messages", "resource", "result", "params", "inputRequests"];

/// Where each part of an item came from. A part that was a member has been wrapped in braces.
#[derive(Debug, Default)]
pub(super) struct Spans(Vec<(Range<usize>, bool)>);

pub(super) struct Cutter<'a> {
    message: &'a Message,
    item: Item,
    spans: Spans,
}

/// Which members of an object rules and checks see as arguments.
#[derive(Clone, Copy)]
pub(super) enum Fields {
    None,
    All,
    /// Those within this member.
    In(&'static str),
}

impl<'a> Cutter<'a> {
    pub fn new(message: &'a Message) -> Self {
        Self { message, item: Item::default(), spans: Spans::default() }
    }

    /// All of a message. The members in `left` are the caller's to deal with.
    pub fn whole(
        message: &'a Message,
        fields: Fields,
        left: &[&str],
    ) -> Result<(Item, Spans), Refusal> {
        let mut cutter = Self::new(message);
        for (key, value) in message.root().members() {
            match key.as_str().as_deref() {
                Some("jsonrpc" | "id" | "method") => {}
                Some("params" | "result") if value.ty() == Type::Object => {
                    cutter.object(value, fields, left)?
                }
                _ => cutter.member(key, value, false)?,
            }
        }
        Ok(cutter.finish())
    }

    /// A question or an answer that rides in another message.
    pub fn value(&mut self, value: Value<'_>, fields: Fields) -> Result<(), Refusal> {
        if value.ty() == Type::Object {
            self.object(value, fields, &[])
        } else {
            self.push(value.span(), false, false)
        }
    }

    /// The members of a `params` or a `result`.
    fn object(&mut self, object: Value<'_>, fields: Fields, left: &[&str]) -> Result<(), Refusal> {
        for (key, value) in object.members() {
            let (name, ty) = (key.as_str().unwrap_or_default(), value.ty());
            let token = TOKENS.contains(&&*name) && !matches!(ty, Type::Object | Type::Array);
            match (&*name, fields) {
                (name, _) if token || left.contains(&name) || GREETINGS.contains(&name) => {}
                (name, _)
                    if name
                        .strip_prefix("io.modelcontextprotocol/")
                        .is_some_and(|key| RESERVED.contains(&key)) => {}
                // A task's status holds its result.
                ("result", Fields::In("structuredContent")) if ty == Type::Object => {
                    self.object(value, fields, &[])?
                }
                ("_meta", _) if ty == Type::Object => self.object(value, Fields::None, &[])?,
                (name, Fields::In(holder)) if name == holder => {
                    self.push(value.span(), false, true)?
                }
                _ => self.member(key, value, matches!(fields, Fields::All))?,
            }
        }
        Ok(())
    }

    fn member(&mut self, key: Value<'_>, value: Value<'_>, is_field: bool) -> Result<(), Refusal> {
        match holds_binary(key, value) {
            true => self.around_binary(value, key.as_str().as_deref() == Some("inputRequests")),
            false => self.push(key.span().start..value.span().end, true, is_field),
        }
    }

    /// Base64 is passed over, since a chance match in it would be redacted and spoil the file.
    fn around_binary(&mut self, holder: Value<'_>, is_map: bool) -> Result<(), Refusal> {
        if holder.ty() == Type::String {
            return self.push(holder.span(), false, false);
        }
        holder.elements().try_for_each(|element| self.around_binary(element, false))?;
        holder.members().try_for_each(|(key, value)| {
            self.item.unscanned |= is_binary(holder, key, value);
            match is_binary(holder, key, value) {
                true => Ok(()),
                false if is_map => self.around_binary(value, false),
                false => self.member(key, value, false),
            }
        })
    }

    fn push(&mut self, span: Range<usize>, wrapped: bool, is_field: bool) -> Result<(), Refusal> {
        if self.item.parts.len() == MAX_PARTS {
            return Err(Refusal::new(
                Code::TooLarge,
                format!("the message has more than {MAX_PARTS} parts"),
            ));
        }
        let raw = self.message.raw().slice(span.clone());
        let part = Part::json(
            if wrapped { [b"{", &raw[..], b"}"].concat().into() } else { raw },
            self.message.rules,
        )?;
        self.item.parts.push(if is_field { part } else { part.in_envelope() });
        self.spans.0.push((span, wrapped));
        Ok(())
    }

    pub fn finish(self) -> (Item, Spans) {
        (self.item, self.spans)
    }
}

impl Spans {
    /// What turns the message into one that holds `sanitized` in place of the item.
    pub fn edits(&self, sanitized: &Item) -> Vec<Edit> {
        let edit = |((span, wrapped), part): (&(Range<usize>, bool), &Part)| {
            let braces = usize::from(*wrapped);
            (span.clone(), part.raw().slice(braces..part.raw().len() - braces))
        };
        self.0.iter().zip(&sanitized.parts).map(edit).collect()
    }
}

fn holds_binary(key: Value<'_>, value: Value<'_>) -> bool {
    fn within(holder: Value<'_>) -> bool {
        holder.elements().any(within)
            || holder
                .members()
                .any(|(key, value)| is_binary(holder, key, value) || holds_binary(key, value))
    }
    match key.as_str().as_deref() {
        Some("inputRequests") => value.members().any(|(_, request)| within(request)),
        name => name.is_some_and(|name| HOLDERS.contains(&name)) && within(value),
    }
}

fn is_binary(block: Value<'_>, key: Value<'_>, value: Value<'_>) -> bool {
    let typed =
        || matches!(block.get("type").and_then(Value::as_str).as_deref(), Some("image" | "audio"));
    let base64 = || {
        value.raw().bytes().all(|byte| byte.is_ascii_alphanumeric() || b"+/=\\\"".contains(&byte))
    };
    let labelled = match key.raw() {
        r#""data""# => typed(),
        r#""blob""# => block.get("uri").is_some(),
        _ => false,
    };
    labelled && value.ty() == Type::String && base64()
}
