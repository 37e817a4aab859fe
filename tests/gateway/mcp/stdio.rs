//! Servers that the gateway starts.

use rustix::process::{Pid, test_kill_process};

use super::*;

fn spawning(more: &str) -> Gateway {
    let settings = format!(
        "upstreams.srv.command = [\"/bin/sh\", \"server.sh\"]\nagents.other.token_file = \"other.token\"\n{more}"
    );
    let mut gateway = prepare(&settings, &[PERMIT_ALL]);
    gateway.write("key", "from-a-file\r\n");
    gateway.env =
        [("PATH", "/usr/bin:/bin"), ("HOME", "/home/a"), ("PRIVATE", "1"), ("PASSED", "2")]
            .map(|(name, value)| (name, value.to_owned()))
            .into();
    gateway.run();
    gateway
}

fn said(request: Request) -> String {
    request.send().expect(200).messages().pop().unwrap()["result"]["content"][0]["text"]
        .as_str()
        .unwrap()
        .to_owned()
}

fn run_tool(gateway: &Gateway, session: &str, tool: &str) -> String {
    said(gateway.post(Some(session), &call(tool, json!({}))))
}

fn wait_until_gone(pid: &str) {
    eventually("the server has gone", || {
        test_kill_process(Pid::from_raw(pid.parse().unwrap()).unwrap()).err()
    });
}

#[test]
fn each_session_has_its_own_server_with_only_the_named_environment() {
    let mut gateway = spawning(
        r#"upstreams.srv.env = { A = "text", B = { file = "key" }, C = { env = "PASSED" } }"#,
    );
    let sessions = [(); 2].map(|()| gateway.initialize());
    assert_eq!(run_tool(&gateway, &sessions[0], "env"), "A=text B=from-a-file C=2 HOME=/home/a ");
    let pids = sessions.each_ref().map(|session| run_tool(&gateway, session, "pid"));
    assert_ne!(pids[0], pids[1]);
    gateway.request("DELETE /srv").header("mcp-session-id", &sessions[0]).send().expect(200);
    wait_until_gone(&pids[0]);
    gateway.post(Some(&sessions[0]), &call("pid", json!({}))).send().expect(404);
    assert_eq!(run_tool(&gateway, &sessions[1], "pid"), pids[1]);

    let pid = call("pid", json!({}));
    assert_eq!(said(gateway.post(None, &pid)), said(gateway.post(None, &pid)));
    assert_ne!(said(gateway.post(None, &pid)), said(gateway.post_as_other(&pid)));
    gateway.stop();
    wait_until_gone(&pids[1]);
}

#[test]
fn sessions_that_share_a_server_keep_their_own_ids() {
    let gateway = spawning("upstreams.srv.shared = true");
    let sessions = [(); 2].map(|()| gateway.initialize());
    assert_eq!(run_tool(&gateway, &sessions[0], "pid"), run_tool(&gateway, &sessions[1], "pid"));
    assert_eq!(gateway.read("heard").matches("initialize").count(), 1);

    let _unanswered = gateway.post(Some(&sessions[0]), &call("never", json!({}))).write().unwrap();
    eventually("the call has arrived", || gateway.read("heard").contains("never").then_some(()));
    let progress =
        request("tools/call", json!({"name": "progress", "_meta": {"progressToken": "mine"}}));
    let messages = gateway.post(Some(&sessions[1]), &progress).send().messages();
    assert_eq!(
        [&messages[0]["params"]["progressToken"], &messages[1]["id"]],
        [&json!("mine"), &json!(7)]
    );

    let cancel =
        json!({"jsonrpc": "2.0", "method": "notifications/cancelled", "params": {"requestId": 7}});
    for session in [&sessions[1], &sessions[0]] {
        gateway.post(Some(session), &cancel).send().expect(202);
    }
    run_tool(&gateway, &sessions[1], "pid");
    assert_eq!(gateway.read("heard").matches("requestId").count(), 1);
    assert_has(gateway.read("heard"), r#""requestId":4"#);
}

#[test]
fn a_servers_question_reaches_the_client_and_the_answer_comes_back() {
    let gateway = spawning("");
    let session = gateway.initialize();
    let pretty = format!("{:#}", call("ask", json!({}))).replace(": ", ":");
    let mut reply =
        gateway.request("POST /srv").header("mcp-session-id", &session).json(&pretty).open();
    reply.read_until("sure?\"}}\n\n");
    gateway
        .post(Some(&session), &json!({"jsonrpc": "2.0", "id": "q", "result": {"action": "accept"}}))
        .send()
        .expect(202);
    reply.finish().unwrap();
    assert_has(reply.text(), "accepted");
}

#[test]
fn noise_an_oversized_line_and_a_death_are_recorded_and_spare_other_sessions() {
    let mut gateway = spawning("http.max_body = 2000");
    let [session, bystander] = [(); 2].map(|()| gateway.initialize());
    assert_eq!(run_tool(&gateway, &session, "noise"), "quiet");
    assert_has(run_tool(&gateway, &session, "huge"), "over 2000 bytes");
    assert_eq!(run_tool(&gateway, &session, "noise"), "quiet");
    assert_has(run_tool(&gateway, &session, "die"), "exited (exit status: 3)");
    gateway.post(Some(&session), &call("pid", json!({}))).send().expect(404);
    assert_eq!(run_tool(&gateway, &bystander, "noise"), "quiet");
    gateway.record_with(json!({"event": "server_fault", "fault": "exited (exit status: 3)"}));
    gateway.stop();
    let faults =
        gateway.records().iter().filter(|record| record["event"] == "server_fault").count();
    assert_eq!(faults, 4);
    assert!(!(gateway.output("trace list --json") + &gateway.logs()).contains("ana@"));
}

#[test]
fn sessions_are_limited_in_number_and_in_idle_time() {
    let gateway =
        spawning("upstreams.srv.max_sessions = 1\nupstreams.srv.session_timeout = \"2s\"");
    let idle = gateway.initialize();
    let listening = gateway.initialize();
    let listener =
        gateway.request("GET /srv").header("mcp-session-id", &listening).open().expect(200);
    gateway.post(Some(&idle), &call("pid", json!({}))).send().expect(404);
    assert_has(
        gateway.post(None, &request("initialize", json!({}))).send().expect(503).text(),
        "max_sessions",
    );
    let pid = run_tool(&gateway, &listening, "pid");
    drop(listener);
    wait_until_gone(&pid);
}

#[test]
fn a_server_that_cannot_start_is_named() {
    let gateway = start("upstreams.srv.command = [\"./absent\"]", &[PERMIT_ALL]);
    assert_has(
        gateway.rpc(&request("initialize", json!({})))["error"]["message"].as_str().unwrap(),
        "cannot start the server `srv`",
    );
}

#[test]
fn a_server_that_two_agents_share_cannot_put_a_question_to_either() {
    let gateway = spawning("upstreams.srv.shared = true");
    said(gateway.post_as_other(&call("pid", json!({}))));
    let _waiting = gateway.post(None, &call("ask", json!({}))).write().unwrap();
    eventually("the server is told", || {
        gateway.read("heard").contains("cannot tell which session").then_some(())
    });
}
