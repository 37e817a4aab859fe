//! `POST /v1/slack/actions`: someone has pressed a button on an approval's message.

use std::sync::Arc;

use axum::extract::State;
use bytes::Bytes;
use http::HeaderMap;
use serde_json::{Value, json};

use super::approvals::decide;
use super::desk::{Answer, Desk, Failure, turn_away};
use crate::call::{Code, Refusal};
use crate::config::Role;
use crate::identity::Operator;
use crate::server::Node;
use crate::server::notify::Slack;

/// Slack shows nothing of the answer, so the person is told in a message that only they see.
pub(super) async fn click(
    State((node, slack)): State<(Arc<Node>, Arc<Slack>)>,
    headers: HeaderMap,
    body: Bytes,
) -> Answer<()> {
    if let Err(why) = slack.verify(&headers, &body) {
        return Err(turn_away(&node, Refusal::new(Code::Unauthenticated, why)).await);
    }
    let payload = url::form_urlencoded::parse(&body).find(|(name, _)| name == "payload");
    let payload: Value =
        payload.and_then(|(_, json)| serde_json::from_str(&json).ok()).unwrap_or_default();
    let text = |pointer| payload.pointer(pointer).and_then(Value::as_str);
    // Slack also calls to check the certificate, and for the button that is only a link.
    let (Some(verb @ ("approve" | "deny")), Some(user)) =
        (text("/actions/0/action_id"), text("/user/id"))
    else {
        return Ok(());
    };
    let id = text("/actions/0/value").unwrap_or_default().parse().map_err(Failure::bad)?;

    // The signature says that Slack sent it, not that this person may approve.
    let operator = slack
        .config
        .approvers
        .get(user)
        .and_then(|name| Operator::named(name, "slack", &node.config));
    let news = match operator {
        Some(operator) => match decide(&Desk { node, operator }, id, verb == "approve", None).await
        {
            Ok(approval) if approval.is_approved() || approval.denial().is_some() => return Ok(()),
            Ok(_) => {
                format!("Your approval of {id} is recorded. Another group has yet to approve.")
            }
            Err(Failure(_, why)) => format!("{id} was not decided: {why}."),
        },
        None => {
            let name = format!("slack:{user:.32}").into();
            let operator =
                Operator { name, role: Role::Viewer, groups: Default::default(), via: "slack" };
            let why = "this Slack user is not in `approvals.slack.approvers`".to_owned();
            let action = if verb == "approve" { "approval.approve" } else { "approval.deny" };
            Desk { node, operator }.refuse(action, &json!({ "approval_id": id }), why).await;
            "You are not one of this gateway's approvers.".to_owned()
        }
    };
    let (channel, user) =
        (text("/channel/id").unwrap_or(&slack.config.app.channel).to_owned(), user.to_owned());
    tokio::spawn(async move { slack.whisper(&channel, &user, &news).await });
    Ok(())
}
