//! The storage interface on PostgreSQL. Values are sealed under their keys before they leave.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use async_trait::async_trait;
use tokio_postgres::Row;
use tokio_postgres::error::SqlState;

use super::{Database, LONG, Setback, first};
use crate::clock::Time;
use crate::keys::Keys;
use crate::state::{
    Change, Condition, Editions, Entry, Error, Hold, Operation, Purged, Shared, Store, Topic,
    VectorRow,
};
use crate::trace::Receipt;

/// One row for each key, until so many bytes have been given. A null time is the server's own.
const GET: &str = "select value, counter, revision, expires, now from (
        select e.*, t.now, k.place, sum(coalesce(octet_length(e.value), 0))
            over (order by k.place rows between unbounded preceding and 1 preceding) as before
        from (select coalesce($3, aegis_now()) as now offset 0) t
        cross join unnest($1::text[]) with ordinality k(key, place)
        left join lateral (select * from aegis_entries e where e.key = k.key offset 0) e
            on e.expires is null or e.expires > t.now
    ) found where before is null or before < $2::bigint order by place";
const SCAN: &str = "select value, counter, revision, expires, key from aegis_entries
    where key >= $1 and key > $2 and key < $1 || chr(127) and (expires is null or expires > $3)
    order by key limit $4";
const COMMIT: &str = "select aegis_commit($1, $2, $3, $4, $5, $6, $7, $8, $9)";
/// It waits for the commit if that is still under way, and bars it if it has yet to begin. It
/// writes either way, so its answer too waits for a synchronous standby.
const SETTLE: &str = "insert into aegis_operations values ($1, false)
    on conflict (id) do update set at = now() returning applied";
const DEADLOCKS: usize = 3;

#[derive(Debug)]
pub struct Postgres {
    pub database: Arc<Database>,
    pub(super) keys: Arc<Keys>,
}

/// A commit's changes, a list for each field.
#[derive(Default)]
struct Columns {
    keys: Vec<String>,
    expected: Vec<Option<i64>>,
    values: Vec<Option<Vec<u8>>>,
    amounts: Vec<Option<i64>>,
    limits: Vec<i64>,
    ends: Vec<Option<i64>>,
    topics: BTreeSet<i32>,
}

impl Postgres {
    pub fn new(database: Arc<Database>, keys: Arc<Keys>) -> Self {
        Self { database, keys }
    }

    async fn get(
        &self,
        keys: &[String],
        bytes: usize,
        now: Option<Time>,
    ) -> Result<(Vec<Option<Entry>>, Vec<Row>), Error> {
        let (bytes, now) = (i64::try_from(bytes).unwrap_or(i64::MAX), now.map(Time::micros));
        let rows = self.database.query(GET, &[&keys, &bytes, &now]).await?;
        let entries = keys.iter().zip(&rows).map(|(key, row)| self.entry(key, row));
        Ok((entries.collect::<Result<_, _>>()?, rows))
    }

    fn entry(&self, key: &str, row: &Row) -> Result<Option<Entry>, Error> {
        let read = || {
            Ok::<_, Setback>((
                row.try_get::<_, Option<&[u8]>>(0)?,
                row.try_get::<_, Option<i64>>(1)?,
                row.try_get::<_, Option<i64>>(2)?,
                row.try_get::<_, Option<i64>>(3)?,
            ))
        };
        let (sealed, counter, Some(revision), expires) = read()? else { return Ok(None) };
        let value = match sealed {
            Some(sealed) => self.keys.unseal(key, sealed),
            None => counter.map(|it| it.to_string().into()),
        };
        let value = value.ok_or(Error::Unavailable).inspect_err(|_| {
            tracing::error!(
                key,
                "a value in PostgreSQL is damaged, or of other keys, or of a later version"
            );
        })?;
        Ok(Some(Entry {
            value: value.into(),
            revision: revision.cast_unsigned(),
            expires: expires.map(Time::from_micros),
        }))
    }

