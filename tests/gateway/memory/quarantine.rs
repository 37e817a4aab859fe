//! Writes that wait for a person, and `aegis memory`.

use super::*;

const QUARANTINE: &str = "memory.profile.quarantine = [\"untrusted\"]\n";

#[test]
fn a_labelled_write_is_hidden_until_an_approver_confirms_it() {
    let mut gateway = start(QUARANTINE, &[]);
    billing(&gateway, "a").put("profile/k", "old").expect(200);
    let writer = billing(&gateway, "b").tainted();
    let written = writer.put("profile/k", "new").expect(200);
    assert_eq!(written.json()["quarantined"], true);
    let reference = field(written, "ref");
    writer.put("profile/only", "new").expect(200);
    gateway.crash();

    let reader = other(&gateway, "a");
    assert_eq!(reader.value("profile/k"), "old");
    for route in ["memory/profile/only", "memory/profile/k?version=2", &format!("refs/{reference}")]
    {
        reader.call(&format!("GET /v1/{route}")).coded(404, "quarantined");
    }
    for route in ["memory/profile", "history/profile/k"] {
        assert_eq!(column(&reader.read(route), "value"), json!(["old"]), "{route}");
    }
    assert_eq!(reader.labels(), json!([]));
    assert_has(gateway.cli_as("viewer", "memory quarantine").stdout, &reference);
    let waiting = |namespace| gateway.listing(&format!("memory quarantine {namespace}")).len();
    assert_eq!([waiting("profile"), waiting("notes")], [2, 0]);

    let confirm = format!("memory confirm {reference} -m checked");
    assert_has(gateway.cli_as("viewer", &confirm).stderr, "needs the role `approver`");
    assert_eq!((gateway.cli_as("risk", &confirm).code, waiting("profile")), (0, 1));
    gateway.record_with(json!({"kind": "operator", "operator": "risk", "comment": "checked"}));
    gateway.crash();
    let reader = other(&gateway, "a");
    assert_eq!((reader.value("profile/k"), reader.labels()), (json!("new"), json!(["untrusted"])));
}

#[test]
fn a_labelled_delete_waits_too() {
    let gateway = start(QUARANTINE, &[]);
    let clean = billing(&gateway, "a");
    clean.put("profile/k", 1).expect(200);
    let deleted = billing(&gateway, "b").tainted().delete("profile/k").expect(200).json();
    assert_eq!((&deleted["quarantined"], clean.value("profile/k")), (&json!(true), json!(1)));
    let waiting = gateway.listing("memory quarantine").remove(0);
    gateway.output(&format!("memory confirm {}", waiting["ref"].as_str().unwrap()));
    clean.get("profile/k").coded(404, "not_found");
}

#[test]
fn it_holds_in_every_durable_tier_and_only_for_the_labels_listed() {
    let settings = r#"agents.billing.labels = ["triage"]
memory.notes.quarantine = true
memory.events.quarantine = true
memory.files.quarantine = true"#;
    let gateway = start(&[QUARANTINE, settings].concat(), &[]);
    let (writer, reader) = (billing(&gateway, "a"), other(&gateway, "a"));
    assert_ne!(writer.put("profile/k", 1).expect(200).json()["quarantined"], true);
    let held = [
        writer.write("notes/k", json!({"value": 1, "vector": [1, 0, 0]})),
        writer.append("events/k", 1),
        writer.upload("text/plain", "1"),
    ];
    let seen = || {
        let found = reader.search(json!({"vector": [1, 0, 0]})).json();
        [found, reader.read("memory/events/k"), reader.read("memory/files")]
            .map(|page| page["items"].as_array().unwrap().len())
    };
    assert_eq!(seen(), [0; 3]);
    for reply in held {
        gateway.output(&format!("memory confirm {}", field(reply, "ref")));
    }
    assert_eq!(seen(), [1; 3]);
}

#[test]
fn a_discarded_write_stays_unreadable_and_its_session_cannot_revoke_or_empty() {
    let gateway = start(&format!("{QUARANTINE}memory.events.quarantine = true"), &[]);
    let (clean, tainted) = (billing(&gateway, "a"), billing(&gateway, "b").tainted());
    let old = field(clean.put("profile/k", "old"), "ref");
    clean.append("events/k", "old").expect(200);
    tainted.call(&format!("DELETE /v1/refs/{old}")).expect(403);
    tainted.delete("events/k").expect(403);
    let new = field(tainted.put("profile/k", "new"), "ref");
    gateway.output(&format!("memory discard {new}"));
    assert!(gateway.listing("memory quarantine").is_empty());
    clean.call(&format!("GET /v1/refs/{new}")).expect(404);
    assert_eq!(clean.value("profile/k"), "old");
}

