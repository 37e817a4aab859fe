//! Erasing from an outside store. A vector derives from its text, so the whole item is deleted.

use std::collections::BTreeMap;

use super::Sweep;
use super::matcher::Matcher;
use crate::call::{Name, Refusal};
use crate::clock::Time;
use crate::incident::Error;
use crate::protocol::store::{Present, Surveyor, adapter_of};
use crate::state::Erased;
use crate::stores::{PAGE, Placing};
use crate::trace::{Receipt, number_in};

/// Collects the items that are to go, by their collections' paths.
struct Seeker<'a> {
    matcher: &'a Matcher<'a>,
    upstream: &'a str,
    found: BTreeMap<String, Vec<Present>>,
    records: Vec<u64>,
}

impl Surveyor for Seeker<'_> {
    async fn take(&mut self, items: &mut [Present]) -> Result<bool, Refusal> {
        let hashes: Vec<_> = items.iter().map(|item| &*item.hash).collect();
        for (item, known) in
            items.iter().zip(self.matcher.gateway.register.known(hashes.into_iter()).await?)
        {
            let by = known.resolve(|print| print.is(&item.print), Time::now()).provenance;
            if self
                .matcher
                .item((self.upstream, &item.hash, &item.key), Some(&by), item.value.as_bytes())
                .is_some()
            {
                self.records.extend(number_in(&by.record));
                self.found.entry(item.collection.path.clone()).or_default().push(item.clone());
            }
        }
        Ok(true)
    }
}

impl Sweep<'_> {
    pub async fn store(&mut self, upstream: &Name, receipt: &Receipt) -> Result<(), Error> {
        if let Erased::Item { namespace, .. } | Erased::Key { namespace: Some(namespace), .. } =
            self.matcher.erased
            && namespace != upstream
        {
            return Ok(());
        }
        let (gateway, survey) = (&self.scene.gateway, self.scene.survey(upstream, receipt));
        let mut seeker = Seeker {
            matcher: &self.matcher,
            upstream,
            found: BTreeMap::new(),
            records: Vec::new(),
        };
        let walked = survey.walk(&mut seeker).await;
        let Seeker { found, records, .. } = seeker;
        self.records.extend(records);
        self.found
            .items
            .extend(found.values().flatten().map(|it| format!("{upstream}/{}", it.hash)));
        if gateway
            .config
            .upstreams
            .get(upstream)
            .and_then(|it| it.store.as_ref())
            .is_some_and(|it| it.kind == crate::config::StoreKind::Chroma)
        {
            self.found.remains.push(format!(
                "whatever `{upstream}` has in another database than Chroma's default"
            ));
        }
        if self.receipt.is_none() || found.is_empty() {
            self.count("store_items", found.values().map(Vec::len).sum());
            return Ok(walked?);
        }
        let (link, mut left) = (survey.connect()?, Ok(()));
        let at_once =
            if adapter_of(&gateway.config, upstream)?.is_serial() { usize::MAX } else { PAGE };
        let deleted = async {
            let line = link.line(receipt).await?;
            for items in found.values().flat_map(|items| items.chunks(at_once)) {
                let (_gate, collection) = (
                    gateway.register.enter(upstream, None).await?,
                    items.first().map(|it| it.collection.clone()).unwrap_or_default(),
                );
                let placings: Vec<_> = items
                    .iter()
                    .map(|it| Placing {
                        key: &it.key,
                        value: None,
                        vector: None,
                        present: Some(&it.value),
                    })
                    .collect();
                let (shelf, failure) = survey.place(&line, &collection, &placings, receipt).await?;
                let gone: Vec<_> = items
                    .iter()
                    .filter(|it| !shelf.contains_key(&it.key))
                    .map(|it| &*it.hash)
                    .collect();
                gateway.register.forget(&gone, receipt).await?;
                self.count("store_items", gone.len());
                if gone.len() < items.len() {
                    left =
                        Err(Error::Failed(failure.map_or(
                            "it still has items that it was told to delete".into(),
                            |it| it.reason,
                        )));
                }
            }
            Ok::<_, Error>(())
        };
        let deleted = deleted.await;
        link.close().await;
        deleted.and(left).and(Ok(walked?))
    }
}
