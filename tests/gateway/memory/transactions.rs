//! `POST /v1/transaction`.

use super::*;

#[test]
fn operations_in_all_durable_tiers_commit_together_or_not_at_all() {
    let mut gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    for key in ["checked", "cart", "quote"] {
        agent.put(&format!("profile/{key}"), 1).expect(200);
    }
    let operations = |version: u64| {
        [
            op("put", "profile/order", json!({"value": "paid", "if_match": 0, "ttl": "1h"})),
            op("append", "events/k", json!({"value": "one"})),
            op("append", "events/k", json!({"value": "two"})),
            op("put", "notes/k", json!({"value": 1, "vector": [1, 0, 0]})),
            json!({"op": "put", "namespace": "files", "base64": "/wA=", "content_type": "image/png"}),
            op("delete", "profile/cart", json!({})),
            op("invalidate", "profile/quote", json!({})),
            op("check", "profile/checked", json!({"if_match": version})),
        ]
    };
    let state = |agent: Agent| {
        let found = agent.search(json!({"vector": [1, 0, 0]})).json();
        let log = column(&agent.read("memory/events/k"), "value");
        json!([
            agent.keys("profile", ""),
            log,
            column(&found, "key"),
            agent.keys("files", "").len()
        ])
    };
    agent.transact(operations(2)).expect(412);
    assert_eq!(state(agent), json!([["cart", "checked", "quote"], [], [], 0]));

    let reply = agent.transact(operations(1)).expect(200);
    let results = reply.json()["results"].take();
    assert_eq!([0, 1, 2, 3].map(|n| results[n]["version"].clone()), [1, 1, 2, 1]);
    assert_eq!(results.get(7), Some(&NULL));
    assert_eq!(results[3]["provenance"]["record"].as_str(), reply.header("aegis-record"));
    gateway.crash();
    let agent = billing(&gateway, "a");
    assert_eq!(state(agent), json!([["checked", "order"], ["one", "two"], ["k"], 1]));
    assert_eq!(
        agent.get(&format!("files/{}", results[4]["key"].as_str().unwrap())).body,
        [0xFF, 0]
    );
    agent.get("profile/quote").coded(404, "invalidated");
}

#[test]
fn each_operation_is_judged_in_its_own_namespace_and_the_strictest_verdict_holds() {
    let rules = r#"
@sanitize forbid (principal, action == Action::"write", resource == Memory::"events");
forbid (principal, action in [Action::"read", Action::"delete"], resource == Memory::"notes");"#;
    let gateway = start("", &[rules, NO_CARDS_IN, ASK_FOR_PROFILE]);
    let (agent, mail) = (billing(&gateway, "a"), "ana@example.com");
    agent.write("notes/k", json!({"value": 1, "vector": [1, 0, 0]})).expect(200);
    let append = |value| op("append", "events/k", json!({"value": value}));
    for last in [
        append(CARD),
        op("delete", "notes/k", json!({})),
        op("check", "notes/k", json!({"if_match": 1})),
    ] {
        agent.transact([put_op("profile/k", 1), last]).coded(403, "forbidden");
    }
    let both = [append(mail), put_op("profile/k", mail)];
    let id = other(&gateway, "a").transact(both.clone()).approval();
    agent.get("profile/k").expect(404);
    assert_eq!(agent.transact(both).expect(200).decision(), "sanitize");
    assert_eq!(agent.value("profile/k"), mail);
    gateway.output("approvals approve --all");
    other(&gateway, "a").call(&format!("POST /v1/approvals/{id}/resume")).expect(200);
    assert_eq!(column(&agent.read("memory/events/k"), "value"), json!(vec!["[REDACTED:email]"; 2]));
}

#[test]
fn scopes_suspensions_and_limits_reach_a_later_operation() {
    let gateway = start(r#"limits = [{ id = "none", actions = ["delete"], concurrent = 0 }]"#, &[]);
    let agent = billing(&gateway, "a");
    agent.append("events/k", 1).expect(200);
    let operations = [put_op("profile/k", 1), op("delete", "events/k", json!({}))];
    for scope in ["--namespace profile", "--action write"] {
        let token = gateway.output(&format!("token issue --agent billing {scope}"));
        Agent { token: token.trim(), ..agent }
            .transact(operations.clone())
            .coded(403, "out_of_scope");
    }
    agent.transact(operations.clone()).coded(429, "limit_exceeded");
    gateway.output("suspend --tool delete");
    agent.transact(operations).coded(403, "suspended");
    agent.get("profile/k").expect(404);
}

#[test]
fn a_malformed_transaction_changes_nothing() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    for (second, reason) in [
        (put_op("pad/k", 1), "scratch"),
        (put_op("profile/k", 2), "earlier"),
        (put_op("profile/./k", 2), "key"),
        (put_op("events/k", 1), "append"),
        (op("append", "profile/j", json!({"value": 1})), "append"),
        (op("upsert", "profile/j", json!({"value": 1})), "op"),
        (op("put", "profile/j", json!({})), "value"),
        (op("put", "profile/j", json!({"value": 1, "labels": []})), "nothing else"),
        (
            json!({"op": "put", "namespace": "files", "base64": "?", "content_type": "a/b"}),
            "base64",
        ),
    ] {
        agent.transact([put_op("profile/k", 1), second]).refused(400, reason);
    }
    agent.transact(json!([])).expect(400);
    agent
        .transact((0..101).map(|n| put_op(&format!("profile/{n}"), n)).collect::<Value>())
        .refused(413, "100");
    assert!(agent.keys("profile", "").is_empty());
}

#[test]
fn racing_transfers_lose_nothing_and_are_never_seen_half_done() {
    let view =
        r#"views.both = { tokens = 99, items = [{ key = "profile/a" }, { key = "profile/b" }] }"#;
    let gateway = start(view, &[]);
    let agent = billing(&gateway, "a");
    agent.transact([put_op("profile/a", 100), put_op("profile/b", 0)]).expect(200);
    // Half of the threads name the keys in the other order, which would deadlock naive locks.
    let transfer = |order: usize| {
        let items = agent.read("views/both")["items"].take();
        let balance = |n: usize| items[n]["value"].as_i64().unwrap();
        assert_eq!(balance(0) + balance(1), 100);
        let mut operations =
            [(0, "profile/a", -1), (1, "profile/b", 1)].map(|(n, path, change)| {
                op(
                    "put",
                    path,
                    json!({"value": balance(n) + change, "if_match": items[n]["version"]}),
                )
            });
        operations.rotate_left(order % 2);
        let reply = agent.transact(operations);
        (reply.status != 412).then(|| drop(reply.expect(200)))
    };
    std::thread::scope(|scope| {
        for order in 0..6 {
            scope.spawn(move || (0..5).for_each(|_| eventually("it commits", || transfer(order))));
        }
    });
    assert_eq!([agent.value("profile/a"), agent.value("profile/b")], [70, 30]);
}

#[test]
fn of_two_that_each_check_what_the_other_writes_one_commits() {
    let gateway = start("", &[]);
    for round in 0..10 {
        let replies = at_once(2, |n| {
            let [mine, theirs] = [n, 1 - n].map(|n| format!("profile/{round}/{n}"));
            let operations = [op("check", &theirs, json!({"if_match": 0})), put_op(&mine, 1)];
            gateway
                .request("POST /v1/transaction")
                .json(&json!({"operations": operations}).to_string())
        });
        assert_eq!((count(&replies, 200), count(&replies, 412)), (1, 1));
    }
}
