use super::*;

const ONCE: &str = r#"upstreams.pay.tools.charge = { route = "POST /charges", once.header = "Idempotency-Key" }
"#;
const CLEAN_EVENTS: &str =
    r#"@sanitize forbid (principal, action == Action::"write", resource == Memory::"events");"#;

#[test]
fn whoever_holds_all_the_keys_cannot_recover_an_erased_value() {
    let mut gateway = begin_with_handles(&[CAPTURE, ONCE].concat(), &[CLEAN_EVENTS, ASK]);
    let agent = billing(&gateway, "a");
    let first = save(agent, "profile/old", json!({"to": "Ana@Example.com"}));
    gateway.output("snapshot create profile monday");
    let poison = save(agent, "profile/old", "no longer has it");
    save(agent, "profile/by/ana@example.com", 1);
    agent
        .request("PUT /v1/memory/profile/escaped")
        .json(r#"{"value": "{\"a\": \"ana\\u0040example.com\"}"}"#)
        .send()
        .expect(200);
    save(agent, "profile/others", "diana@example.com, li.ana@example.com and ana@example.com.au");
    agent.write("notes/n", json!({"value": ANA, "vector": [0.6, 0.8, 0]})).expect(200);
    let file = field(
        agent.upload("application/pdf", [&[0xff; (256 << 10) - 5][..], ANA.as_bytes()].concat()),
        "key",
    );
    let kept = field(agent.upload("text/plain", "nothing personal"), "key");
    save(agent, "pad/note", ANA);
    agent.send("POST /v1/session/checkpoint", json!({})).expect(200);
    agent.append("events/log", ANA).expect(200);
    let handle = handles(&entries(&gateway, "events/log").to_string()).remove(0);
    mail(agent, ANA).expect(200);
    gateway.tool.answers(200, JSON, r#"{"receipt_to": "ana@example.com"}"#);
    agent.request("POST /pay/charges").header("idempotency-key", "k").json("{}").send().expect(200);
    let approval = agent.send("POST /pay/refunds", json!({"amount": 900, "to": ANA})).approval();
    gateway.output("keys rotate data hashing");
    let is_there = |gateway: &Gateway| {
        regex::Regex::new(r"[^a-z.]ana(@|\\+u0040)example\.com[^.]")
            .unwrap()
            .is_match(&everything_in(gateway, "data"))
    };
    assert_has(gateway.output(&format!("erase --value {ANA}")), "Nothing was changed");
    assert!(is_there(&gateway));

    let receipt = ask(&gateway, format!("erase --value {ANA} --apply"));
    let places = Vec::from_iter(receipt["erased"].as_object().unwrap().keys());
    assert_eq!(
        places,
        [
            "approvals",
            "captured_calls",
            "clues",
            "handles",
            "kept_replies",
            "scratch_items",
            "versions"
        ]
    );
    assert_has(receipt["remains"].to_string(), "keyed hashes in the trace");
    gateway.record_with(json!({"event": "erased", "by": "value", "erased": receipt["erased"]}));
    assert!(!is_there(&gateway));

    agent.get("profile/old?version=1").coded(404, "erased");
    for gone in [
        "profile/by/ana@example.com",
        "profile/escaped",
        "notes/n",
        "pad/note",
        &format!("files/{file}"),
    ] {
        agent.get(gone).expect(404);
    }
    assert_eq!(agent.keys("profile", ""), ["old", "others"]);
    assert_eq!(column(&agent.search(json!({"vector": [0.6, 0.8, 0]})).json(), "key"), json!([]));
    assert_eq!(agent.get(&format!("files/{kept}")).text(), "nothing personal");
    agent.send("POST /v1/reveal", json!({"text": handle})).coded(403, "unknown_handle");
    assert_eq!(gateway.cli(&format!("approvals approve {approval}")).code, 1);
    assert_eq!(gateway.output(&format!("trace find --value {ANA}")), "");

    assert_has(roll_back(&gateway, poison)["items"][0]["why"].to_string(), "was erased");
    for command in [
        "snapshot restore monday --apply",
        "incident replay --writes-since monday --apply",
        &format!("incident rollback {first} --apply"),
    ] {
        gateway.output(command);
    }
    gateway.stop();
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();
    gateway.run();
    gateway.output("trace verify");
    gateway.stop();
    assert!(!is_there(&gateway));
}

#[test]
fn an_end_users_items_calls_and_tokens_go_and_other_peoples_stay() {
    let mut gateway = begin(&format!("{CAPTURE}memory.own.owner = \"user\"\n"), &[]);
    for user in ["cus_seven", "cus_eight"] {
        let agent = billing(&gateway, user).acting_for(user);
        save(agent, &format!("own/diary-{}", &user[4..]), format!("private to {}", &user[4..]));
        save(
            agent,
            &format!("profile/{}", user.len() + usize::from(user == "cus_eight")),
            format!("shared of {}", &user[4..]),
        );
        mail(agent, format!("friend of {}", &user[4..]));
        gateway.output(&format!("token issue --agent billing --user {user}"));
    }
    assert_has(
        misuse(&gateway, "erase --user cus_seven --apply -m cus_seven"),
        "would stay in the trace",
    );
    gateway.output("erase --user cus_seven --apply");
    assert_eq!(gateway.listing("token list").len(), 1);
    gateway.stop();
    let all = everything_in(&gateway, "data");
    assert!(
        !all.contains("seven"),
        "{}",
        &all[all.find("seven").unwrap().saturating_sub(300)..][..400]
    );
    ["private to eight", "shared of eight", "friend of eight"]
        .iter()
        .for_each(|kept| assert_has(&all, kept));
    gateway.run();
    assert_eq!(billing(&gateway, "x").acting_for("cus_seven").keys("own", ""), [""; 0]);
}

#[test]
fn a_key_goes_with_all_of_its_versions_and_can_be_written_anew() {
    let mut gateway = begin("", &[]);
    let agent = billing(&gateway, "a");
    ["first-draft", "second-draft"]
        .iter()
        .for_each(|text| drop(agent.put("profile/case/4711", *text)));
    agent.append("events/case/4711", "an-entry");
    let other_item = field(agent.put("profile/other", "third-draft"), "ref");
    assert_eq!(
        ask(&gateway, "erase --key /case/4711 --namespace profile --apply")["erased"]["versions"],
        2
    );
    assert_eq!(entries(&gateway, "events/case/4711"), json!(["an-entry"]));
    gateway.output("erase --key case/4711 --apply");
    assert_has(misuse(&gateway, &format!("erase --item {other_item}")), "leave the version out");
    gateway.output(&format!("erase --item {} --apply", other_item.trim_end_matches("/1")));
    gateway.stop();
    assert!(
        ["-draft", "an-entry", "case/4711"]
            .iter()
            .all(|text| !everything_in(&gateway, "data").contains(text))
    );
    gateway.run();
    let agent = billing(&gateway, "a");
    assert_eq!(agent.put("profile/case/4711", "anew").json()["version"], 3);
    agent.append("events/case/4711", "anew").expect(200);
    assert_eq!([agent.keys("profile", ""), agent.keys("events", "")], [["case/4711"]; 2]);
}

#[test]
fn a_server_that_is_no_store_does_not_pass_for_an_empty_one() {
    let gateway = begin("upstreams.other = { kind = 'chroma', url = 'TOOL' }\n", &[]);
    gateway.tool.answers(200, JSON, r#"{"id": "m_1"}"#);
    assert_has(
        gateway.failure(&format!("erase --value {ANA} --apply")),
        "it may still be in the store `other`",
    );
}

#[test]
fn bad_input_and_a_store_that_is_down_are_named() {
    let gateway =
        begin("upstreams.down = { kind = \"langgraph\", url = \"http://127.0.0.1:1\" }\n", &[]);
    save(billing(&gateway, "a"), "profile/k", ANA);
    assert_has(misuse(&gateway, "erase --value an --apply"), "from 4 characters");
    assert_has(misuse(&gateway, "erase --key k --namespace profil"), "profile");
    assert_has(gateway.cli_as("risk", "erase --user someone").stderr, "`admin`");
    assert_has(
        gateway.failure(&format!("erase --value {ANA} --apply")),
        "it may still be in the store `down`",
    );
    assert_eq!(current(&gateway, "profile/k"), NULL);
    assert_has(gateway.record_with(json!({"event": "erased"}))["failed"].to_string(), "`down`");
}

#[test]
fn a_value_is_found_in_prose_that_quotes_json() {
    let gateway = begin("", &[]);
    save(billing(&gateway, "a"), "profile/k", r#"the tool said {"name": "Jos\u00e9 Ortega"}"#);
    let erased =
        run(aegis(gateway.folder.path()).args(["erase", "--value", "José Ortega", "--apply"]));
    assert_eq!((erased.code, current(&gateway, "profile/k")), (0, NULL), "{}", erased.stderr);
}

#[test]
fn a_key_is_no_longer_found_and_an_end_users_handles_no_longer_open() {
    let gateway = begin_with_handles("memory.own.owner = \"user\"\n", &[SANITIZE_CALLS]);
    let agent = billing(&gateway, "a").acting_for("cus_seven");
    save(agent, "profile/case/4711", 1);
    gateway.output("erase --key case/4711 --apply");
    assert_eq!(gateway.output("trace find --value case/4711"), "");

    save(agent, "own/contact", ANA);
    let handle = agent.value("own/contact");
    gateway.output("erase --user cus_seven --apply");
    agent.send("POST /v1/reveal", json!({"text": handle})).coded(403, "unknown_handle");
}
