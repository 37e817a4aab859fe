//! The schema's versions, and what the server promises of a commit.
//!
//! A migration only adds. Each says which version is the oldest that still works on it, so
//! neighbours share a database during a rolling upgrade.

use super::{Database, Setback, first};
use crate::source::Problem;

/// Each with the oldest version that works once it is applied.
const MIGRATIONS: [(&str, i32); 1] = [(include_str!("1.sql"), 1)];
const OURS: i32 = MIGRATIONS.len() as i32;
/// One gateway at a time changes the schema.
const LOCK: &str = "select pg_advisory_xact_lock(4712285829697568768)";
const VERSIONS: &str =
    "select coalesce(max(version), 0), coalesce(max(works_from), 0) from aegis_schema";
const VECTORS: &str = r#"
    create extension if not exists vector;
    create table aegis_vectors (
        hash text collate "C" not null,
        number bigint not null,
        namespace text not null,
        owner bigint not null,
        terms bigint[],
        expires bigint not null,
        embedding vector not null,
        primary key (hash, number)
    );
    create index on aegis_vectors (namespace, owner)"#;

#[derive(Debug)]
pub struct Replication {
    pub fsync: bool,
    pub synchronous_commit: String,
    /// `synchronous_standby_names` names some.
    pub is_synchronous: bool,
    pub standbys: i64,
    pub has_pgvector: bool,
}

impl Database {
    pub async fn migrate(&self, with_vectors: bool) -> Result<(), Problem> {
        let mut connection = self.connection(&self.pool).await?;
        let migrate = async {
            let transaction = connection.transaction().await?;
            transaction.batch_execute(LOCK).await?;
            let lacks = async |table: &str| {
                first::<bool>(
                    &transaction.query("select to_regclass($1::text) is null", &[&table]).await?,
                    0,
                )
            };
            if lacks("aegis_schema").await? {
                transaction.batch_execute("create table aegis_schema (version integer primary key, works_from integer not null)").await?;
            }
            let rows = transaction.query(VERSIONS, &[]).await?;
            let (version, works_from): (i32, i32) = (first(&rows, 0)?, first(&rows, 1)?);
            if works_from > OURS {
                return Ok(Some(version));
            }
            for (number, (statements, works_from)) in
                (1..).zip(MIGRATIONS).filter(|(it, _)| *it > version)
            {
                transaction.batch_execute(statements).await?;
                transaction
                    .execute("insert into aegis_schema values ($1, $2)", &[&number, &works_from])
                    .await?;
            }
            if with_vectors && lacks("aegis_vectors").await? {
                transaction.batch_execute(VECTORS).await.map_err(|error| {
                    let cause = Setback::from(error);
                    Setback::Unsent(format!("the vector tier needs pgvector; have an administrator run `create extension vector`: {}", cause.cause()))
                })?;
            }
            transaction.commit().await?;
            Ok::<_, Setback>(None)
        };
        let done = tokio::time::timeout(self.timeout * 30, migrate).await;
        match done.map_err(|_| Setback::Lost("it did not answer".into()))?? {
            Some(version) => Err(too_new(version)),
            None => Ok(()),
        }
    }

    /// It changes nothing.
    pub async fn examine(&self) -> Result<Replication, Problem> {
        const SETTINGS: &str = "select current_setting('fsync') = 'on', current_setting('synchronous_commit'),
            current_setting('synchronous_standby_names') <> '', (select count(*) from pg_stat_replication),
            exists (select from pg_available_extensions where name = 'vector'), to_regclass('aegis_schema') is not null";
        let rows = self.query(SETTINGS, &[]).await?;
        if first(&rows, 5)? {
            let versions = self.query(VERSIONS, &[]).await?;
            if first::<i32>(&versions, 1)? > OURS {
                return Err(too_new(first(&versions, 0)?));
            }
        }
        Ok(Replication {
            fsync: first(&rows, 0)?,
            synchronous_commit: first(&rows, 1)?,
            is_synchronous: first(&rows, 2)?,
            standbys: first(&rows, 3)?,
            has_pgvector: first(&rows, 4)?,
        })
    }
}

fn too_new(version: i32) -> Problem {
    Problem::error(format!("the database has the schema {version}, on which this version of Aegis, with {OURS}, does not work"))
        .help("nothing was changed; run a later version")
}
