//! Listing and deciding approvals. The API and Slack both decide through [`decide`].

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use axum::extract::Path;
use http::StatusCode;
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use super::desk::{Answer, Asked, Desk, Failure, Given, answer, limit};
use crate::approval::{Approval, HeldCall, Status, Vote, visible};
use crate::call::{ApprovalId, Caller, Cost, Label, Name};
use crate::clock::Time;
use crate::config::Role;
use crate::gateway::Gateway;
use crate::trace::Approver;

/// An approval as operators and webhooks get it.
#[derive(Serialize)]
pub struct View<'a> {
    id: ApprovalId,
    pub status: Status,
    agent_id: &'a Name,
    action: &'a Name,
    resource: &'a str,
    reason: &'a str,
    policy_ids: &'a [Name],
    groups: &'a BTreeSet<Name>,
    awaiting: Vec<&'a Name>,
    /// Sanitized. Where they are long, a list has `excerpt` in their place.
    pub arguments: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub excerpt: Option<&'a str>,
    unscanned: bool,
    hidden: &'a [Name],
    labels: &'a BTreeSet<Label>,
    chain: &'a [Name],
    session: &'a Option<String>,
    user: &'a Option<String>,
    cost: Option<Cost>,
    repeats: Option<ApprovalId>,
    created: Time,
    expires: Time,
    record: &'a str,
    votes: &'a [Vote],
    /// The record of the call that used it.
    used_by: Option<String>,
}

impl<'a> View<'a> {
    /// `whole` are all of the arguments, if they have been fetched.
    pub fn of(approval: &'a Approval, whole: Option<&'a str>, gateway: &Gateway) -> Self {
        let (Approval { id, agent_id, action, resource, reason, policy_ids, groups, .. }, now) =
            (approval, Time::now());
        let whole = whole.or(approval.excerpt_is_whole.then_some(&approval.excerpt));
        let user = gateway.approvals.user_of(approval, now);
        Self {
            id: *id,
            status: gateway.approvals.status(approval, now),
            agent_id,
            action,
            resource,
            reason,
            policy_ids,
            groups,
            awaiting: approval.awaited().collect(),
            arguments: whole.and_then(|json| serde_json::from_str(json).ok()),
            excerpt: whole.is_none().then_some(&approval.excerpt),
            unscanned: approval.unscanned,
            hidden: &approval.hidden,
            labels: &approval.labels,
            chain: &approval.chain,
            session: &approval.session,
            user: &approval.user,
            cost: approval.cost,
            repeats: approval.repeats,
            created: approval.created,
            expires: approval.expires,
            record: &approval.record,
            votes: &approval.votes,
            used_by: user.and_then(|first| first.seq).map(|seq| gateway.trace.id_of(seq)),
        }
    }
}

/// What approvers see only on the record.
#[derive(Serialize)]
struct Revealed {
    /// The values by their handles, as far as those are of the caller's scope.
    pub handles: BTreeMap<String, String>,
    pub user: Option<String>,
    /// As they were sent, if something in them was hidden for good.
    pub arguments: Option<Box<RawValue>>,
}

/// Which approvals a listing or a batch is about.
#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Selection {
    agent: Option<String>,
    action: Option<String>,
    policy: Option<String>,
    group: Option<String>,
    /// Only those asked for before this, so that a batch takes in none that nobody has looked at.
    until: Option<Time>,
    /// In a listing, also those that are no longer pending. In a batch, it stands for a filter.
    #[serde(default)]
    all: bool,
    ids: Option<Vec<ApprovalId>>,
    comment: Option<String>,
    /// These two page a listing.
    after: Option<ApprovalId>,
    limit: Option<usize>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Remark {
    comment: Option<String>,
}

impl Selection {
    fn of(&self, desk: &Desk) -> Answer<Vec<Arc<Approval>>> {
        self.agent.as_deref().map_or(Ok(()), |name| desk.node.config.check_agent(name.trim()))?;
        self.action.as_deref().map_or(Ok(()), |name| desk.node.config.check_action(name.trim()))?;
        fn has(wanted: &Option<String>, all: impl IntoIterator<Item = impl AsRef<str>>) -> bool {
            wanted
                .as_deref()
                .is_none_or(|wanted| all.into_iter().any(|it| it.as_ref() == wanted.trim()))
        }
        let mut all = desk.node.gateway.approvals.list();
        all.retain(|it| {
            let whole_upstream =
                it.action.split_once('.').map(|(upstream, _)| format!("{upstream}.*"));
            has(&self.agent, [&it.agent_id])
                && (has(&self.action, [&it.action]) || has(&self.action, whole_upstream))
                && has(&self.policy, &it.policy_ids)
                && has(&self.group, &it.groups)
                && self.until.is_none_or(|until| it.created < until)
        });
        Ok(all)
    }

