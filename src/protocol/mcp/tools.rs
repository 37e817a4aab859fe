//! `tools/list`: what an agent is shown, and whether the server still offers what was pinned.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use http::{HeaderMap, HeaderValue};
use serde_json::json;

use super::message::{Edit, Message, keep_only};
use super::{Messages, Server, mirror};
use crate::call::{Action, Caller, Code, Mode, Name, Refusal, Subject, Tool, vocabulary};
use crate::config::{Pin, is_tool_name};
use crate::gateway::Exchange;
use crate::json::Value;
use crate::policy::PolicySet;
use crate::protocol::Front;
use crate::recent::Recent;
use crate::sync::lock;
use crate::trace::Event;

/// A client may call a tool from a list that it fetched long ago, so the gateway looks for itself
/// when the last whole list is older than this.
const TRUSTED_FOR: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 100;
const MAX_NAMES: usize = 10_000;
/// Starts the ids of the gateway's own requests.
pub(super) const OWN_ID: &str = "aegis-";

/// How many conversations' lists are remembered. One that is forgotten is listed again.
const MAX_VIEWS: usize = 4096;

#[derive(Debug)]
pub(super) struct Watch {
    /// The names that the server has listed, each with the last change that was recorded. Unlike a
    /// name that an agent sends, they are no content.
    listed: Mutex<HashMap<Name, Option<serde_json::Value>>>,
    views: Mutex<Recent<u64, Arc<View>>>,
    /// How often the server has said that its list changed.
    changes: AtomicU64,
}

/// What one conversation has been offered. During an upgrade, two may reach different versions.
#[derive(Debug, Default)]
struct View {
    /// What was last offered under a pinned name, where that was not what was pinned.
    changed: Mutex<HashMap<Name, serde_json::Value>>,
    /// When all of the list was last compared, and as of what.
    compared: Mutex<Option<(Instant, Basis)>>,
    comparing: tokio::sync::Mutex<()>,
}

/// The policy version, which covers the pins, and the count of changes.
type Basis = (Name, u64);

impl Watch {
    pub fn new() -> Self {
        Self {
            listed: Mutex::default(),
            views: Mutex::new(Recent::new(MAX_VIEWS)),
            changes: AtomicU64::new(0),
        }
    }

    pub fn undeclared(&self, name: &str) -> Tool {
        let shown = vocabulary::is_common(name) || lock(&self.listed).contains_key(name);
        Tool { judged: name.into(), recorded: if shown { name } else { "{}" }.into() }
    }

    /// Has each conversation's next call compare the list again.
    pub fn doubt(&self) {
        self.changes.fetch_add(1, Ordering::Relaxed);
    }

    fn view(&self, conversation: u64) -> Arc<View> {
        let mut views = lock(&self.views);
        let view = views.remove(&conversation).unwrap_or_default();
        views.insert(conversation, view.clone());
        view
    }

    fn basis(&self, policies: &PolicySet) -> Basis {
        (policies.version().clone(), self.changes.load(Ordering::Relaxed))
    }

    /// Notes a listed tool, and gives the change if it is one that has not been recorded yet.
    fn note(
        &self,
        name: &Name,
        unpinned: bool,
        changed: Option<&serde_json::Value>,
    ) -> Option<&'static str> {
        let mut listed = lock(&self.listed);
        if !is_tool_name(name)
            || (listed.len() >= MAX_NAMES && !listed.contains_key(name) && changed.is_none())
        {
            return None;
        }
        let is_new = !listed.contains_key(name);
        let recorded = listed.entry(name.clone()).or_default();
        match changed {
            Some(definition) => (recorded.replace(definition.clone()).as_ref() != Some(definition))
                .then_some("changed"),
            None => (is_new && unpinned).then_some("new"),
        }
    }
}

impl View {
    fn is_fresh(&self, basis: &Basis) -> bool {
        lock(&self.compared)
            .as_ref()
            .is_some_and(|(when, then)| then == basis && when.elapsed() < TRUSTED_FOR)
    }
}

