//! Tools that run once for each key, or one at a time.

use crate::harness::*;

const TOOLS: &str = r#"
upstreams.pay.tools.charge = { route = "POST /charges", cost = 1, once = { header = "Idempotency-Key" } }
upstreams.pay.tools.cancel = { route = "POST /cancel", once = { arguments = ["/order"] } }
upstreams.pay.tools.brief = { route = "POST /brief", once = { arguments = [""], within = "300ms" } }
upstreams.pay.tools.move = { route = "POST /move", one_at_a_time = { arguments = ["/account"] } }
limits = [{ id = "all", cost = 100, per = "1h" }]
"#;

fn start(more: &str, rules: &str) -> Gateway {
    Gateway::start(&[TOOLS, PEOPLE, more].concat(), &[PERMIT_ALL, rules])
}

fn charge(gateway: &Gateway, key: &str, body: &str) -> Request {
    gateway.request("POST /pay/charges").header("idempotency-key", key).json(body)
}

#[test]
fn a_repeat_gets_the_first_reply_as_the_rules_now_allow() {
    let mut gateway = start("", "");
    gateway.tool.answers(201, JSON, r#"{"id": "ch_1", "email": "ana@example.com"}"#);
    let first = charge(&gateway, "k1", r#"{"a": 1, "b": 2}"#).send().expect(201);
    gateway.outcome_of(&first);
    gateway.write("policies/more.cedar", SANITIZE_REPLIES);
    gateway.crash();
    let again = charge(&gateway, "\"k1\"", r#"{"b":2,"a":1}"#).send().expect(201);
    assert_eq!(
        (again.header("idempotent-replayed"), &again.json()["id"]),
        (Some("true"), &json!("ch_1"))
    );
    assert!(!again.text().contains("ana@"));
    assert_eq!(gateway.decision_of(&again)["first_record"], first.header("aegis-record").unwrap());
    assert_eq!(
        gateway.record_with(json!({"kind": "outcome", "call": again.seq()}))["executed"],
        "no"
    );

    let other = charge(&gateway, "k1", r#"{"a": 2}"#)
        .send()
        .coded(409, "duplicate")
        .refused(409, "other arguments");
    assert_eq!(
        [&other.json()["executed"], &other.json()["first_status"]],
        [&json!("yes"), &json!(201)]
    );
    gateway
        .request("POST /pay/charges")
        .json("{}")
        .send()
        .refused(400, "one `idempotency-key` header");
    assert_eq!((gateway.tool.seen().len(), &gateway.listing("budget")[0]["calls"]), (1, &json!(1)));
    gateway
        .request_with("other-token", "POST /pay/charges")
        .header("idempotency-key", "k1")
        .send()
        .expect(201);
    assert_eq!(gateway.tool.seen().len(), 2);
}

#[test]
fn concurrent_repeats_and_a_crash_cause_no_second_run() {
    let mut gateway = start("", "");
    let unanswered = gateway.tool.hangs();
    let calls: Vec<_> = (0..20).map(|_| charge(&gateway, "k1", "{}").start()).collect();
    gateway.called(1);
    assert_eq!(
        charge(&gateway, "k1", "{}").send().coded(409, "in_progress").header("retry-after"),
        Some("1")
    );
    gateway.crash();
    drop((unanswered, calls));
    for _ in 0..2 {
        assert_eq!(
            charge(&gateway, "k1", "{}").send().coded(409, "duplicate").json()["executed"],
            "unknown"
        );
        gateway.crash();
    }
    assert_eq!(gateway.tool.seen().len(), 1);
}

#[test]
fn an_argument_is_one_key_however_it_is_spelt_and_whoever_sends_it() {
    let gateway = start("", "");
    let cancel = |token, body| gateway.request_with(token, "POST /pay/cancel").json(body).send();
    cancel(TOKEN, r#"{"order": 7}"#).expect(200);
    for body in [r#"{"order": 7.0}"#, r#"{"order": "7.00"}"#, r#"{"order": 7, "why": "again"}"#] {
        cancel(TOKEN, body).coded(409, "duplicate");
    }
    cancel("other-token", r#"{"order": 7}"#).refused(409, "another caller");
    gateway.request("POST /pay/cancel").form("order=7").send().expect(409);
    cancel(TOKEN, r#"{"Order": 7}"#).refused(400, "needs `/order`");
    cancel(TOKEN, r#"{"order": 8}"#).expect(200);
    assert_eq!(gateway.tool.seen().len(), 2);
}

#[test]
fn a_key_is_free_again_after_its_window_or_if_the_call_was_never_sent() {
    let gateway = start(
        "upstreams.dead = { url = \"http://127.0.0.1:1\", tools.a = { route = \"POST /\", once.arguments = \"\" } }",
        "",
    );
    eventually("it runs again", || {
        gateway.request("POST /pay/brief").json("{}").send().expect(200);
        (gateway.tool.seen().len() == 2).then_some(())
    });
    (0..2).for_each(|_| drop(gateway.request("POST /dead").json("{}").send().expect(502)));
}

#[test]
fn calls_with_one_key_take_turns_and_an_unknown_outcome_keeps_the_turn() {
    let mut gateway = start("", "");
    let request = |gateway: &Gateway, account| {
        gateway.request("POST /pay/move").json(&json!({"account": account}).to_string())
    };
    let unanswered = gateway.tool.hangs();
    let (first, other) = (request(&gateway, 1).start(), request(&gateway, 2).start());
    gateway.called(2);
    request(&gateway, 1).send().coded(409, "in_progress");
    drop(unanswered);
    assert_eq!([first().status, other().status, request(&gateway, 1).send().status], [200; 3]);

    let _unanswered = (gateway.tool.hangs(), request(&gateway, 1).start());
    gateway.called(4);
    gateway.crash();
    request(&gateway, 1).send().refused(409, "may still be running");
}

#[test]
fn a_repeat_of_an_approved_call_asks_nobody() {
    let gateway =
        start("", r#"@approval forbid (principal, action == Action::"pay.charge", resource);"#);
    gateway
        .output(&format!("approvals approve {}", charge(&gateway, "k1", "{}").send().approval()));
    (0..2).for_each(|_| drop(charge(&gateway, "k1", "{}").send().expect(200)));
    assert_eq!((gateway.tool.seen().len(), gateway.listing("approvals list").len()), (1, 0));
}

#[test]
fn shadow_mode_sends_a_repeat_and_says_so() {
    let gateway = start("mode = \"shadow\"", "");
    let replies = [(); 2].map(|()| charge(&gateway, "k1", "{}").send().expect(200));
    assert_eq!(
        (gateway.tool.seen().len(), &gateway.decision_of(&replies[1])["code"]),
        (2, &json!("duplicate"))
    );
}

#[test]
fn a_stream_that_was_left_keeps_the_turn() {
    let gateway = start("", "");
    let request = || gateway.request("POST /pay/move").json(r#"{"account": 1}"#);
    let _working = gateway.tool.streams(EVENTS);
    let call = request().open().seq();
    gateway.record_with(json!({"call": call, "cut_short": true}));
    request().send().refused(409, "may still be running");
}

#[test]
fn a_kept_reply_does_not_give_away_what_was_opened_for_the_first_call() {
    let rules = r#"permit (principal, action in Action::"call", resource);
        @sanitize forbid (principal, action == Action::"receive", resource == Upstream::"web");
        permit (principal, action == Action::"reveal", resource == Upstream::"pay") unless { context.labels.contains("untrusted") };"#;
    let gateway = Gateway::start_with_handles(
        &format!("{TOOLS}upstreams.pay.tools.export.labels = [\"untrusted\"]"),
        &[rules],
    );
    gateway.tool.answers(200, JSON, r#"{"to": "ana@example.com"}"#);
    let body = gateway.request("GET /web/customer").send().text();
    assert_eq!(charge(&gateway, "k1", &body).send().text(), body);
    assert_has(String::from_utf8_lossy(&gateway.tool.last().body), "ana@example.com");
    gateway.request("GET /pay/orders/export").send().expect(200);
    assert_eq!(charge(&gateway, "k1", &body).send().expect(200).text(), body);
}
