use super::*;

fn changes(gateway: &Gateway, names: &str) -> Vec<String> {
    let mut all: Vec<_> = gateway
        .listing(&format!("snapshot diff {names}"))
        .iter()
        .map(|it| it["change"].as_str().unwrap().to_owned())
        .collect();
    all.sort();
    all
}

#[test]
fn a_snapshot_is_in_the_trace_and_can_be_compared_restored_and_deleted() {
    let gateway = begin("", &[]);
    let (agent, keys) = (billing(&gateway, "a"), ["same", "changed", "removed", "added"]);
    let state = || keys.map(|key| current(&gateway, &format!("profile/{key}")));
    keys[..3].iter().for_each(|key| drop(agent.put(&format!("profile/{key}"), 1)));
    let (taken, before) = (ask(&gateway, "snapshot create profile monday"), state());
    gateway.record_with(json!({"action": "snapshot.create", "snapshot": "monday", "items": 3, "sha256": taken["sha256"]}));
    ["changed", "added"].iter().for_each(|key| drop(agent.put(&format!("profile/{key}"), 2)));
    agent.delete("profile/removed");
    agent.append("events/elsewhere", 1);
    gateway.output("snapshot create profile friday");
    let after = state();
    assert_eq!(
        [changes(&gateway, "monday friday"), changes(&gateway, "monday")],
        [["added", "changed", "removed"]; 2]
    );

    assert_has(gateway.output("snapshot restore monday"), "It would be: 2 restored, 1 deleted");
    assert_eq!(state(), after);
    gateway.output("snapshot restore monday --apply");
    assert_eq!(
        (state(), changes(&gateway, "monday"), entries(&gateway, "events/elsewhere")),
        (before, vec![], json!([1]))
    );
    gateway.output("snapshot restore friday --apply");
    assert_eq!(state(), after);

    assert_has(misuse(&gateway, "snapshot create profile friday"), "already");
    assert_has(misuse(&gateway, "snapshot create profile a/b"), "a snapshot's name is");
    assert_has(misuse(&gateway, "snapshot create pad"), "scratch memory has no snapshots");
    gateway.output("snapshot delete monday");
    assert_has(gateway.failure("snapshot restore monday"), "no such snapshot");
    assert_eq!(gateway.listing("snapshot list").len(), 1);
}

#[test]
fn a_logs_snapshot_has_its_entries_so_far() {
    let gateway = begin("", &[]);
    let agent = billing(&gateway, "a");
    agent.append("events/a", 1);
    gateway.output("snapshot create events one");
    agent.append("events/a", 2);
    gateway.output("snapshot create events two");
    agent.delete("events/a");
    agent.append("events/b", 3);
    for (name, expected) in [("one", json!([1])), ("two", json!([1, 2]))] {
        gateway.output(&format!("snapshot restore {name} --apply"));
        assert_eq!(
            [entries(&gateway, "events/a"), entries(&gateway, "events/b")],
            [expected, json!([])]
        );
    }
}

#[test]
fn a_snapshot_never_has_half_a_transaction() {
    let gateway = begin("", &[]);
    let both = |value: usize| {
        billing(&gateway, "a")
            .transact(Vec::from_iter((0..40).map(|n| put_op(&format!("profile/{n}"), value))))
            .expect(200)
    };
    both(0);
    std::thread::scope(|scope| {
        let writer = scope.spawn(|| (1..12).for_each(|value| drop(both(value))));
        let taken = (0..)
            .take_while(|n| *n == 0 || !writer.is_finished())
            .map(|n| gateway.output(&format!("snapshot create profile s{n}")));
        for n in 0..taken.count() {
            let versions: Vec<_> = gateway
                .listing(&format!("snapshot diff s{n}"))
                .iter()
                .map(|it| it["from"].clone())
                .collect();
            assert!(
                [0, 40].contains(&versions.len())
                    && versions.windows(2).all(|pair| pair[0] == pair[1]),
                "{versions:?}"
            );
        }
    });
}

#[test]
fn a_schedule_keeps_the_newest_few() {
    let gateway =
        begin("snapshots = [{ namespace = \"profile\", every = \"200ms\", keep = 2 }]\n", &[]);
    gateway.output("snapshot create profile mine");
    let taken = || gateway.records().iter().filter(|record| record["event"] == "snapshot").count();
    eventually("four are taken", || (taken() >= 4).then_some(()));
    let kept = gateway.listing("snapshot list");
    assert!(
        (3..=4).contains(&kept.len()) && kept.iter().any(|it| it["snapshot"] == "mine"),
        "{kept:?}"
    );
}
