//! What a session has been exposed to: its labels, and the agents that have delegated to it.
//!
//! `session/HASH` holds them. They only grow, until the session has been idle for the retention
//! period or an operator resets it.

use std::collections::{BTreeSet, HashMap};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::call::{Caller, Label, Name};
use crate::clock::Time;
use crate::recent::Recent;
use crate::state::{Change, Error, Sort, Store, Turn, Turns};
use crate::sync::lock;
use crate::trace::Receipt;

const PREFIX: &str = "session/";
const CACHED: usize = 8192;

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Marks {
    pub labels: BTreeSet<Label>,
    pub chain: Vec<Name>,
    pub depth: u8,
    /// The gateway made this session for one caller, so no other's call can be behind its calls.
    pub delegated: bool,
    /// The end user of that caller.
    pub user: Option<String>,
}

/// Marks, and when they expire.
type Kept = Option<(Arc<Marks>, Time)>;
type Visits = Arc<Mutex<HashMap<Name, Vec<Arc<Marks>>>>>;

#[derive(Debug)]
pub struct Sessions {
    store: Arc<dyn Store>,
    retention: Duration,
    /// Until some session has marks, no call has to look.
    any: AtomicBool,
    /// A fleet has none, since any gateway may add a label.
    cache: Mutex<Recent<String, Kept>>,
    /// What could not be stored. It counts here, and is stored with the session's next call.
    unstored: Mutex<Recent<String, Marks>>,
    /// Those who fill the cache for one session take turns, or a slow read could undo a write.
    turns: Turns,
    visits: Visits,
    warned: Mutex<BTreeSet<Name>>,
}

/// A call into an agent that is under way.
#[derive(Debug)]
pub struct Visit {
    visits: Visits,
    agent: Name,
    marks: Arc<Marks>,
}

impl Marks {
    fn add(&mut self, more: &Self) {
        self.labels.extend(more.labels.iter().cloned());
        join(&mut self.chain, &more.chain);
        self.depth = self.depth.max(more.depth);
        self.delegated |= more.delegated;
        self.user = self.user.take().or_else(|| more.user.clone());
    }

    /// What a call by `caller` into another agent brings with it.
    pub fn passed_on_by(caller: &Caller) -> Self {
        let mut chain = caller.chain.clone();
        join(&mut chain, std::slice::from_ref(&caller.agent));
        let (labels, depth) = (caller.labels.clone(), caller.depth.saturating_add(1));
        Self { labels, chain, depth, ..Self::default() }
    }

    pub fn apply(&self, caller: &mut Caller) {
        caller.labels.extend(self.labels.iter().cloned());
        join(&mut caller.chain, &self.chain);
        caller.depth = caller.depth.max(self.depth);
        caller.user = caller.user.take().or_else(|| self.user.clone());
    }
}

fn join(chain: &mut Vec<Name>, more: &[Name]) {
    for agent in more {
        if !chain.contains(agent) {
            chain.push(agent.clone());
        }
    }
}

/// Sessions are named by their keyed hashes.
impl Sessions {
    pub async fn open(store: Arc<dyn Store>, retention: Duration) -> Result<Self, Error> {
        let first = store.scan(PREFIX.into(), String::new(), 1, Time::default()).await?;
        Ok(Self {
            any: (!first.is_empty() || store.shared().is_some()).into(),
            turns: Turns::new(store.clone(), Sort::Sessions),
            store,
            retention,
            cache: Mutex::new(Recent::new(CACHED)),
            unstored: Mutex::new(Recent::new(CACHED)),
            visits: Arc::default(),
            warned: Mutex::default(),
        })
    }

    pub fn any_marked(&self) -> bool {
        self.any.load(SeqCst)
    }

    pub async fn marks(&self, session: &String) -> Result<Option<Arc<Marks>>, Error> {
        let kept = match self.at_hand(session).await? {
            Some(kept) => kept,
            None => self.load(session).await?.0,
        };
        let mut marks = kept.map(|(marks, _)| marks);
        if let Some(more) = lock(&self.unstored).get(session) {
            Arc::make_mut(marks.get_or_insert_default()).add(more);
        }
        Ok(marks)
    }

    /// Adds to a session's marks, and renews those that it has.
    pub async fn mark(
        &self,
        session: &String,
        more: &Marks,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let mut all = lock(&self.unstored).get(session).cloned().unwrap_or_default();
        all.add(more);
        let stored = self.store_marks(session, &all, receipt).await;
        let mut unstored = lock(&self.unstored);
        if stored.is_err() && all != Marks::default() {
            unstored.remove(session).iter().for_each(|meanwhile| all.add(meanwhile));
            unstored.insert(session.clone(), all);
            self.any.store(true, SeqCst);
        } else if unstored.get(session) == Some(&all) {
            unstored.remove(session);
        }
        stored
    }

