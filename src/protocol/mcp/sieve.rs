//! What a server sends: results, notifications and its own requests, on whichever stream.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Response};

use super::content::{Cutter, Fields, Spans};
use super::message::{self, Edit, Message, keep_only};
use super::refusal::Addressee;
use super::{Asked, Server, Sort, memory};
use crate::call::{Action, Code, Item, Mode, Refusal, Tool};
use crate::gateway::Exchange;
use crate::json::{Rules, Scaled, Value};
use crate::protocol::Front;
use crate::protocol::media::Media;
use crate::protocol::relay::frames::{event_data, event_fields, write_event};
use crate::protocol::relay::{Plain, Sieve};
use crate::upstream::Body;

/// What a server may ask of a client that is an action.
const QUESTIONS: [&str; 2] = ["sampling/createMessage", "elicitation/create"];
/// The other methods of a server.
const METHODS: [&str; 17] = [
    "ping",
    "roots/list",
    "tasks/get",
    "tasks/result",
    "tasks/list",
    "tasks/cancel",
    "notifications/cancelled",
    "notifications/progress",
    "notifications/message",
    "notifications/resources/updated",
    "notifications/resources/list_changed",
    "notifications/tools/list_changed",
    "notifications/prompts/list_changed",
    "notifications/elicitation/complete",
    "notifications/subscriptions/acknowledged",
    "notifications/tasks/status",
    "notifications/tasks",
];
/// How long a client may keep what policies have shaped, since policies change.
const LONGEST_TTL_MS: i128 = 60_000;

pub(super) struct Returns {
    front: Arc<Front>,
    server: Arc<Server>,
    session: Option<String>,
    conversation: HeaderMap,
    /// The request that this stream answers, until it has.
    asked: Option<(String, Asked)>,
    addressee: Addressee,
    succeeded: bool,
    /// An event had an id, so the client can fetch the rest on another stream.
    resumable: bool,
}

impl Returns {
    pub fn new(
        front: &Arc<Front>,
        server: &Arc<Server>,
        response: &Response<Body>,
        session: Option<String>,
        conversation: HeaderMap,
        asked: Option<(String, Asked)>,
        addressee: Addressee,
    ) -> Self {
        let (front, server, succeeded) =
            (front.clone(), server.clone(), response.status().is_success());
        Self { front, server, session, conversation, asked, addressee, succeeded, resumable: false }
    }

