//! Limits on calls, on cost and on calls at a time.

use crate::harness::*;

const SMALL: &str = r#"{"amount": 1}"#;
const PRICED: &str = r#"
upstreams.pay.tools.payout = { route = "POST /payouts", cost = { arguments = { "/lines/*/amount" = 1 } } }
upstreams.pay.tools.chat = { route = "POST /chat", cost = { input_token = 1, output_token = 2 } }
upstreams.pay.tools.sms = { route = "POST /sms", cost = { fixed = 1, reply = { "/price" = 1 }, reserve = 5 } }
"#;

fn limited(limit: &str, more: &str) -> Gateway {
    Gateway::start(
        &format!("limits = [{{ id = \"cap\", {limit} }}]\n{PRICED}{PEOPLE}{more}"),
        &[PERMIT_ALL, CAP],
    )
}

fn used(gateway: &Gateway, measure: &str) -> String {
    gateway.listing("budget")[0][measure].to_string()
}

#[test]
fn exactly_50_of_200_concurrent_calls_pass_and_a_crash_grants_no_more() {
    let mut gateway = limited(r#"calls = 50, per = "1h""#, "");
    let unanswered = gateway.tool.hangs();
    let calls: Vec<_> =
        (0..200).map(|_| gateway.request("POST /pay/refunds").json(SMALL).start()).collect();
    let refused = r#"aegis_decisions_total{agent="billing",action="pay.refund",decision="deny""#;
    eventually("150 are refused", || {
        gateway
            .probe("/metrics")
            .text()
            .lines()
            .any(|line| line.starts_with(refused) && line.ends_with(" 150"))
            .then_some(())
    });
    gateway.called(50);
    gateway.crash();
    drop((unanswered, calls));

    let replies = at_once(20, |_| gateway.request("POST /pay/refunds").json(SMALL));
    assert_eq!((count(&replies, 429), gateway.tool.seen().len()), (20, 50));
    let reply = gateway
        .refund(SMALL)
        .refused(429, "the limit `cap` of 50 calls per 1h has no room for this call; retry in ");
    let wait: u64 = reply.header("retry-after").unwrap().parse().unwrap();
    assert!((3000..=3600).contains(&wait), "{wait}");
    assert_eq!(
        [&reply.json()["limit"], &reply.json()["retry_after"]],
        [&json!("cap"), &json!(wait)]
    );
    assert_has(gateway.output("budget"), "cap    agent=billing  50 of 50  0.5   1h   0");
}

#[test]
fn room_comes_back_as_the_window_slides() {
    let gateway = limited(r#"calls = 1, per = "500ms""#, "");
    let times = [(); 2].map(|()| {
        let reply = eventually("there is room", || {
            Some(gateway.refund(SMALL)).filter(|it| it.status == 200)
        });
        gateway.decision_of(&reply)["time"].as_str().unwrap().parse::<jiff::Timestamp>().unwrap()
    });
    assert!(times[1].duration_since(times[0]).as_millis() >= 500);
}

#[test]
fn each_way_of_counting_keeps_its_callers_apart() {
    let settings = "agents.billing.asserts_user = true\n";
    let with = |gateway: &Gateway, header, value| {
        gateway.request("POST /web/a").header(header, value).send().status
    };
    let other =
        |gateway: &Gateway| gateway.request_with("other-token", "POST /web/a").send().status;
    for (by, expected) in [
        (r#""agent""#, [429, 429, 429, 200]),
        (r#""user""#, [200, 429, 429, 429]),
        (r#""session""#, [429, 200, 429, 200]),
        (r#"["agent", "action"]"#, [429, 429, 200, 200]),
        (r#""group""#, [429; 4]),
        ("[]", [429; 4]),
    ] {
        let gateway = limited(&format!(r#"by = {by}, calls = 1, per = "1h""#), settings);
        gateway.request("POST /web/a").send().expect(200);
        let got = [
            with(&gateway, "aegis-user", "ana"),
            with(&gateway, "aegis-session", "run-7"),
            gateway.refund(SMALL).status,
            other(&gateway),
        ];
        assert_eq!(got, expected, "{by}");
        assert!(
            !gateway.output("budget").contains("ana")
                && !gateway.probe("/metrics").text().contains("h1:")
        );
    }
}

#[test]
fn a_limit_is_only_for_its_agents_and_actions() {
    let gateway =
        limited(r#"agents = ["billing"], actions = ["pay.*", "write"], calls = 0, per = "1h""#, "");
    gateway.refund(SMALL).refused(429, "however long it waits");
    gateway.put("a", r#"{"value": 1}"#).expect(429);
    gateway.get("a").expect(404);
    gateway.request("GET /web/a").send().expect(200);
    gateway.request_with("other-token", "POST /pay/refunds").json(SMALL).send().expect(200);
}

#[test]
fn what_was_refused_or_never_sent_is_not_charged() {
    let dead = "upstreams.dead = { url = \"http://127.0.0.1:1\", tools.a = { route = \"GET /\", cost = 1 } }\nupstreams.pay.timeout = \"200ms\"\n";
    let mut gateway = limited(r#"cost = 5, per = "1h""#, dead);
    gateway.refund(r#"{"amount": 501}"#).expect(403);
    gateway.outcome_of(&gateway.request("GET /dead").send().expect(502));
    assert_eq!(used(&gateway, "cost"), "0.0");
    let _unanswered = gateway.tool.hangs();
    gateway.outcome_of(&gateway.refund(SMALL).expect(504));
    for _ in 0..2 {
        assert_eq!([used(&gateway, "calls"), used(&gateway, "cost")], ["1", "0.01"]);
        gateway.crash();
    }
}

#[test]
fn a_cost_from_arguments_is_exact_and_never_negative() {
    let gateway = limited(r#"cost = 0.3, per = "1h""#, "");
    let payout = |lines: &str| {
        gateway.request("POST /pay/payouts").json(&format!(r#"{{"lines": {lines}}}"#)).send()
    };
    for lines in
        [r#"[{"amount": -1}]"#, r#"[{"amount": "1"}]"#, "[]", r#"[{"amount": 0, "Amount": 9}]"#]
    {
        payout(lines).refused(400, "cost is taken from `/lines/*/amount`");
    }
    payout(r#"[{"amount": 1e300}]"#).refused(429, "too low for this call");
    payout(r#"[{"amount": 0.1}, {"amount": 0.1}]"#).expect(200);
    gateway.request("POST /pay/payouts").form("lines[0][amount]=0.1").send().expect(200);
    payout(r#"[{"amount": 1e-20}]"#).refused(429, "a cost of 0.3 per 1h");
    gateway.request("GET /pay/orders/1").send().expect(200);
    assert_eq!(used(&gateway, "cost"), "0.3");
}

#[test]
fn tokens_are_reserved_first_and_settled_by_the_reply() {
    let mut gateway = limited(r#"cost = 1000, per = "1h""#, "");
    let chat = |gateway: &Gateway| gateway.request("POST /pay/chat").json(r#"{"max_tokens":300}"#);
    let feed = gateway.tool.streams(EVENTS);
    let mut reply = chat(&gateway).open();
    assert_eq!(used(&gateway, "cost"), "606.0");
    chat(&gateway).send().expect(429);
    feed.send("data: {\"type\":\"message_start\",\"message\":{\"usage\":{\"input_tokens\":7,\"cache_read_input_tokens\":3,\"output_tokens\":1}}}\n\n");
    feed.send("data: {\"type\":\"message_delta\",\"usage\":{\"output_tokens\":20}}\n\n");
    drop(feed);
    reply.finish().unwrap();
    assert_eq!(
        [gateway.decision_of(&reply), gateway.outcome_of(&reply)].map(|it| it["cost"].clone()),
        [606.0, 50.0]
    );

    gateway.tool.answers(200, JSON, r#"{"usage": {"prompt_tokens": 10, "completion_tokens": 5}}"#);
    chat(&gateway).send().expect(200);
    gateway.tool.answers(500, JSON, "{}");
    gateway.outcome_of(&chat(&gateway).send().expect(500));
    assert_eq!(gateway.metric(r#"aegis_cost_estimated_total{action="pay.chat"}"#), 1818.0);
    assert_eq!(gateway.metric(r#"aegis_cost_settled_total{action="pay.chat"}"#), 70.0);
    gateway.crash();
    assert_eq!(gateway.metric(r#"aegis_limit_used{limit="cap",measure="cost",counter="agent=billing",enforced="true"}"#), 70.0);
    assert_eq!(gateway.metric("aegis_limit_max"), 1000.0);
}

#[test]
fn hiding_usage_or_hanging_up_saves_nothing() {
    let gateway = limited(r#"cost = 1000, per = "1h""#, "");
    let chat = || gateway.request("POST /pay/chat").json(r#"{"max_tokens":10} "#);
    let feed = gateway.tool.streams(EVENTS);
    feed.send("data: {\"message\":{\"usage\":{\"input_tokens\":1,\"output_tokens\":1}}}\n\n");
    let mut reply = chat().open();
    reply.read_until("\n\n");
    let call = reply.seq();
    drop(reply);
    assert_eq!(gateway.record_with(json!({"call": call}))["cost"], 26.0);
    gateway.tool.answers(200, EVENTS, "data: {}\n\n".repeat(40));
    assert_eq!(gateway.outcome_of(&chat().send())["cost"], 86.0);
}

#[test]
fn a_cost_is_taken_from_the_reply() {
    let gateway = limited(r#"cost = 100, per = "1h""#, "");
    for (reply, cost) in [
        (r#"{"price": "0.0075"}"#, 1.0075),
        ("{}", 6.0),
        (r#"{"price": -4}"#, 6.0),
        (r#"{"price": 40}"#, 41.0),
    ] {
        gateway.tool.answers(200, JSON, reply);
        assert_eq!(gateway.outcome_of(&gateway.request("POST /pay/sms").send())["cost"], cost);
    }
}

#[test]
fn a_place_is_held_until_the_reply_ends() {
    let gateway = limited("concurrent = 1", "");
    let feed = gateway.tool.streams(EVENTS);
    let mut first = gateway.request("GET /web/a").open();
    assert_eq!(
        gateway.refund(SMALL).refused(429, "of 1 at a time").header("retry-after"),
        Some("1")
    );
    gateway.tool.answers(200, JSON, "{}");
    drop(feed);
    first.finish().unwrap();
    (0..20).for_each(|_| drop(gateway.refund(SMALL).expect(200)));
}

#[test]
fn rules_see_what_was_spent_even_by_concurrent_calls() {
    let rule = r#"@reason("enough") forbid (principal, action, resource) when { context.spent.cap.cost.greaterThanOrEqual(decimal("0.1")) };"#;
    let gateway = Gateway::start(
        r#"limits = [{ id = "cap", actions = ["pay.refund"], cost = 9, per = "1h" }]"#,
        &[PERMIT_ALL, &rule.replace("action,", "action in Action::\"call\",")],
    );
    let replies = at_once(100, |_| gateway.request("POST /pay/refunds").json(SMALL));
    assert_eq!((count(&replies, 200), count(&replies, 403)), (10, 90));
    let reply = gateway.request("GET /web/a").send().refused(403, "enough");
    assert_eq!(gateway.decision_of(&reply)["spent"], json!({"cap": {"calls": 10, "cost": 0.1}}));
    gateway.write("policies/main.cedar", rule.replace("spent.cap", "spent.kap"));
    assert_has(gateway.failure("policy check"), "kap");
}

#[test]
fn shadow_mode_counts_apart_and_blocks_nothing() {
    let mut gateway =
        limited(r#"by = [], calls = 2, per = "1h""#, "agents.billing.mode = \"shadow\"\n");
    let replies = [(); 4].map(|()| gateway.refund(SMALL).expect(200));
    assert_eq!(replies.each_ref().map(Reply::decision), ["allow", "allow", "deny", "deny"]);
    gateway.crash();
    let record = gateway.decision_of(&gateway.refund(SMALL).expect(200));
    assert_eq!(
        [&record["code"], &record["limit"], &record["enforced"]],
        [&json!("limit_exceeded"), &json!("cap"), &json!(false)]
    );
    assert_has(gateway.output("budget"), "all (shadow)  5 of 2");
    gateway.request_with("other-token", "GET /web/a").send().expect(200);
}

#[test]
fn the_saved_ledger_may_be_lost_or_damaged() {
    let mut gateway = limited(r#"calls = 40, per = "1h""#, "trace.segment_size = \"4KiB\"\n");
    (0..39).for_each(|_| drop(gateway.refund(SMALL).expect(200)));
    let saved = gateway.path("data/index/counters");
    eventually("the ledger is saved", || saved.exists().then_some(()));
    gateway.crash();
    assert_eq!(used(&gateway, "calls"), "39");
    gateway.stop();
    gateway.write(
        "data/index/counters",
        gateway.read("data/index/counters").replace(r#""calls":"#, r#""calls":1"#),
    );
    assert_eq!(used(&gateway, "calls"), "39");
    std::fs::remove_dir_all(gateway.path("data/index")).unwrap();
    gateway.run();
    assert_eq!([(); 2].map(|()| gateway.refund(SMALL).status), [200, 429]);
}

#[test]
fn a_limit_that_could_have_no_effect_is_refused() {
    for (limit, complaint) in [
        (r#"actions = ["pay.refnd"], concurrent = 1"#, "did you mean `pay.refund`"),
        (r#"agents = ["biling"], concurrent = 1"#, "did you mean `billing`"),
        ("agents = [], concurrent = 1", "leave it out"),
        ("calls = 5", "need `per`"),
        (r#"per = "1h""#, "needs `calls`, `cost` or `concurrent`"),
        (r#"actions = ["write"], cost = 5, per = "1h""#, "nothing would be charged"),
        (r#"cost = -5, per = "1h""#, "a cost is a number from 0"),
    ] {
        let gateway = Gateway::prepare(&format!("limits = [{{ id = \"cap\", {limit} }}]"), &[]);
        assert_has(gateway.failure("policy check"), complaint);
    }
}
