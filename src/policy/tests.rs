use super::*;
use crate::call::{Caller, Decision, Decision::*, Item, Kind, Mode, Part, Subject, Tool, Verdict};
use crate::clock::Time;
use crate::json::Rules;

const CONFIG: &str = r#"
agents.billing.groups = ["finance"]
memory.profile = {}
[upstreams.pay]
url = "http://127.0.0.1:9"
[upstreams.pay.tools.refund]
route = "POST /refunds"
input = { amount = "decimal", "cap?" = "decimal", "n?" = "integer", "tags?" = ["string"], "card?" = { country = "string" } }
[checks]
internal = { all = "/to/*", matches = '@example\.com$' }
few = { all = "/to", max_items = 2 }
cheap = { all = "/items/*/price", min = 0, max = 9.99 }
urgent = { any = "/level", one_of = ["high", 3] }
docs = { all = "/path", under = "/srv/docs/" }
ours = { all = "/url", host = ["example.com", "*.example.org"] }
"#;
const PERMIT: &str = "permit (principal, action, resource);\n";

fn compile(policies: &str) -> Result<PolicySet, Vec<Problem>> {
    let config = crate::config::tests::parse(CONFIG).unwrap();
    PolicySet::compile(&config, &[("p.cedar".into(), Source::new("p.cedar", policies.into()))])
}

fn forbid(head: &str, condition: &str) -> String {
    format!(
        "{head} forbid (principal, action == Action::\"pay.refund\", resource) when {{ {condition} }};\n"
    )
}

fn verdict(policies: &str, body: &str, dlp: &[Kind]) -> Verdict {
    let caller = Caller { agent: "billing".into(), ..Caller::default() };
    let subject = Subject {
        caller: caller.into(),
        action: Action::Tool("pay.refund".into()),
        resource: Resource::Upstream("pay".into()),
        tool: Tool::named("refund".into()),
        mode: Mode::Enforce,
    };
    let item = Item::of(Part::json(body.to_owned().into(), Rules::strict(64)).unwrap());
    let question = Question {
        subject: &subject,
        item: &item,
        dlp: &dlp.iter().copied().collect(),
        opening: None,
    };
    decide(&question, &compile(policies).unwrap(), "2026-12-25T12:00:00Z".parse::<Time>().unwrap())
}

fn under(condition: &str, body: &str) -> Decision {
    verdict(&(forbid("", condition) + PERMIT), body, &[]).decision
}

