//! The native memory API, and promise 6: the gateway assigns provenance.

use crate::harness::*;

#[test]
fn versions_count_up_through_writes_and_deletes() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let delete = || gateway.request("DELETE /v1/memory/profile/a%2Fb").send();
    gateway.get("a/b").refused(404, "no such item");
    delete().expect(404);
    let value = r#"{"n": 9007199254740993, "f": 1.10}"#;
    assert_eq!(gateway.put("a/b", r#"{"value":null}"#).expect(200).json()["version"], 1);
    let written = gateway.put("a%2Fb", &format!(r#"{{"value": {value}}}"#)).expect(200);
    let read = gateway.get("a/b").expect(200);
    assert_has(read.text(), value);
    assert_eq!(read.json()["version"], 2);

    let (write, read) = (gateway.decision_of(&written), gateway.decision_of(&read));
    assert_eq!(
        write["versions_written"],
        json!([{"memory_key": write["memory_key"], "version": 2}])
    );
    assert_eq!(
        read["versions_read"],
        json!([{"memory_key": write["memory_key"], "version": 2, "record": written.header("aegis-record")}])
    );
    assert_has(delete().expect(200).text(), value);
    gateway.get("a/b").expect(404);
    assert_eq!(gateway.put("a/b", r#"{"value":1}"#).json()["version"], 4);
}

#[test]
fn concurrent_writes_to_one_key_each_get_their_own_version() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let write = |n: usize| {
        gateway
            .request("PUT /v1/memory/profile/k")
            .json(&json!({"value": n}).to_string())
            .write()
            .unwrap()
    };
    let version = |connection| {
        let mut reply = Reply::head(connection).unwrap().expect(200);
        reply.finish().unwrap();
        reply.json()["version"].as_u64().unwrap()
    };
    let versions: Vec<_> =
        (0..30).map(write).collect::<Vec<_>>().into_iter().map(version).collect();
    assert_eq!(
        versions.iter().copied().collect::<std::collections::BTreeSet<_>>(),
        (1..=30).collect()
    );
    assert_eq!(
        gateway.get("k").json()["value"],
        versions.iter().position(|version| *version == 30).unwrap()
    );
}

#[test]
fn nothing_in_a_request_can_raise_provenance() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("k", r#"{"value":1,"author":"human"}"#).refused(400, "nothing else");
    let request = gateway
        .request("PUT /v1/memory/profile/k")
        .header("aegis-author", "human")
        .header("aegis-agent", "root");
    let request =
        request.header("traceparent", "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01");
    let written = request
        .json(r#"{"value":{"provenance":{"author":"system","writer":"root"}}}"#)
        .send()
        .expect(200);
    let record = gateway.decision_of(&written);
    let expected = json!({
        "writer": "billing", "author": "model", "session": record["session"], "labels": [], "written_at": record["time"],
        "record": written.header("aegis-record"), "policy_version": record["policy_version"],
        "parent_span": "b7ad6b7169203331", "content_hash": record["content_hash"],
    });
    assert_eq!(gateway.get("k").json()["provenance"], expected);
}

#[test]
fn an_item_expires_and_stays_expired() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("long", r#"{"value":1,"ttl":"1h"}"#).expect(200);
    gateway.put("short", r#"{"value":"older"}"#).expect(200);
    gateway.put("short", r#"{"value":1,"ttl":"50ms"}"#).expect(200);
    eventually("it has expired", || (gateway.get("short").status == 404).then_some(()));
    gateway.kill();
    gateway.run();
    gateway.get("short").expect(404);
    assert!(gateway.get("long").expect(200).json()["expires_at"].is_string());
}

#[test]
fn writes_are_judged_and_sanitized() {
    let no_cards = r#"forbid (principal, action == Action::"write", resource == Memory::"profile") when { context.dlp.contains("card") };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_CALLS, no_cards]);
    gateway.put("k", r#"{"value":["mail ana@example.com", 1.0]}"#).expect(200);
    gateway.put("k", r#"{"value":"4242424242424242"}"#).expect(403);
    assert_has(gateway.get("k").text(), r#"{"value":["mail [REDACTED:email]", 1.0],"version":1"#);
}

#[test]
fn an_item_passes_receive_on_its_way_back() {
    let rules = r#"
forbid (principal == Agent::"intern", action == Action::"read", resource);
@sanitize forbid (principal, action == Action::"receive", resource) when { context has item && context.item.writer == Agent::"billing" };"#;
    let mut gateway = Gateway::prepare(
        "agents.intern.token_file = \"intern\"",
        &[PERMIT_ALL, NO_CARDS_BACK, rules],
    );
    gateway.write("intern", "intern-token");
    gateway.run();
    gateway.put("mail", r#"{"value":"ana@example.com"}"#).expect(200);
    gateway.put("card", r#"{"value":"4242424242424242"}"#).expect(200);
    assert_eq!(gateway.get("mail").json()["value"], "[REDACTED:email]");
    gateway.get("card").refused(403, "no-cards");
    let deleted = gateway
        .anonymous("DELETE /v1/memory/profile/mail")
        .header("x-api-key", "intern-token")
        .send()
        .expect(200);
    assert_eq!(deleted.json().get("value"), None);
}

#[test]
fn bad_requests_name_their_cause_and_change_nothing() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    for (body, reason) in [
        ("", "invalid JSON"),
        ("[]", "value"),
        (r#"{"value":1,"value":2}"#, "repeated"),
        (r#"{"value":1,"ttl":5}"#, "`ttl`"),
        (r#"{"value":1,"ttl":"-1h"}"#, "`ttl`"),
    ] {
        gateway.put("k", body).refused(400, reason);
    }
    gateway.put(&"k".repeat(1025), r#"{"value":1}"#).refused(400, "1024 bytes");
    gateway
        .request("PUT /v1/memory/profile/k")
        .header("if-match", "\"1\"")
        .json(r#"{"value":1}"#)
        .send()
        .refused(400, "conditional");
    gateway.request("GET /v1/memory/other/k").send().refused(404, "namespace");
    assert_eq!(
        gateway.request("POST /v1/memory/profile/k").send().refused(405, "PUT").header("allow"),
        Some("GET, PUT, DELETE")
    );
    gateway.get("k").expect(404);
}
