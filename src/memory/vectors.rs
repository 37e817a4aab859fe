//! Finding the vectors that are nearest to one.
//!
//! Every search scans 8-bit copies. At a sidecar's sizes that is about as quick as a graph, and it
//! needs no building, loses nothing to deletes or filters, and has the same recall on any data.
//! The copies only suggest candidates: what is returned is read from the store.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::BuildHasher;
use std::sync::{Arc, PoisonError, RwLock, RwLockWriteGuard};

use base64::prelude::{BASE64_STANDARD, Engine};
use fearless_simd::{Level, dispatch};
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::OnceCell;

use super::head::Head;
use super::{Memory, Version, Wanted};
use crate::call::Name;
use crate::clock::Time;
use crate::state::Error;

/// A value with more fields and elements is a candidate for every filter.
pub(super) const MAX_TERMS: usize = 32;
/// Of the values in a filter. Each is looked for in every item.
const MAX_FILTER: usize = 100;

/// It has the length 1, so a dot product is a cosine.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Vector(pub(super) Arc<[f32]>);

/// For each of some top-level fields, the values of which it must have one.
#[derive(Clone, Debug, Default)]
pub struct Filter(pub(super) Vec<Vec<String>>);

#[derive(Debug)]
pub struct Vectors {
    dimensions: usize,
    table: RwLock<Table>,
    loaded: OnceCell<()>,
}

#[derive(Debug, Default)]
struct Table {
    codes: Vec<i8>,
    rows: Vec<Row>,
    places: BTreeMap<Id, usize>,
}

/// An item's keyed hash, and a version's number.
type Id = ([u8; 16], u64);

#[derive(Debug)]
struct Row {
    id: Id,
    owner: u64,
    scale: f32,
    expires: i64,
    terms: Option<Box<[u32]>>,
}

impl Vector {
    /// `None` unless it has a direction.
    pub fn new(numbers: &[f64]) -> Option<Self> {
        let length = numbers.iter().map(|number| number * number).sum::<f64>().sqrt();
        length
            .is_normal()
            .then(|| Self(numbers.iter().map(|number| (number / length) as f32).collect()))
    }

    pub fn cosine(&self, other: &Self) -> Option<f64> {
        let products = self.0.iter().zip(&*other.0).map(|(a, b)| f64::from(*a) * f64::from(*b));
        (self.0.len() == other.0.len()).then(|| products.sum::<f64>().clamp(-1.0, 1.0))
    }

    /// Tells it from others, in a few characters.
    pub fn digest(&self) -> String {
        let bytes: Vec<_> = self.0.iter().flat_map(|number| number.to_le_bytes()).collect();
        BASE64_STANDARD.encode(crate::segment::sha256(&[&bytes]).split_at(18).0)
    }

    fn quantised(&self) -> (Vec<i8>, f32) {
        let scale = self.0.iter().fold(f32::MIN_POSITIVE, |most, it| most.max(it.abs())) / 127.0;
        (self.0.iter().map(|number| (number / scale).round() as i8).collect(), scale)
    }
}

impl From<Vector> for String {
    fn from(vector: Vector) -> Self {
        BASE64_STANDARD.encode(vector.0.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>())
    }
}

impl TryFrom<String> for Vector {
    type Error = base64::DecodeError;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        let bytes = BASE64_STANDARD.decode(text)?;
        Ok(Self(bytes.as_chunks().0.iter().copied().map(f32::from_le_bytes).collect()))
    }
}

impl Filter {
    /// `None` unless it is an object of scalars and lists of them.
    pub fn parse(json: &[u8]) -> Option<Self> {
        let fields: serde_json::Map<_, _> = serde_json::from_slice(json).ok()?;
        let each =
            fields.iter().map(|(name, value)| terms_of(name, value).collect::<Option<Vec<_>>>());
        let all: Vec<_> = each.collect::<Option<_>>()?;
        (all.iter().map(|any| any.len().max(1)).sum::<usize>() <= MAX_FILTER).then_some(Self(all))
    }

    pub fn admits(&self, json: &[u8]) -> bool {
        self.0.is_empty() || {
            let terms = terms(json);
            self.0.iter().all(|any| any.iter().any(|term| terms.contains(term)))
        }
    }
}

