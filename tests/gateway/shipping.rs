//! A lone gateway that ships its trace, or wraps its keys. `tests/interop/fleet` has whole fleets.

use crate::harness::*;

const SHIP: &str = "object_store = { trace = \"bucket\", ship_every = \"50ms\" }\n";
const MASTER: &str = "0123456789abcdefghijklmnopqrstuv";

fn shipped(gateway: &Gateway) -> String {
    format!("bucket/{}", gateway.output("trace key").split('+').next().unwrap())
}

#[test]
fn what_is_shipped_verifies_across_a_crash_a_new_key_and_a_stop() {
    let mut gateway = Gateway::start(SHIP, &[PERMIT_ALL]);
    (0..4).for_each(|_| drop(at_once(50, |_| gateway.request("GET /web/a"))));
    let folder = shipped(&gateway);
    eventually("a whole tile has arrived", || {
        gateway.path(&format!("{folder}/tile/0/000")).exists().then_some(())
    });
    gateway.output("keys rotate signing");
    gateway.kill();
    gateway.run();
    drop(at_once(50, |_| gateway.request("GET /web/a")));
    gateway.stop();
    let records = gateway.records();
    assert_eq!(records.last().unwrap()["event"], "sealed");
    assert_has(
        gateway.output(&format!("trace verify {folder}")),
        &format!("{} records", records.len()),
    );
}

#[test]
fn another_place_gets_the_whole_trace() {
    let mut gateway = Gateway::start(SHIP, &[PERMIT_ALL]);
    (0..3).for_each(|_| drop(at_once(50, |_| gateway.request("GET /web/a"))));
    gateway.stop();
    gateway.write("aegis.toml", gateway.read("aegis.toml").replace("bucket", "other"));
    gateway.run();
    gateway.stop();
    let verified =
        gateway.output(&format!("trace verify {}", shipped(&gateway).replace("bucket", "other")));
    assert_has(verified, &format!("{} records", gateway.records().len()));
}

#[test]
fn a_pruned_trace_ships_from_its_edge() {
    let mut gateway = Gateway::start(
        "trace = { segment_size = \"16KiB\", max_bytes = \"1150KiB\" }",
        &[PERMIT_ALL],
    );
    (0..8).for_each(|_| drop(at_once(50, |_| gateway.request("GET /web/a"))));
    gateway.output("compact");
    gateway.stop();
    gateway.write("aegis.toml", [&gateway.read("aegis.toml"), "\n", SHIP].concat());
    gateway.run();
    gateway.stop();
    let folder = shipped(&gateway);
    assert!(gateway.path(&format!("{folder}/start")).exists());
    gateway.output(&format!("trace verify {folder}"));
}

#[test]
fn a_disk_that_was_put_back_does_not_write_over_what_was_shipped() {
    let mut gateway = Gateway::start(SHIP, &[PERMIT_ALL]);
    gateway.stop();
    let copy = |from, to| {
        run(std::process::Command::new("cp")
            .args(["-a", from, to])
            .current_dir(gateway.folder.path()))
        .code
    };
    assert_eq!(copy("data", "earlier"), 0);
    gateway.run();
    drop(at_once(20, |_| gateway.request("GET /web/a")));
    gateway.stop();
    let checkpoint = format!("{}/checkpoint", shipped(&gateway));
    let before = gateway.read(&checkpoint);
    std::fs::remove_dir_all(gateway.path("data")).unwrap();
    std::fs::rename(gateway.path("earlier"), gateway.path("data")).unwrap();
    gateway.run();
    eventually("it notices", || gateway.logs().contains("are shipped already").then_some(()));
    drop(at_once(50, |_| gateway.request("GET /web/a")));
    gateway.stop();
    assert_eq!(gateway.read(&checkpoint), before);
}

#[test]
fn a_master_key_wraps_the_keys_that_are_there_and_can_be_changed() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("k", r#"{"value": 1}"#).expect(200);
    gateway.stop();
    let (plain, bare) = (gateway.read("data/keys/data-1.key"), gateway.read("aegis.toml"));
    let wrapped = [&bare, "\nkeys.master_key_file = \"master\""].concat();
    gateway.write("aegis.toml", &wrapped);
    gateway.write("master", "short");
    assert_has(gateway.failure("serve"), "fewer than 32");
    gateway.write("master", format!("\u{FEFF}{MASTER}\r\n"));
    gateway.run();
    gateway.output("keys rotate data");
    gateway.output("backup node.tar");
    gateway.stop();
    let secret = plain.split_whitespace().last().unwrap();
    let files = files_below(&gateway.path("data/keys"))
        .into_iter()
        .map(|it| std::fs::read_to_string(it).unwrap());
    assert!(files.into_iter().all(|it| !it.contains(secret) && !it.starts_with("aegis-key ")));

    gateway.write("aegis.toml", &bare);
    assert_has(gateway.failure("serve"), "are wrapped");
    gateway.write("aegis.toml", &wrapped);
    std::fs::remove_dir_all(gateway.path("data")).unwrap();
    gateway.output("restore node.tar");
    gateway.write("old", MASTER);
    gateway.write("master", MASTER.to_uppercase());
    assert_has(gateway.failure("serve"), "not the one that wraps");
    gateway.output("keys rewrap --from old");
    gateway.run();
    assert_eq!(gateway.get("k").json()["value"], 1);
}

#[test]
fn a_fleets_config_says_what_it_lacks() {
    let database = "postgres.url_env = \"URL\"\nkeys.master_key_env = \"KEY\"\n";
    for (settings, wanted) in [
        ("postgres = { url_env = \"URL\" }".to_owned(), "must be wrapped"),
        ("redis = { url_env = \"URL\" }".into(), "needs [postgres]"),
        ("object_store.trace = \"https://example.com/a\"".into(), "expected s3://"),
        ("object_store.trace = \"s3:/trace/prod\"".into(), "expected s3://"),
        (
            "object_store = { trace = \"trace/prod\", region = \"x\" }".into(),
            "nothing is in a bucket",
        ),
        ("object_store = { ship_every = \"1m\", max_lag = \"1m\" }".into(), "at least twice"),
        ([database, "memory.files.tier = \"blob\""].concat(), "one gateway's disk"),
    ] {
        assert_has(Gateway::prepare(&settings, &[]).failure("policy check"), wanted);
    }
    assert_has(Gateway::prepare("", &[]).failure("hub"), "a hub needs");
}
