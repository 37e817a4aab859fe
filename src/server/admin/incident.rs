//! Working on an incident, and erasing. Looking is recorded too: that record also has every earlier
//! one reach the disk first.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::desk::{Answer, Desk, Failure, Given, Moment, answer, in_progress};
use crate::config::Role;
use crate::incident::{Erasure, Job, Query, Scope};
use crate::server::notify;
use crate::trace::Receipt;

#[derive(Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(super) struct Asked {
    record: String,
    since: Option<Moment>,
    until: Option<Moment>,
    exclude: BTreeSet<u64>,
    apply: bool,
    /// For a scope, each session, step and item too.
    all: bool,
    /// For a report.
    send: bool,
    /// For a release.
    keep_hidden: bool,
    comment: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Sought {
    #[serde(alias = "record")]
    value: String,
    limit: Option<usize>,
}

/// What an operator has asked about, and the record of that.
struct Opened {
    query: Query,
    incident: u64,
    comment: Option<String>,
    receipt: Receipt,
}

#[derive(Serialize)]
struct Whole<'a> {
    #[serde(flatten)]
    summary: crate::incident::Summary<'a>,
    #[serde(flatten)]
    scope: Option<&'a Scope>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tree: Option<String>,
}

impl Asked {
    /// Whoever only looks needs the role `least`.
    async fn open(&self, desk: &Desk, action: &'static str, least: Role) -> Answer<Opened> {
        let takes = |given: bool, name: &str, routes: &[&str]| match given
            && !routes.iter().any(|it| action.ends_with(it))
        {
            true => Err(Failure::bad(format!("this route takes no `{name}`"))),
            false => Ok(()),
        };
        takes(self.apply, "apply", &["contain", "rollback"])?;
        takes(self.keep_hidden, "keep_hidden", &[])?;
        takes(self.all, "all", &["scope"]).and(takes(self.send, "send", &["inspect"]))?;
        let (record, comment) =
            (self.record.trim().to_owned(), desk.comment(self.comment.as_deref())?);
        let [since, until] = [self.since, self.until].map(|it| it.map(|it| it.0));
        let query = Query { record, since, until, exclude: self.exclude.clone() };
        desk.node.scene.gather().await?;
        let incident = desk.node.scene.root(&query).await?.seq;
        let object = json!({ "incident": incident, "query": query, "apply": self.apply, "comment": comment });
        let receipt =
            desk.begin(if self.apply { Role::Admin } else { least }, action, object).await?;
        Ok(Opened { query, incident, comment, receipt })
    }
}

impl Opened {
    async fn scope(&self, desk: &Desk) -> Answer<Scope> {
        Ok(desk.node.scene.scope(&self.query, self.receipt.number()).await?)
    }
}

/// It would let a viewer test guesses of content.
pub(super) async fn find(desk: Desk, Given(Sought { value, limit }): Given<Sought>) -> Answer {
    if value.trim().is_empty() {
        return Err(Failure::bad("the value is empty"));
    }
    desk.begin(Role::Approver, "trace.find", json!({})).await?;
    desk.node.scene.gather().await?;
    let (records, total) = desk.node.scene.find(&value, limit.unwrap_or(100)).await?;
    answer(
        json!({ "total": total, "records": Vec::from_iter(records.iter().map(|it| String::from_utf8_lossy(it))) }),
    )
}

pub(super) async fn origin(desk: Desk, Given(Sought { value, limit }): Given<Sought>) -> Answer {
    desk.node.scene.gather().await?;
    answer(desk.node.scene.origin(value, limit.unwrap_or(20)).await?)
}

pub(super) async fn scope(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let scope = asked.open(&desk, "incident.scope", Role::Viewer).await?.scope(&desk).await?;
    tokio::task::block_in_place(|| {
        let summary = scope.summary();
        answer(Whole {
            tree: (!asked.all).then(|| summary.tree()),
            summary,
            scope: asked.all.then_some(&scope),
        })
    })
}

pub(super) async fn recipients(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let scope = asked.open(&desk, "incident.recipients", Role::Admin).await?.scope(&desk).await?;
    let (csv, not_captured) = desk.node.scene.recipients(&scope).await?;
    answer(json!({ "csv": csv, "not_captured": not_captured }))
}

