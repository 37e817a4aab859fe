//! The servers that a fleet shares. Each counts as down once it has not answered in time, and is
//! tried again by itself.

mod objects;
mod postgres;
mod redis;
mod vault;

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

pub use objects::{Objects, Put};
pub use postgres::{Database, Founding, Postgres, Registration, Replication};
pub use redis::Redis;

use crate::config::{Config, Master};
use crate::keys::{MasterKey, Wrapper};
use crate::source::Problem;

/// What wraps the keys under this config.
pub fn master(config: &Config) -> Result<Option<Box<dyn Wrapper>>, Problem> {
    Ok(match &config.master {
        Some(Master::Key(secret)) => Some(Box::new(MasterKey::new(&secret.read()?)?)),
        Some(Master::Vault(settings)) => Some(Box::new(vault::Vault((**settings).clone()))),
        None => None,
    })
}

/// Whether a server answers. Each change is logged once.
#[derive(Debug)]
pub struct Health {
    service: &'static str,
    is_down: AtomicBool,
}

impl Health {
    fn new(service: &'static str) -> Self {
        Self { service, is_down: false.into() }
    }

    pub fn is_down(&self) -> bool {
        self.is_down.load(Relaxed)
    }

    fn note(&self, failure: Option<&str>) {
        match (self.is_down.swap(failure.is_some(), Relaxed), failure) {
            (false, Some(cause)) => {
                tracing::error!(service = self.service, cause, "a server is down")
            }
            (true, None) => tracing::info!(service = self.service, "a server is up again"),
            _ => {}
        }
    }
}

/// An error with its causes, each said once.
fn describe(error: &dyn std::error::Error) -> String {
    let all = std::iter::successors(Some(error), |it| (*it).source()).map(ToString::to_string);
    all.reduce(
        |so_far, next| if so_far.contains(&next) { so_far } else { format!("{so_far}: {next}") },
    )
    .unwrap_or_default()
}