    /// Gives what takes the message's place. Nothing at all drops it.
    async fn message(
        &mut self,
        mut message: Message,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>, Refusal> {
        let id = message.id().map(|id| id.raw().to_owned());
        let Some(method) = message.method().map(|method| method.into_owned()) else {
            let was_open = self.asked.is_some();
            let asked = self.answered(&message, exchange);
            let wants_tool_result =
                asked.first().is_some_and(|asked| asked.sort == Sort::ToolResult);
            let judged = self.response(&mut message, &asked, exchange).await;
            if was_open && self.asked.is_none() {
                if message.text(&["result", "resultType"]).as_deref() == Some("input_required") {
                    exchange.needs_input();
                }
                exchange.settle(true);
            }
            return Ok(match judged {
                Ok(changed) => changed.then(|| message.raw().clone()),
                Err(refusal) => {
                    let (refusal, addressee) = (
                        exchange.fail(refusal),
                        Addressee { id, wants_tool_result, modern: false },
                    );
                    Some(addressee.message(&refusal, Some(exchange.receipt().id())).into())
                }
            });
        };
        let refusal = match self.initiative(&mut message, &method, exchange).await {
            Ok(changed) => return Ok(changed.then(|| message.raw().clone())),
            Err(refusal) => refusal,
        };
        // The client never sees the request, so the server gets its answer from us.
        if id.is_some() && self.holds(exchange) {
            let error = Addressee { id, ..Addressee::default() }.message(&refusal, None);
            tokio::spawn(self.server.call_own(
                &self.front,
                exchange.subject().caller.clone(),
                self.conversation.clone(),
                error,
            ));
        }
        Ok(Some(Bytes::new()))
    }

    /// The requests that a response may be to.
    fn answered(&mut self, response: &Message, exchange: &Exchange) -> Vec<Asked> {
        let (id, caller) = (response.id().map(message::key), &exchange.subject().caller);
        let own = self.asked.take_if(|(own, _)| id.as_ref().is_none_or(|id| id == own));
        let (Some((id, own)), session) = (own, self.session.as_deref()) else {
            return self.server.recall(caller, self.session.as_deref(), &id.unwrap_or_default());
        };
        // In a session, a server finds the stream by the id, so this may be an earlier request's.
        let Some(session) = session else { return vec![own] };
        let others = self
            .server
            .recall(caller, Some(session), &id)
            .into_iter()
            .filter(|other| *other != own);
        let all = std::iter::once(own.clone()).chain(others).collect();
        if !self.resumable {
            self.server.settle(caller, session, &id);
        }
        all
    }

    async fn response(
        &self,
        message: &mut Message,
        asked: &[Asked],
        exchange: &mut Exchange,
    ) -> Result<bool, Refusal> {
        let is_result = message.at(&["result"]).is_some();
        if asked.is_empty() && is_result && exchange.filters() {
            return Err(Refusal::new(
                Code::UpstreamFailed,
                "the gateway does not know which call this result is for",
            ));
        }
        let unknown = [Asked {
            origin: exchange.subject().tool.clone().into(),
            sort: Sort::Tools { first_page: false },
        }];
        let asked = if asked.is_empty() { &unknown } else { asked };
        let listing = asked.iter().find_map(|asked| {
            if let Sort::Tools { first_page } = asked.sort { Some(first_page) } else { None }
        });
        let listing = listing.filter(|_| message.at(&["result", "tools"]).is_some());

        let mut edits = Vec::from_iter(listing.and_then(|first_page| {
            self.server.filter_tools(message, first_page, self.session.as_deref(), exchange)
        }));
        edits.extend(exchange.unless_shadow(self.own_tasks(message, asked, exchange).await)?);
        let opened: Vec<_> =
            asked.iter().flat_map(|asked| asked.origin.opened.iter().cloned()).collect();
        exchange.expect_back(&opened).await?;
        let mut changed = message.apply(edits)? | questions(message, "result", exchange).await?;
        let mut left: &[&str] = if listing.is_some() { &["tools"] } else { &[] };
        let mut has_items = false;
        if self.server.is_store {
            match Box::pin(memory::govern(&self.server, message, &self.front.gateway, exchange))
                .await?
            {
                Some(edits) => {
                    (changed, left, has_items) =
                        (message.apply(edits)? | changed, &memory::HOLDERS, true)
                }
                None => memory::refuse_other(message, exchange)?,
            }
        }
        for Asked { origin, sort } in asked {
            let (item, spans) = Cutter::whole(message, Fields::In("structuredContent"), left)?;
            if !item.parts.is_empty()
                || (matches!(sort, Sort::ToolResult | Sort::Data) && !has_items)
            {
                let tool = origin.tool.clone();
                changed |=
                    message.apply(judge(exchange, Action::Receive, tool, (item, spans)).await?)?;
            }
        }
        if changed || listing.is_some() {
            changed |= message.apply(keep_private(message))?;
        }
        Ok(changed)
    }

    /// Notes a task that a call has started, and leaves only the agent's own in a list of them.
    async fn own_tasks(
        &self,
        message: &Message,
        asked: &[Asked],
        exchange: &Exchange,
    ) -> Result<Option<Edit>, Refusal> {
        let (claims, caller) = (&self.front.claims, &exchange.subject().caller);
        let modern = message
            .text(&["result", "taskId"])
            .filter(|_| message.text(&["result", "resultType"]).as_deref() == Some("task"));
        if let Some((id, asked)) =
            modern.or_else(|| message.text(&["result", "task", "taskId"])).zip(asked.first())
        {
            claims
                .grant(
                    self.server.claim("task", caller, &id),
                    asked.origin.clone(),
                    exchange.receipt(),
                )
                .await?;
        }
        let Some(tasks) = message
            .at(&["result", "tasks"])
            .filter(|_| asked.iter().any(|asked| &*asked.origin.tool.judged == "tasks/list"))
        else {
            return Ok(None);
        };
        let mut kept = Vec::new();
        for task in tasks.elements() {
            let id = task.get("taskId").and_then(Value::as_str).unwrap_or_default();
            kept.extend(claims.find(self.server.claim("task", caller, &id)).await?.map(|_| task));
        }
        Ok(keep_only(tasks, &kept))
    }

    /// A request or a notification of the server's.
    async fn initiative(
        &self,
        message: &mut Message,
        method: &str,
        exchange: &mut Exchange,
    ) -> Result<bool, Refusal> {
        let mut changed = false;
        if let Some(params) = message
            .at(&["params"])
            .or(message.at(&["method"]))
            .filter(|_| message.id().is_some() || QUESTIONS.contains(&method))
        {
            let edits = question(message, method, params, exchange).await?;
            changed = message.apply(edits)?;
        }
        if method == "notifications/tools/list_changed" {
            self.server.watch.doubt();
        }
        let tool = match (&self.asked, message.text(&["params", "taskId"])) {
            (_, Some(id)) if method.starts_with("notifications/tasks") => {
                let found = self
                    .front
                    .claims
                    .find(self.server.claim("task", &exchange.subject().caller, &id))
                    .await?;
                let origin = found.ok_or_else(super::no_such_task)?;
                exchange.expect_back(&origin.opened).await?;
                origin.tool
            }
            (Some((_, asked)), _) if message.id().is_none() && asked.sort != Sort::Protocol => {
                asked.origin.tool.clone()
            }
            _ => method_as_tool(method),
        };
        changed |= questions(message, "params", exchange).await?;
        let (item, spans) = Cutter::whole(message, Fields::In("structuredContent"), &[])?;
        Ok((!item.parts.is_empty()
            && message.apply(judge(exchange, Action::Receive, tool, (item, spans)).await?)?)
            || changed)
    }
}

impl Sieve for Returns {
    fn holds(&self, exchange: &Exchange) -> bool {
        exchange.subject().mode == Mode::Enforce
    }

