//! PostgreSQL: the connections, the schema, and on top of those the store and the fleet's registry.

mod locks;
mod registry;
mod schema;
mod store;
#[cfg(test)]
mod tests;
mod vectors;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::time::Duration;

use deadpool_postgres::{Manager, Object, Pool};
use tokio_postgres::Row;
use tokio_postgres::config::{Host, SslMode, TargetSessionAttrs};
use tokio_postgres::types::ToSql;
use tokio_postgres_rustls::MakeRustlsConnect;

pub use registry::{Founding, Registration};
pub use schema::Replication;
pub use store::Postgres;

use super::{Health, describe};
use crate::config;
use crate::source::Problem;
use crate::state::Error;
use crate::upstream::tls::{Roots, client_config};

/// For work on whole tables.
const LONG: Duration = Duration::from_secs(1800);

type Values<'a> = &'a [&'a (dyn ToSql + Sync)];

/// A database, before there are keys to read it with.
pub struct Database {
    pool: Pool,
    /// Connections that hold locks.
    lockers: Pool,
    /// The one of them that all share whose locks are free. It also asks for the editions.
    common: tokio::sync::Mutex<Option<Arc<Object>>>,
    tls: MakeRustlsConnect,
    timeout: Duration,
    /// A commit hung, as when a synchronous standby is gone. It is down until it takes a write.
    is_stuck: AtomicBool,
    pub health: Health,
}

impl std::fmt::Debug for Database {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.health.fmt(f)
    }
}

/// Why a statement has no result. It quotes no value.
#[derive(Debug)]
enum Setback {
    Unsent(String),
    /// The server has rolled it back.
    Refused(tokio_postgres::error::SqlState, String),
    /// It may have been run.
    Lost(String),
}

impl Database {
    /// It connects when it is first asked.
    pub fn new(settings: &config::Postgres) -> Result<Arc<Self>, Problem> {
        let given = settings.url.read()?;
        // The certificate and its name are checked whenever there is TLS.
        let url = given
            .replace("sslmode=verify-full", "sslmode=require")
            .replace("sslmode=verify-ca", "sslmode=require");
        let mut link: tokio_postgres::Config = url.parse().map_err(|error| {
            // The parser quotes what it does not know, which may be the password.
            let cause =
                Some(describe(&error)).filter(|it| it.contains("`ssl") && !it.contains('@'));
            let cause = cause.map(|it| format!(": {it}")).unwrap_or_default();
            Problem::error(format!("the URL of [postgres] is not valid{cause}")).help(
                "write postgres://USER:PASSWORD@HOST:PORT/DATABASE; an authority goes in `ca_file`",
            )
        })?;
        let is_near = |host: &Host| match host {
            Host::Tcp(name) => {
                name == "localhost"
                    || name.parse::<std::net::IpAddr>().is_ok_and(|it| it.is_loopback())
            }
            Host::Unix(_) => true,
        };
        let is_near = link.get_hosts().iter().all(is_near)
            && link.get_hostaddrs().iter().all(|it| it.is_loopback());
        let roots = match (link.get_ssl_mode(), settings.ca_file.as_deref()) {
            (SslMode::Disable, Some(_)) => {
                return Err(Problem::error(
                    "[postgres] has a `ca_file`, and its URL turns TLS off",
                ));
            }
            (SslMode::Disable, None) => Roots::None,
            (SslMode::Prefer, None) if is_near => Roots::None,
            (_, file) => file.map_or(Roots::System, Roots::File),
        };
        link.ssl_mode(if matches!(roots, Roots::None) {
            SslMode::Disable
        } else {
            SslMode::Require
        });
        link.connect_timeout(
            settings.timeout / u32::try_from(link.get_hosts().len()).unwrap_or(1).max(1),
        );
        link.target_session_attrs(TargetSessionAttrs::ReadWrite);
        if link.get_application_name().is_none() {
            link.application_name("aegis");
        }
        let tls = MakeRustlsConnect::new(client_config(roots)?);
        let pool = |options: &str, size| {
            let mut link = link.clone();
            link.options(format!("{} {options}", link.get_options().unwrap_or_default()));
            Pool::builder(Manager::new(link, tls.clone()))
                .max_size(size)
                .build()
                .map_err(|it| Problem::error(it.to_string()))
        };
        Ok(Arc::new(Self {
            pool: pool(r"-c default_transaction_isolation=read\ committed", settings.pool)?,
            lockers: pool(locks::OPTIONS, settings.pool + 1)?,
            common: None.into(),
            tls,
            timeout: settings.timeout,
            is_stuck: false.into(),
            health: Health::new("postgres"),
        }))
    }

