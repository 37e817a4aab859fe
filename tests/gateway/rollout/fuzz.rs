use super::*;

const NOT_EVE: &str = r#"forbid (principal, action == Action::"pay.refund", resource) unless { context.input has to && context.input.to != "eve" };"#;

fn passing(fuzzed: &Value, sort: &str, field: &str) -> String {
    let all = fuzzed["findings"]
        .as_array()
        .unwrap()
        .iter()
        .filter(|it| it["sort"] == sort && it["field"] == field);
    all.map(|it| it["variations"].to_string()).collect()
}

#[test]
fn it_lists_what_the_rules_let_through_and_the_same_seed_gives_the_same() {
    let gateway = Gateway::prepare("", &[PERMIT_ALL, CAP, NOT_EVE]);
    let command = "policy fuzz --action pay.refund";
    let fuzzed = ask(&gateway, command);
    assert_has(passing(&fuzzed, "escape", "/to"), "in capitals");
    assert_has(
        passing(&fuzzed, "planted", "/to"),
        r#"["card","email","iban","phone","secret","ssn"]"#,
    );
    let amounts = passing(&fuzzed, "boundary", "/amount");
    assert!(
        amounts.contains(r#""-1""#) && amounts.contains(r#""500""#) && !amounts.contains("500.01"),
        "{amounts}"
    );
    assert_eq!(passing(&fuzzed, "shape", "/amount"), "");
    assert_eq!(fuzzed, ask(&gateway, command));
    assert_ne!(fuzzed["findings"], ask(&gateway, &format!("{command} --seed 2"))["findings"]);
    assert_eq!(ask(&gateway, &format!("{command} --count 5"))["tried"], 5);
    gateway.failure(&format!("{command} --fail-on escape"));
}

#[test]
fn on_a_gateway_it_judges_by_the_live_rules_and_sends_and_stores_nothing() {
    let gateway = Gateway::start("", &[PERMIT_ALL, SANITIZE_CALLS]);
    let fuzzed = ask(
        &gateway,
        &format!("policy fuzz --action write --server {} --fail-on planted", gateway.admin),
    );
    assert_eq!(fuzzed, ask(&gateway, "policy fuzz --action write"));
    assert_eq!(passing(&fuzzed, "planted", ""), "");
    let escapes = passing(&fuzzed, "escape", "");
    assert!(escapes.contains("email in hex") && !escapes.contains("email in base64"), "{escapes}");
    assert!(
        gateway.tool.seen().is_empty()
            && gateway.records().iter().all(|it| it["kind"] != "decision")
    );
}
