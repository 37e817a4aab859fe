//! The types of a tool's arguments, as far as its calls agree on them.

use std::collections::{BTreeMap, BTreeSet};

use crate::call::Arguments;
use crate::json::{Scaled, Type};

/// An object with more keys is a map, and its keys are content.
const MAX_FIELDS: usize = 40;
const MAX_DEPTH: usize = 3;

/// The values that were seen at one place.
#[derive(Debug, Default)]
pub(super) struct Seen {
    count: u64,
    types: BTreeSet<&'static str>,
    members: BTreeMap<String, Seen>,
    elements: Option<Box<Seen>>,
}

impl Seen {
    /// One call's arguments, from all of its parts.
    pub fn add_call<'a>(&mut self, parts: impl Iterator<Item = Arguments<'a>>) {
        let before = self.count;
        parts.for_each(|arguments| self.add(arguments, 0));
        self.count = before + 1;
    }

    /// The same from a record, which has only top-level names and JSON's types.
    pub fn add_names<'a>(&mut self, arguments: impl Iterator<Item = (&'a str, &'a str)>) {
        self.count += 1;
        for (name, ty) in arguments.filter(|(_, ty)| *ty != "null") {
            let Some(member) = self.member(name) else { continue };
            let types = [
                ("string", "string"),
                ("number", "decimal"),
                ("boolean", "boolean"),
                ("array", "list"),
            ];
            member.types.insert(types.iter().find(|it| it.0 == ty).map_or("table", |it| it.1));
            member.count += 1;
        }
    }

    fn add(&mut self, Arguments { root, untyped }: Arguments<'_>, depth: usize) {
        let text = root.as_str().filter(|_| untyped);
        self.types.insert(match root.ty() {
            Type::Null => return,
            Type::String if text.as_deref().is_some_and(|it| Scaled::parse(it, 4).is_some()) => {
                "digits"
            }
            Type::String => "string",
            Type::Number => "decimal",
            Type::Boolean => "boolean",
            Type::Array => "list",
            Type::Object => "table",
        });
        self.count += 1;
        for (key, root) in root.members().filter(|_| depth < MAX_DEPTH) {
            let member = self.member(&key.as_str().unwrap_or_default());
            member.into_iter().for_each(|it| it.add(Arguments { root, untyped }, depth + 1));
        }
        for root in root.elements().take(20).filter(|_| depth < MAX_DEPTH) {
            self.elements.get_or_insert_default().add(Arguments { root, untyped }, depth + 1);
        }
    }

    fn member(&mut self, name: &str) -> Option<&mut Self> {
        let is_word = name.len() <= 64
            && name.starts_with(|c: char| c.is_ascii_alphabetic() || c == '_')
            && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
            && name.matches(|c: char| c.is_ascii_digit()).count() < 3;
        let has_room = self.members.len() <= MAX_FIELDS || self.members.contains_key(name);
        (is_word && has_room).then(|| self.members.entry(name.into()).or_default())
    }

    pub fn has(&self, name: &str) -> bool {
        self.members.keys().any(|it| it.eq_ignore_ascii_case(name))
    }

    /// As the config writes it. `None` if there is no one type.
    pub fn declared(&self) -> Option<String> {
        match *Vec::from_iter(self.types.iter().copied()) {
            ["digits"] | ["decimal", "digits"] => Some(r#""decimal""#.into()),
            ["digits", "string"] => Some(r#""string""#.into()),
            ["list"] => Some(format!("[{}]", self.elements.as_ref()?.declared()?)),
            [] | ["table"] if self.members.len() <= MAX_FIELDS => {
                let is_clear = |name: &str| {
                    self.members.keys().filter(|it| it.eq_ignore_ascii_case(name)).count() == 1
                };
                let fields = self.members.iter().filter(|(name, _)| is_clear(name)).filter_map(
                    |(name, seen)| {
                        let key = if seen.count < self.count {
                            format!("\"{name}?\"")
                        } else {
                            name.clone()
                        };
                        Some(format!("{key} = {}", seen.declared()?))
                    },
                );
                Some(fields.collect::<Vec<_>>().join(", "))
                    .filter(|it| !it.is_empty())
                    .map(|it| format!("{{ {it} }}"))
            }
            [only] if only != "table" => Some(format!("\"{only}\"")),
            _ => None,
        }
    }
}
