//! Redis. Nothing durable rests on it, so whoever gets no answer goes on without.

use std::sync::Mutex;
use std::time::{Duration, Instant};

use redis::aio::MultiplexedConnection;
use redis::{AsyncConnectionConfig, Client, FromRedisValue, Pipeline, TlsCertificates};

use super::{Health, describe};
use crate::config;
use crate::source::{Problem, read_text};
use crate::sync::lock;

/// After a failure it is left alone for this long, so that no more than a few calls wait for it.
const REST: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Redis {
    client: Client,
    link: Mutex<Link>,
    connecting: tokio::sync::Mutex<()>,
    pub settings: config::Redis,
    pub health: Health,
}

#[derive(Clone, Debug)]
enum Link {
    Up(MultiplexedConnection),
    /// Until when.
    Resting(Instant),
}

impl Redis {
    /// It connects when it is first asked.
    pub fn new(settings: &config::Redis) -> Result<Self, Problem> {
        let url = settings.url.read()?;
        let client = match &settings.ca_file {
            Some(file) => {
                let roots = read_text(file).map_err(|error| {
                    Problem::error(format!("cannot use {}: {error}", file.display()))
                })?;
                Client::build_with_tls(
                    url,
                    TlsCertificates { client_tls: None, root_cert: Some(roots.into()) },
                )
            }
            None => Client::open(url),
        };
        let client = client.map_err(|_| {
            Problem::error("the URL of [redis] is not valid, or it has a `ca_file` and no TLS")
                .help("write redis://HOST:PORT, or rediss://:PASSWORD@HOST:PORT for TLS")
        })?;
        let (link, health) = (Link::Resting(Instant::now()).into(), Health::new("redis"));
        Ok(Self {
            client,
            link,
            connecting: Default::default(),
            settings: settings.clone(),
            health,
        })
    }

    pub async fn ask<T: FromRedisValue>(&self, commands: &Pipeline) -> Result<T, String> {
        let resting = || "it did not answer a moment ago".to_owned();
        let current = || match lock(&self.link).clone() {
            Link::Up(connection) => Ok(Some(connection)),
            Link::Resting(until) => (until <= Instant::now()).then_some(None).ok_or_else(resting),
        };
        let timeout = Some(self.settings.timeout);
        let mut connection = match current()? {
            Some(connection) => connection,
            None => {
                let _turn = self.connecting.lock().await;
                match current()? {
                    Some(connection) => connection,
                    None => {
                        let settings = AsyncConnectionConfig::new()
                            .set_connection_timeout(timeout)
                            .set_response_timeout(timeout);
                        let made = self.noted(
                            self.client
                                .get_multiplexed_async_connection_with_config(&settings)
                                .await,
                        )?;
                        *lock(&self.link) = Link::Up(made.clone());
                        made
                    }
                }
            }
        };
        self.noted(commands.query_async(&mut connection).await).inspect(|_| self.health.note(None))
    }

    pub async fn ping(&self) -> Result<(), String> {
        self.ask(redis::pipe().cmd("PING")).await
    }

    fn noted<T>(&self, result: redis::RedisResult<T>) -> Result<T, String> {
        result.map_err(|error| describe(&error)).inspect_err(|cause| {
            *lock(&self.link) = Link::Resting(Instant::now() + REST);
            self.health.note(Some(cause));
        })
    }
}
