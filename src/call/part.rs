//! The pieces of a message that carry content, each kept as the bytes that came.
//!
//! A part gives its strings decoded, for scanning, and its fields as a tree, for rules. It is
//! changed only by splicing, so whatever is not replaced stays the same to the byte.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;

use super::form::{self, Form};
use super::multipart::{Multipart, Unread};
use super::{Code, Escaping, Name, Pointer, Refusal, Role, Step, Text, each_json_text};
use crate::json::{Document, Rules, Value};

#[derive(Clone, Debug)]
pub struct Part {
    pub place: Place,
    raw: Bytes,
    syntax: Syntax,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    Path,
    Query,
    Body,
    /// What wraps the content, such as an event's name. It is scanned, and has no arguments.
    Envelope,
}

#[derive(Clone, Debug)]
enum Syntax {
    Json(Document, Rules),
    Form(Form, usize),
    /// Percent-encoded text. A path parameter has a name, and a tree that holds just that field.
    Path(Option<(Name, Document)>),
    Multipart(Multipart),
    Text(Role),
    Binary,
}

/// The fields of one part.
#[derive(Clone, Copy, Debug)]
pub struct Arguments<'a> {
    pub root: Value<'a>,
    /// The values came as text, from a path, a query or a form, and take their declared type.
    pub untyped: bool,
}

impl Part {
    pub fn json(raw: Bytes, rules: Rules) -> Result<Self, Refusal> {
        let document = Document::parse(utf8(&raw)?, rules)?;
        Ok(Self { place: Place::Body, raw, syntax: Syntax::Json(document, rules) })
    }

    pub fn form(place: Place, raw: Bytes, max_depth: usize) -> Result<Self, Refusal> {
        let form = Form::parse(utf8(&raw)?, max_depth)?;
        Ok(Self { place, raw, syntax: Syntax::Form(form, max_depth) })
    }

    /// A whole path, or the parameter of a route that has the given name.
    pub fn path(raw: Bytes, name: Option<Name>) -> Result<Self, Refusal> {
        let text = utf8(&raw)?;
        let value = form::percent_decode(&text, false)?;
        let field = |name: Name| {
            let tree = serde_json::json!({ &*name: value }).to_string();
            Document::parse(tree.into(), Rules::strict(1)).map(|tree| (name, tree))
        };
        Ok(Self { place: Place::Path, syntax: Syntax::Path(name.map(field).transpose()?), raw })
    }

    /// The tree of a path, a query or a form that is itself no longer there.
    pub fn untyped(place: Place, tree: String) -> Result<Self, Refusal> {
        let tree = Document::parse(tree.into(), Rules::lenient(512))?;
        Ok(Self { place, raw: Bytes::new(), syntax: Syntax::Path(Some((Name::default(), tree))) })
    }

    /// Plain text. Bytes that are not UTF-8 are passed over, and the text around them is scanned.
    pub fn text(raw: Bytes) -> Self {
        Self { place: Place::Body, raw, syntax: Syntax::Text(Role::Value) }
    }

    /// A piece of a stream of text, after `known` bytes of what came before it.
    pub fn flowing(raw: Bytes, known: usize) -> Self {
        Self { place: Place::Body, raw, syntax: Syntax::Text(Role::Flowing { known }) }
    }

    /// `None` unless the body is well formed.
    pub fn multipart(raw: Bytes, boundary: &str) -> Option<Self> {
        let syntax = Syntax::Multipart(Multipart::parse(&raw, boundary)?);
        Some(Self { place: Place::Body, raw, syntax })
    }

    /// Bytes that are hashed and not read.
    pub fn binary(place: Place, raw: Bytes) -> Self {
        Self { place, raw, syntax: Syntax::Binary }
    }

    pub fn raw(&self) -> &Bytes {
        &self.raw
    }

    /// The bytes without the context that a piece of a stream starts with.
    pub fn fresh(&self) -> Bytes {
        match self.syntax {
            Syntax::Text(Role::Flowing { known }) => self.raw.slice(known.min(self.raw.len())..),
            _ => self.raw.clone(),
        }
    }

    pub fn in_envelope(self) -> Self {
        Self { place: Place::Envelope, ..self }
    }

    pub fn is_form(&self) -> bool {
        matches!(self.syntax, Syntax::Form(..))
    }

    pub(super) fn boundary(&self) -> Option<&str> {
        if let Syntax::Multipart(found) = &self.syntax { Some(&found.boundary) } else { None }
    }

