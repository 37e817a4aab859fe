//! The kill switch. `suspension/HASH` holds each one that is in force, and memory has them all.

use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::in_force::{InForce, Order};
use crate::call::{Code, Name, Refusal, Subject};
use crate::clock::Time;
use crate::segment::sha256;
use crate::state::{Error, Store, Topic};
use crate::trace::Receipt;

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

impl Order for Suspension {
    type Id = Suspended;
    const TOPIC: Topic = Topic::Suspensions;

    fn id(&self) -> Suspended {
        self.of.clone()
    }

    fn name(of: &Suspended) -> String {
        hex::encode(sha256(&[&serde_json::to_vec(of).unwrap_or_default()]))
    }
}

#[derive(Debug)]
pub struct Suspensions(InForce<Suspension>);

impl Suspensions {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self, Error> {
        InForce::open(store).await.map(Self)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        self.0.reload().await
    }

    pub fn list(&self) -> Vec<Suspension> {
        self.0.list()
    }

    pub fn has(&self, of: &Suspended) -> bool {
        self.0.all.load().contains_key(of)
    }

    pub async fn suspend(&self, all: Vec<Suspension>, receipt: &Receipt) -> Result<(), Error> {
        self.0.put(all, receipt).await
    }

    pub async fn resume(&self, these: &[Suspended], receipt: &Receipt) -> Result<(), Error> {
        self.0.remove(these, receipt).await
    }

    /// `session` gives the keyed hash of the subject's session.
    pub fn check(
        &self,
        subject: &Subject,
        session: impl FnOnce() -> String,
    ) -> Result<(), Refusal> {
        let (all, agent) = (self.0.all.load(), &subject.caller.agent);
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
            let changed = self.0.changed.notified();
            if let Err(refusal) = self.check(subject, || session.to_owned()) {
                return refusal;
            }
            changed.await;
        }
    }
}
