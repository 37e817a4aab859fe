//! An operator at work: who they are, what they may do, and the record of it.

use std::sync::Arc;

use axum::extract::{FromRequest, FromRequestParts, Query, Request};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use http::header::{CACHE_CONTROL, CONTENT_TYPE, ORIGIN, WWW_AUTHENTICATE, X_CONTENT_TYPE_OPTIONS};
use http::request::Parts;
use http::{HeaderMap, HeaderValue, StatusCode};
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc::Sender;

use super::visits;
use crate::call::{Code, Refusal};
use crate::clock::Time;
use crate::config::Role;
use crate::identity::Operator;
use crate::incident;
use crate::server::Node;
use crate::source::Problem;
use crate::trace::{OperatorRecord, Receipt};

const MAX_COMMENT: usize = 1000;

pub(super) struct Desk {
    pub node: Arc<Node>,
    pub operator: Operator,
}

#[derive(Debug)]
pub(super) struct Failure(pub StatusCode, pub String);

pub(super) type Answer<T = Response> = Result<T, Failure>;

/// A request's JSON body. None at all counts as `{}`.
pub(super) struct Given<T>(pub T);

/// A request's query.
pub(super) struct Asked<T>(pub T);

impl Desk {
    pub async fn of(node: &Arc<Node>, headers: &HeaderMap) -> Answer<Self> {
        match node.identity.operator(headers).await {
            Ok(operator) => {
                // What does not need the store, such as the trace's health, must work without it.
                let _ = node.gateway.catch_up().await;
                Ok(Self { node: node.clone(), operator })
            }
            Err(refusal) => Err(turn_away(node, refusal).await),
        }
    }

    /// Records an action that is about to be taken, if it is for this operator to take.
    pub async fn begin(&self, least: Role, action: &'static str, object: Value) -> Answer<Receipt> {
        self.require(least, action, &object).await?;
        self.record(action, object, None).await
    }

    pub async fn require(&self, least: Role, action: &'static str, object: &Value) -> Answer<()> {
        if self.operator.role >= least {
            return Ok(());
        }
        let (name, role) = (&self.operator.name, self.operator.role.name());
        let why = format!("this needs the role `{}`, and `{name}` has `{role}`", least.name());
        Err(self.refuse(action, object, why).await)
    }

    /// Records the attempt.
    pub async fn refuse(&self, action: &'static str, object: &Value, why: String) -> Failure {
        let recorded = self.record(action, object.clone(), Some(why.clone())).await;
        recorded.err().unwrap_or(Failure(StatusCode::FORBIDDEN, why))
    }

    /// Runs `work` off the async threads.
    pub async fn blocking<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Node) -> Answer<T> + Send + 'static,
    ) -> Answer<T> {
        let node = self.node.clone();
        let done = tokio::task::spawn_blocking(move || work(&node)).await;
        done.map_err(|error| Failure(StatusCode::SERVICE_UNAVAILABLE, error.to_string()))?
    }

    /// As it is recorded, without what DLP finds in it.
    pub fn comment(&self, given: Option<&str>) -> Answer<Option<String>> {
        let Some(text) = given.map(str::trim).filter(|text| !text.is_empty()) else {
            return Ok(None);
        };
        if text.len() > MAX_COMMENT {
            return Err(Failure::bad(format!("a comment is at most {MAX_COMMENT} bytes")));
        }
        Ok(Some(self.node.gateway.redact(text)))
    }

    async fn record(
        &self,
        action: &'static str,
        mut object: Value,
        refused: Option<String>,
    ) -> Answer<Receipt> {
        object
            .as_object_mut()
            .into_iter()
            .for_each(|fields| fields.retain(|_, value| !value.is_null()));
        self.node.space.borrow_if_full(&self.node.gateway.trace);
        let Operator { name: operator, role, via, .. } = self.operator.clone();
        let record =
            OperatorRecord { time: Time::now(), operator, role, via, action, object, refused };
        Ok(self.node.gateway.trace.commit_operation(&record).await?)
    }
}

/// Records a request that has no identity, as the agents' listener does.
pub(super) async fn turn_away(node: &Node, refusal: Refusal) -> Failure {
    let recorded = Refusal::new(refusal.code, format!("on the admin listener: {refusal}"));
    node.gateway.turn_away::<()>(node.gateway.arrive(None), None, recorded).await;
    refusal.into()
}

