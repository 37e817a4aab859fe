use super::*;

#[test]
fn it_has_what_followed_the_read_across_agents_and_nothing_from_before() {
    let gateway = begin("", &[CAP]);
    let (writer, first, second) =
        (billing(&gateway, "w"), other(&gateway, "1"), billing(&gateway, "2"));
    let poison = save(writer, "profile/bank", "666");
    let _not_a_reader = mail(writer, ANA);
    let _before = (mail(first, ANA), save(first, "profile/early", 1));
    first.value("profile/bank");
    let derived = first.append("events/log", "from the bank note").seq();
    second.value("profile/early");
    let _clean = mail(second, ANA);
    second.read("memory/events/log");
    let (sent, denied) =
        (mail(second, ANA).seq(), second.send("POST /pay/refunds", json!({"amount": 900})).seq());
    assert_eq!(steps(&gateway, poison), [derived, sent, denied]);

    let scope = ask(&gateway, format!("incident scope {poison}"));
    let expected = json!({"agents": 2, "sessions": 2, "writes": 2, "items": 2, "calls": 1, "unknown": 0, "stopped": 1, "cost": 0.5});
    assert_eq!(scope["totals"], expected);
    let tree = gateway.output(&format!("incident scope {poison}"));
    assert_has(&tree, &format!("      ├─ mail.send: 1 done, cannot be undone (record {sent})"));
    assert_has(&tree, "possible influence, not proof");

    assert_eq!(steps(&gateway, format!("{poison} --exclude {derived}")), [0; 0]);
    let time = |seq: usize| gateway.records()[seq]["time"].as_str().unwrap().to_owned();
    assert_eq!(steps(&gateway, format!("{poison} --until {}", time(sent))), [derived]);
    assert_eq!(steps(&gateway, format!("{poison} --since {}", time(derived))), [0; 0]);
}

