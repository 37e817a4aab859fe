use super::*;

fn first_record(gateway: &Gateway) -> u64 {
    let segments = files_below(&gateway.path("data/trace"))
        .into_iter()
        .filter_map(|it| it.file_stem()?.to_str()?.parse().ok());
    segments.min().unwrap()
}

#[test]
fn the_trace_is_pruned_by_size_and_later_proofs_and_budgets_still_hold() {
    let settings = r#"trace = { segment_size = "16KiB", max_bytes = "1150KiB" }
        limits = [{ id = "once", actions = ["mail.send"], calls = 1, per = "1h" }]
    "#;
    let mut gateway = begin(settings, &[]);
    let poison = save(billing(&gateway, "a"), "profile/k", 1);
    mail(billing(&gateway, "a"), ANA).expect(200);
    gateway.write("early.checkpoint", gateway.output("trace checkpoint"));
    (0..8).for_each(|_| drop(at_once(50, |_| gateway.request("GET /web/a"))));
    eventually("it prunes by itself", || (first_record(&gateway) > 256).then_some(()));
    gateway.write("late.checkpoint", gateway.output("trace checkpoint"));
    let late = gateway.put("k", r#"{"value": 2}"#).seq();
    gateway.stop();
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();

    assert_has(gateway.output("trace verify --checkpoint late.checkpoint"), "have been pruned");
    assert_has(gateway.failure("trace verify --checkpoint early.checkpoint"), "use a later one");
    assert_has(gateway.failure(&format!("trace prove {poison}")), "has been pruned");
    assert_has(gateway.failure(&format!("incident scope {poison}")), "has been pruned");
    assert_has(gateway.output(&format!("incident origin {late}")), "is pruned before record");
    gateway.write("proof", gateway.output(&format!("trace prove {late}")));
    gateway.write(
        "record",
        gateway
            .output("trace list --json")
            .lines()
            .find(|it| it.contains(&format!("\"seq\":{late},")))
            .unwrap(),
    );
    gateway.output("trace verify --proof proof --record record");
    gateway.write("proof", gateway.output("trace prove --checkpoint late.checkpoint"));
    gateway.output("trace verify --proof proof --checkpoint late.checkpoint");
    gateway.output("trace export audit");
    gateway.output("trace verify audit --checkpoint late.checkpoint");
    gateway.run();
    mail(billing(&gateway, "a"), ANA).expect(429);

    gateway.stop();
    let first = first_record(&gateway);
    std::fs::remove_file(gateway.path(&format!("data/trace/{first:020}.seg"))).unwrap();
    assert_has(gateway.failure("trace verify"), &format!("record {first} is the first bad record"));
}

#[test]
fn old_records_and_old_versions_go_by_themselves_on_a_quiet_gateway() {
    let mut gateway = begin("trace.retention = \"1s\"\njournal.history_retention = \"1s\"\n", &[]);
    let agent = billing(&gateway, "a");
    save(agent, "profile/k", "in-a-snapshot");
    gateway.output("snapshot create profile monday");
    save(agent, "profile/k", "replaced-long-ago");
    let last = save(agent, "profile/k", "current") as u64;
    eventually("the records are pruned", || (first_record(&gateway) > last).then_some(()));
    eventually("the version is gone", || {
        (agent.get("profile/k?version=2").status == 404).then_some(())
    });
    gateway.output("compact");
    gateway.stop();
    let all = everything_in(&gateway, "data");
    assert_eq!(
        ["in-a-snapshot", "replaced-long-ago", "current"].map(|text| all.contains(text)),
        [true, false, true]
    );
    gateway.output("trace verify");
}

#[test]
fn the_journal_stays_within_its_size_by_dropping_history_and_never_what_is_current() {
    let gateway = begin("trace.segment_size = \"128KiB\"\njournal.max_bytes = \"2MiB\"\n", &[]);
    let agent = billing(&gateway, "a");
    save(agent, "profile/early", "stays");
    (0..40).for_each(|n| {
        drop(agent.put("profile/large", format!("{n} {}", " ".repeat(100_000))).expect(200))
    });
    eventually("it is compacted", || {
        (gateway.metric("aegis_compactions_total") > 0.0
            && gateway.metric(r#"aegis_stored_bytes{part="journal"}"#) < 3.5e6)
            .then_some(())
    });
    assert_eq!(agent.value("profile/early"), "stays");
    assert!(agent.value("profile/large").as_str().unwrap().starts_with("39 "));
    agent.get("profile/large?version=1").expect(404);
    assert!(
        gateway.metric("aegis_disk_free_bytes") > 0.0
            && gateway.metric("aegis_disk_full_in_seconds") > 0.0
    );
}

#[test]
fn nothing_is_deleted_by_age_after_the_clock_has_jumped_forward() {
    let mut gateway = begin("", &[]);
    billing(&gateway, "a")
        .write("profile/k", json!({"value": "not-yet-due", "ttl": "1ms"}))
        .expect(200);
    gateway.stop();
    gateway.write("data/clock", "aegis-clock 1 2020-01-01T00:00:00Z -");
    gateway.run();
    gateway.record_with(json!({"event": "clock_jumped"}));
    assert_eq!(gateway.metric("aegis_clock_doubted"), 1.0);
    assert_has(gateway.output("compact"), "--trust-clock");
    gateway.stop();
    assert_has(everything_in(&gateway, "data"), "not-yet-due");
    gateway.output("compact --trust-clock");
    assert!(!everything_in(&gateway, "data").contains("not-yet-due"));
}
