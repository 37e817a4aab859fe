//! The MCP memory server: its tools are reads, writes and deletes of the items in its graph.

use std::borrow::Cow;
use std::sync::Arc;

use bytes::Bytes;
use http::header::{ACCEPT, ACCEPT_ENCODING, CONTENT_TYPE};
use http::{HeaderMap, HeaderValue, Method, Request, Response};
use serde_json::{Value as Json, json};

use super::message::{Edit, Message};
use super::tools::OWN_ID;
use super::{Messages, Server, mirror};
use crate::call::{Action, Caller, Code, Executed, Mode, Refusal, Resource};
use crate::config::{Store, StoreKind};
use crate::gateway::{Exchange, Gateway};
use crate::json::{Document, Rules};
use crate::protocol::store::{Answered, Line, MAX_REPLY, Planned, Reading, whole};
use crate::stores::{self, Collection, Form, Plan, adapter};
use crate::trace::Receipt;
use crate::upstream::{Body, full};

/// Where a result has the graph.
pub(super) const HOLDERS: [&str; 3] = ["content", "structuredContent", "contents"];

/// A way to send the server messages of the gateway's own.
pub struct Conversation<'a> {
    server: &'a Server,
    caller: &'a Caller,
    headers: HeaderMap,
    /// What a revision without sessions wants in each request.
    meta: Option<Json>,
}

/// The plan of a request that is no `protocol`. The server has one resource, under any spelling.
pub(super) fn plan(message: &Message, method: &str) -> Result<Plan, Refusal> {
    match method {
        "resources/read" => of_tool("read_graph", None),
        "tools/call" if message.at(&["params", "task"]).is_none() => of_tool(
            &message.text(&["params", "name"]).unwrap_or_default(),
            message.at(&["params", "arguments"]),
        ),
        _ => Err(Refusal::new(
            Code::UnknownMethod,
            "a memory server takes only its tools and its resource, and no tasks",
        )),
    }
}

fn of_tool(name: &str, body: Option<crate::json::Value<'_>>) -> Result<Plan, Refusal> {
    adapter(StoreKind::McpMemory).plan(&stores::Request {
        method: name,
        steps: &[],
        query: "",
        body,
    })
}

/// Whether the agent could ever use this tool.
pub(super) fn is_callable(server: &Server, tool: &str, exchange: &Exchange) -> bool {
    let graph = Resource::Memory(format!("{}/{}", server.name, Store::GRAPH).into());
    of_tool(tool, None).is_ok_and(|plan| exchange.could_allow_on(plan.action, graph))
}

/// Judges the graph in a result, whichever request it answers. `None` if it has none.
pub(super) async fn govern(
    server: &Server,
    message: &Message,
    gateway: &Gateway,
    exchange: &mut Exchange,
) -> Result<Option<Vec<Edit>>, Refusal> {
    let Some(graph) = graph_in(message) else { return Ok(None) };
    let collection = Collection { name: Some(Store::GRAPH.into()), ..Collection::default() };
    let reading =
        Reading { upstream: server.name.clone(), collection, form: Form::List, is_partial: false };
    let graph = reading.govern(graph.clone(), gateway, exchange).await?.unwrap_or(graph);
    // The result says it twice, and both must say only what was judged.
    let text =
        serde_json::to_string_pretty(&serde_json::from_slice::<Json>(&graph).unwrap_or_default())
            .unwrap_or_default();
    let uri = message
        .at(&["result", "contents"])
        .and_then(|all| all.elements().next()?.get("uri")?.as_str());
    let each = HOLDERS.iter().filter_map(|name| {
        let value = match *name {
            "content" => json!([{ "type": "text", "text": text }]).to_string().into(),
            "contents" => json!([{ "uri": uri, "mimeType": "application/json", "text": text }])
                .to_string()
                .into(),
            _ => graph.clone(),
        };
        Some((message.at(&["result", name])?.span(), value))
    });
    Ok(Some(each.collect()))
}

fn graph_in(message: &Message) -> Option<Bytes> {
    let text = |name| message.at(&["result", name])?.elements().next()?.get("text")?.as_str();
    let structured = message.at(&["result", "structuredContent"]).map(|graph| graph.raw().into());
    let is_graph = |json: &Cow<'_, str>| {
        Document::parse(&**json, Rules::strict(8)).is_ok_and(|it| {
            ["entities", "relations"].iter().all(|name| it.root().get(name).is_some())
        })
    };
    [structured, text("content"), text("contents")]
        .into_iter()
        .flatten()
        .find(is_graph)
        .map(|json| json.into_owned().into())
}

impl<'a> Conversation<'a> {
    /// That in which `request` came. `headers` put a message in it.
    pub(super) fn of(
        server: &'a Server,
        caller: &'a Caller,
        headers: HeaderMap,
        request: &Message,
    ) -> Self {
        Self { server, caller, headers, meta: request.own_meta() }
    }

