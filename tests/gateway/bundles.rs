//! Signed policy bundles.

use crate::harness::*;

const CASE: &str = "[[case]]\nagent = \"billing\"\naction = \"pay.refund\"\ninput = { amount = 1 }\nexpect = \"allow\"\n";

fn prepare(url: impl Fn(&Gateway) -> String) -> Gateway {
    let gateway = Gateway::prepare("", &[]);
    let key = gateway.output("policy key bundle.key");
    assert_eq!(gateway.output("policy key bundle.key"), key);
    let (url, key) = (url(&gateway), key.trim());
    let section = format!(
        "\nbundle = {{ url = \"{url}\", name = \"billing\", keys = [\"{key}\"], every = \"50ms\" }}"
    );
    gateway.write("aegis.toml", gateway.read("aegis.toml") + &section);
    gateway.write("next/a.test.toml", CASE);
    gateway
}

fn publish(gateway: &Gateway, policies: &[&str], flags: &str) {
    gateway.write("next/main.cedar", policies.concat());
    gateway.output(&format!("policy bundle billing.bundle --policies next {flags}"));
}

fn refuses(gateway: &Gateway, why: &str) {
    eventually(why, || gateway.logs().contains(why).then_some(()));
    eventually("it is stale", || (gateway.metric("aegis_policy_stale") == 1.0).then_some(()));
    gateway.refund(LARGE).refused(403, "over the cap");
}

#[test]
fn only_a_newer_bundle_of_its_name_and_key_takes_the_last_good_ones_place() {
    let mut gateway = prepare(|_| "billing.bundle".into());
    assert_has(gateway.failure("serve"), "no good bundle to start with");
    publish(&gateway, &[PERMIT_ALL], "--key bundle.key --serial 1");
    let first = gateway.read("billing.bundle");
    gateway.run();
    gateway.refund(LARGE).expect(200);
    publish(&gateway, &[PERMIT_ALL, CAP], "--key bundle.key --serial 2");
    eventually("it is taken", || (gateway.refund(LARGE).decision() == "deny").then_some(()));
    let second = gateway.read("billing.bundle");

    gateway.write("billing.bundle", &first);
    refuses(&gateway, "its serial 1 is not after 2");
    gateway.write(
        "billing.bundle",
        second.replace("500", "999").replace("\"serial\":2", "\"serial\":3"),
    );
    refuses(&gateway, "or it was changed since");
    publish(&gateway, &[PERMIT_ALL], "--key bundle.key --name support");
    refuses(&gateway, "it is the bundle `support`");
    gateway.output("policy key other.key");
    publish(&gateway, &[PERMIT_ALL], "--key other.key");
    gateway.stop();
    gateway.run();
    refuses(&gateway, "none of the config's `keys`");
    gateway.stop();
    gateway.write("billing.bundle", &first);
    gateway.run();
    refuses(&gateway, "its serial 1 is not after 2");
    gateway.record_with(json!({"event": "bundle", "name": "billing", "serial": 2}));

    gateway.write("billing.bundle", format!("\u{FEFF}{}", second.replace('\n', "\r\n")));
    eventually("it is current", || (gateway.metric("aegis_policy_stale") == 0.0).then_some(()));
}

#[test]
fn a_bundle_comes_from_a_web_server_and_outlasts_it() {
    let mut gateway = prepare(|it| format!("http://{}/billing.bundle", it.tool.address));
    publish(&gateway, &[PERMIT_ALL, CAP], "--key bundle.key");
    gateway.tool.answers(200, &[], gateway.read("billing.bundle"));
    gateway.run();
    gateway.stop();
    gateway.tool.answers(503, &[], "");
    gateway.run();
    refuses(&gateway, "the server answered 503");
    gateway.put("k", r#"{"value": 1}"#).expect(200);
}

#[test]
fn nothing_is_signed_that_is_untested_or_fails_its_tests() {
    let gateway = prepare(|_| "billing.bundle".into());
    let command = "policy bundle billing.bundle --policies next --key bundle.key";
    gateway.write("next/main.cedar", CAP);
    assert_has(gateway.failure(command), "1 case fails");
    gateway.write("next/a.test.toml", "");
    assert_has(gateway.failure(command), "no test cases");
    assert!(!gateway.path("billing.bundle").exists());
}
