//! `[memory.*]`, and the collections of an outside store, which take the same settings.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::value::{Amount, Identifier, List, Period, Size};
use super::{Config, Origin, States, Validator};
use crate::call::{Action, Author, Code, Cost, Label, Name, Provenance, Refusal, Resource};
use crate::clock::Time;
use crate::source::{Problem, Source};

#[derive(Clone, Debug)]
pub struct Namespace {
    pub tier: Tier,
    pub owner: Owner,
    schema: Option<Arc<Validator>>,
    pub max_size: usize,
    pub retention: Option<Duration>,
    /// The labels that are held back. If there are none, any.
    pub quarantine: Option<BTreeSet<Label>>,
    pub max_results: usize,
    costs: Costs,
    pub ttl: Option<Duration>,
    pub stale_after: Option<Duration>,
}

#[derive(Clone, Debug)]
pub enum Tier {
    Scratch { sliding: bool, max_bytes: usize, checkpoint_every: Option<Duration> },
    Log { max_entries: u64 },
    Persistent { states: Option<States> },
    Vector { dimensions: usize, embeddings: Option<Embeddings> },
    Blob,
    Outside,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, serde::Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Owner {
    #[default]
    Shared,
    Agent,
    User,
    Session,
}

#[derive(Clone, Debug)]
pub struct Embeddings {
    pub upstream: Name,
    pub model: String,
    pub path: String,
    /// The model is asked for vectors of the namespace's size.
    pub shorten: bool,
}

#[derive(Clone, Copy, Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
struct Costs {
    read: Option<Amount>,
    write: Option<Amount>,
    delete: Option<Amount>,
}

impl Namespace {
    /// Refuses a value that is too large, or does not fit the schema.
    pub fn check(&self, json: &[u8]) -> Result<(), Refusal> {
        self.check_size(json.len())?;
        self.schema.as_ref().map_or(Ok(()), |schema| schema.validate(json, "it")).map_err(|cause| {
            let reason = format!("the value does not fit its namespace's schema: {cause}");
            Refusal::new(Code::SchemaViolation, reason)
        })
    }

    pub fn check_size(&self, bytes: usize) -> Result<(), Refusal> {
        let reason = || format!("a value is over its `max_size` of {} bytes", self.max_size);
        (bytes <= self.max_size).then_some(()).ok_or_else(|| Refusal::new(Code::TooLarge, reason()))
    }

    pub fn has_schema(&self) -> bool {
        self.schema.is_some()
    }

    /// Whether what has this provenance waits for a person.
    pub fn quarantines(&self, provenance: &Provenance) -> bool {
        let Provenance { labels, author, confirmed, discarded, .. } = provenance;
        let holds = |held: &BTreeSet<Label>| {
            labels.iter().any(|label| held.is_empty() || held.contains(label))
        };
        let is_vouched_for = *author == Author::Human || confirmed.is_some();
        discarded.is_some() || (!is_vouched_for && self.quarantine.as_ref().is_some_and(holds))
    }

    pub fn retains_until(&self, provenance: &Provenance) -> Option<Time> {
        self.retention.map(|retention| provenance.written_at.after(retention))
    }

    pub fn cost(&self, action: &Action) -> Option<Cost> {
        let amount = match action {
            Action::Read => self.costs.read,
            Action::Write => self.costs.write,
            Action::Delete => self.costs.delete,
            _ => None,
        };
        amount.map(|amount| amount.0)
    }

    pub fn states(&self) -> Option<&States> {
        if let Tier::Persistent { states } = &self.tier { states.as_ref() } else { None }
    }

    pub(super) fn of_collection() -> Self {
        Self {
            tier: Tier::Outside,
            owner: Owner::Shared,
            schema: None,
            max_size: usize::MAX,
            retention: None,
            quarantine: None,
            max_results: 10_000,
            costs: Costs::default(),
            ttl: None,
            stale_after: None,
        }
    }
}

impl Config {
    /// The settings of a native namespace, or of a store's collection.
    pub fn namespace(&self, resource: &Resource) -> Option<&Namespace> {
        let Resource::Memory(name) = resource else { return None };
        let Some((upstream, collection)) = name.split_once('/') else {
            return self.memory.get(name);
        };
        Some(self.upstreams.get(upstream)?.store.as_ref()?.collection(collection))
    }

    pub fn has_vectors(&self) -> bool {
        self.memory.values().any(|it| matches!(it.tier, Tier::Vector { .. }))
    }

    pub fn namespaces(&self) -> impl Iterator<Item = &Namespace> {
        let stores = self.upstreams.values().filter_map(|upstream| upstream.store.as_ref());
        let collections =
            stores.flat_map(|store| store.collections.values().chain([&store.others]));
        self.memory.values().chain(collections)
    }

