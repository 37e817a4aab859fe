//! What an operator has put in force. The store has each, and memory has them all.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;

use arc_swap::ArcSwap;
use serde::Serialize;
use serde::de::DeserializeOwned;
use tokio::sync::{Mutex, Notify};

use crate::state::{Change, Error, Store, Topic};
use crate::trace::Receipt;

pub(super) trait Order: Clone + Serialize + DeserializeOwned + Send {
    type Id: Clone + Debug + Ord;
    const TOPIC: Topic;

    fn id(&self) -> Self::Id;

    /// What follows the topic in its key.
    fn name(id: &Self::Id) -> String;
}

#[derive(Debug)]
pub(super) struct InForce<T: Order> {
    store: Arc<dyn Store>,
    pub all: ArcSwap<BTreeMap<T::Id, T>>,
    /// Those that could not be stored. Whoever changes any has this lock.
    unstored: Mutex<BTreeMap<T::Id, T>>,
    /// One may have come into force.
    pub changed: Notify,
}

impl<T: Order> InForce<T> {
    pub async fn open(store: Arc<dyn Store>) -> Result<Self, Error> {
        let (all, unstored, changed) = Default::default();
        let all = Self { store, all, unstored, changed };
        all.reload().await.map(|()| all)
    }

    pub async fn reload(&self) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        let mut all = by_id::<T>(self.store.read_all(T::TOPIC.prefix()).await?);
        unstored.retain(|id, _| !all.contains_key(id));
        all.extend(unstored.clone());
        self.all.store(all.into());
        self.changed.notify_waiters();
        Ok(())
    }

    pub fn list(&self) -> Vec<T> {
        self.all.load().values().cloned().collect()
    }

    /// They are in force before they are stored, and stay so if storing fails.
    pub async fn put(&self, orders: Vec<T>, receipt: &Receipt) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        let changes = orders.iter().map(|it| Change::put(key::<T>(&it.id()), it, None));
        let (changes, mut all) = (changes.collect::<Result<_, _>>()?, self.copy());
        let new = by_id(orders);
        all.extend(new.clone());
        self.all.store(all.into());
        self.changed.notify_waiters();
        self.store.apply(changes, receipt).await.inspect_err(|_| unstored.extend(new))
    }

    pub async fn remove(&self, ids: &[T::Id], receipt: &Receipt) -> Result<(), Error> {
        let mut unstored = self.unstored.lock().await;
        let changes = ids.iter().map(|id| Change::delete(key::<T>(id))).collect();
        self.store.apply(changes, receipt).await?;
        let mut all = self.copy();
        ids.iter().for_each(|id| drop((all.remove(id), unstored.remove(id))));
        self.all.store(all.into());
        Ok(())
    }

    fn copy(&self) -> BTreeMap<T::Id, T> {
        (**self.all.load()).clone()
    }
}

fn by_id<T: Order>(orders: Vec<T>) -> BTreeMap<T::Id, T> {
    orders.into_iter().map(|it| (it.id(), it)).collect()
}

fn key<T: Order>(id: &T::Id) -> String {
    [T::TOPIC.prefix(), &T::name(id)].concat()
}