    fn has_filter(&self) -> bool {
        self.all
            || self.until.is_some()
            || [&self.agent, &self.action, &self.policy, &self.group].iter().any(|it| it.is_some())
    }
}

pub(super) async fn list(desk: Desk, Asked(selection): Asked<Selection>) -> Answer {
    desk.node.gateway.catch_up().await?;
    let (all, most) = (selection.of(&desk)?, limit(selection.limit, usize::MAX)?);
    let passed =
        selection.after.and_then(|id| all.iter().position(|it| it.id == id)).map_or(0, |at| at + 1);
    let views =
        all.iter().skip(passed).map(|approval| View::of(approval, None, &desk.node.gateway));
    answer(
        views
            .filter(|view| selection.all || view.status == Status::Pending)
            .take(most)
            .collect::<Vec<_>>(),
    )
}

pub(super) async fn show(desk: Desk, Path(id): Path<String>) -> Answer {
    let (approval, call) = fetch(&desk, &id).await?;
    let arguments = call.map(|call| visible(&call.arguments));
    answer(View::of(&approval, arguments.as_deref(), &desk.node.gateway))
}

pub(super) async fn reveal(desk: Desk, Path(id): Path<String>) -> Answer {
    answer(open_handles(&desk, &id).await?)
}

pub(super) async fn decide_one<const APPROVE: bool>(
    desk: Desk,
    Path(id): Path<String>,
    Given(remark): Given<Remark>,
) -> Answer {
    let approval =
        decide(&desk, id.parse().map_err(Failure::bad)?, APPROVE, remark.comment.as_deref())
            .await?;
    answer(View::of(&approval, None, &desk.node.gateway))
}

/// Each is decided by itself, and one that cannot be does not stop the others.
pub(super) async fn decide_many<const APPROVE: bool>(
    desk: Desk,
    Given(selection): Given<Selection>,
) -> Answer {
    let comment = selection.comment.as_deref();
    desk.comment(comment)?;
    let ids = match (&selection.ids, selection.has_filter()) {
        _ if selection.after.is_some() || selection.limit.is_some() => {
            return Err(Failure::bad("a batch takes no `after` or `limit`"));
        }
        (Some(ids), false) => ids.clone(),
        (None, true) => {
            desk.require(Role::Approver, verb(APPROVE), &json!({})).await?;
            let open = |it: &&Arc<Approval>| {
                it.status(false, Time::now()) == Status::Pending
                    && it.admits(&desk.operator, APPROVE).is_ok()
            };
            selection.of(&desk)?.iter().filter(open).map(|approval| approval.id).collect()
        }
        _ => {
            return Err(Failure::bad(
                "name the approvals either by their ids, or by a filter or `all`",
            ));
        }
    };
    let mut results = Vec::new();
    for id in ids {
        let repeats = desk.node.gateway.approvals.get(id).and_then(|approval| approval.repeats);
        if let Some(earlier) = repeats.filter(|_| APPROVE && selection.ids.is_none()) {
            let why = format!(
                "the very same call was approved as {earlier}, and sent; to send it again, approve it by its id"
            );
            results.push(json!({ "id": id, "error": why }));
            continue;
        }
        results.push(match decide(&desk, id, APPROVE, comment).await {
            Ok(approval) => {
                let (status, awaiting) = (approval.status(false, Time::now()), approval.awaited());
                json!({ "id": id, "status": status, "awaiting": awaiting.collect::<Vec<_>>() })
            }
            Err(Failure(_, why)) => json!({ "id": id, "error": why }),
        });
    }
    answer(results)
}

