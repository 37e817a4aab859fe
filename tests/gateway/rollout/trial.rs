//! Trying policies on live traffic, without harm to it.

use super::*;

#[test]
fn a_candidate_is_recorded_beside_the_set_in_force_and_changes_nothing() {
    let mut gateway = Gateway::prepare("candidate_policies = \"next\"", &[PERMIT_ALL]);
    gateway.write("next/main.cedar", "forbid (");
    gateway.run();
    gateway.record_with(json!({"event": "candidate_rejected", "errors": ["next/main.cedar:1"]}));
    assert_eq!(gateway.metric("aegis_candidate_stale"), 1.0);
    assert!(gateway.decision_of(&gateway.refund(LARGE).expect(200))["candidate"].is_null());

    gateway.write("next/main.cedar", [PERMIT_ALL, ASK, NO_CARDS_BACK, SANITIZE_CALLS].concat());
    let version =
        gateway.record_with(json!({"event": "candidate_loaded"}))["policy_version"].clone();
    let large = gateway.refund(LARGE).expect(200);
    let opinion = json!({"policy_version": version, "decision": "approval_needed", "policy_ids": ["ask"], "instead_of": "allow"});
    assert_eq!((large.decision(), &gateway.decision_of(&large)["candidate"]), ("allow", &opinion));
    gateway.put("k", r#"{"value": "ana@example.com"}"#);
    assert_eq!(gateway.get("k").json()["value"], "ana@example.com");
    gateway.tool.answers(200, JSON, r#"{"card": "4242424242424242"}"#);
    let reply = gateway.request("GET /web/a").send().expect(200);
    assert_has(reply.text(), "4242424242424242");
    gateway.outcome_of(&reply);

    let trial = ask(&gateway, "policy report")["candidates"][0].take();
    let changes = pick(&trial["changes"], &["now", "policy_ids"]);
    assert_eq!(
        (changes, &trial["same"]),
        (
            json!([["approval_needed", ["ask"]], ["sanitize", ["clean"]], ["deny", ["no-cards"]]]),
            &json!(2)
        )
    );
    assert_eq!(gateway.listing("approvals list --all").len(), 0);
}

#[test]
fn only_shadow_mode_may_forward_without_a_record() {
    let error = Gateway::prepare("on_trace_failure = \"forward\"", &[]).failure("serve");
    assert_has(error, r#"this needs `mode = "shadow"`"#);
}

#[cfg(target_os = "linux")]
#[test]
fn calls_in_shadow_mode_outlast_a_failing_disk_and_the_gap_is_recorded() {
    use rustix::process::{Resource, Rlimit, prlimit};
    let settings = "on_trace_failure = \"forward\"\nagents.other.mode = \"enforce\"\nupstreams.pay.labels = [\"untrusted\"]\n";
    let people = "agents.other.token_env = \"OTHER\"\n";
    let gateway =
        Gateway::start(&[SHADOW, people, settings].concat(), &[PERMIT_ALL, CAP, NO_CARDS_BACK]);
    gateway.outcome_of(&gateway.put("k", r#"{"value": 1}"#).expect(200));
    let limit = |current| {
        prlimit(Some(gateway.pid()), Resource::Fsize, Rlimit { current, maximum: None }).unwrap()
    };
    limit(Some(0));
    gateway.tool.answers(200, JSON, r#"{"card": "4242424242424242"}"#);
    for _ in 0..3 {
        assert_eq!(gateway.refund(LARGE).expect(200).header("aegis-record"), None);
    }
    assert_eq!(gateway.get("k").json()["value"], 1);
    gateway.put("k", r#"{"value": 2}"#).expect(503);
    gateway.request_with("other-token", "GET /web/a").send().refused(503, "trace");
    gateway.probe("/readyz").expect(200);
    assert_eq!(
        (gateway.tool.seen().len(), gateway.metric("aegis_trace_unrecorded_calls_total")),
        (3, 5.0)
    );

    limit(None);
    let gap = gateway.record_with(json!({"event": "gap", "count": 5}));
    assert_eq!(
        gap["calls"][0],
        json!({"agent_id": "billing", "action": "pay.refund", "decision": "deny", "count": 3})
    );
    assert_eq!(gateway.outcome_of(&gateway.refund(LARGE))["outcome"], "completed");
    assert_eq!(gateway.get("k").json()["value"], 1);
    assert_has(gateway.output("policy report"), "are not counted: 5");
    // No record may say that a call which went on did not, or name a call that has none.
    let records = gateway.records();
    assert!(records.iter().all(|it| it["executed"] != "no" && it["call"].as_u64() < Some(1000)));
    gateway.output("trace verify");
}
