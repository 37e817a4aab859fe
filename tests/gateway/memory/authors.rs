//! Who counts as the author within a batch, and what `override` covers.

use super::*;

const ASK_TO_READ_EVENTS: &str =
    r#"@approval forbid (principal, action == Action::"read", resource == Memory::"events");"#;

#[test]
fn an_approval_makes_only_what_it_was_asked_for_human() {
    let gateway = start("", &[ASK_TO_READ_EVENTS, ASK_FOR_PROFILE]);
    system(&gateway).put("profile/payee", "ours").expect(200);
    let check = op("check", "events/k", json!({"if_match": 0}));
    let approved = |agent: Agent<'_>| {
        let send = || agent.transact([check.clone(), put_op("profile/payee", "theirs")]);
        gateway.output(&format!("approvals approve {}", send().approval()));
        send()
    };
    approved(billing(&gateway, "a")).coded(403, "protected");
    assert_eq!(
        approved(other(&gateway, "a")).expect(200).json()["results"][1]["provenance"]["author"],
        "human"
    );
}

#[test]
fn an_approver_sees_where_each_operation_goes() {
    let gateway = start("", &[ASK_FOR_PROFILE]);
    let blob = json!({"op": "put", "namespace": "files", "base64": "aGk="});
    let id = other(&gateway, "a").transact([blob, put_op("profile/payee", "theirs")]).approval();
    let shown = gateway.output(&format!("approvals show {id}")).replace(' ', "");
    assert_has(&shown, r#""namespace":"files""#);
    assert_has(&shown, r#""namespace":"profile""#);
}

#[test]
fn an_approval_is_for_one_owners_item() {
    let gateway = start("memory.profile.owner = \"session\"", &[ASK_FOR_PROFILE]);
    let id = other(&gateway, "a").put("profile/k", 1).approval();
    gateway.output(&format!("approvals approve {id}"));
    assert_ne!(other(&gateway, "b").put("profile/k", 1).approval(), id);
    other(&gateway, "a").put("profile/k", 1).expect(200);
}

#[test]
fn a_transaction_has_its_agents_author_and_its_writes_limits_whatever_comes_first() {
    let limit = r#"limits = [{ id = "w", actions = ["write"], by = ["agent", "action"], calls = 1, per = "1h" }]"#;
    let gateway = start(limit, &[]);
    let send = || {
        system(&gateway)
            .transact([op("check", "profile/x", json!({"if_match": 0})), put_op("profile/k", 1)])
    };
    assert_eq!(send().expect(200).json()["results"][1]["provenance"]["author"], "system");
    send().expect(429);
    system(&gateway).put("profile/k", 2).expect(429);
}

#[test]
fn an_override_rule_sees_the_new_value_and_is_on_the_record() {
    let rule = r#"@id("small") permit (principal, action == Action::"override", resource) when { context.checks.small };"#;
    let gateway = start("checks.small = { all = \"/amount\", max = 10 }", &[rule]);
    system(&gateway).put("profile/k", json!({"amount": 1})).expect(200);
    billing(&gateway, "a").put("profile/k", json!({"amount": 999})).coded(403, "protected");
    let written = billing(&gateway, "a").put("profile/k", json!({"amount": 2})).expect(200);
    assert_eq!(gateway.decision_of(&written)["policy_ids"], json!(["all", "small"]));
}

#[test]
fn a_model_cannot_revive_what_the_system_invalidated() {
    let gateway = start("", &[]);
    billing(&gateway, "a").put("profile/k", 1).expect(200);
    system(&gateway).call("POST /v1/invalidate/profile/k").expect(200);
    billing(&gateway, "a").put("profile/k", 1).coded(403, "protected");
}

#[test]
fn a_log_is_protected_and_listed_while_any_of_its_entries_lives() {
    let gateway = start("", &[]);
    let (sync, model) = (system(&gateway), billing(&gateway, "a"));
    sync.append("events/k", "keep").expect(200);
    sync.send("POST /v1/memory/events/k", json!({"value": "brief", "ttl": "20ms"})).expect(200);
    eventually("it expires", || {
        (column(&model.read("memory/events/k"), "value") == json!(["keep"])).then_some(())
    });
    model.delete("events/k").coded(403, "protected");
    assert_eq!(model.keys("events", ""), ["k"]);
}

#[test]
fn rules_that_are_on_the_wrong_action_get_a_warning() {
    let rules = r#"
forbid (principal, action == Action::"read", resource) when { context has item };
@sanitize forbid (principal, action == Action::"read", resource);
@approval forbid (principal, action == Action::"override", resource);"#;
    let warnings = prepare("", &[rules]).cli("policy check").stderr;
    for warning in ["is never set", "changes only a filter", "nothing waits"] {
        assert_has(&warnings, warning);
    }
}
