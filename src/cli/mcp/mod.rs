//! `aegis mcp`: MCP on stdio, for a desktop client. It only carries messages; the gateway judges.

mod client;
mod launch;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, HeaderValue, Response};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::io::{AsyncWriteExt, BufReader, Stdout};
use tokio::sync::Mutex;
use tokio::task::{AbortHandle, JoinSet};
use tokio_util::task::AbortOnDropHandle;

pub use client::Client;

use super::{ConfigFile, Failure, pull};
use crate::call::Name;
use crate::config::Config;
use crate::keys::Layout;
use crate::protocol::mcp::{Messages, VERSION_KEY};
use crate::source::Problem;
use crate::upstream::Body;
use crate::upstream::child::{Line, Lines, as_line};
use crate::upstream::tls::Roots;
use client::Unsent;
use launch::{Launcher, launch_name};

/// How long answers are still awaited once the client has closed our input.
const LAST_ANSWERS: Duration = Duration::from_secs(10);
const OLDER_CONFIG: &str = "the running gateway was started before this upstream was in its config; restart it, or close its clients until it has exited";
const RESUME_AFTER: Duration = Duration::from_millis(250);

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The MCP upstream of the config
    upstream: String,
    /// The agent to act as; left out, the default agent or the only one
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// The Aegis session; left out, one for each launch of the client
    #[arg(long, value_name = "NAME", env = "AEGIS_SESSION")]
    session: Option<String>,
    /// How long a gateway that this starts outlives its last front
    #[arg(long, value_name = "DURATION", default_value = "15s", value_parser = |text: &str| crate::clock::parse_duration(text).map(|_| text.to_owned()))]
    exit_when_idle: String,
    #[command(flatten)]
    config: ConfigFile,
}

struct Front {
    client: Client,
    launcher: Launcher,
    /// The endpoint's URL is these around the gateway's address.
    url: (&'static str, Name),
    stdout: Mutex<Stdout>,
    /// The params of the client's `initialize`, and the task that reads the session's own stream.
    session: Mutex<(Option<Value>, Option<AbortOnDropHandle<()>>)>,
}

pub(super) fn run(arguments: &Arguments) -> Result<(), Failure> {
    let config = arguments.config.load()?;
    let upstream = pull::mcp_upstream(&config, &arguments.upstream)?;
    let (scheme, roots) = config
        .tls
        .as_ref()
        .map_or(("http", Roots::None), |tls| ("https", Roots::Own(&tls.cert_file)));
    let front = Arc::new(Front {
        client: Client::new(
            roots,
            String::new(),
            credentials(&config, arguments)?,
            config.http.max_body,
        )?,
        launcher: Launcher {
            config: arguments.config.config.clone(),
            layout: Layout(config.data_dir.clone()),
            idle: arguments.exit_when_idle.clone(),
        },
        url: (scheme, upstream),
        stdout: Mutex::new(tokio::io::stdout()),
        session: Mutex::default(),
    });
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    let runtime =
        runtime.map_err(|error| Problem::error(format!("cannot start the runtime: {error}")))?;
    let result = runtime.block_on(async {
        front.connect().await?;
        tokio::select! {
            () = front.launcher.keep_awake() => {}
            () = front.serve() => front.client.end_session().await,
        }
        Ok(())
    });
    runtime.shutdown_background();
    result
}

fn credentials(config: &Config, arguments: &Arguments) -> Result<HeaderMap, Failure> {
    let only = || config.agents.keys().next().filter(|_| config.agents.len() == 1);
    let name = arguments.agent.as_deref().or(config
        .default_agent
        .as_ref()
        .or_else(only)
        .map(|name| &**name));
    let unknown = || {
        Problem::error("name one of the config's agents with --agent")
            .suggest(name.unwrap_or_default(), config.agents.keys().map(|name| &**name))
    };
    let agent =
        name.and_then(|name| config.agents.get(name)).ok_or_else(|| Failure::Usage(unknown()))?;
    if agent.token.is_none() && name != config.default_agent.as_deref() {
        return Err(
            Problem::error("that agent has no token, and is not the `default_agent`").into()
        );
    }
    let token = agent.token.as_ref().map(|token| token.read()).transpose()?;
    let session = arguments.session.clone().unwrap_or_else(launch_name);
    let mut headers = HeaderMap::new();
    for (name, value) in
        token.map(|token| ("x-api-key", token)).into_iter().chain([("aegis-session", session)])
    {
        let unfit =
            |_| Failure::Usage(Problem::error("a session's name may hold no control characters"));
        headers.insert(name, HeaderValue::try_from(value).map_err(unfit)?);
    }
    Ok(headers)
}

impl Front {
    async fn connect(&self) -> Result<(), Problem> {
        self.client.move_to(format!(
            "{}://{}/{}",
            self.url.0,
            self.launcher.gateway().await?,
            self.url.1
        ));
        Ok(())
    }

