//! What is stored of an item: one of its versions.

use std::sync::Arc;

use bytes::Bytes;
use serde::{Deserialize, Serialize};

use super::{Reference, Vector};
use crate::call::{Item, Name, Part, Provenance, Refusal, Resource};
use crate::clock::Time;
use crate::json::Rules;
use crate::state::{Change, Condition, Error, Operation};
use crate::trace;

/// English prose has about four, and JSON and other languages have fewer.
const BYTES_A_TOKEN: usize = 3;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Version {
    pub namespace: Name,
    pub key: String,
    pub hash: String,
    pub number: u64,
    pub provenance: Arc<Provenance>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub expires_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stale_at: Option<Time>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub ended: Option<End>,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub vector: Option<Vector>,
    /// The id of the record of the last call that revoked it, even if that was taken back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub revoked_by: Option<String>,
    /// That of the record of the rollback or the restore that last revoked it or took that back.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub amended_by: Option<String>,
    /// When such a record made it. A copy keeps the `written_at` of its source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored_at: Option<Time>,
    /// The JSON as it was written.
    #[serde(skip)]
    pub value: Bytes,
    /// As of when it was read.
    #[serde(skip)]
    pub is_stale: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum End {
    Deleted,
    Invalidated,
    /// These two are set on a version that had a value. The others are versions of their own.
    Revoked,
    Erased,
}

impl Version {
    pub const PREFIX: &str = "version/";

    pub(super) fn store_key(hash: &str, number: u64) -> String {
        format!("{}{hash}/{number:020}", Self::PREFIX)
    }

    pub(super) fn change(&self) -> Result<Change, Error> {
        let mut stored = serde_json::to_vec(self).or(Err(Error::Unavailable))?;
        stored.extend([&b"\n"[..], &self.value].concat());
        Ok(Change {
            key: Self::store_key(&self.hash, self.number),
            condition: Condition::None,
            operation: Operation::Put { value: stored.into(), expires: self.expires_at },
        })
    }

    pub fn decode(stored: &Bytes) -> Result<Self, Error> {
        let end = memchr::memchr(b'\n', stored).ok_or(Error::Unavailable)?;
        let version = serde_json::from_slice(&stored.slice(..end)).or(Err(Error::Unavailable))?;
        Ok(Self { value: stored.slice(end + 1..), ..version })
    }

    pub fn reference(&self) -> Reference {
        let (namespace, hash) = (self.namespace.clone(), self.hash.clone());
        Reference { namespace, hash, version: Some(self.number) }
    }

    /// As the record of a read names it.
    pub fn recorded(&self) -> trace::Version {
        let record = Some(self.provenance.record.clone()).filter(|id| !id.is_empty());
        trace::Version { memory_key: self.hash.clone(), version: self.number, record }
    }

    /// As rules judge it.
    pub fn item(&self) -> Result<Item, Refusal> {
        Ok(Item {
            memory_key: Some(self.hash.clone()),
            resource: Some(Resource::Memory(self.namespace.clone())),
            provenance: Some(self.provenance.clone()),
            ..Item::of(Part::json(self.value.clone(), Rules::lenient(512))?)
        })
    }

    /// An estimate.
    pub fn tokens(&self) -> usize {
        self.value.len().div_ceil(BYTES_A_TOKEN)
    }

    pub(super) fn listed_until(&self) -> i64 {
        self.ended.map_or(self.expires_at.map_or(i64::MAX, Time::micros), |_| 0)
    }
}