impl FromRequestParts<Arc<Node>> for Desk {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, node: &Arc<Node>) -> Answer<Self> {
        if head.headers.contains_key(visits::PROOF) {
            return visits::resume(node, &head.headers).await;
        } else if head.headers.contains_key(ORIGIN) {
            // A browser may add a Basic password, or a proxy a token, to another site's request.
            return Err(Failure(
                StatusCode::FORBIDDEN,
                "the admin API is not for other web pages than the console".into(),
            ));
        }
        Self::of(node, &head.headers).await
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequest<S> for Given<T> {
    type Rejection = Failure;

    async fn from_request(request: Request, state: &S) -> Answer<Self> {
        let body = Bytes::from_request(request, state)
            .await
            .map_err(|it| Failure(it.status(), it.body_text()))?;
        let text =
            crate::source::decode(&body).map_err(|_| Failure::bad("the body is not UTF-8"))?;
        let parsed = serde_json::from_str(if text.trim().is_empty() { "{}" } else { &text });
        parsed
            .map(Self)
            .map_err(|error| Failure::bad(format!("the body does not fit this route: {error}")))
    }
}

impl<S: Send + Sync, T: DeserializeOwned> FromRequestParts<S> for Asked<T> {
    type Rejection = Failure;

    async fn from_request_parts(head: &mut Parts, _: &S) -> Answer<Self> {
        Query::try_from_uri(&head.uri)
            .map(|query| Self(query.0))
            .map_err(|it| Failure::bad(it.body_text()))
    }
}

/// A time, or an age such as `7d`.
#[derive(Clone, Copy, serde::Deserialize)]
#[serde(try_from = "String")]
pub(super) struct Moment(pub Time);

impl TryFrom<String> for Moment {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        crate::clock::moment(&text).map(Self)
    }
}

/// The size of a page.
pub(super) fn limit(given: Option<usize>, usual: usize) -> Answer<usize> {
    match given {
        Some(0 | 1001..) => Err(Failure::bad("`limit` is from 1 to 1,000")),
        given => Ok(given.unwrap_or(usual)),
    }
}

/// Lines of JSON: any `progress`, and last a `result` or an `error`. The work goes on if the client leaves.
pub(super) fn in_progress<T: serde::Serialize, F>(work: impl FnOnce(Sender<Value>) -> F) -> Response
where
    F: Future<Output = Result<T, incident::Error>> + Send + 'static,
{
    let (progress, mut lines) = tokio::sync::mpsc::channel(64);
    let work = work(progress.clone());
    tokio::spawn(async move {
        let last = match work.await.map_err(Failure::from) {
            Ok(result) => json!({ "result": result }),
            Err(Failure(status, detail)) => {
                json!({ "error": { "status": status.as_u16(), "detail": detail } })
            }
        };
        progress.send(last).await
    });
    let lines = futures_util::stream::poll_fn(move |context| {
        lines.poll_recv(context).map(|it| it.map(|line| Ok::<_, String>(format!("{line}\n"))))
    });
    let headers = [(CONTENT_TYPE, "application/x-ndjson"), (CACHE_CONTROL, "no-store")];
    (headers, axum::body::Body::from_stream(lines)).into_response()
}

impl Failure {
    pub fn bad(why: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, why.into())
    }

    pub fn absent(why: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, why.into())
    }
}

impl From<Refusal> for Failure {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal.code {
            Code::Unauthenticated => StatusCode::UNAUTHORIZED,
            Code::NotFound => StatusCode::NOT_FOUND,
            Code::IllegalTransition => StatusCode::CONFLICT,
            _ => StatusCode::SERVICE_UNAVAILABLE,
        };
        Self(status, refusal.reason)
    }
}

impl From<crate::state::Error> for Failure {
    fn from(error: crate::state::Error) -> Self {
        Refusal::from(error).into()
    }
}

impl From<incident::Error> for Failure {
    fn from(error: incident::Error) -> Self {
        match error {
            incident::Error::Bad(why) => Self::bad(why),
            incident::Error::Absent(why) => Self::absent(why),
            incident::Error::Failed(why) => Self(StatusCode::SERVICE_UNAVAILABLE, why),
        }
    }
}

/// A name that the config does not have.
impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::bad(problem.brief())
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let Self(status, detail) = self;
        let body = json!({ "title": status.canonical_reason(), "status": status.as_u16(), "detail": detail });
        let mut response = (status, [(CONTENT_TYPE, "application/problem+json")], body.to_string())
            .into_response();
        if status == StatusCode::UNAUTHORIZED {
            response
                .headers_mut()
                .insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer realm=\"aegis-admin\""));
        }
        response
    }
}

pub(super) fn answer(body: impl serde::Serialize) -> Answer {
    Ok(([(CACHE_CONTROL, "no-store"), (X_CONTENT_TYPE_OPTIONS, "nosniff")], axum::Json(body))
        .into_response())
}
