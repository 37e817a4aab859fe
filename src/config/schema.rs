//! What a tool's schema asks of single values, so that sanitizing does not break it.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::{Arc, OnceLock};

use serde_json::json;

use crate::call::{Arguments, Shape};
use crate::json::{Type, Value};

const KEYWORDS: [&str; 6] = ["format", "pattern", "minLength", "maxLength", "enum", "const"];

/// By the names that lead to a field. The elements of a list go by the list's.
#[derive(Clone, Debug, Default)]
pub struct Constraints(BTreeMap<Vec<String>, Vec<Arc<Constraint>>>);

struct Constraint {
    keyword: &'static str,
    argument: serde_json::Value,
    /// Most are never needed.
    validator: OnceLock<Option<jsonschema::Validator>>,
}

impl Constraints {
    pub(super) fn note(&mut self, path: &[&str], schema: &serde_json::Value) {
        for keyword in KEYWORDS {
            let Some(argument) = schema.get(keyword).cloned() else { continue };
            let path = path.iter().map(|name| (*name).to_owned()).collect();
            let constraint = Constraint { keyword, argument, validator: OnceLock::new() };
            self.0.entry(path).or_default().push(constraint.into());
        }
    }

    /// Names a field that fitted `shape` and these constraints, and does not once it is changed.
    pub fn broken(&self, shape: &Shape, before: Arguments<'_>, after: Value<'_>) -> Option<String> {
        self.compare(shape, before, after, &mut Vec::new())
    }

    /// Whether `broken` could name one of the top-level fields that `may_change`.
    pub fn may_break(&self, input: &Shape, may_change: impl Fn(&str) -> bool) -> bool {
        fn has_number(shape: &Shape) -> bool {
            match shape {
                Shape::List(element) => has_number(element),
                Shape::Record(fields) => fields.iter().any(|it| has_number(&it.shape)),
                _ => matches!(shape, Shape::Integer | Shape::Decimal),
            }
        }
        let numbers = input.fields().iter().filter(|it| has_number(&it.shape)).map(|it| &*it.name);
        numbers.chain(self.0.keys().filter_map(|path| Some(&**path.first()?))).any(may_change)
    }

    fn compare(
        &self,
        shape: &Shape,
        before: Arguments<'_>,
        after: Value<'_>,
        path: &mut Vec<String>,
    ) -> Option<String> {
        let inner = |root| Arguments { root, ..before };
        let must = match (shape, before.root.ty()) {
            _ if before.root.raw() == after.raw() => return None,
            (Shape::Record(_), _) => {
                return before.root.members().find_map(|(key, old)| {
                    let field = shape.field(&key.as_str()?)?;
                    let new = after.get(&field.name)?;
                    path.push(field.name.to_string());
                    let broken = self.compare(&field.shape, inner(old), new, path);
                    path.pop();
                    broken
                });
            }
            (Shape::List(shape), Type::Array) => {
                let mut pairs = before.root.elements().zip(after.elements());
                return pairs.find_map(|(old, new)| self.compare(shape, inner(old), new, path));
            }
            (Shape::List(shape), _) => return self.compare(shape, before, after, path),
            (Shape::Integer | Shape::Decimal, ty) if ty == Type::Number || before.untyped => {
                "be a number".to_owned()
            }
            _ => {
                let [old, new] = [before.root.as_str()?, after.as_str()?].map(|text| json!(text));
                let broken = |rule: &&Arc<Constraint>| rule.admits(&old) && !rule.admits(&new);
                format!("satisfy {:?}", self.0.get(path)?.iter().find(broken)?)
            }
        };
        Some(format!("the field `{}` must {must}", path.join(".")))
    }
}

impl Constraint {
    fn admits(&self, value: &serde_json::Value) -> bool {
        let schema = || json!({ self.keyword: self.argument });
        let build = || jsonschema::options().should_validate_formats(true).build(&schema()).ok();
        self.validator.get_or_init(build).as_ref().is_none_or(|validator| validator.is_valid(value))
    }
}

impl fmt::Debug for Constraint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "\"{}\": {:.200}", self.keyword, self.argument.to_string())
    }
}
