//! An operator's walk through a store. It has its own connection, so it needs no agents' listener.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{Line, line, store_of};
use crate::call::{Caller, Code, Name, Refusal, Resource};
use crate::config::{Endpoint, Protocol, Store as Settings, StoreKind};
use crate::gateway::Gateway;
use crate::protocol::mcp::{Conversation, Server};
use crate::source::Problem;
use crate::state::Store;
use crate::stores::{Collection, Print, Row, Wanted, adapter};
use crate::trace::Receipt;
use crate::upstream::Upstream;

pub struct Survey<'a> {
    pub upstream: Name,
    /// Only the collection of this name.
    pub collection: Option<String>,
    pub database: Option<String>,
    pub gateway: &'a Arc<Gateway>,
    pub state: &'a Arc<dyn Store>,
    pub receipt: &'a Receipt,
}

/// An item as the store has it.
pub struct Present {
    pub key: String,
    pub hash: String,
    pub collection: Option<String>,
    pub print: Print,
    pub value: String,
}

pub(super) trait Surveyor: Send {
    fn wants(&self, _collection: &Resource) -> bool {
        true
    }

    /// Is given items of one collection, while no write can change them. `false` ends the walk.
    fn take(&mut self, items: &mut [Present])
    -> impl Future<Output = Result<bool, Refusal>> + Send;
}

/// Looks for the item that has a keyed hash.
struct Finder<'a> {
    hash: &'a str,
    /// Empty if its collection is not known.
    resource: &'a str,
    found: Option<(String, String, Print)>,
}

impl Surveyor for Finder<'_> {
    fn wants(&self, collection: &Resource) -> bool {
        // A name is recorded as a hash only while no policy has it.
        self.resource.is_empty()
            || self.resource.contains("/h1:")
            || **collection.name() == *self.resource
            || collection.name().contains("/h1:")
    }

    async fn take(&mut self, items: &mut [Present]) -> Result<bool, Refusal> {
        let found = items.iter_mut().find(|item| item.hash == self.hash);
        self.found = found.map(|it| {
            (std::mem::take(&mut it.key), std::mem::take(&mut it.value), it.print.clone())
        });
        Ok(self.found.is_none())
    }
}

impl Survey<'_> {
    /// An item's key, value and print. The gateway keeps no key, so it has to look through the store.
    pub async fn find(
        &self,
        hash: &str,
        resource: &str,
    ) -> Result<Option<(String, String, Print)>, Refusal> {
        let mut finder = Finder { hash, resource, found: None };
        self.walk(&mut finder).await.map(|()| finder.found)
    }

    pub(super) async fn walk(&self, surveyor: &mut impl Surveyor) -> Result<(), Refusal> {
        let Self { upstream: name, gateway, state, receipt, .. } = self;
        let unusable = |problem: Problem| Refusal::new(Code::UpstreamUnreachable, problem.brief());
        let config = gateway
            .config
            .upstreams
            .get(name)
            .ok_or_else(|| line::failed("the config does not have it"))?;
        if let (Protocol::Http, Endpoint::Remote(remote)) = (config.protocol, &config.endpoint) {
            let upstream = Upstream::new(name, remote, config.timeout, state, &gateway.keys)
                .map_err(unusable)?;
            return self.walk_by(&Line::Http(&upstream), surveyor).await;
        }
        let (server, nobody) =
            (Server::new(name, config, gateway, state).map_err(unusable)?, Caller::default());
        let done = match Conversation::open(&server, &nobody, receipt).await {
            Ok(conversation) => self.walk_by(&Line::Mcp(conversation), surveyor).await,
            Err(refusal) => Err(refusal),
        };
        server.close().await;
        done
    }

    async fn walk_by(&self, line: &Line<'_>, surveyor: &mut impl Surveyor) -> Result<(), Refusal> {
        let Self { upstream, gateway, receipt, .. } = self;
        let (register, adapter) =
            (&gateway.register, adapter(store_of(&gateway.config, upstream)?.kind));
        for collection in &self.collections(line).await? {
            let resource = |name| register.resource(upstream, Some(name), &gateway.policies.load());
            let mut start = collection
                .name
                .as_deref()
                .is_none_or(|it| surveyor.wants(&resource(it)))
                .then_some(Json::Null);
            while let Some(from) = start {
                let (_gate, mut page) = (register.enter(upstream, None).await, Vec::new());
                let visit = &mut |rows: &[Row<'_>]| {
                    page.extend(rows.iter().map(|row| {
                        let hash = register.hash(upstream, collection, &row.key);
                        let print =
                            Print::of(&row.fields().unwrap_or_default(), &hash, &gateway.keys);
                        let collection = row.collection.clone().or(collection.name.clone());
                        Present { key: row.key.clone(), hash, collection, print, value: row.json() }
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
                for items in page.chunk_by_mut(|a, b| a.collection == b.collection) {
                    if !surveyor.take(items).await? {
                        return Ok(());
                    }
                }
            }
        }
        Ok(())
    }

    async fn collections(&self, line: &Line<'_>) -> Result<Vec<Collection>, Refusal> {
        let kind = store_of(&self.gateway.config, &self.upstream)?.kind;
        let mut all = match adapter(kind).catalogue(self.database.as_deref()) {
            Some(errand) => {
                let reply = line.ask(&errand, self.receipt).await?;
                adapter(kind).collections(&serde_json::from_slice(&reply).unwrap_or_default())
            }
            None => {
                let graph = (kind == StoreKind::McpMemory).then(|| Settings::GRAPH.into());
                vec![Collection {
                    name: graph.or(self.collection.clone()),
                    ..Collection::default()
                }]
            }
        };
        all.retain(|it| self.collection.is_none() || it.name == self.collection);
        match all.is_empty() && self.collection.is_some() {
            true => Err(Refusal::new(Code::NotFound, "the store has no such collection")),
            false => Ok(all),
        }
    }
}