    async fn query(&self, statement: &str, values: Values<'_>) -> Result<Vec<Row>, Setback> {
        self.query_for(self.timeout, statement, values).await
    }

    async fn query_for(
        &self,
        timeout: Duration,
        statement: &str,
        values: Values<'_>,
    ) -> Result<Vec<Row>, Setback> {
        if self.health.is_down() {
            return Err(Setback::Unsent("it is down".into()));
        }
        self.query_anyway(timeout, statement, values).await
    }

    async fn query_anyway(
        &self,
        timeout: Duration,
        statement: &str,
        values: Values<'_>,
    ) -> Result<Vec<Row>, Setback> {
        let connection = self.connection(&self.pool).await?;
        let rows = run(&connection, timeout, statement, values).await;
        if let Err(Setback::Lost(_) | Setback::Unsent(_)) = rows {
            // A backend that waits for a standby does not notice that its client has gone.
            let (backend, tls) = (Object::take(connection).cancel_token(), self.tls.clone());
            let cancel = async move { backend.cancel_query(tls).await };
            tokio::spawn(tokio::time::timeout(self.timeout, cancel));
        }
        rows
    }

    async fn connection(&self, pool: &Pool) -> Result<Object, Setback> {
        let got = tokio::time::timeout(self.timeout, pool.get()).await;
        let got =
            got.map_err(|_| Setback::Unsent(format!("no connection within {:?}", self.timeout)))?;
        got.map_err(|error| {
            Setback::Unsent(match &error {
                deadpool_postgres::PoolError::Backend(error) => describe(error),
                other => describe(other),
            })
        })
    }
}

async fn run(
    connection: &Object,
    timeout: Duration,
    statement: &str,
    values: Values<'_>,
) -> Result<Vec<Row>, Setback> {
    let rows =
        async { connection.query(&connection.prepare_cached(statement).await?, values).await };
    let rows = tokio::time::timeout(timeout, rows).await;
    Ok(rows.map_err(|_| Setback::Lost(format!("it did not answer within {timeout:?}")))??)
}

/// A column of the first row.
fn first<'a, T: tokio_postgres::types::FromSql<'a>>(
    rows: &'a [Row],
    column: usize,
) -> Result<T, Setback> {
    Ok(rows.first().ok_or_else(|| Setback::Lost("it gave no row".into()))?.try_get(column)?)
}

impl From<tokio_postgres::Error> for Setback {
    fn from(error: tokio_postgres::Error) -> Self {
        match error.as_db_error() {
            Some(said)
                if said.parsed_severity() == Some(tokio_postgres::error::Severity::Error) =>
            {
                Self::Refused(said.code().clone(), said.message().into())
            }
            Some(said) => Self::Lost(said.message().into()),
            None => Self::Lost(describe(&error)),
        }
    }
}

impl Setback {
    fn cause(&self) -> &str {
        let (Self::Unsent(cause) | Self::Refused(_, cause) | Self::Lost(cause)) = self;
        cause
    }
}

impl From<Setback> for Error {
    fn from(setback: Setback) -> Self {
        match &setback {
            Setback::Refused(_, cause) => tracing::error!(cause, "PostgreSQL refused a statement"),
            other => tracing::debug!(cause = other.cause(), "PostgreSQL did not answer"),
        }
        Self::Unavailable
    }
}

impl From<Setback> for Problem {
    fn from(setback: Setback) -> Self {
        Self::error(format!("cannot use PostgreSQL: {}", setback.cause()))
    }
}
