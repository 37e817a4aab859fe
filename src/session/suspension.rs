//! The kill switch. `suspension/HASH` holds each one that is in force, and memory has them all.

use std::collections::BTreeMap;
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, Notify};

use crate::call::{Code, Name, Refusal, Subject};
use crate::clock::Time;
use crate::segment::sha256;
use crate::state::{Change, Error, Store, Topic};
use crate::trace::Receipt;

const PREFIX: &str = Topic::Suspensions.prefix();

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Suspended {
    Agent(Name),
    /// Its keyed hash.
    Session(String),
    /// An action, or `NAME.*` for all of an upstream.
    Tool(Name),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Suspension {
    #[serde(flatten)]
    pub of: Suspended,
    pub since: Time,
    pub operator: Name,
    pub comment: Option<String>,
    pub record: String,
    /// The `seq` that names an incident, if containing it was the cause.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub incident: Option<u64>,
}

#[derive(Debug)]
pub struct Suspensions {
    store: Arc<dyn Store>,
    all: ArcSwap<BTreeMap<Suspended, Suspension>>,
    /// Those that could not be stored. Whoever changes any has this lock.
    unstored: Mutex<BTreeMap<Suspended, Suspension>>,
    changed: Notify,
}

impl Suspensions {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self, Error> {
        let all = Self {
            store,
            all: ArcSwap::default(),
            unstored: Mutex::default(),
            changed: Notify::new(),
        };
        all.reload().await.map(|()| all)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        let all: Vec<Suspension> = self.store.read_all(PREFIX).await?;
        let mut all = BTreeMap::from_iter(all.into_iter().map(|it| (it.of.clone(), it)));
        unstored.retain(|of, _| !all.contains_key(of));
        all.extend(unstored.clone());
        self.all.store(all.into());
        self.changed.notify_waiters();
        Ok(())
    }

    pub fn list(&self) -> Vec<Suspension> {
        self.all.load().values().cloned().collect()
    }

    pub fn has(&self, of: &Suspended) -> bool {
        self.all.load().contains_key(of)
    }

    /// They are in force before they are stored, and stay so if storing fails.
    pub async fn suspend(
        &self,
        suspensions: Vec<Suspension>,
        receipt: &Receipt,
    ) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        let changes = suspensions.iter().map(|it| Change::put(key(&it.of), it, None));
        let (changes, mut all) = (changes.collect::<Result<_, _>>()?, self.copy());
        let new = BTreeMap::from_iter(suspensions.into_iter().map(|it| (it.of.clone(), it)));
        all.extend(new.clone());
        self.all.store(all.into());
        self.changed.notify_waiters();
        self.store.apply(changes, receipt).await.inspect_err(|_| unstored.extend(new))
    }

    pub async fn resume(&self, these: &[Suspended], receipt: &Receipt) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        self.store.apply(these.iter().map(|of| Change::delete(key(of))).collect(), receipt).await?;
        let mut all = self.copy();
        these.iter().for_each(|of| drop((all.remove(of), unstored.remove(of))));
        self.all.store(all.into());
        Ok(())
    }

    /// `session` gives the keyed hash of the subject's session.
    pub fn check(
        &self,
        subject: &Subject,
        session: impl FnOnce() -> String,
    ) -> Result<(), Refusal> {
        let (all, agent) = (self.all.load(), &subject.caller.agent);
        if all.is_empty() {
            return Ok(());
        }
        let mut tools =
            all.range(Suspended::Tool(Name::default())..).filter_map(|(of, _)| match of {
                Suspended::Tool(name) => Some(name),
                _ => None,
            });
        let what = if all.contains_key(&Suspended::Agent(agent.clone())) {
            format!("the agent `{agent}`")
        } else if all.contains_key(&Suspended::Session(session())) {
            "this session".to_owned()
        } else if let Some(tool) = tools.find(|name| subject.is(name)) {
            format!("`{tool}`")
        } else {
            return Ok(());
        };
        Err(Refusal::new(Code::Suspended, format!("an operator has suspended {what}")))
    }

    /// Returns once the subject is suspended.
    pub async fn watch(&self, subject: &Subject, session: &str) -> Refusal {
        loop {
            let changed = self.changed.notified();
            if let Err(refusal) = self.check(subject, || session.to_owned()) {
                return refusal;
            }
            changed.await;
        }
    }

    fn copy(&self) -> BTreeMap<Suspended, Suspension> {
        (**self.all.load()).clone()
    }
}

fn key(of: &Suspended) -> String {
    [PREFIX, &hex::encode(sha256(&[&serde_json::to_vec(of).unwrap_or_default()]))].concat()
}