/// A field that cannot be read, such as a number out of range, matches nothing.
pub(super) fn terms(json: &[u8]) -> Vec<String> {
    let fields: BTreeMap<String, &RawValue> = serde_json::from_slice(json).unwrap_or_default();
    let each = fields.iter().map(|(name, raw)| {
        let value = serde_json::from_str(raw.get()).ok()?;
        Some(terms_of(name, &value).flatten().collect::<Vec<_>>())
    });
    each.flatten().flatten().collect()
}

/// One spelling of each value that a field has or holds.
fn terms_of<'a>(name: &'a str, value: &'a Value) -> impl Iterator<Item = Option<String>> + 'a {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice).iter().map(move |value| {
        match value {
            Value::Array(_) | Value::Object(_) => None,
            // Rust writes 7.0 as 7.
            Value::Number(number) if number.is_f64() => {
                Some(format!("{name:?}{}", number.as_f64()?))
            }
            _ => Some(format!("{name:?}{value}")),
        }
    })
}

/// With one side widened beforehand, this compiles to three instructions for sixteen numbers.
#[inline(always)]
fn dot(query: &[i16], codes: &[i8]) -> i32 {
    query.iter().zip(codes).fold(0, |sum, (a, b)| sum.wrapping_add(i32::from(*a) * i32::from(*b)))
}

fn short(text: &str) -> u32 {
    FxBuildHasher.hash_one(text) as u32
}

impl Vectors {
    pub fn new(dimensions: usize) -> Self {
        Self { dimensions, table: RwLock::default(), loaded: OnceCell::new() }
    }

    fn table(&self) -> RwLockWriteGuard<'_, Table> {
        self.table.write().unwrap_or_else(PoisonError::into_inner)
    }

    /// Adds a version. With its item's head, it also drops those that are no longer current.
    fn note(&self, version: &Version, head: Option<&Head>) {
        let mut hash = [0; 16];
        let _ = hex::decode_to_slice(version.hash.trim_start_matches("h1:"), &mut hash);
        let vector = version
            .vector
            .as_ref()
            .filter(|it| it.0.len() == self.dimensions && version.ended.is_none());
        let row = vector.map(|vector| {
            let ((codes, scale), terms) = (vector.quantised(), terms(&version.value));
            let terms =
                (terms.len() <= MAX_TERMS).then(|| terms.iter().map(|it| short(it)).collect());
            let owner = FxBuildHasher.hash_one(version.provenance.owner.as_deref());
            (
                Row {
                    id: (hash, version.number),
                    owner,
                    scale,
                    expires: version.listed_until(),
                    terms,
                },
                codes,
            )
        });
        let mut table = self.table();
        let known = table.places.range((hash, 0)..=(hash, u64::MAX)).map(|(id, _)| *id);
        let is_old = |(_, number): &Id| {
            *number == version.number
                || head.is_some_and(|head| ![head.released, head.newest].contains(number))
        };
        for id in known.filter(is_old).collect::<Vec<_>>() {
            table.remove(id, self.dimensions);
        }
        if let Some((row, codes)) = row {
            let place = table.rows.len();
            table.places.insert(row.id, place);
            table.rows.push(row);
            table.codes.extend(codes);
        }
    }

    /// The best first.
    fn nearest(
        &self,
        query: &Vector,
        owner: Option<&str>,
        filter: &Filter,
        count: usize,
        now: Time,
    ) -> Vec<Id> {
        let wanted: Vec<Vec<_>> =
            filter.0.iter().map(|any| any.iter().map(|it| short(it)).collect()).collect();
        let ((query, _), owner) = (query.quantised(), FxBuildHasher.hash_one(owner));
        let fits =
            |terms: &[u32]| wanted.iter().all(|any| any.iter().any(|term| terms.contains(term)));
        let table = self.table.read().unwrap_or_else(PoisonError::into_inner);
        let (mut best, query) = (
            BinaryHeap::with_capacity(count + 1),
            Vec::from_iter(query.into_iter().map(i16::from)),
        );
        dispatch!(Level::new(), _simd => {
            for (row, codes) in table.rows.iter().zip(table.codes.chunks_exact(self.dimensions)) {
                let is_there = row.owner == owner && row.expires > now.micros();
                if !(is_there && row.terms.as_deref().is_none_or(fits)) {
                    continue;
                }
                // At most 127 times the query's length, so a thousandth is fine enough and fits.
                let found = ((dot(&query, codes) as f32 * row.scale * 1000.0) as i64, row.id);
                if best.len() < count || best.peek().is_some_and(|Reverse(worst)| found > *worst) {
                    best.push(Reverse(found));
                    (best.len() > count).then(|| best.pop());
                }
            }
        });
        best.into_sorted_vec().into_iter().map(|Reverse((_, id))| id).collect()
    }

    pub fn forget_expired(&self, now: Time) {
        let mut table = self.table();
        let expired = table.rows.iter().filter(|row| row.expires <= now.micros());
        for id in expired.map(|row| row.id).collect::<Vec<_>>() {
            table.remove(id, self.dimensions);
        }
    }
}

