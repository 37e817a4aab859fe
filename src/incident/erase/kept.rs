//! Erasing from what the gateway itself keeps. What has expired and is still on disk counts too.

use std::collections::BTreeSet;

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::Serialize;

use super::Sweep;
use super::matcher::Extent;
use crate::approval::HeldCall;
use crate::call::Part;
use crate::clock::Time;
use crate::config::Tier;
use crate::evidence::{CAPTURE, CLUES, Captured, Clues};
use crate::handles::{self, Vault};
use crate::incident::{Error, versions};
use crate::limits::KeptReply;
use crate::memory::{Descriptor, End, Version};
use crate::state::{Change, Entry, Erased};
use crate::stores::{Known, Register, Undo};
use crate::trace::number_in;

/// What is to become of one entry, and how many things are erased by that.
type Verdict = Result<Option<(Change, usize)>, Error>;

impl Sweep<'_> {
    /// Only what is about to be erased tells which handles are an end user's, so they go first.
    pub async fn handles_of_user(&mut self) -> Result<(), Error> {
        let (Erased::User { .. }, scene) = (self.matcher.erased, self.scene) else { return Ok(()) };
        let (lens, mut keys) = (scene.gateway.scanner.lens(None), BTreeSet::new());
        let mut note = |text: &[u8]| {
            lens.scan(&Part::text(text.to_vec().into()), &mut |seen| {
                let recorded =
                    || scene.gateway.vault.mint.recorded(&seen.text.to_ascii_lowercase());
                keys.extend(seen.is_handle.then(|| [Vault::PREFIX, &recorded()].concat()));
                None
            });
        };
        for prefix in [Version::PREFIX, CAPTURE] {
            let mut pages = scene.store.pages(prefix, Time::default());
            while let Some(page) = pages.next().await? {
                for (_, entry) in page {
                    if prefix == CAPTURE {
                        let all = entry.parse::<Vec<Captured>>()?;
                        let own = all.iter().filter(|it| self.records.contains(&it.seq));
                        own.flat_map(Captured::texts).for_each(|it| note(it.as_bytes()));
                    } else if let version = Version::decode(&entry.value)?
                        && self.matcher.version(&version).is_some()
                    {
                        note(&version.value);
                    }
                }
            }
        }
        self.each("handles", Vault::PREFIX, |_, key, _| {
            Ok(keys.contains(&key).then(|| (Change::delete(key), 1)))
        })
        .await
    }

    pub async fn versions(&mut self) -> Result<(), Error> {
        let (scene, mut last) = (self.scene, (String::new(), BTreeSet::new()));
        let mut pages = scene.store.pages(Version::PREFIX, Time::default());
        while let Some(page) = pages.next().await? {
            let mut erasures = Vec::new();
            for (_, entry) in page {
                let version = Version::decode(&entry.value)?;
                let is_blob = scene
                    .gateway
                    .config
                    .memory
                    .get(&version.namespace)
                    .is_some_and(|it| matches!(it.tier, Tier::Blob));
                let is_first = std::mem::replace(&mut last.0, version.hash.clone()) != version.hash;
                if is_first {
                    last.1.clear();
                }
                let is_copy =
                    version.provenance.copy_of.as_ref().is_some_and(|it| last.1.contains(it));
                let extent =
                    match self.matcher.version(&version).or(is_copy.then_some(Extent::Value)) {
                        _ if version.key.is_empty() || (is_blob && !last.1.is_empty()) => continue,
                        Some(Extent::Value) if version.value.is_empty() => continue,
                        Some(extent) => extent,
                        None if is_blob && self.blob_has_it(&version).await => Extent::Whole,
                        None => continue,
                    };
                last.1.insert(version.provenance.record.clone());
                // All versions of a blob have one content, whose digest is their key.
                let all = if is_blob {
                    scene.gateway.memory.entries(&version.hash).await?
                } else {
                    Vec::new()
                };
                let others =
                    all.into_iter().filter(|it| it.number != version.number).collect::<Vec<_>>();
                erasures.extend(
                    others
                        .into_iter()
                        .chain([version])
                        .map(|it| (it, is_blob || extent == Extent::Whole)),
                );
            }
            for (version, _) in &erasures {
                self.found.items.insert(format!("{}/{}", version.namespace, version.hash));
                self.records.extend(number_in(&version.provenance.record));
            }
            self.count("versions", erasures.len());
            if let Some(receipt) = self.receipt.filter(|_| !erasures.is_empty()) {
                scene.gateway.memory.erase(erasures, receipt).await?;
            }
        }
        Ok(())
    }

    /// One whose file has gone was being erased when a crash came.
    async fn blob_has_it(&mut self, version: &Version) -> bool {
        let (Erased::Value(needle), Ok(Descriptor { size, .. })) =
            (self.matcher.erased, serde_json::from_slice(&version.value))
        else {
            return false;
        };
        let memory = &self.scene.gateway.memory;
        let search = async {
            let (mut blob, mut text) = (memory.open_blob(version, size).await?, Vec::new());
            while let Some((chunk, rest)) = blob.next().await? {
                text.drain(
                    ..text
                        .len()
                        .saturating_sub(needle.outline(&self.scene.gateway.keys).0 * 6 + 256),
                );
                text.extend(chunk);
                if self.matcher.text(&text) {
                    return Ok(true);
                }
                blob = rest;
            }
            Ok::<_, Error>(false)
        };
        match search.await {
            Ok(has_it) => has_it,
            Err(_)
                if version.ended == Some(End::Erased) || !memory.has_blob(&version.hash).await =>
            {
                true
            }
            Err(error) => {
                self.found.failed.push(format!("the blob {}: {error}", version.reference()));
                false
            }
        }
    }

    pub async fn all_else(&mut self) -> Result<(), Error> {
        self.each("undo_entries", Register::UNDO, Self::undo).await?;
        self.forget_nameless().await?;
        self.each("owners", Register::ITEMS, Self::known).await?;
        self.each("handles", Vault::PREFIX, |sweep, key, entry| {
            let handles::Stored { scope, sealed } = entry.parse()?;
            let is_users =
                matches!(sweep.matcher.erased, Erased::User { scope: own, .. } if *own == scope);
            Ok((is_users
                || sweep.matcher.found(&sealed.kind, &sealed.value)
                || sweep.matcher.text(sealed.value.as_bytes()))
            .then(|| (Change::delete(key), 1)))
        })
        .await?;
        self.each("kept_replies", "reply/", |sweep, key, entry| {
            let (kept, is_users) = (
                entry.parse::<KeptReply>()?,
                number_in(&key).is_some_and(|seq| sweep.records.contains(&seq)),
            );
            let has_it = sweep.matcher.text(&kept.body())
                || kept.headers.iter().any(|(_, it)| sweep.matcher.text(it.as_bytes()));
            Ok((is_users || has_it).then(|| (Change::delete(key), 1)))
        })
        .await?;
        self.each("captured_calls", CAPTURE, Self::captured).await?;
        self.each("policy_versions", versions::PREFIX, |sweep, key, entry| {
            let remains = format!(
                "the kept policy version {}, whose text has it",
                key.trim_start_matches(versions::PREFIX)
            );
            sweep.found.remains.extend(sweep.matcher.text(&entry.value).then_some(remains));
            Ok(None)
        })
        .await?;
        self.approvals().await?;
        // After a crash, these still have to lead to the rest.
        self.each("clues", CLUES, Self::clues).await?;
        self.names().await
    }

    /// Asks `judge` about each entry that has a prefix. One that has changed meanwhile is read again.
    async fn each(
        &mut self,
        what: &'static str,
        prefix: &str,
        judge: impl Fn(&mut Self, String, &Entry) -> Verdict,
    ) -> Result<(), Error> {
        let store = &*self.scene.store;
        let mut pages = store.pages(prefix, Time::default());
        while let Some(mut page) = pages.next().await? {
            loop {
                let (keys, mut changes, mut count) =
                    (Vec::from_iter(page.iter().map(|(key, _)| key.clone())), Vec::new(), 0);
                for (key, entry) in page {
                    let Some((change, erased)) = judge(self, key, &entry)? else { continue };
                    changes.push(change.when(Some(entry.revision)));
                    count += erased;
                }
                let stored = match self.receipt.filter(|_| !changes.is_empty()) {
                    Some(receipt) => store.commit(changes, receipt, Time::default()).await,
                    None => Ok(()),
                };
                if stored != Err(crate::state::Error::Conflict) {
                    break stored.map(|()| self.count(what, count))?;
                }
                let again = store.get_many(keys.clone(), Time::default()).await?;
                page = keys
                    .into_iter()
                    .zip(again)
                    .filter_map(|(key, entry)| Some((key, entry?)))
                    .collect();
            }
        }
        Ok(())
    }

    fn undo(&mut self, key: String, entry: &Entry) -> Verdict {
        let (undo, hash) = (entry.parse::<Undo>()?, key.split('/').nth(1).unwrap_or_default());
        let name = (&*undo.upstream, hash, &*undo.key);
        let earlier = self.matcher.item(
            name,
            undo.earlier.as_deref(),
            undo.value.as_deref().unwrap_or_default().as_bytes(),
        );
        let extent =
            if self.matcher.owns(&undo.provenance) { Some(Extent::Whole) } else { earlier };
        if extent.is_some() {
            self.records.extend(undo.earlier.as_ref().and_then(|it| number_in(&it.record)));
            self.found.items.insert(format!("{}/{hash}", undo.upstream));
        }
        match extent {
            None => Ok(None),
            Some(Extent::Whole) => {
                self.nameless.insert(hash.to_owned());
                Ok(Some((Change::delete(key), 1)))
            }
            Some(Extent::Value) => put(
                key,
                &Undo { value: None, vector: None, earlier: None, erased: true, ..undo },
                entry,
                1,
            ),
        }
    }

    /// Of a deleted item whose key is erased, nothing is left that a rollback could miss.
    async fn forget_nameless(&self) -> Result<(), Error> {
        let (register, Some(receipt)) = (&self.scene.gateway.register, self.receipt) else {
            return Ok(());
        };
        let hashes = self.nameless.iter().map(String::as_str);
        let known = hashes.clone().zip(register.known(hashes).await?);
        let gone = known.filter(|(_, known)| known.possible().all(|it| it.print.is_none()));
        Ok(register.forget(&Vec::from_iter(gone.map(|(hash, _)| hash)), receipt).await?)
    }

    /// The state of an item that its store still has stays, or that would read as unverified.
    fn known(&mut self, key: String, entry: &Entry) -> Verdict {
        let mut known: Known = entry.parse()?;
        let before = known.states.len();
        known.states.retain(|it| {
            !self.matcher.owns(&it.provenance) || (it.retired.is_none() && it.print.is_some())
        });
        put(key, &known, entry, before - known.states.len())
    }

    fn captured(&mut self, key: String, entry: &Entry) -> Verdict {
        let is_meant = |it: &Captured| {
            self.records.contains(&it.seq)
                || it.user.as_deref().is_some_and(|it| self.matcher.user(it))
                || it.texts().any(|it| self.matcher.text(it.as_bytes()))
        };
        let (gone, kept): (Vec<_>, Vec<_>) =
            entry.parse::<Vec<Captured>>()?.into_iter().partition(is_meant);
        put(key, &kept, entry, gone.len())
    }

    fn clues(&mut self, key: String, entry: &Entry) -> Verdict {
        let (mut all, wanted): (Vec<Clues>, &[u64]) = (
            entry.parse()?,
            if let Erased::Value(it) = self.matcher.erased { &it.clues } else { &[] },
        );
        let mut count = 0;
        for (seq, clues) in &mut all {
            count += clues
                .extract_if(.., |clue| self.records.contains(seq) || wanted.contains(clue))
                .count();
        }
        put(key, &all, entry, count)
    }

    async fn approvals(&mut self) -> Result<(), Error> {
        let (store, gateway, mut ids) = (&self.scene.store, &self.scene.gateway, Vec::new());
        let (turn, mut pages) =
            (gateway.approval_turn().await?, store.pages("approval/", Time::default()));
        while let Some(page) = pages.next().await? {
            for (_, entry) in page {
                let approval: crate::approval::Approval = entry.parse()?;
                let held = store
                    .get_many(vec![format!("approval-call/{}", approval.id)], Time::default())
                    .await?
                    .pop()
                    .flatten();
                let body = held
                    .as_ref()
                    .map(|it| it.parse::<HeldCall>())
                    .transpose()?
                    .and_then(|it| BASE64_STANDARD.decode(it.body).ok());
                let texts = [
                    Some(&entry.value[..]),
                    held.as_ref().map(|it| &it.value[..]),
                    body.as_deref(),
                ];
                let is_users =
                    number_in(&approval.record).is_some_and(|seq| self.records.contains(&seq));
                ids.extend(
                    (is_users || texts.iter().flatten().any(|it| self.matcher.text(it)))
                        .then_some(approval.id),
                );
            }
        }
        self.count("approvals", ids.len());
        Ok(match self.receipt {
            Some(receipt) => turn.withdraw(&ids, receipt).await,
            None => Ok(()),
        }?)
    }

    /// Where an end user or a session is kept by name.
    async fn names(&mut self) -> Result<(), Error> {
        let (scene, matcher) = (self.scene, &self.matcher);
        let sessions =
            scene.gateway.sessions.forget_user(|user| matcher.user(user), self.receipt).await?;
        let mut grants = scene.identity.issued.list(Time::now());
        grants.retain(|it| {
            it.user.as_deref().is_some_and(|it| matcher.user(it))
                || it.session.as_deref().is_some_and(|it| matcher.text(it.as_bytes()))
        });
        for (grant, receipt) in grants.iter().zip(self.receipt.into_iter().cycle()) {
            scene.identity.issued.revoke(grant, &*scene.store, receipt).await?;
        }
        self.count("sessions", sessions);
        self.count("tokens", grants.len());
        // Tokens that have expired are not listed.
        self.each("tokens", "token/", |sweep, key, entry| {
            let user = entry
                .parse::<serde_json::Value>()?
                .pointer("/grant/user")
                .and_then(|it| it.as_str().map(|it| sweep.matcher.user(it)));
            Ok((entry.expires <= Some(Time::now())
                && (user == Some(true) || sweep.matcher.text(&entry.value)))
            .then(|| (Change::delete(key), 1)))
        })
        .await
    }
}

fn put(key: String, value: &impl Serialize, entry: &Entry, erased: usize) -> Verdict {
    Ok((erased > 0)
        .then(|| Change::put(key, value, entry.expires))
        .transpose()?
        .map(|change| (change, erased)))
}
