//! Which client each line of a server is for. stdio has no streams to say so.
//!
//! Where clients share a process, their ids and progress tokens are replaced by numbers of ours,
//! and put back on the way out.

use std::collections::{HashMap, HashSet};

use bytes::Bytes;
use serde_json::json;
use tokio::sync::mpsc;

use crate::call::{Code, Executed, Name, Refusal};
use crate::json::{Rules, Value};
use crate::protocol::mcp::message::{Edit, Message, key, splice};
use crate::protocol::mcp::tools::OWN_ID;
use crate::upstream::child::Input;

const SUBSCRIPTION: &str = "io.modelcontextprotocol/subscriptionId";
/// How many messages are kept for a session that has no stream open yet, and of how many bytes.
const BACKLOG: (usize, usize) = (32, 64 << 10);

type Out = mpsc::Sender<Result<Bytes, Refusal>>;

#[derive(Debug)]
pub(super) struct Routes {
    multiplexed: bool,
    input: Input,
    /// By the id that the server sees.
    waiters: HashMap<String, Waiter>,
    listeners: HashMap<String, Out>,
    backlog: Vec<Bytes>,
    /// The server's open requests, with the client that may answer each.
    questions: HashSet<(String, String)>,
    /// The server's answer to the first `initialize`, for later sessions that share it.
    greeting: Option<String>,
    initialized: bool,
    count: u64,
    /// The agents that have used this process.
    agents: HashSet<Name>,
    /// The first two clients that have.
    clients: HashSet<String>,
    pub ended: bool,
}

#[derive(Debug)]
struct Waiter {
    client: String,
    number: u64,
    /// The id and the progress token as the client wrote them, each with its key.
    id: (String, Bytes),
    progress: Option<(String, Bytes)>,
    greets: bool,
    out: Out,
}

pub(super) struct Submitted {
    /// What to write to the server, if anything.
    pub line: Option<Bytes>,
    pub waits_as: Option<String>,
}

impl Routes {
    pub fn new(multiplexed: bool, input: Input) -> Self {
        let (waiters, listeners, backlog, questions, agents, clients) = Default::default();
        Self {
            multiplexed,
            input,
            waiters,
            listeners,
            backlog,
            questions,
            greeting: None,
            initialized: false,
            count: 0,
            agents,
            clients,
            ended: false,
        }
    }

    pub fn admit(&mut self, agent: &Name, client: &str) {
        self.agents.insert(agent.clone());
        if self.clients.len() < 2 && self.clients.insert(client.to_owned()) {
            // What is waiting was for the client before this one.
            self.backlog.clear();
        }
    }

    pub fn submit(
        &mut self,
        client: &str,
        message: &Message,
        out: Out,
    ) -> Result<Submitted, Refusal> {
        let whole = Some(message.raw().clone());
        let line = match (message.method().as_deref(), message.id()) {
            _ if self.ended => {
                return Err(Refusal::new(Code::UpstreamUnreachable, "the server has exited"));
            }
            (Some(method), Some(id)) => {
                return self.request(client, message, method == "initialize", id, out);
            }
            (None, id) => whole.filter(|_| {
                id.is_some_and(|id| self.questions.remove(&(key(id), client.to_owned())))
            }),
            (Some("notifications/initialized"), None) => {
                whole.filter(|_| !std::mem::replace(&mut self.initialized, true))
            }
            (Some("notifications/cancelled"), None) => {
                message.at(&["params", "requestId"]).and_then(|id| {
                    let cancelled = |_: &String, waiter: &mut Waiter| {
                        waiter.client == client && waiter.id.0 == key(id)
                    };
                    let (_, waiter) = self.waiters.extract_if(cancelled).next()?;
                    Some(splice(message.raw(), self.renumber([Some(id)], waiter.number)))
                })
            }
            (Some(_), None) => whole,
        };
        Ok(Submitted { line, waits_as: None })
    }