    /// Those that a session can gain on this gateway. A peer may bring others.
    pub fn labels(&self) -> BTreeSet<&str> {
        let of_upstreams = self.upstreams.values().flat_map(|upstream| {
            upstream.labels.iter().chain(upstream.tools.values().flat_map(|tool| &tool.labels))
        });
        let of_agents = self.agents.values().flat_map(|agent| &agent.labels);
        let has_store = self.upstreams.values().any(|upstream| upstream.store.is_some());
        (of_upstreams.chain(of_agents).chain(&self.sessions.labels).map(|label| &**label))
            .chain(has_store.then_some(Provenance::UNVERIFIED))
            .collect()
    }
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
enum TierName {
    Scratch,
    Log,
    #[default]
    Persistent,
    Vector,
    Blob,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected true, false or a list of labels")]
enum QuarantineFile {
    Any(bool),
    Labels(List<Identifier>),
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "expected the path of a JSON Schema, or the schema as a table")]
enum SchemaFile {
    Path(String),
    Table(serde_json::Map<String, serde_json::Value>),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct EmbeddingsFile {
    upstream: Identifier,
    model: String,
    path: Option<String>,
    #[serde(default)]
    shorten: bool,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct NamespaceFile {
    tier: Option<Spanned<TierName>>,
    owner: Option<Spanned<Owner>>,
    schema: Option<Spanned<SchemaFile>>,
    max_size: Option<Size>,
    retention: Option<Period>,
    quarantine: Option<Spanned<QuarantineFile>>,
    max_results: Option<Spanned<usize>>,
    #[serde(default)]
    cost: Costs,
    ttl: Option<Spanned<Period>>,
    stale_after: Option<Spanned<Period>>,
    sliding: Option<Spanned<bool>>,
    max_bytes: Option<Spanned<Size>>,
    checkpoint_every: Option<Spanned<Period>>,
    max_entries: Option<Spanned<usize>>,
    states: Option<States>,
    dimensions: Option<Spanned<usize>>,
    embeddings: Option<EmbeddingsFile>,
}

impl NamespaceFile {
    /// `section` is where its name stands.
    pub fn compile(
        mut self,
        section: Range<usize>,
        is_native: bool,
        origin: &Origin<'_>,
    ) -> Result<Namespace, Problem> {
        let name = self.tier.as_ref().map(|tier| *tier.get_ref()).unwrap_or_default();
        let (name, source) = (is_native.then_some(name), origin.source);
        self.refuse_idle_keys(name, &section, source)?;
        let (tier, usual) = (self.tier(name, section.clone(), source)?, Namespace::of_collection());
        let quarantine = match self.quarantine.map(|given| (given.span(), given.into_inner())) {
            None | Some((_, QuarantineFile::Any(false))) => None,
            Some((span, QuarantineFile::Labels(labels))) if labels.0.is_empty() => {
                return Err(source.error(span, "this is empty; `true` stands for any label"));
            }
            Some((_, QuarantineFile::Labels(labels))) => Some(labels.names()),
            Some((_, QuarantineFile::Any(true))) => Some(BTreeSet::new()),
        };
        let (owner, max_size) = match tier {
            Tier::Scratch { max_bytes, .. } => (Owner::Session, max_bytes / 2),
            Tier::Blob => (usual.owner, 100 << 20),
            _ => (usual.owner, usual.max_size),
        };
        if let (Tier::Scratch { max_bytes, .. }, Some(Size(most))) = (&tier, &self.max_size)
            && most > max_bytes
        {
            return Err(
                source.error(section, "`max_size` is over `max_bytes`, which all items share")
            );
        }
        Ok(Namespace {
            tier,
            owner: self.owner.map_or(owner, Spanned::into_inner),
            schema: self.schema.map(|given| schema(given, origin)).transpose()?,
            max_size: self.max_size.map_or(max_size, |size| size.0),
            retention: self.retention.map(|period| period.0),
            quarantine,
            max_results: up_to(self.max_results, 10_000, source)?.unwrap_or(if is_native {
                1000
            } else {
                usual.max_results
            }),
            costs: self.cost,
            ttl: self.ttl.map(|period| period.get_ref().0),
            stale_after: self.stale_after.map(|period| period.get_ref().0),
        })
    }

    fn tier(
        &mut self,
        name: Option<TierName>,
        section: Range<usize>,
        source: &Source,
    ) -> Result<Tier, Problem> {
        Ok(match name {
            None => Tier::Outside,
            Some(TierName::Blob) => Tier::Blob,
            Some(TierName::Scratch) => Tier::Scratch {
                sliding: self.sliding.take().is_some_and(Spanned::into_inner),
                max_bytes: self.max_bytes.take().map_or(16 << 20, |size| size.get_ref().0),
                checkpoint_every: self.checkpoint_every.take().map(|every| every.get_ref().0),
            },
            Some(TierName::Log) => Tier::Log {
                max_entries: up_to(self.max_entries.take(), 10_000, source)?.unwrap_or(1000) as u64,
            },
            Some(TierName::Persistent) => Tier::Persistent { states: self.states.take() },
            Some(TierName::Vector) => Tier::Vector {
                dimensions: up_to(self.dimensions.take(), 4096, source)?
                    .ok_or_else(|| source.error(section, "the vector tier needs `dimensions`"))?,
                embeddings: self.embeddings.take().map(|file| Embeddings {
                    upstream: file.upstream.0,
                    shorten: file.shorten,
                    model: file.model.trim().to_owned(),
                    path: file.path.as_deref().unwrap_or("embeddings").trim().to_owned(),
                }),
            },
        })
    }

    fn refuse_idle_keys(
        &self,
        tier: Option<TierName>,
        section: &Range<usize>,
        source: &Source,
    ) -> Result<(), Problem> {
        fn at<T>(key: &Option<Spanned<T>>) -> Option<Range<usize>> {
            key.as_ref().map(Spanned::span)
        }
        let is = |name| tier == Some(name);
        let of_scratch = at(&self.sliding).or(at(&self.max_bytes)).or(at(&self.checkpoint_every));
        let here = |given: bool| given.then(|| section.clone());
        let needs = [
            (
                at(&self.tier).or(at(&self.ttl)).or(at(&self.stale_after)),
                tier.is_some(),
                "this key is for a namespace of the native API",
            ),
            (of_scratch, is(TierName::Scratch), "this key is for the scratch tier"),
            (at(&self.max_entries), is(TierName::Log), "this key is for the log tier"),
            (at(&self.dimensions), is(TierName::Vector), "this key is for the vector tier"),
            (
                here(self.embeddings.is_some()),
                is(TierName::Vector),
                "`embeddings` is for the vector tier",
            ),
            (
                here(self.states.is_some()),
                is(TierName::Persistent),
                "`states` is for the persistent tier",
            ),
            (
                at(&self.owner).or(at(&self.quarantine)),
                !is(TierName::Scratch),
                "this has no use for scratch memory, which only its own session reads",
            ),
            (
                at(&self.schema).or(at(&self.stale_after)),
                !is(TierName::Blob),
                "this key is not for the blob tier",
            ),
        ];
        let idle =
            needs.into_iter().find_map(|(span, met, why)| Some((span.filter(|_| !met)?, why)));
        idle.map_or(Ok(()), |(span, why)| Err(source.error(span, why)))
    }
}

/// The namespaces, and where each is declared.
pub(super) type Sections = BTreeMap<Name, Range<usize>>;

impl Config {
    /// What a namespace says of upstreams, which are read after it.
    pub(super) fn check_memory(&self, sections: Sections, source: &Source) -> Result<(), Problem> {
        for ((name, namespace), span) in self.memory.iter().zip(sections.into_values()) {
            if self.upstreams.get(name).is_some_and(|upstream| upstream.store.is_some()) {
                return Err(source.error(span, "a memory store among the upstreams has this name"));
            }
            let Tier::Vector { embeddings: Some(Embeddings { upstream, .. }), .. } =
                &namespace.tier
            else {
                continue;
            };
            let http = self.upstreams.iter().filter(|(_, it)| {
                it.is_http_tool() && !matches!(it.endpoint, super::Endpoint::Local)
            });
            let known: Vec<_> = http.map(|(name, _)| &**name).collect();
            if !known.contains(&&**upstream) {
                let message = format!("`embeddings` names `{upstream}`, which is no HTTP upstream");
                return Err(source.error(span, message).suggest(upstream, known));
            }
        }
        Ok(())
    }
}

fn up_to(
    given: Option<Spanned<usize>>,
    most: usize,
    source: &Source,
) -> Result<Option<usize>, Problem> {
    match given {
        Some(given) if !(1..=most).contains(given.get_ref()) => {
            Err(source.error(given.span(), format!("expected a whole number from 1 to {most}")))
        }
        _ => Ok(given.map(Spanned::into_inner)),
    }
}

fn schema(given: Spanned<SchemaFile>, origin: &Origin<'_>) -> Result<Arc<Validator>, Problem> {
    let span = given.span();
    let schema = match given.into_inner() {
        SchemaFile::Path(path) if path.trim().ends_with(".json") => {
            origin.file(&path, Source::read)?.json()?
        }
        SchemaFile::Path(path) => origin.file(&path, Source::read)?.json_or_yaml()?,
        SchemaFile::Table(table) => table.into(),
    };
    Validator::new(schema)
        .map(Arc::new)
        .map_err(|cause| origin.source.error(span, format!("this schema cannot be used: {cause}")))
}