    pub fn arguments(&self) -> Option<Arguments<'_>> {
        let (tree, untyped) = match &self.syntax {
            _ if self.place == Place::Envelope => return None,
            Syntax::Json(_, Rules { sequence: true, .. }) => return None,
            Syntax::Json(document, _) => (document, false),
            Syntax::Form(form, _) => (form.tree(), true),
            Syntax::Path(Some((_, tree))) => (tree, true),
            Syntax::Path(None) | Syntax::Multipart(_) | Syntax::Text(_) | Syntax::Binary => {
                return None;
            }
        };
        Some(Arguments { root: tree.root(), untyped })
    }

    /// The sections of a multipart body that cannot be scanned.
    pub fn unread(&self) -> impl Iterator<Item = Unread> {
        let multipart =
            if let Syntax::Multipart(found) = &self.syntax { Some(found) } else { None };
        multipart.into_iter().flat_map(Multipart::unread)
    }

    /// Visits every string, keys included, in the order written.
    pub fn each_text(&self, visit: &mut dyn FnMut(&Text<'_>)) {
        match &self.syntax {
            Syntax::Json(document, _) => {
                document.roots().for_each(|root| each_json_text(root, None, Pointer(None), visit))
            }
            Syntax::Form(form, _) => form.each_text(visit),
            Syntax::Multipart(multipart) => multipart.each_text(&self.raw, visit),
            Syntax::Path(field) => {
                let raw = std::str::from_utf8(&self.raw).unwrap_or_default();
                let decoded = &form::percent_decode(raw, false).unwrap_or_default();
                let name = field.as_ref().map(|(name, _)| &**name);
                let step = name.map(|name| (Pointer(None), Step::Key(name)));
                let (pointer, escaping) = (Pointer(step.as_ref()), Escaping::Percent);
                let role = if name.is_some() { Role::Value } else { Role::Path };
                visit(&Text { decoded, role, name, pointer, escaping, ..Text::plain(raw, 0) });
            }
            Syntax::Text(role) => {
                visit(&Text { role: *role, ..Text::plain(&patched(&self.raw), 0) })
            }
            Syntax::Binary => {}
        }
    }

    /// Applies edits that are in order and do not overlap, and reads the result afresh.
    pub fn splice(
        &self,
        edits: impl IntoIterator<Item = (Range<usize>, Bytes)>,
    ) -> Result<Self, Refusal> {
        let raw = splice(&self.raw, edits);
        let part = match &self.syntax {
            Syntax::Json(_, rules) => Self::json(raw, *rules)?,
            Syntax::Form(_, max_depth) => Self::form(self.place, raw, *max_depth)?,
            Syntax::Multipart(multipart) => {
                Self { syntax: Syntax::Multipart(multipart.again(&raw)?), raw, place: self.place }
            }
            Syntax::Path(field) => Self::path(raw, field.as_ref().map(|(name, _)| name.clone()))?,
            Syntax::Text(_) | Syntax::Binary => Self { raw, ..self.clone() },
        };
        Ok(Self { place: self.place, ..part })
    }
}

/// Puts a control character in place of each byte that is not UTF-8, so that offsets stay.
pub(super) fn patched(bytes: &[u8]) -> Cow<'_, str> {
    simdutf8::basic::from_utf8(bytes).map(Cow::Borrowed).unwrap_or_else(|_| {
        let mut text = String::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            text.push_str(chunk.valid());
            chunk.invalid().iter().for_each(|_| text.push('\u{1A}'));
        }
        text.into()
    })
}

fn utf8(raw: &Bytes) -> Result<ByteString, Refusal> {
    ByteString::try_from(raw.clone()).map_err(|error| {
        Refusal::new(Code::Malformed, format!("invalid UTF-8 at byte {}", error.valid_up_to()))
    })
}

/// Replaces spans that are in order and do not overlap. Every other byte is kept.
pub fn splice(raw: &[u8], edits: impl IntoIterator<Item = (Range<usize>, Bytes)>) -> Bytes {
    let (mut out, mut copied) = (Vec::with_capacity(raw.len()), 0);
    for (span, bytes) in edits {
        out.extend_from_slice(raw.get(copied..span.start).unwrap_or_default());
        out.extend_from_slice(&bytes);
        copied = span.end;
    }
    out.extend_from_slice(raw.get(copied..).unwrap_or_default());
    out.into()
}
