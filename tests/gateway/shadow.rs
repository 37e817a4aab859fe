//! Promise 5: shadow mode changes nothing.

use crate::harness::*;

const SHADOW: &str = "mode = \"shadow\"\nhttp.max_body = 2000\n";

#[test]
fn the_same_bytes_flow_and_the_record_says_what_would_have_happened() {
    let gateway = Gateway::start(SHADOW, &[PERMIT_ALL, CAP, SANITIZE_CALLS]);
    let oversized = "x".repeat(300_000);
    let cases = [
        ("/refunds", r#"{"amount":9000}"#, "forbidden"),
        ("//refunds/?to=a%40example.com", r#"{"amount":1,"n":"a@example.com"}"#, "sanitized"),
        ("/refunds", r#"{"amount":1,"amount":2}"#, "ambiguous"),
        ("/refunds", "{", "malformed"),
        ("/refunds", &oversized, "too_large"),
        ("/./undeclared", "{}", "unknown_tool"),
        ("/a%2fb", "{}", "ambiguous"),
    ];
    for (target, body, code) in cases {
        let request =
            || gateway.request(&format!("POST /pay{target}")).header("accept-encoding", "br");
        for request in
            [request().json(body), request().chunked("application/json", body.as_bytes())]
        {
            let reply = request.send().expect(200);
            let (seen, record) = (gateway.tool.last(), gateway.decision_of(&reply));
            assert_eq!((seen.line, &seen.body[..]), (format!("POST {target}"), body.as_bytes()));
            assert_eq!(seen.headers["accept-encoding"], "br");
            assert_eq!((&record["code"], &record["enforced"]), (&json!(code), &json!(false)));
            assert_eq!(reply.header("aegis-enforced"), Some("false"));
        }
    }
    gateway.anonymous("GET /web/a").send().expect(401);
}

#[test]
fn replies_come_back_unchanged() {
    let gateway = Gateway::start(SHADOW, &[PERMIT_ALL, SANITIZE_REPLIES, NO_CARDS_BACK]);
    let oversized = "a@example.com ".repeat(20_000).into_bytes();
    let cases: [(&[_], _); 5] = [
        (&[("content-encoding", "gzip")], gzip("4242424242424242")),
        (&[("content-encoding", "gzip")], b"not gzip".to_vec()),
        (&[("content-encoding", "br")], b"unreadable".to_vec()),
        (&[("content-type", "text/plain")], oversized),
        (
            &[("content-type", "text/event-stream")],
            b"data: a@example.com\r\n\r\ndata: 4242424242424242".to_vec(),
        ),
    ];
    for (headers, body) in cases {
        gateway.tool.answers(200, headers, body.clone());
        assert!(gateway.request("GET /web/a").send().expect(200).body == body, "{headers:?}");
    }
    for decision in ["deny", "sanitize"] {
        gateway.record_with(json!({"action": "receive", "decision": decision, "enforced": false}));
    }
}

#[test]
fn memory_is_written_as_sent_and_keeps_its_provenance() {
    let gateway = Gateway::start(SHADOW, &[SANITIZE_CALLS]);
    assert_eq!(gateway.put("k", r#"{"value":"a@example.com"}"#).expect(200).decision(), "deny");
    let item = gateway.get("k").expect(200).json();
    assert_eq!([&item["value"], &item["provenance"]["writer"]], ["a@example.com", "billing"]);
}

#[test]
fn an_agent_or_an_upstream_has_its_own_mode_and_enforcing_wins() {
    let cases = [
        ("agents.billing.mode = \"shadow\"", 200),
        ("upstreams.pay.mode = \"shadow\"", 200),
        ("mode = \"shadow\"\nupstreams.pay.mode = \"enforce\"", 403),
        ("agents.billing.mode = \"shadow\"\nupstreams.pay.mode = \"enforce\"", 403),
        ("agents.billing.mode = \"enforce\"\nupstreams.pay.mode = \"shadow\"", 403),
    ];
    for (settings, status) in cases {
        Gateway::start(settings, &[]).refund("{}").expect(status);
    }
}

#[test]
fn one_policy_can_be_on_trial() {
    let gateway = Gateway::start("", &[PERMIT_ALL, "@shadow ", CAP]);
    let record = gateway.decision_of(&gateway.refund(r#"{"amount":9000}"#).expect(200));
    assert_eq!((&record["decision"], &record["enforced"]), (&json!("allow"), &json!(true)));
    assert_eq!(record["shadow"], json!({"decision": "deny", "policy_ids": ["cap"]}));
}

#[test]
fn a_policy_on_trial_holds_no_reply_back() {
    let gateway = Gateway::start("", &[PERMIT_ALL, "@shadow ", NO_CARDS_BACK]);
    gateway.tool.answers(200, &[("content-encoding", "br")], "unreadable");
    assert_eq!(gateway.refund("{}").expect(200).text(), "unreadable");
}
