//! The fields of a request: in its query, its headers and its JSON.

use std::collections::BTreeMap;
use std::time::Duration;

use http::header::{IF_MATCH, IF_NONE_MATCH};
use http::{HeaderMap, HeaderName};

use super::Native;
use crate::call::{Code, Part, Refusal};
use crate::clock;
use crate::config::Namespace;
use crate::json::{Rules, Scaled, Type, Value};
use crate::memory::{Condition, Vector};

pub(super) struct Query(BTreeMap<String, String>);

/// A JSON object with only known fields.
#[derive(Clone, Copy)]
pub(super) struct Fields<'a> {
    body: &'a Part,
    object: Option<Value<'a>>,
}

pub(super) fn malformed(reason: impl Into<String>) -> Refusal {
    Refusal::new(Code::Malformed, reason)
}

fn listed(names: &[&str]) -> String {
    names.iter().map(|name| format!("`{name}`")).collect::<Vec<_>>().join(", ")
}

impl Native<'_> {
    pub(super) fn query(&self, known: &[&str]) -> Result<Query, Refusal> {
        let mut fields = BTreeMap::new();
        for (name, value) in url::form_urlencoded::parse(
            self.inbound.head.uri.query().unwrap_or_default().as_bytes(),
        ) {
            if !known.contains(&&*name) {
                let takes = if known.is_empty() {
                    "no query".into()
                } else {
                    format!("only {} in its query", listed(known))
                };
                return Err(malformed(format!(
                    "this route takes {takes}; write a `?` in a key as %3F"
                )));
            } else if fields.insert(name.to_string(), value.into_owned()).is_some() {
                return Err(Refusal::new(Code::Ambiguous, format!("`{name}` is given twice")));
            }
        }
        Ok(Query(fields))
    }

    /// The body as JSON. Where it is not `required`, none at all counts as `{}`.
    pub(super) async fn json(&mut self, required: bool) -> Result<Part, Refusal> {
        self.query(&[])?;
        let limits = &self.front.config.http;
        let body = self.inbound.body.read_request(&self.inbound.head.headers, limits).await?;
        self.body = Some(body.clone());
        let body = if required || !body.trim_ascii().is_empty() { body } else { "{}".into() };
        Part::json(body, Rules::strict(limits.max_json_depth))
    }
}

impl Query {
    /// An empty one counts as absent.
    pub fn text(&self, name: &str) -> Option<&str> {
        self.0.get(name).map(String::as_str).filter(|text| !text.is_empty())
    }

    pub fn number(&self, name: &str) -> Result<Option<u64>, Refusal> {
        let parsed = self.text(name).map(|text| text.trim().parse());
        parsed
            .transpose()
            .map_err(|_| malformed(format!("`{name}` must be a whole number that is not negative")))
    }

    pub fn limit(&self, namespace: &Namespace) -> Result<usize, Refusal> {
        within_cap("limit", self.number("limit")?, 100, namespace)
    }
}

pub(super) fn within_cap(
    name: &str,
    given: Option<u64>,
    usual: usize,
    namespace: &Namespace,
) -> Result<usize, Refusal> {
    let most = namespace.max_results;
    match given {
        None => Ok(usual.min(most)),
        Some(0) => Err(malformed(format!("`{name}` must be at least 1"))),
        Some(count) if count <= most as u64 => Ok(count as usize),
        Some(_) => Err(Refusal::new(
            Code::TooManyResults,
            format!("`{name}` is over the namespace's `max_results` of {most}"),
        )),
    }
}

impl<'a> Fields<'a> {
    pub fn of(body: &'a Part) -> Self {
        Self { body, object: body.arguments().map(|arguments| arguments.root) }
    }

    pub fn within(self, object: Value<'a>) -> Self {
        Self { object: Some(object), ..self }
    }

    /// `what` names the object in a complaint. A null is as good as absent.
    pub fn only(self, what: &str, known: &[&str]) -> Result<Self, Refusal> {
        let is_known = |(key, value): (Value<'_>, Value<'_>)| {
            value.ty() == Type::Null || key.as_str().is_some_and(|key| known.contains(&&*key))
        };
        match self.object.is_some_and(|it| it.ty() == Type::Object && it.members().all(is_known)) {
            true => Ok(self),
            false if known.is_empty() => Err(malformed(format!("{what} must be empty"))),
            false => Err(malformed(format!(
                "{what} must be an object that may have {}, and nothing else",
                listed(known)
            ))),
        }
    }

