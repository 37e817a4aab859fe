//! A session's working state, and its checkpoints.

use super::*;

#[test]
fn an_item_is_its_sessions_until_that_ends_or_the_gateway_restarts() {
    let mut gateway = start("", &[]);
    let [first, second] = ["a", "b"].map(|session| billing(&gateway, session));
    let versions = [1, 2].map(|n| first.put("pad/k", n).expect(200).json()["version"].as_u64());
    assert!(versions[0] < versions[1]);
    second.get("pad/k").expect(404);
    other(&gateway, "a").get("pad/k").expect(404);
    second.put("pad/j", 3).expect(200);
    assert_eq!(first.keys("pad", ""), ["k"]);
    assert!(first.call("GET /v1/history/pad/k").status >= 400);
    first.call("POST /v1/session/end").expect(200);
    first.get("pad/k").expect(404);
    assert_eq!(second.value("pad/j"), 3);
    gateway.stop();
    gateway.run();
    billing(&gateway, "b").get("pad/j").expect(404);
}

#[test]
fn nothing_reaches_the_disk_before_a_checkpoint() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    // What is stored is encrypted, so only its size can show it. Segments are padded with zeros.
    let stored = || -> usize {
        let files = files_below(&gateway.path("data")).into_iter();
        files
            .flat_map(std::fs::read)
            .map(|file| file.iter().filter(|byte| **byte != 0).count())
            .sum()
    };
    let before = stored();
    agent.put("pad/k", "quokka ".repeat(30_000)).expect(200);
    agent.put("profile/k", 1).expect(200);
    assert!(stored() < before + 100_000);
    agent.call("POST /v1/session/checkpoint").expect(200);
    assert!(stored() > before + 200_000);
}

#[test]
fn a_write_is_judged_and_cannot_wait_for_a_person() {
    let ask = ASK_FOR_PROFILE.replace("profile", "pad");
    let gateway = start("", &[SANITIZE_CALLS, NO_CARDS_IN, &ask]);
    let agent = billing(&gateway, "a");
    agent.put("pad/k", "ana@example.com").expect(200);
    agent.put("pad/k", CARD).coded(403, "forbidden");
    assert_eq!(agent.value("pad/k"), "[REDACTED:email]");
    other(&gateway, "a").put("pad/k", 1).coded(403, "cannot_hold");
}

#[test]
fn reads_keep_a_sliding_item_alive() {
    let gateway = start(
        "memory.warm = { tier = \"scratch\", ttl = \"2s\", sliding = true }\nmemory.pad.ttl = \"2s\"",
        &[],
    );
    let agent = billing(&gateway, "a");
    for path in ["warm/unread", "warm/read", "pad/read"] {
        agent.put(path, 1).expect(200);
    }
    eventually("the fixed ttl has passed", || {
        agent.get("warm/read").expect(200);
        (agent.get("pad/read").status == 404).then_some(())
    });
    assert_eq!(["warm/read", "warm/unread"].map(|path| agent.get(path).status), [200, 404]);
}

#[test]
fn the_items_used_longest_ago_go_first_across_sessions() {
    let gateway = start("memory.pad.max_bytes = 35000", &[]);
    let [a, b, c, d] = ["a", "b", "c", "d"].map(|session| billing(&gateway, session));
    let fill = |agent: Agent| drop(agent.put("pad/k", "x ".repeat(5000)).expect(200));
    [a, b, c].into_iter().for_each(fill);
    a.get("pad/k").expect(200);
    fill(d);
    d.put("pad/huge", "x ".repeat(20_000)).expect(413);
    assert_eq!([a, b, c, d].map(|agent| agent.get("pad/k").status), [200, 404, 200, 200]);
}

