use super::*;

const NO_CARDS: &str = r#"@id("no-cards") forbid (principal, action == Action::"write", resource) when { context.dlp.contains("card") };"#;
const ONLY_OURS: &str = r#"@id("ours") forbid (principal, action == Action::"mail.send", resource) when { context.input has to && !(context.input.to like "*@ours.example") };"#;

fn edit(gateway: &Gateway, rules: &[&str]) {
    let loaded = || gateway.metric(r#"aegis_policy_reloads_total{result="loaded"}"#);
    let (before, in_force) = (loaded(), gateway.probe("/metrics").text());
    gateway.write("policies/main.cedar", [PERMIT_ALL, &rules.concat()].concat());
    let version = |metrics: &str| {
        metrics.lines().find(|line| line.starts_with("aegis_policy_info")).map(String::from)
    };
    eventually("the edit is loaded", || {
        (loaded() > before && version(&gateway.probe("/metrics").text()) != version(&in_force))
            .then_some(())
    });
}

#[test]
fn the_writes_since_a_restore_come_back_without_the_tainted_and_the_denied() {
    let gateway = begin("", &[]);
    let (clean, keys) = (
        billing(&gateway, "clean"),
        ["bank", "twice", "card", "mail", "deleted", "derived", "newer"],
    );
    ["bank", "deleted"].iter().for_each(|key| drop(clean.put(&format!("profile/{key}"), "old")));
    gateway.output("snapshot create profile monday");
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    for (key, value) in
        [("twice", "good"), ("card", "4242424242424242"), ("mail", ANA), ("newer", "before")]
    {
        save(clean, &format!("profile/{key}"), value);
    }
    clean.delete("profile/deleted");
    other(&gateway, "r").value("profile/bank");
    ["twice", "derived"]
        .iter()
        .for_each(|key| drop(other(&gateway, "r").put(&format!("profile/{key}"), "bad")));
    assert_has(misuse(&gateway, "incident replay --writes-since monday"), "has not been restored");
    gateway.output("snapshot restore monday --apply");
    save(clean, "profile/newer", "after");
    edit(
        &gateway,
        &[
            NO_CARDS,
            SANITIZE_CALLS
                .replace("resource)", r#"resource) when { context.dlp.contains("email") }"#)
                .as_str(),
        ],
    );

    let command = format!("incident replay --writes-since monday --without {poison} --apply");
    assert_eq!(
        totals(&ask(&gateway, &command)),
        json!({"restored": 2, "deleted": 1, "conflicts": 1, "left_out": 3})
    );
    let state = keys.map(|key| current(&gateway, &format!("profile/{key}")));
    assert_eq!(json!(state), json!(["old", "good", null, "[REDACTED:email]", null, null, "after"]));
    let again = gateway.output(&command);
    for said in
        ["it is tainted", "today it gets `deny`", "changed since the restore", "3 unchanged"]
    {
        assert_has(&again, said);
    }
    assert_eq!(gateway.tool.seen().len(), 0);
}

#[test]
fn an_incident_that_was_rolled_back_stays_out_and_a_log_keeps_its_order() {
    let gateway = begin("", &[]);
    let clean = billing(&gateway, "clean");
    gateway.output("snapshot create events monday");
    clean.append("events/a", 1);
    let poison = billing(&gateway, "w").append("events/a", "bad").seq();
    clean.append("events/a", 2);
    gateway.output("snapshot restore monday --apply");
    roll_back(&gateway, poison);
    gateway.output("incident replay --writes-since monday --apply");
    assert_eq!(entries(&gateway, "events/a"), json!([1, 2]));
}

#[test]
fn decisions_are_made_again_by_the_policies_of_their_time_or_by_others() {
    let mut gateway = begin(CAPTURE, &[CAP]);
    let old =
        gateway.decision_of(&gateway.refund(LARGE))["policy_version"].as_str().unwrap().to_owned();
    edit(&gateway, &[]);
    let large = gateway.refund(LARGE).expect(200).seq();
    gateway.request("POST /pay/refunds").form("amount=20").send().expect(200);
    let to_ana = mail(billing(&gateway, "a"), ANA).seq();
    gateway.put("card", r#"{"value": "4242424242424242"}"#);
    gateway.stop();
    gateway.run();
    let sent = gateway.tool.seen().len();

    let own = ask(&gateway, "incident replay");
    assert_eq!(
        (&own["same"], &own["different"], &own["undecided"]),
        (&json!(5), &json!(0), &json!({}))
    );
    let by_old = ask(&gateway, format!("incident replay --policy {old}"));
    assert_eq!(column(&json!({"items": by_old["differences"]}), "seq"), json!([large]));
    assert_eq!(
        ask(&gateway, "incident replay --policy current --action pay.refund")["differences"][0]["now"],
        "allow"
    );

    gateway.write("next/main.cedar", [PERMIT_ALL, CAP, NO_CARDS, ONLY_OURS].concat());
    let text = gateway.output("incident replay --policy next");
    assert_has(&text, "2 the same, 2 different");
    assert_has(
        &text,
        &format!(
            "1 could not be decided, such as record {to_ana}: the rules read an argument that was captured only in its sanitized form"
        ),
    );
    assert_has(gateway.failure("incident replay --policy 0123"), "not kept");
    assert_eq!(gateway.tool.seen().len(), sent);
    gateway.stop();
    assert!(
        !everything_in(&gateway, "data").split("capture/").skip(1).any(|entry| entry
            .split("\"key\"")
            .next()
            .unwrap()
            .contains("42424242"))
    );
}

#[test]
fn without_capture_it_says_what_it_could_not_decide() {
    let gateway = begin("", &[CAP]);
    gateway.refund(LARGE);
    gateway.put("k", r#"{"value": 1}"#);
    let text = gateway.output("incident replay");
    assert_has(&text, "1 the same, 0 different");
    assert_has(&text, "the rules read its arguments, which were not captured");
}

#[test]
fn a_replay_leaves_a_newer_clean_write_that_a_rollback_has_brought_back() {
    let gateway = begin("", &[]);
    let clean = billing(&gateway, "clean");
    gateway.output("snapshot create profile monday");
    save(clean, "profile/k", "before the restore");
    gateway.output("snapshot restore monday --apply");
    save(clean, "profile/k", "after the restore");
    roll_back(&gateway, save(billing(&gateway, "w"), "profile/k", "666"));
    gateway.output("incident replay --writes-since monday --apply");
    assert_eq!(current(&gateway, "profile/k"), "after the restore");
}