    fn columns(&self, mut changes: Vec<Change>) -> Result<Columns, Error> {
        let mut all = Columns::default();
        changes.sort_by(|a, b| a.key.cmp(&b.key));
        for Change { key, condition, operation } in changes {
            let (value, amount, limit, expires) = match operation {
                Operation::Put { value, expires } => (
                    Some(self.keys.seal(&key, &value).ok_or(Error::Unavailable)?),
                    None,
                    0,
                    expires,
                ),
                Operation::Delete => (None, None, 0, None),
                Operation::Add { amount, limit, expires } => (None, Some(amount), limit, expires),
            };
            all.expected.push(match condition {
                Condition::None => None,
                Condition::Is(revision) => Some(revision.unwrap_or(0).cast_signed()),
            });
            all.values.push(value);
            all.amounts.push(amount);
            all.limits.push(limit.try_into().unwrap_or(i64::MAX));
            all.ends.push(expires.map(Time::micros));
            all.topics.extend(
                Topic::ALL
                    .into_iter()
                    .filter(|it| key.starts_with(it.prefix()))
                    .map(|it| it as i32),
            );
            all.keys.push(key);
        }
        Ok(all)
    }

    /// Finds out what became of a commit whose answer was lost.
    async fn settle(&self, operation: i64) -> Result<(), Error> {
        let (database, began) = (&self.database, Instant::now());
        while began.elapsed() < database.timeout {
            match database
                .query_anyway(database.timeout, SETTLE, &[&operation])
                .await
                .and_then(|it| first(&it, 0))
            {
                Ok(applied) => return if applied { Ok(()) } else { Err(Error::Unavailable) },
                Err(_) => tokio::time::sleep(Duration::from_millis(50)).await,
            }
        }
        database.is_stuck.store(true, Relaxed);
        database.health.note(Some("a commit did not end; is its synchronous standby there?"));
        Err(Error::Unsure)
    }
}

#[async_trait]
impl Store for Postgres {
    async fn get_within(
        &self,
        keys: Vec<String>,
        bytes: usize,
        now: Time,
    ) -> Result<Vec<Option<Entry>>, Error> {
        if keys.is_empty() {
            Ok(Vec::new())
        } else {
            Ok(self.get(&keys, bytes, Some(now)).await?.0)
        }
    }

    async fn scan(
        &self,
        prefix: String,
        after: String,
        limit: usize,
        now: Time,
    ) -> Result<Vec<(String, Entry)>, Error> {
        // A cursor comes from a client, and the server takes no NUL.
        let (limit, after) = (i64::try_from(limit).unwrap_or(i64::MAX), after.replace('\0', ""));
        let rows = self.database.query(SCAN, &[&prefix, &after, &now.micros(), &limit]).await?;
        let each = rows.iter().map(|row| {
            let key: String = row.try_get(4).map_err(Setback::from)?;
            self.entry(&key, row)?.map(|entry| (key, entry)).ok_or(Error::Unavailable)
        });
        each.collect()
    }

    async fn commit(
        &self,
        changes: Vec<Change>,
        receipt: &Receipt,
        now: Time,
    ) -> Result<(), Error> {
        receipt.record().ok_or(Error::Unavailable)?;
        self.commit_ahead(changes, now).await
    }

    /// Neither clock alone can have anything deleted early.
    async fn purge(&self, now: Time) -> Result<Purged, Error> {
        const SOME: &str = "with gone as (delete from aegis_entries where key in (select key from aegis_entries
            where expires <= (select least($1, aegis_now())) limit 5000 for update skip locked) returning 1) select count(*) from gone";
        let (database, mut purged) = (&self.database, Purged::default());
        while let count @ 1.. =
            first::<i64>(&database.query_for(LONG, SOME, &[&now.micros()]).await?, 0)?
        {
            purged.entries += count as usize;
        }
        database
            .query_for(
                LONG,
                "delete from aegis_operations where at < now() - interval '10 minutes'",
                &[],
            )
            .await?;
        database.purge_vectors(now).await?;
        let size = database.query("select pg_total_relation_size('aegis_entries')", &[]).await?;
        Ok(Purged { bytes_left: first::<i64>(&size, 0)?.unsigned_abs(), ..purged })
    }

    /// The server's log and its backups are beyond our reach.
    async fn compact(&self) -> Result<(), Error> {
        Ok(self.database.query_for(LONG, "vacuum aegis_entries", &[]).await.map(drop)?)
    }

    fn shared(&self) -> Option<&dyn Shared> {
        Some(self)
    }
}