#[test]
fn a_checkpoint_carries_items_and_labels_to_the_same_agent_and_user() {
    let mut gateway = start("memory.plan.tier = \"scratch\"", &[NO_TAINTED_PAYMENTS]);
    let first = billing(&gateway, "a").acting_for("ana");
    first.put("pad/dropped", 1).expect(200);
    first.call("POST /v1/session/checkpoint").expect(200);
    first.delete("pad/dropped").expect(200);
    first.put("pad/k", 2).expect(200);
    first.put("plan/k", 3).expect(200);
    let id = field(first.tainted().call("POST /v1/session/checkpoint"), "checkpoint");
    first.put("pad/later", 4).expect(200);
    gateway.crash();

    assert_eq!(billing(&gateway, "a").acting_for("ana").read("session")["checkpoint"], id);
    let hydrate =
        |agent: Agent, id: &str| agent.send("POST /v1/session/hydrate", json!({"checkpoint": id}));
    let next = billing(&gateway, "b").acting_for("ana");
    for stranger in
        [next.acting_for("bo"), billing(&gateway, "b"), system(&gateway).acting_for("ana")]
    {
        hydrate(stranger, &id).expect(404);
    }

    next.pay().expect(200);
    hydrate(next, &id).expect(200);
    next.pay().coded(403, "forbidden");
    assert_eq!(next.keys("pad", ""), ["k"]);
    assert_eq!([next.value("pad/k"), next.value("plan/k")], [2, 3]);
}

#[test]
fn a_checkpoint_is_a_write_and_hydrating_is_a_read() {
    let rules = r#"forbid (principal, action in [Action::"read", Action::"write"], resource == Memory::"pad")
when { context.labels.contains("untrusted") };"#;
    let gateway = start("", &[rules]);
    let agent = billing(&gateway, "a");
    agent.put("pad/k", 1).expect(200);
    let id = field(agent.call("POST /v1/session/checkpoint"), "checkpoint");
    agent.tainted().call("POST /v1/session/checkpoint").coded(403, "forbidden");
    let next = billing(&gateway, "b").tainted();
    next.send("POST /v1/session/hydrate", json!({"checkpoint": id})).coded(403, "forbidden");
}

#[test]
fn changed_sessions_are_checkpointed_by_themselves_and_kept_for_the_retention() {
    let settings = "memory.pad.checkpoint_every = \"50ms\"\nmemory.brief = { tier = \"scratch\", retention = \"1s\" }";
    let mut gateway = start(settings, &[]);
    let hydrate = |agent: Agent, id: &str| {
        agent.send("POST /v1/session/hydrate", json!({"checkpoint": id})).status
    };
    let [agent, brief, next] = ["a", "brief", "b"].map(|session| billing(&gateway, session));
    agent.tainted().put("pad/k", 1).expect(200);
    let id = field(agent.call("GET /v1/session"), "checkpoint");
    eventually("it is stored", || (hydrate(next, &id) == 200).then_some(()));
    brief.put("brief/k", 1).expect(200);
    let ending = field(brief.call("POST /v1/session/checkpoint"), "checkpoint");
    gateway.crash();
    let next = billing(&gateway, "c");
    assert_eq!(hydrate(next, &id), 200);
    assert_eq!((next.value("pad/k"), next.labels()), (json!(1), json!(["untrusted"])));
    eventually("the other is gone", || (hydrate(next, &ending) == 404).then_some(()));
}

#[test]
fn a_handle_outlives_the_item_that_it_was_made_for() {
    let rules = [PERMIT_ALL, SANITIZE_CALLS];
    let mut gateway = Gateway::start_with_handles("memory.pad.tier = \"scratch\"", &rules);
    billing(&gateway, "a").put("pad/k", "ana@example.com").expect(200);
    let handle = handles(&billing(&gateway, "a").get("pad/k").text()).remove(0);
    gateway.crash();
    let opened = billing(&gateway, "a").send("POST /v1/reveal", json!([handle]));
    assert_eq!(opened.json(), json!(["ana@example.com"]));
}

#[test]
fn items_that_have_not_changed_are_not_stored_again() {
    let mut gateway = start("", &[]);
    billing(&gateway, "a").put("pad/k", "x".repeat(500_000)).expect(200);
    let checkpoint =
        || field(billing(&gateway, "a").call("POST /v1/session/checkpoint"), "checkpoint");
    let id = [(); 6].map(|()| checkpoint())[0].clone();
    billing(&gateway, "b").send("POST /v1/session/hydrate", json!({"checkpoint": id})).expect(200);
    billing(&gateway, "b").get("pad/k").expect(200);
    gateway.stop();
    let files =
        files_below(&gateway.path("data/journal")).into_iter().map(|it| std::fs::read(it).unwrap());
    assert!(files.flatten().filter(u8::is_ascii_alphanumeric).count() < 1_000_000);
}
