//! Telling approvers. No call waits for this.
//!
//! There is no queue to lose or to overflow. Each channel has a task that compares the approvals
//! with what it has told, which `approval-told/CHANNEL/ID` holds, and sends what is missing.

mod slack;
mod teams;
mod webhook;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use async_trait::async_trait;
use bytes::Bytes;
use http::header::{CONTENT_TYPE, RETRY_AFTER};
use http::request::Builder;
use serde::{Deserialize, Serialize};
use serde_json::Value;

pub(super) use slack::Slack;

use super::Node;
use crate::approval::{Approval, Status};
use crate::call::ApprovalId;
use crate::clock::Time;
use crate::config;
use crate::source::Problem;
use crate::state::{Change, Sort, Turns};
use crate::trace::Event;
use crate::upstream::{self, Client, full};

const TIMEOUT: Duration = Duration::from_secs(10);
/// After a failure. It doubles with each one in a row.
const BACKOFF: [Duration; 2] = [Duration::from_millis(500), Duration::from_secs(60)];
const LONGEST_WAIT: Duration = Duration::from_secs(3600);
/// Nothing announces that an approval has expired.
const LOOK_EVERY: Duration = Duration::from_secs(2);

#[async_trait]
trait Channel: Send + Sync {
    fn name(&self) -> &'static str;

    /// Whether it is told of an approval that has been decided meanwhile.
    fn wants_all(&self) -> bool {
        false
    }

    /// Gives what is needed to follow the message up, or `None` if the channel cannot.
    async fn ask(&self, approval: &Approval, node: &Node) -> Result<Option<Value>, Undelivered>;

    async fn close(
        &self,
        _approval: &Approval,
        _status: Status,
        _message: &Value,
        _node: &Node,
    ) -> Result<(), Undelivered> {
        Ok(())
    }
}

#[derive(Debug)]
enum Undelivered {
    /// With the wait that the service asked for.
    Later(String, Option<Duration>),
    /// The message itself is at fault.
    Never(String),
}

#[derive(Serialize, Deserialize)]
struct Told {
    id: ApprovalId,
    /// The message that is still to be followed up.
    open: Option<Value>,
}

pub(super) struct Channels {
    slack: Option<Arc<Slack>>,
    all: Vec<Arc<dyn Channel>>,
}

/// Also reads their secrets, so that a missing one stops the start.
pub(super) fn channels(config: &config::Config) -> Result<Channels, Problem> {
    config.incidents.webhook.as_ref().map(webhook::Webhook::new).transpose()?;
    config.incidents.slack.as_ref().map(|app| app.token.read()).transpose()?;
    let config = &config.approvals;
    let slack = config.slack.as_ref().map(Slack::new).transpose()?.map(Arc::new);
    let mut all = Vec::from_iter(slack.clone().map(|slack| slack as Arc<dyn Channel>));
    if let Some(url) = &config.teams {
        all.push(Arc::new(teams::Teams::new(url)?));
    }
    if let Some(webhook) = &config.webhook {
        all.push(Arc::new(webhook::Webhook::new(webhook)?));
    }
    Ok(Channels { slack, all })
}

/// Gives Slack's channel, which also has callbacks.
pub(super) fn start(node: &Arc<Node>, Channels { slack, all }: Channels) -> Option<Arc<Slack>> {
    for channel in all {
        let node = node.clone();
        tokio::spawn(async move { deliver(&*channel, &node).await });
    }
    slack
}

/// Tries each of the channels for incidents once, and says how that went.
pub(super) async fn send_report(
    node: &Node,
    record: &str,
    json: &str,
    lines: &[String],
) -> Vec<Value> {
    let (settings, mut sent) = (&node.config.incidents, Vec::new());
    if let Some(hook) = &settings.webhook {
        sent.push((
            "webhook",
            async { webhook::Webhook::new(hook)?.report(record, json).await }.await,
        ));
    }
    if let Some(app) = &settings.slack {
        sent.push(("slack", slack::report(app, lines).await));
    }
    let describe = |(channel, result): (_, Result<(), _>)| {
        node.gateway
            .telemetry
            .metrics
            .notified(channel, if result.is_ok() { "delivered" } else { "rejected" });
        let error =
            result.err().map(|(Undelivered::Later(cause, _) | Undelivered::Never(cause))| cause);
        serde_json::json!({ "channel": channel, "error": error })
    };
    sent.into_iter().map(describe).collect()
}