pub(super) async fn decide(
    desk: &Desk,
    id: ApprovalId,
    approve: bool,
    comment: Option<&str>,
) -> Answer<Arc<Approval>> {
    let (gateway, operator, comment) = (&desk.node.gateway, &desk.operator, desk.comment(comment)?);
    let turn = gateway.approval_turn().await?;
    let approval = gateway.approvals.get(id).ok_or_else(unknown)?;
    let object = describe(&approval, comment.as_deref());
    authorise(desk, &approval, verb(approve), &object).await?;
    let groups: BTreeSet<_> =
        approval.awaited().filter(|it| operator.groups.contains(*it)).cloned().collect();
    let mut _kept_from_use = None;
    match gateway.approvals.status(&approval, Time::now()) {
        Status::Pending if approve && groups.is_empty() && !approval.groups.is_empty() => {
            return Err(Failure(
                StatusCode::CONFLICT,
                "your groups have approved it already".into(),
            ));
        }
        Status::Pending => {}
        Status::Approved if !approve => {
            let used = || Failure(StatusCode::CONFLICT, "it is already used".into());
            _kept_from_use =
                Some(gateway.approvals.keep_from_use(&approval).await?.ok_or_else(used)?);
        }
        Status::Used
            if gateway
                .approvals
                .user_of(&approval, Time::now())
                .is_some_and(|it| it.executed.is_none()) =>
        {
            let why = "it is already used by a call that is under way; if that is never sent, it is valid again";
            return Err(Failure(StatusCode::CONFLICT, why.into()));
        }
        Status::Expired => return Err(Failure(StatusCode::CONFLICT, "it has expired".into())),
        status => {
            return Err(Failure(StatusCode::CONFLICT, format!("it is already {}", status.name())));
        }
    }
    let (receipt, time) = (desk.begin(Role::Approver, verb(approve), object).await?, Time::now());
    let by = Approver { operator: operator.name.clone(), comment, record: receipt.id().to_owned() };
    let mut decided = (*approval).clone();
    decided.votes.push(Vote { by, approved: approve, groups, time });
    let decided = turn.put(decided, None, &receipt).await?;
    if let status @ (Status::Approved | Status::Denied) = decided.status(false, time)
        && !approval.is_approved()
    {
        gateway.telemetry.metrics.approval_decided(status.name(), time.since(decided.created));
    }
    Ok(decided)
}

async fn open_handles(desk: &Desk, id: &str) -> Answer<Revealed> {
    let ((approval, call), vault) = (fetch(desk, id).await?, &desk.node.gateway.vault);
    let mut object = describe(&approval, None);
    authorise(desk, &approval, "approval.reveal", &object).await?;
    let HeldCall { session, user, handles, unsanitized, .. } =
        call.ok_or_else(|| Failure(StatusCode::CONFLICT, "it has expired".into()))?;
    let caller = Caller { agent: approval.agent_id.clone(), session, user, ..Caller::default() };
    let values =
        vault.open(&handles.iter().map(String::as_str).collect::<Vec<_>>(), Some(&caller)).await?;
    let opened = values.keys().map(|handle| vault.mint.recorded(handle)).collect();
    object.as_object_mut().map(|fields| fields.insert("handles".into(), opened));
    desk.begin(Role::Approver, "approval.reveal", object).await?;
    Ok(Revealed {
        handles: values.into_iter().map(|(handle, sealed)| (handle, sealed.value)).collect(),
        user: caller.user,
        arguments: unsanitized.and_then(|json| RawValue::from_string(visible(&json)).ok()),
    })
}

async fn fetch(desk: &Desk, id: &str) -> Answer<(Arc<Approval>, Option<HeldCall>)> {
    let (approvals, id) = (&desk.node.gateway.approvals, id.parse().map_err(Failure::bad)?);
    Ok((approvals.get(id).ok_or_else(unknown)?, approvals.call(id).await?))
}

async fn authorise(
    desk: &Desk,
    approval: &Approval,
    action: &'static str,
    object: &Value,
) -> Answer<()> {
    desk.require(Role::Approver, action, object).await?;
    match approval.admits(&desk.operator, action == verb(true)) {
        Ok(()) => Ok(()),
        Err(why) => Err(desk.refuse(action, object, why).await),
    }
}

fn describe(approval: &Approval, comment: Option<&str>) -> Value {
    json!({ "approval_id": approval.id, "agent_id": approval.agent_id, "request": approval.record, "comment": comment })
}

fn verb(approve: bool) -> &'static str {
    if approve { "approval.approve" } else { "approval.deny" }
}

fn unknown() -> Failure {
    Failure::absent("there is no such approval, or it has long expired")
}
