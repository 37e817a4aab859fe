//! Reads. That of one item is done before its record, which can then name the version.

use http::{Response, StatusCode};

use super::input::{self, Precondition};
use super::lists::{History, Listing, Tail};
use super::reply::{self, Answer, Page, Shown};
use super::search::Search;
use super::view::Viewing;
use super::{Job, Native, Parsed, at, blob, on};
use crate::call::{Action, Item, Name, Refusal};
use crate::config::Tier;
use crate::gateway::{Exchange, Preparation};
use crate::memory::{Absence, Condition, Found, Reference, Sight, Wanted};
use crate::protocol::Front;
use crate::upstream::full;

pub(super) enum Reading {
    One(Box<One>),
    Listing(Listing),
    History(History),
    Tail(Tail),
    Search(Search),
    View(Viewing),
}

pub(super) struct One {
    wanted: Wanted,
    precondition: Option<Precondition>,
    /// It is a blob, and its content is wanted.
    downloads: bool,
    found: Found,
    page: Page,
}

impl Native<'_> {
    pub(super) fn parse_read(&self, namespace: &Name, key: &str) -> Parsed {
        let (address, tier) = (
            self.address(namespace, key)?,
            &self.front.gateway.memory.namespace(namespace)?.1.tier,
        );
        let precondition = input::condition(&self.inbound.head.headers)?;
        match (tier, &precondition) {
            (Tier::Log { .. }, Some(_)) => {
                return Err(input::malformed("a log is read with `after`, and takes no condition"));
            }
            (Tier::Log { .. }, None) => return self.parse_tail(address),
            _ => {}
        }
        let wanted = Wanted {
            number: self.query(&["version"])?.number("version")?,
            ..Wanted::current(&address)
        };
        let one = One { precondition, downloads: matches!(tier, Tier::Blob), ..self.one(wanted) };
        Ok((vec![at(Action::Read, &address)], Job::Read(Reading::One(one.into()))))
    }

    pub(super) fn parse_cite(&self, reference: &Reference) -> Parsed {
        self.query(&[])?;
        let item = Item {
            memory_key: Some(reference.hash.clone()),
            ..on(Action::Read, &reference.namespace)
        };
        Ok((vec![item], Job::Read(Reading::One(self.one(reference.clone().into()).into()))))
    }

    fn one(&self, wanted: Wanted) -> One {
        One {
            wanted,
            precondition: None,
            downloads: false,
            found: Err(Absence::NotFound),
            page: Page::new(self.front),
        }
    }
}

impl Reading {
    pub async fn prepare(
        &mut self,
        front: &Front,
        preparation: &mut Preparation<'_>,
    ) -> Result<(), Refusal> {
        let one = match self {
            Self::One(one) => one,
            Self::Search(search) => return search.prepare(preparation),
            _ => return Ok(()),
        };
        let (memory, caller) = (&front.gateway.memory, &preparation.subject.caller);
        let sight = Sight { mode: preparation.subject.mode, now: preparation.record.time };
        let found = memory.fetch(vec![one.wanted.clone()], sight).await?.only().await?;
        // A reference may be to another owner's item, or to one in another namespace.
        let is_own = |key: &str| {
            memory
                .address(&one.wanted.namespace, key, caller)
                .is_ok_and(|it| it.hash == one.wanted.hash)
        };
        one.found = match found {
            Ok(version) if !is_own(&version.key) => Err(Absence::NotFound),
            Err(Absence::Ended(version)) if !is_own(&version.key) => Err(Absence::NotFound),
            found => found,
        };
        if let Ok(version) = &one.found {
            one.page.makes_room(version)?;
            preparation.record.versions.read.push(version.recorded());
        }
        Ok(())
    }

    pub async fn answer(self, front: &Front, exchange: &mut Exchange) -> Result<Answer, Refusal> {
        let sight = Sight { mode: exchange.subject().mode, now: exchange.request().time };
        Ok(Answer::Whole(match self {
            Self::One(one) => return one.answer(front, exchange).await,
            Self::Listing(listing) => listing.answer(front, sight, exchange).await?,
            Self::History(history) => history.answer(front, sight, exchange).await?,
            Self::Tail(tail) => tail.answer(front, sight, exchange).await?,
            Self::Search(search) => search.answer(front, sight, exchange).await?,
            Self::View(view) => view.answer(front, sight, exchange).await?,
        }))
    }
}

impl One {
    async fn answer(self, front: &Front, exchange: &mut Exchange) -> Result<Answer, Refusal> {
        let version = match self.found {
            Ok(version) => version,
            Err(absence) => return Ok(reply::absent(&absence, exchange).into()),
        };
        let is_revalidation = matches!(self.precondition, Some(Precondition::NoneMatch(_)));
        let unmet = self
            .precondition
            .map(Condition::from)
            .unwrap_or_default()
            .check(Some(version.number))
            .err();
        if let Some(refusal) = unmet.as_ref().filter(|_| !is_revalidation) {
            return Ok(reply::failed(refusal, exchange).into());
        } else if self.downloads && unmet.is_none() {
            return blob::download(front, version, exchange).await;
        }
        exchange.answered(200);
        let version = reply::receive(version, exchange)?;
        // A client that has the value already is about to use it, so it gets the labels too.
        let shown = Shown::given(&version, exchange);
        if unmet.is_none() || version.is_stale {
            return Ok(self.page.one(&shown).into());
        }
        let mut unchanged = reply::tagged(Response::new(full("")), version.number);
        *unchanged.status_mut() = StatusCode::NOT_MODIFIED;
        Ok(unchanged.into())
    }
}
