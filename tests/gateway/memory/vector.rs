//! Search by similarity, and the embeddings that the gateway fetches.

use super::*;

const EMBEDDED: &str = r#"memory.notes.embeddings = { upstream = "llm", model = "small" }
upstreams.llm.url = "TOOL"
upstreams.llm.tools.embed = { route = "POST /embeddings", cost = 1 }
"#;

/// Cats and everything else are at right angles.
fn start_with_embeddings(settings: &str, rules: &[&str]) -> Gateway {
    let gateway = start(&[EMBEDDED, settings].concat(), rules);
    gateway.tool.serves(|request| {
        let inputs = request["input"].as_array().cloned().unwrap_or(vec![request["input"].clone()]);
        let data = inputs.iter().enumerate().map(|(index, text)| {
            let embedding = if text.to_string().contains("cat") { [1, 0, 0] } else { [0, 1, 0] };
            json!({"index": index, "embedding": embedding})
        });
        respond(200, JSON, json!({"data": data.collect::<Value>()}).to_string())
    });
    gateway
}

#[test]
fn the_nearest_by_cosine_come_first_with_exact_scores() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    // Neighbours are closer together than eight bits can tell, and their lengths differ.
    let angle = |n: usize| 0.7 + n as f64 / 1000.0;
    let note = |n: usize| {
        let vector = [angle(n).cos(), angle(n).sin(), 0.0].map(|x| x * (1 + n) as f64);
        op("put", &format!("notes/{n}"), json!({"value": n, "vector": vector}))
    };
    agent.transact((0..15).rev().map(note).collect::<Value>()).expect(200);
    let found = agent.search(json!({"vector": [5, 0, 0]})).expect(200).json();
    assert_eq!(column(&found, "value"), (0..10).collect::<Value>());
    assert!((found["items"][3]["score"].as_f64().unwrap() - angle(3).cos()).abs() < 1e-5);

    agent.delete("notes/0").expect(200);
    agent.write("notes/1", json!({"value": 1, "vector": [-1, 0, 0]})).expect(200);
    agent.write("notes/14", json!({"value": "moved", "vector": [1, 0, 0]})).expect(200);
    let found = agent.search(json!({"vector": [1, 0, 0], "k": 3})).json();
    assert_eq!(column(&found, "value"), json!(["moved", 2, 3]));
}

#[test]
fn a_filter_wants_each_field_to_be_or_to_hold_one_of_its_values() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    let values = [
        json!("no fields"),
        json!({"topic": "law", "year": 2026, "more": {"topic": "tax"}}),
        json!({"topic": "tax", "year": 2024}),
        json!({"topic": ["law", "tax"], "year": 2025}),
        json!({"topic": "tax", "year": 2026}),
    ];
    for (n, value) in values.into_iter().enumerate() {
        agent
            .write(&format!("notes/{n}"), json!({"value": value, "vector": [1, n, 0]}))
            .expect(200);
    }
    for (filter, keys) in [
        (json!({"topic": "tax"}), json!(["2", "3"])),
        (json!({"topic": "tax", "year": [2025, 2026]}), json!(["3", "4"])),
        (json!({"year": "2026"}), json!([])),
    ] {
        let found = agent.search(json!({"vector": [1, 0, 0], "k": 2, "filter": filter})).json();
        assert_eq!((column(&found, "key"), found["exhausted"] == true), (keys, false), "{filter}");
    }
}

#[test]
fn a_search_gives_up_after_10_000_candidates() {
    let gateway = start("", &[NOTHING_UNTRUSTED_FOR_OTHER]);
    billing(&gateway, "a").write("notes/far", json!({"value": 1, "vector": [0, 1, 0]})).expect(200);
    let writer = billing(&gateway, "b").tainted();
    for batch in 0..101 {
        let note =
            |n| op("put", &format!("notes/{batch}-{n}"), json!({"value": 1, "vector": [1, 0, 0]}));
        writer.transact((0..100).map(note).collect::<Value>()).expect(200);
    }
    let found = other(&gateway, "a").search(json!({"vector": [1, 0, 0]})).expect(200).json();
    assert_eq!((&found["items"], &found["exhausted"]), (&json!([]), &json!(true)));
}

