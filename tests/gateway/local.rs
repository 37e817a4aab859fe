//! Tools that run in the agent's own process.

use crate::harness::*;

const LOCAL: &str = r#"
upstreams.own = { kind = "local", labels = ["untrusted"], tools.pay = { input = { amount = "decimal" }, once.arguments = [""] } }
upstreams.quick = { kind = "local", timeout = "50ms" }
"#;
const ASK_OWN: &str = r#"@approval forbid (principal, action == Action::"own.pay", resource) when { context.input.amount.greaterThan(decimal("500.0")) };"#;

fn report(gateway: &Gateway, begun: &Reply, query: &str, result: &str) -> Reply {
    gateway
        .request(&format!("POST /v1/calls/{}{query}", begun.header("aegis-call").unwrap()))
        .json(result)
        .send()
}

#[test]
fn its_arguments_and_its_result_are_judged_and_it_has_one_record_and_one_outcome() {
    let gateway =
        Gateway::start(&[PEOPLE, LOCAL].concat(), &[PERMIT_ALL, SANITIZE_CALLS, SANITIZE_REPLIES]);
    let call = || {
        gateway
            .request("POST /own/pay")
            .json(r#"{"amount": 1.50, "to": "ana@example.com"}"#)
            .send()
            .expect(200)
    };
    let begun = call();
    assert_eq!(
        (begun.decision(), begun.text()),
        ("sanitize", r#"{"amount": 1.50, "to": "[REDACTED:email]"}"#.into())
    );
    let id = begun.header("aegis-call").unwrap();
    gateway
        .request_with("other-token", &format!("POST /v1/calls/{id}"))
        .json("1")
        .send()
        .coded(404, "unknown_task");
    let result = report(&gateway, &begun, "", r#""paid li@example.com""#).expect(200);
    assert_eq!((result.seq(), result.json()), (begun.seq(), json!("paid [REDACTED:email]")));
    let outcome = gateway.outcome_of(&begun);
    assert_eq!(
        (&outcome["outcome"], &outcome["labels_gained"]),
        (&json!("completed"), &json!(["untrusted"]))
    );
    report(&gateway, &begun, "", "1").coded(404, "unknown_task");
    let repeat = call();
    assert_eq!((repeat.header("aegis-call"), repeat.json()), (None, result.json()));
    gateway.request("POST /own/other").json("{}").send().coded(403, "unknown_tool");
}

#[test]
fn it_can_wait_for_a_person_and_fail() {
    let gateway = Gateway::start(LOCAL, &[PERMIT_ALL, ASK_OWN]);
    let id = gateway.request("POST /own/pay").json(LARGE).send().approval();
    gateway.output(&format!("approvals approve {id}"));
    let begun = gateway.request(&format!("POST /v1/approvals/{id}/resume")).send().expect(200);
    assert_eq!(begun.text(), LARGE);
    report(&gateway, &begun, "?failed=true", "{}").expect(500);
    assert_eq!(gateway.outcome_of(&begun)["status"], 500);
}

#[test]
fn a_result_that_never_comes_is_an_unknown_outcome() {
    let gateway = Gateway::start(LOCAL, &[PERMIT_ALL]);
    let begun = gateway.request("POST /quick/anything").json("{}").send().expect(200);
    assert_eq!(gateway.outcome_of(&begun)["executed"], "unknown");
    report(&gateway, &begun, "", "1").coded(504, "upstream_timeout");
    let wrong = Gateway::prepare(r#"upstreams.own = { kind = "local", url = "TOOL" }"#, &[]);
    assert_has(wrong.failure("policy check"), "a `local` upstream takes only");
}
