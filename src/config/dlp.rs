//! `[dlp]` and `[handles]`: what is looked for, and what takes its place.

use std::collections::BTreeMap;
use std::time::Duration;

use regex::Regex;
use serde::Deserialize;
use toml::Spanned;

use super::check::{Strings, at, pattern, steps};
use super::value::{Number, duration};
use super::{Config, Origin, Protocol};
use crate::call::{Kind, Name, Resource};
use crate::source::{Problem, Source};

const MAX_WORD_BYTES: usize = 4 << 20;

#[derive(Clone, Debug)]
pub struct Dlp {
    /// Every kind that is on, with what takes the place of its values.
    pub kinds: BTreeMap<Kind, Replacement>,
    /// That of phone numbers which are written without one.
    pub calling_code: u16,
    pub patterns: Vec<(Kind, Regex)>,
    pub words: Vec<(Kind, Vec<String>)>,
    pub allow: Vec<String>,
    pub allow_patterns: Vec<Regex>,
    pub fields: Vec<FieldRule>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Replacement {
    Handle,
    Redact,
    Mask,
    Hash,
}

#[derive(Clone, Debug)]
pub struct FieldRule {
    /// `*` is any one step.
    pub steps: Vec<String>,
    /// The steps may start at any depth.
    pub floating: bool,
    /// `None` is never scanned.
    pub kind: Option<Kind>,
    /// Where it applies, with a tool's name or for all of them. None at all is everywhere.
    pub places: Vec<(Resource, Option<Name>)>,
}

#[derive(Clone, Copy, Debug, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub struct Handles {
    pub scope: Scope,
    #[serde(deserialize_with = "duration")]
    pub retention: Duration,
}

/// Who shares handles.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Scope {
    Gateway,
    Agent,
    User,
    Session,
}

impl Default for Handles {
    fn default() -> Self {
        Self { scope: Scope::Gateway, retention: Duration::from_secs(30 * 24 * 3600) }
    }
}

impl Default for Dlp {
    fn default() -> Self {
        let (patterns, words, allow, allow_patterns, fields) = Default::default();
        let kinds = Kind::ALWAYS.into_iter().map(with_usual_replacement).collect();
        Self { kinds, calling_code: 1, patterns, words, allow, allow_patterns, fields }
    }
}

fn with_usual_replacement(kind: Kind) -> (Kind, Replacement) {
    let personal = kind != Kind::SECRET && kind != Kind::INJECTION;
    (kind, if personal { Replacement::Handle } else { Replacement::Redact })
}

