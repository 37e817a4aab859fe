//! What a client sends, read into a call.

use std::sync::Arc;

use bytes::Bytes;
use http::{HeaderMap, Method};
use serde_json::json;

use super::content::{Cutter, Fields, Spans};
use super::message::{self, LONGEST_NAME, Message};
use super::refusal::Addressee;
use super::{Asked, Server, Sort, memory, mirror};
use crate::call::{Action, Call, Code, Item, Mode, Part, Place, Refusal, Resource, Subject, Tool};
use crate::config::{self, ToolConfig};
use crate::gateway::Arrival;
use crate::identity::session_in_baggage;
use crate::json::{Rules, Type, Value};
use crate::protocol::relay::headers;
use crate::protocol::store::Planned;
use crate::protocol::{Front, Inbound};
use crate::session::{Claim, Origin};

/// The methods of a client that carry no data of their own. They are the action `protocol`.
const PROTOCOL: [&str; 20] = [
    "initialize",
    "server/discover",
    "ping",
    "tools/list",
    "prompts/list",
    "resources/list",
    "resources/templates/list",
    "resources/unsubscribe",
    "subscriptions/listen",
    "logging/setLevel",
    "tasks/get",
    "tasks/result",
    "tasks/list",
    "tasks/cancel",
    "tasks/update",
    "notifications/initialized",
    "notifications/cancelled",
    "notifications/progress",
    "notifications/roots/list_changed",
    "notifications/tasks/status",
];

pub(super) struct Passage<'a> {
    pub front: &'a Arc<Front>,
    pub server: &'a Arc<Server>,
    pub inbound: Inbound,
    pub subject: Subject,
    pub session: Option<String>,
    pub addressee: Addressee,
    /// For a response, the id of the server's request that it answers.
    pub answers: Option<String>,
    /// For a request, its id and what is needed to judge the response.
    pub asked: Option<(String, Asked)>,
    /// The message as it was judged, and where each item came from.
    pub judged: Bytes,
    pub spans: Vec<Spans>,
    /// Some of it is in no item.
    pub has_binary: bool,
    /// Any members of a tool call's `params` that MCP does not know, as JSON.
    pub unknown_params: Option<Arc<str>>,
    /// The Aegis session that its `_meta` names.
    pub named_session: Option<String>,
    /// For a call to the memory server. Its items come before those of `spans`.
    pub planned: Option<Box<Planned>>,
}

impl<'a> Passage<'a> {
    pub async fn read(
        front: &'a Arc<Front>,
        server: &'a Arc<Server>,
        mut inbound: Inbound,
    ) -> (Arrival, Call, Self) {
        headers::drop_named_by_connection(&mut inbound.head.headers);
        let subject = Subject {
            caller: inbound.caller.clone(),
            action: Action::Protocol,
            resource: Resource::Upstream(server.name.clone()),
            tool: Tool::named("unknown".into()),
            mode: front.mode(&inbound, server.mode),
        };
        let session = mirror::session(&inbound.head.headers);
        let (addressee, judged, spans) = Default::default();
        let mut passage = Self {
            front,
            server,
            inbound,
            subject,
            session,
            addressee,
            answers: None,
            asked: None,
            judged,
            spans,
            has_binary: false,
            unknown_params: None,
            named_session: None,
            planned: None,
        };
        let (items, flaw) = match passage.items().await {
            Ok(items) => (items, None),
            Err(flaw) => {
                let unread = Part::binary(Place::Body, passage.inbound.body.read_so_far().clone());
                (vec![Item { unscanned: true, ..Item::of(unread) }], Some(flaw))
            }
        };
        if passage.inbound.body.is_broken()
            || flaw.as_ref().is_some_and(|flaw| {
                matches!(flaw.code, Code::UnknownRoute | Code::MethodNotAllowed)
            })
        {
            passage.subject.mode = Mode::Enforce;
        }
        (passage.inbound.arrival, Call { subject: passage.subject.clone(), items, flaw }, passage)
    }

