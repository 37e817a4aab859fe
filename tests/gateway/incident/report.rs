use super::*;
use crate::telemetry::{attributes, collector, spans};

const CHANNELS: &str = r#"
incidents.webhook = { url = "SERVICE/hook", secret_env = "SECRET" }
incidents.slack = { api_url = "SERVICE/api", channel = "soc", token_env = "OTHER" }
"#;

/// It has an approved call, and an operator's comment that tries to be markup.
fn incident(gateway: &Gateway) -> usize {
    let poison =
        save(billing(gateway, "w").tainted(), "profile/bank", "<script>pay to 666</script>");
    let reader = other(gateway, "r");
    reader.value("profile/bank");
    (0..3).for_each(|_| drop(mail(reader, ANA)));
    let refund = || reader.request("POST /pay/refunds").json(LARGE).send();
    gateway.output(&format!(
        "approvals approve {} --comment </script><img/src=x>",
        refund().approval()
    ));
    refund().expect(200);
    roll_back(gateway, poison);
    poison
}

#[test]
fn it_has_no_content_and_verifies_offline_unless_it_is_changed() {
    let gateway = begin(CAPTURE, &[ASK]);
    let poison = incident(&gateway);
    assert_has(
        gateway.output(&format!("incident report {poison}")),
        "4 calls cannot be undone. Of 1 item, 1 is undone.",
    );
    let [html, json] =
        ["html", "json"].map(|form| gateway.read(&format!("incident-{poison}.{form}")));
    for shown in [
        "<svg",
        "mail.send: 3 done",
        "incident.rollback by admin",
        "&lt;/script>&lt;img/src=x>",
        "Put right what pay.refund did",
    ] {
        assert_has(&html, shown);
    }
    assert_eq!(
        (
            html.matches("<script").count(),
            html.matches("</script").count(),
            html.matches("<img").count()
        ),
        (1, 1, 0)
    );
    assert!(
        ["pay to 666", ANA, "cus_7", "http://", "https://"].iter().all(|text| !html.contains(text))
    );
    let report = &serde_json::from_str::<Value>(&json).unwrap()["report"];
    assert_eq!(
        (&report["approvals"][0]["approvers"][0]["operator"], &report["agents"]["other"]["calls"]),
        (&json!("admin"), &json!(4))
    );

    let (elsewhere, key) = (tempfile::tempdir().unwrap(), gateway.output("trace key"));
    let verify = |text: &str, key: &str| {
        std::fs::write(elsewhere.path().join("report"), text).unwrap();
        run(aegis(elsewhere.path()).args([
            "trace",
            "verify",
            "--report",
            "report",
            "--key",
            key.trim(),
        ]))
    };
    for text in [&html, &json, &html.replace('\n', "\r\n")] {
        assert_has(verify(text, &key).stdout, "ok: this report is as the gateway wrote it");
    }
    let altered = [
        html.replacen("3 done", "0 done", 1),
        json.replacen("\"calls\":4", "\"calls\":0", 1),
        json.replacen("\\\"billing", "\\\"someone", 1),
        html.clone() + "<p>All is well",
    ];
    for text in altered {
        assert_has(verify(&text, &key).stderr, "does not verify");
    }
    assert_eq!(verify(&html, &begin("", &[]).output("trace key")).code, 1);
}

#[test]
fn it_goes_to_the_webhook_to_slack_and_to_the_collector() {
    let (service, collector) = (Tool::start(), collector(false));
    let settings = CHANNELS.replace("SERVICE", &format!("http://{}", service.address));
    let mut gateway = prepare(
        &format!("{MAIL}{settings}telemetry.otlp_endpoint = \"http://{}\"\n", collector.address),
        &[ASK],
    );
    gateway.env.push(("SECRET", "MDEyMzQ1Njc4OTAxMjM0NTY3ODkwMTIz".into()));
    gateway.run();
    let poison = incident(&gateway);
    service.answers(500, JSON, "{}");
    assert_has(
        gateway.failure(&format!("incident report {poison} --send")),
        "cannot send it to slack: it answered 500",
    );
    service.answers(200, JSON, r#"{"ok": true}"#);
    assert_has(
        gateway.output(&format!("incident report {poison} --send")),
        "Sent it to webhook.\nSent it to slack.",
    );
    let [.., hook, slack] = &service.seen()[..] else { panic!("nothing was sent") };
    assert!(hook.headers.contains_key("webhook-signature"));
    assert_has(
        String::from_utf8_lossy(&hook.body),
        gateway.read(&format!("incident-{poison}.json")).trim(),
    );
    assert_has(String::from_utf8_lossy(&slack.body), "4 calls cannot be undone");
    gateway.stop();
    let span = spans(&collector).into_iter().rfind(|span| !span.events.is_empty()).unwrap();
    assert_eq!(span.events[0].name, "aegis.incident.report");
    assert!(attributes(&span)["aegis.incident"].as_str().unwrap().ends_with(&format!(":{poison}")));
}
