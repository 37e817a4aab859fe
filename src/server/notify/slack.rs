//! A Slack app: a message with buttons, which is changed once the approval is decided.

use std::time::Duration;

use async_trait::async_trait;
use http::header::AUTHORIZATION;
use http::{HeaderMap, Request};
use ring::hmac;
use serde_json::{Value, json};

use super::{Channel, TIMEOUT, Undelivered, arguments, link, post};
use crate::approval::{Approval, Status};
use crate::clock::Time;
use crate::config;
use crate::server::Node;
use crate::source::Problem;
use crate::upstream::{self, Client, tls::Roots};

const SKEW: Duration = Duration::from_secs(300);
/// No retry of the same message gets past these.
const FINAL: [&str; 6] = [
    "invalid_blocks",
    "invalid_blocks_format",
    "msg_blocks_too_long",
    "msg_too_long",
    "message_not_found",
    "cant_update_message",
];

pub struct Slack {
    pub config: config::Slack,
    client: Client,
}

impl Slack {
    pub(super) fn new(config: &config::Slack) -> Result<Self, Problem> {
        config.app.token.read().and(config.signing_secret.read())?;
        Ok(Self {
            config: config.clone(),
            client: upstream::client(Roots::of(&config.app.api_url, None), TIMEOUT)?,
        })
    }

    /// Checks that a callback is Slack's, and recent.
    pub fn verify(&self, headers: &HeaderMap, body: &[u8]) -> Result<(), &'static str> {
        let header =
            |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or_default();
        let (stamp, now) = (header("x-slack-request-timestamp"), Time::by_the_wall());
        let secret =
            self.config.signing_secret.read().or(Err("Slack's signing secret cannot be read"))?;
        let signature = header("x-slack-signature")
            .strip_prefix("v0=")
            .and_then(|digits| hex::decode(digits).ok());
        let signed = [b"v0:", stamp.as_bytes(), b":", body].concat();
        hmac::verify(
            &hmac::Key::new(hmac::HMAC_SHA256, secret.as_bytes()),
            &signed,
            &signature.unwrap_or_default(),
        )
        .or(Err("the callback is not signed with Slack's signing secret"))?;
        let sent =
            Time::from_micros(stamp.parse::<i64>().unwrap_or_default().saturating_mul(1_000_000));
        let is_recent = (now.before(SKEW)..now.after(SKEW)).contains(&sent);
        is_recent.then_some(()).ok_or("the callback's time is over five minutes from ours")
    }

    /// Tells one person. It is tried once.
    pub async fn whisper(&self, channel: &str, user: &str, text: &str) {
        let message =
            json!({ "channel": channel, "user": user, "text": "Aegis", "blocks": [section(text)] });
        if let Err(cause) = self.call("chat.postEphemeral", &message).await {
            tracing::warn!(?cause, "cannot answer a click in Slack");
        }
    }

    async fn call(&self, method: &str, message: &Value) -> Result<Value, Undelivered> {
        call(&self.client, &self.config.app, method, message).await
    }
}

async fn call(
    client: &Client,
    app: &config::SlackApp,
    method: &str,
    message: &Value,
) -> Result<Value, Undelivered> {
    let url = format!("{}/{method}", app.api_url.as_str().trim_end_matches('/'));
    let request = Request::post(url).header(AUTHORIZATION, format!("Bearer {}", app.token.read()?));
    let answer = post(client, request, message.to_string()).await?;
    let answer: Value = serde_json::from_slice(&answer).unwrap_or_default();
    match answer.get("error").and_then(Value::as_str).unwrap_or("no JSON") {
        _ if answer.get("ok") == Some(&Value::Bool(true)) => Ok(answer),
        error if FINAL.contains(&error) => Err(Undelivered::Never(format!("it answered {error}"))),
        error => Err(Undelivered::Later(format!("it answered {error:.64}"), None)),
    }
}

/// Posts an incident's figures.
pub(super) async fn report(app: &config::SlackApp, lines: &[String]) -> Result<(), Undelivered> {
    let blocks =
        [json!({ "type": "header", "text": plain("Incident report") }), section(&lines.join("\n"))];
    let message = json!({ "channel": app.channel, "text": "Incident report", "blocks": blocks, "unfurl_links": false });
    call(
        &upstream::client(Roots::of(&app.api_url, None), TIMEOUT)?,
        app,
        "chat.postMessage",
        &message,
    )
    .await
    .map(drop)
}

#[async_trait]
impl Channel for Slack {
    fn name(&self) -> &'static str {
        "slack"
    }

    async fn ask(&self, approval: &Approval, node: &Node) -> Result<Option<Value>, Undelivered> {
        let button = |id, text, style| json!({ "type": "button", "action_id": id, "text": plain(text), "style": style, "value": approval.id });
        let is_shown = approval.fits_a_message() || !node.config.approvals.send_arguments;
        let open = link(approval, node).map(|url| json!({ "type": "button", "action_id": "open", "text": plain("Open"), "url": url }));
        let buttons = [
            is_shown.then(|| button("approve", "Approve", "primary")),
            Some(button("deny", "Deny", "danger")),
            open,
        ];
        let actions =
            json!({ "type": "actions", "elements": buttons.iter().flatten().collect::<Vec<_>>() });
        let message = message(
            &self.config.app.channel.as_str().into(),
            "Approval needed",
            approval,
            actions,
            node,
        );
        let answer = self.call("chat.postMessage", &message).await?;
        Ok(Some(json!({ "channel": answer.get("channel"), "ts": answer.get("ts") })))
    }

    async fn close(
        &self,
        approval: &Approval,
        status: Status,
        sent: &Value,
        node: &Node,
    ) -> Result<(), Undelivered> {
        let votes =
            approval.votes.iter().filter(|vote| vote.approved == (status == Status::Approved));
        let names: Vec<_> = votes.map(|vote| &*vote.by.operator).collect();
        let (title, ending) = match status {
            Status::Approved => ("Approved", format!("Approved by {}", names.join(" and "))),
            Status::Denied => ("Denied", format!("Denied by {}", names.join(" and "))),
            _ => ("Expired", "It was not decided in time".to_owned()),
        };
        let field = |name| sent.get(name).unwrap_or(&Value::Null);
        let mut message = message(field("channel"), title, approval, section(&ending), node);
        message.as_object_mut().map(|fields| fields.insert("ts".into(), field("ts").clone()));
        self.call("chat.update", &message).await.map(drop)
    }
}

/// All text is `plain_text`, in which nothing is formatted and nobody is mentioned. The top-level
/// `text`, which would be, has only fixed words and an agent's name from the config.
fn message(channel: &Value, title: &str, approval: &Approval, last: Value, node: &Node) -> Value {
    let facts: Vec<_> =
        approval.facts().iter().map(|(heading, text)| format!("{heading}: {text}")).collect();
    let header = json!({ "type": "header", "text": plain(title) });
    let blocks = [header, section(&facts.join("\n")), section(&arguments(approval, node)), last];
    json!({
        "channel": channel,
        "text": format!("{title}: a call by {}", approval.agent_id),
        "blocks": blocks,
        "unfurl_links": false,
        "unfurl_media": false,
    })
}

fn section(text: &str) -> Value {
    json!({ "type": "section", "text": plain(&format!("{text:.3000}")) })
}

fn plain(text: &str) -> Value {
    json!({ "type": "plain_text", "text": text, "emoji": false })
}
