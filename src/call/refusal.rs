//! Why a call did not go through.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::{Decision, Name, Verdict};
use crate::json;

/// What the agent is told when it gets no reply from its tool or its memory.
///
/// The reason is recorded and exported, so it never quotes the agent's or the tool's content.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{reason}")]
pub struct Refusal {
    pub code: Code,
    pub reason: String,
    pub policy_ids: Vec<Name>,
    pub executed: Executed,
    pub details: Option<Box<Details>>,
}

/// What some refusals add, under these names.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Details {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub approval_id: Option<ApprovalId>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub limit: Option<Name>,
    /// In seconds.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retry_after: Option<u64>,
    /// The record of the call that this one repeats.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_record: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub first_status: Option<u16>,
    /// The caller is behind another gateway, so our own routes are out of its reach.
    #[serde(skip)]
    pub from_afar: bool,
}

/// Names an approval. It is random, and no secret: only its own agent can use it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct ApprovalId(pub u64);

impl fmt::Display for ApprovalId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "apr_{:016x}", self.0)
    }
}

impl FromStr for ApprovalId {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let text = text.trim().to_ascii_lowercase();
        let digits = text.strip_prefix("apr_").filter(|digits| digits.len() == 16);
        (digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()).map(Self))
            .ok_or("an approval's id is `apr_` and 16 hex digits")
    }
}

impl From<ApprovalId> for String {
    fn from(id: ApprovalId) -> Self {
        id.to_string()
    }
}

impl TryFrom<String> for ApprovalId {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}

impl Refusal {
    pub fn new(code: Code, reason: impl Into<String>) -> Self {
        let (policy_ids, details) = Default::default();
        Self { code, reason: reason.into(), policy_ids, executed: Executed::No, details }
    }

    pub fn with(self, details: Details) -> Self {
        Self { details: Some(details.into()), ..self }
    }

    /// Adds the details to a JSON object.
    pub fn detail(&self, mut object: serde_json::Value) -> serde_json::Value {
        if let (Some(object), Ok(serde_json::Value::Object(details))) =
            (object.as_object_mut(), serde_json::to_value(&self.details))
        {
            object.extend(details);
        }
        object
    }

    pub fn executed(self, executed: Executed) -> Self {
        Self { executed, ..self }
    }

    /// The refusal that a verdict amounts to, if it stops the call.
    pub fn of(verdict: &Verdict) -> Option<Self> {
        (verdict.decision >= Decision::ApprovalNeeded).then(|| Self {
            policy_ids: verdict.policy_ids.clone(),
            ..Self::new(verdict.code, verdict.reason.clone())
        })
    }
}

impl From<json::Error> for Refusal {
    fn from(error: json::Error) -> Self {
        let code = match error {
            json::Error::Syntax(_) => Code::Malformed,
            json::Error::RepeatedKey(_) => Code::Ambiguous,
            json::Error::TooDeep(_) => Code::TooDeep,
        };
        Self::new(code, error.to_string())
    }
}

/// Whether the tool ran, or the write was applied.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Executed {
    No,
    Yes,
    Unknown,
}

/// The stable, machine-readable form of a reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Code {
    Permitted,
    Sanitized,
    Approved,
    Repeated,
    ApprovalNeeded,
    ApprovalDenied,
    ApprovalUsed,
    ApprovalExpired,
    UnknownApproval,
    CannotHold,
    TooManyApprovals,
    LimitExceeded,
    Duplicate,
    InProgress,
    Suspended,
    OutOfScope,
    ChainTooDeep,
    Forbidden,
    NotPermitted,
    PolicyError,
    CannotSanitize,
    UnknownHandle,
    Unauthenticated,
    UnknownRoute,
    UnknownTool,
    ToolChanged,
    InvalidArguments,
    UnknownMethod,
    UnknownSession,
    UnknownTask,
    ForbiddenOrigin,
    HeaderMismatch,
    Cancelled,
    MethodNotAllowed,
    UnsupportedProtocol,
    Malformed,
    Ambiguous,
    TooDeep,
    TooLarge,
    UnsupportedEncoding,
    ClientTimeout,
    NotFound,
    Expired,
    Invalidated,
    Revoked,
    Quarantined,
    Contained,
    Erased,
    Protected,
    NotOwner,
    MissingFact,
    SchemaViolation,
    TooManyResults,
    PreconditionFailed,
    IllegalTransition,
    UpstreamUnreachable,
    UpstreamFailed,
    UpstreamTimeout,
    Overloaded,
    IssuerUnavailable,
    TraceUnavailable,
    StoreUnavailable,
}
