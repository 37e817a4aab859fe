//! Reads of many: the items below a prefix, an item's history, and a log.

use http::Response;
use serde_json::json;

use super::input::malformed;
use super::read::Reading;
use super::reply::{self, Page, Shown};
use super::{Job, Native, Parsed, at, on};
use crate::call::{Action, Name, Refusal};
use crate::config::Tier;
use crate::gateway::Exchange;
use crate::memory::{Absence, Address, MAX_KEY, Sight, Wanted, owner_of};
use crate::protocol::Front;
use crate::upstream::Body;

/// One page looks at no more items than this, however few of them it can return.
const MAX_EXAMINED: usize = 10_000;

pub(super) struct Listing {
    namespace: Name,
    owner: Option<String>,
    prefix: String,
    after: String,
    limit: usize,
}

pub(super) struct History {
    address: Address,
    before: u64,
    limit: usize,
}

pub(super) struct Tail {
    address: Address,
    after: u64,
    limit: usize,
    tokens: Option<u64>,
}

impl Native<'_> {
    pub(super) fn parse_list(&self, name: &Name) -> Parsed {
        let (gateway, query) = (&self.front.gateway, self.query(&["prefix", "limit", "after"])?);
        let (_, namespace) = gateway.memory.namespace(name)?;
        let [prefix, after] = ["prefix", "after"].map(|name| query.text(name).unwrap_or_default());
        if prefix.len() > MAX_KEY {
            return Err(malformed(format!("`prefix` is at most {MAX_KEY} bytes")));
        } else if !(after.is_empty() || after.contains("h1:")) {
            return Err(malformed("`after` must be the `next` of an earlier page"));
        }
        let listing = Listing {
            namespace: name.clone(),
            owner: owner_of(namespace, &self.inbound.caller, &gateway.keys)?,
            prefix: prefix.split_inclusive('/').filter(|step| *step != "/").collect(),
            after: after.to_owned(),
            limit: query.limit(namespace)?,
        };
        Ok((vec![on(Action::Read, name)], Job::Read(Reading::Listing(listing))))
    }

    pub(super) fn parse_history(&self, namespace: &Name, key: &str) -> Parsed {
        let (address, query) = (self.address(namespace, key)?, self.query(&["limit", "before"])?);
        let limit = query.limit(self.front.gateway.memory.namespace(namespace)?.1)?;
        let (items, before) =
            (vec![at(Action::Read, &address)], query.number("before")?.unwrap_or(u64::MAX));
        Ok((items, Job::Read(Reading::History(History { address, before, limit }))))
    }

    pub(super) fn parse_tail(&self, address: Address) -> Parsed {
        let query = self.query(&["after", "limit", "tokens"])?;
        let (_, namespace) = self.front.gateway.memory.namespace(&address.namespace)?;
        let (after, tokens) = (query.number("after")?.unwrap_or(0), query.number("tokens")?);
        let limit = match tokens.is_some() && query.text("limit").is_none() {
            true => namespace.max_results,
            false => query.limit(namespace)?,
        };
        Ok((
            vec![at(Action::Read, &address)],
            Job::Read(Reading::Tail(Tail { address, after, limit, tokens })),
        ))
    }
}

impl Listing {
    pub async fn answer(
        self,
        front: &Front,
        sight: Sight,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let Self { namespace, owner, prefix, mut after, limit } = self;
        let (memory, mut page, mut kept) = (&front.gateway.memory, Page::new(front), Vec::new());
        let (mut examined, at_once) = (0, (limit + 1).clamp(32, 1000));
        let is_log = matches!(memory.namespace(&namespace)?.1.tier, Tier::Log { .. });
        let goes_on = 'pages: loop {
            let listed = memory
                .listed((&namespace, owner.as_deref()), (&prefix, &after), at_once, sight.now)
                .await?;
            let (cursors, wanted): (Vec<_>, Vec<_>) = listed.into_iter().unzip();
            let (mut fetch, is_last) =
                (memory.fetch(wanted.clone(), sight).await?, cursors.len() < at_once);
            for (cursor, wanted) in cursors.into_iter().zip(wanted) {
                let found = match fetch.only().await? {
                    Err(_) if is_log => memory.last_entry(wanted, sight).await?,
                    found => found.ok(),
                };
                let found = found.filter(|it| it.key.starts_with(&prefix));
                if let Some(version) = found.filter(|it| it.provenance.owner == owner) {
                    if kept.len() == limit || !page.makes_room(&version)? {
                        break 'pages true;
                    }
                    kept.extend(reply::sift(version, exchange));
                }
                (after, examined) = (cursor, examined + 1);
            }
            if is_last || examined >= MAX_EXAMINED {
                break !is_last;
            }
        };
        kept.sort_by(|a, b| a.key.cmp(&b.key));
        page.items =
            kept.into_iter().map(|version| Shown::given(&version, exchange).write()).collect();
        Ok(page.finish("items", &json!({ "next": goes_on.then_some(after) })))
    }
}

impl History {
    pub async fn answer(
        self,
        front: &Front,
        sight: Sight,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let (memory, mut page) = (&front.gateway.memory, Page::new(front));
        let all = memory.numbers(&self.address.hash, sight.now).await?;
        if all.is_empty() {
            return Ok(reply::absent(&Absence::NotFound, exchange));
        }
        let numbers = (*all.start()..self.before.min(all.end() + 1)).rev().take(self.limit);
        let mut fetch = memory
            .fetch(numbers.clone().map(|it| Wanted::at(&self.address, it)).collect(), sight)
            .await?;
        let mut next = None;
        for number in numbers {
            match fetch.only().await? {
                Ok(version) if !page.makes_room(&version)? => break,
                Ok(version) => {
                    let received = reply::sift(version, exchange);
                    page.items.extend(received.map(|it| Shown::given(&it, exchange).write()));
                }
                Err(Absence::Ended(version)) => page.items.push(Shown::about(&version).write()),
                Err(_) => {}
            }
            next = Some(number).filter(|number| number > all.start());
        }
        Ok(page.finish("items", &json!({ "next": next })))
    }
}

impl Tail {
    pub async fn answer(
        self,
        front: &Front,
        sight: Sight,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let (memory, mut page) = (&front.gateway.memory, Page::new(front));
        let all = memory.numbers(&self.address.hash, sight.now).await?;
        let mut numbers: Vec<_> = all.clone().filter(|number| *number > self.after).collect();
        if self.tokens.is_some() {
            numbers.reverse();
        }
        let mut fetch = memory
            .fetch(numbers.iter().map(|it| Wanted::at(&self.address, *it)).collect(), sight)
            .await?;
        let (mut tokens, mut last, mut next) = (0, self.after, None);
        for number in numbers {
            if let Ok(version) = fetch.only().await? {
                if page.items.len() == self.limit || !page.makes_room(&version)? {
                    next = Some(last);
                    break;
                }
                last = number;
                let Some(version) = reply::sift(version, exchange) else { continue };
                if self.tokens.is_some_and(|most| (tokens + version.tokens()) as u64 > most) {
                    break;
                }
                tokens += version.tokens();
                page.items.push(Shown::given(&version, exchange).write());
            }
        }
        if self.tokens.is_some() {
            page.items.reverse();
            next = None;
        }
        Ok(page.finish("items", &json!({ "next": next, "tokens": tokens })))
    }
}
