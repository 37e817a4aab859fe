//! Finds personal data, secrets and handles in a part, and puts other text in their place.
//!
//! `walk` opens a part's layers and carries replacements back out through them. `detect` finds the
//! values in one decoded string, in time linear in its length.

mod base64;
mod context;
mod cues;
mod detect;
mod echo;
mod email;
mod escapes;
mod flow;
mod iban;
mod injection;
mod ip;
mod marks;
mod national;
mod numbers;
mod phone;
mod place;
mod secret;
mod select;
mod sites;
mod spelling;
mod table;
mod terms;
mod tokens;
mod vendors;
mod walk;

use std::ops::Range;

use rustc_hash::FxHashSet;

pub use echo::Echoes;
pub use flow::Flow;
pub use marks::{Mark, Spelling};
pub use walk::{Finding, Lens, Sighting, Swap};

use crate::call::{Kind, Resource};
use crate::config::{Dlp, Replacement};
use crate::source::Problem;
use terms::Words;

/// Part of `policy_version`. Raise it with any change to what is found.
pub const VERSION: u32 = 2;

#[derive(Debug)]
pub struct Scanner {
    config: Dlp,
    tokens: tokens::Tokens,
    marks: marks::Finder,
    national: Vec<&'static national::Id>,
    injection: Option<regex::Regex>,
    words: Vec<(Kind, Words)>,
    /// The allowed values, in the canonical spelling of each kind.
    allowed: FxHashSet<(Kind, String)>,
    /// The config adds patterns or words.
    is_extended: bool,
    /// Some pattern may match across a space.
    spans_spaces: bool,
}

impl Scanner {
    pub fn new(config: &Dlp) -> Result<Self, Problem> {
        let failed = |error: &dyn std::fmt::Display| Problem::error(format!("[dlp]: {error}"));
        let is_on = |kind| config.kinds.contains_key(&kind);
        let words = config.words.iter().map(|(kind, words)| Ok((*kind, Words::new(words)?)));
        let injection = is_on(Kind::INJECTION).then(injection::pattern).transpose();
        let mut scanner = Self {
            tokens: tokens::Tokens::new().map_err(|error| failed(&error))?,
            marks: marks::Finder::new(config.kinds.keys()).map_err(|error| failed(&error))?,
            national: national::IDS.iter().filter(|id| is_on(id.kind)).collect(),
            injection: injection.map_err(|error| failed(&error))?,
            words: (words.collect::<Result<_, aho_corasick::BuildError>>())
                .map_err(|error| failed(&error))?,
            allowed: FxHashSet::default(),
            is_extended: is_on(Kind::INJECTION)
                || !config.patterns.is_empty()
                || !config.words.is_empty(),
            spans_spaces: is_on(Kind::INJECTION)
                || config.patterns.iter().any(|(_, pattern)| terms::spans_spaces(pattern)),
            config: config.clone(),
        };
        let pairs =
            config.kinds.keys().flat_map(|kind| config.allow.iter().map(|text| (*kind, text)));
        scanner.allowed = pairs.map(|(kind, text)| (kind, scanner.canonical(kind, text))).collect();
        Ok(scanner)
    }

    /// Looks with the field rules that name no place, and those that name this resource and tool.
    pub fn lens(&self, place: Option<(&Resource, &str)>) -> Lens<'_> {
        let applies = |(resource, tool): &(Resource, Option<_>)| {
            place.is_some_and(|place| {
                (resource == place.0 || matches!(resource, Resource::Upstream(name) if place.0.upstream() == Some(name))) && tool.as_deref().is_none_or(|tool: &str| tool == place.1)
            })
        };
        let fields = self.config.fields.iter();
        let fields =
            fields.filter(|rule| rule.places.is_empty() || rule.places.iter().any(applies));
        Lens { scanner: self, fields: fields.collect(), echoes: None }
    }

    /// Those that are on.
    pub fn kinds(&self) -> impl Iterator<Item = Kind> {
        self.config.kinds.keys().copied()
    }

    pub fn replacement(&self, kind: Kind) -> Replacement {
        self.config.kinds.get(&kind).copied().unwrap_or(Replacement::Redact)
    }
}

/// Something that a detector found, as a span of the string that it was given.
#[derive(Debug)]
struct Hit {
    sort: Sort,
    span: Range<usize>,
    /// What it reads as, where it was behind escapes.
    decoded: Option<String>,
    /// How many times it was percent-encoded.
    percent: u8,
}

#[derive(Debug)]
enum Sort {
    Value(Kind),
    /// An opened value that came back.
    Echo,
    /// The kind is unknown where a handle has been altered.
    Handle(Option<Kind>),
    Base64(Box<base64::Encoded>),
}

impl Hit {
    fn new(sort: Sort, span: Range<usize>) -> Self {
        Self { sort, span, decoded: None, percent: 0 }
    }

    fn value(kind: Kind, span: Range<usize>) -> Self {
        Self::new(Sort::Value(kind), span)
    }

    fn text<'a>(&'a self, within: &'a str) -> &'a str {
        self.decoded.as_deref().or(within.get(self.span.clone())).unwrap_or_default()
    }
}

#[cfg(test)]
mod tests;