#[test]
fn a_rule_is_checked_against_each_tool_that_it_covers() {
    let config = format!("{CONFIG}[upstreams.pay.tools.void]\nroute = 'POST /void'");
    let config = crate::config::tests::parse(&config).unwrap();
    let fits = |scope: &str, condition: &str| {
        let text = format!("forbid (principal, {scope}, resource) when {{ {condition} }};");
        PolicySet::compile(&config, &[("p".into(), Source::new("p", text))]).is_ok()
    };
    let large = r#"context.input.amount.greaterThan(decimal("5.0"))"#;
    assert!(fits(r#"action == Action::"pay.refund""#, large));
    assert!(!fits(r#"action in [Action::"pay.refund", Action::"pay.void"]"#, large));
    assert!(!fits(r#"action in Action::"call""#, large));
    assert!(!fits(r#"action in Action::"call""#, "context.author == \"human\""));
    assert!(fits(r#"action in Action::"call""#, "context.tool == \"void\""));
    assert!(!fits("action", "context.tool == \"void\""));
}

#[test]
fn the_first_row_of_the_table_that_applies_decides() {
    let [plain, approval, sanitize] =
        ["", "@approval(\"risk\")", "@sanitize"].map(|head| forbid(head, "true"));
    let decide = |policies: &[&str]| verdict(&policies.concat(), "{}", &[Kind::EMAIL]);
    assert_eq!(decide(&[PERMIT, &plain, &approval, &sanitize]).decision, Deny);
    assert_eq!(decide(&[&approval]).decision, Deny);
    assert_eq!(decide(&[&sanitize]).decision, Deny);
    let held = decide(&[PERMIT, &approval, &sanitize]);
    assert_eq!(
        (held.decision, held.sanitized.len(), held.approval_groups.len()),
        (ApprovalNeeded, 1, 1)
    );
    assert_eq!(decide(&[PERMIT, &sanitize]).decision, Sanitize);
    assert_eq!(decide(&[PERMIT, &forbid("@sanitize(\"card\")", "true")]).decision, Allow);
    assert_eq!(decide(&[PERMIT]).policy_ids, [crate::call::Name::from("p.cedar#1")]);
}

#[test]
fn a_shadow_policy_is_observed_and_not_enforced() {
    let verdict = verdict(&(forbid("@id(\"s\") @shadow", "true") + PERMIT), "{}", &[]);
    assert_eq!(verdict.decision, Allow);
    assert_eq!(
        verdict.shadow.map(|shadow| (shadow.decision, shadow.policy_ids)),
        Some((Deny, vec!["s".into()]))
    );
}

#[test]
fn the_declared_type_decides_what_fits() {
    let condition = "context.input has n && context.input.n > 5";
    for (n, expected) in
        [("5", Allow), ("5.0", Allow), ("5e0", Allow), ("null", Allow), ("6", Deny)]
    {
        assert_eq!(under(condition, &format!(r#"{{"n":{n}}}"#)), expected, "{n}");
    }
    for misfit in
        ["\"5\"", "4.5", "[5]", "true", "-1e30", r#"{"__entity":{"type":"Agent","id":"billing"}}"#]
    {
        assert_eq!(under(condition, &format!(r#"{{"n":{misfit}}}"#)), Deny, "{misfit}");
    }
}

#[test]
fn a_faulty_field_matters_only_where_it_is_read() {
    let body = r#"{"amount":"x","n":1,"card":{"country":7}}"#;
    assert_eq!(under("context.input has n && context.input.n > 5", body), Allow);
    assert_eq!(
        under("context.input has tags && context.input.amount == decimal(\"1.0\")", body),
        Allow
    );
    assert_eq!(under("context.input has card && false", body), Allow);
    assert_eq!(under("context.input has card.country && false", body), Deny);
    let policies =
        forbid("@approval", "context.input has card && context.input.card.country == \"x\"")
            + PERMIT;
    let verdict = verdict(&policies, body, &[]);
    assert_eq!(verdict.decision, Deny);
    assert!(
        verdict.reason.ends_with("the field `card.country` is not a string"),
        "{}",
        verdict.reason
    );
}

#[test]
fn extra_decimals_are_judged_both_ways() {
    let over = "context.input.amount.greaterThan(decimal(\"500.0\"))";
    assert_eq!(under(over, r#"{"amount":500.00000}"#), Allow);
    assert_eq!(under(over, r#"{"amount":500.00001}"#), Deny);
    assert_eq!(under(over, r#"{"amount":499.99999}"#), Allow);
    assert_eq!(
        under("context.input.amount.lessThan(decimal(\"0.0\"))", r#"{"amount":-0.00001}"#),
        Deny
    );
    let capped = "context.input has cap && context.input.amount.greaterThan(context.input.cap)";
    assert_eq!(under(capped, r#"{"amount":1.00009,"cap":1.00001}"#), Deny);
}

#[test]
fn lists_are_sets_and_time_is_given() {
    let tagged = "context.input has tags && context.input.tags == [\"a\", \"b\"]";
    assert_eq!(under(tagged, r#"{"tags":["b","a",null,"a"]}"#), Deny);
    assert_eq!(under(tagged, r#"{"tags":["b"]}"#), Allow);
    assert_eq!(under("context.now > datetime(\"2026-12-25\")", "{}"), Deny);
    assert_eq!(under("context.now > datetime(\"2026-12-26\")", "{}"), Allow);
}

#[test]
fn checks_cover_patterns_counts_paths_and_hosts() {
    let cases = [
        ("internal", r#"{"to":["a@example.com","b@example.com"]}"#, Some(true)),
        ("internal", r#"{"to":["a@example.com","b@example.com.evil.test"]}"#, Some(false)),
        ("internal", r#"{"to":"b@evil.test"}"#, Some(false)),
        ("internal", r#"{}"#, Some(true)),
        ("internal", r#"{"to":[7]}"#, None),
        ("internal", r#"{"To":"b@evil.test"}"#, None),
        ("internal", r#"[{"to":"b@evil.test"}]"#, None),
        ("few", r#"{"to":[1,2]}"#, Some(true)),
        ("few", r#"{"to":[1,2,3]}"#, Some(false)),
        ("cheap", r#"{"items":[{"price":9.99},{"price":0}]}"#, Some(true)),
        ("cheap", r#"{"items":{"price":9.9900000000001}}"#, Some(false)),
        ("cheap", r#"{"items":[{"price":"1"}]}"#, None),
        ("urgent", r#"{"level":["low",3.0]}"#, Some(true)),
        ("urgent", r#"{}"#, Some(false)),
        ("docs", r#"{"path":"/srv//docs/./a/../b"}"#, Some(true)),
        ("docs", r#"{"path":"/srv/docs/../secrets"}"#, Some(false)),
        ("docs", r#"{"path":"/srv/docs-old/a"}"#, Some(false)),
        ("docs", r#"{"path":"docs/a"}"#, None),
        ("ours", r#"{"url":"HTTPS://Example.COM.:8443/a"}"#, Some(true)),
        ("ours", r#"{"url":"https://api.example.org"}"#, Some(true)),
        ("ours", r#"{"url":"https://example.com@evil.test/"}"#, Some(false)),
        ("ours", r#"{"url":"https://notexample.org"}"#, Some(false)),
        ("ours", r#"{"url":"https://example.com\\@evil.test/"}"#, None),
    ];
    for (name, body, expected) in cases {
        let verdict =
            verdict(&(forbid("", &format!("!context.checks.{name}")) + PERMIT), body, &[]);
        assert_eq!(verdict.checks[name], expected, "{name} {body}");
        assert_eq!(verdict.decision == Allow, expected == Some(true), "{name} {body}");
    }
}

#[test]
fn mistakes_are_refused_with_their_line_and_a_hint() {
    let scope = |scope: &str| format!("permit ({scope});");
    let cases = [
        (forbid("", "context.input.amout == 1"), "amount"),
        (forbid("", "context.input.amount > 500"), "decimal"),
        (forbid("", "context.dlp.contains(\"emial\")"), "did you mean `email`"),
        (forbid("", "[\"ssn\", \"crad\"].containsAny(context.dlp)"), "did you mean `card`"),
        (forbid("", "context.tool == \"refnud\""), "did you mean `refund`"),
        (forbid("", "principal == Agent::\"biling\""), "did you mean `billing`"),
        (forbid("", "context.input has tag"), "did you mean `tags`"),
        (forbid("@sanitise", "true"), "did you mean `@sanitize`"),
        (forbid("@Shadow", "true"), "did you mean `@shadow`"),
        (forbid("@sanitize(\"email, phon\")", "true"), "did you mean `phone`"),
        (forbid("@shadow(\"false\")", "true"), "takes no value"),
        (forbid("@id(\"first\")", "true"), "also used at p.cedar:1"),
        (format!("@approval {PERMIT}"), "no meaning on a `permit`"),
        (scope("principal, action, resource == Upstream::\"pya\""), "did you mean `pay`"),
        (scope("principal in Group::\"finanse\", action, resource"), "did you mean `finance`"),
        (scope("principal, action == Action::\"call\", resource"), "action in Action::\"call\""),
        (scope("principal, action == Action::\"pay.*\", resource"), "pay.*"),
        (scope("principal == ?principal, action, resource"), "templates"),
        (scope("principal action"), "unexpected token"),
    ];
    for (policy, hint) in cases {
        let problems = compile(&format!("@id(\"first\") {PERMIT}{policy}")).unwrap_err();
        let briefs: Vec<_> = problems.iter().map(Problem::brief).collect();
        assert!(
            briefs.iter().any(|b| b.starts_with("p.cedar:2: ") && b.contains(hint)),
            "{policy}: {briefs:?}"
        );
    }
    assert!(compile(&forbid("@owner(\"risk\") @doc(\"x\")", "true")).is_ok());
}

#[test]
fn a_forbid_that_an_omission_escapes_gets_a_warning() {
    let warns = |condition| !compile(&forbid("", condition)).unwrap().warnings().is_empty();
    assert!(warns("context.input has n && context.input.n > 5"));
    assert!(warns("context.unscanned || (context.input has n && context.input.n > 5)"));
    assert!(warns("if context.input has card then context.input.card.country == \"x\" else false"));
    assert!(!warns("!(context.input has n && context.input.n <= 5)"));
    assert!(!warns(
        "context.unscanned && (if context.input has n then context.input.n > 5 else true)"
    ));
    assert!(!warns("context.input has n"));
}

#[test]
fn the_version_follows_meaning_and_not_layout() {
    let version = |policies: &str| compile(policies).unwrap().version().clone();
    assert_eq!(version(PERMIT), version("// all\npermit(principal,\n  action,resource);"));
    assert_ne!(version(&forbid("", "true")), version(&forbid("@shadow", "true")));
    assert_ne!(version(&forbid("", "true")), version(&forbid("", "false")));
}