    fn request(
        &mut self,
        client: &str,
        message: &Message,
        greets: bool,
        id: Value<'_>,
        out: Out,
    ) -> Result<Submitted, Refusal> {
        if let Some(greeting) = self.greeting.as_ref().filter(|_| greets && self.multiplexed) {
            let _ = out.try_send(Ok(format!(
                r#"{{"jsonrpc":"2.0","id":{},"result":{greeting}}}"#,
                id.raw()
            )
            .into()));
            return Ok(Submitted { line: None, waits_as: None });
        }
        self.count += 1;
        let seen_as = if self.multiplexed { self.count.to_string() } else { key(id) };
        if self.waiters.contains_key(&seen_as) {
            return Err(Refusal::new(Code::Ambiguous, "a request with this id is still under way"));
        }
        let (token, written) =
            (message.at(&["params", "_meta", "progressToken"]), |value: Value<'_>| {
                (key(value), value.raw().to_owned().into())
            });
        let waiter = Waiter {
            client: client.to_owned(),
            number: self.count,
            id: written(id),
            progress: token.map(written),
            greets,
            out,
        };
        self.waiters.insert(seen_as.clone(), waiter);
        Ok(Submitted {
            line: Some(splice(message.raw(), self.renumber([Some(id), token], self.count))),
            waits_as: Some(seen_as),
        })
    }

    fn renumber<const N: usize>(&self, values: [Option<Value<'_>>; N], number: u64) -> Vec<Edit> {
        values
            .into_iter()
            .flatten()
            .filter(|_| self.multiplexed)
            .map(|value| (value.span(), number.to_string().into()))
            .collect()
    }

    /// Where a message of the server's goes, and as what.
    pub fn route(&mut self, message: &Message) -> Vec<(Out, Bytes)> {
        let restored = |waiter: &Waiter, values: &[Option<Value<'_>>], original: &Bytes| {
            let edits =
                values.iter().flatten().map(|value| (value.span(), original.clone())).collect();
            vec![(waiter.out.clone(), splice(message.raw(), edits))]
        };
        let subscription = ["params", "result"]
            .iter()
            .find_map(|holder| message.at(&[holder, "_meta", SUBSCRIPTION]));
        let Some(method) = message.method() else {
            let Some(waiter) = message.id().and_then(|id| self.waiters.remove(&key(id))) else {
                return Vec::new();
            };
            if waiter.greets && self.greeting.is_none() {
                self.greeting = message.at(&["result"]).map(|result| result.raw().to_owned());
            }
            return restored(&waiter, &[message.id(), subscription], &waiter.id.1);
        };
        if let Some(token) =
            message.at(&["params", "progressToken"]).filter(|_| method == "notifications/progress")
        {
            let seen_as = key(token);
            let mut tokens = self
                .waiters
                .iter()
                .filter_map(|(id, waiter)| Some((id, waiter, waiter.progress.as_ref()?)));
            match tokens
                .find(|(id, _, own)| seen_as == **if self.multiplexed { *id } else { &own.0 })
            {
                Some((_, waiter, own)) => return restored(waiter, &[Some(token)], &own.1),
                None if self.multiplexed => return Vec::new(),
                // A task reports its progress after its call has been answered.
                None => {}
            }
        }
        if let Some(id) = subscription {
            return self
                .waiters
                .get(&key(id))
                .map(|waiter| restored(waiter, &[subscription], &waiter.id.1))
                .unwrap_or_default();
        }
        self.listeners.retain(|_, out| !out.is_closed());
        // These are about the server, or are sorted by their owners further on.
        if message.id().is_none()
            && (method.ends_with("list_changed") || method.starts_with("notifications/tasks"))
            && !self.listeners.is_empty()
        {
            return self
                .listeners
                .values()
                .map(|out| (out.clone(), message.raw().clone()))
                .collect();
        }
        self.unaddressed(message)
    }

    /// A request or a notification that names no client. It goes to the only one that it can be for.
    /// Work can outlast its call, so once two agents have used a process nobody can say which.
    fn unaddressed(&mut self, message: &Message) -> Vec<(Out, Bytes)> {
        let mut clients: HashSet<_> = self.waiters.values().map(|waiter| &waiter.client).collect();
        if clients.is_empty() {
            clients.extend(self.listeners.keys());
        }
        let own = |waiter: &Waiter| {
            waiter.id.0.strip_prefix('"').is_some_and(|id| id.starts_with(OWN_ID))
        };
        let newest = || {
            self.waiters
                .values()
                .filter(|waiter| !own(waiter))
                .max_by_key(|waiter| waiter.number)
                .map(|waiter| &waiter.out)
        };
        let client = clients
            .iter()
            .next()
            .filter(|_| clients.len() == 1 && self.agents.len() == 1)
            .map(|client| (*client).clone());
        let out =
            client.as_ref().and_then(|client| newest().or(self.listeners.get(client))).cloned();
        match (client.zip(out), message.id()) {
            (Some((client, out)), id) => {
                self.questions
                    .extend(id.filter(|_| self.questions.len() < 1024).map(|id| (key(id), client)));
                return vec![(out, message.raw().clone())];
            }
            (None, _)
                if self.clients.len() == 1
                    && self.backlog.len() < BACKLOG.0
                    && message.raw().len() < BACKLOG.1 =>
            {
                self.backlog.push(message.raw().clone())
            }
            (None, Some(id)) => {
                let error = json!({ "code": -32603, "message": "Aegis: cannot tell which session this request is for" });
                self.input.send_notice(&json!({ "jsonrpc": "2.0", "id": serde_json::from_str::<serde_json::Value>(id.raw()).ok(), "error": error }));
            }
            (None, None) => {}
        }
        Vec::new()
    }

    pub fn listen(&mut self, client: &str, out: Out) {
        for raw in std::mem::take(&mut self.backlog) {
            let message = Message::parse(raw.clone(), Rules::lenient(512)).ok();
            self.questions
                .extend(message.and_then(|message| Some((key(message.id()?), client.to_owned()))));
            let _ = out.try_send(Ok(raw));
        }
        self.listeners.insert(client.to_owned(), out);
    }

    /// In a session, a client that hangs up has not cancelled. Without one, it has.
    pub fn withdraw(&mut self, seen_as: &str) {
        if let Some(waiter) =
            self.waiters.remove(seen_as).filter(|waiter| waiter.client.starts_with(' '))
        {
            self.input.send_notice(&json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": waiter.number } }));
        }
    }

    pub fn is_busy_for(&self, client: &str) -> bool {
        self.listeners.get(client).is_some_and(|out| !out.is_closed())
            || self.waiters.values().any(|waiter| waiter.client == client)
    }

    pub fn forget(&mut self, client: &str) {
        self.listeners.remove(client);
        let ended =
            Refusal::new(Code::UpstreamFailed, "the session ended before the server answered")
                .executed(Executed::Unknown);
        for (_, waiter) in self.waiters.extract_if(|_, waiter| waiter.client == client) {
            let _ = waiter.out.try_send(Err(ended.clone()));
        }
        self.questions.retain(|(_, asked)| asked != client);
    }

    /// Ends a stream that is not being read, so that it holds up no other.
    pub fn give_up_on(&mut self, out: &Out) {
        self.listeners.retain(|_, listener| !listener.same_channel(out));
        self.waiters.retain(|_, waiter| !waiter.out.same_channel(out));
    }

    pub fn fail_all(&mut self, refusal: &Refusal) {
        for (_, waiter) in self.waiters.drain() {
            let _ = waiter.out.try_send(Err(refusal.clone()));
        }
    }

    pub fn end(&mut self, refusal: &Refusal) {
        self.fail_all(refusal);
        self.listeners.clear();
    }
}
