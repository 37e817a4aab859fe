//! `aegis policy pull`.
//!
//! Servers are asked through a gateway of the moment, so that there is one way to reach them.

use std::io::Write;
use std::time::Duration;

use serde_json::{Value, json};

use super::mcp::Client;
use super::{ConfigFile, Failure, count, report};
use crate::call::{Mode, Name};
use crate::config::{
    Agent, Config, Definitions, Endpoint, LOCK_FILE, Lock, Protocol, Remote, Sessions, TokenSource,
    is_tool_name,
};
use crate::policy::PolicySet;
use crate::protocol::mcp::VERSION_KEY;
use crate::server::Server;
use crate::source::Problem;
use crate::upstream::tls::Roots;

/// `npx` may first have to download the server.
const PATIENCE: Duration = Duration::from_secs(60);
const MAX_PAGES: usize = 100;

#[derive(clap::Args)]
pub(super) struct Arguments {
    /// The upstreams to pull; left out, every MCP upstream
    #[arg(value_name = "UPSTREAM")]
    upstreams: Vec<String>,
    #[command(flatten)]
    config: ConfigFile,
}

pub(super) fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    let config = arguments.config.load()?;
    let is_store = |name: &Name| config.upstreams.get(name).is_some_and(|it| it.store.is_some());
    let names: Vec<_> = match arguments.upstreams.as_slice() {
        [] => mcp_upstreams(&config).filter(|name| !is_store(name)).cloned().collect(),
        given => {
            given.iter().map(|name| mcp_upstream(&config, name)).collect::<Result<Vec<_>, _>>()?
        }
    };
    if let Some(name) = names.iter().find(|name| is_store(name)) {
        return Err(super::usage(format!("`{name}` is a memory store, which has no tools to pin")));
    } else if names.is_empty() {
        return Err(Failure::Usage(Problem::error(
            r#"the config has no upstream with `kind = "mcp"`"#,
        )));
    }
    let (mut lock, mut failures) = (Lock::read(&config.policies)?, Vec::new());
    for name in &names {
        match definitions(&config, name) {
            Ok(new) => {
                show_difference(name, lock.upstreams.get(&**name), &new, out)?;
                lock.upstreams.insert(name.to_string(), new);
            }
            Err(problem) => failures.push(problem),
        }
        out.flush()?;
    }
    if failures.len() < names.len() {
        let (path, draft) =
            (config.policies.join(LOCK_FILE), config.policies.join(format!(".{LOCK_FILE}")));
        let write = || {
            std::fs::create_dir_all(&config.policies)?;
            std::fs::write(&draft, Lock::render(&lock))?;
            std::fs::rename(&draft, &path)
        };
        write()
            .map_err(|error| Problem::error(format!("cannot write {}: {error}", path.display())))?;
        writeln!(out, "wrote {}", path.display()).and_then(|()| out.flush())?;
        match PolicySet::load(&config) {
            Ok(set) => report(set.warnings()),
            Err(problems) => {
                failures.extend(problems);
                failures.push(Problem::error("the policies do not fit the new pins; a running gateway keeps its old set until they do"));
            }
        }
    }
    if failures.is_empty() { Ok(()) } else { Err(Failure::Problems(failures)) }
}

fn mcp_upstreams(config: &Config) -> impl Iterator<Item = &Name> {
    config
        .upstreams
        .iter()
        .filter(|(_, upstream)| upstream.protocol == Protocol::Mcp)
        .map(|(name, _)| name)
}

pub(super) fn mcp_upstream(config: &Config, name: &str) -> Result<Name, Failure> {
    let unknown = || {
        Problem::error(format!("the config has no MCP upstream `{name}`"))
            .suggest(name, mcp_upstreams(config).map(|name| &**name))
    };
    mcp_upstreams(config)
        .find(|known| ***known == *name)
        .cloned()
        .ok_or_else(|| Failure::Usage(unknown()))
}

