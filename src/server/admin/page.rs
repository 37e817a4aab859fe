//! `/approvals/{id}`: the page that messages link to. It has no script, and the browser asks for the
//! operator's token as a password.

use std::collections::HashMap;
use std::fmt::Write;
use std::sync::Arc;

use axum::extract::{Path, State};
use axum::response::{Html, IntoResponse, Redirect, Response};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, WWW_AUTHENTICATE};
use http::{HeaderMap, HeaderValue, StatusCode};

use super::approvals::{self, Revealed, fetch, open_handles};
use super::desk::{Answer, Desk, Failure};
use crate::approval::{Approval, Status, escape, visible};
use crate::clock::Time;
use crate::config::Role;
use crate::segment::sha256;
use crate::server::Node;

const POLICY: &str =
    "default-src 'none'; style-src 'unsafe-inline'; form-action 'self'; frame-ancestors 'none'";
const STYLE: &str = "body{font:1rem/1.5 system-ui;max-width:44rem;margin:2rem auto;padding:0 1rem}\
    th{text-align:left;padding-right:1rem;vertical-align:top}td,pre{white-space:pre-wrap;overflow-wrap:anywhere}\
    pre{padding:1rem;background:#8882}input{width:100%}button{font:inherit;padding:.4rem 1rem;margin:1rem .5rem 0 0}";

pub(super) async fn show(
    State(node): State<Arc<Node>>,
    Path(id): Path<String>,
    headers: HeaderMap,
) -> Response {
    page(
        async { render(&Desk::of(&node, &headers).await?, &id, &Revealed::default(), "").await }
            .await,
    )
}

pub(super) async fn decide(
    State(node): State<Arc<Node>>,
    Path(id): Path<String>,
    headers: HeaderMap,
    body: Bytes,
) -> Response {
    let decided = async {
        let (desk, form) = (Desk::of(&node, &headers).await?, url::form_urlencoded::parse(&body));
        let (form, (approval, _)): (HashMap<_, _>, _) = (form.collect(), fetch(&desk, &id).await?);
        let field = |name: &str| form.get(name).map(|value| &**value);
        let given = field("proof").unwrap_or_default();
        if sha256(&[given.as_bytes()]) != sha256(&[proof(&desk, &approval).as_bytes()]) {
            return Err(Failure(
                StatusCode::FORBIDDEN,
                "this form is not from the approval's page".into(),
            ));
        }
        match field("do") {
            Some("reveal") => {
                let (opened, comment) =
                    (open_handles(&desk, &id).await?, field("comment").unwrap_or_default());
                Ok(page(render(&desk, &id, &opened, comment).await))
            }
            Some(verb @ ("approve" | "deny")) => {
                approvals::decide(&desk, approval.id, verb == "approve", field("comment")).await?;
                Ok(Redirect::to(&approval.id.to_string()).into_response())
            }
            _ => Err(Failure::bad("choose to approve or to deny")),
        }
    };
    decided.await.unwrap_or_else(|failure| page(Err(failure)))
}

async fn render(desk: &Desk, id: &str, opened: &Revealed, comment: &str) -> Answer<String> {
    let (approval, call) = fetch(desk, id).await?;
    let status = desk.node.gateway.approvals.status(&approval, Time::now());
    let mut html = format!("<h1>Approval: {}</h1><table>", status.name());
    let votes = approval.votes.iter().map(|vote| {
        let comment =
            vote.by.comment.as_ref().map(|comment| format!(": {comment}")).unwrap_or_default();
        (
            if vote.approved { "Approved by" } else { "Denied by" },
            format!("{}{comment}", vote.by.operator),
        )
    });
    for (heading, text) in approval.facts().into_iter().chain(votes) {
        let _ = write!(html, "<tr><th>{heading}<td>{}", escape(&text));
    }
    let sanitized = call.as_ref().map_or(approval.excerpt.clone(), |call| visible(&call.arguments));
    let arguments = opened.arguments.as_ref().map_or(&*sanitized, |sent| sent.get());
    let _ = write!(html, "</table><h2>Arguments</h2><pre>{}</pre>", escape(arguments));
    for (handle, value) in opened.handles.iter().chain(approval.user.iter().zip(&opened.user)) {
        let value = visible(&serde_json::Value::from(&**value).to_string());
        let _ =
            write!(html, "<p><code>{}</code> is <code>{}</code>", escape(handle), escape(&value));
    }
    let may = |approve| {
        desk.operator.role >= Role::Approver && approval.admits(&desk.operator, approve).is_ok()
    };
    if status == Status::Pending && may(false) {
        let approve = if may(true) { "<button name=do value=approve>Approve</button>" } else { "" };
        let hides = call.is_some_and(|it| {
            !it.handles.is_empty() || it.unsanitized.is_some() || it.user.is_some()
        });
        let reveal =
            if hides { "<button name=do value=reveal>Reveal what is hidden</button>" } else { "" };
        // Enter presses a form's first button, which therefore does nothing.
        let _ = write!(
            html,
            "<form method=post><button disabled hidden></button><input type=hidden name=proof value=\"{}\">\
             <label>Comment <input name=comment maxlength=1000 value=\"{}\"></label>\
             {approve}<button name=do value=deny>Deny</button>{reveal}</form>",
            proof(desk, &approval),
            escape(comment)
        );
    }
    Ok(html)
}

/// Another site can have the browser post here, and cannot read this.
fn proof(desk: &Desk, approval: &Approval) -> String {
    desk.node
        .gateway
        .keys
        .hash("form", [desk.operator.name.as_bytes(), &approval.id.0.to_be_bytes()])
}

fn page(content: Answer<String>) -> Response {
    let (status, content) = match content {
        Ok(content) => (StatusCode::OK, content),
        Err(Failure(status, why)) => (status, format!("<h1>Not done</h1><p>{}", escape(&why))),
    };
    let html = format!(
        "<!doctype html><html lang=en><meta charset=utf-8><meta name=viewport content=\"width=device-width\">\
         <meta name=color-scheme content=\"light dark\"><title>Aegis approval</title><style>{STYLE}</style>{content}"
    );
    let mut response =
        (status, [(CONTENT_SECURITY_POLICY, POLICY), (CACHE_CONTROL, "no-store")], Html(html))
            .into_response();
    if status == StatusCode::UNAUTHORIZED {
        response
            .headers_mut()
            .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Basic realm=\"aegis-admin\""));
    }
    response
}
