//! A webhook, signed as the Standard Webhooks specification says.

use async_trait::async_trait;
use base64::prelude::{BASE64_STANDARD, Engine};
use ring::hmac;
use serde::Serialize;
use serde_json::Value;

use super::{Channel, TIMEOUT, Undelivered, link, post};
use crate::approval::{Approval, Status};
use crate::clock::Time;
use crate::config;
use crate::server::Node;
use crate::server::admin::approvals::View;
use crate::source::Problem;
use crate::upstream::{self, Client, tls::Roots};

pub(super) struct Webhook {
    config: config::Webhook,
    client: Client,
}

#[derive(Serialize)]
struct Payload<'a> {
    r#type: String,
    timestamp: Time,
    url: Option<String>,
    data: View<'a>,
}

impl Webhook {
    pub fn new(config: &config::Webhook) -> Result<Self, Problem> {
        let client = upstream::client(Roots::of(&config.url, config.ca_file.as_deref()), TIMEOUT)?;
        let webhook = Self { config: config.clone(), client };
        webhook.key().map(|_| webhook)
    }

    fn key(&self) -> Result<hmac::Key, Problem> {
        let secret = self.config.secret.read()?;
        let bytes = BASE64_STANDARD.decode(secret.strip_prefix("whsec_").unwrap_or(&secret)).ok();
        let bytes = bytes.filter(|bytes| bytes.len() >= 24).ok_or_else(|| {
            Problem::error("a webhook's secret must be at least 24 bytes in base64")
                .help("make one with `openssl rand -base64 32`")
        })?;
        Ok(hmac::Key::new(hmac::HMAC_SHA256, &bytes))
    }

    /// A retry has the same id, and a new time.
    async fn send(&self, event: &str, approval: &Approval, node: &Node) -> Result<(), Undelivered> {
        let (mut data, now) = (View::of(approval, None, &node.gateway), Time::by_the_wall());
        if !node.config.approvals.send_arguments {
            (data.arguments, data.excerpt) = (None, None);
        }
        let payload = Payload {
            r#type: format!("approval.{event}"),
            timestamp: now,
            url: link(approval, node),
            data,
        };
        let body = serde_json::to_string(&payload)
            .map_err(|error| Undelivered::Never(error.to_string()))?;
        self.post(format!("{}_{event}", approval.id), now, body).await
    }

    /// `report` is JSON, and is sent as it is so that it still verifies.
    pub async fn report(&self, id: &str, report: &str) -> Result<(), Undelivered> {
        let now = Time::by_the_wall();
        let body =
            format!(r#"{{"type":"incident.report","timestamp":"{now}","data":{}}}"#, report.trim());
        self.post(id.replace(['/', ':'], "_"), now, body).await
    }

    async fn post(&self, id: String, now: Time, body: String) -> Result<(), Undelivered> {
        let seconds = now.micros() / 1_000_000;
        let signature = hmac::sign(&self.key()?, format!("{id}.{seconds}.{body}").as_bytes());
        let request = http::Request::post(self.config.url.as_str())
            .header("webhook-id", id)
            .header("webhook-timestamp", seconds)
            .header("webhook-signature", format!("v1,{}", BASE64_STANDARD.encode(signature)));
        post(&self.client, request, body).await.map(drop)
    }
}

#[async_trait]
impl Channel for Webhook {
    fn name(&self) -> &'static str {
        "webhook"
    }

    fn wants_all(&self) -> bool {
        true
    }

    async fn ask(&self, approval: &Approval, node: &Node) -> Result<Option<Value>, Undelivered> {
        self.send("requested", approval, node).await.map(|()| Some(true.into()))
    }

    async fn close(
        &self,
        approval: &Approval,
        status: Status,
        _: &Value,
        node: &Node,
    ) -> Result<(), Undelivered> {
        self.send(status.name(), approval, node).await
    }
}
