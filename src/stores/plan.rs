//! What a request does to a store's items, whichever store it is.

use std::ops::Range;

use serde_json::Value as Json;

use super::{Collection, Errand, Fields, Form, Request, malformed};
use crate::call::{Action, Code, Refusal};
use crate::json::{Type, Value};

#[derive(Debug)]
pub struct Plan {
    pub action: Action,
    /// `None` for what concerns the store as a whole.
    pub collection: Option<Collection>,
    /// The request that tells the collection's name and id, where its route has only one of them.
    pub look_up: Option<Errand>,
    pub entries: Vec<Entry>,
    /// `None` if the reply has no items.
    pub form: Option<Form>,
    /// The reply's items may lack some of their fields.
    pub is_partial: bool,
    /// The reply tells of the items without having them, as a count does.
    pub is_summary: bool,
    /// It makes the collection, if there is none.
    pub creates: bool,
    /// The store may change only some of the items that are selected.
    pub is_loose: bool,
    /// The store may apply some of it and then reject the rest.
    pub is_stepwise: bool,
}

/// One item of the call: what rules judge, and what it does.
#[derive(Debug)]
pub struct Entry {
    pub action: Action,
    /// Where its text is in the request, each under the name that rules see it by, or under none.
    pub pieces: Vec<(&'static str, Range<usize>)>,
    pub edit: Option<Edit>,
}

#[derive(Debug)]
pub struct Edit {
    pub select: Select,
    pub when: When,
    /// `None` deletes the item. A null takes a field away.
    pub fields: Option<Fields>,
    /// The fields that it does not name stay.
    pub merges: bool,
    /// The keys of the items that it hangs its own on.
    pub depends_on: Vec<String>,
}

#[derive(Clone, Debug)]
pub enum Select {
    Key(String),
    /// That item, and all that depend on it.
    Family(String),
    /// Null is every item.
    Filter(Json),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum When {
    Always,
    Absent,
    Present,
    /// Unless this other item was there before the call.
    Without(String),
}

pub(super) type Piece<'a> = (&'static str, Value<'a>);

impl Plan {
    /// Of one batch, and of one delete by filter.
    pub const MAX_ITEMS: usize = 10_000;

    /// Refuses what would give each of `items` a copy of so many bytes, beyond what memory is for.
    pub fn check_repeats(items: usize, bytes: usize) -> Result<(), Refusal> {
        let reason = "it would repeat over 16 MiB for its items; send it in parts";
        (items <= 1 || items.saturating_mul(bytes) <= 16 << 20)
            .then_some(())
            .ok_or_else(|| Refusal::new(Code::TooLarge, reason))
    }

    pub(super) fn new(action: Action, collection: Option<Collection>) -> Self {
        let (look_up, entries, form, is_partial, is_summary, creates, is_loose) =
            Default::default();
        Self {
            action,
            collection,
            look_up,
            entries,
            form,
            is_partial,
            is_summary,
            creates,
            is_loose,
            is_stepwise: false,
        }
    }

    pub(super) fn protocol() -> Self {
        Self::new(Action::Protocol, None)
    }

    /// Adds text that is judged and not stored, such as a filter.
    pub(super) fn text<'a>(&mut self, values: impl IntoIterator<Item = Value<'a>>) {
        let pieces: Vec<_> = values.into_iter().map(|value| ("", value.span())).collect();
        if !pieces.is_empty() {
            self.entries.push(Entry { action: self.action.clone(), pieces, edit: None });
        }
    }

    /// Adds the members of a body that the adapter has no use for, so that they are scanned too.
    pub(super) fn rest(&mut self, body: Value<'_>, known: &[&str]) {
        let is_other = |key: &Value<'_>| !key.as_str().is_some_and(|key| known.contains(&&*key));
        self.text(
            body.members()
                .filter(|(key, value)| is_other(key) && value.ty() != Type::Null)
                .map(|(_, value)| value),
        );
    }

    pub(super) fn write(
        &mut self,
        select: Select,
        pieces: &[Piece<'_>],
        when: When,
        merges: bool,
    ) -> Result<(), Refusal> {
        let fields = Fields::of(pieces)
            .ok_or_else(|| malformed("a number is out of range, or a string is not Unicode"))?;
        self.push(
            Action::Write,
            pieces,
            Edit { select, when, fields: Some(fields), merges, depends_on: Vec::new() },
        )
    }

    pub(super) fn delete(&mut self, select: Select, pieces: &[Piece<'_>]) -> Result<(), Refusal> {
        self.push(
            Action::Delete,
            pieces,
            Edit {
                select,
                when: When::Always,
                fields: None,
                merges: false,
                depends_on: Vec::new(),
            },
        )
    }

    pub(super) fn push(
        &mut self,
        action: Action,
        pieces: &[Piece<'_>],
        edit: Edit,
    ) -> Result<(), Refusal> {
        if self.entries.len() >= Self::MAX_ITEMS {
            return Err(Refusal::new(
                Code::TooLarge,
                format!("a batch has at most {} items", Self::MAX_ITEMS),
            ));
        }
        let pieces = pieces.iter().map(|(name, value)| (*name, value.span())).collect();
        self.entries.push(Entry { action, pieces, edit: Some(edit) });
        Ok(())
    }

    pub fn edits(&self) -> impl Iterator<Item = &Edit> {
        self.entries.iter().filter_map(|entry| entry.edit.as_ref())
    }
}

impl Select {
    pub fn key(&self) -> Option<&str> {
        if let Self::Key(key) | Self::Family(key) = self { Some(key) } else { None }
    }
}

impl<'a> Request<'a> {
    pub(super) fn object(&self) -> Result<Value<'a>, Refusal> {
        object(self.body, "the body")
    }
}

/// Some servers would read a list as an object's fields in order.
pub(super) fn object<'a>(value: Option<Value<'a>>, what: &str) -> Result<Value<'a>, Refusal> {
    value
        .filter(|it| it.ty() == Type::Object)
        .ok_or_else(|| malformed(format!("{what} must be a JSON object")))
}

/// A member that is not null.
pub(super) fn given<'a>(object: Value<'a>, name: &str) -> Option<Value<'a>> {
    object.get(name).filter(|value| value.ty() != Type::Null)
}

/// The elements of a member. One that is absent has none.
pub(super) fn list<'a>(object: Value<'a>, name: &str) -> Result<Vec<Value<'a>>, Refusal> {
    match given(object, name) {
        Some(value) if value.ty() != Type::Array => {
            Err(malformed(format!("`{name}` must be a list")))
        }
        value => Ok(value.iter().flat_map(|list| list.elements()).collect()),
    }
}

pub(super) fn string(value: Option<Value<'_>>, what: &str) -> Result<String, Refusal> {
    // Half of a surrogate pair would be one key to us and another to the store.
    let text = value.and_then(|value| serde_json::from_str(value.raw()).ok());
    text.ok_or_else(|| malformed(format!("{what} must be a string")))
}

pub(super) fn json(value: Value<'_>) -> Result<Json, Refusal> {
    serde_json::from_str(value.raw())
        .map_err(|_| malformed("a filter has a number that is out of range"))
}
