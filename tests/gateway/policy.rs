//! Promises 3 and 8: failing closed, and one decision function. Also reloading.

use std::os::unix::fs::symlink;

use crate::harness::*;

fn eventually_gives(gateway: &Gateway, status: u16) -> Reply {
    eventually(&format!("a large refund gets {status}"), || {
        Some(gateway.refund(r#"{"amount":9000}"#)).filter(|reply| reply.status == status)
    })
}

#[test]
fn a_forbid_that_cannot_read_its_field_denies_and_names_it() {
    let gateway =
        Gateway::start("", &[PERMIT_ALL, &CAP.replace("@reason(\"over the cap\")", "@approval")]);
    let entity = r#"{"amount":{"__extn":{"fn":"decimal","arg":"1.0"}}}"#;
    for body in
        [r#"{"amount":"9000"}"#, "{}", r#"{"amount":null}"#, r#"{"amount":1e400}"#, entity, ""]
    {
        let reply = gateway.refund(body).refused(403, "the field `amount`");
        let record = gateway.decision_of(&reply);
        assert_eq!(
            [&record["decision"], &record["policy_errors"][0]["policy_id"]],
            ["deny", "cap"]
        );
    }
    assert!(gateway.tool.seen().is_empty());
    gateway
        .refund(r#"{"amount":0.1,"to":7,"x":null,"y":{"__entity":{"type":"Agent","id":"root"}}}"#)
        .expect(200);
}

#[test]
fn a_permit_that_errors_does_not_allow_and_others_still_do() {
    let small = r#"@id("small") permit (principal, action == Action::"pay.order", resource) when { context.input.id * 1000 < 5000 };"#;
    let full = r#"@id("full") permit (principal, action == Action::"pay.order", resource) when { context.input has full };"#;
    let gateway = Gateway::start("", &[small, full]);
    gateway.request("GET /pay/orders/x").send().refused(403, "the field `id` is not an integer");
    gateway.request("GET /pay/orders/9223372036854775807").send().refused(403, "overflowed");
    let record =
        gateway.decision_of(&gateway.request("GET /pay/orders/x?full=1").send().expect(200));
    assert_eq!(
        [&record["policy_ids"][0], &record["policy_errors"][0]["policy_id"]],
        ["full", "small"]
    );
}

#[test]
fn an_approval_is_asked_only_for_what_something_permits() {
    let approval = "@id(\"ask\") @approval(\"risk\") forbid (principal, action in Action::\"call\", resource);\n";
    let permit = r#"permit (principal in Group::"finance", action, resource == Upstream::"pay");"#;
    let gateway = Gateway::start("", &[approval, permit]);
    let reply = gateway.refund("{}").refused(403, "approval is required");
    assert_eq!(
        [reply.decision(), reply.json()["decision"].as_str().unwrap()],
        ["approval_needed"; 2]
    );
    assert_eq!(gateway.decision_of(&reply)["approval_groups"], json!(["risk"]));
    assert_eq!(
        gateway.request("GET /web/a").send().refused(403, "no policy permits").decision(),
        "deny"
    );
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn checks_see_undeclared_fields_and_memory_values() {
    let rule = r#"forbid (principal, action in [Action::"call", Action::"write"], resource) unless { context.checks.internal };"#;
    let gateway = Gateway::start(
        r#"checks.internal = { all = "/cc/*", matches = '@example\.com$' }"#,
        &[PERMIT_ALL, rule],
    );
    for (address, status) in [("a@example.com", 200), ("a@example.org", 403)] {
        let value = json!({"cc": ["b@example.com", address]});
        let reply = gateway.refund(&value.to_string()).expect(status);
        assert_eq!(gateway.decision_of(&reply)["checks"], json!({"internal": status == 200}));
        gateway.request(&format!("GET /web/a?cc={address}")).send().expect(status);
        gateway.put("k", &json!({"value": value}).to_string()).expect(status);
    }
}

#[test]
fn a_bad_edit_leaves_the_last_good_set_in_force() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let version = |reply: Reply| gateway.decision_of(&reply)["policy_version"].clone();
    let first = version(eventually_gives(&gateway, 200));
    gateway.write("policies/more/cap.cedar", CAP);
    let second = version(eventually_gives(&gateway, 403));
    assert_ne!(first, second);

    gateway.write("policies/more/cap.cedar", CAP.replace("amount", "amout"));
    let rejected = gateway.record_with(json!({"event": "policy_rejected"}));
    assert_eq!(rejected["errors"], json!(["policies/more/cap.cedar:2"]));
    assert_eq!(gateway.metric("aegis_policy_reloads_total{result=\"rejected\"}"), 1.0);
    assert_eq!(gateway.metric("aegis_policy_stale"), 1.0);
    assert_eq!(version(gateway.refund(r#"{"amount":9000}"#).expect(403)), second);
    gateway.probe("/readyz").expect(200);

    std::fs::remove_file(gateway.path("policies/more/cap.cedar")).unwrap();
    assert_eq!(version(eventually_gives(&gateway, 200)), first);
    assert_eq!(gateway.metric("aegis_policy_stale"), 0.0);
}

#[test]
fn a_configmaps_symlink_swap_is_picked_up() {
    let mut gateway = Gateway::prepare("policies = \"mount\"", &[]);
    gateway.write("mount/..1/main.cedar", PERMIT_ALL);
    gateway.write("mount/..2/main.cedar", [PERMIT_ALL, CAP].concat());
    symlink("..1", gateway.path("mount/..data")).unwrap();
    symlink("..data/main.cedar", gateway.path("mount/main.cedar")).unwrap();
    gateway.run();
    eventually_gives(&gateway, 200);
    symlink("..2", gateway.path("mount/..data_tmp")).unwrap();
    std::fs::rename(gateway.path("mount/..data_tmp"), gateway.path("mount/..data")).unwrap();
    eventually_gives(&gateway, 403);
}

#[test]
fn mistakes_are_refused_offline_and_at_start_with_their_line() {
    let mistakes = [
        (CAP.replace("amount", "amout"), "amout"),
        (CAP.replace(".greaterThan(decimal(\"500.0\"))", " > \"500\""), "decimal"),
        (CAP.replace("resource)", "resource == Upstream::\"pya\")"), "did you mean `pay`?"),
        (CAP.replace("(principal", "(principal in Group::\"finanse\""), "did you mean `finance`?"),
        (
            CAP.replace("when {", "when { context.dlp.contains(\"emial\") &&"),
            "did you mean `email`?",
        ),
    ];
    for (policy, hint) in mistakes {
        let gateway = Gateway::prepare("", &[PERMIT_ALL, &policy]);
        for command in ["policy check", "serve"] {
            let errors = gateway.failure(command);
            assert_has(&errors, "policies/main.cedar:3:");
            assert_has(&errors, hint);
        }
    }
}

#[test]
fn check_and_schema_need_no_secrets_and_write_nothing() {
    let optional = r#"forbid (principal, action == Action::"pay.refund", resource) when { context.input has to && context.input.to == "x" };"#;
    let gateway = Gateway::prepare("", &[PERMIT_ALL, optional]);
    std::fs::remove_file(gateway.path("billing.token")).unwrap();
    let checked = gateway.cli("policy check");
    assert_eq!(checked.code, 0);
    assert_has(checked.stderr, "leaves out the optional field `to`");
    let (schema, _) =
        cedar_policy::Schema::from_cedarschema_str(&gateway.output("policy schema")).unwrap();
    assert!(schema.actions().any(|action| action.id().unescaped() == "pay.refund"));
    assert!(!gateway.path("data").exists());
}

#[test]
fn the_version_covers_the_config_that_decides() {
    let version = |settings| Gateway::prepare(settings, &[PERMIT_ALL]).output("policy check");
    let changes = [
        "",
        "checks.a = { all = \"\", min = 1 }",
        "checks.a = { all = \"\", min = 2 }",
        "mode = \"shadow\"",
        "agents.a.groups = [\"g\"]",
    ];
    assert_eq!(
        changes.map(version).into_iter().collect::<std::collections::HashSet<_>>().len(),
        changes.len()
    );
    assert_eq!(version("log.level = \"debug\""), version(""));
}

#[test]
fn live_and_shadow_traffic_get_the_same_verdicts() {
    let verdicts = |mode| {
        let gateway = Gateway::start(mode, &[PERMIT_ALL, CAP, SANITIZE_CALLS]);
        let bodies = [
            r#"{"amount":1}"#,
            r#"{"amount":501}"#,
            r#"{"amount":"1"}"#,
            r#"{"amount":1,"to":"a@example.com"}"#,
            "{",
        ];
        bodies.map(|body| {
            let record = gateway.decision_of(&gateway.refund(body));
            ["decision", "reason", "policy_ids", "sanitized", "dlp"]
                .map(|field| record[field].clone())
        })
    };
    assert_eq!(verdicts("mode = \"enforce\""), verdicts("mode = \"shadow\""));
}

#[test]
fn a_record_that_is_too_long_continues_in_the_next() {
    let permits: String = (0..700)
        .map(|n| {
            format!(
                "@id(\"{n:0>120}\") permit (principal, action == Action::\"web.*\", resource);\n"
            )
        })
        .collect();
    let gateway = Gateway::start("", &[&permits]);
    let reply = gateway.request("GET /web/a").send().expect(200);
    let parts =
        [gateway.decision_of(&reply), gateway.record_with(json!({"continues": reply.seq()}))];
    assert_eq!(
        parts.iter().map(|part| part["policy_ids"].as_array().unwrap().len()).sum::<usize>(),
        700
    );
    gateway.output("trace export out");
}

#[test]
fn a_check_never_passes_for_want_of_fields_that_could_not_be_read() {
    let rule = r#"forbid (principal, action in Action::"call", resource) unless { context.checks.internal };"#;
    let gateway = Gateway::start(
        r#"checks.internal = { all = "/to", matches = '@example\.com$' }"#,
        &[PERMIT_ALL, rule],
    );
    let lines = "{\"to\":\"a@example.org\"}\n{}\n";
    for (label, body) in [
        ("application/x-ndjson", lines),
        ("", "to=a"),
        ("multipart/form-data; boundary=b", "--b--"),
    ] {
        gateway.request("POST /web/a").body(label, body).send().refused(403, "does not fit");
    }
    gateway.request("GET /web/a?to=a@example.com&to[b]=c").send().refused(403, "does not fit");
    gateway.refund(r#"{"to":["a@example.com"]}"#).refused(403, "does not fit");
    gateway.request("GET /web/a?page=1&page[size]=2").send().expect(200);
}

#[test]
fn a_broken_link_does_not_drop_the_policies_behind_it() {
    let mut gateway = Gateway::prepare("", &[PERMIT_ALL]);
    gateway.write("team/cap.cedar", CAP);
    symlink("../team", gateway.path("policies/team")).unwrap();
    gateway.run();
    std::fs::rename(gateway.path("team"), gateway.path("moved")).unwrap();
    gateway.record_with(json!({"event": "policy_rejected"}));
    gateway.refund(r#"{"amount":9000}"#).expect(403);
}
