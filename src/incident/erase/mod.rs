//! Erasure: taking a value, an end user or an item out of everything that holds content.

mod kept;
mod matcher;
mod outside;

use std::collections::{BTreeMap, BTreeSet};

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::job::Run;
use super::records::Seen;
use super::{Error, Scene};
use crate::clock::Time;
use crate::evidence::{Terms, fold};
use crate::memory::Reference;
use crate::state::{Erased, Line, Withdrawn};
use crate::trace::{Event, Receipt};
use matcher::Matcher;

const SHORTEST: usize = 4;
const LONGEST: usize = 64 << 10;
const MAX_LISTED: usize = 1000;
const REMAINS: [&str; 4] = [
    "keyed hashes in the trace and in the ledger, against which whoever has the keys can test a guess",
    "earlier backups, until they are restored with the ledger",
    "blocks that the file system has freed, and whatever an outside store keeps of what it deletes",
    "what tools and agents were given",
];

/// What an operator wants erased. It names exactly one thing.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Asked {
    value: Option<String>,
    user: Option<String>,
    key: Option<String>,
    namespace: Option<String>,
    item: Option<String>,
    pub apply: bool,
    pub comment: Option<String>,
}

/// One erasure under way.
struct Sweep<'a> {
    scene: &'a Scene,
    matcher: Matcher<'a>,
    /// `None` in a preview.
    receipt: Option<&'a Receipt>,
    found: Found,
    /// The records whose content has been erased. Their evidence goes too.
    records: BTreeSet<u64>,
    /// The items of outside stores whose undo data has gone, key and all.
    nameless: BTreeSet<String>,
}

#[derive(Debug, Default, Serialize)]
struct Found {
    erased: BTreeMap<&'static str, usize>,
    /// What could not be reached, and may still hold it.
    failed: Vec<String>,
    remains: Vec<String>,
    #[serde(skip)]
    items: BTreeSet<String>,
}

impl Scene {
    /// The same without any content.
    pub fn erasure(&self, asked: &Asked) -> Result<Erased, Error> {
        let (gateway, bad) = (&self.gateway, |why: &str| Err(Error::Bad(why.into())));
        let check =
            |name: &str| gateway.config.check_namespace(name).map_err(|it| Error::Bad(it.brief()));
        let namespace = asked.namespace.as_deref().map(str::trim);
        match [&asked.value, &asked.user, &asked.key, &asked.item]
            .map(|it| it.as_deref().map(str::trim))
        {
            [_, _, None, _] if namespace.is_some() => bad("`namespace` goes with `key`"),
            all if all.contains(&Some("")) => bad("what is to be erased is empty"),
            [Some(value), None, None, None]
                if fold(value).chars().count() < if value.is_ascii() { SHORTEST } else { 2 }
                    || value.len() > LONGEST =>
            {
                bad("a value has from 4 characters, or 2 if it is not ASCII, to 64 KiB")
            }
            [Some(value), None, None, None] => Ok(Erased::Value(matcher::needle(value, gateway))),
            [None, Some(user), None, None] => Ok(Erased::User {
                hash: gateway.keys.user(user),
                scope: gateway.vault.mint.scope_of_user(user),
            }),
            [None, None, Some(key), None] => {
                namespace.map_or(Ok(()), check)?;
                let mut terms = Terms::default();
                terms.add(
                    &key.split('/').filter(|step| !step.is_empty()).collect::<Vec<_>>().join("/"),
                );
                Ok(Erased::Key {
                    clues: terms.all_clues(&gateway.keys),
                    namespace: namespace.map(Into::into),
                    hash: matcher::key_hash(key, gateway),
                })
            }
            [None, None, None, Some(item)] => match item
                .parse::<Reference>()
                .map_err(|cause| Error::Bad(cause.into()))?
            {
                Reference { namespace, hash, version: None } => {
                    check(&namespace).map(|()| Erased::Item { namespace, hash })
                }
                _ => bad("an item is erased with all of its versions, so leave the version out"),
            },
            _ => bad("name one of a value, a user, a key or an item"),
        }
    }

    /// Whether a text has what is being erased, and so must not go on the record.
    pub fn would_erase(&self, erased: &Erased, text: &str) -> bool {
        let matcher = Matcher { erased, gateway: &self.gateway, calls: BTreeSet::new() };
        let words = text
            .split(|c: char| c.is_whitespace() || ",;()'\"`".contains(c))
            .flat_map(|it| [it, it.trim_end_matches(['.', ':'])]);
        matcher.text(text.as_bytes()) || words.into_iter().any(|word| matcher.user(word))
    }

