//! Listings of memory. They have no content, not even keys.

use serde::Deserialize;
use serde_json::json;

use super::desk::{Answer, Asked, Desk, Failure, answer, limit};
use super::memory::versions;
use crate::clock::Time;
use crate::config::Tier;
use crate::memory::{Reference, Waiting};
use crate::stores::{Known, Register};

/// All stores' items are under one prefix. Of those, so many are looked at for one page.
const MAX_SCANNED: usize = 5000;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Within {
    namespace: Option<String>,
    after: Option<String>,
    limit: Option<usize>,
}

pub(super) async fn namespaces(desk: Desk) -> Answer {
    let config = &desk.node.config;
    let native = config.memory.iter().map(|(name, it)| (name, it, it.quarantine.is_some()));
    let stores = config.upstreams.iter().filter_map(|(name, upstream)| {
        let store = upstream.store.as_ref()?;
        Some((
            name,
            &store.others,
            store.collections.values().chain([&store.others]).any(|it| it.quarantine.is_some()),
        ))
    });
    answer(Vec::from_iter(native.chain(stores).map(|(name, it, quarantines)| {
        let tier = match it.tier {
            Tier::Scratch { .. } => "scratch",
            Tier::Log { .. } => "log",
            Tier::Persistent { .. } => "persistent",
            Tier::Vector { .. } => "vector",
            Tier::Blob => "blob",
            Tier::Outside => "store",
        };
        json!({ "name": name, "tier": tier, "owner": it.owner, "quarantines": quarantines })
    })))
}

pub(super) async fn items(desk: Desk, Asked(within): Asked<Within>) -> Answer {
    let name = within.namespace(&desk)?.ok_or_else(|| Failure::bad("name a `namespace`"))?;
    let (prefix, is_native) = match desk.node.config.memory.get(name).map(|it| &it.tier) {
        Some(Tier::Scratch { .. }) => {
            return Err(Failure::bad("scratch memory is only for its own session"));
        }
        Some(_) => (format!("listed/{name}/"), true),
        None => (Register::ITEMS.into(), false),
    };
    let (most, after) =
        (limit(within.limit, 50)?, within.after.as_ref().map(|it| [&prefix, it.trim()].concat()));
    let (mut pages, mut items, mut scanned) = (
        desk.node.store.pages(&prefix, Time::now()).after(after.unwrap_or_default()),
        Vec::new(),
        0,
    );
    let mut last = None;
    while let Some(page) = pages.next().await? {
        for (key, entry) in page {
            if items.len() == most || scanned == MAX_SCANNED {
                return answer(json!({ "items": items, "next": last }));
            }
            let reference = Reference {
                namespace: name.into(),
                hash: key.rsplit('/').next().unwrap_or_default().into(),
                version: None,
            };
            if is_native || entry.parse::<Known>()?.resource.split('/').next() == Some(name) {
                match versions(&desk, &reference, 1, None).await {
                    Err(Failure(http::StatusCode::NOT_FOUND, _)) => {}
                    all => items.extend(all?.into_iter().take(1).map(|it| it.without_content())),
                }
            }
            (last, scanned) = (key.strip_prefix(&prefix).map(str::to_owned), scanned + 1);
        }
    }
    answer(json!({ "items": items, "next": null }))
}

/// The oldest first, or in pages by their references.
pub(super) async fn quarantine(desk: Desk, Asked(within): Asked<Within>) -> Answer {
    let prefix = format!(
        "{}{}",
        Waiting::PREFIX,
        within.namespace(&desk)?.map(|name| [name, "/"].concat()).unwrap_or_default()
    );
    if within.limit.is_none() && within.after.is_none() {
        let mut waiting: Vec<Waiting> = desk.node.store.read_all(&prefix).await?;
        waiting.sort_by_key(|it| it.provenance.written_at);
        return answer(waiting);
    }
    let after =
        within.after.as_ref().map(|it| [Waiting::PREFIX, it.trim()].concat()).unwrap_or_default();
    let page = desk.node.store.scan(prefix, after, limit(within.limit, 50)?, Time::now()).await?;
    answer(page.iter().map(|(_, entry)| entry.parse()).collect::<Result<Vec<Waiting>, _>>()?)
}

impl Within {
    fn namespace(&self, desk: &Desk) -> Answer<Option<&str>> {
        let name = self.namespace.as_deref().map(str::trim);
        Ok(name.map_or(Ok(()), |name| desk.node.config.check_namespace(name)).map(|()| name)?)
    }
}
