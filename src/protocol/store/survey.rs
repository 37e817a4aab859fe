//! An operator's walk through a store. It has its own connection, so it needs no agents' listener.

use std::sync::Arc;

use serde_json::Value as Json;

use super::{Line, line, store_of};
use crate::call::{Caller, Code, Name, Refusal, Resource};
use crate::config::{Endpoint, Protocol, Store as Settings, StoreKind};
use crate::gateway::Gateway;
use crate::protocol::mcp::{Conversation, Server};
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
#[derive(Clone)]
pub struct Present {
    pub key: String,
    pub hash: String,
    /// Its name is that of the item's own.
    pub collection: Collection,
    pub print: Print,
    pub value: String,
    pub vector: Option<String>,
    /// The keys of the items whose deletion takes it along.
    pub depends_on: Vec<String>,
}

pub trait Surveyor: Send {
    fn wants(&self, _collection: &Resource) -> bool {
        true
    }

    /// Is given items of one collection, while no write can change them. `false` ends the walk.
    fn take(&mut self, items: &mut [Present])
    -> impl Future<Output = Result<bool, Refusal>> + Send;
}

/// A connection of its own to a store. It is to be closed.
pub struct Link(Way);

enum Way {
    Http(Box<Upstream>),
    Mcp(Box<(Server, Caller)>),
}

impl Link {
    pub async fn line(&self, receipt: &Receipt) -> Result<Line<'_>, Refusal> {
        match &self.0 {
            Way::Http(upstream) => Ok(Line::Http(upstream)),
            Way::Mcp(both) => Conversation::open(&both.0, &both.1, receipt).await.map(Line::Mcp),
        }
    }

    pub async fn close(&self) {
        if let Way::Mcp(both) = &self.0 {
            both.0.close().await;
        }
    }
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

    pub async fn walk(&self, surveyor: &mut impl Surveyor) -> Result<(), Refusal> {
        let link = self.connect()?;
        let done = async { self.walk_by(&link.line(self.receipt).await?, surveyor).await }.await;
        link.close().await;
        done
    }

    pub fn connect(&self) -> Result<Link, Refusal> {
        let Self { upstream: name, gateway, state, .. } = self;
        let config = gateway
            .config
            .upstreams
            .get(name)
            .ok_or_else(|| line::failed("the config does not have it"))?;
        let way = match (config.protocol, &config.endpoint) {
            (Protocol::Http, Endpoint::Remote(remote)) => {
                Upstream::new(name, remote, config.timeout, state, &gateway.keys)
                    .map(|it| Way::Http(it.into()))
            }
            _ => Server::new(name, config, gateway, state)
                .map(|server| Way::Mcp((server, Caller::default()).into())),
        };
        way.map(Link).map_err(|problem| Refusal::new(Code::UpstreamUnreachable, problem.brief()))
    }

    pub(super) fn present(&self, row: &Row<'_>, collection: &Collection) -> Present {
        let hash = self.gateway.register.hash(&self.upstream, collection, &row.key);
        Present {
            key: row.key.clone(),
            collection: Collection {
                name: row.collection.clone().or(collection.name.clone()),
                ..collection.clone()
            },
            print: Print::of(&row.fields().unwrap_or_default(), &hash, &self.gateway.keys),
            hash,
            value: row.json(),
            vector: row.vector.map(|it| it.raw().to_owned()),
            depends_on: row.depends_on.clone(),
        }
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
                let (_gate, mut page) = (register.enter(upstream, None).await?, Vec::new());
                let visit = &mut |rows: &[Row<'_>]| {
                    page.extend(rows.iter().map(|row| self.present(row, collection)));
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
                page.retain(|it| {
                    self.collection.is_none() || it.collection.name == self.collection
                });
                for items in page.chunk_by_mut(|a, b| a.collection.name == b.collection.name) {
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
                let listed =
                    adapter(kind).collections(&serde_json::from_slice(&reply).unwrap_or_default());
                listed.ok_or_else(|| super::line::failed("it did not list its collections"))?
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
