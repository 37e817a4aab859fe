//! Starts the gateway in a scratch folder, and talks to it as an agent and an operator would.

mod client;
mod issuer;
mod tool;

use std::io::{BufRead, BufReader};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use client::{Reply, Request, at_once, count, gunzip, gzip};
pub use issuer::{Signer, now};
use rustix::process::{Pid, Signal, kill_process};
pub use serde_json::{Value, json};
pub use tool::{Seen, Tool, respond, serve_tls};

pub const TOKEN: &str = "billing-token-0123456789";
pub const PERMIT_ALL: &str = "@id(\"all\") permit (principal, action, resource);\n";
pub const CAP: &str = r#"@id("cap") @reason("over the cap")
forbid (principal, action == Action::"pay.refund", resource) when { context.input.amount.greaterThan(decimal("500.0")) };
"#;
pub const ASK: &str = r#"@id("ask") @approval @reason("large refunds need a person")
forbid (principal, action == Action::"pay.refund", resource) when { context.input.amount.greaterThan(decimal("500.0")) };
"#;
/// A refund that `ASK` stops.
pub const LARGE: &str = r#"{"amount": 900, "to": "cus_7"}"#;
/// Each has the token `NAME-token`.
pub const PEOPLE: &str = r#"
agents.other = { token_env = "OTHER", groups = ["finance"] }
operators.viewer = { token_env = "VIEWER", role = "viewer" }
operators.risk = { token_env = "RISK", role = "approver", groups = ["risk"] }
operators.legal = { token_env = "LEGAL", role = "approver", groups = ["legal"] }
"#;
pub const JSON: &[(&str, &str)] = &[("content-type", "application/json")];
pub const EVENTS: &[(&str, &str)] = &[("content-type", "text/event-stream")];
pub const SANITIZE_CALLS: &str = "@id(\"clean\") @sanitize forbid (principal, action in [Action::\"call\", Action::\"write\"], resource);\n";
pub const SANITIZE_REPLIES: &str = "@id(\"clean-replies\") @sanitize forbid (principal, action == Action::\"receive\", resource);\n";
pub const NO_CARDS_BACK: &str = r#"@id("no-cards") forbid (principal, action == Action::"receive", resource) when { context.dlp.contains("card") };
"#;

/// `pay` is closed and `web` is open. Both lead to the one stand-in tool.
const CONFIG: &str = r#"
listen = "127.0.0.1:0"
admin_listen = "127.0.0.1:0"
memory.profile.tier = "persistent"
agents.billing.token_file = "billing.token"
agents.billing.groups = ["finance"]
upstreams.web.url = "TOOL"
upstreams.pay.url = "TOOL"
upstreams.pay.tools.refund = { route = "POST /refunds", cost = 0.01, input = { amount = "decimal", "to?" = "string", "meta?" = { tags = ["string"] } } }
upstreams.pay.tools.order = { route = "GET /orders/{id}", input = { id = "integer", "full?" = "boolean" } }
upstreams.pay.tools.export.route = "GET /orders/export"
upstreams.pay.tools.customer.route = "GET /customers/{name}.json"
upstreams.pay.tools.upload = { route = "PUT /files/{name}", opaque = true }
"#;

/// A handle depends on the keys, so tests that are not about handles have values redacted.
const REDACT: &str = "dlp.replace = { email = \"redact\", phone = \"redact\", card = \"redact\", ssn = \"redact\" }\n";

pub struct Gateway {
    pub folder: tempfile::TempDir,
    pub tool: Tool,
    pub address: String,
    pub admin: String,
    pub env: Vec<(&'static str, String)>,
    logs: Arc<Mutex<String>>,
    child: Option<Child>,
}

pub struct Output {
    pub code: i32,
    pub stdout: String,
    pub stderr: String,
}

impl Gateway {
    /// `settings` are dotted keys to add to the common config.
    pub fn start(settings: &str, policies: &[&str]) -> Self {
        let mut gateway = Self::prepare(settings, policies);
        gateway.run();
        gateway
    }

    /// With the usual replacements.
    pub fn start_with_handles(settings: &str, policies: &[&str]) -> Self {
        let mut gateway = Self::prepare_with_handles(settings, policies);
        gateway.run();
        gateway
    }

    pub fn prepare(settings: &str, policies: &[&str]) -> Self {
        Self::prepare_with_handles(&format!("{REDACT}{settings}"), policies)
    }

