//! From a value that an analyst has to the records of the calls that had it.

use std::collections::BTreeSet;

use super::records::{self, short};
use super::{Error, Scene};
use crate::clock::Time;
use crate::evidence::{CLUES, Clues, Terms};
use crate::handles::{self, Vault};

impl Scene {
    /// The newest `limit` records as they are stored, the oldest first, and how many there are.
    pub async fn find(&self, value: &str, limit: usize) -> Result<(Vec<Vec<u8>>, usize), Error> {
        let gateway = &self.gateway;
        let (typed, mut terms) =
            (Terms::of_typed(value, &gateway.scanner), Terms::of_typed(value, &gateway.scanner));
        terms.add_handle(&gateway.vault.mint.recorded(&value.trim().to_ascii_lowercase()));
        let mut pages = self.store.pages(Vault::PREFIX, Time::now());
        while let Some(page) = pages.next().await? {
            for (key, entry) in page {
                let sealed = entry.parse::<handles::Stored>()?.sealed;
                if Terms::of_found(&sealed.kind, &sealed.value, &gateway.scanner).meets(&typed) {
                    terms.add_handle(key.trim_start_matches(Vault::PREFIX));
                }
            }
        }
        gateway.evidence.flush().await;
        let seqs = self.records_known_by(&terms.all_clues(&gateway.keys)).await?;
        self.with_logs(move |logs, _| {
            let kept = Vec::from_iter(seqs.into_iter().filter(|it| logs.keeps(*it)));
            let found = logs.fetch(&kept.iter().rev().take(limit).copied().collect())?;
            let each = found.into_iter().map(|(number, line)| records::renumbered(line, number));
            Ok((each.collect(), kept.len()))
        })
        .await
    }

    pub(super) async fn records_known_by(&self, clues: &[u64]) -> Result<BTreeSet<u64>, Error> {
        let (wanted, mut seqs) = (BTreeSet::from_iter(clues), BTreeSet::new());
        let mut pages = self.store.pages(CLUES, Time::now());
        while let Some(page) = pages.next().await? {
            for (_, entry) in page {
                let found = entry
                    .parse::<Vec<Clues>>()?
                    .into_iter()
                    .filter(|(_, all)| all.iter().any(|it| wanted.contains(it)));
                seqs.extend(found.map(|(seq, _)| seq));
            }
        }
        Ok(seqs)
    }

    /// The decisions that name a keyed hash, such as an end user's.
    pub(super) async fn records_naming(&self, hash: &str) -> Result<BTreeSet<u64>, Error> {
        let wanted = short(hash.as_bytes());
        self.with_logs(move |logs, _| {
            let mut seqs = BTreeSet::new();
            records::each(logs, (None, u64::MAX), |record| {
                if record.kind == b"decision" && record.hashes().any(|hash| hash == wanted) {
                    seqs.insert(record.seq);
                }
                Ok(())
            })?;
            Ok(seqs)
        })
        .await
    }
}
