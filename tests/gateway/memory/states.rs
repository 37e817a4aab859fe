//! State machines.

use super::*;

const ORDERS: &str = r#"memory.orders.states = { start = ["draft"], next = { draft = ["paid", "cancelled"], paid = ["shipped"] } }
memory.jobs.states = { at = "/job/step", start = ["running"], next = { running = ["running", "done"] } }"#;

#[test]
fn only_the_listed_changes_of_state_are_made() {
    let gateway = start(ORDERS, &[]);
    let agent = billing(&gateway, "a");
    let enter = |state: &str| agent.put("orders/1", json!({"state": state}));
    enter("paid").coded(409, "illegal_transition");
    enter("draft").expect(200);
    for reply in [
        enter("shipped"),
        enter("lost"),
        enter("draft"),
        agent.put("orders/1", json!({"status": "paid"})),
        agent.delete("orders/1"),
        agent.call("POST /v1/invalidate/orders/1"),
        agent.transact([put_op("orders/1", json!({"state": "shipped"}))]),
    ] {
        reply.coded(409, "illegal_transition");
    }
    let keep = agent.request("PUT /v1/memory/orders/1").header("if-match", "\"1\"");
    keep.json(r#"{"value": {"state": "draft", "lines": 2}}"#).send().expect(200);
    assert_eq!(["paid", "cancelled", "shipped"].map(|state| enter(state).status), [200, 409, 200]);
    agent.delete("orders/1").expect(200);
    let steps = ["running", "running", "done", "done"];
    assert_eq!(
        steps.map(|it| agent.put("jobs/1", json!({"job": {"step": it}})).status),
        [200, 200, 200, 409]
    );
}

#[test]
fn exactly_1_of_30_racing_transitions_wins() {
    let gateway = start(ORDERS, &[]);
    let agent = billing(&gateway, "a");
    agent.put("orders/1", json!({"state": "draft"})).expect(200);
    let value = |n: usize| json!({"state": (["paid", "cancelled"][n % 2]), "by": n});
    let replies = at_once(30, |n| {
        agent.request("PUT /v1/memory/orders/1").json(&json!({"value": value(n)}).to_string())
    });
    assert_eq!((count(&replies, 200), count(&replies, 409)), (1, 29));
    let winner = replies.iter().position(|reply| reply.status == 200).unwrap();
    assert_eq!(agent.value("orders/1"), value(winner));
}
