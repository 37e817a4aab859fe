//! `[incidents]` and `[[snapshots]]`: what is kept for the day that something goes wrong.

use std::num::NonZeroU16;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::approvals::{SlackApp, WebhookFile};
use super::value::{Identifier, Period, WebUrl};
use super::{Config, Origin, Tier, Webhook};
use crate::call::Name;
use crate::source::Problem;

const DAY: Duration = Duration::from_secs(24 * 3600);

#[derive(Clone, Debug)]
pub struct Incidents {
    /// How long calls' sanitized arguments and their recipients are kept, if they are.
    pub capture: Option<Duration>,
    /// How long a record can be found by its values.
    pub find_retention: Duration,
    /// A second copy of the ledger of erasures and revocations.
    pub ledger_file: Option<PathBuf>,
    pub webhook: Option<Webhook>,
    pub slack: Option<SlackApp>,
}

#[derive(Clone, Debug)]
pub struct Schedule {
    /// A native namespace, or a store's upstream.
    pub namespace: Name,
    pub every: Duration,
    pub keep: usize,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct IncidentsFile {
    #[serde(default)]
    capture: bool,
    capture_retention: Option<Spanned<Period>>,
    find_retention: Option<Period>,
    ledger_file: Option<String>,
    webhook: Option<Spanned<WebhookFile>>,
    slack: Option<Spanned<SlackFile>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SlackFile {
    api_url: Option<WebUrl>,
    channel: String,
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ScheduleFile {
    namespace: Spanned<Identifier>,
    every: Period,
    keep: Option<NonZeroU16>,
}

impl IncidentsFile {
    pub fn compile(self, origin: &Origin<'_>) -> Result<Incidents, Problem> {
        if let Some(retention) = self.capture_retention.as_ref().filter(|_| !self.capture) {
            return Err(origin.source.error(retention.span(), "this needs `capture = true`"));
        }
        let slack = self.slack.map(|file| {
            let (span, file) = (file.span(), file.into_inner());
            let token = origin.required_secret("token", file.token_file, file.token_env, span)?;
            SlackApp::new(file.api_url, &file.channel, token)
        });
        Ok(Incidents {
            capture: self
                .capture
                .then(|| self.capture_retention.map_or(DAY * 7, |it| it.get_ref().0)),
            find_retention: self.find_retention.map_or(DAY * 30, |period| period.0),
            ledger_file: self.ledger_file.map(|file| origin.path(&file)),
            webhook: self.webhook.map(|file| WebhookFile::compile(file, origin)).transpose()?,
            slack: slack.transpose()?,
        })
    }
}

impl ScheduleFile {
    pub fn compile(self, config: &Config, origin: &Origin<'_>) -> Result<Schedule, Problem> {
        let (namespace, span) = (self.namespace.get_ref().0.clone(), self.namespace.span());
        config
            .check_snapshot(&namespace)
            .map_err(|problem| problem.at(origin.source, span.clone()))?;
        if config.snapshots.iter().any(|other| other.namespace == namespace) {
            return Err(origin.source.error(span, "this namespace has a schedule already"));
        }
        Ok(Schedule {
            namespace,
            every: self.every.0,
            keep: self.keep.map_or(24, |it| it.get().into()),
        })
    }
}

impl Config {
    /// Refuses a namespace of which a snapshot could not be restored.
    pub fn check_snapshot(&self, namespace: &str) -> Result<(), Problem> {
        self.check_namespace(namespace)?;
        let store = self.upstreams.get(namespace).and_then(|upstream| upstream.store.as_ref());
        match (self.memory.get(namespace).map(|it| &it.tier), store) {
            (Some(Tier::Scratch { .. }), _) => {
                Err(Problem::error("scratch memory has no snapshots"))
            }
            (None, Some(store)) if store.undo.is_none() => {
                Err(Problem::error("a store's snapshots need `undo = true`"))
            }
            _ => Ok(()),
        }
    }
}
