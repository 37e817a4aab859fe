//! Approvals in MCP's terms: a model resumes a call by calling its tool with the approval's id, and
//! a client that cancels a call ends its hold.

use std::hash::BuildHasher;

use http::header::CONTENT_LENGTH;

use super::message::{self, Message};
use super::mirror;
use super::request::Passage;
use crate::call::{Code, Mode, Refusal};
use crate::protocol::body::Inflow;
use crate::protocol::relay::headers;
use crate::protocol::resume::{self, Resumed};
use crate::sync::lock;
use crate::upstream::full;

pub(super) const ARGUMENT: &str = "aegis_approval_id";

impl Passage<'_> {
    /// Puts the stored arguments in place of those of a call that names an approval. Any others
    /// that it has, perhaps because the tool's schema requires them, are dropped.
    pub async fn resume(&mut self, message: Message) -> Result<Message, Refusal> {
        let names_one =
            message.method().as_deref() == Some("tools/call") && self.subject.mode == Mode::Enforce;
        let arguments = message.at(&["params", "arguments"]).filter(|_| names_one);
        let Some((arguments, id)) = arguments.and_then(|all| Some((all, all.get(ARGUMENT)?)))
        else {
            return Ok(message);
        };
        self.addressee.wants_tool_result = message.at(&["params", "task"]).is_none();
        let id = id.as_str().unwrap_or_default();
        let Resumed { approval, caller, from_elsewhere, head, body } =
            resume::load(self.front, &self.subject.caller, &id).await?;
        let stored = Message::parse(body, message.rules).ok().filter(|stored| {
            approval.resource == self.subject.resource.uid()
                && stored.text(&["params", "name"]) == message.text(&["params", "name"])
        });
        let stored = stored.ok_or_else(|| {
            Refusal::new(Code::UnknownApproval, "this approval is for another tool")
        })?;
        let approved =
            stored.at(&["params", "arguments"]).map_or("{}", |arguments| arguments.raw());
        self.judged =
            message::splice(message.raw(), vec![(arguments.span(), approved.to_owned().into())]);

        let own = &mut self.inbound.head.headers;
        let is_argument = |name: &http::HeaderName| name.as_str().starts_with(mirror::PARAMETER);
        for name in own.keys().filter(|name| is_argument(name)).cloned().collect::<Vec<_>>() {
            own.remove(name);
        }
        own.extend(
            head.headers
                .iter()
                .filter(|(name, _)| is_argument(name))
                .map(|(a, b)| (a.clone(), b.clone())),
        );
        headers::describe_changed_body(own);
        own.insert(CONTENT_LENGTH, self.judged.len().into());
        self.inbound.body = Inflow::reply(full(self.judged.clone()), &self.front.budget);
        self.inbound.body.read_request(own, &self.front.config.http).await?;
        (self.subject.caller, self.inbound.arrival.approval) = (caller, Some(approval.id));
        self.inbound.arrival.from_elsewhere = from_elsewhere;
        Message::parse(self.judged.clone(), message.rules)
    }

    /// Before 2026-07-28 a client cancels by a notification, and keeps the connection open.
    pub fn heed_cancellation(&mut self, message: &Message, method: &str) {
        let (server, caller) = (self.server, &self.subject.caller);
        let key = |id| server.hasher.hash_one((&caller.agent, &self.session, message::key(id)));
        if let Some(id) = message.id().filter(|_| !message.is_modern()) {
            let cancelled = self.inbound.hung_up.child_token();
            lock(&server.holds).insert(key(id), cancelled.clone());
            self.inbound.hung_up = cancelled;
        } else if let Some(id) =
            message.at(&["params", "requestId"]).filter(|_| method == "notifications/cancelled")
        {
            lock(&server.holds).remove(&key(id)).inspect(|hold| hold.cancel());
        }
    }
}