async fn deliver(channel: &dyn Channel, node: &Node) {
    let (gateway, name) = (&node.gateway, channel.name());
    let told: Vec<Told> =
        node.store.read_all(&format!("approval-told/{name}/")).await.unwrap_or_default();
    let mut told: HashMap<_, _> = told.into_iter().map(|Told { id, open }| (id, open)).collect();
    let turns = Turns::new(node.store.clone(), Sort::Messages);
    let (mut changes, [mut backoff, _]) = (gateway.approvals.changes(), BACKOFF);
    loop {
        told.retain(|id, _| gateway.approvals.get(*id).is_some());
        let mut idle = true;
        for approval in
            gateway.approvals.list().iter().filter_map(|it| gateway.approvals.get(it.id))
        {
            let status = approval.status(false, Time::now());
            let status = if approval.is_approved() { Status::Approved } else { status };
            let is_due = match told.get(&approval.id) {
                None => status == Status::Pending || channel.wants_all(),
                Some(open) => open.is_some() && status != Status::Pending,
            };
            // In a fleet, whoever has the turn first sends it.
            let mut turn = None;
            if is_due && gateway.peers.exist() {
                let key = format!("approval-told/{name}/{}", approval.id);
                let Ok(own) = turns.take([&*key].into()).await else { continue };
                let Ok(stored) = node.store.read::<Told>(key).await else { continue };
                told.extend(stored.map(|Told { id, open }| (id, open)));
                turn = Some(own);
            }
            let (sent, status) = match (told.get(&approval.id), status == Status::Pending) {
                (None, pending) if pending || channel.wants_all() => {
                    (channel.ask(&approval, node).await, Status::Pending)
                }
                (Some(Some(message)), false) => {
                    (channel.close(&approval, status, message, node).await.map(|()| None), status)
                }
                _ => continue,
            };
            idle = false;
            match sent {
                Ok(open) => {
                    gateway.telemetry.metrics.notified(name, "delivered");
                    remember(
                        Told { id: approval.id, open: open.clone() },
                        &approval,
                        status,
                        name,
                        node,
                    )
                    .await;
                    told.insert(approval.id, open);
                    backoff = BACKOFF[0];
                }
                Err(Undelivered::Never(cause)) => {
                    gateway.telemetry.metrics.notified(name, "rejected");
                    tracing::error!(channel = name, approval_id = %approval.id, cause, "a message to approvers was rejected");
                    told.insert(approval.id, None);
                }
                Err(Undelivered::Later(cause, wait)) => {
                    drop(turn);
                    gateway.telemetry.metrics.notified(name, "retried");
                    tracing::warn!(channel = name, approval_id = %approval.id, cause, "cannot tell approvers; will try again");
                    tokio::time::sleep(wait.unwrap_or(backoff).clamp(BACKOFF[0], LONGEST_WAIT))
                        .await;
                    backoff = (backoff * 2).min(BACKOFF[1]);
                }
            }
        }
        if idle {
            let _ = tokio::time::timeout(LOOK_EVERY, changes.changed()).await;
        }
    }
}

/// If this fails, a restart sends the message once more.
async fn remember(
    told: Told,
    approval: &Approval,
    status: Status,
    channel: &'static str,
    node: &Node,
) {
    let event = Event::Notified { approval_id: told.id, channel, status: status.name() };
    let change = Change::put(
        format!("approval-told/{channel}/{}", told.id),
        &told,
        Some(approval.kept_until()),
    );
    if let (Ok(receipt), Ok(change)) = (node.gateway.trace.commit_event(event).await, change) {
        let _ = node.store.write(change, &receipt).await;
    }
}

/// Posts JSON, and gives the body of a reply that is a success.
async fn post(client: &Client, request: Builder, body: String) -> Result<Bytes, Undelivered> {
    let request = request.header(CONTENT_TYPE, "application/json; charset=utf-8").body(full(body));
    let request = request
        .map_err(|_| Undelivered::Later("its URL or its token is not valid".into(), None))?;
    let reply = upstream::fetch(client, request, TIMEOUT, 1 << 20)
        .await
        .map_err(|cause| Undelivered::Later(cause, None))?;
    let wait =
        reply.headers().get(RETRY_AFTER).and_then(|value| value.to_str().ok()).and_then(|text| {
            let until =
                || httpdate::parse_http_date(text).ok()?.duration_since(SystemTime::now()).ok();
            text.trim().parse().ok().map(Duration::from_secs).or_else(until)
        });
    match reply.status().as_u16() {
        200..300 => Ok(reply.into_body()),
        status @ (400 | 410 | 413 | 422) => {
            Err(Undelivered::Never(format!("it answered {status}")))
        }
        status => Err(Undelivered::Later(format!("it answered {status}"), wait)),
    }
}

impl From<Problem> for Undelivered {
    fn from(problem: Problem) -> Self {
        Self::Later(problem.brief(), None)
    }
}

/// The approval's page, if approvers can reach it.
fn link(approval: &Approval, node: &Node) -> Option<String> {
    let base = node.config.approvals.public_url.as_ref()?;
    Some(format!("{}/approvals/{}", base.as_str().trim_end_matches('/'), approval.id))
}

/// The arguments as a chat message shows them, or else where to see them.
fn arguments(approval: &Approval, node: &Node) -> String {
    let command = format!("`aegis approvals show {}`", approval.id);
    match (node.config.approvals.send_arguments, approval.excerpt_is_whole) {
        (false, _) => format!("The arguments are not sent here. See them with {command}."),
        (true, false) => {
            format!("{} … (cut short; see all of them with {command})", approval.excerpt)
        }
        (true, true) => approval.excerpt.clone(),
    }
}