impl Table {
    fn remove(&mut self, id: Id, dimensions: usize) {
        let Some(place) = self.places.remove(&id) else { return };
        self.rows.swap_remove(place);
        let end = self.rows.len() * dimensions;
        self.codes.copy_within(end.., place * dimensions);
        self.codes.truncate(end);
        self.rows.get(place).map(|moved| self.places.insert(moved.id, place));
    }
}

impl Memory {
    /// Keeps the copies in step with a version that has been stored.
    pub(super) fn index(&self, version: &Version, head: Option<&Head>) {
        match (self.vectors.get(&version.namespace), self.store.shared()) {
            (Some(vectors), None) => vectors.note(version, head),
            (Some(_), Some(_)) => self.drop_vector_rows(version, head),
            (None, _) => {}
        }
    }

    /// Up to `count` items that may be the nearest, the best first. One can come twice.
    pub async fn nearest(
        &self,
        (namespace, owner): (&Name, Option<String>),
        (query, filter): (Vector, Filter),
        count: usize,
        now: Time,
    ) -> Result<Vec<Wanted>, Error> {
        let wanted = |hash| Wanted { namespace: namespace.clone(), hash, number: None };
        if let Some(shared) = self.store.shared() {
            let hashes = self.nearest_rows(
                shared,
                (namespace, owner.as_deref()),
                (&query, &filter),
                (count, now),
            );
            return Ok(hashes.await?.into_iter().map(wanted).collect());
        }
        let vectors = self.load_vectors(namespace).await?.clone();
        let scan = move || vectors.nearest(&query, owner.as_deref(), &filter, count, now);
        let ids = tokio::task::spawn_blocking(scan).await.or(Err(Error::Unavailable))?;
        Ok(ids.into_iter().map(|(hash, _)| wanted(format!("h1:{}", hex::encode(hash)))).collect())
    }

    /// Reads a namespace's vectors from the store, once. Writes meanwhile are noted as they come.
    pub async fn load_vectors(&self, namespace: &Name) -> Result<&Arc<Vectors>, Error> {
        let vectors = self.vectors.get(namespace).ok_or(Error::Unavailable)?;
        let load = async || {
            let (start, mut after, now) =
                (format!("listed/{namespace}/"), String::new(), Time::now());
            loop {
                let page = self.store.scan(start.clone(), after, 1000, now).await?;
                let Some((last, _)) = page.last() else { return Ok(()) };
                after = last.clone();
                let heads = self
                    .heads(page.iter().filter_map(|(key, _)| key.rsplit('/').next()).collect(), now)
                    .await?;
                let mut keys: Vec<_> = (heads.iter())
                    .flat_map(|(hash, (head, _))| {
                        [head.released, head.newest].map(|it| Version::store_key(hash, it))
                    })
                    .collect();
                keys.dedup();
                while !keys.is_empty() {
                    let entries = self.store.get_within(keys.clone(), 4 << 20, now).await?;
                    keys.drain(..entries.len());
                    for entry in entries.into_iter().flatten() {
                        vectors.note(&Version::decode(&entry.value)?, None);
                    }
                }
            }
        };
        vectors.loaded.get_or_try_init(load).await.map(|()| vectors)
    }
}