/// The tools that a server offers now.
pub(super) fn definitions(config: &Config, name: &Name) -> Result<Definitions, Problem> {
    let failed = |cause: &dyn std::fmt::Display| {
        let cause = cause.to_string().replace(char::is_control, " ");
        Problem::error(format!("cannot list the tools of `{name}`: {cause}"))
    };
    let folder = tempfile::tempdir().map_err(|error| failed(&error))?;
    let mut own = Config::parse(&crate::source::Source::new("", String::new()), folder.path())?;
    (own.http, own.default_agent) = (config.http, Some("operator".into()));
    own.listen.set_port(0);
    own.admin_listen.set_port(0);
    own.agents
        .insert("operator".into(), Agent { sessions: Sessions::Standing, ..Agent::default() });
    own.upstreams.extend(
        config
            .upstreams
            .get_key_value(name)
            .map(|(name, upstream)| (name.clone(), upstream.clone())),
    );
    for upstream in own.upstreams.values_mut() {
        // In shadow mode the list comes back as the server gave it.
        upstream.mode = Some(Mode::Shadow);
        // A peer knows no agent of this name, so the upstream's own token has to do.
        upstream.callee = None;
        if let Endpoint::Remote(Remote { credential: Some(credential), .. }) = &upstream.endpoint
            && matches!(&credential.source, TokenSource::OAuth(oauth) if oauth.refresh_token.is_some())
        {
            let hint =
                "pull with a copy of the config that gives it an access token in `token_env`";
            return Err(failed(&"this would use up the gateway's refresh token").help(hint));
        }
        if let Endpoint::Command(command) = &mut upstream.endpoint {
            command.heard = true;
        }
    }
    let server = Server::start(own, Server::runtime()?)
        .map_err(|problems| failed(&problems.iter().map(Problem::brief).collect::<String>()))?;
    let client = Client::new(
        Roots::None,
        format!("http://{}/{name}", server.listen),
        Default::default(),
        config.http.max_body,
    )?;
    let listed = server.runtime.block_on(async {
        let listed = tokio::time::timeout(PATIENCE, list(&client)).await;
        client.end_session().await;
        listed.unwrap_or_else(|_| Err(format!("it did not answer within {PATIENCE:?}")))
    });
    server.stop(std::future::ready(()));
    let mut definitions = Definitions::new();
    for tool in listed.map_err(|cause| failed(&cause))? {
        let given = tool.get("name").and_then(Value::as_str).unwrap_or_default().to_owned();
        if !is_tool_name(&given) {
            report(&[Problem::error(format!(
                "`{name}` offers `{}`, which cannot be a tool's name and is left out",
                given.escape_default()
            ))
            .into_warning()]);
        } else if definitions.insert(given.clone(), tool).is_some() {
            return Err(failed(&format!("it offers `{given}` twice")));
        }
    }
    Ok(definitions)
}

async fn list(client: &Client) -> Result<Vec<Value>, String> {
    // Some servers offer more tools to a client that can do more.
    let capabilities =
        json!({ "sampling": {}, "elicitation": { "form": {}, "url": {} }, "roots": {} });
    let us = json!({ "name": "aegis", "version": env!("CARGO_PKG_VERSION") });
    let mut params = serde_json::Map::new();
    let greeting = client.ask("initialize", json!({ "protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": us })).await;
    match &greeting {
        Ok(greeting) if greeting.pointer("/capabilities/tools").is_none() => {
            client.notify("notifications/initialized").await;
            return Ok(client
                .ask("tools/list", json!({}))
                .await
                .ok()
                .and_then(|page| page.get("tools")?.as_array().cloned())
                .unwrap_or_default());
        }
        Ok(_) => client.notify("notifications/initialized").await,
        Err(_) => {
            let meta = json!({ VERSION_KEY: "2026-07-28", "io.modelcontextprotocol/clientCapabilities": capabilities, "io.modelcontextprotocol/clientInfo": us });
            params.insert("_meta".into(), meta);
        }
    }
    let mut tools = Vec::new();
    for _ in 0..MAX_PAGES {
        let page = client
            .ask("tools/list", params.clone().into())
            .await
            .map_err(|cause| greeting.clone().err().unwrap_or(cause))?;
        tools.extend(
            page.get("tools")
                .and_then(Value::as_array)
                .ok_or("its answer has no `tools`")?
                .iter()
                .cloned(),
        );
        match page.get("nextCursor").filter(|cursor| cursor.is_string()) {
            Some(cursor) => params.insert("cursor".into(), cursor.clone()),
            None => return Ok(tools),
        };
    }
    Err(format!("it has more than {MAX_PAGES} pages of them"))
}

fn show_difference(
    name: &str,
    old: Option<&Definitions>,
    new: &Definitions,
    out: &mut dyn Write,
) -> std::io::Result<()> {
    let tools = count(new.len(), "tool", "tools");
    let Some(old) = old else {
        writeln!(out, "{name}: {tools}, pinned for the first time; read them in {LOCK_FILE}")?;
        return new.keys().try_for_each(|tool| writeln!(out, "  new: {tool}"));
    };
    writeln!(out, "{name}: {tools}{}", if old == new { ", unchanged" } else { "" })?;
    for (tool, definition) in
        new.iter().filter(|(tool, definition)| old.get(*tool) != Some(definition))
    {
        writeln!(out, "  {}: {tool}", if old.contains_key(tool) { "changed" } else { "new" })?;
        let (before, after) =
            (old.get(tool).map(Lock::render).unwrap_or_default(), Lock::render(definition));
        let difference = similar::TextDiff::from_lines(&before, &after)
            .unified_diff()
            .context_radius(2)
            .to_string();
        difference
            .lines()
            .filter(|line| !line.starts_with("@@"))
            .try_for_each(|line| writeln!(out, "    {line}"))?;
    }
    old.keys()
        .filter(|tool| !new.contains_key(*tool))
        .try_for_each(|tool| writeln!(out, "  removed: {}", tool.escape_debug()))
}
