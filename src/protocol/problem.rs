//! Refusals as HTTP, and the headers that every reply carries.

use http::header::{CONTENT_TYPE, RETRY_AFTER, WWW_AUTHENTICATE};
use http::{HeaderValue, Response, StatusCode};

use crate::call::{ApprovalId, Code, Decision, Executed, Refusal};
use crate::gateway::Handled;
use crate::upstream::{Body, full};

pub(super) fn respond(
    Handled { decision, enforced, record, result }: Handled<Response<Body>>,
) -> Response<Body> {
    let mut response =
        result.unwrap_or_else(|refusal| problem(&refusal, decision, record.as_deref()));
    let headers = response.headers_mut();
    headers.insert("aegis-decision", HeaderValue::from_static(decision.name()));
    if let Some(record) = record.and_then(|id| HeaderValue::try_from(id).ok()) {
        headers.insert("aegis-record", record);
    }
    if !enforced {
        headers.insert("aegis-enforced", HeaderValue::from_static("false"));
    }
    response
}

/// A refusal as `application/problem+json` (RFC 9457).
pub(super) fn problem(
    refusal: &Refusal,
    decision: Decision,
    record: Option<&str>,
) -> Response<Body> {
    let mut response = Response::new(full(document(refusal, decision, record)));
    *response.status_mut() = status(refusal.code);
    let headers = response.headers_mut();
    headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/problem+json"));
    match refusal.code {
        Code::Unauthenticated => {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"aegis\""))
        }
        Code::Overloaded | Code::TraceUnavailable | Code::IssuerUnavailable => {
            headers.insert(RETRY_AFTER, HeaderValue::from(1))
        }
        _ => None,
    };
    let wait = refusal.details.as_ref().and_then(|details| details.retry_after);
    headers.extend(wait.map(|seconds| (RETRY_AFTER, seconds.into())));
    if refusal.executed != Executed::No || wait > Some(60) {
        // Stripe's, OpenAI's and Anthropic's clients retry by themselves unless told not to, and at
        // once if they are asked to wait for over a minute.
        for name in ["x-should-retry", "stripe-should-retry"] {
            headers.insert(name, HeaderValue::from_static("false"));
        }
    }
    response
}

pub(super) fn document(refusal: &Refusal, decision: Decision, record: Option<&str>) -> String {
    let (status, advice) = (status(refusal.code), advise(refusal, |_| None));
    refusal.detail(serde_json::json!({
        "title": status.canonical_reason(),
        "status": status.as_u16(),
        "detail": advice,
        "decision": decision,
        "code": refusal.code,
        "reason": refusal.reason,
        "policy_ids": refusal.policy_ids,
        "executed": refusal.executed,
        "record": record,
        // API clients show this one.
        "error": { "message": format!("Aegis: {advice}"), "type": "aegis_error", "code": refusal.code },
    }))
    .to_string()
}

/// The reason, and for a pending approval how to go on. `other_way` resumes it in place of our route.
pub(super) fn advise(
    refusal: &Refusal,
    other_way: impl FnOnce(ApprovalId) -> Option<String>,
) -> String {
    let pending = refusal.details.as_ref().filter(|_| refusal.code == Code::ApprovalNeeded);
    let Some((id, details)) = pending.and_then(|it| Some((it.approval_id?, it))) else {
        return refusal.reason.clone();
    };
    let resume = other_way(id)
        .or_else(|| (!details.from_afar).then(|| format!("POST /v1/approvals/{id}/resume")));
    let (done, when) = match details.first_record {
        Some(_) => (
            "The very same call was approved and sent before. This one was not sent",
            "Only if it is to be done twice",
        ),
        None => ("Nothing was done yet", "Later"),
    };
    format!(
        "{}. {done}, and approval {id} is waiting for a person. {when}, send exactly the same call again{}",
        refusal.reason.trim_end_matches('.'),
        resume.map(|way| format!(", or {way}")).unwrap_or_default()
    )
}

pub(super) fn status(code: Code) -> StatusCode {
    match code {
        // A pending approval is never 202, which store clients take for success.
        Code::ApprovalNeeded
        | Code::ApprovalDenied
        | Code::ApprovalUsed
        | Code::ApprovalExpired
        | Code::CannotHold
        | Code::Suspended
        | Code::OutOfScope
        | Code::ChainTooDeep
        | Code::Forbidden
        | Code::NotPermitted
        | Code::PolicyError
        | Code::CannotSanitize
        | Code::UnknownHandle
        | Code::UnknownTool
        | Code::ToolChanged
        | Code::Protected
        | Code::Contained
        | Code::NotOwner
        | Code::MissingFact
        | Code::ForbiddenOrigin => StatusCode::FORBIDDEN,
        Code::Unauthenticated => StatusCode::UNAUTHORIZED,
        Code::UnknownRoute
        | Code::NotFound
        | Code::Expired
        | Code::Invalidated
        | Code::Revoked
        | Code::Quarantined
        | Code::Erased
        | Code::UnknownApproval
        | Code::UnknownMethod
        | Code::UnknownSession
        | Code::UnknownTask => StatusCode::NOT_FOUND,
        Code::MethodNotAllowed => StatusCode::METHOD_NOT_ALLOWED,
        Code::Malformed
        | Code::InvalidArguments
        | Code::HeaderMismatch
        | Code::Cancelled
        | Code::Ambiguous
        | Code::TooDeep
        | Code::SchemaViolation
        | Code::TooManyResults
        | Code::UnsupportedProtocol => StatusCode::BAD_REQUEST,
        Code::Duplicate | Code::InProgress | Code::IllegalTransition => StatusCode::CONFLICT,
        Code::PreconditionFailed => StatusCode::PRECONDITION_FAILED,
        Code::LimitExceeded | Code::TooManyApprovals => StatusCode::TOO_MANY_REQUESTS,
        Code::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        Code::UnsupportedEncoding => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        Code::ClientTimeout => StatusCode::REQUEST_TIMEOUT,
        Code::UpstreamUnreachable | Code::UpstreamFailed => StatusCode::BAD_GATEWAY,
        Code::UpstreamTimeout => StatusCode::GATEWAY_TIMEOUT,
        Code::Overloaded
        | Code::TraceUnavailable
        | Code::StoreUnavailable
        | Code::IssuerUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        Code::Permitted | Code::Sanitized | Code::Approved | Code::Repeated => {
            StatusCode::INTERNAL_SERVER_ERROR
        }
    }
}