    async fn serve(self: &Arc<Self>) {
        let (mut lines, mut calls) =
            (Lines::new(BufReader::new(tokio::io::stdin()), self.client.limit), JoinSet::new());
        let mut sessionless = HashMap::<String, AbortHandle>::new();
        while let Some(line) = lines.next().await {
            while calls.try_join_next().is_some() {}
            sessionless.retain(|_, call| !call.is_finished());
            let Line::Whole(raw) = line else {
                self.fail(&Value::Null, "the message is too large").await;
                continue;
            };
            let message = read(&raw);
            let (method, id) = (
                message.get("method").and_then(Value::as_str),
                message.get("id").map(Value::to_string),
            );
            let modern = message
                .pointer("/params/_meta")
                .is_some_and(|meta| meta.get(VERSION_KEY).is_some());
            let cancels = message
                .pointer("/params/requestId")
                .filter(|_| method == Some("notifications/cancelled"));
            match (cancels.and_then(|id| sessionless.remove(&id.to_string())), id) {
                // Without sessions, hanging up is how a call is cancelled.
                (Some(call), _) => call.abort(),
                // Calls run side by side. All else keeps its order.
                (None, Some(id)) if method.is_some_and(|method| method != "initialize") => {
                    let front = self.clone();
                    let call = calls.spawn(async move { front.relay(raw, &message).await });
                    sessionless.extend(modern.then_some((id, call)));
                }
                _ => self.relay(raw, &message).await,
            }
        }
        let _ = tokio::time::timeout(LAST_ANSWERS, calls.join_all()).await;
    }

    async fn relay(self: &Arc<Self>, raw: Bytes, message: &Value) {
        let id = message.get("method").and(message.get("id"));
        let response = match self.post(raw, message).await {
            Ok(response) => response,
            Err(cause) if id.is_some() => {
                return self.fail(id.unwrap_or(&Value::Null), &cause).await;
            }
            Err(_) => return,
        };
        let status = response.status();
        let (mut messages, mut answered, mut cause) =
            (Messages::new(response, self.client.limit), false, None);
        loop {
            while let Some(raw) = messages.next().await {
                let reply = read(&raw);
                let answers = reply.get("method").is_none();
                // An error that names no request is given to the one that got it.
                if answers
                    && reply.get("id").is_none_or(Value::is_null)
                    && (id.is_some() || reply.get("jsonrpc").is_none())
                {
                    cause = reply
                        .pointer("/error/message")
                        .and_then(Value::as_str)
                        .map(|text| text.trim_start_matches("Aegis: ").to_owned());
                    if reply.get("code").is_some_and(|code| code == "unknown_route") {
                        cause = Some(OLDER_CONFIG.into());
                    }
                    continue;
                }
                answered |= answers;
                self.client.learn(&reply);
                self.write(&raw).await;
            }
            let Some(last) = messages.last_event.take().filter(|_| id.is_some() && !answered)
            else {
                break;
            };
            tokio::time::sleep(RESUME_AFTER).await;
            let Some(resumed) = self
                .client
                .listen(Some(last))
                .await
                .ok()
                .filter(|response| response.status().is_success())
            else {
                break;
            };
            messages = Messages::new(resumed, self.client.limit);
        }
        match (id, message.get("method").and_then(Value::as_str)) {
            (Some(id), _) if !answered && status != 202 => {
                self.fail(id, &cause.unwrap_or_else(|| format!("no answer came (HTTP {status})")))
                    .await
            }
            (_, Some("initialize")) => self.session.lock().await.0 = message.get("params").cloned(),
            (_, Some("notifications/initialized")) => {
                self.session.lock().await.1 = Some(self.listen())
            }
            _ => {}
        }
    }

    /// Sends a message. A stdio client cannot reconnect, so when the gateway or the session has
    /// gone, which means that nothing ran, this starts another and sends it again.
    async fn post(self: &Arc<Self>, raw: Bytes, message: &Value) -> Result<Response<Body>, String> {
        for _ in 0..3 {
            let session = self.client.session();
            match self.client.post(raw.clone(), message).await {
                Err(Unsent::NoGateway) => {
                    self.connect().await.map_err(|problem| problem.to_string())?
                }
                Ok(response)
                    if response.status() == 404
                        && session.is_some()
                        && message.get("method").is_some() =>
                {
                    let (greeting, listener) = &mut *self.session.lock().await;
                    if self.client.session() == session {
                        self.client.ask("initialize", greeting.clone().unwrap_or_default()).await?;
                        self.client.notify("notifications/initialized").await;
                        *listener = Some(self.listen());
                    }
                }
                other => return other.map_err(|unsent| unsent.to_string()),
            }
        }
        Err("cannot keep a session with the server".into())
    }

    /// Passes on what the server sends by itself, for as long as the session has such a stream.
    fn listen(self: &Arc<Self>) -> AbortOnDropHandle<()> {
        let (front, mut last_event) = (self.clone(), None);
        AbortOnDropHandle::new(tokio::spawn(async move {
            while let Some(response) = front
                .client
                .listen(last_event.clone())
                .await
                .ok()
                .filter(|response| response.status() == 200)
            {
                let mut messages = Messages::new(response, front.client.limit);
                while let Some(message) = messages.next().await {
                    front.write(&message).await;
                }
                last_event = messages.last_event.or(last_event);
                tokio::time::sleep(RESUME_AFTER * 4).await;
            }
        }))
    }

    async fn fail(&self, id: &Value, cause: &str) {
        let error = json!({ "jsonrpc": "2.0", "id": id, "error": { "code": -32603, "message": format!("Aegis: {cause}") } });
        self.write(error.to_string().as_bytes()).await;
    }

    async fn write(&self, message: &[u8]) {
        let mut stdout = self.stdout.lock().await;
        let _ = stdout.write_all(&as_line(message)).await;
        let _ = stdout.flush().await;
    }
}

/// A message, for its routing. If serde_json does not take all of it, such as half a surrogate
/// pair, this is as much of its envelope as it does take.
fn read(raw: &[u8]) -> Value {
    let line = as_line(raw);
    serde_json::from_slice(&line).unwrap_or_else(|_| {
        let members: HashMap<String, &RawValue> = serde_json::from_slice(&line).unwrap_or_default();
        members
            .into_iter()
            .filter_map(|(key, value)| {
                Some((key, serde_json::from_str::<Value>(value.get()).ok()?))
            })
            .collect()
    })
}