pub(super) async fn contain(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let Opened { query, comment, receipt, .. } =
        asked.open(&desk, "incident.contain", Role::Viewer).await?;
    let by = asked.apply.then_some((&desk.operator.name, comment));
    answer(desk.node.scene.contain(&query, by, &receipt).await?)
}

pub(super) async fn contained(desk: Desk) -> Answer {
    let all = desk.node.gateway.containments.list();
    answer(Vec::from_iter(all.iter().map(|it| json!({ "incident": it.incident, "writes": it.hidden.records.len(), "sessions": it.sessions.len() }))))
}

/// It needs no record of the incident, which may have been pruned by now.
pub(super) async fn release(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let (scene, comment) = (&desk.node.scene, desk.comment(asked.comment.as_deref())?);
    scene.check_is_whole()?;
    let named = crate::trace::number_in(asked.record.trim())
        .filter(|seq| desk.node.gateway.containments.get(*seq).is_some());
    let incident = match named {
        Some(seq) => seq,
        None => scene.root(&Query { record: asked.record, ..Query::default() }).await?.seq,
    };
    let preview = scene.release(incident, asked.keep_hidden, None).await?;
    if !asked.apply {
        return answer(preview);
    }
    let object = json!({ "incident": incident, "apply": true, "keep_hidden": asked.keep_hidden, "comment": comment });
    answer(
        scene
            .release(
                incident,
                asked.keep_hidden,
                Some(&desk.begin(Role::Admin, "incident.release", object).await?),
            )
            .await?,
    )
}

pub(super) async fn rollback(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let Opened { query, receipt, .. } =
        asked.open(&desk, "incident.rollback", Role::Viewer).await?;
    Ok(run(&desk, Job::Rollback(query), asked.apply, receipt))
}

pub(super) async fn erase(desk: Desk, Given(asked): Given<Erasure>) -> Answer {
    let (erased, comment) =
        (desk.node.scene.erasure(&asked)?, desk.comment(asked.comment.as_deref())?);
    if comment.as_deref().is_some_and(|text| desk.node.scene.would_erase(&erased, text)) {
        return Err(Failure::bad(
            "the comment has what is to be erased, and would stay in the trace",
        ));
    }
    let object = json!({ "by": erased.sort(), "apply": asked.apply, "comment": comment });
    desk.node.scene.gather().await?;
    let receipt = desk.begin(Role::Admin, "erase", object).await?;
    Ok(run(&desk, Job::Erase(erased), asked.apply, receipt))
}

pub(super) async fn report(desk: Desk, Given(asked): Given<Asked>) -> Answer {
    let node = &desk.node;
    if asked.send
        && node.config.incidents.webhook.is_none()
        && node.config.incidents.slack.is_none()
    {
        return Err(Failure::bad(
            "there is nowhere to send it; the config has no `incidents.webhook` or `incidents.slack`",
        ));
    }
    let opened = asked
        .open(&desk, "incident.inspect", if asked.send { Role::Approver } else { Role::Viewer })
        .await?;
    let report = node.scene.report(&opened.scope(&desk).await?, &opened.receipt).await?;
    let object = merged(report.digests(), json!({ "incident": opened.incident }));
    let receipt = desk.begin(Role::Viewer, "incident.report", object).await?;
    let (json, html) = node.scene.seal(&report, &receipt).await?;
    let fields = merged(
        report.headline.clone(),
        merged(report.digests(), json!({ "record": receipt.id() })),
    );
    node.gateway
        .telemetry
        .spans
        .as_ref()
        .map(|spans| spans.event("aegis.incident.report", &fields));
    let sent = if asked.send {
        notify::send_report(node, receipt.id(), &json, &report.lines).await
    } else {
        Vec::new()
    };
    answer(
        json!({ "record": receipt.id(), "json": json, "html": html, "lines": report.lines, "sent": sent }),
    )
}

fn merged(mut object: Value, mut more: Value) -> Value {
    object
        .as_object_mut()
        .zip(more.as_object_mut())
        .map(|(object, more)| object.append(more))
        .unwrap_or(());
    object
}

pub(super) fn run(
    desk: &Desk,
    job: Job,
    apply: bool,
    receipt: Receipt,
) -> axum::response::Response {
    let scene = desk.node.scene.clone();
    in_progress(|progress| async move { scene.run(job, apply, &receipt, &progress).await })
}