    fn is_strict(&self) -> bool {
        true
    }

    async fn sift(
        &mut self,
        piece: Bytes,
        media: Media,
        exchange: &mut Exchange,
    ) -> Result<Option<Bytes>, Refusal> {
        let is_event = media == Media::Events;
        if is_event {
            exchange.renew_policies();
            if !self.resumable && event_fields(&piece).any(|field| field.starts_with(b"id:")) {
                self.resumable = true;
                if let Some((id, asked)) = &self.asked {
                    self.server.remember(
                        &exchange.subject().caller,
                        self.session.as_deref(),
                        id,
                        asked,
                    )?;
                }
            }
        }
        let data = if is_event { event_data(&piece) } else { piece.clone() };
        if data.trim_ascii().is_empty() {
            return Ok(None);
        }
        let parsed = Message::parse(data, Rules::strict(self.front.config.http.max_json_depth));
        let message = match parsed.and_then(|message| message.check().map(|()| message)) {
            Ok(message) => message,
            Err(_) if !self.succeeded => {
                return Box::pin(Plain::for_one_piece(&self.front).sift(piece, media, exchange))
                    .await;
            }
            Err(_)
                if is_event && event_fields(&piece).any(|field| field.ends_with(b"endpoint")) =>
            {
                return Err(Refusal::new(
                    Code::UpstreamFailed,
                    "the server speaks the HTTP+SSE transport of 2024-11-05, which is not supported",
                ));
            }
            Err(cause) => {
                let refusal = Refusal::new(
                    Code::UpstreamFailed,
                    format!("the server's message is not valid JSON-RPC: {cause}"),
                );
                // Where no request waits, one bad event need not end the stream.
                return if is_event && self.asked.is_none() && self.holds(exchange) {
                    exchange.fail(refusal);
                    Ok(Some(Bytes::new()))
                } else {
                    Err(refusal)
                };
            }
        };
        let changed = self.message(message, exchange).await?;
        Ok(changed.map(|data| {
            if is_event && !data.is_empty() {
                write_event(&piece, &data, std::iter::empty())
            } else {
                data
            }
        }))
    }