    pub(in crate::protocol) async fn open(
        server: &'a Server,
        caller: &'a Caller,
        receipt: &Receipt,
    ) -> Result<Self, Refusal> {
        let mut opened = Self { server, caller, headers: HeaderMap::new(), meta: None };
        let client = json!({ "name": "aegis", "version": env!("CARGO_PKG_VERSION") });
        let params =
            json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client });
        let response = opened.send(&json!({ "jsonrpc": "2.0", "id": OWN_ID, "method": "initialize", "params": params }), receipt).await?;
        opened.headers.extend(
            response.headers().get(mirror::SESSION).map(|id| (mirror::SESSION, id.clone())),
        );
        let answer = Messages::new(response, MAX_REPLY).answer(OWN_ID).await.unwrap_or_default();
        let version = answer
            .pointer("/result/protocolVersion")
            .and_then(|it| it.as_str()?.parse::<HeaderValue>().ok());
        opened.headers.insert(mirror::VERSION, version.ok_or_else(|| unanswered("`initialize`"))?);
        opened
            .send(&json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }), receipt)
            .await?;
        Ok(opened)
    }

    /// Gives the graph, if the tool is `read_graph`. Within an agent's conversation it is no other.
    pub(in crate::protocol) async fn call(
        &self,
        tool: &str,
        arguments: &str,
        receipt: &Receipt,
    ) -> Result<Bytes, Refusal> {
        let arguments: Json = serde_json::from_str(arguments).unwrap_or_default();
        let mut params = json!({ "name": tool, "arguments": arguments });
        params
            .as_object_mut()
            .zip(self.meta.clone())
            .map(|(params, meta)| params.insert("_meta".into(), meta));
        let id = format!("{OWN_ID}{:x}", rand::random::<u64>());
        let response = self
            .send(
                &json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": params }),
                receipt,
            )
            .await?;
        if response.status() == 404 && self.headers.contains_key(mirror::SESSION) {
            return Err(super::session_ended());
        }
        let answer = tokio::time::timeout(self.server.terms.timeout, answer_in(response)).await;
        let result = answer.ok().flatten().filter(succeeded).and_then(|answer| match tool {
            "read_graph" => graph_in(&answer),
            _ => Some(Bytes::new()),
        });
        result.ok_or_else(|| unanswered(&format!("`{tool}` with a result")))
    }

    async fn send(&self, message: &Json, receipt: &Receipt) -> Result<Response<Body>, Refusal> {
        let mut request = Request::new(full(message.to_string()));
        (*request.method_mut(), *request.headers_mut()) = (Method::POST, self.headers.clone());
        let modern = self
            .meta
            .iter()
            .flat_map(|_| [(mirror::METHOD, "tools/call"), (mirror::NAME, "read_graph")]);
        let usual =
            [(CONTENT_TYPE, "application/json"), (ACCEPT, "application/json, text/event-stream")];
        request.headers_mut().extend(
            modern.chain(usual).map(|(name, value)| (name, HeaderValue::from_static(value))),
        );
        self.server.send(request, self.caller, receipt).await
    }

    /// Sends a request of the agent's. The server loses writes that overlap, and a read could meet
    /// its file half written, so a write has the server to itself until all of its answer has come.
    pub(super) async fn pass(
        self,
        planned: &Planned,
        mut request: Request<Body>,
        gateway: &Arc<Gateway>,
        exchange: &mut Exchange,
    ) -> Result<Response<Body>, Refusal> {
        let (server, caller, receipt) = (self.server, self.caller, exchange.shared_receipt());
        let line = Line::Mcp(self);
        let pending = planned.begin(&line, gateway, exchange).await.map_err(Refusal::from);
        let pending = exchange.unless_shadow(pending)?;
        let _gate = match pending {
            // Even a write of nothing has the server save its file.
            None => {
                let items = (planned.plan.action == Action::Read).then(Default::default);
                let gate = gateway.register.enter(&server.name, items).await;
                exchange.unless_shadow(gate.map(Some).map_err(Refusal::from))?
            }
            Some(_) => None,
        };
        if planned.plan.action == Action::Read {
            return server.send(request, caller, &receipt).await;
        }
        request.headers_mut().insert(ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        let cut_off = unanswered("the call").executed(Executed::Unknown);
        let sent = match server.send(request, caller, &receipt).await {
            Ok(response) => {
                whole(response, server.terms.timeout).await.ok_or_else(|| cut_off.clone())
            }
            Err(refusal) => Err(refusal),
        };
        let answered = match &sent {
            Err(refusal) => Answered::Not(refusal),
            Ok(response) if response.status().is_client_error() => Answered::Rejected,
            Ok(response) => match answer_in(response.clone().map(full)).await {
                Some(it) if succeeded(&it) => Answered::Done,
                Some(_) => Answered::Rejected,
                None => Answered::Not(&cut_off),
            },
        };
        if let Some(pending) = pending {
            let concluded = pending.conclude(answered, &line, gateway, exchange).await;
            exchange.unless_shadow(concluded)?;
        }
        sent.map(|response| response.map(full))
    }
}

/// The first response in a reply.
async fn answer_in(response: Response<Body>) -> Option<Message> {
    let mut messages = Messages::new(response, MAX_REPLY);
    loop {
        let message = Message::parse(messages.next().await?, Rules::strict(64)).ok()?;
        if message.method().is_none() {
            return Some(message);
        }
    }
}

fn succeeded(answer: &Message) -> bool {
    answer.at(&["result"]).is_some()
        && answer.at(&["result", "isError"]).is_none_or(|is| is.raw() != "true")
}

fn unanswered(what: &str) -> Refusal {
    Refusal::new(Code::UpstreamFailed, format!("the memory server did not answer {what}"))
}

/// What a read got in place of a graph must not pass as if it had no items.
pub(super) fn refuse_other(message: &Message, exchange: &Exchange) -> Result<(), Refusal> {
    match succeeded(message)
        && exchange.subject().action == Action::Read
        && exchange.subject().mode == Mode::Enforce
    {
        true => Err(unanswered("with a graph")),
        false => Ok(()),
    }
}
