use super::*;

const CASES: &str = r#"
[[case]]
name = "small <&\"\u0007> refund"
action = "pay.refund"
input = { amount = 5 }
expect = "allow"

[[case]]
action = "pay.refund"
json = '{"amount": 5, "amount": 900}'
expect = "deny"

[[case]]
action = "pay.refund"
input.amount = 500.01
expect = "deny"
policies = ["cap"]
"#;

fn with_cases(policies: &[&str], cases: impl AsRef<[u8]>) -> Gateway {
    let gateway = Gateway::prepare("", policies);
    gateway.write("policies/pay/refunds.test.toml", cases);
    gateway
}

#[test]
fn cases_pass_however_they_are_saved_and_idle_policies_are_named() {
    let windows = format!("\u{FEFF}{}", CASES.replace('\n', " \r\n"));
    for saved in [
        CASES.into(),
        windows.clone().into_bytes(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
    ] {
        let gateway = with_cases(&[PERMIT_ALL, CAP, NO_CARDS_BACK], saved);
        assert_eq!(
            gateway.output("policy test"),
            "3 passed, 0 failed. They exercise 2 of 3 policies.\nNo case exercises: no-cards\n"
        );
        gateway.failure("policy test --cover-all");
        assert!(!gateway.path("data").exists());
    }
    assert_has(Gateway::prepare("", &[PERMIT_ALL]).failure("policy test"), "there are no cases");
}

#[test]
fn a_failure_has_its_line_and_stays_text_in_junit() {
    let gateway = with_cases(&[CAP], CASES);
    let result = gateway.cli("policy test --junit out/results.xml");
    assert_eq!(result.code, 1);
    assert_has(result.stdout, "FAILED policies/pay/refunds.test.toml:2:");
    let xml = gateway.read("out/results.xml");
    assert_has(&xml, r#"<testsuite name="pay/refunds.test.toml" tests="3" failures="1""#);
    assert_has(&xml, r#"name="small &lt;&amp;&quot; &gt; refund"><failure message="#);
}

#[test]
fn a_mistake_is_named_with_its_line() {
    for (right, wrong, line, said) in [
        ("policies = [\"cap\"]", "policies = [\"cpa\"]", 17, "did you mean `cap`?"),
        (
            "policies = [\"cap\"]",
            "labels = [\"untrusted\"]",
            17,
            "not a label that the config gives",
        ),
        ("policies = [\"cap\"]", "agent = \"biling\"", 17, "did you mean `billing`?"),
        ("expect = \"allow\"", "expect = \"alow\"", 6, "did you mean `allow`?"),
        ("expect = \"allow\"", "expcet = \"allow\"", 6, "did you mean `expect`?"),
        ("expect = \"allow\"", "", 2, "needs `expect`"),
        ("refund\"\njson", "refnd\"\njson", 9, "did you mean `pay.refund`?"),
        ("900}'", "900'", 10, "this is not JSON"),
        ("{ amount = 5 }", "{ amount = }", 5, ""),
    ] {
        let cases = CASES.replace("5, \"amount\": 900", "900").replace(right, wrong);
        let error = with_cases(&[PERMIT_ALL, CAP], cases).failure("policy test");
        assert_has(&error, &format!("refunds.test.toml:{line}:"));
        assert_has(&error, said);
    }
}

#[test]
fn a_case_gives_all_that_rules_can_read() {
    let settings = r#"
limits = [{ id = "day", cost = 10, per = "1d" }]
upstreams.pay.tools.refund2 = { route = "POST /r", memory.rule = { key = "profile/rule", type = "integer", max_age = "1h" } }
"#;
    let rule = r#"@id("all-of-it") forbid (principal, action == Action::"pay.refund2", resource) when {
        context.spent.day.cost.greaterThan(decimal("2.0")) && context.now < datetime("2020-01-02") && context has user
        && context.chain.contains(Agent::"billing") && context.memory.rule.value == 7 && context.memory.rule.author == "human" };"#;
    let gateway = Gateway::prepare(settings, &[PERMIT_ALL, rule]);
    let case = r#"[[case]]
action = "pay.refund2"
spent.day.cost = 2.5
now = 2020-01-01T09:00:00Z
user = "ana"
chain = ["billing"]
memory.rule = { value = 7, author = "human" }
expect = "deny"
"#;
    gateway.write(
        "policies/a.test.toml",
        [case, &case.replace("2.5", "2").replace("deny", "allow")].concat(),
    );
    assert_has(gateway.output("policy test --cover-all"), "2 passed");
}

#[test]
fn each_starter_pack_is_tested_alone_and_with_the_others() {
    let gateway = Gateway::prepare("", &[]);
    for packs in [
        "payments",
        "email",
        "files",
        "memory",
        "untrusted",
        "untrusted,files,email,memory,payments",
    ] {
        gateway.output(&format!("init {packs} --packs {packs}"));
        let result = gateway.cli(&format!("policy test --cover-all --config {packs}/aegis.toml"));
        assert_eq!((result.code, &*result.stderr), (0, ""), "{packs}: {}", result.stdout);
    }
    assert!(!gateway.read("email/aegis.toml").contains("upstreams.pay"));
}

#[test]
fn check_warns_of_a_rule_that_can_never_apply_and_of_no_other() {
    let refund = |condition: &str| {
        format!(
            r#"@id("r") forbid (principal, action == Action::"pay.refund", resource) when {{ {condition} }};"#
        )
    };
    let order = |condition: &str| refund(condition).replace("pay.refund", "pay.order");
    let warning = |rules: &str| {
        let result = Gateway::prepare("", &[PERMIT_ALL, rules]).cli("policy check");
        assert_eq!(result.code, 0, "{rules}: {}", result.stderr);
        result.stderr.contains("can never apply")
    };
    let between = |least, most| {
        format!(
            r#"context.input.amount.greaterThan(decimal("{least}")) && context.input.amount.lessThan(decimal("{most}"))"#
        )
    };
    for never in [
        refund(&between("500.0", "100.0")),
        refund(r#"context.dlp.contains("card") && !context.dlp.contains("card")"#),
        refund("false"),
        order("context.input.id > 5 && 6 > context.input.id"),
        order("[1, 2].contains(context.input.id) && context.input.id >= 3"),
        r#"forbid (principal, action == Action::"pay.refund", resource == Upstream::"web");"#.into(),
        r#"permit (principal, action == Action::"receive", resource);"#.into(),
        r#"permit (principal, action == Action::"web.*", resource); forbid (principal, action, resource == Upstream::"web");"#.into(),
    ] {
        assert!(warning(&never), "{never}");
    }
    for possible in [
        refund(&between("100.0", "100.0002")),
        order("context.input.id > 5 && 7 > context.input.id"),
        order("context.input.id == 1 || context.input.id == 2 && context.input.id == 3"),
        order("if context.unscanned then context.input.id == 1 else false"),
        r#"permit (principal, action in [Action::"receive", Action::"web.*"], resource);"#.into(),
        r#"permit (principal, action == Action::"web.*", resource); @approval forbid (principal, action == Action::"web.*", resource);"#.into(),
    ] {
        assert!(!warning(&possible), "{possible}");
    }
}
