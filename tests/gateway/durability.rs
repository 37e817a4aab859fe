//! Promises 1 and 7: no record, no forward; and the node rebuilds itself.

use std::fs;
use std::io::Write;
use std::os::unix::fs::PermissionsExt;
use std::sync::Mutex;

use crate::harness::*;

const TRACE: &str = "data/trace/00000000000000000000.seg";
const JOURNAL: &str = "data/journal/00000000000000000000.seg";

#[test]
fn the_record_is_signed_and_on_disk_when_the_upstream_is_called() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    let (segment, copy) = (gateway.path(TRACE), gateway.path("copy/00000000000000000000.seg"));
    fs::create_dir(gateway.path("copy")).unwrap();
    gateway
        .tool
        .answers_with(move || respond(200, &[], fs::copy(&segment, &copy).unwrap().to_string()));
    let reply = gateway.refund("{}").expect(200);
    assert_has(gateway.output("trace verify copy"), &format!("ok: {} records", reply.seq() + 1));
}

/// A limit of zero on file size makes every write fail.
#[cfg(target_os = "linux")]
#[test]
fn a_failing_disk_gives_503_and_service_returns() {
    use rustix::process::{Resource, Rlimit, prlimit};
    for mode in ["enforce", "shadow"] {
        let gateway = Gateway::start(&format!("mode = \"{mode}\""), &[PERMIT_ALL]);
        gateway.outcome_of(&gateway.put("k", r#"{"value":1}"#).expect(200));
        let limit = |current| {
            prlimit(Some(gateway.pid()), Resource::Fsize, Rlimit { current, maximum: None })
                .unwrap()
        };
        limit(Some(0));
        for _ in 0..3 {
            assert_eq!(gateway.refund("{}").refused(503, "trace").json()["executed"], "no");
            gateway.put("k", r#"{"value":2}"#).expect(503);
        }
        gateway.probe("/readyz").expect(503);
        gateway.probe("/healthz").expect(200);
        assert!(gateway.tool.seen().is_empty());

        limit(None);
        eventually("it is ready", || (gateway.probe("/readyz").status == 200).then_some(()));
        gateway.refund("{}").expect(200);
        assert_eq!(gateway.get("k").json()["value"], 1);
        gateway
            .record_with(json!({"kind": "outcome", "code": "trace_unavailable", "executed": "no"}));
        gateway.output("trace verify");
    }
}

#[test]
fn after_kill_9_under_load_nothing_acknowledged_or_forwarded_is_missing() {
    let mut gateway = Gateway::start("trace.segment_size = \"32KiB\"", &[PERMIT_ALL]);
    let acknowledged = Mutex::new(Vec::new());
    for round in 1..=3_usize {
        let pid = gateway.pid();
        std::thread::scope(|scope| {
            for client in 0..8 {
                let (gateway, acknowledged) = (&gateway, &acknowledged);
                scope.spawn(move || {
                    for n in 0..5000 {
                        let id = format!("{round:04x}{client:04x}{n:08x}");
                        let call = gateway
                            .request("POST /web/a")
                            .header("traceparent", &format!("00-{id}{id}-{id}-01"));
                        let write = gateway
                            .request(&format!("PUT /v1/memory/profile/{id}"))
                            .json(&json!({"value": id}).to_string());
                        let Ok(reply) = call.json("{}").try_send().and_then(|_| write.try_send())
                        else {
                            return;
                        };
                        reply.expect(200);
                        acknowledged.lock().unwrap().push(id);
                    }
                });
            }
            eventually("the load is running", || {
                (acknowledged.lock().unwrap().len() > round * 60).then_some(())
            });
            rustix::process::kill_process(pid, rustix::process::Signal::KILL).unwrap();
        });
        gateway.kill();
        gateway.output("trace verify");
        gateway.run();
    }
    for id in acknowledged.into_inner().unwrap() {
        assert_eq!(gateway.get(&id).expect(200).json()["value"], id);
    }
    gateway.stop();
    gateway.output("trace verify");
    let records = gateway.records();
    for seen in gateway.tool.seen() {
        let span = &seen.headers["traceparent"].to_str().unwrap()[36..52];
        assert!(records.iter().any(|record| record["parent_span"] == span), "no record of {span}");
    }
    for call in records.iter().filter(|record| record["admitted"] == true) {
        assert_eq!(
            records.iter().filter(|record| record["call"] == call["seq"]).count(),
            1,
            "{call}"
        );
    }
}

#[test]
fn a_call_that_a_crash_cut_off_has_the_outcome_unknown() {
    let mut gateway = Gateway::start("trace.segment_size = 1", &[PERMIT_ALL]);
    let _hung = gateway.tool.hangs();
    let _connection = gateway.request("POST /web/a").write().unwrap();
    eventually("the tool is called", || gateway.tool.seen().pop());
    gateway.get("in-a-later-segment").expect(404);
    gateway.kill();
    gateway.run();
    let call = gateway.record_with(json!({"action": "web.*"}));
    gateway.record_with(json!({"call": call["seq"], "outcome": "unknown"}));
    assert_eq!(gateway.tool.seen().len(), 1);
}

#[test]
fn a_torn_tail_is_cut_and_that_is_recorded() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("k", r#"{"value":1}"#).expect(200);
    gateway.stop();
    for file in [TRACE, JOURNAL] {
        fs::File::options()
            .append(true)
            .open(gateway.path(file))
            .unwrap()
            .write_all(b"0badc0de {\"v\":1,\"se")
            .unwrap();
    }
    assert_has(gateway.output("trace verify"), "19 bytes of an unfinished write");
    gateway.run();
    for log in ["trace", "journal"] {
        gateway.record_with(json!({"event": "torn_tail_cut", "log": log, "bytes": 19}));
    }
    assert_eq!(gateway.get("k").json()["value"], 1);
}

#[test]
fn other_damage_stops_the_start_and_is_left_as_it_is() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("k", r#"{"value":1}"#).expect(200);
    gateway.stop();
    for file in [TRACE, JOURNAL] {
        let whole = gateway.read(file);
        let cut = whole[..whole.len() - 10].to_owned();
        let flipped = format!("{}?{}", &whole[..whole.len() - 60], &whole[whole.len() - 59..]);
        for (damaged, cause) in [
            (cut, "at byte"),
            (flipped, "at byte"),
            (whole.replacen(" 1\n", " 2\n", 1), "a later version"),
        ] {
            gateway.write(file, &damaged);
            assert_has(gateway.failure("serve"), cause);
            assert_eq!(gateway.read(file), damaged);
        }
        fs::remove_file(gateway.path(file)).unwrap();
        assert_has(gateway.failure("serve"), "is missing");
        gateway.write(file, whole);
    }
    gateway.run();
}

#[test]
fn damage_in_an_older_segment_is_reported_after_the_start() {
    let mut gateway = Gateway::start("trace.segment_size = 1", &[PERMIT_ALL]);
    gateway.outcome_of(&gateway.refund("{}"));
    gateway.stop();
    gateway.write(TRACE, gateway.read(TRACE).replace("policy_loaded", "policy_leaded"));
    gateway.run();
    assert_has(gateway.record_with_in_newest("damage_found"), "record 0 is the first bad record");
    assert_eq!(gateway.metric("aegis_trace_damaged"), 1.0);
}

impl Gateway {
    /// A listing stops at damage, so this looks in the files.
    fn record_with_in_newest(&self, text: &str) -> String {
        let files = || {
            files_below(&self.path("data/trace"))
                .into_iter()
                .filter_map(|file| fs::read_to_string(file).ok())
        };
        eventually("it is recorded", || files().find(|content| content.contains(text)))
    }
}

#[test]
fn the_index_can_be_deleted_or_damaged_at_any_time() {
    let mut gateway = Gateway::start("", &[PERMIT_ALL]);
    gateway.put("gone", r#"{"value":0}"#).expect(200);
    gateway.request("DELETE /v1/memory/profile/gone").send().expect(200);
    fs::remove_dir_all(gateway.path("data/index")).unwrap();
    gateway.put("kept", r#"{"value":1}"#).expect(200);
    let before = gateway.get("kept").expect(200).body;
    for damage in [false, true] {
        gateway.stop();
        if damage {
            files_below(&gateway.path("data/index"))
                .iter()
                .for_each(|file| fs::write(file, [7; 5000]).unwrap());
        }
        gateway.run();
        assert_eq!(gateway.get("kept").body, before);
        gateway.get("gone").expect(404);
    }
}

#[test]
fn data_without_its_keys_is_an_error() {
    let (mut gateway, stranger) = (Gateway::start("", &[PERMIT_ALL]), Gateway::start("", &[]));
    gateway.stop();
    for file in
        files_below(&gateway.path("data/keys")).iter().chain([&gateway.path("data/admin.token")])
    {
        assert_eq!(file.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    }
    gateway.write("data/keys/hashing-1.key", stranger.read("data/keys/hashing-1.key"));
    assert_has(gateway.failure("serve"), "not those of this data");
    fs::remove_dir_all(gateway.path("data/keys")).unwrap();
    assert_has(gateway.failure("serve"), "cannot read the key");
    fs::remove_file(gateway.path("data/node")).unwrap();
    assert_has(gateway.failure("serve"), "cannot read the key");
    assert!(!gateway.path("data/keys/signing-1.key").exists());
}

#[test]
fn a_second_gateway_on_the_same_folder_is_refused() {
    let gateway = Gateway::start("", &[PERMIT_ALL]);
    assert_has(gateway.failure("serve"), "in use by another gateway");
    gateway.refund("{}").expect(200);
}

#[test]
fn a_log_that_lost_whole_batches_is_found_out_by_the_other() {
    for (file, settings, cause) in [
        (TRACE, "", "the trace lacks"),
        (JOURNAL, "", "lacks the write"),
        (JOURNAL, "trace.segment_size = 4000", "cut short"),
    ] {
        let mut gateway = Gateway::start(settings, &[PERMIT_ALL]);
        let early = gateway.read(file);
        for _ in 0..3 {
            let value = json!({"value": "x".repeat(4000)}).to_string();
            gateway.outcome_of(&gateway.put("k", &value).expect(200));
        }
        gateway.kill();
        gateway.write(file, early);
        assert_has(gateway.failure("serve"), cause);
    }
}
