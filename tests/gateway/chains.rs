//! Agents that call agents. The stand-in tool plays the finance agent's server, and the test its calls.

use crate::harness::*;

const SMALL: &str = r#"{"amount": 1}"#;
const RULES: &str = r#"
@reason("the planner may not pay") forbid (principal, action == Action::"pay.refund", resource)
when { context.chain.contains(Agent::"other") };
"#;
const SERVED: &str = "upstreams.finance = { url = \"TOOL\", agent = \"billing\" }\n";

/// The planner is `other`, and the finance agent `billing`. Gives the planner's gateway first.
fn two(settings: &str) -> (Gateway, Gateway) {
    let peer =
        "agents.other = {}\npeers.planning = { key_file = \"peer.key\", agents = [\"other\"] }\n";
    let mut planning =
        Gateway::prepare(&format!("upstreams.web.labels = [\"untrusted\"]{PEOPLE}"), &[PERMIT_ALL]);
    let mut finance = Gateway::prepare(&[SERVED, peer, settings].concat(), &[PERMIT_ALL, RULES]);
    finance.write("peer.key", planning.output("chain key"));
    finance.run();
    let upstreams = format!(
        "upstreams.finance = {{ url = \"http://{}/finance\", remote_agent = \"billing\" }}\n\
         upstreams.spy = {{ url = \"http://{}\", remote_agent = \"billing\" }}\n\
         upstreams.astray = {{ url = \"http://{1}\", remote_agent = \"someone\" }}\n",
        finance.address, planning.tool.address
    );
    planning.write("aegis.toml", planning.read("aegis.toml") + &upstreams);
    planning.run();
    (planning, finance)
}

fn as_planner(gateway: &Gateway, line: &str) -> Request {
    gateway.request_with("other-token", line)
}

fn pay_in(finance: &Gateway, session: &str) -> Reply {
    finance.request("POST /pay/refunds").header("aegis-session", session).json(SMALL).send()
}

fn given_session(finance: &Gateway) -> String {
    finance.tool.last().headers["aegis-session"].to_str().unwrap().to_owned()
}

#[test]
fn the_planners_request_is_refused_at_the_finance_agents_tool() {
    let (planning, mut finance) = two("");
    finance.refund(SMALL).expect(200);
    as_planner(&planning, "GET /web/page").send().expect(200);
    let working = finance.tool.hangs();
    let task =
        as_planner(&planning, "POST /finance/tasks").header("baggage", "a=1").json("{}").start();
    finance.called(2);
    let (session, seen) = (given_session(&finance), finance.tool.last().headers);
    assert_eq!(
        [&seen["aegis-caller"], &seen["baggage"]],
        ["other", &format!("aegis.session={session},a=1")]
    );
    assert!(!seen.contains_key("aegis-chain"));

    // Whether it passes the session on, drops it, or names one of its own.
    for name in [&session, "", "mine"] {
        let record =
            finance.decision_of(&pay_in(&finance, name).refused(403, "the planner may not pay"));
        assert_eq!(
            [&record["chain"], &record["labels"]],
            [&json!(["other"]), &json!(["untrusted"])]
        );
    }
    drop(working);
    task().expect(200);
    let hop = finance.record_with(json!({"agent_id": "other", "credential": "peer:planning"}));
    finance.crash();
    assert_eq!(finance.decision_of(&pay_in(&finance, &session))["session"], hop["callee_session"]);
    assert_eq!([&session, "", "mine"].map(|name| pay_in(&finance, name).status), [403, 403, 200]);

    assert_eq!(finance.listing("session show --agent billing")[0]["chain"], json!(["other"]));
    finance.output("session reset --agent billing");
    assert_eq!([&session, ""].map(|name| pay_in(&finance, name).status), [403, 200]);
}

#[test]
fn an_agent_that_may_not_name_sessions_has_the_chain_in_all() {
    for naming in ["standing", "token"] {
        let (planning, finance) = two(&format!("agents.billing.sessions = \"{naming}\"\n"));
        let scope = if naming == "token" { " --session fresh" } else { "" };
        as_planner(&planning, "POST /finance/tasks").send().expect(200);
        let token = finance.output(&format!("token issue --agent billing{scope}"));
        let pay = || {
            finance
                .request_with(token.trim(), "POST /v1/sessions/mine/pay/refunds")
                .json(SMALL)
                .send()
                .status
        };
        assert_eq!(pay(), 403);
        finance.output("session reset --agent billing");
        assert_eq!(pay(), 200);
    }
}