    /// Gives the receipt, and whether some store could not be reached.
    pub(super) async fn erase(
        &self,
        erased: &Erased,
        run: &Run<'_>,
    ) -> Result<(Value, bool), Error> {
        let mut noted = Ok(());
        if run.apply {
            let line = Line {
                time: Time::now(),
                record: run.record.into(),
                withdrawn: Withdrawn::Erased(erased.clone()),
            };
            noted = self.ledger.add(vec![line]).await;
        }
        let mut found = self.sweep(erased, run).await?;
        if run.apply {
            run.tell("compaction", 0, 1);
            self.store.compact().await?;
        }
        let is_down = run.is_local || !found.failed.is_empty();
        found
            .failed
            .extend(noted.err().map(|_| "the ledger, so a restore could bring it back".into()));
        found.remains.push(match erased {
            Erased::Value(_) | Erased::User { .. } => {
                "handles in other texts, which no longer open until the value is seen again".into()
            }
            _ => {
                "the values behind the handles that it had, which still open; erase those by value"
                    .into()
            }
        });
        found.remains.extend(REMAINS.map(String::from));
        found.remains.extend(self.gateway.memory.cache_is_stale_for().map(|left| {
            format!(
                "cached copies, since Redis could not be told; they go within {} s",
                left.as_secs() + 1
            )
        }));
        found.remains.extend(self.store.shared().map(|_| {
            "encrypted copies in PostgreSQL's write-ahead log, free space, standbys and backups"
                .into()
        }));
        let mut receipt = json!({ "part_of": run.seq, "by": erased.sort(), "erased": found.erased, "failed": found.failed, "remains": found.remains });
        let mut more = json!({ "applied": run.apply, "items": found.items.iter().take(MAX_LISTED).collect::<Vec<_>>() });
        if run.apply && !run.is_local {
            let signed =
                self.gateway.trace.commit_event(Event::Erased { receipt: receipt.clone() }).await?;
            more.as_object_mut().map(|it| it.insert("receipt".into(), signed.id().into()));
        }
        receipt
            .as_object_mut()
            .zip(more.as_object_mut())
            .map(|(all, more)| all.append(more))
            .unwrap_or(());
        Ok((receipt, is_down))
    }

    /// Applies lines of the ledger to data that is older than they are. Outside stores are not.
    pub async fn withdraw_again(&self, lines: &[Line], receipt: &Receipt) -> Result<(), Error> {
        let (gateway, issued) = (&self.gateway, &self.identity.issued);
        for line in lines {
            match &line.withdrawn {
                Withdrawn::Erased(erased) => {
                    drop(self.sweep(erased, &Run::applying(receipt, true)).await?)
                }
                Withdrawn::Token(id) => {
                    for grant in issued.list(Time::now()).iter().filter(|grant| grant.id == *id) {
                        issued.revoke(grant, &*self.store, receipt).await?;
                    }
                }
                Withdrawn::Version(reference) => {
                    let reference =
                        reference.parse().map_err(|cause: &str| Error::Failed(cause.into()))?;
                    gateway.memory.revoke(&reference, &line.record, receipt).await?;
                }
            }
        }
        if lines.iter().any(|line| matches!(line.withdrawn, Withdrawn::Erased(_))) {
            self.store.compact().await?;
        }
        Ok(self.ledger.add(lines.to_vec()).await?)
    }

    /// The calls on an item, of which no version may be left, or none was ever made.
    async fn records_of_item(&self, erased: &Erased) -> Result<BTreeSet<u64>, Error> {
        let (seqs, within) = match erased {
            Erased::Item { hash, .. } => return self.records_naming(hash).await,
            Erased::Key { namespace, clues, .. } => {
                (self.records_known_by(clues).await?, namespace.clone())
            }
            _ => return Ok(BTreeSet::new()),
        };
        self.with_logs(move |logs, _| {
            let is_there = |record: &Seen| {
                let mut places = record.also.iter().map(|it| &**it).chain([&*record.resource]);
                record.changes_memory()
                    && places.any(|it| {
                        within
                            .as_deref()
                            .is_none_or(|name| it.split(['"', '/']).nth(1) == Some(name))
                    })
            };
            let all = logs.fetch(&seqs)?.into_iter();
            Ok(all
                .filter(|(_, it)| serde_json::from_slice(it).is_ok_and(|it| is_there(&it)))
                .map(|(seq, _)| seq)
                .collect())
        })
        .await
    }

    async fn sweep(&self, erased: &Erased, run: &Run<'_>) -> Result<Found, Error> {
        self.gateway.evidence.flush().await;
        let calls = match erased {
            Erased::User { hash, .. } => self.records_naming(hash).await?,
            _ => BTreeSet::new(),
        };
        let (matcher, receipt) =
            (Matcher { erased, gateway: &self.gateway, calls }, run.apply.then_some(run.receipt));
        let mut sweep = Sweep {
            scene: self,
            records: self.records_of_item(erased).await?.union(&matcher.calls).copied().collect(),
            nameless: BTreeSet::new(),
            matcher,
            receipt,
            found: Found::default(),
        };
        if matches!(erased, Erased::User { .. })
            && (!self.gaps(Time::default()).is_empty()
                || self.with_logs(|logs, _| Ok(logs.pruned_before().is_some())).await?)
        {
            sweep.found.remains.push("what was written to shared memory for this user in calls whose records have been pruned or lost".into());
        }
        run.tell("native memory", 0, 1);
        sweep.handles_of_user().await?;
        sweep.versions().await?;
        if run.apply {
            // No version says what is in these any more.
            self.gateway.memory.sweep_blobs(Time::default()).await?;
        }
        let is_meant = |it: &crate::memory::Version| sweep.matcher.version(it).is_some();
        let (scratch, beyond) = self.gateway.memory.drop_scratch(&is_meant, receipt).await?;
        sweep.found.remains.extend(beyond.map(String::from));
        sweep.count("scratch_items", scratch);
        for (upstream, _) in self
            .gateway
            .config
            .upstreams
            .iter()
            .filter(|(_, it)| it.store.is_some() && !run.is_local)
        {
            run.tell(upstream, 0, 1);
            if let Err(error) = Box::pin(sweep.store(upstream, run.receipt)).await {
                sweep.found.failed.push(format!("the store `{upstream}`: {error}"));
            }
        }
        run.tell("all else", 0, 1);
        Box::pin(sweep.all_else()).await?;
        Ok(sweep.found)
    }
}

impl Sweep<'_> {
    fn count(&mut self, what: &'static str, count: usize) {
        if count > 0 {
            *self.found.erased.entry(what).or_default() += count;
        }
    }
}
