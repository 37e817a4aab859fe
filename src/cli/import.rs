//! `aegis init --from FILE`: from a desktop client's `mcpServers` to a gateway in front of them.

use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use serde_json::{Map, Value, json};

use super::init::{NewFile, refuse_existing, write_new};
use super::{Failure, count, pull, report};
use crate::config::{Config, LOCK_FILE, Lock};
use crate::keys::new_token;
use crate::source::{Problem, Source};
use crate::stores::is_memory_server;

const HEAD: &str = r#"# `aegis mcp` starts this gateway when it is needed, and finds it on whichever port it gets.
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"

[agents.desktop]
token_file = "desktop.token"

# For `aegis incident`: each call's sanitized arguments and its recipients are kept, encrypted.
[incidents]
capture = true
capture_retention = "7d"
"#;
const POLICY: &str = r#"// Every pinned tool may be called. Add `forbid`s below; they apply within a second.
// `aegis policy schema` lists the actions and their arguments.
@id("desktop-may-call")
permit (principal == Agent::"desktop", action in Action::"call", resource);

// For example, to keep secrets in results from the model:
// @id("no-secrets-in-results") @sanitize("secret")
// forbid (principal, action == Action::"receive", resource);
"#;
const MEMORY_POLICY: &str = r#"
@id("desktop-may-remember")
permit (principal == Agent::"desktop", action in [Action::"read", Action::"write", Action::"delete"], resource);
"#;
const AS_STORE: &str = "kind = \"mcp-memory\"\nundo = true\nundo_retention = \"7d\"";
/// The keys of a server's entry that say how to reach it. The others are the client's own.
const REPLACED: [&str; 9] =
    ["command", "args", "env", "cwd", "url", "serverUrl", "httpUrl", "headers", "transport"];

/// One server as an upstream.
struct Upstream {
    settings: toml::Table,
    secrets: Vec<NewFile>,
}

