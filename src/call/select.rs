//! Finding arguments by a JSON Pointer, in the one way that an upstream can read them too.

use super::{Arguments, Field, Item, Part, Place, Shape, same_but_for_case};
use crate::json::{Scaled, Type, Value};

impl Item {
    /// Visits what the steps of a pointer select. `None` if `visit` says so, or if the upstream
    /// might find other values there.
    pub fn select(
        &self,
        pointer: &[String],
        declared: &[Field],
        visit: &mut dyn FnMut(Arguments<'_>) -> Option<()>,
    ) -> Option<()> {
        let (first, mut places) = (pointer.first(), 0);
        // The upstream may well find fields in a body in which we could not.
        let unread = |part: &Part| {
            part.place == Place::Body && !part.raw().is_empty() && part.arguments().is_none()
        };
        let is_list = |field: &Field| {
            let mut given = self.arguments().filter_map(|given| given.root.get(&field.name));
            given.any(|value| value.ty() == Type::Array)
        };
        let mut single = declared.iter().filter(|field| {
            first.is_some_and(|step| **step == *field.name)
                && !matches!(field.shape, Shape::List(_))
        });
        if self.parts.iter().any(unread) || single.any(is_list) {
            return None;
        }
        for arguments in self.arguments() {
            let scalar = !matches!(arguments.root.ty(), Type::Object | Type::Array);
            if scalar && first.is_some_and(|step| step != "*") {
                continue;
            }
            let mut found = false;
            select(arguments.root, pointer, &mut |value| {
                found = true;
                visit(Arguments { root: value, untyped: arguments.untyped })
            })?;
            places += usize::from(found);
        }
        // With the field in both the query and the body, nobody knows which the upstream will take.
        (places == 1 || (places == 0 && !self.unscanned)).then_some(())
    }
}

impl Arguments<'_> {
    /// A JSON number, or the text of a path, query or form that spells one.
    pub fn number(self, places: u8) -> Option<Scaled> {
        match self.root.as_str() {
            Some(text) => Scaled::parse(&text, places).filter(|_| self.untyped),
            None => Scaled::parse(self.root.raw(), places),
        }
    }
}

/// Visits what the pointer selects. A list at its end stands for its elements.
fn select(
    value: Value<'_>,
    steps: &[String],
    visit: &mut dyn FnMut(Value<'_>) -> Option<()>,
) -> Option<()> {
    let Some((step, rest)) = steps.split_first() else {
        return match value.ty() {
            Type::Null => Some(()),
            Type::Array => {
                value.elements().filter(|element| element.ty() != Type::Null).try_for_each(visit)
            }
            _ => visit(value),
        };
    };
    match (value.ty(), step.parse::<usize>()) {
        (Type::Null, _) => Some(()),
        (Type::Array, _) if step == "*" => {
            value.elements().try_for_each(|element| select(element, rest, visit))
        }
        (_, _) if step == "*" => select(value, rest, visit),
        (Type::Array, Ok(index)) => {
            value.elements().nth(index).map_or(Some(()), |element| select(element, rest, visit))
        }
        (Type::Object, _) => value.members().try_for_each(|(key, member)| match key.as_str()? {
            key if key == **step => select(member, rest, visit),
            key => (!same_but_for_case(&key, step)).then_some(()),
        }),
        (_, Ok(0)) => select(value, rest, visit),
        _ => None,
    }
}
