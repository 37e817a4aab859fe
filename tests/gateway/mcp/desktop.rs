//! `aegis init --from` and `aegis mcp`.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Stdio};

use super::*;

const CLIENT: &str = "\u{FEFF}{\r\n // mine\r\n \"theme\": \"dark\", \"mcpServers\": {\r\n\
    \"My Files\": {\"command\": \"sh\", \"args\": [\"${NAME:-server}.sh\"], \"env\": {\"API_KEY\": \"hunter2\"}, \"autoApprove\": []},\r\n\
    \"broken\": {\"command\": \"false\"}, \"vague\": {\"command\": \"${workspaceFolder}/x\"},\r\n}}";

struct Front(Child, BufReader<ChildStdout>);

impl Front {
    /// Starts it as the client's file says, from another folder.
    fn start(entry: &Value) -> Self {
        let arguments =
            entry["args"].as_array().unwrap().iter().map(|argument| argument.as_str().unwrap());
        let mut command = std::process::Command::new(entry["command"].as_str().unwrap());
        command.args(arguments).args(["--exit-when-idle", "1s"]).current_dir("/").env_clear();
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let stdout = BufReader::new(child.stdout.take().unwrap());
        Self(child, stdout)
    }

    fn ask(&mut self, line: impl std::fmt::Display) -> Value {
        write!(self.0.stdin.as_ref().unwrap(), "{line}\r\n").unwrap();
        serde_json::from_str(&(&mut self.1).lines().next().unwrap().unwrap()).unwrap()
    }

    fn run_tool(&mut self, tool: &str) -> String {
        self.ask(call(tool, json!({})))["result"]["content"][0]["text"].as_str().unwrap().to_owned()
    }
}

impl Drop for Front {
    fn drop(&mut self) {
        let _ = (self.0.kill(), self.0.wait());
    }
}

fn imported() -> (Gateway, Value) {
    let folder = prepare("", &[]);
    folder.write("desktop/client.json", CLIENT);
    folder.write("desktop/server.sh", folder.read("server.sh"));
    let init = run(aegis(folder.folder.path()).env("PATH", "/usr/bin:/bin").args([
        "init",
        "--from",
        "desktop/client.json",
    ]));
    assert_eq!(init.code, 0, "{}", init.stderr);
    assert_has(&init.stderr, "`broken` is left as it was");
    assert_has(&init.stderr, "`${workspaceFolder}` is no variable");
    let rewritten = serde_json::from_str(&folder.read("desktop/client.aegis.json")).unwrap();
    (folder, rewritten)
}

#[test]
fn init_rewrites_a_copy_of_a_clients_file_and_keeps_secrets_out_of_the_config() {
    let (folder, rewritten) = imported();
    assert_eq!(folder.read("desktop/client.json"), CLIENT);
    let arguments = json!([
        "mcp",
        "My-Files",
        "--config",
        folder.path("desktop/aegis.toml").canonicalize().unwrap()
    ]);
    let files =
        json!({"autoApprove": [], "command": env!("CARGO_BIN_EXE_aegis"), "args": arguments});
    assert_eq!(
        rewritten,
        json!({"theme": "dark", "mcpServers": {"My Files": files, "broken": {"command": "false"}, "vague": {"command": "${workspaceFolder}/x"}}})
    );
    assert!(!folder.read("desktop/aegis.toml").contains("hunter2"));
    assert_has(folder.output("policy schema -c desktop/aegis.toml"), "My-Files.pid");
    assert_has(folder.failure("init --from desktop/client.json"), "already exists");
    assert_has(
        folder.failure("init again --from desktop/client.aegis.json"),
        "already runs through Aegis",
    );
}

#[test]
fn fronts_share_a_gateway_and_a_session_and_it_exits_when_they_have_gone() {
    let (folder, rewritten) = imported();
    let mut fronts = [(); 3].map(|()| Front::start(&rewritten["mcpServers"]["My Files"]));
    for front in &mut fronts {
        assert_eq!(
            front.ask(request("initialize", json!({})))["result"]["protocolVersion"],
            "2025-11-25"
        );
    }
    let [first, mut second, mut third] = fronts;
    drop(first);
    assert_eq!(second.run_tool("env"), "API_KEY=hunter2 ");
    assert_eq!(second.ask("not json")["error"]["code"], -32700);

    // A stdio client cannot start a new session, so the front does.
    let before = third.run_tool("pid");
    assert_has(third.run_tool("die"), "exited");
    assert_ne!(third.run_tool("pid").parse::<u32>().unwrap().to_string(), before);

    drop(third.0.stdin.take());
    assert!(third.0.wait().unwrap().success());
    drop(second);
    eventually("the gateway exits", || {
        folder.read("desktop/data/gateway.log").contains("\"stopped\"").then_some(())
    });
    assert_eq!(folder.read("desktop/data/gateway.log").matches("\"listening\"").count(), 1);
    let listed = folder.output("trace list --json --agent desktop -c desktop/aegis.toml");
    let sessions: std::collections::HashSet<_> = listed
        .lines()
        .map(|line| serde_json::from_str::<Value>(line).unwrap()["session"].to_string())
        .collect();
    assert_eq!(sessions.len(), 1);
}

#[test]
fn a_front_says_why_its_gateway_did_not_start() {
    let (folder, _) = imported();
    folder.write("desktop/policies/main.cedar", "permit (");
    assert_has(folder.failure("mcp My-Files -c desktop/aegis.toml"), "main.cedar:1");
    assert_has(folder.cli("mcp files -c desktop/aegis.toml").stderr, "did you mean `My-Files`");
}