    async fn items(&mut self) -> Result<Vec<Item>, Refusal> {
        let Inbound { head, path, body, .. } = &mut self.inbound;
        if !path.segments.is_empty() || head.uri.query().is_some_and(|query| !query.is_empty()) {
            let reason =
                format!("the MCP endpoint is /{}, with nothing after it", self.server.name);
            return Err(Refusal::new(Code::UnknownRoute, reason));
        }
        headers::refuse_overrides(&head.headers)?;
        let limits = &self.front.config.http;
        self.judged = body.read_request(&head.headers, limits).await?;
        match head.method {
            Method::POST => {}
            Method::GET | Method::DELETE if self.judged.is_empty() => {
                self.subject.tool = Tool::named(head.method.as_str().into());
                return self.check_session().await.map(|()| Vec::new());
            }
            _ => {
                return Err(Refusal::new(
                    Code::MethodNotAllowed,
                    "an MCP endpoint takes POST, and GET and DELETE without a body",
                ));
            }
        }
        let message = Message::parse(self.judged.clone(), Rules::strict(limits.max_json_depth))?;
        let id = message.id().filter(|_| message.method().is_some());
        self.addressee.id = id.map(|id| id.raw().to_owned());
        self.addressee.modern = message.is_modern();
        message.check()?;
        mirror::check(&head.headers, &message)?;
        self.adopt_context(&message);
        self.check_session().await?;
        let message = self.resume(message).await?;
        let (id, method) = (message.id(), message.method());

        let policies = self.front.gateway.policies.load_full();
        let unknown = || Refusal::new(Code::UnknownRoute, "the policies know no such upstream");
        let upstream = policies.server(&self.server.name).ok_or_else(unknown)?;
        let Some(method) = method else { return self.read_answer(&message, upstream) };
        if policies.asks_for_approvals() {
            self.heed_cancellation(&message, &method);
        }
        if self.server.is_store && !PROTOCOL.contains(&&*method) && method != "resources/subscribe"
        {
            return self.read_stored(&message, &method);
        }
        let asked = self.classify(&message, &method, upstream).await;
        let declared =
            upstream.tools.get(&self.subject.tool.judged).filter(|_| method == "tools/call");
        self.asked = id.map(message::key).zip(asked.as_ref().ok().cloned());
        asked?;
        let mut items = match (&*method, &self.subject.action) {
            ("tools/call", _) => vec![self.cut(Cutter::whole(
                &message,
                Fields::In("arguments"),
                &["name", "inputResponses"],
            )?)],
            (_, Action::Protocol) => {
                vec![self.cut(Cutter::whole(&message, Fields::None, &["inputResponses"])?)]
            }
            _ => vec![self.cut(Cutter::whole(&message, Fields::All, &["inputResponses"])?)],
        };
        if let Some((tool, item)) = declared.or(upstream.methods.get(&*method)).zip(items.first()) {
            check_arguments(
                tool,
                item,
                message.at(&["params", "arguments"]).filter(|_| declared.is_some()),
            )?;
        }
        // The retry of a call of several rounds carries the answers to the server's questions.
        let answers = message.at(&["params", "inputResponses"]);
        if answers.is_some_and(|answers| {
            answers.members().nth(64).is_some()
                || !matches!(answers.ty(), Type::Object | Type::Null)
        }) {
            return Err(Refusal::new(
                Code::InvalidArguments,
                "`inputResponses` must be an object of at most 64 answers",
            ));
        }
        for (_, answer) in answers.into_iter().flat_map(Value::members) {
            let mut cutter = Cutter::new(&message);
            let (action, tool, fields) = answer_action(answer, upstream)?;
            cutter.value(answer, fields)?;
            items.push(Item { judged_as: Some((action, tool)), ..self.cut(cutter.finish()) });
        }
        Ok(items)
    }

    fn read_stored(&mut self, message: &Message, method: &str) -> Result<Vec<Item>, Refusal> {
        self.addressee.wants_tool_result = method == "tools/call";
        if message.id().is_none() {
            return Err(Refusal::new(
                Code::Malformed,
                "a call to a memory server needs an `id`, or its outcome could not be known",
            ));
        }
        let planned = Planned::new(&self.server.name, memory::plan(message, method)?);
        let mut items = planned.items(message.raw(), &mut self.subject, &self.front.gateway)?;
        let rest = Cutter::whole(message, Fields::None, &["name", "arguments", "uri"])?;
        if !rest.0.parts.is_empty() {
            items.push(self.cut(rest));
        }
        let sort = if self.addressee.wants_tool_result { Sort::ToolResult } else { Sort::Data };
        self.asked = message
            .id()
            .map(|id| (message::key(id), Asked { origin: self.subject.tool.clone().into(), sort }));
        self.unknown_params = Some(
            json!({ "method": method, "name": message.text(&["params", "name"]) })
                .to_string()
                .into(),
        );
        self.planned = Some(planned.into());
        Ok(items)
    }

