//! A namespace's schema, size, retention and cost, and mistakes in its config.

use super::*;

#[test]
fn a_schema_is_checked_after_sanitizing_and_without_formats() {
    let settings = "memory.profile.schema = \"mail.json\"\nmemory.events.schema = { type = \"string\", pattern = \"@\" }";
    let mut gateway = prepare(settings, &[SANITIZE_CALLS]);
    gateway.write(
        "mail.json",
        r#"{"required": ["to"], "properties": {"to": {"type": "string", "format": "email"}}}"#,
    );
    gateway.run();
    let agent = billing(&gateway, "a");
    agent.put("profile/k", json!({"to": "ana@example.com"})).expect(200);
    let refused = agent.put("profile/k", json!({"to": ["quokka"]})).coded(400, "schema_violation");
    assert!(!refused.refused(400, "to").text().contains("quokka"));
    agent.transact([put_op("profile/k", json!({}))]).coded(400, "schema_violation");
    assert_eq!(agent.value("profile/k"), json!({"to": "[REDACTED:email]"}));
    agent.append("events/k", "@ noon").expect(200);
    agent.append("events/k", "ana@example.com").coded(400, "schema_violation");
}

#[test]
fn a_value_may_be_as_large_as_max_size() {
    let settings =
        ["profile", "pad", "events", "files"].map(|it| format!("memory.{it}.max_size = 100\n"));
    let gateway = start(&settings.concat(), &[]);
    let agent = billing(&gateway, "a");
    for (size, status) in [(100, 200), (101, 413)] {
        let value = &*"x".repeat(size - 2);
        let streamed =
            agent.request("POST /v1/memory/files").chunked("image/png", &vec![0xFF; size]);
        let replies = [
            agent.put("profile/k", value),
            agent.put("pad/k", value),
            agent.append("events/k", value),
            agent.transact([put_op("profile/k", value)]),
            agent.upload("text/plain", "x".repeat(size)),
            streamed.send(),
        ];
        assert_eq!(replies.map(|reply| reply.status), [status; 6]);
    }
}

#[test]
fn retention_and_a_default_ttl_end_items_in_every_tier() {
    for (setting, own_ttl_holds) in [("retention", false), ("ttl", true)] {
        let settings = ["profile", "pad", "events", "notes", "files"]
            .map(|it| format!("memory.{it}.{setting} = \"50ms\"\n"));
        let gateway = start(&settings.concat(), &[]);
        let agent = billing(&gateway, "a");
        agent.write("profile/own", json!({"value": 1, "ttl": "1h"})).expect(200);
        agent.put("pad/k", 1).expect(200);
        agent.append("events/k", 1).expect(200);
        agent.write("notes/k", json!({"value": 1, "vector": [1, 0, 0]})).expect(200);
        let blob = field(agent.upload("text/plain", "1"), "key");
        agent.put("profile/k", 1).expect(200);
        eventually("the last is gone", || (agent.get("profile/k").status == 404).then_some(()));

        agent.get("pad/k").expect(404);
        agent.get(&format!("files/{blob}")).coded(404, "expired");
        let found = agent.search(json!({"vector": [1, 0, 0]})).json();
        for page in [found, agent.read("memory/events/k"), agent.read("memory/notes")] {
            assert_eq!(page["items"], json!([]), "{setting}");
        }
        assert_eq!(agent.get("profile/own").status == 200, own_ttl_holds);
    }
}

#[test]
fn calls_are_charged_to_the_limits_on_their_actions() {
    let settings = r#"memory.profile.cost = { read = 0.001, write = 0.01, delete = 0 }
limits = [{ id = "memory", actions = ["read", "write", "delete"], cost = 0.021, per = "1h" }]"#;
    let gateway = start(settings, &[]);
    let agent = billing(&gateway, "a");
    let statuses = [1, 2, 3].map(|n| agent.put("profile/k", n).status);
    assert_eq!((statuses, agent.value("profile/k")), ([200, 200, 429], json!(2)));
    agent.transact([put_op("profile/k", 4)]).coded(429, "limit_exceeded");
    agent.get("profile/k").coded(429, "limit_exceeded");
    agent.delete("profile/k").expect(200);
}

#[test]
fn a_mistake_in_the_config_is_named() {
    let view = |item| format!("views.v = {{ tokens = 9, items = [{item}] }}");
    let fact = |fact| {
        format!(
            "upstreams.pay.tools.payout = {{ route = \"POST /p\", input = {{ to = \"string\" }}, memory.account = {fact} }}"
        )
    };
    for (settings, named) in [
        ("memory.a.tier = \"vectro\"", "vector"),
        ("memory.a.quarantin = true", "quarantine"),
        ("memory.a.owner = \"team\"", "session"),
        ("memory.a.max_results = 10001", "max_results"),
        ("memory.a.schema = \"absent.json\"", "absent.json"),
        ("memory.a.schema = { type = \"strnig\" }", "schema"),
        ("memory.a.tier = \"vector\"", "dimensions"),
        ("memory.a = { tier = \"vector\", dimensions = 4097 }", "dimensions"),
        ("memory.a.dimensions = 3", "dimensions"),
        ("memory.a.sliding = true", "sliding"),
        ("memory.events.max_entries = 10001", "max_entries"),
        ("memory.events.states = { start = [\"a\"], next = {} }", "states"),
        ("memory.a.states = { at = \"state\", start = [\"a\"], next = {} }", "at"),
        ("memory.notes.embeddings = { upstream = \"opnai\", model = \"m\" }", "opnai"),
        ("agents.a.author = \"human\"", "system"),
        (&view("{ key = \"profiel/k\" }"), "profiel"),
        (&view("{ key = \"events/k\" }"), "events"),
        (&view("{ key = \"profile/k\", groups = [\"finanse\"] }"), "finanse"),
        (&view("{ key = \"profile/k\", states = [\"paid\"] }"), "state"),
        (&fact("{ key = \"profiel/{to}\", type = {}, max_age = \"1m\" }"), "profiel"),
        (&fact("{ key = \"profile/{too}\", type = {}, max_age = \"1m\" }"), "`too`"),
    ] {
        let checked = prepare(settings, &[]).cli("policy check");
        assert!(
            checked.code == 1 && checked.stderr.contains(named),
            "{settings}: {}",
            checked.stderr
        );
    }
    let warned = prepare("memory.a.quarantine = [\"untrustde\"]", &[]).cli("policy check");
    assert_has(warned.stderr, "did you mean `untrusted`");
}

#[test]
fn a_write_cannot_outlast_its_namespaces_staleness_or_expire_out_of_its_state() {
    let settings = r#"memory.profile.stale_after = "1ms"
memory.orders.states = { start = ["draft"], next = { draft = ["paid"] } }"#;
    let gateway = start(settings, &[]);
    let agent = billing(&gateway, "a");
    agent.write("profile/k", json!({"value": 1, "stale_after": "365d"})).expect(200);
    eventually("it is stale", || (agent.read("memory/profile/k")["stale"] == true).then_some(()));
    agent
        .write("orders/k", json!({"value": {"state": "draft"}, "ttl": "1s"}))
        .refused(400, "no `ttl`");
}
