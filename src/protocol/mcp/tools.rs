//! `tools/list`: what an agent is shown, and whether the server still offers what was pinned.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderValue};
use serde_json::json;

use super::message::{Edit, Message, keep_only};
use super::{Messages, Server, lock, mirror};
use crate::call::{Action, Caller, Code, Name, Refusal, Tool, vocabulary};
use crate::config::{Pin, is_tool_name};
use crate::gateway::Exchange;
use crate::json::Value;
use crate::protocol::Front;
use crate::trace::Event;

/// A client may call a tool from a list that it fetched long ago, so the gateway looks for itself
/// when the last whole list is older than this.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 100;
const MAX_NAMES: usize = 10_000;
/// Starts the ids of the gateway's own requests.
pub(super) const OWN_ID: &str = "aegis-";

#[derive(Debug, Default)]
pub(super) struct Watch {
    seen: Mutex<Seen>,
    comparing: tokio::sync::Mutex<()>,
}

#[derive(Debug, Default)]
struct Seen {
    /// The names that the server has listed. Unlike a name that an agent sends, they are no content.
    names: HashSet<Name>,
    /// What the server last offered under a pinned name, where that was not what was pinned.
    changed: HashMap<Name, serde_json::Value>,
    /// When all of the list was last compared, and with which policy version's pins.
    compared: Option<(Instant, Name)>,
}

impl Watch {
    pub fn undeclared(&self, name: &str) -> Tool {
        let shown = vocabulary::is_common(name) || lock(&self.seen).names.contains(name);
        Tool { judged: name.into(), recorded: if shown { name } else { "{}" }.into() }
    }

    pub fn check(&self, name: &str, pin: &Pin) -> Result<(), Refusal> {
        if lock(&self.seen).changed.get(name).is_none_or(|offered| pin.matches(offered)) {
            return Ok(());
        }
        let reason = format!(
            "the server has changed the tool `{name}` since it was pinned, so it is refused until an operator runs `aegis policy pull`"
        );
        Err(Refusal::new(Code::ToolChanged, reason))
    }

    /// Has the next call compare the list again.
    pub fn doubt(&self) {
        lock(&self.seen).compared = None;
    }

    fn is_fresh(&self, version: &Name) -> bool {
        lock(&self.seen)
            .compared
            .as_ref()
            .is_some_and(|(when, with)| with == version && when.elapsed() < TRUSTED_FOR)
    }
}

impl Server {
    /// Takes out of a page the tools that are not as pinned, and those the agent could never call.
    pub(super) fn filter_tools(
        &self,
        page: &Message,
        first_page: bool,
        exchange: &Exchange,
    ) -> Option<Edit> {
        let (tools, policies) = (page.at(&["result", "tools"])?, exchange.policies());
        let upstream = policies.server(&self.name)?;
        let (mut kept, mut changed_here, mut seen) =
            (Vec::new(), HashSet::new(), lock(&self.watch.seen));
        for offered in tools.elements() {
            let name: Name = offered.get("name").and_then(Value::as_str).unwrap_or_default().into();
            let report = |change| {
                let tool = is_tool_name(&name).then(|| name.to_string());
                tracing::warn!(
                    upstream = &*self.name,
                    tool,
                    change,
                    "a tool is refused until `aegis policy pull` is run"
                );
                exchange.event(Event::ToolChanged { upstream: self.name.clone(), tool, change });
            };
            let is_new = seen.names.len() < MAX_NAMES
                && is_tool_name(&name)
                && seen.names.insert(name.clone());
            let declared = upstream.tools.get(&name);
            if declared.is_none() && upstream.pinned && is_new {
                report("new");
            }
            if let Some(pin) = declared.and_then(|tool| tool.pin.as_ref()) {
                let definition = serde_json::from_str(offered.raw()).unwrap_or_default();
                if !pin.matches(&definition) {
                    if seen.changed.insert(name.clone(), definition.clone()) != Some(definition) {
                        report("changed");
                    }
                    changed_here.insert(name);
                    continue;
                } else if !changed_here.contains(&name) {
                    seen.changed.remove(&name);
                }
            }
            let action = declared
                .map_or_else(|| format!("{}.*", self.name).into(), |tool| tool.action.clone());
            kept.extend(
                exchange
                    .could_allow(Action::Tool(action), Some(Tool::named(name)))
                    .then_some(offered),
            );
        }
        if first_page && page.text(&["result", "nextCursor"]).is_none() {
            seen.compared = Some((Instant::now(), policies.version().clone()));
        }
        keep_only(tools, &kept)
    }

    /// Fetches the server's list in the conversation of `call`, unless one has passed lately.
    pub(super) async fn compare_pins(
        self: &Arc<Self>,
        front: &Arc<Front>,
        caller: &Arc<Caller>,
        mut headers: HeaderMap,
        call: &Message,
    ) -> Result<(), Refusal> {
        let version = front.gateway.policies.load().version().clone();
        let _turn = self.watch.comparing.lock().await;
        if self.watch.is_fresh(&version) {
            return Ok(());
        }
        let mut params = serde_json::Map::new();
        if call.is_modern() {
            let meta = call.at(&["params", "_meta"]).into_iter().flat_map(Value::members);
            let meta = meta.filter_map(|(key, value)| {
                Some((key.as_str()?.into_owned(), serde_json::from_str(value.raw()).ok()?))
            });
            params.insert(
                "_meta".into(),
                meta.filter(|(key, _): &(String, serde_json::Value)| {
                    key.starts_with("io.modelcontextprotocol/")
                })
                .collect(),
            );
            headers.insert(mirror::METHOD, HeaderValue::from_static("tools/list"));
        }
        for _ in 0..MAX_PAGES {
            let id = format!("{OWN_ID}{:x}", rand::random::<u64>());
            let request =
                json!({ "jsonrpc": "2.0", "id": id, "method": "tools/list", "params": params });
            let response =
                self.call_own(front, caller.clone(), headers.clone(), request.to_string()).await;
            let refused = |code, reason| Err(Refusal::new(code, reason));
            match response.status().as_u16() {
                404 if headers.contains_key(mirror::SESSION) => {
                    return refused(
                        Code::UnknownSession,
                        "the MCP session has ended; start a new one",
                    );
                }
                503 => {
                    return refused(
                        Code::Overloaded,
                        "the gateway cannot take the call now; try again",
                    );
                }
                _ => {}
            }
            let answer = Messages::new(response, front.config.http.max_body)
                .answer(&id)
                .await
                .unwrap_or_default();
            match (answer.pointer("/result/tools"), answer.pointer("/result/nextCursor")) {
                (None, _) => break,
                (_, Some(cursor)) if cursor.is_string() => {
                    drop(params.insert("cursor".into(), cursor.clone()))
                }
                _ => {
                    lock(&self.watch.seen).compared = Some((Instant::now(), version));
                    return Ok(());
                }
            }
        }
        Err(Refusal::new(
            Code::UpstreamFailed,
            "the server did not list its tools, so they cannot be compared with their pins",
        ))
    }

    pub(super) fn needs_comparing(&self, front: &Front) -> bool {
        !self.watch.is_fresh(front.gateway.policies.load().version())
    }
}
