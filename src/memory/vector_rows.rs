//! A fleet's vectors, which its store searches.

use super::head::Head;
use super::vectors::{Filter, MAX_TERMS, Vector, terms};
use super::{End, Memory, Version};
use crate::clock::Time;
use crate::state::{Error, Shared, VectorRow};

impl Memory {
    /// Runs before these versions are stored. What is erased has no row by then.
    pub(super) async fn put_vector_rows(&self, versions: &[&Version]) -> Result<(), Error> {
        let Some(shared) = self.store.shared() else { return Ok(()) };
        let mut rows = Vec::new();
        for version in versions.iter().filter(|it| self.vectors.contains_key(&it.namespace)) {
            if version.ended == Some(End::Erased) {
                shared.drop_vectors(&version.hash, [version.number; 2], &[]).await?;
            }
            rows.extend(self.vector_row(version));
        }
        shared.put_vectors(rows).await
    }

    pub fn vector_row(&self, version: &Version) -> Option<VectorRow> {
        let (vector, terms) =
            (version.vector.as_ref().filter(|_| version.ended.is_none())?, terms(&version.value));
        Some(VectorRow {
            hash: version.hash.clone(),
            number: version.number,
            terms: (terms.len() <= MAX_TERMS)
                .then(|| terms.iter().map(|it| self.term(it)).collect()),
            expires: version.listed_until(),
            ..self.row_like(&version.namespace, version.provenance.owner.as_deref(), vector)
        })
    }

    /// Those of an item's versions that a search may find.
    pub async fn current_numbers(&self, hash: &str) -> Result<[u64; 2], Error> {
        let head = self.heads([hash].into(), Time::now()).await?.remove(hash).unwrap_or_default().0;
        Ok([head.released, head.newest])
    }

    /// No call waits for this: a row that is left over only wastes a place among the candidates.
    pub(super) fn drop_vector_rows(&self, version: &Version, head: Option<&Head>) {
        let ended = version.ended.map(|_| version.number);
        let (range, keep) = match head {
            Some(head) => (
                [0, head.newest],
                [head.released, head.newest].into_iter().filter(|it| Some(*it) != ended).collect(),
            ),
            None => ([ended.unwrap_or(0); 2], Vec::new()),
        };
        let (store, hash) = (self.store.clone(), version.hash.clone());
        if range[1] > 1 || ended.is_some() {
            tokio::spawn(
                async move { store.shared()?.drop_vectors(&hash, range, &keep).await.ok() },
            );
        }
    }

    pub(super) async fn nearest_rows(
        &self,
        shared: &dyn Shared,
        (namespace, owner): (&str, Option<&str>),
        (query, filter): (&Vector, &Filter),
        (count, now): (usize, Time),
    ) -> Result<Vec<String>, Error> {
        let filter =
            filter.0.iter().map(|any| any.iter().map(|it| self.term(it)).collect()).collect();
        shared
            .nearest(
                VectorRow { expires: now.micros(), ..self.row_like(namespace, owner, query) },
                filter,
                count,
            )
            .await
    }

    fn row_like(&self, namespace: &str, owner: Option<&str>, vector: &Vector) -> VectorRow {
        let (owner, numbers) = (owner.map_or(0, |it| self.term(it)), vector.0.to_vec());
        VectorRow {
            namespace: namespace.into(),
            hash: String::new(),
            number: 0,
            owner,
            terms: None,
            expires: 0,
            numbers,
        }
    }

    fn term(&self, text: &str) -> i64 {
        let hash = self.keys.hash("term of a vector", [text.as_bytes()]);
        hash.get(3..18).and_then(|digits| i64::from_str_radix(digits, 16).ok()).unwrap_or_default()
    }
}