    async fn store_marks(
        &self,
        session: &String,
        more: &Marks,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        // With some slack, a session in constant use is written only now and then.
        let now = Time::now();
        let (due, expires) = (now.after(self.retention), now.after(self.retention * 11 / 10));
        let changed = |kept: Kept| {
            let (before, until) = kept.unwrap_or((Arc::default(), due));
            let mut marks = (*before).clone();
            marks.add(more);
            (marks != *before || until < due).then_some(marks)
        };
        if self.at_hand(session).await?.is_some_and(|kept| changed(kept).is_none()) {
            return Ok(());
        }
        let (kept, _turn) = self.load(session).await?;
        let Some(marks) = changed(kept) else { return Ok(()) };
        self.any.store(true, SeqCst);
        let change = Change::put([PREFIX, session].concat(), &marks, Some(expires))?;
        self.change(session, change, Some((marks.into(), expires)), receipt).await
    }

    /// Says, once for each agent, that its standing session has gained a label.
    pub fn warn_of_standing(&self, agent: &Name) {
        if lock(&self.warned).insert(agent.clone()) {
            tracing::warn!(
                agent_id = &**agent,
                "a standing session gained a label, and keeps it until `aegis session reset`; have the agent name its sessions"
            );
        }
    }

    pub async fn reset(&self, session: &String, receipt: &Receipt) -> Result<(), Error> {
        let (_, _turn) = self.load(session).await?;
        lock(&self.unstored).remove(session);
        self.change(session, Change::delete([PREFIX, session].concat()), None, receipt).await
    }

    /// Forgets whom the sessions of some end user were for. Gives how many there are.
    pub async fn forget_user(
        &self,
        is_meant: impl Fn(&str) -> bool,
        receipt: Option<&Receipt>,
    ) -> Result<usize, Error> {
        let (mut pages, mut count) = (self.store.pages(PREFIX, Time::default()), 0);
        while let Some(page) = pages.next().await? {
            for (key, entry) in page {
                let is_theirs = entry.parse::<Marks>()?.user.is_some_and(|user| is_meant(&user));
                count += usize::from(is_theirs);
                let Some((session, receipt)) =
                    key.strip_prefix(PREFIX).map(String::from).zip(receipt).filter(|_| is_theirs)
                else {
                    continue;
                };
                let (kept, _turn) = self.load(&session).await?;
                let kept = kept.map(|(marks, expires)| {
                    (Arc::new(Marks { user: None, ..Marks::clone(&marks) }), expires)
                });
                let change = match &kept {
                    Some((marks, expires)) => Change::put(key, marks, Some(*expires))?,
                    None => Change::delete(key),
                };
                self.change(&session, change, kept, receipt).await?;
            }
        }
        Ok(count)
    }

    pub fn visit(&self, agent: Name, marks: Marks) -> Visit {
        let marks = Arc::new(marks);
        lock(&self.visits).entry(agent.clone()).or_default().push(marks.clone());
        Visit { visits: self.visits.clone(), agent, marks }
    }

    /// All that the calls under way into an agent have brought.
    pub fn visiting(&self, agent: &str) -> Option<Marks> {
        let mut all = Marks::default();
        lock(&self.visits).get(agent)?.iter().for_each(|marks| all.add(marks));
        Some(all)
    }

    fn cached(&self, session: &String) -> Option<Kept> {
        let kept = lock(&self.cache).get(session)?.clone();
        Some(kept.filter(|(_, expires)| Time::now() < *expires))
    }

    /// What can be had without taking a turn.
    async fn at_hand(&self, session: &String) -> Result<Option<Kept>, Error> {
        match self.store.shared() {
            Some(_) => self.read(session).await.map(Some),
            None => Ok(self.cached(session)),
        }
    }

    async fn load(&self, session: &String) -> Result<(Kept, Turn), Error> {
        let turn = self.turns.take([&**session].into()).await?;
        if let Some(kept) = self.at_hand(session).await? {
            return Ok((kept, turn));
        }
        let kept = self.read(session).await?;
        lock(&self.cache).insert(session.clone(), kept.clone());
        Ok((kept, turn))
    }

    async fn read(&self, session: &str) -> Result<Kept, Error> {
        let found = self.store.get_many(vec![[PREFIX, session].concat()], Time::now()).await?;
        let entry = found.into_iter().flatten().next();
        entry
            .map(|entry| Ok((entry.parse()?, entry.expires.ok_or(Error::Unavailable)?)))
            .transpose()
    }

    async fn change(
        &self,
        session: &String,
        change: Change,
        kept: Kept,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        lock(&self.cache).remove(session);
        self.store.write(change, receipt).await?;
        lock(&self.cache).insert(session.clone(), kept);
        Ok(())
    }
}

impl Drop for Visit {
    fn drop(&mut self) {
        let mut visits = lock(&self.visits);
        let Some(open) = visits.get_mut(&self.agent) else { return };
        open.retain(|marks| !Arc::ptr_eq(marks, &self.marks));
        if open.is_empty() {
            visits.remove(&self.agent);
        }
    }
}