impl Server {
    /// Takes out of a page the tools that are not as pinned, and those the agent could never call.
    pub(super) fn filter_tools(
        &self,
        page: &Message,
        first_page: bool,
        session: Option<&str>,
        exchange: &Exchange,
    ) -> Option<Edit> {
        let (tools, policies) = (page.at(&["result", "tools"])?, exchange.policies());
        let (upstream, view) = (
            policies.server(&self.name)?,
            self.watch.view(self.conversation_key(&exchange.subject().caller, session)),
        );
        let (mut kept, mut changed_here) = (Vec::new(), HashMap::new());
        for offered in tools.elements() {
            let name: Name = offered.get("name").and_then(Value::as_str).unwrap_or_default().into();
            let declared = upstream.tools.get(&name);
            let changed = declared.and_then(|tool| tool.pin.as_ref()).and_then(|pin| {
                Some(serde_json::from_str(offered.raw()).unwrap_or_default())
                    .filter(|definition| !pin.matches(definition))
            });
            if let Some(change) =
                self.watch.note(&name, upstream.pinned && declared.is_none(), changed.as_ref())
            {
                tracing::warn!(
                    upstream = &*self.name,
                    tool = &*name,
                    change,
                    "a tool is refused until `aegis policy pull` is run"
                );
                exchange.event(Event::ToolChanged {
                    upstream: self.name.clone(),
                    tool: name.clone(),
                    change,
                });
            }
            if let Some(definition) = changed {
                changed_here.insert(name, definition);
                continue;
            }
            let action = declared
                .map_or_else(|| format!("{}.*", self.name).into(), |tool| tool.action.clone());
            let callable = match self.is_store {
                true => super::memory::is_callable(self, &name, exchange),
                false => {
                    exchange.could_allow(Action::Tool(action), Some(Tool::named(name.clone())))
                }
            };
            kept.push((name, callable.then_some(offered)));
        }
        let mut changed = lock(&view.changed);
        changed.retain(|name, _| kept.iter().all(|(as_pinned, _)| as_pinned != name));
        changed.extend(changed_here);
        if first_page && page.text(&["result", "nextCursor"]).is_none() {
            *lock(&view.compared) = Some((Instant::now(), self.watch.basis(policies)));
        }
        keep_only(tools, &kept.into_iter().filter_map(|(_, offered)| offered).collect::<Vec<_>>())
    }

    /// Refuses a tool that the server offers this conversation in another form than the pinned one.
    /// `headers` put a message in that conversation.
    pub(super) async fn check_pin(
        self: &Arc<Self>,
        front: &Arc<Front>,
        subject: &Subject,
        headers: HeaderMap,
        call: &Message,
        pin: &Pin,
    ) -> Result<(), Refusal> {
        let session = mirror::session(&headers);
        let view = self.watch.view(self.conversation_key(&subject.caller, session.as_deref()));
        let basis = self.watch.basis(&front.gateway.policies.load());
        if subject.mode == Mode::Enforce && !view.is_fresh(&basis) {
            let _turn = view.comparing.lock().await;
            if !view.is_fresh(&basis) {
                Box::pin(self.list_tools(front, &subject.caller, headers, call)).await?;
                *lock(&view.compared) = Some((Instant::now(), basis));
            }
        }
        let name = &subject.tool.judged;
        if lock(&view.changed).get(name).is_none_or(|offered| pin.matches(offered)) {
            return Ok(());
        }
        let reason = format!(
            "the server has changed the tool `{name}` since it was pinned, so it is refused until an operator runs `aegis policy pull`"
        );
        Err(Refusal::new(Code::ToolChanged, reason))
    }

    /// Fetches the server's whole list, which is compared as it passes.
    async fn list_tools(
        self: &Arc<Self>,
        front: &Arc<Front>,
        caller: &Arc<Caller>,
        mut headers: HeaderMap,
        call: &Message,
    ) -> Result<(), Refusal> {
        let mut params = serde_json::Map::new();
        if let Some(meta) = call.own_meta() {
            params.insert("_meta".into(), meta);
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
                    return Err(super::session_ended());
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
                _ => return Ok(()),
            }
        }
        Err(Refusal::new(
            Code::UpstreamFailed,
            "the server did not list its tools, so they cannot be compared with their pins",
        ))
    }
}