    pub fn prepare_with_handles(settings: &str, policies: &[&str]) -> Self {
        let (folder, tool) = (tempfile::tempdir().unwrap(), Tool::start());
        let hold = if settings.contains("approvals.hold") { "" } else { "approvals.hold = 0\n" };
        let config = format!("{CONFIG}{hold}{settings}")
            .replace("TOOL", &format!("http://{}", tool.address));
        let gateway = Self {
            folder,
            tool,
            address: String::new(),
            admin: String::new(),
            env: ["OTHER", "VIEWER", "RISK", "LEGAL"]
                .map(|name| (name, format!("{}-token", name.to_lowercase())))
                .into(),
            logs: Arc::default(),
            child: None,
        };
        gateway.write("aegis.toml", config);
        gateway.write("billing.token", TOKEN);
        gateway.write("policies/main.cedar", policies.concat());
        gateway
    }

    pub fn run(&mut self) {
        let mut command = aegis(self.folder.path());
        let mut child =
            command.arg("serve").envs(self.env.clone()).stderr(Stdio::piped()).spawn().unwrap();
        self.logs = Arc::default();
        let (logs, stderr) = (self.logs.clone(), BufReader::new(child.stderr.take().unwrap()));
        std::thread::spawn(move || {
            stderr
                .lines()
                .map_while(Result::ok)
                .for_each(|line| *logs.lock().unwrap() += &(line + "\n"))
        });
        let line = eventually("the gateway listens", || {
            assert!(child.try_wait().unwrap().is_none(), "the gateway exited: {}", self.logs());
            self.logs().lines().find(|line| line.contains(r#""listening""#)).map(str::to_owned)
        });
        let line: Value = serde_json::from_str(&line).unwrap();
        [self.address, self.admin] =
            ["listen", "admin_listen"].map(|key| line[key].as_str().unwrap().to_owned());
        self.child = Some(child);
    }

    pub fn pid(&self) -> Pid {
        Pid::from_child(self.child.as_ref().unwrap())
    }

    pub fn terminate(&self) {
        kill_process(self.pid(), Signal::TERM).unwrap();
    }

    pub fn wait_for_exit(&mut self) {
        let status =
            eventually("the gateway exits", || self.child.as_mut().unwrap().try_wait().unwrap());
        self.child = None;
        assert!(status.success(), "{}", self.logs());
    }

    pub fn stop(&mut self) {
        self.terminate();
        self.wait_for_exit();
    }

    pub fn kill(&mut self) {
        if let Some(mut child) = self.child.take() {
            child.kill().unwrap();
            child.wait().unwrap();
        }
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        std::fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        std::fs::write(self.path(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        std::fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn logs(&self) -> String {
        self.logs.lock().unwrap().clone()
    }

    /// A request as the agent `billing`. `line` is a method and a path.
    pub fn request(&self, line: &str) -> Request {
        self.request_with(TOKEN, line)
    }

    pub fn request_with(&self, token: &str, line: &str) -> Request {
        self.anonymous(line).header("authorization", &format!("Bearer {token}"))
    }

    pub fn anonymous(&self, line: &str) -> Request {
        Request::new(&self.address, line)
    }

    pub fn refund(&self, body: &str) -> Reply {
        self.request("POST /pay/refunds").json(body).send()
    }

    pub fn put(&self, key: &str, body: &str) -> Reply {
        self.request(&format!("PUT /v1/memory/profile/{key}")).json(body).send()
    }

    pub fn get(&self, key: &str) -> Reply {
        self.request(&format!("GET /v1/memory/profile/{key}")).send()
    }

    pub fn probe(&self, path: &str) -> Reply {
        Request::new(&self.admin, &format!("GET {path}")).send()
    }

    /// A request to the admin API, as the operator `admin`.
    pub fn operate(&self, line: &str) -> Request {
        Request::new(&self.admin, line).header("x-api-key", self.read("data/admin.token").trim())
    }

    /// The lines of a command that is given `--json`.
    pub fn listing(&self, arguments: &str) -> Vec<Value> {
        let text = self.output(&format!("{arguments} --json"));
        text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    /// Waits until the tool has been called so often.
    pub fn called(&self, times: usize) {
        eventually("the tool is called", || (self.tool.seen().len() >= times).then_some(()));
    }

    /// Waits until so many calls are held.
    pub fn holds(&self, calls: usize) {
        let held = || self.metric("aegis_approvals_held_calls") as usize;
        eventually("the calls are held", || (held() == calls).then_some(()));
    }

    pub fn crash(&mut self) {
        self.kill();
        self.run();
    }

    /// The value of the first series that starts with `name`.
    pub fn metric(&self, name: &str) -> f64 {
        let text = self.probe("/metrics").text();
        let line = text
            .lines()
            .find(|line| line.starts_with(name))
            .unwrap_or_else(|| panic!("no {name} in {text}"));
        line.rsplit(' ').next().unwrap().parse().unwrap()
    }

    pub fn cli(&self, arguments: &str) -> Output {
        let secrets = self.env.iter().filter(|_| arguments == "serve").cloned();
        run(aegis(self.folder.path()).args(arguments.split(' ')).envs(secrets))
    }

    /// A command as one of [`PEOPLE`].
    pub fn cli_as(&self, operator: &str, arguments: &str) -> Output {
        let mut command = aegis(self.folder.path());
        run(command
            .args(arguments.split(' '))
            .env("AEGIS_OPERATOR_TOKEN", format!("{operator}-token")))
    }

    /// The output of a command that must succeed.
    pub fn output(&self, arguments: &str) -> String {
        let output = self.cli(arguments);
        assert_eq!(output.code, 0, "aegis {arguments}: {}", output.stderr);
        output.stdout
    }

    /// The errors of a command that must fail its check.
    pub fn failure(&self, arguments: &str) -> String {
        let output = self.cli(arguments);
        assert_eq!(output.code, 1, "aegis {arguments}: {}{}", output.stdout, output.stderr);
        output.stderr
    }

    pub fn records(&self) -> Vec<Value> {
        self.listing("trace list")
    }

    /// Waits for a record that has all of these fields.
    pub fn record_with(&self, fields: Value) -> Value {
        let has = |record: &Value| {
            fields.as_object().unwrap().iter().all(|(key, value)| record[key] == *value)
        };
        eventually(&format!("a record has {fields}"), || self.records().into_iter().find(has))
    }

    pub fn decision_of(&self, reply: &Reply) -> Value {
        self.records().swap_remove(reply.seq())
    }

    pub fn outcome_of(&self, reply: &Reply) -> Value {
        self.record_with(json!({"kind": "outcome", "call": reply.seq()}))
    }
}

impl Drop for Gateway {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The binary, with none of this machine's settings.
pub fn aegis(folder: &Path) -> Command {
    let mut command = Command::new(env!("CARGO_BIN_EXE_aegis"));
    command.current_dir(folder).env_clear().stdin(Stdio::null());
    command
}

pub fn run(command: &mut Command) -> Output {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap();
    let (stdout, stderr) = (child.stdout.take().unwrap(), child.stderr.take().unwrap());
    let stdout = std::thread::spawn(|| std::io::read_to_string(stdout).unwrap());
    let stderr = std::thread::spawn(|| std::io::read_to_string(stderr).unwrap());
    let status = wait(|| child.try_wait().unwrap());
    let _ = (child.kill(), child.wait());
    let code = status.expect("the command never ended").code().unwrap();
    Output { code, stdout: stdout.join().unwrap(), stderr: stderr.join().unwrap() }
}

pub fn eventually<T>(what: &str, look: impl FnMut() -> Option<T>) -> T {
    wait(look).unwrap_or_else(|| panic!("gave up waiting until {what}"))
}

fn wait<T>(mut look: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        match look() {
            None if Instant::now() < deadline => std::thread::sleep(Duration::from_millis(5)),
            found => return found,
        }
    }
}

pub fn files_below(folder: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path());
    let mut files: Vec<_> = entries
        .flat_map(|path| if path.is_dir() { files_below(&path) } else { vec![path] })
        .collect();
    files.sort();
    files
}

/// A self-signed certificate for 127.0.0.1, and its key.
pub fn certificate() -> (String, String) {
    let made = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    (made.cert.pem(), made.signing_key.serialize_pem())
}

#[allow(deprecated, reason = "ring is the project's one provider")]
pub fn crypto() -> Arc<rustls::crypto::CryptoProvider> {
    rustls::crypto::ring::default_provider().into()
}

pub fn runtime() -> &'static tokio::runtime::Runtime {
    static RUNTIME: std::sync::LazyLock<tokio::runtime::Runtime> =
        std::sync::LazyLock::new(|| tokio::runtime::Runtime::new().unwrap());
    &RUNTIME
}

/// The handles in a text, in order.
pub fn handles(text: &str) -> Vec<String> {
    let handle = regex::Regex::new(r"[a-z]+_h1_[0-9a-z]{16}(@aegis\.example)?").unwrap();
    handle.find_iter(text).map(|found| found.as_str().to_owned()).collect()
}

#[track_caller]
pub fn assert_has(text: impl AsRef<str>, wanted: &str) {
    assert!(text.as_ref().contains(wanted), "no {wanted:?} in: {}", text.as_ref());
}
