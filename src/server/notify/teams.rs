//! A Teams workflow's webhook. It goes one way, so the card links to the approval's page.

use async_trait::async_trait;
use serde_json::{Value, json};

use super::{Channel, TIMEOUT, Undelivered, arguments, link, post};
use crate::approval::Approval;
use crate::config::Secret;
use crate::server::Node;
use crate::source::Problem;
use crate::upstream::{self, Client, tls::Roots};

pub(super) struct Teams {
    url: Secret,
    client: Client,
}

impl Teams {
    pub fn new(url: &Secret) -> Result<Self, Problem> {
        let parsed =
            url::Url::parse(&url.read()?).ok().filter(|url| url.scheme().starts_with("http"));
        let parsed =
            parsed.ok_or_else(|| Problem::error("the URL of `approvals.teams` is not one"))?;
        Ok(Self { url: url.clone(), client: upstream::client(Roots::of(&parsed, None), TIMEOUT)? })
    }
}

#[async_trait]
impl Channel for Teams {
    fn name(&self) -> &'static str {
        "teams"
    }

    /// A `TextRun` takes no Markdown, as a `TextBlock` or a `FactSet` would.
    async fn ask(&self, approval: &Approval, node: &Node) -> Result<Option<Value>, Undelivered> {
        let line = |heading: &str, text: &str| {
            let heading =
                json!({ "type": "TextRun", "text": format!("{heading}: "), "weight": "Bolder" });
            json!({ "type": "RichTextBlock", "spacing": "Small", "inlines": [heading, { "type": "TextRun", "text": text }] })
        };
        let title = json!({ "type": "TextBlock", "text": "Approval needed", "size": "Large", "weight": "Bolder" });
        let facts = approval.facts().into_iter().chain([("Arguments", arguments(approval, node))]);
        let body: Vec<_> =
            [title].into_iter().chain(facts.map(|(heading, text)| line(heading, &text))).collect();
        let card = json!({
            "$schema": "http://adaptivecards.io/schemas/adaptive-card.json",
            "type": "AdaptiveCard",
            "version": "1.4",
            "body": body,
            "actions": [{ "type": "Action.OpenUrl", "title": "Approve or deny", "url": link(approval, node) }],
        });
        let attachment = json!({ "contentType": "application/vnd.microsoft.card.adaptive", "contentUrl": null, "content": card });
        let message = json!({ "type": "message", "attachments": [attachment] });
        post(&self.client, http::Request::post(self.url.read()?), message.to_string())
            .await
            .map(|_| None)
    }
}