    pub fn get(self, name: &str) -> Option<Value<'a>> {
        self.object?.get(name).filter(|value| value.ty() != Type::Null)
    }

    /// A field by itself, as it was written. Here a null is a value.
    pub fn part(self, name: &str) -> Result<Option<Part>, Refusal> {
        let raw = self
            .object
            .and_then(|it| it.get(name))
            .map(|value| self.body.raw().slice(value.span()));
        // The whole has been read within the limit of depth.
        raw.map(|raw| Part::json(raw, Rules::strict(usize::MAX))).transpose()
    }

    pub fn text(self, name: &str) -> Result<Option<String>, Refusal> {
        let text = self.get(name).map(|value| {
            value.as_str().ok_or_else(|| malformed(format!("`{name}` must be a string")))
        });
        Ok(text.transpose()?.map(Into::into))
    }

    pub fn required(self, name: &str) -> Result<String, Refusal> {
        self.text(name)?.ok_or_else(|| malformed(format!("`{name}` is missing")))
    }

    pub fn number(self, name: &str) -> Result<Option<u64>, Refusal> {
        let whole = |value: Value<'_>| {
            Scaled::parse(value.raw().trim_matches(['"', '\\']), 0)?.exact()?.try_into().ok()
        };
        let unfit = || malformed(format!("`{name}` must be a whole number that is not negative"));
        self.get(name).map(|value| whole(value).ok_or_else(unfit)).transpose()
    }

    pub fn duration(self, name: &str) -> Result<Option<Duration>, Refusal> {
        let parsed =
            self.get(name).map(|value| clock::parse_duration(&value.as_str().unwrap_or_default()));
        parsed.transpose().map_err(|error| malformed(format!("`{name}`: {error}")))
    }
}

/// The error says what is wrong with it.
pub(super) fn vector(value: Value<'_>, dimensions: usize) -> Result<Vector, String> {
    let numbers: Result<Vec<f64>, _> =
        value.elements().map(|number| number.raw().parse()).collect();
    match numbers.ok().filter(|_| value.ty() == Type::Array) {
        None => Err("must be a list of numbers".into()),
        Some(numbers) if numbers.len() != dimensions => {
            Err(format!("has {} dimensions, and the namespace has {dimensions}", numbers.len()))
        }
        Some(numbers) => {
            Vector::new(&numbers).ok_or_else(|| "must be finite, and not all zeros".into())
        }
    }
}

/// `If-Match` or `If-None-Match`.
pub(super) enum Precondition {
    /// Without versions, it is `*`.
    Match(Vec<u64>),
    NoneMatch(Vec<u64>),
}

pub(super) fn condition(headers: &HeaderMap) -> Result<Option<Precondition>, Refusal> {
    let versions = |name: HeaderName| -> Result<Option<Vec<u64>>, Refusal> {
        let lists = headers.get_all(&name).iter().map(|list| list.to_str().unwrap_or_default());
        let tags: Vec<_> = lists.flat_map(|list| list.split(',')).map(str::trim).collect();
        let numbers = tags
            .iter()
            .filter(|_| tags != ["*"])
            .map(|tag| tag.trim_start_matches("W/").trim_matches('"').parse());
        let unfit = |_| {
            malformed(format!("`{name}` must be `*`, or versions in quotes as an ETag has them"))
        };
        Ok(Some(numbers.collect::<Result<_, _>>().map_err(unfit)?).filter(|_| !tags.is_empty()))
    };
    match (versions(IF_MATCH)?, versions(IF_NONE_MATCH)?) {
        (Some(_), Some(_)) => Err(malformed("give `If-Match` or `If-None-Match`, not both")),
        (matches, others) => {
            Ok(matches.map(Precondition::Match).or(others.map(Precondition::NoneMatch)))
        }
    }
}

impl From<Precondition> for Condition {
    fn from(given: Precondition) -> Self {
        match given {
            Precondition::Match(numbers) if numbers.is_empty() => Self::Present,
            Precondition::Match(numbers) => Self::OneOf(numbers),
            Precondition::NoneMatch(numbers) if numbers.is_empty() => Self::Absent,
            Precondition::NoneMatch(numbers) => Self::NoneOf(numbers),
        }
    }
}