    async fn finish(&mut self, _: &mut Exchange) -> Result<Bytes, Refusal> {
        match &self.asked {
            Some(_) if !self.resumable => Err(Refusal::new(
                Code::UpstreamFailed,
                "the server ended the stream without an answer",
            )),
            _ => Ok(Bytes::new()),
        }
    }

    fn farewell(&self, refusal: &Refusal) -> Option<String> {
        // A stream that has had its answer only needs to end.
        let answered = self.addressee.id.is_some() && self.asked.is_none();
        Some(if answered {
            ":\n\n".into()
        } else {
            format!("event: message\ndata: {}\n\n", self.addressee.message(refusal, None))
        })
    }
}

async fn judge(
    exchange: &mut Exchange,
    action: Action,
    tool: Tool,
    (item, spans): (Item, Spans),
) -> Result<Vec<Edit>, Refusal> {
    Ok(exchange
        .judge(action, tool, item)
        .await?
        .map(|sanitized| spans.edits(&sanitized))
        .unwrap_or_default())
}

/// Judges the questions in a result that needs input, or in a task's status.
async fn questions(
    message: &mut Message,
    holder: &str,
    exchange: &mut Exchange,
) -> Result<bool, Refusal> {
    let mut edits = Vec::new();
    let requests: Vec<_> =
        message.at(&[holder, "inputRequests"]).into_iter().flat_map(Value::members).collect();
    for (_, request) in requests {
        let method = request.get("method").and_then(Value::as_str).unwrap_or_default();
        edits.extend(
            question(message, &method, request.get("params").unwrap_or(request), exchange).await?,
        );
    }
    message.apply(edits)
}

/// Judges a request of the server's as its action, if it is one.
async fn question(
    message: &Message,
    method: &str,
    params: Value<'_>,
    exchange: &mut Exchange,
) -> Result<Vec<Edit>, Refusal> {
    if METHODS.contains(&method) {
        return Ok(Vec::new());
    }
    // On a closed upstream `NAME.*` is no action, so nothing permits a method that we don't know.
    let action = format!(
        "{}.{}",
        exchange.subject().resource.name(),
        if QUESTIONS.contains(&method) { method } else { "*" }
    );
    let mut cutter = Cutter::new(message);
    cutter.value(params, Fields::All)?;
    judge(exchange, Action::Tool(action.into()), method_as_tool(method), cutter.finish()).await
}

fn method_as_tool(method: &str) -> Tool {
    let known = METHODS.contains(&method) || QUESTIONS.contains(&method);
    Tool { judged: method.into(), recorded: if known { method } else { "other" }.into() }
}

/// What one agent is shown must not be cached for another.
fn keep_private(message: &Message) -> Vec<Edit> {
    let scope = message.at(&["result", "cacheScope"]).filter(|scope| scope.raw() != r#""private""#);
    let ttl = message
        .at(&["result", "ttlMs"])
        .filter(|ttl| Scaled::parse(ttl.raw(), 0).is_some_and(|ttl| ttl.ceil > LONGEST_TTL_MS));
    let scope = scope.map(|scope| (scope.span(), r#""private""#.into()));
    scope
        .into_iter()
        .chain(ttl.map(|ttl| (ttl.span(), LONGEST_TTL_MS.to_string().into())))
        .collect()
}