#[test]
fn a_withheld_read_a_reset_and_an_older_version_end_it() {
    let withhold =
        r#"forbid (principal == Agent::"other", action == Action::"receive", resource is Memory);"#;
    let gateway = begin("", &[withhold]);
    save(billing(&gateway, "w"), "profile/bank", "1");
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    other(&gateway, "kept-from-it").get("profile/bank").expect(403);
    mail(other(&gateway, "kept-from-it"), ANA);
    billing(&gateway, "older").get("profile/bank?version=1").expect(200);
    mail(billing(&gateway, "older"), ANA);
    gateway.get("bank").expect(200);
    let standing = gateway.refund(r#"{"amount": 1}"#).seq();
    gateway.output("session reset --agent billing");
    gateway.refund(r#"{"amount": 1}"#);
    assert_eq!(steps(&gateway, poison), [standing]);
    assert_has(
        gateway.output(&format!("incident scope {poison}")),
        "rests on the standing session of `billing`",
    );
}

#[test]
fn it_can_start_at_a_reply_or_at_one_version_of_a_transaction() {
    let gateway = begin("", &[]);
    let monday = billing(&gateway, "monday");
    save(monday, "profile/before", 1);
    let page = monday.call("GET /web/page").seq();
    let both = monday.transact([put_op("profile/a", 1), put_op("profile/b", 2)]);
    let [of_a, of_b] = ["a", "b"].map(|key| {
        other(&gateway, key).value(&format!("profile/{key}"));
        mail(other(&gateway, key), ANA).seq()
    });
    assert_eq!(steps(&gateway, page), [both.seq(), of_a, of_b]);
    let reference = both.json()["results"][1]["ref"].as_str().unwrap().to_owned();
    assert_eq!(steps(&gateway, &reference), [of_b]);
    assert_eq!(totals(&roll_back(&gateway, &reference)), json!({"deleted": 1}));
    assert_eq!([current(&gateway, "profile/a"), current(&gateway, "profile/b")], [json!(1), NULL]);
}

#[test]
fn it_follows_a_call_into_an_agent_a_checkpoint_and_a_rule_that_reads_memory() {
    let settings = r#"upstreams.helper = { url = "TOOL", agent = "other" }
        upstreams.pay.tools.wire = { route = "POST /wire", memory.bank = { key = "profile/bank", max_age = "1h", type = "string" } }
    "#;
    let gateway = begin(settings, &[]);
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    let reader = billing(&gateway, "r");
    reader.value("profile/bank");
    let task = reader.send("POST /helper/task", json!({})).seq();
    let session = gateway.tool.last().headers["aegis-session"].to_str().unwrap().to_owned();
    let by_callee = mail(other(&gateway, &session), ANA).seq();
    mail(other(&gateway, "unrelated"), ANA);
    let noted = save(reader, "pad/note", "666");
    let saved = reader.send("POST /v1/session/checkpoint", json!({}));
    let heir = billing(&gateway, "heir");
    heir.send("POST /v1/session/hydrate", json!({"checkpoint": saved.json()["checkpoint"]}))
        .expect(200);
    let by_heir = mail(heir, ANA).seq();
    let by_rules = billing(&gateway, "unaware").send("POST /pay/wire", json!({})).expect(200).seq();
    assert_eq!(steps(&gateway, poison), [task, by_callee, noted, saved.seq(), by_heir, by_rules]);

    roll_back(&gateway, poison);
    heir.get("pad/note").expect(404);
    let later = billing(&gateway, "later")
        .send("POST /v1/session/hydrate", json!({"checkpoint": saved.json()["checkpoint"]}));
    assert_eq!(later.json()["items"], 0);
}

#[test]
fn an_admin_exports_the_recipients_as_inert_csv_on_the_record() {
    let reveal = r#"permit (principal, action == Action::"reveal", resource == Upstream::"mail");"#;
    let gateway = begin_with_handles(CAPTURE, &[SANITIZE_REPLIES, reveal]);
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    gateway.tool.answers(200, JSON, r#"{"email": "ana@example.com"}"#);
    let reader = other(&gateway, "r");
    let handle = handles(&reader.call("GET /web/customer").text()).remove(0);
    mail(reader, "before@example.com");
    reader.value("profile/bank");
    for to in [&*handle, "=HYPERLINK(\"x\",\"y\")", "a\u{1b}[2J\r\nb"] {
        mail(reader, to).expect(200);
    }
    let command = format!("incident scope {poison} --recipients out.csv");
    assert_has(gateway.cli_as("risk", &command).stderr, "needs the role `admin`");
    gateway.output(&command);
    let csv = gateway.read("out.csv");
    let row = regex::Regex::new(r",\d+,20.*,other,mail.send,sent$").unwrap();
    let cells: Vec<_> = csv.lines().skip(1).map(|line| row.replace(line, "")).collect();
    assert_eq!(cells, [ANA, r#""'=HYPERLINK(""x"",""y"")""#, "a [2J  b"]);
    gateway.record_with(
        json!({"action": "incident.recipients", "operator": "admin", "incident": poison}),
    );

    let without = begin("", &[]);
    let poison = save(billing(&without, "w"), "profile/bank", "666");
    other(&without, "r").value("profile/bank");
    mail(other(&without, "r"), ANA);
    assert_has(
        without.failure(&format!("incident scope {poison} --recipients out.csv")),
        "capture = true",
    );
}

#[test]
fn a_list_of_recipients_in_one_string_gives_a_row_each() {
    let gateway = begin(CAPTURE, &[]);
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    other(&gateway, "r").value("profile/bank");
    mail(other(&gateway, "r"), "ana@example.com, li@example.com").expect(200);
    gateway.output(&format!("incident scope {poison} --recipients sent.csv"));
    let csv = gateway.read("sent.csv");
    let first = Vec::from_iter(csv.lines().skip(1).map(|row| row.split(',').next().unwrap()));
    assert_eq!(first, [ANA, "li@example.com"]);
    assert_has(
        misuse(&gateway, &format!("incident scope {poison} --exclude 999")),
        "no record 999",
    );
}
