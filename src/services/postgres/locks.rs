//! Locks across gateways, as advisory locks. They write nothing, and go with their connection.
//!
//! Free locks are taken on one connection that all calls share. Whoever has to wait does so on one
//! of its own, so that the server serves them in order.

use std::sync::Arc;
use std::time::Duration;

use deadpool_postgres::Object;
use tokio::sync::oneshot;
use tokio_postgres::Row;

use super::{Database, Setback, Values, first, run};
use crate::state::{Error, Hold};

/// A gateway that has frozen, or is cut off, loses its locks.
pub(super) const OPTIONS: &str = "-c idle_session_timeout=15s -c lock_timeout=60s";
const SHOW_LIFE_EVERY: Duration = Duration::from_secs(3);
const LONGEST_WAIT: Duration = Duration::from_secs(65);
const TAKE: &str = "select aegis_take($1, $2, $3)";

impl Database {
    pub(super) async fn exclude(
        self: &Arc<Self>,
        alone: Vec<i64>,
        beside: Vec<i64>,
    ) -> Result<Hold, Error> {
        if self.health.is_down() {
            return Err(Error::Unavailable);
        }
        let (database, (grant, granted)) = (self.clone(), oneshot::channel());
        // It has a task, so that a caller who gives up leaves no lock behind.
        tokio::spawn(async move {
            let connection = match database.take(&alone, &beside).await {
                Ok(connection) => connection,
                Err(setback) => return drop(grant.send(Err(setback.into()))),
            };
            let (hold, mut held) = oneshot::channel::<()>();
            drop(grant.send(Ok(hold)));
            while tokio::time::timeout(SHOW_LIFE_EVERY, &mut held).await.is_err() {
                let _ = run(&connection, database.timeout, "select", &[]).await;
            }
            if run(
                &connection,
                database.timeout,
                "select aegis_release($1, $2)",
                &[&alone, &beside],
            )
            .await
            .is_err()
            {
                database.discard(connection).await;
            }
        });
        granted.await.unwrap_or(Err(Error::Unavailable))
    }

    async fn take(&self, alone: &[i64], beside: &[i64]) -> Result<Arc<Object>, Setback> {
        let (common, rows) = self.on_common(TAKE, &[&alone, &beside, &false]).await?;
        if first(&rows, 0)? {
            return Ok(common);
        }
        drop(common);
        let wait = async {
            let own = self.lockers.get().await.map_err(|it| Setback::Unsent(it.to_string()))?;
            // Until it has them all, it must not go back to the pool with some.
            let mut own = Dirty(Some(own));
            if let Some(connection) = &own.0 {
                run(connection, LONGEST_WAIT, TAKE, &[&alone, &beside, &true]).await?;
            }
            own.0.take().map(Arc::new).ok_or_else(|| Setback::Unsent("it has no connection".into()))
        };
        let gone = async {
            while !self.health.is_down() {
                tokio::time::sleep(self.timeout / 4).await;
            }
        };
        tokio::select! {
            taken = tokio::time::timeout(LONGEST_WAIT, wait) => {
                taken.map_err(|_| Setback::Unsent("another gateway keeps the lock".into()))?
            }
            () = gone => Err(Setback::Unsent("it is down".into())),
        }
    }

    pub(super) async fn on_common(
        &self,
        statement: &str,
        values: Values<'_>,
    ) -> Result<(Arc<Object>, Vec<Row>), Setback> {
        let connect = async {
            let mut common = self.common.lock().await;
            match common.as_ref().filter(|it| !it.is_closed()) {
                Some(connection) => Ok(connection.clone()),
                None => {
                    *common = None;
                    Ok::<_, Setback>(
                        common.insert(self.connection(&self.lockers).await?.into()).clone(),
                    )
                }
            }
        };
        let connection = tokio::time::timeout(self.timeout * 2, connect).await;
        let connection =
            connection.map_err(|_| Setback::Unsent("it has no connection".into()))??;
        match run(&connection, self.timeout, statement, values).await {
            Ok(rows) => Ok((connection, rows)),
            Err(setback) => {
                self.discard(connection).await;
                Err(setback)
            }
        }
    }

    /// Closes a connection that may have stray locks, once those who hold theirs on it are done.
    async fn discard(&self, mut connection: Arc<Object>) {
        let was_common = self.common.lock().await.take_if(|it| Arc::ptr_eq(it, &connection));
        if was_common.is_none() && Arc::strong_count(&connection) > 1 {
            return;
        }
        drop(was_common);
        tokio::spawn(async move {
            loop {
                match Arc::try_unwrap(connection) {
                    Ok(last) => return drop(Object::take(last)),
                    Err(shared) => connection = shared,
                }
                tokio::time::sleep(Duration::from_millis(20)).await;
            }
        });
    }
}

/// A connection that is closed unless it is taken out.
struct Dirty(Option<Object>);

impl Drop for Dirty {
    fn drop(&mut self) {
        drop(self.0.take().map(Object::take));
    }
}
