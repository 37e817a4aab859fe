//! Memory keys that the config names: `[views.*]`, and what a tool's rules read.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::value::{Identifier, List, Period};
use super::{Config, Namespace, Tier};
use crate::call::{Name, Shape, is_name};
use crate::source::{Problem, Source};

type Namespaces = BTreeMap<Name, Namespace>;

/// `NAMESPACE/KEY`, with `{parameters}` in the key.
#[derive(Clone, Debug)]
pub struct KeyTemplate {
    pub namespace: Name,
    /// Each is some text, and the parameter after it.
    pieces: Vec<(String, Option<String>)>,
}

#[derive(Clone, Debug)]
pub struct View {
    pub tokens: usize,
    pub state: Option<KeyTemplate>,
    pub items: Vec<ViewItem>,
}

#[derive(Clone, Debug)]
pub struct ViewItem {
    pub key: KeyTemplate,
    /// If there are none, any.
    pub groups: BTreeSet<Name>,
    /// If there are none, any.
    pub states: BTreeSet<Name>,
}

/// An item that a tool's rules read at `context.memory`.
#[derive(Clone, Debug)]
pub struct Fact {
    pub key: KeyTemplate,
    pub shape: Shape,
    pub max_age: Duration,
}

impl KeyTemplate {
    /// Always the end user, and never an argument.
    pub const USER: &str = "user";

    fn parse(given: &Spanned<String>, all: &Namespaces, source: &Source) -> Result<Self, Problem> {
        let error = |message: &str| source.error(given.span(), message);
        let split = given.get_ref().trim().split_once('/').filter(|(_, key)| !key.is_empty());
        let (name, key) = split.ok_or_else(|| error("a key is written as NAMESPACE/KEY"))?;
        let (namespace, settings) = all.get_key_value(name).ok_or_else(|| {
            error(&format!("`{name}` is not a memory namespace"))
                .suggest(name, all.keys().map(|name| &**name))
        })?;
        if !matches!(settings.tier, Tier::Persistent { .. } | Tier::Vector { .. }) {
            return Err(error("this must be in a `persistent` or a `vector` namespace"));
        }
        let piece = |piece: &str| match piece.strip_suffix('}').map(|it| it.split_once('{')) {
            Some(Some((text, name))) if is_name(name) => Some((text.into(), Some(name.into()))),
            None if !piece.contains('{') => Some((piece.into(), None)),
            _ => None,
        };
        let pieces: Option<_> = key.split_inclusive('}').map(piece).collect();
        let pieces = pieces.ok_or_else(|| error("a parameter is a name in braces, as in {id}"))?;
        Ok(Self { namespace: namespace.clone(), pieces })
    }

    pub fn parameters(&self) -> impl Iterator<Item = &str> {
        self.pieces.iter().filter_map(|(_, name)| name.as_deref())
    }

    /// The key. The error is a parameter that has no value, or one that could lead to another key.
    pub fn fill(&self, value: impl Fn(&str) -> Option<String>) -> Result<String, &str> {
        let mut key = String::new();
        for (text, name) in &self.pieces {
            key += text;
            if let Some(name) = name {
                let fits = |value: &String| !value.is_empty() && !value.contains('/');
                key += &value(name).filter(fits).ok_or(&**name)?;
            }
        }
        Ok(key)
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct FactFile {
    key: Spanned<String>,
    #[serde(rename = "type")]
    shape: Spanned<toml::Value>,
    max_age: Period,
}

impl FactFile {
    /// `input` is absent where a lock file may yet add to it.
    pub fn compile(
        self,
        input: Option<&Shape>,
        all: &Namespaces,
        source: &Source,
    ) -> Result<Fact, Problem> {
        let key = KeyTemplate::parse(&self.key, all, source)?;
        let is_unknown = |name: &&str| {
            *name != KeyTemplate::USER && input.is_some_and(|input| input.field(name).is_none())
        };
        if let Some(name) = key.parameters().find(is_unknown) {
            let message = format!("`{name}` is not in this tool's `input`");
            return Err(source.error(self.key.span(), message));
        }
        let complain = |text| source.error(self.shape.span(), text);
        let shape = super::tool::shape(self.shape.get_ref(), &complain)?;
        Ok(Fact { key, shape, max_age: self.max_age.0 })
    }
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ViewFile {
    tokens: std::num::NonZeroUsize,
    state: Option<Spanned<String>>,
    items: Spanned<Vec<ViewItemFile>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ViewItemFile {
    key: Spanned<String>,
    #[serde(default)]
    groups: List<Identifier>,
    #[serde(default)]
    states: List<Identifier>,
}

impl ViewFile {
    pub fn compile(self, config: &Config, source: &Source) -> Result<View, Problem> {
        let parse = |given: &Spanned<String>| {
            let key = KeyTemplate::parse(given, &config.memory, source)?;
            if key.parameters().any(|name| name == "tokens") {
                return Err(source.error(given.span(), "`tokens` is the budget, and no parameter"));
            }
            Ok(key)
        };
        if !(1..=100).contains(&self.items.get_ref().len()) {
            return Err(source.error(self.items.span(), "a view has 1 to 100 items"));
        }
        let state = self.state.as_ref().map(parse).transpose()?;
        let machine = state.as_ref().and_then(|key| config.memory.get(&key.namespace)?.states());
        if let Some(given) = self.state.filter(|_| machine.is_none()) {
            return Err(source.error(given.span(), "this namespace has no `states`"));
        }
        let known: Vec<_> = machine.iter().flat_map(|states| states.all()).collect();
        let item = |file: ViewItemFile| {
            let (groups, states, span) =
                (file.groups.names(), file.states.names(), file.key.span());
            if let Some(state) = states.iter().find(|state| !known.contains(&&***state)) {
                let message = format!("`{state}` is not a state of the view's `state` item");
                return Err(source.error(span, message).suggest(state, known.iter().copied()));
            }
            let groups_exist = groups.iter().try_for_each(|group| config.check_group(group));
            groups_exist.map_err(|problem| problem.at(source, span))?;
            Ok(ViewItem { key: parse(&file.key)?, groups, states })
        };
        let items = self.items.into_inner().into_iter().map(item).collect::<Result<_, _>>()?;
        Ok(View { tokens: self.tokens.get(), state, items })
    }
}
