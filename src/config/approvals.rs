//! `[approvals]`, and the channels on which approvers are told.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::Duration;

use serde::Deserialize;
use toml::Spanned;

use super::value::{Identifier, Period, WebUrl, pause};
use super::{Operator, Origin, Role, Secret};
use crate::call::Name;
use crate::source::Problem;

#[derive(Clone, Debug)]
pub struct Approvals {
    pub hold: Duration,
    pub expire: Duration,
    /// For each agent.
    pub max_pending: usize,
    /// Whether messages show the sanitized arguments.
    pub send_arguments: bool,
    /// Where approvers reach the admin listener.
    pub public_url: Option<url::Url>,
    pub slack: Option<Slack>,
    /// Its URL, which holds a secret.
    pub teams: Option<Secret>,
    pub webhook: Option<Webhook>,
}

#[derive(Clone, Debug)]
pub struct SlackApp {
    pub api_url: url::Url,
    pub channel: String,
    pub token: Secret,
}

#[derive(Clone, Debug)]
pub struct Slack {
    pub app: SlackApp,
    pub signing_secret: Secret,
    /// Operators, by their Slack user ids.
    pub approvers: BTreeMap<String, Name>,
}

#[derive(Clone, Debug)]
pub struct Webhook {
    pub url: url::Url,
    pub ca_file: Option<PathBuf>,
    pub secret: Secret,
}

#[derive(Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct ApprovalsFile {
    hold: Option<Hold>,
    expire: Option<Period>,
    max_pending: Option<std::num::NonZeroU16>,
    send_arguments: Option<bool>,
    public_url: Option<WebUrl>,
    slack: Option<Spanned<SlackFile>>,
    teams: Option<Spanned<TeamsFile>>,
    webhook: Option<Spanned<WebhookFile>>,
}

#[derive(Deserialize)]
#[serde(transparent)]
struct Hold(#[serde(deserialize_with = "pause")] Duration);

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct SlackFile {
    api_url: Option<WebUrl>,
    channel: String,
    token_file: Option<String>,
    token_env: Option<Spanned<String>>,
    signing_secret_file: Option<String>,
    signing_secret_env: Option<Spanned<String>>,
    approvers: BTreeMap<String, Spanned<Identifier>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct TeamsFile {
    url_file: Option<String>,
    url_env: Option<Spanned<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct WebhookFile {
    url: WebUrl,
    ca_file: Option<Spanned<String>>,
    secret_file: Option<String>,
    secret_env: Option<Spanned<String>>,
}

impl ApprovalsFile {
    pub fn compile(
        self,
        operators: &BTreeMap<Name, Operator>,
        origin: &Origin<'_>,
    ) -> Result<Approvals, Problem> {
        let public_url = self.public_url.map(|url| url.0);
        let teams = self.teams.map(|file| {
            let (span, file) = (file.span(), file.into_inner());
            if public_url.is_none() {
                let message =
                    "a Teams card links to the approval's page, so it needs `approvals.public_url`";
                return Err(origin.source.error(span, message));
            }
            origin.required_secret("url", file.url_file, file.url_env, span)
        });
        Ok(Approvals {
            hold: self.hold.map_or(Duration::from_secs(20), |hold| hold.0),
            expire: self.expire.map_or(Duration::from_secs(3600), |period| period.0),
            max_pending: self.max_pending.map_or(100, |most| most.get().into()),
            send_arguments: self.send_arguments.unwrap_or(false),
            public_url,
            slack: self.slack.map(|file| slack(file, operators, origin)).transpose()?,
            teams: teams.transpose()?,
            webhook: self.webhook.map(|file| WebhookFile::compile(file, origin)).transpose()?,
        })
    }
}

impl WebhookFile {
    pub fn compile(file: Spanned<Self>, origin: &Origin<'_>) -> Result<Webhook, Problem> {
        let (span, file) = (file.span(), file.into_inner());
        Ok(Webhook {
            secret: origin.required_secret("secret", file.secret_file, file.secret_env, span)?,
            ca_file: origin.ca_file(file.ca_file, &file.url.0)?,
            url: file.url.0,
        })
    }
}

impl SlackApp {
    pub(super) fn new(
        api_url: Option<WebUrl>,
        channel: &str,
        token: Secret,
    ) -> Result<Self, Problem> {
        let usual = || WebUrl::try_from("https://slack.com/api".to_owned()).map_err(Problem::error);
        Ok(Self {
            api_url: api_url.map_or_else(usual, Ok)?.0,
            channel: channel.trim().to_owned(),
            token,
        })
    }
}

fn slack(
    file: Spanned<SlackFile>,
    operators: &BTreeMap<Name, Operator>,
    origin: &Origin<'_>,
) -> Result<Slack, Problem> {
    let (span, file) = (file.span(), file.into_inner());
    let approver = |(user, given): (String, Spanned<Identifier>)| {
        let name = origin.known(&given, operators, "operators")?;
        if !user.trim().chars().all(|c| c.is_ascii_alphanumeric()) {
            return Err(origin
                .source
                .error(given.span(), "the key is a Slack member id, such as U024BE7LH"));
        }
        match operators.get(&name).is_some_and(|operator| operator.role >= Role::Approver) {
            true => Ok((user.trim().to_ascii_uppercase(), name)),
            false => Err(origin.source.error(given.span(), "a viewer may not approve")),
        }
    };
    let secret = |name, file, env| origin.required_secret(name, file, env, span.clone());
    Ok(Slack {
        app: SlackApp::new(
            file.api_url,
            &file.channel,
            secret("token", file.token_file, file.token_env)?,
        )?,
        signing_secret: secret(
            "signing_secret",
            file.signing_secret_file,
            file.signing_secret_env,
        )?,
        approvers: file.approvers.into_iter().map(approver).collect::<Result<_, _>>()?,
    })
}
