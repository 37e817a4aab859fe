//! The log tier.

use super::*;

#[test]
fn racing_appends_each_get_a_place_and_are_read_in_that_order() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    agent.append("events/chat/2", "elsewhere").expect(200);
    let replies = at_once(30, |n| {
        agent.request("POST /v1/memory/events/chat").json(&json!({"value": n}).to_string())
    });
    let mut order: Vec<_> = (0..30).collect();
    order.sort_by_key(|n| replies[*n].json()["version"].as_u64().unwrap());
    let first = agent.read("memory/events/chat?limit=20");
    let rest = agent.read(&format!("memory/events/chat?after={}", first["next"]));
    assert_eq!(
        [column(&first, "value"), column(&rest, "value")],
        [json!(order[..20]), json!(order[20..])]
    );
    assert_eq!((column(&rest, "version"), &rest["next"]), ((21..=30).collect(), &NULL));
    agent.put("events/chat", 1).expect(405);
}

#[test]
fn a_budget_of_tokens_takes_the_newest_that_fit() {
    let gateway = start("", &[]);
    let agent = billing(&gateway, "a");
    // With their quotes these are 3, 10, 4 and 6 bytes: 1, 4, 2 and 2 tokens.
    for value in ["a", "bbbbbbbb", "cc", "dddd"] {
        agent.append("events/k", value).expect(200);
    }
    for (budget, versions, tokens) in
        [(1, json!([]), 0), (7, json!([3, 4]), 4), (8, json!([2, 3, 4]), 8)]
    {
        let page = agent.read(&format!("memory/events/k?tokens={budget}"));
        assert_eq!((column(&page, "version"), &page["tokens"]), (versions, &json!(tokens)));
    }
}

#[test]
fn a_log_keeps_its_newest_entries_and_never_repeats_a_place() {
    let gateway = start("memory.events.max_entries = 3", &[]);
    let agent = billing(&gateway, "a");
    let references = [1, 2, 3, 4, 5].map(|n| field(agent.append("events/k", n), "ref"));
    assert_eq!(column(&agent.read("memory/events/k"), "value"), json!([3, 4, 5]));
    agent.call(&format!("GET /v1/refs/{}", references[1])).expect(404);
    agent.delete("events/k").expect(200);
    agent.call(&format!("GET /v1/refs/{}", references[4])).expect(404);
    assert!(agent.append("events/k", "again").json()["version"].as_u64() > Some(5));
    assert_eq!(column(&agent.read("memory/events/k"), "value"), json!(["again"]));
}
