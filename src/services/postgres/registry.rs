//! Who is in the fleet: its keys, and a row for each log that there has been.

use serde::Serialize;
use serde::de::DeserializeOwned;

use super::{Database, Postgres, Setback, first};
use crate::clock::Time;
use crate::keys::KeyFiles;
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Founding {
    /// Each log's origin is this and its number.
    pub origin: String,
    pub keys: KeyFiles,
    /// Not while a node's state is being moved in.
    pub is_ready: bool,
}

#[derive(Clone, Debug)]
pub struct Registration<T> {
    pub number: u64,
    /// `None` if no gateway of this fleet wrote it.
    pub about: Option<T>,
    /// By the database's clock.
    pub seen: Time,
    pub witnessed: Option<String>,
}

impl Database {
    pub async fn founding(&self) -> Result<Option<Founding>, Problem> {
        if first(&self.query("select to_regclass('aegis_fleet') is null", &[]).await?, 0)? {
            return Ok(None);
        }
        let rows = self.query("select origin, keys, is_ready from aegis_fleet", &[]).await?;
        if rows.is_empty() {
            return Ok(None);
        }
        let keys = serde_json::from_str(first(&rows, 1)?)
            .map_err(|_| Problem::error("the keys in the database are damaged"))?;
        Ok(Some(Founding { origin: first(&rows, 0)?, keys, is_ready: first(&rows, 2)? }))
    }

    /// Gives the one that counts, which is another's if that was quicker.
    pub async fn found(
        &self,
        Founding { origin, keys, is_ready }: &Founding,
    ) -> Result<Founding, Problem> {
        let keys = serde_json::json!(keys).to_string();
        self.query(
            "insert into aegis_fleet values (true, $1, $2, $3) on conflict do nothing",
            &[origin, &keys, is_ready],
        )
        .await?;
        self.founding()
            .await?
            .ok_or_else(|| Problem::error("the database has lost the fleet's keys"))
    }

    pub async fn amend(&self, Founding { keys, is_ready, .. }: &Founding) -> Result<(), Problem> {
        let keys = serde_json::json!(keys).to_string();
        Ok(self
            .query("update aegis_fleet set keys = $1, is_ready = $2", &[&keys, is_ready])
            .await
            .map(drop)?)
    }

    pub async fn next_number(&self) -> Result<u64, Problem> {
        Ok(first::<i64>(&self.query("select nextval('aegis_log_numbers')", &[]).await?, 0)?
            .unsigned_abs())
    }

    pub async fn now(&self) -> Result<Time, Problem> {
        Ok(Time::from_micros(first(&self.query("select aegis_now()", &[]).await?, 0)?))
    }

    /// For a move that starts afresh.
    pub async fn clear(&self) -> Result<(), Problem> {
        Ok(self.query_for(super::LONG, "truncate aegis_entries", &[]).await.map(drop)?)
    }

    pub async fn witness(&self, number: u64, note: &str) -> Result<(), Problem> {
        Ok(self
            .query(
                "update aegis_logs set witnessed = $2 where number = $1",
                &[&number.cast_signed(), &note],
            )
            .await
            .map(drop)?)
    }
}

impl Postgres {
    /// Registers a log, or says how it is.
    pub async fn report(&self, number: u64, about: &impl Serialize) -> Result<(), Problem> {
        const PUT: &str = "insert into aegis_logs values ($1, $2, aegis_now())
            on conflict (number) do update set about = excluded.about, seen = excluded.seen";
        let sealed =
            self.keys.seal(&context(number), serde_json::json!(about).to_string().as_bytes());
        let database = &self.database;
        Ok(database
            .query_anyway(database.timeout, PUT, &[&number.cast_signed(), &sealed])
            .await
            .map(drop)?)
    }

    pub async fn logs<T: DeserializeOwned>(&self) -> Result<Vec<Registration<T>>, Problem> {
        let rows = self
            .database
            .query("select number, about, seen, witnessed from aegis_logs order by number", &[])
            .await?;
        let each = rows.iter().map(|row| {
            let number = row.try_get::<_, i64>(0)?.unsigned_abs();
            let about = self
                .keys
                .unseal(&context(number), row.try_get(1)?)
                .and_then(|it| serde_json::from_slice(&it).ok());
            Ok(Registration {
                number,
                about,
                seen: Time::from_micros(row.try_get(2)?),
                witnessed: row.try_get(3)?,
            })
        });
        Ok(each.collect::<Result<_, Setback>>()?)
    }
}

fn context(number: u64) -> String {
    format!("log {number}")
}