#[test]
fn a_hop_is_taken_once_from_a_known_gateway_for_its_own_callee() {
    let (planning, finance) = two("");
    let hop = |token, upstream: &str| {
        planning
            .request_with(token, &format!("GET /{upstream}/a"))
            .header("aegis-chain-x", "1")
            .send()
            .expect(200);
        planning.tool.last().headers["aegis-chain"].to_str().unwrap().to_owned()
    };
    let send = |hop: &str, line| finance.anonymous(line).header("aegis-chain", hop).send();
    let (own, others) = (hop("other-token", "spy"), hop(TOKEN, "spy"));
    send(&own, "POST /pay/refunds").refused(401, "only for a call to an upstream with `agent`");
    send(&others, "GET /finance").refused(401, "not in its peer's `agents`");
    send(&hop("other-token", "astray"), "GET /finance").refused(401, "another audience");
    let forged =
        format!("{}.{}", own.rsplit_once('.').unwrap().0, others.rsplit_once('.').unwrap().1);
    send(&forged, "GET /finance").refused(401, "wrong signature");
    send(&own, "GET /finance").expect(200);
    send(&own, "GET /finance").refused(401, "used before");
    finance.write("peer.key", finance.output("chain key"));
    eventually("the peer is no longer believed", || {
        send(&hop("other-token", "spy"), "GET /finance")
            .text()
            .contains("not in `[peers]`")
            .then_some(())
    });
}

#[test]
fn callers_on_one_gateway_stay_apart_and_depth_is_limited() {
    let settings =
        format!("{SERVED}{PEOPLE}agents.billing.asserts_user = true\nsessions.max_chain_depth = 2");
    let gateway = Gateway::start(&settings, &[PERMIT_ALL, RULES]);
    as_planner(&gateway, "GET /finance")
        .header("baggage", "aegis.session=clean")
        .send()
        .expect(200);
    assert!(!gateway.tool.last().headers["baggage"].to_str().unwrap().contains("clean"));
    let planners = given_session(&gateway);
    let asked = gateway
        .request("GET /v1/sessions/own/finance")
        .header("aegis-user", "ana")
        .send()
        .expect(200);
    let own = given_session(&gateway);
    assert_eq!(pay_in(&gateway, &planners).status, 403);
    assert_eq!(
        gateway.decision_of(&pay_in(&gateway, &own).expect(200))["user"],
        gateway.decision_of(&asked)["user"]
    );

    let onward =
        |session: &str| gateway.request("GET /finance").header("aegis-session", session).send();
    onward(&planners).expect(200);
    let reply = onward(&given_session(&gateway)).coded(403, "chain_too_deep");
    assert_eq!(gateway.decision_of(&reply)["chain"], json!(["other", "billing"]));
}

#[test]
fn a_loop_that_passes_no_session_on_ends_too() {
    let gateway = Gateway::start(&format!("{SERVED}sessions.max_chain_depth = 3"), &[PERMIT_ALL]);
    let working = gateway.tool.hangs();
    let calls =
        [1, 2, 3].map(|depth| (gateway.request("GET /finance").start(), gateway.called(depth)).0);
    gateway.request("GET /finance").send().coded(403, "chain_too_deep");
    drop(working);
    assert_eq!(calls.map(|call| call().status), [200; 3]);
    gateway.request("GET /finance").send().expect(200);
}

#[test]
fn a_session_keeps_the_labels_of_what_answered_it_until_it_has_been_idle() {
    let rule = r#"forbid (principal, action == Action::"pay.refund", resource) when { context.labels.contains("pii") };"#;
    let tool = "upstreams.pay.tools.export.labels = [\"pii\"]\n";
    let mut gateway = Gateway::start(tool, &[PERMIT_ALL, rule]);
    gateway.request("GET /v1/sessions/a/pay/orders/export").send().expect(200);
    gateway.crash();
    assert_eq!(["a", "b"].map(|name| pay_in(&gateway, name).status), [403, 200]);

    let gateway =
        Gateway::start(&format!("{tool}sessions.retention = \"300ms\""), &[PERMIT_ALL, rule]);
    gateway.request("GET /pay/orders/export").send().expect(200);
    eventually("the label has gone", || {
        (gateway.listing("session show --agent billing")[0]["labels"] == json!([])).then_some(())
    });
}

#[test]
fn an_agent_that_keeps_calling_keeps_its_chain() {
    let settings =
        format!("{SERVED}{PEOPLE}agents.billing.sessions = \"token\"\nsessions.retention = \"2s\"");
    let gateway = Gateway::start(&settings, &[PERMIT_ALL, RULES]);
    as_planner(&gateway, "GET /finance").send().expect(200);
    let began = now();
    eventually("twice the retention has passed", || {
        gateway.request("GET /web/a").send().expect(200);
        (now() > began + 4).then_some(())
    });
    gateway.refund(SMALL).expect(403);
}
