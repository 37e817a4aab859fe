//! Calls that wait for a person.

use crate::harness::*;

const HOLD: &str = "approvals.hold = \"50s\"\n";

fn start(settings: &str, more: &str) -> Gateway {
    Gateway::start_with_handles(&[PEOPLE, settings].concat(), &[PERMIT_ALL, ASK, more])
}

fn approved(gateway: &Gateway, body: &str) -> String {
    let id = gateway.refund(body).approval();
    assert_eq!(gateway.output(&format!("approvals approve {id}")), format!("{id} is approved\n"));
    id
}

fn resume(gateway: &Gateway, id: &str) -> Reply {
    gateway.request(&format!("POST /v1/approvals/{id}/resume")).send()
}

fn status(gateway: &Gateway, id: &str) -> Value {
    gateway.request(&format!("GET /v1/approvals/{id}")).send().json()["status"].take()
}

#[test]
fn held_retries_share_one_approval_and_one_goes_on() {
    let gateway = start(HOLD, "");
    let held: Vec<_> =
        (0..20).map(|_| gateway.request("POST /pay/refunds").json(LARGE).start()).collect();
    gateway.holds(20);
    let [pending] = &gateway.listing("approvals list")[..] else { panic!("not one approval") };
    assert_eq!(
        (gateway.tool.seen().len(), gateway.metric(r#"aegis_approvals_pending{agent="billing"}"#)),
        (0, 1.0)
    );
    let id = pending["id"].as_str().unwrap();
    assert_eq!(
        gateway.cli_as("risk", &format!("approvals approve {id} -m asked:ana@example.com")).code,
        0
    );

    let (mut sent, refused): (Vec<_>, Vec<_>) =
        held.into_iter().map(|reply| reply()).partition(|it| it.status == 200);
    assert_eq!(
        (sent.len(), gateway.tool.seen().len(), &gateway.tool.last().body[..]),
        (1, 1, LARGE.as_bytes())
    );
    refused.into_iter().for_each(|reply| drop(reply.coded(403, "approval_used")));
    let (record, vote) =
        (gateway.decision_of(&sent.remove(0)), gateway.record_with(json!({"kind": "operator"})));
    assert_eq!(
        [&record["decision"], &record["approval_id"], &vote["approval_id"]],
        ["allow", id, id]
    );
    let approver = &record["approvers"][0];
    assert_eq!([&approver["operator"], &approver["comment"]], ["risk", "asked:[email]"]);
    assert!(approver["record"].as_str().unwrap().ends_with(&format!(":{}", vote["seq"])));
    assert_eq!(gateway.metric(r#"aegis_approval_seconds_count{status="approved"}"#), 1.0);
}

#[test]
fn exactly_1_of_20_concurrent_retries_passes_and_none_that_was_changed() {
    let mut gateway = start("", "");
    let id = approved(&gateway, LARGE);
    gateway.crash();
    for changed in [
        r#"{"amount": 901, "to": "cus_7"}"#,
        r#"{"amount": 900, "to": "cus_8"}"#,
        r#"{"amount": 900, "to": "cus_7", "x": 1}"#,
    ] {
        assert_ne!(gateway.refund(changed).approval(), id);
    }
    assert_ne!(gateway.request("POST /pay/refunds?x=1").json(LARGE).send().approval(), id);
    assert_ne!(
        gateway.request_with("other-token", "POST /pay/refunds").json(LARGE).send().approval(),
        id
    );
    let replies = at_once(20, |_| {
        gateway.request("POST /pay/refunds").json(r#"{"to":"cus_7","amount":900}"#)
    });
    assert_eq!((count(&replies, 200), count(&replies, 403), gateway.tool.seen().len()), (1, 19, 1));

    gateway.crash();
    resume(&gateway, &id).coded(403, "approval_used");
    let next = gateway.refund(LARGE).refused(403, "approved and sent before").approval();
    assert_has(gateway.output("approvals list"), &format!("{next}  pending (REPEAT)"));
    assert_has(
        gateway.failure("approvals approve --all"),
        "to send it again, approve it by its id",
    );
    assert_eq!(gateway.listing(&format!("approvals show {next}"))[0]["repeats"], id);
    assert_eq!((status(&gateway, &id), gateway.tool.seen().len()), (json!("used"), 1));
}

#[test]
fn resuming_sends_the_stored_call_for_its_own_agent_and_user() {
    let mut gateway = start("agents.billing.asserts_user = true\n", "");
    let request = gateway
        .request("POST /v1/sessions/run-7/pay/refunds?a=%20")
        .header("aegis-user", "ana")
        .header("x-note", "é%41");
    let first =
        request.header("content-encoding", "gzip").body("application/json", gzip(LARGE)).send();
    let session = gateway.decision_of(&first)["session"].take();
    let id = first.refused(403, "POST /v1/approvals/apr_").approval();
    assert_eq!(
        (resume(&gateway, &id).approval(), status(&gateway, &id)),
        (id.clone(), json!("pending"))
    );
    gateway.stop();
    gateway.output(&format!("approvals approve {id}"));
    gateway.run();

    let line = format!("POST /v1/approvals/{id}/resume");
    gateway.request_with("other-token", &line).send().coded(404, "unknown_approval");
    gateway.request(&line).header("aegis-user", "bo").send().coded(404, "unknown_approval");
    let reply = gateway.request(&line).json(r#"{"amount": 4000}"#).send().expect(200);
    let seen = gateway.tool.last();
    assert_eq!((&*seen.line, &seen.body[..]), ("POST /refunds?a=%20", LARGE.as_bytes()));
    assert_eq!(seen.headers["x-note"].as_bytes(), "é%41".as_bytes());
    assert!(
        !seen.headers.contains_key("content-encoding")
            && !seen.headers.contains_key("authorization")
    );
    assert_eq!(gateway.decision_of(&reply)["session"], session);
    resume(&gateway, &id).coded(403, "approval_used");
}

#[test]
fn an_approval_lifts_no_rule_that_came_later() {
    let mut gateway = start("", "");
    let id = approved(&gateway, LARGE);
    gateway.write("policies/more.cedar", CAP);
    gateway.crash();
    resume(&gateway, &id).refused(403, "over the cap");
    gateway.write("policies/more.cedar", ASK.replace("\"ask\"", "\"also\""));
    gateway.crash();
    assert_ne!(resume(&gateway, &id).approval(), id);
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn a_denial_ends_the_hold_and_answers_retries() {
    let gateway = start(HOLD, "");
    let held = gateway.request("POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    gateway.output("approvals deny --all --comment no-such-order");
    held().coded(403, "approval_denied").refused(403, "no-such-order");
    let id = gateway.refund(LARGE).coded(403, "approval_denied").json()["approval_id"].take();
    assert_has(
        gateway.failure(&format!("approvals approve {}", id.as_str().unwrap())),
        "already denied",
    );
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn an_approval_expires() {
    let gateway = start("approvals.expire = \"3s\"\n", "");
    let id = gateway.refund(LARGE).approval();
    gateway.operate(&format!("POST /v1/approvals/{id}/approve")).send().expect(200);
    eventually("it expires", || (status(&gateway, &id) == "expired").then_some(()));
    resume(&gateway, &id).coded(403, "approval_expired");
    assert_ne!(gateway.refund(LARGE).approval(), id);
}

#[test]
fn a_held_call_is_not_sent_once_its_client_has_gone_or_the_gateway_stops() {
    let mut gateway = start(HOLD, "");
    let gone = gateway.request("POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    drop(gone);
    gateway.holds(0);
    let held = gateway.request("POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    gateway.stop();
    gateway.output(&format!("approvals approve {}", held().approval()));
    assert!(gateway.tool.seen().is_empty());
    gateway.run();
    gateway.refund(LARGE).expect(200);
}

#[test]
fn each_group_must_approve() {
    let rule = |group| {
        ASK.replace("\"ask\"", &format!("\"{group}\""))
            .replace("@approval", &format!("@approval(\"{group}\")"))
    };
    let gateway = start("", &[rule("risk"), rule("legal")].concat());
    let id = gateway.refund(LARGE).approval();
    let approve = format!("approvals approve {id}");
    assert_has(gateway.failure(&approve), "for members of `legal` and `risk`");
    assert_has(gateway.cli_as("viewer", &approve).stderr, "needs the role `approver`");
    assert_has(gateway.cli_as("risk", &approve).stdout, "awaits legal");
    assert_has(gateway.cli_as("risk", &approve).stderr, "approved it already");
    assert_eq!(gateway.refund(LARGE).approval(), id);
    assert_eq!(gateway.cli_as("legal", &approve).code, 0);
    assert_eq!(
        gateway.decision_of(&gateway.refund(LARGE).expect(200))["reason"],
        "approved by risk and legal"
    );
    assert_has(gateway.record_with(json!({"operator": "viewer"}))["refused"].to_string(), "role");
    gateway.write("policies/more.cedar", rule("rsik"));
    assert_has(gateway.cli("policy check").stderr, "no operator is in the group `rsik`");
}

#[test]
fn approvers_see_handles_and_open_them_on_the_record() {
    let gateway = start("upstreams.web.labels = [\"untrusted\"]\n", SANITIZE_CALLS);
    gateway.request("GET /web/page").send().expect(200);
    let body =
        r#"{"amount": 9007199254740.993, "to": "ana@example.com", "note": "\u001b[2J\u202e"}"#;
    let id = gateway.refund(body).approval();
    let shown = gateway.cli_as("viewer", &format!("approvals show {id}")).stdout;
    let [handle] = &handles(&shown)[..] else { panic!("{shown}") };
    for text in
        ["9007199254740.993", "large refunds need a person", "untrusted", r"\u001b[2J\u202e"]
    {
        assert_has(&shown, text);
    }
    assert_eq!(gateway.cli_as("viewer", &format!("approvals show {id} --reveal")).code, 1);
    assert_has(
        gateway.cli_as("risk", &format!("approvals show {id} --reveal")).stdout,
        &format!("{handle} is \"ana@example.com\""),
    );
    assert_eq!(
        gateway.record_with(json!({"action": "approval.reveal", "operator": "risk"}))["handles"]
            .as_array()
            .unwrap()
            .len(),
        1
    );

    gateway.output(&format!("approvals approve {id}"));
    assert_eq!(resume(&gateway, &id).expect(200).decision(), "sanitize");
    assert_eq!(gateway.tool.last().body, body.replace("ana@example.com", handle));
    for file in files_below(&gateway.path("data")) {
        assert!(
            !String::from_utf8_lossy(&std::fs::read(&file).unwrap()).contains("ana@example"),
            "{file:?}"
        );
    }
}

#[test]
fn a_batch_takes_what_its_filter_matches() {
    let gateway = start("approvals.max_pending = 3\n", "");
    (0..3).for_each(|n| drop(gateway.refund(&format!(r#"{{"amount": 60{n}}}"#)).approval()));
    gateway.refund(LARGE).coded(429, "too_many_approvals");
    let other =
        gateway.request_with("other-token", "POST /pay/refunds").json(LARGE).send().approval();
    assert_eq!(gateway.cli("approvals approve").code, 2);
    assert_has(gateway.cli("approvals approve --agent biling").stderr, "did you mean `billing`");
    assert_has(gateway.failure("approvals approve --until 1h"), "no pending approval");
    assert_eq!(
        gateway
            .output("approvals approve --agent billing --action pay.* --policy ask")
            .lines()
            .count(),
        3
    );
    assert_eq!(
        gateway.listing("approvals list").iter().map(|it| &it["id"]).collect::<Vec<_>>(),
        [&other]
    );
    assert_eq!(gateway.listing("approvals list --all").len(), 4);
    gateway.refund(LARGE).approval();
}

#[test]
fn a_call_that_is_not_sent_leaves_its_approval_unused() {
    let dead = "upstreams.dead.url = \"http://127.0.0.1:1\"\nlimits = [{ id = \"none\", actions = [\"pay.refund\"], concurrent = 0 }]\n";
    let gateway = start(
        dead,
        r#"@approval forbid (principal, action in Action::"call", resource == Upstream::"dead");"#,
    );
    let ids = [gateway.request("GET /dead/a").send().approval(), gateway.refund(LARGE).approval()];
    gateway.output("approvals approve --all");
    assert_eq!(ids.each_ref().map(|id| resume(&gateway, id).status), [502, 429]);
    assert_eq!(ids.map(|id| status(&gateway, &id)), ["approved"; 2]);
}

#[test]
fn a_memory_write_is_approved_with_its_key_and_its_lifetime() {
    let gateway =
        start("", r#"@approval forbid (principal, action == Action::"write", resource);"#);
    let id = gateway.put("a", r#"{"value": 1, "ttl": "1h"}"#).approval();
    assert_eq!(
        gateway.listing("approvals list")[0]["arguments"],
        json!({"ttl": "3600s", "key": "a", "body": 1})
    );
    gateway.output("approvals approve --all");
    gateway.put("a", r#"{"value": 1}"#).approval();
    gateway.put("b", r#"{"value": 1, "ttl": "1h"}"#).approval();
    resume(&gateway, &id).expect(200);
    assert_eq!(gateway.get("a").json()["value"], 1);
}

#[test]
fn what_is_not_read_cannot_be_approved_and_shadow_mode_asks_nobody() {
    let rule = r#"@approval forbid (principal, action == Action::"pay.upload", resource);"#;
    start("", rule).request("PUT /pay/files/a").json("{}").send().coded(403, "cannot_hold");
    let gateway = start(&format!("mode = \"shadow\"\n{HOLD}"), "");
    assert_eq!(gateway.refund(LARGE).expect(200).decision(), "approval_needed");
    assert_eq!(gateway.output("approvals list --all"), "No approvals are waiting.\n");
}

#[test]
fn approvers_see_every_field_of_a_form_and_a_large_call_cannot_wait() {
    let gateway = start("", "");
    gateway
        .request("POST /pay/refunds")
        .form("amount=900&dest[x]=1&dest=acct_other&dest=2")
        .send()
        .approval();
    let fields =
        json!([["amount", "900"], ["dest[x]", "1"], ["dest", "acct_other"], ["dest", "2"]]);
    assert_eq!(gateway.listing("approvals list")[0]["arguments"]["body"], fields);
    gateway
        .refund(&json!({"amount": 900, "note": "a ".repeat(1 << 19)}).to_string())
        .coded(403, "cannot_hold");
}

#[test]
fn resuming_sheds_nothing_of_the_calls_session() {
    let rule = r#"forbid (principal, action == Action::"pay.refund", resource) when { context.labels.contains("untrusted") };"#;
    let gateway = start("upstreams.web.labels = [\"untrusted\"]\n", rule);
    let id = gateway.request("POST /v1/sessions/first/pay/refunds").json(LARGE).send().approval();
    gateway.output("approvals approve --all");
    let line = format!("POST /v1/approvals/{id}/resume");
    let elsewhere = || gateway.request(&line).header("aegis-session", "second").send();
    let token = gateway.output("token issue --agent billing --session second");
    gateway.request_with(token.trim(), &line).send().coded(404, "unknown_approval");
    gateway.request("GET /v1/sessions/first/web/page").send().expect(200);
    elsewhere().coded(403, "forbidden");
    gateway.output("session reset --agent billing --session first");
    gateway.output("suspend --agent billing --session first");
    elsewhere().coded(403, "suspended");
    gateway.output("resume --agent billing --session first");
    elsewhere().expect(200);
}

#[test]
fn a_held_call_goes_on_after_the_rule_on_spending_has_gone() {
    let rule = r#"forbid (principal, action, resource) when { context.spent.all.calls > 100 };"#;
    let gateway =
        start(&format!("{HOLD}limits = [{{ id = \"all\", calls = 9, per = \"1h\" }}]"), rule);
    let held = gateway.request("POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    gateway.write("policies/main.cedar", [PERMIT_ALL, ASK].concat());
    eventually("it is loaded", || {
        (gateway.metric(r#"aegis_policy_reloads_total{result="loaded"}"#) > 0.0).then_some(())
    });
    gateway.request("GET /web/a").send().expect(200);
    gateway.output("approvals approve --all");
    held().expect(200);
}

#[test]
fn a_resume_from_another_session_is_not_held() {
    let gateway = start("approvals.hold = \"1h\"\n", "");
    let _held = gateway.request("POST /v1/sessions/first/pay/refunds").json(LARGE).start();
    gateway.holds(1);
    let id = gateway.listing("approvals list")[0]["id"].as_str().unwrap().to_owned();
    assert_eq!(
        gateway
            .request(&format!("POST /v1/sessions/second/v1/approvals/{id}/resume"))
            .send()
            .approval(),
        id
    );
}

#[test]
fn an_approval_can_be_withdrawn_until_it_is_used() {
    let gateway = start("", "");
    gateway.output(&format!("approvals deny {}", approved(&gateway, LARGE)));
    gateway.refund(LARGE).coded(403, "approval_denied");
    let used = approved(&gateway, r#"{"amount": 901}"#);
    resume(&gateway, &used).expect(200);
    assert_has(gateway.failure(&format!("approvals deny {used}")), "already used");
}

#[test]
fn a_hold_ends_with_its_token() {
    let gateway = start(HOLD, "");
    let held = gateway.request("POST /pay/refunds").json(LARGE).start();
    gateway.holds(1);
    gateway.write("billing.token", "another-token");
    held().refused(401, "expired or was revoked");
}