#[test]
fn a_vector_that_cannot_be_compared_is_refused() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    for vector in [json!([1, 0]), json!([0, 0, 0]), json!([1, "2", 3]), json!([1e300, 0, 0]), NULL]
    {
        agent.write("notes/k", json!({"value": 1, "vector": vector})).refused(400, "vector");
        agent.search(json!({"vector": vector})).refused(400, "vector");
    }
    agent.put("notes/k", 1).refused(400, "vector");
    agent.search(json!({"text": "cats"})).refused(400, "embeddings");
    agent.search(json!({"vector": [1, 0, 0], "k": 0})).expect(400);
    agent.send("POST /v1/search/profile", json!({"vector": [1, 0, 0]})).refused(404, "vector");
}

#[test]
fn text_is_embedded_without_its_findings_in_a_call_that_is_recorded_and_charged() {
    let limit = r#"limits = [{ id = "llm", actions = ["llm.*"], cost = 3, per = "1h" }]"#;
    let gateway = start_with_embeddings(limit, &[]);
    let agent = billing(&gateway, "a");
    agent.put("notes/cat", "the cat of ana@example.com").expect(200);
    agent.put("notes/dog", "a dog").expect(200);
    agent.write("notes/own", json!({"value": "a cat", "vector": [0, 0, 1]})).expect(200);
    let found = agent.search(json!({"text": format!("cat {CARD}"), "k": 1})).expect(200).json();
    assert_eq!(column(&found, "value"), json!(["the cat of ana@example.com"]));
    agent.put("notes/more", "a fourth").coded(429, "limit_exceeded");
    agent.get("notes/more").expect(404);

    let seen = gateway.tool.seen();
    let sent: Vec<_> = seen.iter().map(|seen| String::from_utf8_lossy(&seen.body)).collect();
    assert_eq!((seen.len(), &*seen[0].line), (3, "POST /embeddings"));
    assert_has(&sent[0], "the cat of [REDACTED:email]");
    assert_has(&sent[0], r#""small""#);
    assert_has(&sent[2], "cat [REDACTED:card]");
    let calls = gateway.listing("trace list --agent billing --action llm.embed");
    assert_eq!(calls.iter().filter(|record| record["admitted"] == true).count(), 3);
}

#[test]
fn nothing_is_embedded_for_a_denied_call_and_nothing_stored_without_an_embedding() {
    let rule = r#"forbid (principal == Agent::"other", action == Action::"llm.embed", resource);"#;
    let gateway = start_with_embeddings("", &[rule, NO_CARDS_IN]);
    let agent = billing(&gateway, "a");
    other(&gateway, "a").put("notes/k", "a cat").coded(403, "forbidden");
    agent.put("notes/k", CARD).coded(403, "forbidden");
    assert!(gateway.tool.seen().is_empty());
    for (status, body) in
        [(500, "{}"), (200, "{}"), (200, r#"{"data": [{"index": 0, "embedding": [1]}]}"#)]
    {
        gateway.tool.answers(status, JSON, body);
        agent.put("notes/k", "a cat").expect(502);
    }
    agent.get("notes/k").expect(404);
}

#[test]
fn the_embeddings_path_and_size_are_settings() {
    let settings = r#"memory.notes.embeddings = { upstream = "web", model = "small", path = "/v2/embed", shorten = true }"#;
    let gateway = start(settings, &[]);
    gateway.tool.answers(200, JSON, r#"{"data": [{"index": 0, "embedding": [1, 0, 0]}]}"#);
    billing(&gateway, "a").put("notes/k", "a cat").expect(200);
    assert_eq!(gateway.tool.last().line, "POST /v2/embed");
    assert_has(String::from_utf8_lossy(&gateway.tool.last().body), r#""dimensions":3"#);
}
