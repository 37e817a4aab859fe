//! Writing, reading, listing and deleting items.

use super::*;

#[test]
fn an_item_expires_and_stays_expired() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("long", r#"{"value":1,"ttl":"1h"}"#).expect(200);
    gateway.put("short", r#"{"value":"older"}"#).expect(200);
    gateway.put("short", r#"{"value":1,"ttl":"50ms"}"#).expect(200);
    eventually("it has expired", || (gateway.get("short").status == 404).then_some(()));
    gateway.kill();
    gateway.run();
    gateway.get("short").coded(404, "expired");
    assert!(gateway.get("long").expect(200).json()["expires_at"].is_string());
}

#[test]
fn writes_are_judged_and_sanitized() {
    let no_cards = r#"forbid (principal, action == Action::"write", resource == Memory::"profile") when { context.dlp.contains("card") };"#;
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_CALLS, no_cards]);
    gateway.put("k", r#"{"value":["mail ana@example.com", 1.0]}"#).expect(200);
    gateway.put("k", r#"{"value":"4242424242424242"}"#).expect(403);
    assert_has(gateway.get("k").text(), r#""value":["mail [REDACTED:email]", 1.0]"#);
    assert_eq!(gateway.get("k").json()["version"], 1);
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
        (r#"{"value":1,"stale_after":"soon"}"#, "`stale_after`"),
        (r#"{"value":1,"vector":[1]}"#, "nothing else"),
    ] {
        gateway.put("k", body).refused(400, reason);
    }
    gateway.put(&"k".repeat(1025), r#"{"value":1}"#).refused(400, "1024 bytes");
    gateway
        .request("PUT /v1/memory/profile/k")
        .header("if-match", "\"1\"")
        .json(r#"{"value":1}"#)
        .send()
        .expect(412);
    gateway.request("GET /v1/memory/other/k").send().refused(404, "namespace");
    assert_eq!(
        gateway.request("POST /v1/memory/profile/k").send().refused(405, "PUT").header("allow"),
        Some("GET, PUT, DELETE")
    );
    gateway.get("k").expect(404);
}

#[test]
fn a_field_or_a_parameter_that_a_route_does_not_know_is_refused() {
    let gateway = start("views.brief = { tokens = 9, items = [{ key = \"profile/k\" }] }", &[]);
    let agent = billing(&gateway, "a");
    let reference = field(agent.put("profile/k", 1), "ref");
    let routes =
        "memory/profile/k memory/profile memory/events/k history/profile/k session views/brief";
    for route in routes.split(' ').chain([&*format!("refs/{reference}")]) {
        agent.call(&format!("GET /v1/{route}?verison=1")).expect(400);
    }
    for path in ["profile/k?version=x", "profile?limit=-1", "profile?after=x", "events/k?after=x"] {
        agent.get(path).expect(400);
    }
    for (line, mut body) in [
        ("POST /v1/memory/events/k", json!({"value": 1})),
        ("POST /v1/search/notes", json!({"vector": [1, 0, 0]})),
        ("POST /v1/transaction", json!({"operations": [put_op("profile/j", 1)]})),
        ("POST /v1/session/inbound", json!({"labels": []})),
    ] {
        agent.send(line, body.clone()).expect(200);
        body["author"] = "human".into();
        agent.send(line, body).expect(400);
    }
}

#[test]
fn an_absent_item_says_why() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    for namespace in ["profile", "notes", "pad"] {
        let path = &format!("{namespace}/k");
        let mut body = json!({"value": 1});
        if namespace == "notes" {
            body["vector"] = json!([1, 0, 0]);
        }
        agent.get(path).coded(404, "not_found");
        agent.write(path, body.clone()).expect(200);
        assert_eq!(
            agent.call(&format!("POST /v1/invalidate/{path}")).expect(200).json()["value"],
            1
        );
        agent.get(path).coded(404, "invalidated");
        agent.write(path, body).expect(200);
        assert_eq!(agent.keys(namespace, ""), ["k"]);
        agent.delete(path).expect(200);
        agent.get(path).coded(404, "not_found");
        assert!(agent.keys(namespace, "").is_empty());
    }
}

#[test]
fn an_old_item_is_marked_stale_by_its_own_setting_or_its_namespaces() {
    let gateway = start("memory.rates.stale_after = \"50ms\"", &[]);
    let agent = billing(&gateway, "a");
    agent.write("profile/fresh", json!({"value": 1, "stale_after": "1h"})).expect(200);
    agent.write("profile/old", json!({"value": 1, "stale_after": "50ms"})).expect(200);
    agent.put("rates/old", 1).expect(200);
    let stale = |path| agent.get(path).expect(200).json()["stale"] == true;
    eventually("both are stale", || (stale("profile/old") && stale("rates/old")).then_some(()));
    assert!(!stale("profile/fresh"));
    agent.request("GET /v1/memory/profile/old").header("if-none-match", "\"1\"").send().expect(200);
}

#[test]
fn pages_give_each_key_below_a_prefix_once() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    let mut keys: Vec<_> = (0..110).map(|n| format!("a/{}/{n:03}", n % 2)).collect();
    keys.extend(["a", "ab", "b/c/d/e/f/g", "b/c/d/e/x/g", "é"].map(String::from));
    keys.sort();
    for keys in keys.chunks(100) {
        let puts = keys.iter().map(|key| put_op(&format!("profile/{key}"), 1));
        agent.transact(puts.collect::<Value>()).expect(200);
    }
    for prefix in ["", "a", "a/", "a/1/", "a/1/00", "b/c/d/e/", "b/c/d/e/f/", "z/"] {
        let below: Vec<_> = keys.iter().filter(|key| key.starts_with(prefix)).cloned().collect();
        assert_eq!(agent.keys("profile", &format!("prefix={prefix}&limit=40")), below, "{prefix}");
    }
    assert_eq!(column(&agent.read("memory/profile"), "value"), json!(vec![1; 100]));
    assert_eq!(agent.value("profile/b/./c//d/e/x/../f/g"), 1);
    assert_eq!(agent.value("profile/%C3%A9"), 1);
}

#[test]
fn a_page_holds_at_most_max_results_and_max_body() {
    let gateway = start("http.max_body = 1000\nmemory.few.max_results = 2", &[]);
    let agent = billing(&gateway, "a");
    for n in 0..5 {
        agent.put(&format!("profile/{n}"), "x".repeat(400)).expect(200);
        agent.put(&format!("few/{n}"), n).expect(200);
    }
    for namespace in ["profile", "few"] {
        let page = agent.read(&format!("memory/{namespace}"));
        assert!(page["items"].as_array().unwrap().len() <= 2 && page["next"].is_string(), "{page}");
        assert_eq!(agent.keys(namespace, ""), ["0", "1", "2", "3", "4"]);
    }
}

#[test]
fn shadow_mode_stores_what_was_sent_and_still_refuses_what_a_store_would() {
    let settings = r#"mode = "shadow"
memory.orders = { schema = { type = "object" }, states = { start = ["draft"], next = { draft = ["paid"] } } }"#;
    let gateway = start(settings, &[SANITIZE_CALLS, NO_CARDS_IN, NOTHING_UNTRUSTED_FOR_OTHER]);
    let (writer, reader) = (billing(&gateway, "a").tainted(), other(&gateway, "a"));
    let value = json!([CARD, "ana@example.com"]);
    let written = writer.put("profile/k", value.clone()).expect(200);
    assert_eq!((written.decision(), written.header("aegis-enforced")), ("deny", Some("false")));
    assert_eq!(column(&reader.read("memory/profile"), "value"), json!([value]));
    assert_eq!(reader.labels(), json!(["untrusted"]));

    writer.write("profile/k", json!({"valeu": 1})).expect(400);
    writer.put("orders/1", 1).coded(400, "schema_violation");
    writer.put("orders/1", json!({"state": "paid"})).coded(409, "illegal_transition");
    writer.transact([op("check", "profile/k", json!({"if_match": 0}))]).expect(412);
}
