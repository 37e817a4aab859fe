use super::*;

/// A poisoned note, and a session that has read it.
fn poisoned(gateway: &Gateway) -> (usize, Agent<'_>) {
    let poison = save(billing(gateway, "w").tainted(), "profile/bank", "666");
    other(gateway, "r").value("profile/bank");
    (poison, other(gateway, "r"))
}

#[test]
fn it_previews_undoes_exactly_the_poison_and_can_itself_be_undone() {
    let gateway = begin("", &[]);
    let (clean, keys) =
        (billing(&gateway, "clean"), ["bank", "gone", "new", "since", "taken-over"]);
    let state = || keys.map(|key| current(&gateway, &format!("profile/{key}")));
    save(clean, "profile/bank", serde_json::from_str::<Value>("9007199254740993").unwrap());
    save(clean, "profile/gone", "kept");
    let (poison, reader) = poisoned(&gateway);
    reader.delete("profile/gone").expect(200);
    ["new", "new", "taken-over"]
        .iter()
        .for_each(|key| drop(reader.put(&format!("profile/{key}"), "bad")));
    save(clean, "profile/since", "good");
    save(clean, "profile/taken-over", "good");
    let before = state();

    let expected = json!({"restored": 2, "deleted": 1, "conflicts": 1});
    assert_eq!(totals(&ask(&gateway, format!("incident rollback {poison}"))), expected);
    assert_has(
        gateway.cli_as("risk", &format!("incident rollback {poison} --apply")).stderr,
        "`admin`",
    );
    assert_eq!(state(), before);
    let done = roll_back(&gateway, poison);
    let after = [json!(9007199254740993_u64), json!("kept"), NULL, json!("good"), json!("good")];
    assert_eq!((totals(&done), state()), (expected, after.clone()));
    let bank = clean.get("profile/bank").json();
    assert_eq!(
        (&bank["version"], &bank["provenance"]["restored"], clean.labels()),
        (&json!(3), &done["record"], json!([]))
    );
    assert_eq!(totals(&roll_back(&gateway, poison)), json!({"unchanged": 3, "conflicts": 1}));

    roll_back(&gateway, done["record"].as_str().unwrap());
    assert_eq!(state(), before);
    assert_eq!(
        billing(&gateway, "again").get("profile/bank").json()["provenance"]["labels"],
        json!(["untrusted"])
    );
    roll_back(&gateway, poison);
    assert_eq!(state(), after);
    assert_eq!(gateway.metric(r#"aegis_restores_total{kind="rollback",result="succeeded"}"#), 4.0);
    gateway.output("trace verify");
}

#[test]
fn logs_vectors_blobs_and_revocations_go_back_too() {
    let gateway = begin("", &[]);
    let clean = billing(&gateway, "clean");
    let cited = field(clean.append("events/a", 1), "ref");
    clean.append("events/b", 1);
    let note = field(clean.write("notes/n", json!({"value": "good", "vector": [1, 0, 0]})), "ref");
    let revoked = field(clean.put("profile/fact", "true"), "ref");
    let file = field(clean.upload("text/plain", "contract"), "key");
    let (poison, reader) = poisoned(&gateway);
    reader.append("events/a", "bad");
    for reference in [&cited, &revoked] {
        reader.call(&format!("DELETE /v1/refs/{reference}")).expect(200);
    }
    reader.delete("events/b").expect(200);
    reader.write("notes/n", json!({"value": "bad", "vector": [0, 1, 0]})).expect(200);
    reader.delete(&format!("files/{file}")).expect(200);
    let planted = field(reader.upload("text/plain", "malware"), "key");
    ["events/a", "events/b"].iter().for_each(|log| drop(clean.append(log, 2)));

    let done = roll_back(&gateway, poison);
    assert_eq!(totals(&done), json!({"restored": 5, "deleted": 2}));
    assert_eq!(
        [entries(&gateway, "events/a"), entries(&gateway, "events/b")],
        [json!([1, 2]), json!([1, 2])]
    );
    let nearest = clean.search(json!({"vector": [1, 0, 0]})).json();
    assert_eq!(
        (column(&nearest, "value"), column(&nearest, "score")),
        (json!(["good"]), json!([1.0]))
    );
    assert_eq!(clean.get(&format!("files/{file}")).expect(200).text(), "contract");
    clean.get(&format!("files/{planted}")).expect(404);
    assert_eq!(current(&gateway, "profile/fact"), "true");
    clean.call(&format!("GET /v1/refs/{note}")).expect(200);

    roll_back(&gateway, done["record"].as_str().unwrap());
    assert_eq!(
        [entries(&gateway, "events/a"), entries(&gateway, "events/b")],
        [json!(["bad", 2]), json!([2])]
    );
}

#[test]
fn poison_in_quarantine_is_discarded_and_poison_that_expired_is_undone() {
    let gateway = begin("memory.held.quarantine = true\n", &[]);
    let clean = billing(&gateway, "clean");
    ["held/k", "profile/brief"].iter().for_each(|path| drop(clean.put(path, "good")));
    let (poison, reader) = poisoned(&gateway);
    reader.put("held/k", "bad").expect(200);
    reader.write("profile/brief", json!({"value": "bad", "ttl": "1ms"})).expect(200);
    eventually("it expires", || current(&gateway, "profile/brief").is_null().then_some(()));
    roll_back(&gateway, poison);
    assert_eq!(gateway.listing("memory quarantine"), [NULL; 0]);
    assert_eq!([current(&gateway, "held/k"), current(&gateway, "profile/brief")], ["good"; 2]);
}

#[test]
fn a_store_that_is_down_or_has_no_undo_data_is_named_and_the_rest_is_done() {
    let stores = r#"upstreams.bare = { kind = "langgraph", url = "TOOL" }
        upstreams.down = { kind = "langgraph", url = "TOOL", undo = true }
    "#;
    let gateway = begin(stores, &[]);
    let (poison, reader) = poisoned(&gateway);
    gateway.tool.answers(200, JSON, "null");
    for store in ["bare", "down"] {
        reader
            .send(
                &format!("PUT /{store}/store/items"),
                json!({"namespace": ["n"], "key": "k", "value": {"a": 1}}),
            )
            .expect(200);
    }
    gateway.tool.answers(500, JSON, "{}");
    let output = gateway.cli(&format!("incident rollback {poison} --apply"));
    assert_eq!(output.code, 1);
    for said in ["`undo` was off", "it answered 500", "1 deleted, 2 failed"] {
        assert_has(&output.stdout, said);
    }
    assert_has(output.stderr, "2 items could not be restored");
    assert_eq!(current(&gateway, "profile/bank"), NULL);
    assert_eq!(gateway.metric(r#"aegis_restores_total{kind="rollback",result="succeeded"}"#), 0.0);
}

#[test]
fn it_works_with_no_gateway_running() {
    let mut gateway = begin("", &[]);
    let poison = poisoned(&gateway).0;
    gateway.stop();
    assert_eq!(totals(&roll_back(&gateway, poison)), json!({"deleted": 1}));
    gateway.run();
    assert_eq!(current(&gateway, "profile/bank"), NULL);
}

#[test]
fn a_file_that_a_clean_session_has_also_uploaded_is_not_deleted() {
    let gateway = begin("", &[]);
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    other(&gateway, "r").value("profile/bank");
    let file = field(other(&gateway, "r").upload("text/plain", "the terms"), "key");
    billing(&gateway, "clean").upload("text/plain", "the terms").expect(200);
    roll_back(&gateway, poison);
    assert_eq!(billing(&gateway, "look").get(&format!("files/{file}")).text(), "the terms");
}