impl Dlp {
    /// The kind of this name, if it is on.
    pub fn kind(&self, name: &str, error: &dyn Fn(String) -> Problem) -> Result<Kind, Problem> {
        self.kinds.keys().copied().find(|kind| kind.0 == name).ok_or_else(|| {
            let off = |key| error(format!("the DLP kind `{name}` is off")).help(key);
            match name {
                "injection" => off("set `dlp.injection = true`"),
                _ if Kind::NATIONAL.iter().any(|kind| kind.0 == name) => {
                    off("add its country to `dlp.countries`")
                }
                _ => {
                    let problem = error(format!(
                        "`{name}` is not a DLP kind, built in or under `[dlp.kinds]`"
                    ));
                    let close = self
                        .kinds
                        .keys()
                        .map(|kind| kind.0)
                        .filter(|known| strsim::damerau_levenshtein(known, name) < 3);
                    match close.collect::<Vec<_>>() {
                        close if close.is_empty() => {
                            problem.help(format!("declare it with `[dlp.kinds.{name}]`"))
                        }
                        close => problem.suggest(name, close),
                    }
                }
            }
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields, default)]
pub(super) struct DlpFile {
    countries: Vec<Spanned<String>>,
    calling_code: Option<Spanned<Number>>,
    injection: bool,
    allow: Vec<Spanned<String>>,
    allow_patterns: Vec<Spanned<String>>,
    kinds: BTreeMap<Spanned<String>, KindFile>,
    fields: Vec<FieldFile>,
    replace: BTreeMap<Spanned<String>, Replacement>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct KindFile {
    pattern: Option<Spanned<String>>,
    #[serde(default)]
    words: Vec<String>,
    words_file: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct FieldFile {
    pointer: Spanned<Strings>,
    kind: Option<Spanned<String>>,
    scan: Option<bool>,
    #[serde(default)]
    upstreams: Vec<Spanned<String>>,
    #[serde(default)]
    tools: Vec<Spanned<String>>,
    #[serde(default)]
    memory: Vec<Spanned<String>>,
}

impl DlpFile {
    /// `config` is complete but for this section.
    pub fn compile(self, config: &Config, origin: &Origin<'_>) -> Result<Dlp, Problem> {
        let (source, mut dlp) = (origin.source, Dlp::default());
        for given in self.allow {
            dlp.allow.push(at(source, given, single_value)?);
        }
        for country in self.countries {
            dlp.kinds
                .extend(at(source, country, national)?.into_iter().map(with_usual_replacement));
        }
        dlp.kinds.extend(self.injection.then(|| with_usual_replacement(Kind::INJECTION)));
        if let Some(code) = self.calling_code {
            let unfit = || "expected a country's calling code, such as 44".to_owned();
            dlp.calling_code = at(source, code, |code| {
                code.0.parse().ok().filter(|code| (1..=998).contains(code)).ok_or_else(unfit)
            })?;
        }
        for given in self.allow_patterns {
            dlp.allow_patterns.push(at(source, given, |text| nonempty_pattern(&text))?);
        }
        let mut undetected = Vec::new();
        for (name, file) in self.kinds {
            let span = name.span();
            let kind = at(source, name, new_kind)?;
            dlp.kinds.extend([with_usual_replacement(kind)]);
            let words = file.read_words(origin)?;
            if words.iter().map(String::len).sum::<usize>() > MAX_WORD_BYTES {
                return Err(source.error(span, "a kind's words are at most 4 MiB together"));
            }
            if words.is_empty() && file.pattern.is_none() {
                undetected.push((kind, span));
            }
            dlp.words.extend((!words.is_empty()).then_some((kind, words)));
            if let Some(given) = file.pattern {
                dlp.patterns.push((kind, at(source, given, |text| nonempty_pattern(&text))?));
            }
        }
        for field in self.fields {
            let rules = field.compile(&dlp, config, source)?;
            dlp.fields.extend(rules);
        }
        undetected.retain(|(kind, _)| dlp.fields.iter().all(|field| field.kind != Some(*kind)));
        if let Some((_, span)) = undetected.pop() {
            let message = "this kind needs a `pattern`, `words`, or an entry in `[[dlp.fields]]`";
            return Err(source.error(span, message));
        }
        for (name, replacement) in self.replace {
            let kind = dlp.kind(name.get_ref(), &|message| source.error(name.span(), message))?;
            dlp.kinds.insert(kind, replacement);
        }
        Ok(dlp)
    }
}

fn national(country: String) -> Result<Vec<Kind>, String> {
    let code = |kind: &Kind| kind.0.get(..2).unwrap_or_default().to_ascii_uppercase();
    let wanted = country.trim().to_ascii_uppercase().replace("UK", "GB");
    let kinds: Vec<_> = Kind::NATIONAL.into_iter().filter(|kind| code(kind) == wanted).collect();
    if !kinds.is_empty() || wanted == "US" {
        return Ok(kinds);
    }
    let mut known: Vec<_> = Kind::NATIONAL.iter().map(code).collect();
    known.dedup();
    Err(format!("no id of this country is built in; there are {} and US", known.join(", ")))
}

/// The config is read once, so the name is kept for the life of the process.
fn new_kind(name: String) -> Result<Kind, String> {
    let mut built_in = Kind::ALWAYS.iter().chain(&Kind::NATIONAL).chain([&Kind::INJECTION]);
    let fits = name.len() <= 32
        && name.starts_with(|c: char| c.is_ascii_lowercase())
        && name.bytes().all(|b| b.is_ascii_lowercase() || b.is_ascii_digit() || b == b'_');
    match (built_in.find(|kind| kind.0 == name), fits) {
        (Some(kind), _) if Kind::ALWAYS.contains(kind) => Ok(*kind),
        (Some(_), _) => Err("this is the name of a built-in kind".into()),
        (None, true) => Ok(Kind(name.leak())),
        (None, false) => {
            Err("a kind's name is a small letter, then up to 31 small letters, digits and `_`"
                .into())
        }
    }
}

fn single_value(text: String) -> Result<String, String> {
    let is_network = text
        .split_once('/')
        .is_some_and(|(address, _)| address.parse::<std::net::IpAddr>().is_ok());
    match is_network || text.starts_with(['*', '@']) {
        true => {
            Err("`allow` lists single values; for a domain or a network, use `allow_patterns`"
                .into())
        }
        false => Ok(text),
    }
}

fn nonempty_pattern(text: &str) -> Result<Regex, String> {
    if text.contains('\u{8}') {
        return Err(
            "in double quotes `\\b` is a backspace; put the pattern in single quotes".into()
        );
    }
    let compiled = pattern(text)?;
    match regex_syntax::parse(text).ok().and_then(|parsed| parsed.properties().minimum_len()) {
        Some(1..) => Ok(compiled),
        _ => Err("this pattern matches empty text, or nothing".into()),
    }
}

impl KindFile {
    fn read_words(&self, origin: &Origin<'_>) -> Result<Vec<String>, Problem> {
        let file = self.words_file.as_ref().map(|file| origin.file(file, Source::read_exactly));
        let file = file.transpose()?;
        let lines = file.iter().flat_map(|file| file.text().lines());
        let spaced = |phrase: &str| phrase.split_whitespace().collect::<Vec<_>>().join(" ");
        let words = self.words.iter().map(String::as_str).chain(lines).map(spaced);
        Ok(words.filter(|word| !word.is_empty()).collect())
    }
}

impl FieldFile {
    fn compile(
        self,
        dlp: &Dlp,
        config: &Config,
        source: &Source,
    ) -> Result<Vec<FieldRule>, Problem> {
        let kind = match (&self.kind, self.scan) {
            (Some(name), None) => {
                Some(dlp.kind(name.get_ref().trim(), &|text| source.error(name.span(), text))?)
            }
            (None, Some(false)) => None,
            _ => {
                let message = "a field has either a `kind` or `scan = false`";
                return Err(source.error(self.pointer.span(), message));
            }
        };
        let places = self.places(config, source)?;
        let rule = |pointer: &str| {
            let mut steps = steps(pointer)?;
            let floating = steps.first().is_some_and(|step| step == "**");
            steps.drain(..usize::from(floating));
            if steps.iter().any(|step| step.len() > 1 && step.contains('*')) {
                return Err("`*` stands for a whole step, and `**` may only be the first".into());
            }
            Ok(FieldRule { steps, floating, kind, places: places.clone() })
        };
        at(source, self.pointer, |pointers| pointers.each(rule))
    }

    fn places(
        &self,
        config: &Config,
        source: &Source,
    ) -> Result<Vec<(Resource, Option<Name>)>, Problem> {
        let find = |given: &Spanned<String>, name: &str, what: &str, known: Vec<&Name>| {
            let problem = || source.error(given.span(), format!("`{name}` is not {what}"));
            let found = known.iter().find(|known| &****known == name).map(|name| (*name).clone());
            found.ok_or_else(|| problem().suggest(name, known.iter().map(|name| &***name)))
        };
        let upstream =
            |given, name| find(given, name, "an upstream", config.upstreams.keys().collect());
        let mut places = Vec::new();
        for given in &self.upstreams {
            places.push((Resource::Upstream(upstream(given, given.get_ref().trim())?), None));
        }
        for given in &self.memory {
            let known = config.memory.keys().collect();
            let name = find(given, given.get_ref().trim(), "a memory namespace", known)?;
            places.push((Resource::Memory(name), None));
        }
        for given in &self.tools {
            let unfit = || source.error(given.span(), "a tool is named as `UPSTREAM.TOOL`");
            let (name, tool) = given.get_ref().trim().split_once('.').ok_or_else(unfit)?;
            let name = upstream(given, name)?;
            // An MCP server's tools are not known until they are pinned.
            let http = config.upstreams.get(&name).filter(|found| found.protocol == Protocol::Http);
            let tool = http.map_or(Ok(tool.into()), |http| {
                find(given, tool, "a declared tool of that upstream", http.tools.keys().collect())
            })?;
            places.push((Resource::Upstream(name), Some(tool)));
        }
        Ok(places)
    }
}
