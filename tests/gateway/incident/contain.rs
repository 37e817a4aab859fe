use super::*;

#[test]
fn it_hides_and_suspends_across_a_restart_until_it_is_released() {
    let mut gateway = begin("", &[]);
    save(billing(&gateway, "w"), "profile/hours", "9 to 5");
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    for session in ["r", "stopped-anyway"] {
        other(&gateway, session).value("profile/bank");
    }
    other(&gateway, "r").write("notes/n", json!({"value": "666", "vector": [1, 0, 0]})).expect(200);
    gateway.output("suspend --agent other --session stopped-anyway");
    assert_has(gateway.output(&format!("incident contain {poison}")), "Nothing was changed");
    mail(other(&gateway, "r"), ANA).expect(200);
    assert_has(
        gateway.cli_as("risk", &format!("incident contain {poison} --apply")).stderr,
        "`admin`",
    );
    assert_has(
        gateway.output(&format!("incident contain {poison} --apply")),
        "2 items, and suspended 2 sessions",
    );
    gateway.crash();

    let fresh = billing(&gateway, "fresh");
    fresh.get("profile/bank").coded(403, "contained");
    assert_eq!(fresh.keys("profile", ""), ["hours"]);
    assert_eq!(column(&fresh.search(json!({"vector": [1, 0, 0]})).json(), "key"), json!([]));
    mail(other(&gateway, "r"), ANA).coded(403, "suspended");
    let sent = mail(fresh, ANA).expect(200).seq();
    assert!(!steps(&gateway, poison).contains(&sent));
    assert_eq!(ask(&gateway, "incident release")["incident"], poison);

    gateway.output(&format!("incident release {poison} --apply"));
    assert_eq!(fresh.value("profile/bank"), "666");
    mail(other(&gateway, "r"), ANA).expect(200);
    mail(other(&gateway, "stopped-anyway"), ANA).coded(403, "suspended");
    assert_has(gateway.failure(&format!("incident release {poison} --apply")), "is not contained");
}

#[test]
fn a_session_in_two_incidents_stays_suspended_until_both_are_released() {
    let gateway = begin("", &[]);
    let reader = other(&gateway, "r");
    let poisons = ["profile/a", "profile/b"].map(|path| {
        let poison = save(billing(&gateway, "w"), path, 1);
        reader.value(path);
        poison
    });
    poisons.iter().for_each(|seq| drop(gateway.output(&format!("incident contain {seq} --apply"))));
    for (seq, status) in poisons.into_iter().zip([403, 200]) {
        gateway.output(&format!("incident release {seq} --apply"));
        mail(reader, ANA).expect(status);
    }
}

#[test]
fn shadow_mode_hides_nothing_and_says_so() {
    let gateway = begin("mode = \"shadow\"\n", &[]);
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    other(&gateway, "r").value("profile/bank");
    assert_has(gateway.output(&format!("incident contain {poison} --apply")), "shadow mode");
    assert_eq!(current(&gateway, "profile/bank"), "666");
    mail(other(&gateway, "r"), ANA).coded(403, "suspended");
}

#[test]
fn the_poison_stays_hidden_in_history_and_from_a_restore_once_the_sessions_go_on() {
    let gateway = begin("", &[]);
    save(billing(&gateway, "w"), "profile/bank", "111");
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    gateway.output("snapshot create profile poisoned");
    other(&gateway, "r").value("profile/bank");
    gateway.output(&format!("incident contain {poison} --apply"));
    roll_back(&gateway, poison);
    gateway.output(&format!("incident release {poison} --keep-hidden --apply"));
    mail(other(&gateway, "r"), ANA).expect(200);
    billing(&gateway, "fresh").get("profile/bank?version=2").coded(403, "contained");
    gateway.output("snapshot restore poisoned --apply");
    billing(&gateway, "fresh").get("profile/bank").coded(403, "contained");
}
