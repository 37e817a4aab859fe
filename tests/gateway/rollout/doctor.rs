use super::*;

#[test]
fn it_passes_a_sound_setup_and_says_what_could_not_be_undone_or_backtested() {
    let mut gateway =
        Gateway::prepare("upstreams.notes = { kind = \"chroma\", url = \"TOOL\" }", &[PERMIT_ALL]);
    assert_has(gateway.output("doctor"), "the first start makes them");
    assert!(!gateway.path("data").exists());
    gateway.run();
    let text = gateway.output("doctor");
    for said in [
        "those of this data",
        "segment verifies",
        "pay at http://127.0.0.1",
        "stores cannot be undone: notes",
        "fix: set `capture = true`",
    ] {
        assert_has(&text, said);
    }
    assert!(gateway.tool.seen().is_empty());
}

#[test]
fn it_names_each_fault_with_its_fix() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.stop();
    let (certificate, key) = certificate();
    let untrusted = serve_tls(&certificate, &key);
    let faults = format!(
        r#"
upstreams.down = {{ url = "http://127.0.0.1:1", token_env = "ABSENT" }}
upstreams.odd.url = "https://{}"
upstreams.child.command = ["no-such-program"]
telemetry.otlp_endpoint = "http://127.0.0.1:1""#,
        untrusted.address
    );
    gateway.write("aegis.toml", gateway.read("aegis.toml") + &faults);
    gateway.write("policies/more.cedar", "forbid (");
    std::fs::remove_file(gateway.path("billing.token")).unwrap();
    std::fs::remove_file(gateway.path("data/keys/data-1.key")).unwrap();
    let result = gateway.cli("doctor --json");
    let findings: Vec<Value> =
        result.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    let failed = Vec::from_iter(
        findings
            .iter()
            .filter(|it| it["status"] == "fail" && it["fix"].is_string())
            .map(|it| it["area"].as_str().unwrap()),
    );
    assert_eq!(
        failed,
        [
            "policies",
            "secrets",
            "keys",
            "upstream",
            "upstream",
            "upstream",
            "upstream",
            "collector"
        ]
    );
    assert_eq!(result.code, 1);
    gateway.write("aegis.toml", "mdoe = 1");
    assert_has(gateway.cli("doctor").stdout, "aegis.toml:1: unknown key `mdoe`");
}

#[test]
fn the_completions_load_in_bash_and_complete_a_command() {
    let gateway = Gateway::prepare("", &[]);
    let script = gateway.output("completions bash")
        + r#"COMP_WORDS=(aegis policy back); COMP_CWORD=2; _aegis aegis back policy; echo "$COMPREPLY""#;
    gateway.write("complete.bash", script);
    assert_eq!(
        run(std::process::Command::new("bash").arg(gateway.path("complete.bash"))).stdout,
        "backtest\n"
    );
}
