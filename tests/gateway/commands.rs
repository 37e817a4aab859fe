//! First contact, `aegis scan`, and files as people save them.

use std::path::Path;

use crate::harness::*;

const PROJECT: &str = env!("CARGO_MANIFEST_DIR");

#[test]
fn the_demo_prints_the_transcript_in_the_docs() {
    let folder = tempfile::tempdir().unwrap();
    let demo = run(aegis(folder.path()).arg("demo"));
    assert_eq!(demo.code, 0, "{}", demo.stderr);
    // Each run has its own keys, ports and times, and an outcome may come after the next call.
    let random = r"(_h1_|apr_|h1:|aegis/|127.0.0.1:)[0-9a-z]+|[0-9-]{10}T[0-9:]{8}Z|\b[2-6][0-9]\b";
    let plain =
        |text: &str| regex::Regex::new(random).unwrap().replace_all(text, "$1").into_owned();
    let shown = |page: &str| {
        let page = std::fs::read_to_string(Path::new(PROJECT).join(page)).unwrap();
        let blocks = page.split("```text\n").skip(1).map(|it| it.split("```").next().unwrap());
        plain(&blocks.collect::<Vec<_>>().join("\n"))
    };
    assert_eq!(shown("docs/demo.md"), plain(&demo.stdout));
    assert_has(plain(&demo.stdout), &shown("README.md"));
    assert!(files_below(folder.path()).is_empty());
}

#[test]
fn init_writes_a_folder_that_serves_and_replaces_nothing() {
    let mut gateway = Gateway::prepare("", &[]);
    let before = gateway.read("aegis.toml");
    assert_has(gateway.failure("init"), "already exists");
    assert_eq!(gateway.read("aegis.toml"), before);

    gateway.output("init new");
    // Only the ports change, so that tests can run side by side.
    gateway.write(
        "new/aegis.toml",
        gateway.read("new/aegis.toml").replace(":7070", ":0").replace(":7071", ":0"),
    );
    gateway.env.push(("AEGIS_CONFIG", "new/aegis.toml".into()));
    gateway.run();
    let request = gateway
        .anonymous("PUT /v1/memory/profile/k")
        .header("x-api-key", gateway.read("new/billing.token").trim());
    assert_eq!(
        request.form(r#"{"value": "ana@example.com"}"#).send().expect(200).decision(),
        "sanitize"
    );
    assert_has(gateway.output("trace list --config new/aegis.toml"), "sanitize");
}

#[test]
fn the_example_config_and_policies_load_without_warnings() {
    let checked =
        run(aegis(Path::new(PROJECT)).args(["policy", "check", "--config", "config.example.toml"]));
    assert_eq!((checked.code, checked.stderr.as_str()), (0, ""));
}

#[test]
fn files_work_however_they_are_saved() {
    let utf16 = |text: &str, unit: fn(u16) -> [u8; 2]| {
        text.encode_utf16().flat_map(unit).collect::<Vec<u8>>()
    };
    type Save<'a> = &'a dyn Fn(&str) -> Vec<u8>;
    let savers: [Save<'_>; 5] = [
        &|text| format!("\u{FEFF}{text}\n").into(),
        &|text| format!("{text}\n\n").replace('\n', "\r\n").into(),
        &|text| format!("\n  {text} ").replace('\n', " \t\n ").into(),
        &|text| utf16(&format!("\u{FEFF}{text}\n").replace('\n', "\r\n"), u16::to_le_bytes),
        &|text| utf16(text, u16::to_be_bytes),
    ];
    for save in savers {
        let mut gateway = Gateway::prepare("", &[PERMIT_ALL, CAP]);
        let version = gateway.output("policy check");
        for file in ["aegis.toml", "policies/main.cedar", "billing.token"] {
            gateway.write(file, save(&gateway.read(file)));
        }
        assert_eq!(gateway.output("policy check"), version);
        gateway.run();
        gateway.refund(r#"{"amount":501}"#).refused(403, "over the cap");
    }
}

#[test]
fn a_wrong_call_exits_with_2_and_a_wrong_config_with_1() {
    let gateway = Gateway::prepare("[aprovals]\nhold = \"20s\"", &[]);
    assert_has(gateway.failure("serve"), "unknown key `aprovals`");
    for call in ["serve --config absent.toml", "scan absent.txt", "trace frobnicate"] {
        assert_eq!(gateway.cli(call).code, 2, "{call}");
    }
}

#[test]
fn scan_gives_places_and_never_values() {
    let gateway = Gateway::prepare("", &[]);
    gateway.write("notes.txt", "é\nné ana@example.com\n");
    let scanned = gateway.cli("scan notes.txt");
    assert_eq!((scanned.code, scanned.stdout.as_str()), (1, "notes.txt:2:4: email\n"));
    assert_has(gateway.cli("scan notes.txt --json").stdout, r#""start":7,"end":22,"line":2"#);
    assert_eq!(gateway.output("scan policies/main.cedar"), "");

    gateway.write("rows", "\u{FEFF}{\"text\":\"é ana@example.com\"}\r\n{\"text\":\"\"}\n");
    let expected =
        "{\"findings\":[{\"kind\":\"email\",\"start\":3,\"end\":18}]}\n{\"findings\":[]}\n";
    assert_eq!(gateway.output("scan --jsonl rows"), expected);
    gateway.write("rows", "{\"text\":\"\"}\n{\"txt\":1}\n");
    assert_has(gateway.cli("scan --jsonl rows").stderr, "rows:2: expected");
}
