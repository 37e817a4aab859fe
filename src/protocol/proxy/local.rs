//! Tools that run in the agent's own process. Such a call takes the one path, with the agent as its
//! upstream: the reply to its request is the tool's request, and `POST /v1/calls/{id}` is the tool's reply.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::header::CONTENT_TYPE;
use http::{HeaderValue, Method, Request, Response, StatusCode};
use tokio::sync::oneshot;
use tokio::task::JoinHandle;

use super::Proxy;
use crate::call::{Code, Decision, Executed, Name, Refusal};
use crate::gateway::{Exchange, Handled};
use crate::protocol::{Front, Inbound, native};
use crate::sync::lock;
use crate::upstream::{Body, full};

/// For this long after a call's timeout, a result that comes late is told so.
const REMEMBERED: Duration = Duration::from_secs(60);

type Reply = Handled<Response<Body>>;
/// Gets the call's go-ahead, and where its result is to be sent.
pub(super) type Runner = oneshot::Sender<(Reply, oneshot::Sender<Response<Body>>)>;

/// Those that have been let through and have no result yet, by their agent and their id.
#[derive(Debug, Default)]
pub(in crate::protocol) struct Calls(Mutex<HashMap<(Name, String), Running>>);

#[derive(Debug)]
struct Running {
    result: oneshot::Sender<Response<Body>>,
    call: JoinHandle<Option<Reply>>,
    until: Instant,
}

pub(super) async fn begin(proxy: &Proxy, front: &Arc<Front>, inbound: Inbound) -> Reply {
    let (agent, most) = (inbound.caller.agent.clone(), front.config.http.max_connections);
    if inbound.head.method != Method::POST || inbound.head.uri.query().is_some() {
        let reason = "a local tool is called with POST, and its arguments in the body";
        return native::refuse(
            front,
            inbound,
            Refusal::new(Code::MethodNotAllowed, reason),
            "POST",
        )
        .await;
    } else if lock(&front.local_calls.0).keys().filter(|(other, _)| *other == agent).count() >= most
    {
        let reason = format!("{most} local calls of this agent have not reported a result");
        return native::refuse(front, inbound, Refusal::new(Code::Overloaded, reason), "").await;
    }
    let ((runner, go_ahead), name, own) = (oneshot::channel(), proxy.name.clone(), front.clone());
    let call = tokio::spawn(async move {
        Some(own.proxies.get(&name)?.pass(&own, inbound, Some(runner)).await)
    });
    let Ok((mut reply, result)) = go_ahead.await else { return ended(call).await };
    let id = format!("{:032x}", rand::random::<u128>());
    if let (Ok(response), Ok(id)) = (&mut reply.result, HeaderValue::try_from(&id)) {
        response.headers_mut().insert("aegis-call", id);
    }
    let until = Instant::now() + proxy.terms.timeout + REMEMBERED;
    lock(&front.local_calls.0).insert((agent, id), Running { result, call, until });
    reply
}

/// Hands the request to the agent, and waits for the tool's result.
pub(super) async fn run(
    runner: Option<Runner>,
    request: Request<Body>,
    timeout: Duration,
    exchange: &mut Exchange,
) -> Result<Response<Body>, Refusal> {
    let ((head, body), (result, reported)) = (request.into_parts(), oneshot::channel());
    let mut response = Response::new(body);
    response
        .headers_mut()
        .extend(head.headers.get(CONTENT_TYPE).map(|it| (CONTENT_TYPE, it.clone())));
    let (request, record) = (exchange.request(), exchange.receipt().record().map(str::to_owned));
    let (decision, enforced) = (request.verdict.decision, request.enforced);
    let go_ahead = Handled { decision, enforced, record, result: Ok(response) };
    if runner.is_none_or(|runner| runner.send((go_ahead, result)).is_err()) {
        return Err(Refusal::new(Code::Cancelled, "the agent no longer waits for this call"));
    }
    tokio::time::timeout(timeout, reported).await.ok().and_then(Result::ok).ok_or_else(|| {
        let reason = format!("the tool's result was not reported within {timeout:?}");
        Refusal::new(Code::UpstreamTimeout, reason).executed(Executed::Unknown)
    })
}

impl Calls {
    /// `POST /v1/calls/{id}`.
    pub async fn finish(&self, front: &Front, mut inbound: Inbound) -> Reply {
        let taken = async {
            let status = match (&inbound.head.method, inbound.head.uri.query()) {
                (&Method::POST, None | Some("" | "failed=false")) => StatusCode::OK,
                (&Method::POST, Some("failed=true")) => StatusCode::INTERNAL_SERVER_ERROR,
                (&Method::POST, _) => {
                    return Err(Refusal::new(
                        Code::Malformed,
                        "this route's only query is `failed=true`",
                    ));
                }
                _ => return Err(Refusal::new(Code::MethodNotAllowed, "this route takes POST")),
            };
            let headers = &inbound.head.headers;
            let mut result =
                Response::new(full(inbound.body.read_request(headers, &front.config.http).await?));
            *result.status_mut() = status;
            result
                .headers_mut()
                .extend(headers.get(CONTENT_TYPE).map(|it| (CONTENT_TYPE, it.clone())));
            let id = inbound.path.segments.get(1..).unwrap_or_default().join("/");
            let running = lock(&self.0).remove(&(inbound.caller.agent.clone(), id));
            let unknown = "this agent has no such call; it has had its result, or timed out long ago, or the gateway has restarted";
            Ok((
                running.ok_or_else(|| {
                    Refusal::new(Code::UnknownTask, unknown).executed(Executed::Unknown)
                })?,
                result,
            ))
        };
        match taken.await {
            Ok((running, result)) => {
                let _ = running.result.send(result);
                ended(running.call).await
            }
            Err(refusal) => native::refuse(front, inbound, refusal, "POST").await,
        }
    }

    pub fn forget_old(&self) {
        lock(&self.0).retain(|_, running| running.until > Instant::now());
    }
}

async fn ended(call: JoinHandle<Option<Reply>>) -> Reply {
    call.await.ok().flatten().unwrap_or_else(|| {
        let stopped = Refusal::new(Code::Overloaded, "the gateway is stopping");
        Handled::refused(Decision::Deny, None, stopped.executed(Executed::Unknown))
    })
}
