use super::*;

fn found(gateway: &Gateway, value: &str) -> Vec<usize> {
    let output =
        run(aegis(gateway.folder.path()).args(["trace", "find", "--json", "--value", value]));
    assert_eq!(output.code, 0, "{}", output.stderr);
    let records = output.stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    records.map(|record| record["seq"].as_u64().unwrap() as usize).collect()
}

#[test]
fn a_record_is_found_by_a_recipient_a_reply_id_a_key_or_a_text() {
    let mut gateway = begin("", &[]);
    let agent = billing(&gateway, "a");
    gateway.tool.answers(200, JSON, r#"{"id": "msg_41"}"#);
    let to_ana = mail(agent, "Ana@Example.com").expect(200).seq();
    gateway.tool.answers(200, JSON, r#"{"id": "msg_42"}"#);
    let to_many = agent.send("POST /web/x", json!({"cc": ["team-7", "+1 415 555 0132"]})).seq();
    let other = mail(agent, "ben@example.com").seq();
    let note = save(agent, "profile/notes/monday", json!({"text": "Pay to account 666", "n": 1}));
    agent.put("pad/secret", "only in memory").expect(200);
    gateway.stop();
    gateway.run();
    for (value, records) in [
        (ANA, vec![to_ana]),
        (" Ana Lima <ANA@example.com>\n", vec![to_ana]),
        ("msg_42", vec![other]),
        ("team-7", vec![to_many]),
        ("(415) 555-0132", vec![to_many]),
        ("/notes/monday", vec![note]),
        ("pay  to account\u{a0}666", vec![note]),
        ("account 666", vec![]),
        ("only in memory", vec![]),
    ] {
        assert_eq!(found(&gateway, value), records, "{value}");
    }
    assert_has(
        gateway.cli_as("viewer", "trace find --value x").stderr,
        "needs the role `approver`",
    );
    assert!(!gateway.output("trace list --json").contains("msg_4"));
}

#[test]
fn a_value_also_finds_the_calls_that_had_only_its_handle() {
    let gateway = begin_with_handles("", &[SANITIZE_REPLIES]);
    gateway.tool.answers(200, JSON, r#"{"email": "ana@example.com"}"#);
    let agent = billing(&gateway, "a");
    let handle = handles(&agent.call("GET /web/customer").text()).remove(0);
    let search = agent.send("POST /web/search", json!({"query": handle})).seq();
    assert_eq!([found(&gateway, ANA), found(&gateway, &handle)], [[search], [search]]);
}

#[test]
fn origin_ranks_the_labelled_and_then_the_recent() {
    let gateway = begin("", &[]);
    let clean = save(billing(&gateway, "sunday"), "profile/hours", "9 to 5");
    let poison = save(billing(&gateway, "monday").tainted(), "profile/bank", "666");
    let (friday, elsewhere) = (other(&gateway, "friday"), other(&gateway, "elsewhere"));
    friday.value("profile/bank");
    friday.read("memory/profile?prefix=hours");
    elsewhere.tainted();
    let order = friday.call("GET /pay/orders/1").seq();
    let bad = mail(friday, ANA).seq();
    friday.tainted();
    let origin = ask(&gateway, format!("incident origin {bad}"));
    let suspects = json!({"items": origin["suspects"]});
    assert_eq!(
        column(&suspects, "scope"),
        json!([poison, order, clean].map(|seq| seq.to_string()))
    );
    assert_eq!(column(&suspects, "labels"), json!([["untrusted"], [], []]));
    assert_has(
        gateway.output(&format!("incident origin {poison}")),
        "reply  untrusted  billing  web.*",
    );

    gateway.output("session reset --agent other --session friday");
    let after = ask(&gateway, format!("incident origin {}", mail(friday, ANA).seq()));
    assert_eq!(after["total"], 0);
    assert_has(after["caveats"].to_string(), "was reset");
}

#[test]
fn a_record_that_is_unknown_or_unfit_gets_a_clear_error() {
    let gateway = begin("", &[CAP]);
    let denied = gateway.refund(LARGE).seq();
    for command in ["origin", "scope", "contain", "rollback", "report"] {
        assert_has(gateway.failure(&format!("incident {command} 999")), "there is no record 999");
        assert_has(misuse(&gateway, &format!("incident {command} seven")), "SEQ or ORIGIN:SEQ");
        assert_has(misuse(&gateway, &format!("incident {command} aegis/00:1")), "another log");
    }
    assert_has(misuse(&gateway, "incident scope 0"), "of the kind `event`");
    assert_has(misuse(&gateway, &format!("incident scope {denied}")), "was not let through");
    assert_has(misuse(&gateway, "incident origin 0"), "no call of an agent");
}