    /// Names the action, and sees that the request may be made of this upstream at all.
    async fn classify(
        &mut self,
        message: &Message,
        method: &str,
        upstream: &config::Upstream,
    ) -> Result<Asked, Refusal> {
        let any_action = || Action::Tool(format!("{}.*", self.server.name).into());
        let sort = if method == "tools/call" {
            let sort = if message.at(&["params", "task"]).is_some() {
                Sort::Data
            } else {
                Sort::ToolResult
            };
            self.addressee.wants_tool_result = sort == Sort::ToolResult;
            self.subject.action = any_action();
            self.unknown_params = unknown_params(message);
            self.classify_tool(message, upstream).await?;
            sort
        } else if let Some((name, declared)) = upstream.methods.get_key_value(method) {
            (self.subject.action, self.subject.tool) =
                (Action::Tool(declared.action.clone()), Tool::named(name.clone()));
            Sort::Data
        } else if PROTOCOL.contains(&method) || self.server.is_store {
            self.subject.tool = Tool::named(method.into());
            return self.classify_protocol(message, method).await;
        } else {
            (self.subject.action, self.subject.tool) =
                (any_action(), Tool { judged: method.into(), recorded: "other".into() });
            if upstream.closed {
                return Err(Refusal::new(
                    Code::UnknownMethod,
                    "the gateway does not know this method, and the upstream is closed",
                ));
            }
            Sort::Data
        };
        Ok(Asked { origin: self.subject.tool.clone().into(), sort })
    }

    async fn classify_tool(
        &mut self,
        message: &Message,
        upstream: &config::Upstream,
    ) -> Result<(), Refusal> {
        let name = (message.text(&["params", "name"]).filter(|name| name.len() <= LONGEST_NAME))
            .ok_or_else(|| {
                Refusal::new(Code::InvalidArguments, "`name` must be a string of at most 256 bytes")
            })?;
        let Some((name, tool)) = upstream.tools.get_key_value(&*name) else {
            self.subject.tool = self.server.watch.undeclared(&name);
            let reason = match upstream.pinned {
                true => {
                    "this tool is not pinned; if it is new, it is refused until an operator runs `aegis policy pull`"
                }
                false => "the config declares no such tool",
            };
            return if upstream.closed {
                Err(Refusal::new(Code::UnknownTool, reason))
            } else {
                Ok(())
            };
        };
        (self.subject.action, self.subject.tool) =
            (Action::Tool(tool.action.clone()), Tool::named(name.clone()));
        let Some(pin) = &tool.pin else { return Ok(()) };
        let headers = self.conversation();
        self.server.check_pin(self.front, &self.subject, headers, message, pin).await
    }

    async fn classify_protocol(
        &mut self,
        message: &Message,
        method: &str,
    ) -> Result<Asked, Refusal> {
        let (origin, sort) = match method {
            "tools/list" => (
                self.subject.tool.clone().into(),
                Sort::Tools { first_page: message.text(&["params", "cursor"]).is_none() },
            ),
            "tasks/result" if message.is_modern() => {
                return Err(Refusal::new(
                    Code::UnknownMethod,
                    "this revision has no `tasks/result`; use `tasks/get`",
                ));
            }
            "tasks/get" | "tasks/result" | "tasks/cancel" | "tasks/update" => {
                let id = message.text(&["params", "taskId"]).unwrap_or_default();
                let origin = self.find_own("task", &id).await?.ok_or_else(super::no_such_task)?;
                (origin, if method == "tasks/result" { Sort::ToolResult } else { Sort::Data })
            }
            _ => (self.subject.tool.clone().into(), Sort::Protocol),
        };
        self.addressee.wants_tool_result = sort == Sort::ToolResult;
        Ok(Asked { origin, sort })
    }

    /// A client's response to the server's request.
    fn read_answer(
        &mut self,
        message: &Message,
        upstream: &config::Upstream,
    ) -> Result<Vec<Item>, Refusal> {
        let fields;
        (self.subject.action, self.subject.tool, fields) =
            answer_action(message.at(&["result"]).unwrap_or(message.root()), upstream)?;
        // An error cannot be answered with an error, or a refusal would never end.
        self.answers = message.at(&["result"]).and(message.id()).map(|id| id.raw().to_owned());
        Ok(vec![self.cut(Cutter::whole(message, fields, &[])?)])
    }

