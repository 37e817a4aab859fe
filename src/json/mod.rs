//! A JSON reader that keeps the position of every value.
//!
//! The gateway forwards the bytes that it was given and edits them only by splicing, so it needs
//! spans, which serde does not give. The reader also refuses a repeated key: two parsers can
//! disagree on which one counts.

#[cfg(any(test, feature = "unstable"))]
pub mod fuzz;
mod number;
mod parse;
mod string;

use std::borrow::Cow;
use std::ops::Range;

use bytestring::ByteString;

pub use number::Scaled;
pub use string::{escape_all, next_char, unescape};

/// What the reader accepts.
#[derive(Clone, Copy, Debug)]
pub struct Rules {
    pub max_depth: usize,
    /// Take repeated keys, and the `NaN` and `Infinity` that Python writes.
    pub lenient: bool,
    /// Take any number of values, one after another.
    pub sequence: bool,
}

impl Rules {
    /// For input that will be judged and passed on.
    pub fn strict(max_depth: usize) -> Self {
        Self { max_depth, lenient: false, sequence: false }
    }

    /// For text that is only scanned, where every copy of a key is scanned alike.
    pub fn lenient(max_depth: usize) -> Self {
        Self { max_depth, lenient: true, sequence: false }
    }
}

/// Why a text was not read. It gives positions and never quotes the text.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    #[error("invalid JSON at byte {0}")]
    Syntax(usize),
    #[error("the JSON key at byte {0} is repeated in its object")]
    RepeatedKey(usize),
    #[error("JSON is nested deeper than {0} levels")]
    TooDeep(usize),
}

/// A parsed text. Values are listed in the order they start, each container before its contents.
#[derive(Clone, Debug)]
pub struct Document<T = ByteString> {
    text: T,
    nodes: Vec<Node>,
}

#[derive(Clone, Copy, Debug, Default)]
struct Node {
    start: u32,
    end: u32,
    /// For a container, how many nodes it holds. For a string, 1 if it has an escape.
    extra: u32,
}

impl<T: AsRef<str>> Document<T> {
    /// Parses one value. A leading BOM is passed over.
    pub fn parse(text: T, rules: Rules) -> Result<Self, Error> {
        let nodes = parse::parse(text.as_ref(), rules)?;
        Ok(Self { text, nodes })
    }

    pub fn root(&self) -> Value<'_> {
        self.roots().next().unwrap_or(Value { text: "", nodes: &[] })
    }

    /// The values of a sequence.
    pub fn roots(&self) -> impl Iterator<Item = Value<'_>> {
        siblings(self.text.as_ref(), &self.nodes)
    }
}

/// Whether a text opens as an object or an array does.
pub fn opens_container(text: &str) -> bool {
    let text = text.strip_prefix('\u{FEFF}').unwrap_or(text);
    matches!(text.as_bytes().trim_ascii_start(), [b'{' | b'[', ..])
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Type {
    Null,
    Boolean,
    Number,
    String,
    Array,
    Object,
}

impl Type {
    pub fn name(self) -> &'static str {
        match self {
            Self::Null => "null",
            Self::Boolean => "boolean",
            Self::Number => "number",
            Self::String => "string",
            Self::Array => "array",
            Self::Object => "object",
        }
    }
}

/// One value of a [`Document`].
#[derive(Clone, Copy, Debug)]
pub struct Value<'a> {
    text: &'a str,
    /// This value's node, followed by those of all that it holds.
    nodes: &'a [Node],
}

impl<'a> Value<'a> {
    pub fn span(self) -> Range<usize> {
        let node = self.node();
        node.start as usize..node.end as usize
    }

    /// The value as it was written.
    pub fn raw(self) -> &'a str {
        self.text.get(self.span()).unwrap_or_default()
    }

    pub fn ty(self) -> Type {
        match self.text.as_bytes().get(self.node().start as usize) {
            Some(b'{') => Type::Object,
            Some(b'[') => Type::Array,
            Some(b'"') => Type::String,
            Some(b't' | b'f') => Type::Boolean,
            Some(b'n') | None => Type::Null,
            Some(_) => Type::Number,
        }
    }

    #[inline]
    pub fn as_str(self) -> Option<Cow<'a, str>> {
        let inner = self.raw().strip_prefix('"')?.strip_suffix('"')?;
        Some(if self.node().extra == 0 { inner.into() } else { unescape(inner).into() })
    }

    /// The elements of an array. Any other value has none.
    pub fn elements(self) -> impl Iterator<Item = Self> {
        self.children(Type::Array)
    }

    /// The keys and values of an object. Any other value has none.
    pub fn members(self) -> impl Iterator<Item = (Self, Self)> {
        let mut children = self.children(Type::Object);
        std::iter::from_fn(move || Some((children.next()?, children.next()?)))
    }

    pub fn get(self, name: &str) -> Option<Self> {
        self.members().find(|(key, _)| key.as_str().as_deref() == Some(name)).map(|(_, v)| v)
    }

    fn children(self, of: Type) -> impl Iterator<Item = Self> {
        siblings(self.text, self.nodes.get(1..).filter(|_| self.ty() == of).unwrap_or_default())
    }

    fn node(self) -> Node {
        self.nodes.first().copied().unwrap_or_default()
    }
}

fn siblings<'a>(text: &'a str, mut rest: &'a [Node]) -> impl Iterator<Item = Value<'a>> {
    std::iter::from_fn(move || {
        let first = Value { text, nodes: rest.get(..1)? };
        let container = matches!(first.ty(), Type::Array | Type::Object);
        let held = if container { first.node().extra as usize } else { 0 };
        let (nodes, after) = rest.split_at_checked(1 + held)?;
        rest = after;
        Some(Value { text, nodes })
    })
}

#[cfg(test)]
mod tests;