pub(super) fn run(file: &Path, folder: Option<&Path>, out: &mut dyn Write) -> Result<(), Failure> {
    let absolute = |path: &Path| {
        std::path::absolute(path)
            .map_err(|error| Problem::error(format!("{}: {error}", path.display())))
    };
    let mut client = Source::read_exactly(file).map_err(Failure::Usage)?.json()?;
    let home = absolute(file)?.parent().map(Path::to_owned).unwrap_or_default();
    let folder = absolute(folder.unwrap_or(&home))?;
    let rewritten =
        format!("{}.aegis.json", file.file_stem().unwrap_or_default().to_string_lossy());
    refuse_existing(&folder, ["policies", &rewritten, "aegis.toml"].into_iter())?;
    let place = ["/mcpServers", "/servers", "/mcp/servers"]
        .into_iter()
        .find(|place| client.pointer(place).is_some_and(Value::is_object));
    let servers = (place.and_then(|place| client.pointer_mut(place)?.as_object_mut()))
        .ok_or_else(|| Problem::error(format!("{} has no `mcpServers`", file.display())))?;

    let aegis = this_program()
        .map_err(|error| Problem::error(format!("cannot find this program: {error}")))?;
    let (mut config, mut lock, mut secrets) = (HEAD.to_owned(), Lock::default(), Vec::new());
    let mut stores = Vec::new();
    for (given, entry) in servers.iter_mut() {
        let is_taken =
            |name: &str| lock.upstreams.contains_key(name) || stores.iter().any(|it| it == name);
        let name = upstream_name(given, is_taken);
        let Some(entry) = entry.as_object_mut() else { continue };
        let tried = expanded(entry)
            .and_then(|entry| translate(&name, &entry, &home))
            .map_err(Problem::error)
            .and_then(|upstream| Ok((attempt(&name, &upstream)?, upstream)));
        let ((section, tools), upstream) = match tried {
            Ok(tried) => tried,
            Err(problem) => {
                let message = format!(
                    "`{}` is left as it was, outside this config: {problem}",
                    given.escape_debug()
                );
                report(&[Problem::error(message).into_warning()]);
                continue;
            }
        };
        let renamed =
            if name == *given { String::new() } else { format!(" (as the upstream `{name}`)") };
        writeln!(out, "{}{renamed}: {}", given.escape_debug(), count(tools.len(), "tool", "tools"))
            .and_then(|()| out.flush())?;
        if is_memory_server(tools.keys().map(String::as_str)) {
            writeln!(
                out,
                "  as a memory store; once the gateway has run, `aegis memory adopt {name}` takes in what it has"
            )?;
            config += &section.replacen(r#"kind = "mcp""#, AS_STORE, 1);
            stores.push(name.clone());
        } else {
            config += &section;
            lock.upstreams.insert(name.clone(), tools);
        }
        secrets.extend(upstream.secrets);
        entry.retain(|key, _| !REPLACED.contains(&key.as_str()));
        entry.entry("type").and_modify(|sort| *sort = "stdio".into());
        entry.extend([
            ("command".into(), json!(aegis.to_string_lossy())),
            (
                "args".into(),
                json!(["mcp", name, "--config", folder.join("aegis.toml").to_string_lossy()]),
            ),
        ]);
    }
    if lock.upstreams.is_empty() && stores.is_empty() {
        return Err(
            Problem::error("no server could be put behind Aegis, so nothing was written").into()
        );
    }
    let token = new_token().map_err(|error| Problem::error(error.to_string()))?;
    // The rest of the client's file may hold secrets too.
    secrets.extend([
        ("desktop.token".into(), token + "\n"),
        (rewritten.clone(), format!("{client:#}\n")),
    ]);
    let policies =
        [(!lock.upstreams.is_empty(), POLICY), (!stores.is_empty(), MEMORY_POLICY)].into_iter();
    let files = [
        ("aegis.toml".into(), config),
        (
            "policies/main.cedar".into(),
            policies.filter(|(is_used, _)| *is_used).map(|(_, text)| text).collect(),
        ),
        (format!("policies/{LOCK_FILE}"), Lock::render(&lock)),
    ];
    write_new(&folder, &files, &secrets)?;
    let (folder, file) = (folder.display(), file.display());
    Ok(writeln!(
        out,
        "Wrote {folder}/aegis.toml and {folder}/policies/.\nTo switch, keep a copy of {file}, replace it with {folder}/{rewritten}, and restart the client."
    )?)
}

/// Starts the server as the config will, and gives its section of the config and its tools.
fn attempt(
    name: &str,
    upstream: &Upstream,
) -> Result<(String, crate::config::Definitions), Problem> {
    let settings = upstream.settings.iter().map(|(key, value)| format!("{key} = {value}\n"));
    let section = format!("\n[upstreams.{name}]\nkind = \"mcp\"\n{}", settings.collect::<String>());
    let scratch = tempfile::tempdir().map_err(|error| Problem::error(error.to_string()))?;
    write_new(scratch.path(), &[], &upstream.secrets)?;
    let config = Config::parse(&Source::new("aegis.toml", section.clone()), scratch.path())?;
    Ok((section, pull::definitions(&config, &name.into())?))
}

fn translate(name: &str, entry: &Map<String, Value>, home: &Path) -> Result<Upstream, String> {
    let text = |key: &str| entry.get(key).and_then(Value::as_str).map(str::trim);
    let pairs = |key: &str| {
        entry
            .get(key)
            .and_then(Value::as_object)
            .into_iter()
            .flatten()
            .map(|(name, value)| (name, plain(value)))
    };
    let (mut settings, mut secrets) = (toml::Table::new(), Vec::new());
    let mut keep_secret = |label: &str, value: String| {
        secrets.push((
            format!("secrets/{name}-{}-{}", secrets.len() + 1, upstream_name(label, |_| false)),
            value + "\n",
        ));
        toml::Value::from(secrets.last().map_or("", |(path, _)| path))
    };
    if entry.get("disabled") == Some(&Value::Bool(true)) {
        return Err("it is disabled".into());
    } else if entry.contains_key("envFile") {
        return Err("`envFile` is not read; move its variables into `env`".into());
    } else if text("type").or(text("transport")) == Some("sse") {
        return Err("the HTTP+SSE transport of 2024-11-05 is not supported".into());
    } else if let Some(url) = text("url").or(text("serverUrl")).or(text("httpUrl")) {
        settings.insert("url".into(), url.into());
        for (header, value) in pairs("headers") {
            let bearer = value
                .strip_prefix("Bearer ")
                .filter(|_| header.eq_ignore_ascii_case("authorization"));
            settings
                .extend(bearer.is_none().then(|| ("token_header".into(), header.as_str().into())));
            settings
                .insert("token_file".into(), keep_secret("token", bearer.unwrap_or(&value).into()));
        }
        return if pairs("headers").count() > 1 {
            Err("it has more than one header".into())
        } else {
            Ok(Upstream { settings, secrets })
        };
    }
    let cwd = home.join(text("cwd").unwrap_or_default());
    let program = text("command").ok_or("it has neither a `command` nor a `url`")?;
    if program.ends_with("aegis")
        && entry
            .get("args")
            .and_then(|arguments| arguments.get(0))
            .is_some_and(|first| first == "mcp")
    {
        return Err("it already runs through Aegis".into());
    }
    let program = find_program(program, &cwd)
        .ok_or_else(|| format!("there is no program `{}`", program.escape_debug()))?;
    let arguments = entry.get("args").and_then(Value::as_array).into_iter().flatten().map(plain);
    settings.insert(
        "command".into(),
        std::iter::once(program.to_string_lossy().into_owned())
            .chain(arguments)
            .collect::<Vec<_>>()
            .into(),
    );
    settings.insert("cwd".into(), cwd.to_string_lossy().as_ref().into());
    // A desktop client starts with a bare PATH, on which `npx` would not find `node`.
    let mut env =
        toml::Table::from_iter(std::env::var("PATH").map(|path| ("PATH".to_owned(), path.into())));
    for (key, value) in pairs("env") {
        let harmless =
            value.starts_with('/') || ["", "true", "false", "0", "1"].contains(&value.as_str());
        let value = match harmless {
            true => value.into(),
            false => toml::Table::from_iter([("file".to_owned(), keep_secret(key, value))]).into(),
        };
        env.insert(key.clone(), value);
    }
    settings.insert("env".into(), env.into());
    Ok(Upstream { settings, secrets })
}

/// A string, or a number where a string was meant.
fn plain(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// The entry with its variables filled in, since the client will no longer be there to do it.
fn expanded(entry: &Map<String, Value>) -> Result<Map<String, Value>, String> {
    fn expand(value: &mut Value) -> Result<(), String> {
        match value {
            Value::String(text) => fill_in(text).map(|filled| *text = filled),
            Value::Array(values) => values.iter_mut().try_for_each(expand),
            Value::Object(members) => members.values_mut().try_for_each(expand),
            _ => Ok(()),
        }
    }
    let mut entry = entry.clone();
    let mut reaching = entry.iter_mut().filter(|(key, _)| REPLACED.contains(&key.as_str()));
    reaching.try_for_each(|(_, value)| expand(value)).map(|()| entry)
}

/// Replaces `${NAME}`, `${env:NAME}` and `${NAME:-default}` from this process's environment.
fn fill_in(text: &str) -> Result<String, String> {
    let Some((before, (variable, after))) =
        text.split_once("${").and_then(|(before, rest)| Some((before, rest.split_once('}')?)))
    else {
        return Ok(text.to_owned());
    };
    let (name, default) =
        variable.split_once(":-").map_or((variable, None), |(name, default)| (name, Some(default)));
    let value =
        std::env::var(if name == "userHome" { "HOME" } else { name.trim_start_matches("env:") })
            .ok();
    let unknown = || {
        format!(
            "`${{{}}}` is no variable of this environment; set it, or write its value in",
            name.escape_debug()
        )
    };
    Ok([before, value.as_deref().or(default).ok_or_else(unknown)?, &fill_in(after)?].concat())
}

/// Links are kept: a virtual environment's `python` is one, and means another program once resolved.
fn find_program(program: &str, cwd: &Path) -> Option<PathBuf> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    let folders = if program.contains('/') {
        vec![cwd.to_owned()]
    } else {
        std::env::split_paths(&path).collect()
    };
    let runs = |path: &PathBuf| {
        path.metadata().is_ok_and(|file| file.is_file() && file.permissions().mode() & 0o111 != 0)
    };
    std::path::absolute(folders.into_iter().map(|folder| folder.join(program)).find(runs)?).ok()
}

/// The nearest name that an upstream can have.
fn upstream_name(given: &str, is_taken: impl Fn(&str) -> bool) -> String {
    let words = given
        .split(|c: char| !c.is_ascii_alphanumeric() && c != '_')
        .filter(|word| !word.is_empty());
    let base: String = words.collect::<Vec<_>>().join("-").chars().take(100).collect();
    let base = if base.is_empty() || base == "v1" { "server".to_owned() } else { base };
    let numbered = (2..).map(|number| format!("{base}-{number}"));
    std::iter::once(base.clone()).chain(numbered).find(|name| !is_taken(name)).unwrap_or_default()
}

/// By its name on `PATH`, if it has one. An upgrade may move what such a link points to.
fn this_program() -> std::io::Result<std::path::PathBuf> {
    let (own, folders) = (std::env::current_exe()?, std::env::var_os("PATH").unwrap_or_default());
    let mut named = std::env::split_paths(&folders).map(|folder| folder.join("aegis"));
    Ok(named
        .find(|it| it.is_absolute() && it.canonicalize().is_ok_and(|it| it == own))
        .unwrap_or(own))
}