    fn cut(&mut self, (item, spans): (Item, Spans)) -> Item {
        self.spans.push(spans);
        self.has_binary |= item.unscanned;
        item
    }

    /// Takes the trace context and the session from `_meta`, where the headers have none.
    fn adopt_context(&mut self, message: &Message) {
        let meta = |key| message.text(&["params", "_meta", key]);
        if let Some(traceparent) =
            meta("traceparent").filter(|_| !self.inbound.head.headers.contains_key("traceparent"))
        {
            self.inbound.arrival.link = self.front.gateway.arrive(Some(&traceparent)).link;
        }
        self.named_session = meta("baggage").and_then(|baggage| session_in_baggage(&baggage));
        if let Some(caller) = meta("baggage")
            .and_then(|baggage| self.front.identity.with_baggage(&self.subject.caller, &baggage))
        {
            self.subject.caller = caller.into();
        }
    }

    async fn check_session(&mut self) -> Result<(), Refusal> {
        let Some(id) = self.session.clone() else { return Ok(()) };
        let unknown = || {
            Refusal::new(
                Code::UnknownSession,
                "this agent has no such MCP session; start a new one",
            )
        };
        self.find_own("session", &id).await?.map(drop).ok_or_else(unknown)
    }

    /// Looks up a session or a task. Shadow mode passes on one that is unknown, but that it is
    /// another agent's is a matter of identity, and is enforced.
    async fn find_own(&mut self, sort: &'static str, id: &str) -> Result<Option<Origin>, Refusal> {
        let (claims, caller) = (&self.front.claims, self.subject.caller.clone());
        let own = self.server.claim(sort, &caller, id);
        let found = claims.find(own).await?;
        for agent in self.front.config.agents.keys().filter(|_| found.is_none()) {
            if self.subject.mode == Mode::Shadow
                && claims.find(Claim { agent, ..own }).await?.is_some()
            {
                self.subject.mode = Mode::Enforce;
            }
        }
        Ok(found)
    }

    /// The headers that put a further message in the same conversation.
    pub fn conversation(&self) -> HeaderMap {
        let headers = &self.inbound.head.headers;
        [mirror::SESSION, mirror::VERSION]
            .into_iter()
            .filter_map(|name| Some((name.clone(), headers.get(name)?.clone())))
            .collect()
    }
}

/// The action that an answer belongs to. It does not say, so its shape has to.
fn answer_action(
    answer: Value<'_>,
    upstream: &config::Upstream,
) -> Result<(Action, Tool, Fields), Refusal> {
    let has = |key| answer.get(key).is_some();
    let (method, fields) = match (has("action"), has("role") || has("model"), has("content")) {
        (true, true, _) => {
            return Err(Refusal::new(
                Code::Ambiguous,
                "this answers both an elicitation and a sampling request",
            ));
        }
        (true, false, _) => ("elicitation/create", Fields::In("content")),
        (false, true, _) | (false, _, true) => ("sampling/createMessage", Fields::All),
        (false, false, false) => ("response", Fields::None),
    };
    let action = upstream
        .methods
        .get(method)
        .map_or(Action::Protocol, |declared| Action::Tool(declared.action.clone()));
    Ok((action, Tool::named(method.into()), fields))
}

fn unknown_params(message: &Message) -> Option<Arc<str>> {
    const KNOWN: [&str; 6] =
        ["name", "arguments", "_meta", "task", "inputResponses", "requestState"];
    let members = message.at(&["params"])?.members();
    let unknown = members.filter(|(key, _)| !KNOWN.contains(&&*key.as_str().unwrap_or_default()));
    let unknown: Vec<_> =
        unknown.map(|(key, value)| [key.raw(), ":", value.raw()].concat()).collect();
    (!unknown.is_empty()).then(|| format!("{{{}}}", unknown.join(",")).into())
}

fn check_arguments(
    tool: &ToolConfig,
    item: &Item,
    arguments: Option<Value<'_>>,
) -> Result<(), Refusal> {
    let invalid = |reason| Refusal::new(Code::InvalidArguments, reason);
    let arguments = arguments.map(Value::raw).filter(|raw| *raw != "null").unwrap_or("{}");
    if !arguments.starts_with('{') {
        return Err(invalid("`arguments` must be an object".to_owned()));
    }
    tool.input.refuse_ambiguity(item).map_err(|refusal| invalid(refusal.reason))
}
