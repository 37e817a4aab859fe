//! The pieces of a message that carry content, each kept as the bytes that came.
//!
//! A part gives its strings decoded, for scanning, and its fields as a tree, for rules. It is
//! changed only by splicing, so whatever is not replaced stays the same to the byte.

use std::borrow::Cow;
use std::ops::Range;

use bytes::Bytes;
use bytestring::ByteString;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::form::{self, Form};
use super::{Code, Name, Refusal};
use crate::json::{self, Document, Rules, Type, Value};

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
    Text,
    Binary,
}

/// The fields of one part.
#[derive(Clone, Copy, Debug)]
pub struct Arguments<'a> {
    pub root: Value<'a>,
    /// The values came as text, from a path, a query or a form, and take their declared type.
    pub untyped: bool,
}

/// One decoded string of a part.
#[derive(Debug)]
pub struct Text<'a> {
    pub decoded: &'a str,
    /// The name of the field that it is the value of.
    pub name: Option<&'a str>,
    pub is_key: bool,
    /// The string as it was written, and where that starts in the part.
    pub raw: &'a str,
    pub start: usize,
    pub escaping: Escaping,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Escaping {
    None,
    Json,
    Percent,
}

/// Text to put in place of a span of a part's bytes. It must need no escape in JSON.
#[derive(Debug)]
pub struct Edit {
    pub span: Range<usize>,
    pub text: String,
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

    /// Plain text. Bytes that are not UTF-8 are passed over, and the text around them is scanned.
    pub fn text(raw: Bytes) -> Self {
        Self { place: Place::Body, raw, syntax: Syntax::Text }
    }

    /// Bytes that are hashed and not read.
    pub fn binary(place: Place, raw: Bytes) -> Self {
        Self { place, raw, syntax: Syntax::Binary }
    }

    pub fn raw(&self) -> &Bytes {
        &self.raw
    }

    pub fn in_envelope(self) -> Self {
        Self { place: Place::Envelope, ..self }
    }

    pub fn is_form(&self) -> bool {
        matches!(self.syntax, Syntax::Form(..))
    }

    pub fn arguments(&self) -> Option<Arguments<'_>> {
        let (tree, untyped) = match &self.syntax {
            _ if self.place == Place::Envelope => return None,
            Syntax::Json(_, Rules { sequence: true, .. }) => return None,
            Syntax::Json(document, _) => (document, false),
            Syntax::Form(form, _) => (form.tree(), true),
            Syntax::Path(Some((_, tree))) => (tree, true),
            Syntax::Path(None) | Syntax::Text | Syntax::Binary => return None,
        };
        Some(Arguments { root: tree.root(), untyped })
    }

    /// Visits every string, keys included, in the order written.
    pub fn each_text(&self, visit: &mut dyn FnMut(Text<'_>)) {
        match &self.syntax {
            Syntax::Json(document, _) => {
                document.roots().for_each(|root| each_json_text(root, None, visit))
            }
            Syntax::Form(form, _) => form.each_text(visit),
            Syntax::Path(field) => {
                let raw = std::str::from_utf8(&self.raw).unwrap_or_default();
                let decoded = &form::percent_decode(raw, false).unwrap_or_default();
                let name = field.as_ref().map(|(name, _)| &**name);
                visit(Text { decoded, name, escaping: Escaping::Percent, ..Text::plain(raw, 0) });
            }
            Syntax::Text => {
                let mut start = 0;
                for chunk in self.raw.utf8_chunks() {
                    visit(Text::plain(chunk.valid(), start));
                    start += chunk.valid().len() + chunk.invalid().len();
                }
            }
            Syntax::Binary => {}
        }
    }

    /// Applies edits that are in order and do not overlap, and reads the result afresh.
    pub fn splice(&self, edits: &[Edit]) -> Result<Self, Refusal> {
        let percent = matches!(self.syntax, Syntax::Form(..) | Syntax::Path(_));
        let edits = edits.iter().map(|Edit { span, text }| {
            let text: Cow<'_, str> = if percent {
                utf8_percent_encode(text, NON_ALPHANUMERIC).into()
            } else {
                text.into()
            };
            (span.clone(), Bytes::from(text.into_owned()))
        });
        let raw = splice(&self.raw, edits);
        match &self.syntax {
            Syntax::Json(_, rules) => {
                Self::json(raw, *rules).map(|part| Self { place: self.place, ..part })
            }
            Syntax::Form(_, max_depth) => Self::form(self.place, raw, *max_depth),
            Syntax::Path(field) => Self::path(raw, field.as_ref().map(|(name, _)| name.clone())),
            Syntax::Text | Syntax::Binary => Ok(Self { raw, ..self.clone() }),
        }
    }
}

impl<'a> Text<'a> {
    pub fn plain(text: &'a str, start: usize) -> Self {
        let escaping = Escaping::None;
        Self { decoded: text, name: None, is_key: false, raw: text, start, escaping }
    }

    /// Returns a function from offsets in the decoded string to offsets in the part. It takes
    /// them in rising order, so that any number of them costs one pass.
    pub fn locator(&self) -> impl FnMut(usize) -> usize {
        let (mut decoded, mut raw) = (0, 0);
        let escaping =
            if self.raw.len() == self.decoded.len() { Escaping::None } else { self.escaping };
        move |offset| {
            while decoded < offset {
                let (gained, used) = match escaping {
                    Escaping::None => (offset - decoded, offset - decoded),
                    Escaping::Json => (self.raw.get(raw..).and_then(json::next_char))
                        .map_or((1, 1), |(c, used)| (c.len_utf8(), used)),
                    Escaping::Percent => {
                        let rest = self.raw.as_bytes().get(raw..).unwrap_or_default();
                        (1, if form::starts_with_escape(rest) { 3 } else { 1 })
                    }
                };
                (decoded, raw) = (decoded + gained, raw + used);
            }
            self.start + raw
        }
    }
}

/// Visits every string of a JSON value. The elements of an array go by the array's name.
pub fn each_json_text(value: Value<'_>, name: Option<&str>, visit: &mut dyn FnMut(Text<'_>)) {
    fn text<'a>(string: Value<'a>, decoded: &'a str, name: Option<&'a str>) -> Text<'a> {
        let raw = string.raw().get(1..string.raw().len() - 1).unwrap_or_default();
        Text {
            decoded,
            name,
            escaping: Escaping::Json,
            ..Text::plain(raw, string.span().start + 1)
        }
    }
    match value.ty() {
        Type::String => visit(text(value, &value.as_str().unwrap_or_default(), name)),
        Type::Array => value.elements().for_each(|element| each_json_text(element, name, visit)),
        Type::Object => {
            for (key, member) in value.members() {
                let name = key.as_str().unwrap_or_default();
                visit(Text { is_key: true, ..text(key, &name, None) });
                each_json_text(member, Some(&name), visit);
            }
        }
        Type::Null | Type::Boolean | Type::Number => {}
    }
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
