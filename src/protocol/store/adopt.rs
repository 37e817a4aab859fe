//! Taking a store's present content as the baseline.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde_json::Value as Json;

use super::{Line, line, store_of};
use crate::call::{Author, Caller, Code, Name, Provenance, Refusal};
use crate::clock::Time;
use crate::config::{Endpoint, Protocol, Store as Settings, StoreKind};
use crate::gateway::Gateway;
use crate::memory::owner_of;
use crate::protocol::mcp::{Conversation, Server};
use crate::source::Problem;
use crate::state::Store;
use crate::stores::{Collection, Draft, Print, Row, Wanted, adapter};
use crate::trace::Receipt;
use crate::upstream::Upstream;

/// What an operator asks for.
pub struct Adoption {
    pub upstream: Name,
    pub collection: Option<String>,
    pub database: Option<String>,
    pub author: Author,
    /// Whose the items are to be, in a collection that has an `owner`.
    pub owner: Option<Caller>,
    /// Otherwise they are only counted.
    pub apply: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Tally {
    /// As records name it.
    collection: Name,
    items: usize,
    unverified: usize,
    adopted: usize,
}

/// An item as the store has it.
struct Present {
    key: String,
    hash: String,
    collection: Option<String>,
    print: Print,
}

/// It has its own connection to the store, so that it needs no agents' listener.
pub async fn adopt(
    adoption: &Adoption,
    gateway: &Arc<Gateway>,
    state: &Arc<dyn Store>,
    receipt: &Receipt,
) -> Result<Vec<Tally>, Refusal> {
    let (name, unusable) = (&adoption.upstream, |problem: Problem| {
        Refusal::new(Code::UpstreamUnreachable, problem.brief())
    });
    let config = gateway
        .config
        .upstreams
        .get(name)
        .ok_or_else(|| line::failed("the config does not have it"))?;
    if let (Protocol::Http, Endpoint::Remote(remote)) = (config.protocol, &config.endpoint) {
        let upstream =
            Upstream::new(name, remote, config.timeout, state, &gateway.keys).map_err(unusable)?;
        return adoption.run(&Line::Http(&upstream), gateway, receipt).await;
    }
    let (server, nobody) =
        (Server::new(name, config, gateway, state).map_err(unusable)?, Caller::default());
    let done = async {
        adoption
            .run(&Line::Mcp(Conversation::open(&server, &nobody, receipt).await?), gateway, receipt)
            .await
    };
    let done = done.await;
    server.close().await;
    done
}

impl Adoption {
    async fn run(
        &self,
        line: &Line<'_>,
        gateway: &Gateway,
        receipt: &Receipt,
    ) -> Result<Vec<Tally>, Refusal> {
        let kind = store_of(&gateway.config, &self.upstream)?.kind;
        let (adapter, mut tallies) = (adapter(kind), BTreeMap::new());
        let mut collections = match adapter.catalogue(self.database.as_deref()) {
            Some(errand) => adapter.collections(
                &serde_json::from_slice(&line.ask(&errand, receipt).await?).unwrap_or_default(),
            ),
            None => {
                let name = if kind == StoreKind::McpMemory {
                    Some(Settings::GRAPH.into())
                } else {
                    self.collection.clone()
                };
                vec![Collection { name, ..Collection::default() }]
            }
        };
        collections.retain(|it| self.collection.is_none() || it.name == self.collection);
        if collections.is_empty() && self.collection.is_some() {
            return Err(Refusal::new(Code::NotFound, "the store has no such collection"));
        }
        for collection in &collections {
            let mut start = Some(Json::Null);
            while let Some(from) = start {
                let (_gate, mut page) =
                    (gateway.register.enter(&self.upstream, None).await, Vec::new());
                let visit = &mut |rows: &[Row<'_>]| {
                    page.extend(rows.iter().map(|row| {
                        let hash = gateway.register.hash(&self.upstream, collection, &row.key);
                        let print =
                            Print::of(&row.fields().unwrap_or_default(), &hash, &gateway.keys);
                        Present {
                            key: row.key.clone(),
                            hash,
                            collection: row.collection.clone().or(collection.name.clone()),
                            print,
                        }
                    }));
                    Ok(())
                };
                start = line
                    .page(
                        (adapter, collection),
                        Wanted::Matching(&Json::Null, &from),
                        false,
                        receipt,
                        visit,
                    )
                    .await?;
                page.retain(|it| self.collection.is_none() || it.collection == self.collection);
                for items in page.chunk_by(|a, b| a.collection == b.collection) {
                    self.take(items, &mut tallies, gateway, receipt).await?;
                }
            }
        }
        Ok(tallies.into_iter().map(|(collection, tally)| Tally { collection, ..tally }).collect())
    }

    /// The items are of one collection.
    async fn take(
        &self,
        items: &[Present],
        tallies: &mut BTreeMap<Name, Tally>,
        gateway: &Gateway,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        let (register, policies, now) =
            (&gateway.register, gateway.policies.load_full(), Time::now());
        let resource = register.resource(
            &self.upstream,
            items.first().and_then(|it| it.collection.as_deref()),
            &policies,
        );
        let settings = gateway
            .config
            .namespace(&resource)
            .ok_or_else(|| line::failed("the config does not have it"))?;
        let owner = self
            .owner
            .as_ref()
            .and_then(|owner| owner_of(settings, owner, &gateway.keys).ok().flatten());
        let owner = owner.filter(|owner| !owner.is_empty());
        let (tally, mut drafts) = (tallies.entry(resource.name().clone()).or_default(), Vec::new());
        let hashes: Vec<_> = items.iter().map(|item| &*item.hash).collect();
        for (item, mut known) in items.iter().zip(register.known(hashes.into_iter()).await?) {
            let state = known.resolve(|print| *print == item.print, now);
            let mut provenance = Provenance::clone(&state.provenance);
            (tally.items, tally.unverified) =
                (tally.items + 1, tally.unverified + usize::from(state.number == 0));
            if state.number == 0 {
                provenance.labels.remove(Provenance::UNVERIFIED);
                (provenance.author, provenance.written_at) = (self.author, now);
                (provenance.record, provenance.policy_version) =
                    (receipt.id().into(), policies.version().clone());
            } else if provenance.owner.is_some() || owner.is_none() {
                continue;
            }
            provenance.owner = provenance.owner.or_else(|| owner.clone());
            known.propose(&resource, provenance, Some(item.print.clone()));
            drafts.push(Draft {
                key: item.key.clone(),
                hash: item.hash.clone(),
                known,
                undo: None,
                existed: true,
            });
        }
        if self.apply {
            register.announce(&mut drafts, settings, None, receipt).await?;
            tally.adopted += drafts.len();
            register
                .settle(drafts.into_iter().map(|draft| (draft, true)).collect(), settings, receipt)
                .await?;
        }
        Ok(())
    }
}