#[async_trait]
impl Shared for Postgres {
    fn is_down(&self) -> bool {
        self.database.health.is_down()
    }

    async fn editions(&self) -> Result<Editions, Error> {
        let database = &self.database;
        if database.is_stuck.load(Relaxed) {
            let operation = rand::random_range(1..i64::MAX);
            database.query_anyway(database.timeout, SETTLE, &[&operation]).await?;
            database.is_stuck.store(false, Relaxed);
        }
        let rows = self.database.on_common("select topic, edition from aegis_editions", &[]).await;
        self.database.health.note(rows.as_ref().err().map(Setback::cause));
        let mut editions = Editions::default();
        for row in rows?.1 {
            let (topic, edition): (i32, i64) =
                (row.try_get(0).map_err(Setback::from)?, row.try_get(1).map_err(Setback::from)?);
            editions.0.get_mut(topic as usize).into_iter().for_each(|it| *it = edition);
        }
        Ok(editions)
    }

    async fn get_timed(&self, keys: Vec<String>) -> Result<(Vec<Option<Entry>>, Time), Error> {
        let (entries, rows) = self.get(&keys, usize::MAX, None).await?;
        Ok((entries, Time::from_micros(first(&rows, 4)?)))
    }

    async fn commit_ahead(&self, changes: Vec<Change>, now: Time) -> Result<(), Error> {
        let Columns { keys, expected, values, amounts, limits, ends, topics } =
            self.columns(changes)?;
        let (topics, now) = (Vec::from_iter(topics), now.micros());
        for _ in 0..DEADLOCKS {
            // It is also the revision of all that it writes.
            let operation = rand::random_range(1..i64::MAX);
            let all: super::Values<'_> =
                &[&operation, &now, &keys, &expected, &values, &amounts, &limits, &ends, &topics];
            return match self.database.query(COMMIT, all).await.and_then(|rows| first(&rows, 0)) {
                Ok(held) => {
                    if held {
                        Ok(())
                    } else {
                        Err(Error::Conflict)
                    }
                }
                Err(Setback::Refused(code, _)) if code == SqlState::T_R_DEADLOCK_DETECTED => {
                    continue;
                }
                Err(Setback::Refused(code, _)) if code.code() == "AE001" => Err(Error::Conflict),
                Err(Setback::Refused(code, _)) if code.code() == "AE002" => Err(Error::Limit),
                Err(Setback::Lost(_)) => self.settle(operation).await,
                Err(other) => Err(other.into()),
            };
        }
        Err(Error::Unavailable)
    }

    async fn exclude(&self, alone: Vec<i64>, beside: Vec<i64>) -> Result<Hold, Error> {
        self.database.exclude(alone, beside).await
    }

    async fn put_vectors(&self, rows: Vec<VectorRow>) -> Result<(), Error> {
        Ok(self.database.put_vectors(rows).await?)
    }

    async fn drop_vectors(&self, hash: &str, range: [u64; 2], keep: &[u64]) -> Result<(), Error> {
        Ok(self.database.drop_vectors(hash, range, keep).await?)
    }

    async fn nearest(
        &self,
        like: VectorRow,
        filter: Vec<Vec<i64>>,
        count: usize,
    ) -> Result<Vec<String>, Error> {
        Ok(self.database.nearest(like, &filter, count).await?)
    }
}
