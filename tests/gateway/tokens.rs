//! `aegis token`.

use crate::harness::*;

fn issue(gateway: &Gateway, scope: &str) -> String {
    gateway.output(format!("token issue --agent billing {scope}").trim()).trim().to_owned()
}

#[test]
fn a_scope_only_narrows_and_holds_in_shadow_mode_too() {
    let rules = [PERMIT_ALL, r#"forbid (principal, action == Action::"pay.export", resource);"#];
    let gateway = Gateway::start("memory.notes = {}\nupstreams.web.mode = \"shadow\"", &rules);
    let lines = [
        "POST /pay/refunds",
        "GET /pay/orders/export",
        "GET /web/a",
        "GET /v1/memory/profile/a",
        "GET /v1/memory/notes/a",
    ];
    for (scope, expected) in [
        ("", [200, 403, 200, 404, 404]),
        ("--action pay.refund,pay.export", [200, 403, 403, 403, 403]),
        ("--namespace profile", [403, 403, 403, 404, 403]),
        ("--action web.* --namespace notes", [403, 403, 200, 403, 404]),
        ("--action read", [403, 403, 403, 404, 404]),
    ] {
        let token = issue(&gateway, scope);
        assert_eq!(
            lines.map(|line| gateway.request_with(&token, line).send().status),
            expected,
            "{scope}"
        );
    }
    gateway.put("a", r#"{"value": "private"}"#).expect(200);
    let deleted = gateway
        .request_with(&issue(&gateway, "--action delete"), "DELETE /v1/memory/profile/a")
        .send();
    assert!(!deleted.expect(200).text().contains("private"));
    gateway
        .operate("POST /v1/tokens")
        .json(r#"{"agent": "billing", "actions": []}"#)
        .send()
        .expect(400);
    let narrow = issue(&gateway, "--action read");
    gateway
        .request("POST /pay/refunds")
        .header("x-api-key", &narrow)
        .send()
        .refused(401, "two tokens");
}

#[test]
fn a_token_names_its_session_and_its_user() {
    let rule = r#"permit (principal, action, resource) when { context has user && context.user == "ana" };"#;
    let gateway = Gateway::start("agents.billing.asserts_user = true", &[rule]);
    let token = issue(&gateway, "--session run-7 --user ana");
    let request = || gateway.request_with(&token, "GET /web/a");
    let record = gateway.decision_of(&request().send().expect(200));
    let named = gateway
        .request("GET /web/a")
        .header("aegis-session", "run-7")
        .header("aegis-user", "ana")
        .send();
    assert_eq!(
        ["session", "user"].map(|name| record[name].clone()),
        ["session", "user"].map(|name| gateway.decision_of(&named)[name].take())
    );
    request().header("aegis-session", "run-8").send().coded(403, "out_of_scope");
    request().header("aegis-user", "bo").send().expect(401);
    let trace = gateway.output("trace list --json");
    assert!([&*token, "run-7", "\"ana\""].iter().all(|text| !trace.contains(text)));
}

#[test]
fn a_token_survives_a_restart_until_it_expires_or_is_revoked() {
    let mut gateway = Gateway::prepare("approvals.hold = \"50s\"", &[PERMIT_ALL, ASK]);
    let token = issue(&gateway, "");
    gateway.run();
    let id = gateway.listing("token list")[0]["token_id"].as_str().unwrap().to_owned();
    let reply = gateway.request_with(&token, "GET /web/a").send().expect(200);
    assert_eq!(gateway.decision_of(&reply)["credential"], format!("token:{id}"));
    let held = gateway.request_with(&token, "POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    gateway.output(&format!("token revoke {id}"));
    held().refused(401, "revoked");
    gateway.crash();
    gateway.request_with(&token, "GET /web/a").send().refused(401, "expired or was revoked");
    let brief = issue(&gateway, "--ttl 200ms");
    eventually("it expires", || {
        (gateway.request_with(&brief, "GET /web/a").send().status == 401).then_some(())
    });

    for (flags, complaint) in [
        ("--ttl 25h", "at most 24h"),
        ("--action pay.refnd", "`pay.refund`?"),
        ("--namespace x", "namespace"),
    ] {
        let output = gateway.cli(&format!("token issue --agent billing {flags}"));
        assert_eq!(output.code, 2);
        assert_has(output.stderr, complaint);
    }
}
