//! Refusals in the forms that MCP clients show to the model.
//!
//! An HTTP error ends the session of some clients and hides the reason in others. So whatever is
//! wrong only with one call is answered with 200, and a tool call with a result that is an error.

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Response, StatusCode};
use serde_json::json;

use super::resume::ARGUMENT;
use crate::call::{Code, Decision, Refusal};
use crate::protocol::problem;
use crate::upstream::{Body, full};

/// Outside the range that JSON-RPC and MCP reserve.
const REFUSED: i32 = -31403;
const DETAILS: &str = "dev.aegis/refusal";

/// What a refusal must know of the message that it answers.
#[derive(Clone, Debug, Default)]
pub(super) struct Addressee {
    /// The request's id, as it was written.
    pub id: Option<String>,
    pub wants_tool_result: bool,
    pub modern: bool,
}

impl Addressee {
    pub fn respond(&self, refusal: &Refusal, record: Option<&str>) -> Response<Body> {
        let mut response = problem::problem(refusal, Decision::Deny, record)
            .map(|_| full(self.message(refusal, record)));
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        let status = match refusal.code {
            _ if self.id.is_none() || !concerns_one_call(refusal.code) => {
                problem::status(refusal.code)
            }
            Code::UnknownMethod if self.modern => StatusCode::NOT_FOUND,
            Code::UnknownTask if self.modern => StatusCode::BAD_REQUEST,
            _ => StatusCode::OK,
        };
        *response.status_mut() = status;
        response
    }

    /// The JSON-RPC response.
    pub fn message(&self, refusal: &Refusal, record: Option<&str>) -> String {
        let decision = if refusal.code == Code::ApprovalNeeded {
            Decision::ApprovalNeeded
        } else {
            Decision::Deny
        };
        let Refusal { code, policy_ids, executed, .. } = refusal;
        let details = refusal.detail(json!({ "decision": decision, "code": code, "policy_ids": policy_ids, "executed": executed, "record": record }));
        let reason = problem::advise(refusal, |id| {
            let way = format!(r#"call this tool with only the argument {{"{ARGUMENT}": "{id}"}}"#);
            self.wants_tool_result.then_some(way)
        });
        let (id, text) = (self.id.as_deref().unwrap_or("null"), format!("Aegis: {reason}"));
        if self.wants_tool_result
            && self.id.is_some()
            && concerns_one_call(*code)
            && *code != Code::UnknownTask
        {
            let content = [json!({ "type": "text", "text": text })];
            let result = json!({ "content": content, "isError": true, "resultType": "complete", "_meta": { DETAILS: details } });
            return format!(r#"{{"jsonrpc":"2.0","id":{id},"result":{result}}}"#);
        }
        let number = match code {
            Code::Malformed => -32700,
            Code::HeaderMismatch => -32020,
            Code::UnknownMethod => -32601,
            Code::UnknownTask | Code::InvalidArguments => -32602,
            _ if problem::status(*code).is_server_error() => -32603,
            _ if concerns_one_call(*code) => REFUSED,
            _ => -32600,
        };
        format!(
            r#"{{"jsonrpc":"2.0","id":{id},"error":{}}}"#,
            json!({ "code": number, "message": text, "data": details })
        )
    }
}

fn concerns_one_call(code: Code) -> bool {
    let by_rule =
        matches!(problem::status(code).as_u16(), 403 | 409 | 429) && code != Code::ForbiddenOrigin;
    let by_upstream =
        matches!(code, Code::UpstreamUnreachable | Code::UpstreamFailed | Code::UpstreamTimeout);
    by_rule
        || by_upstream
        || matches!(
            code,
            Code::InvalidArguments
                | Code::TooLarge
                | Code::SchemaViolation
                | Code::TooManyResults
                | Code::UnknownMethod
                | Code::UnknownTask
                | Code::UnknownApproval
        )
}
