//! Memory in a tool's rules.

use super::*;

const PAYOUT: &str = r#"
[upstreams.pay.tools.payout]
route = "POST /payouts"
input = { amount = "decimal", to = "string" }
memory.account = { key = "profile/accounts/{to}", type = { balance = "decimal" }, max_age = "1h" }
[upstreams.pay.tools.quote]
route = "GET /quote"
memory.rate = { key = "profile/rates/{user}", type = {}, max_age = "50ms" }
"#;
const RULES: &str = r#"@id("covered")
forbid (principal, action == Action::"pay.payout", resource)
unless { context.memory.account.author == "system"
         && context.input.amount.lessThanOrEqual(context.memory.account.value.balance) };
forbid (principal, action == Action::"pay.quote", resource) unless { context.memory.rate.author == "system" };
forbid (principal == Agent::"billing", action == Action::"read", resource);
"#;

fn pay_out(gateway: &Gateway, amount: f64, to: &str) -> Reply {
    billing(gateway, "a").send("POST /pay/payouts", json!({"amount": amount, "to": to}))
}

#[test]
fn a_rule_judges_a_call_by_an_item_that_the_agent_never_sees() {
    let gateway = start(PAYOUT, &[RULES]);
    let source = system(&gateway).tainted();
    source.put("profile/accounts/ana", json!({"balance": 100.5})).expect(200);
    source.put("profile/accounts/odd", json!({"balance": "plenty"})).expect(200);
    billing(&gateway, "a").put("profile/accounts/own", json!({"balance": 9000})).expect(200);
    pay_out(&gateway, 100.5, "ana").expect(200);
    pay_out(&gateway, 100.51, "ana").refused(403, "covered");
    pay_out(&gateway, 1.0, "own").refused(403, "covered");
    pay_out(&gateway, 1.0, "odd").expect(403);
    source.put("profile/accounts/ana", json!({"balance": 0})).expect(200);
    pay_out(&gateway, 1.0, "ana").refused(403, "covered");
    assert_eq!((billing(&gateway, "a").labels(), gateway.tool.seen().len()), (json!([]), 2));
}

#[test]
fn a_fact_that_is_absent_stale_or_too_old_denies_the_call() {
    let gateway = start(PAYOUT, &[RULES]);
    pay_out(&gateway, 1.0, "ana").coded(403, "missing_fact");
    let account = json!({"value": {"balance": 5}, "stale_after": "50ms"});
    system(&gateway).write("profile/accounts/ana", account).expect(200);
    let agent = billing(&gateway, "a").acting_for("ana");
    eventually("a fresh rate is taken", || {
        system(&gateway).put("profile/rates/ana", json!({})).expect(200);
        (agent.call("GET /pay/quote").status == 200).then_some(())
    });
    let refused = |reply: Reply| (reply.status != 200).then_some(reply);
    eventually("it is too old", || refused(agent.call("GET /pay/quote")))
        .coded(403, "missing_fact");
    pay_out(&gateway, 1.0, "ana").coded(403, "missing_fact");
}
