//! `POST /v1/search/{namespace}`: the nearest items among those that the agent may receive.

use std::collections::HashSet;

use bytes::Bytes;
use http::Response;
use serde_json::json;

use super::input::{self, Fields, malformed};
use super::read::Reading;
use super::reply::{self, Page, Shown};
use super::{Job, Native, Parsed, embed, on};
use crate::call::{Action, Item, Name, Part, Refusal};
use crate::config::Tier;
use crate::gateway::{Exchange, Preparation};
use crate::json::Rules;
use crate::memory::{Filter, Sight, Vector, owner_of};
use crate::protocol::Front;
use crate::upstream::Body;

const MAX_CANDIDATES: usize = 10_000;
/// So many beyond `k` are scored exactly, since the copies can put near ties in the wrong order.
const SLACK: usize = 10;

pub(super) struct Search {
    namespace: Name,
    owner: Option<String>,
    k: usize,
    /// Without one, `text` is embedded.
    vector: Option<Vector>,
    /// These two are as they are after sanitizing.
    filter: Filter,
    text: Bytes,
}

impl Native<'_> {
    pub(super) async fn parse_search(&mut self, name: &Name) -> Parsed {
        let (body, gateway) = (self.json(true).await?, &self.front.gateway);
        let fields = Fields::of(&body).only("the body", &["vector", "text", "k", "filter"])?;
        let (_, namespace) = gateway.memory.namespace(name)?;
        let Tier::Vector { dimensions, embeddings } = &namespace.tier else {
            return Err(malformed("this namespace has no vectors"));
        };
        let vector = match (fields.get("vector"), fields.text("text")?) {
            (Some(given), None) => Some(
                input::vector(given, *dimensions)
                    .map_err(|it| malformed(format!("`vector` {it}")))?,
            ),
            (None, Some(_)) if embeddings.is_some() => None,
            (None, Some(_)) => {
                return Err(malformed("`text` needs the namespace to have `embeddings`"));
            }
            _ => return Err(malformed("a search has either a `vector` or a `text`")),
        };
        let filter = fields.get("filter").map_or("{}", |it| it.raw());
        let parts = [filter, fields.get("text").map_or("null", |it| it.raw())];
        let parts =
            parts.iter().map(|raw| Part::json(raw.to_string().into(), Rules::strict(usize::MAX)));
        let search = Search {
            namespace: name.clone(),
            owner: owner_of(namespace, &self.inbound.caller, &gateway.keys)?,
            k: input::within_cap("k", fields.number("k")?, 10, namespace)?,
            filter: filter_of(filter.as_bytes())?,
            text: Bytes::new(),
            vector,
        };
        let vector = search.vector.as_ref().map(|vector| ("vector", vector.digest().into()));
        self.settings.extend(vector.into_iter().chain([("k", search.k.to_string().into())]));
        let item = Item { parts: parts.collect::<Result<_, _>>()?, ..on(Action::Read, name) };
        Ok((vec![item], Job::Read(Reading::Search(search))))
    }
}

fn filter_of(json: &[u8]) -> Result<Filter, Refusal> {
    Filter::parse(json).ok_or_else(|| {
        malformed("`filter` must be an object of at most 100 strings, numbers and booleans, or lists of them")
    })
}

impl Search {
    pub fn prepare(&mut self, preparation: &Preparation<'_>) -> Result<(), Refusal> {
        if let Some([filter, text]) = preparation.items.first().map(|item| &*item.parts) {
            (self.filter, self.text) = (filter_of(filter.raw())?, text.raw().clone());
        }
        Ok(())
    }

    pub async fn answer(
        self,
        front: &Front,
        sight: Sight,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let Self { namespace, owner, k, vector, filter, text } = self;
        let query = match vector {
            Some(vector) => Some(vector),
            None => embed::embed(front, &namespace, &[text], exchange).await?.pop(),
        };
        let query = query.ok_or_else(|| malformed("there is nothing to search for"))?;
        let (memory, mut page, mut best) = (&front.gateway.memory, Page::new(front), Vec::new());
        let (mut seen, mut count) = (HashSet::new(), k + SLACK);
        let exhausted = 'rounds: loop {
            let scope = (&namespace, owner.clone());
            let mut wanted =
                memory.nearest(scope, (query.clone(), filter.clone()), count, sight.now).await?;
            let is_all = wanted.len() < count;
            wanted.retain(|it| seen.insert(it.hash.clone()));
            let mut fetch = memory.fetch(wanted, sight).await?;
            while let Some(found) = fetch.next().await? {
                let Some(mut version) = found.ok().filter(|it| it.provenance.owner == owner) else {
                    continue;
                };
                let score = version.vector.take().and_then(|vector| vector.cosine(&query));
                let Some(score) = score.filter(|_| filter.admits(&version.value)) else { continue };
                // A filter must not tell what a sanitized view hides.
                let Some(version) =
                    reply::sift(version, exchange).filter(|it| filter.admits(&it.value))
                else {
                    continue;
                };
                if !page.makes_room(&version)? {
                    break 'rounds best.len() < k;
                }
                best.push((score, version));
                if best.len() == k + SLACK {
                    break 'rounds false;
                }
            }
            if is_all || best.len() >= k || count >= MAX_CANDIDATES {
                break !is_all && best.len() < k;
            }
            count = (count * 10).min(MAX_CANDIDATES);
        };
        best.sort_by(|a, b| b.0.total_cmp(&a.0).then_with(|| a.1.key.cmp(&b.1.key)));
        for (score, version) in best.into_iter().take(k) {
            let mut shown = Shown::given(&version, exchange);
            shown.score = Some((score * 1e6).round() / 1e6);
            page.items.push(shown.write());
        }
        Ok(page.finish("items", &if exhausted { json!({ "exhausted": true }) } else { json!({}) }))
    }
}
