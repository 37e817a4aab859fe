//! `/v1/approvals/{id}`: an agent asks what became of an approval, or has its stored call sent.

use std::sync::Arc;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use http::request::Parts;
use http::{HeaderName, HeaderValue, Method, Request, Response};
use percent_encoding::percent_decode_str;

use super::body::Inflow;
use super::path::Path;
use super::relay::headers;
use super::{Front, Inbound, native};
use crate::approval::{Approval, HeldCall};
use crate::call::{Caller, Code, Decision, Refusal};
use crate::clock::Time;
use crate::config::Sessions;
use crate::gateway::Handled;
use crate::session::{Marks, Suspended};
use crate::upstream::{Body, full};

/// A stored call, and the caller that it is sent as.
pub(super) struct Resumed {
    pub approval: Arc<Approval>,
    pub caller: Arc<Caller>,
    pub from_elsewhere: bool,
    pub head: Parts,
    pub body: Bytes,
}

pub(super) async fn serve(front: &Arc<Front>, inbound: Inbound) -> Handled<Response<Body>> {
    let not_allowed = |reason| Err(Refusal::new(Code::MethodNotAllowed, reason));
    let (answer, allowed) = match (inbound.path.segments.as_slice(), &inbound.head.method) {
        ([_, id], &Method::GET) => match own(front, &inbound.caller, id) {
            Ok(approval) => return status(front, &approval),
            Err(refusal) => (Err(refusal), "GET"),
        },
        ([_, _], _) => (not_allowed("this route takes GET"), "GET"),
        ([_, id, last], &Method::POST) if last == "resume" => {
            (load(front, &inbound.caller, id).await, "POST")
        }
        ([_, _, last], _) if last == "resume" => (not_allowed("this route takes POST"), "POST"),
        _ => {
            let reason = "there is no such route; there are /v1/approvals/{id} and /v1/approvals/{id}/resume";
            (Err(Refusal::new(Code::UnknownRoute, reason)), "")
        }
    };
    let Resumed { approval, caller, from_elsewhere, head, body } = match answer {
        Ok(resumed) => resumed,
        Err(refusal) => return native::refuse(front, inbound, refusal, allowed).await,
    };
    let mut path = Path::normalise(head.uri.path());
    let (_, first) = (path.take_session(), path.take_first().unwrap_or_default());
    let Inbound { mut arrival, hung_up, .. } = inbound;
    (arrival.approval, arrival.from_elsewhere) = (Some(approval.id), from_elsewhere);
    let body = Inflow::reply(full(body), &front.budget);
    front.dispatch(&first, Inbound { arrival, caller, head, path, body, hung_up }).await
}

pub(super) async fn load(front: &Front, caller: &Caller, id: &str) -> Result<Resumed, Refusal> {
    let approval = own(front, caller, id)?;
    let expired = || approval.refusal(Code::ApprovalExpired, "the approval has expired".into());
    let held = front.gateway.approvals.call(approval.id).await?.ok_or_else(expired)?;
    let caller = resumer(front, caller, &approval, &held).await?;

    let damaged = || Refusal::new(Code::StoreUnavailable, "the stored call cannot be read");
    let request = Request::builder().method(&*held.method).uri(held.target).body(());
    let ((mut head, ()), body) = (
        request.map_err(|_| damaged())?.into_parts(),
        BASE64_STANDARD.decode(held.body).map_err(|_| damaged())?,
    );
    for (name, value) in &held.headers {
        let value = HeaderValue::from_bytes(&percent_decode_str(value).collect::<Vec<_>>()).ok();
        let (name, value) = name.parse::<HeaderName>().ok().zip(value).ok_or_else(damaged)?;
        head.headers.append(name, value);
    }
    let had_length = head.headers.contains_key(CONTENT_LENGTH);
    if head.headers.contains_key("content-encoding") {
        headers::describe_changed_body(&mut head.headers);
    }
    if had_length || !body.is_empty() {
        head.headers.insert(CONTENT_LENGTH, body.len().into());
    }
    let from_elsewhere = caller.session != held.session;
    Ok(Resumed { approval, caller: caller.into(), from_elsewhere, head, body: body.into() })
}

/// Only a harness that could name the call's session and user anyway may resume it from elsewhere.
/// The call then has what that session has been exposed to, and is stopped if that is suspended.
async fn resumer(
    front: &Front,
    caller: &Caller,
    approval: &Approval,
    held: &HeldCall,
) -> Result<Caller, Refusal> {
    let (gateway, agent) =
        (&front.gateway, front.config.agents.get(&caller.agent).ok_or_else(no_such_approval)?);
    let names_sessions = agent.sessions == Sessions::Named && !caller.session_is_fixed;
    let first = approval.session.clone().unwrap_or_default();
    let mut resumer =
        Caller { session: caller.session.clone().or(held.session.clone()), ..caller.clone() };
    Marks { labels: approval.labels.clone(), chain: approval.chain.clone(), ..Marks::default() }
        .apply(&mut resumer);
    gateway.sessions.marks(&first).await?.inspect(|marks| marks.apply(&mut resumer));
    let same_user = resumer.user == held.user || (resumer.user.is_none() && agent.asserts_user);
    if !same_user || !(caller.session == held.session || names_sessions) {
        return Err(no_such_approval());
    } else if gateway.suspensions.has(&Suspended::Session(first)) {
        return Err(Refusal::new(
            Code::Suspended,
            "an operator has suspended the session of this call",
        ));
    }
    Ok(Caller { user: held.user.clone(), ..resumer })
}

fn own(front: &Front, caller: &Caller, id: &str) -> Result<Arc<Approval>, Refusal> {
    let approval = id.parse().ok().and_then(|id| front.gateway.approvals.get(id));
    approval.filter(|approval| approval.agent_id == caller.agent).ok_or_else(no_such_approval)
}

pub(super) fn no_such_approval() -> Refusal {
    Refusal::new(Code::UnknownApproval, "this caller has no such approval, or it has long expired")
}

/// It holds no content and changes nothing, so it is no call and has no record.
fn status(front: &Front, approval: &Approval) -> Handled<Response<Body>> {
    let status = front.gateway.approvals.status(approval, Time::now());
    let comment = approval.denial().and_then(|vote| vote.by.comment.as_ref());
    let body = serde_json::json!({ "approval_id": approval.id, "status": status, "expires": approval.expires, "comment": comment });
    let mut response = Response::new(full(body.to_string()));
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    Handled { decision: Decision::Allow, enforced: true, record: None, result: Ok(response) }
}