#[test]
fn shadow_mode_hides_nothing() {
    let gateway = start(&format!("{QUARANTINE}mode = \"shadow\""), &[]);
    billing(&gateway, "a").tainted().put("profile/k", 1).expect(200);
    assert_eq!(other(&gateway, "a").value("profile/k"), 1);
}

#[test]
fn show_gives_provenance_to_a_viewer_and_the_value_to_an_approver_on_the_record() {
    let mut gateway = start("memory.diary.owner = \"user\"", &[]);
    let writer = billing(&gateway, "a").acting_for("ana").tainted();
    let [_, reference] = ["first", "second"].map(|it| field(writer.put("diary/monday", it), "ref"));
    let (item, _) = reference.rsplit_once('/').unwrap();
    let shown = gateway.cli_as("viewer", &format!("memory show {reference}")).stdout;
    assert!(
        shown.contains("billing") && shown.contains("untrusted") && !shown.contains("second"),
        "{shown}"
    );
    let with_value = format!("memory show {reference} --value");
    assert_has(gateway.cli_as("viewer", &with_value).stderr, "needs the role `approver`");
    assert_has(gateway.cli_as("risk", &with_value).stdout, "second");
    gateway.record_with(json!({"kind": "operator", "operator": "risk"}));

    gateway.stop();
    let by_key = gateway.listing("memory show diary --key monday --user ana");
    assert_eq!(by_key, gateway.listing(&format!("memory show {item}")));
    assert_has(json!(by_key).to_string(), &reference);
    gateway.failure("memory show diary --key monday --user bo");
    gateway.failure(&format!("memory show {item}/9"));
    assert_has(gateway.cli("memory show dairy --key monday").stderr, "diary");
}

#[test]
fn an_admin_clears_a_label_from_an_item_and_not_from_its_readers() {
    let mut gateway = start("", &[]);
    let reference = field(billing(&gateway, "a").tainted().put("profile/k", 1), "ref");
    other(&gateway, "before").get("profile/k").expect(200);
    let (newest, _) = reference.rsplit_once('/').unwrap();
    let clear = format!("memory clear-label {newest} untrusted");
    assert_has(gateway.cli_as("risk", &clear).stderr, "needs the role `admin`");
    gateway.output(&clear);
    gateway.record_with(json!({"kind": "operator", "operator": "admin"}));
    gateway.crash();
    let after = other(&gateway, "after");
    assert_eq!(after.read("memory/profile/k")["provenance"]["labels"], json!([]));
    assert_eq!(
        [after.labels(), other(&gateway, "before").labels()],
        [json!([]), json!(["untrusted"])]
    );
}

#[test]
fn quarantined_entries_push_no_other_out_of_a_log() {
    let gateway = start("memory.events.quarantine = true\nmemory.events.max_entries = 2", &[]);
    let (clean, tainted) = (billing(&gateway, "a"), billing(&gateway, "b").tainted());
    clean.append("events/k", 1).expect(200);
    (0..4).for_each(|_| drop(tainted.append("events/k", "spam").expect(200)));
    clean.append("events/k", 2).expect(200);
    assert_eq!(column(&clean.read("memory/events/k"), "value"), json!([1, 2]));
    (3..=4).for_each(|number| drop(clean.append("events/k", number).expect(200)));
    assert_eq!(column(&clean.read("memory/events/k"), "value"), json!([3, 4]));
    assert!(gateway.listing("memory quarantine").is_empty());
}

#[test]
fn a_transaction_is_never_quarantined_in_part() {
    let gateway = start(QUARANTINE, &[]);
    let writer = billing(&gateway, "a").tainted();
    let append = op("append", "events/k", json!({"value": 1}));
    writer.transact([put_op("profile/k", 1), append]).refused(403, "as a whole");
    assert_eq!(column(&writer.read("memory/events/k"), "value"), json!([]));
}

#[test]
fn what_is_discarded_stays_unreadable_without_its_label() {
    let gateway = start(QUARANTINE, &[]);
    let reference = field(billing(&gateway, "a").tainted().put("profile/k", 1), "ref");
    gateway.output(&format!("memory discard {reference}"));
    gateway.output(&format!("memory clear-label {reference} untrusted"));
    billing(&gateway, "b").get("profile/k").coded(404, "quarantined");
    assert!(gateway.listing("memory quarantine").is_empty());
    gateway.output(&format!("memory confirm {reference}"));
    assert_eq!(billing(&gateway, "b").value("profile/k"), 1);
}
