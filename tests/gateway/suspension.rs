//! The kill switch.

use crate::harness::*;

const SMALL: &str = r#"{"amount": 1}"#;

#[test]
fn an_agent_a_session_or_a_tool_is_stopped_until_it_is_resumed() {
    let mut gateway = Gateway::start(&format!("mode = \"shadow\"{PEOPLE}"), &[PERMIT_ALL]);
    let statuses = |gateway: &Gateway| {
        let requests = [
            gateway.request("POST /pay/refunds").header("aegis-session", "run-7"),
            gateway.request("GET /pay/orders/1"),
            gateway.request("PUT /v1/memory/profile/a").json(r#"{"value": 1}"#),
            gateway
                .request_with("other-token", "POST /pay/refunds")
                .header("aegis-session", "run-7"),
        ];
        requests.map(|request| request.send().status)
    };
    let first = gateway.request("GET /web/a").header("aegis-session", "run-7").send();
    let by_hash = format!("--session {}", gateway.decision_of(&first)["session"].as_str().unwrap());
    for (what, expected) in [
        ("--agent billing", [403, 403, 403, 200]),
        ("--agent billing --session run-7", [403, 200, 200, 200]),
        (&by_hash, [403, 200, 200, 200]),
        ("--tool pay.refund", [403, 200, 200, 403]),
        ("--tool pay.*", [403, 403, 200, 403]),
        ("--tool write", [200, 200, 403, 200]),
    ] {
        gateway.output(&format!("suspend {what}"));
        assert_eq!(statuses(&gateway), expected, "{what}");
        gateway.crash();
        assert_eq!(
            (statuses(&gateway), gateway.listing("suspend --list").len()),
            (expected, 1),
            "{what}"
        );
        gateway.output(&format!("resume {what}"));
        assert_eq!(statuses(&gateway), [200; 4]);
    }
    assert!(!gateway.output("trace list --json").contains("run-7"));
    assert_has(gateway.failure("resume --agent billing"), "not suspended");
    assert_has(gateway.cli("suspend --tool pay.refnd").stderr, "did you mean `pay.refund`");
    assert_has(gateway.cli("suspend --session run-7").stderr, "needs its agent");
}

#[test]
fn it_ends_held_calls_waiting_calls_and_streams() {
    let gateway = Gateway::start("approvals.hold = \"50s\"", &[PERMIT_ALL, ASK]);
    let feed = gateway.tool.streams(EVENTS);
    let mut stream = gateway.request("GET /web/events").open();
    let _unanswered = gateway.tool.hangs();
    let [waiting, held] =
        [SMALL, LARGE].map(|body| gateway.request("POST /pay/refunds").json(body).start());
    gateway.called(2);
    gateway.holds(1);
    gateway.output("suspend --agent billing");

    assert_eq!(held().coded(403, "suspended").json()["executed"], "no");
    assert_eq!(waiting().coded(403, "suspended").json()["executed"], "unknown");
    assert!(stream.finish().is_err());
    eventually("the upstream's stream is closed", || feed.is_closed().then_some(()));
    assert_eq!(gateway.outcome_of(&stream)["code"], "suspended");
    gateway.output("approvals approve --all");
    gateway.refund(LARGE).coded(403, "suspended");
}

#[test]
fn it_works_with_no_gateway_running_and_with_broken_files() {
    let mut gateway = Gateway::prepare("", &[PERMIT_ALL]);
    assert_has(gateway.failure("suspend --agent billing"), "no gateway has ever run from data");
    gateway.run();
    let config = gateway.read("aegis.toml");
    gateway.write("aegis.toml", format!("{config}\ncals = [5"));
    gateway.output("suspend --tool write");
    gateway.put("a", r#"{"value": 1}"#).coded(403, "suspended");
    gateway.write("aegis.toml", format!("datadir = \"elsewhere\"\n{config}"));
    assert_has(gateway.failure("suspend --agent billing"), "did you mean `data_dir`");
    gateway.write("aegis.toml", config);
    gateway.stop();
    gateway.write("policies/main.cedar", "not cedar");
    assert_has(gateway.cli("suspend --agent billing -m looping").stderr, "no gateway is running");
    gateway.write("policies/main.cedar", PERMIT_ALL);
    gateway.run();
    gateway.refund(SMALL).refused(403, "an operator has suspended the agent `billing`");
    gateway.record_with(
        json!({"kind": "operator", "operator": "admin", "action": "suspend", "comment": "looping"}),
    );
}
