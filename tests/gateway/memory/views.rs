//! Views: one read of the keys that suit the agent and the state.

use super::*;

const BRIEFING: &str = r#"
memory.orders.states = { start = ["draft"], next = { draft = ["paid"] } }
views.briefing.tokens = 10
views.briefing.state = "orders/{order}"
views.briefing.items = [
  { key = "profile/customers/{customer}" },
  { key = "profile/rules", groups = ["finance"], states = ["paid"] },
  { key = "profile/long" },
  { key = "profile/absent" },
  { key = "profile/users/{user}" },
]"#;
const ROUTE: &str = "views/briefing?order=1042&customer=7";

/// The values are 2, 3, 12 and 2 tokens.
fn start_with_items() -> Gateway {
    let gateway = start(BRIEFING, &[]);
    let items = [
        put_op("orders/1042", json!({"state": "draft"})),
        put_op("profile/customers/7", "pro"),
        put_op("profile/rules", "refund"),
        put_op("profile/long", "x".repeat(34)),
        put_op("profile/users/ana", "Ana"),
    ];
    billing(&gateway, "a").transact(items).expect(200);
    gateway
}

#[test]
fn a_view_has_what_suits_the_group_and_the_state_and_fits_the_budget() {
    let gateway = start_with_items();
    let agent = billing(&gateway, "a").acting_for("ana");
    let view = |agent: Agent, more: &str| {
        let view = agent.read(&format!("{ROUTE}{more}"));
        json!([view["state"], column(&view, "value"), view["tokens"]])
    };
    assert_eq!(view(agent, ""), json!(["draft", ["pro", "Ana"], 4]));
    agent.put("orders/1042", json!({"state": "paid"})).expect(200);
    assert_eq!(view(agent, ""), json!(["paid", ["pro", "refund", "Ana"], 7]));
    assert_eq!(view(agent, "&tokens=4"), json!(["paid", ["pro", "Ana"], 4]));
    assert_eq!(view(agent, "&tokens=999"), view(agent, ""));
    assert_eq!(view(system(&gateway).acting_for("ana"), ""), json!(["paid", ["pro", "Ana"], 4]));
    assert_eq!(agent.read(ROUTE)["omitted"], json!(["profile/long", "profile/absent"]));
}

#[test]
fn the_same_state_gives_the_same_bytes() {
    let mut gateway = start_with_items();
    let bytes = |gateway: &Gateway, session| {
        billing(gateway, session)
            .acting_for("ana")
            .call(&format!("GET /v1/{ROUTE}"))
            .expect(200)
            .text()
    };
    let first = bytes(&gateway, "a");
    gateway.put("unrelated", r#"{"value": 1}"#).expect(200);
    gateway.crash();
    assert_eq!(bytes(&gateway, "b"), first);
}

#[test]
fn an_argument_cannot_lead_to_another_key() {
    let gateway = start_with_items();
    let agent = billing(&gateway, "a").acting_for("bo");
    agent.call("GET /v1/views/briefing?order=1042").refused(400, "customer");
    agent.call(&format!("GET /v1/{ROUTE}&user=ana")).expect(400);
    let climbed = agent.call("GET /v1/views/briefing?order=1042&customer=..%2Fusers%2Fana");
    assert!(!climbed.text().contains("Ana"), "{}", climbed.text());
    agent.call("GET /v1/views/absent").expect(404);
}
