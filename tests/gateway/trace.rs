//! `aegis trace`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;

use crate::harness::*;

const SEGMENT: &str = "data/trace/00000000000000000000.seg";

/// A stopped gateway whose trace has allowed and denied refunds in turn.
fn with_history(settings: &str, pairs: usize) -> Gateway {
    let mut gateway = Gateway::start(settings, &[PERMIT_ALL, CAP]);
    for n in 0..pairs {
        gateway.refund(r#"{"amount":1}"#).expect(200);
        gateway.refund(&format!(r#"{{"amount":{}}}"#, 501 + n)).expect(403);
    }
    gateway.stop();
    gateway.write("key", gateway.output("trace key"));
    gateway
}

#[test]
fn listings_are_filtered() {
    let gateway = with_history("", 2);
    let count = |filters: &str| {
        gateway.output(format!("trace list --json {filters}").trim()).lines().count()
    };
    assert!(gateway.records().iter().enumerate().all(|(index, record)| record["seq"] == index));
    let middle = gateway.records()[3]["time"].as_str().unwrap().to_owned();
    assert_eq!(
        [count(""), count("--agent billing"), count("--agent other"), count("--action pay.refund")],
        [7, 4, 0, 4]
    );
    assert_eq!(
        [
            count("--decision deny"),
            count("--decision allow,deny"),
            count("--since 1h"),
            count("--until 2001-01-01")
        ],
        [2, 4, 7, 0]
    );
    assert_eq!(count(&format!("--agent billing --since {middle}")), 3);
    assert_has(gateway.output("trace list --decision deny"), "billing  pay.refund  over the cap");
    assert_eq!(gateway.cli("trace list --since soon").code, 2);
}

#[test]
fn follow_prints_records_as_they_come_across_segments() {
    let gateway = Gateway::start("trace.segment_size = 1", &[PERMIT_ALL]);
    let mut command = aegis(gateway.folder.path());
    let mut child = command
        .args(["trace", "list", "--json", "--follow", "--agent", "billing"])
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();
    let (lines, followed) = std::sync::mpsc::channel();
    let stdout = BufReader::new(child.stdout.take().unwrap());
    std::thread::spawn(move || stdout.lines().try_for_each(|line| lines.send(line.unwrap())));
    let pairs = [(); 3].map(|()| {
        (gateway.refund("{}").seq(), followed.recv_timeout(std::time::Duration::from_secs(60)))
    });
    child.kill().and_then(|()| child.wait()).unwrap();
    for (seq, line) in pairs {
        assert_has(line.unwrap(), &format!("\"seq\":{seq},"));
    }
}

#[test]
fn verification_names_the_first_bad_record() {
    let gateway = with_history("", 2);
    let (whole, denial) =
        (gateway.read(SEGMENT), gateway.record_with(json!({"decision": "deny"}))["seq"].clone());
    let line = whole.lines().find(|line| line.contains("\"deny\"")).unwrap();
    let forged = line[9..].replace("\"deny\"", "\"allow\"");
    let tag = hex::encode(
        &ring::digest::digest(&ring::digest::SHA256, &[b"\0", forged.as_bytes()].concat()).as_ref()
            [..4],
    );
    for replacement in [format!("{}{forged}\n", &line[..9]), String::new()] {
        gateway.write(SEGMENT, whole.replace(&format!("{line}\n"), &replacement));
        assert_has(
            gateway.failure("trace verify"),
            &format!("record {denial} is the first bad record"),
        );
    }
    // A forger who also mends the line's tag is caught by the signed root.
    gateway.write(SEGMENT, whole.replace(line, &format!("{tag} {forged}")));
    assert_has(gateway.failure("trace verify"), "do not match their signed checkpoint");
}

#[test]
fn a_missing_segment_or_another_key_fails() {
    let gateway = with_history("trace.segment_size = 1", 2);
    gateway.write("other", with_history("", 0).read("key"));
    assert_has(gateway.failure("trace verify --key other"), "the key is not that of");
    let second = files_below(&gateway.path("data/trace")).remove(1);
    fs::remove_file(&second).unwrap();
    let first: u64 = second.file_stem().unwrap().to_str().unwrap().parse().unwrap();
    assert_has(
        gateway.failure("trace verify"),
        &format!("record {first} is the first bad record: it is missing"),
    );
}

#[test]
fn a_saved_checkpoint_shows_a_log_that_was_cut_or_rewritten() {
    let mut gateway = with_history("", 1);
    let backup = [SEGMENT, "data/trace/mark"].map(|file| (file, gateway.read(file)));
    let extend = |gateway: &mut Gateway| {
        gateway.run();
        gateway.refund("{}");
        gateway.stop();
    };
    extend(&mut gateway);
    gateway.write("saved", gateway.output("trace checkpoint").replace('\n', "\r\n"));
    extend(&mut gateway);
    gateway.output("trace verify --checkpoint saved");
    gateway.write("proof", gateway.output("trace prove --checkpoint saved"));
    gateway.output("trace verify --key key --proof proof --checkpoint saved");

    backup.iter().for_each(|(file, content)| gateway.write(file, content));
    gateway.output("trace verify");
    assert_has(
        gateway.failure("trace verify --checkpoint saved"),
        "record 4 is the first bad record: it is missing",
    );
    extend(&mut gateway);
    assert_has(gateway.failure("trace verify --checkpoint saved"), "rewritten");
}

#[test]
fn a_proof_fits_its_record_and_no_other() {
    let gateway = with_history("", 2);
    let (listed, key) = (gateway.output("trace list --json"), gateway.read("key"));
    let origin = key.split('+').next().unwrap();
    gateway.write("proof", gateway.output(&format!("trace prove {origin}:3")));
    for (seq, record) in listed.lines().enumerate() {
        gateway.write("record", format!("{record}\n"));
        assert_eq!(
            gateway.cli("trace verify --key key --proof proof --record record").code,
            i32::from(seq != 3)
        );
    }
    assert_has(gateway.failure("trace prove 99"), "there is no record 99");
    assert_eq!(gateway.cli("trace prove elsewhere:3").code, 2);
}

#[test]
fn an_export_verifies_with_only_the_public_key() {
    let gateway = with_history("trace.segment_size = \"20KiB\"", 100);
    gateway.output("trace export out");
    assert_eq!(gateway.cli("trace export out").code, 2);
    fs::remove_dir_all(gateway.path("data"))
        .and_then(|()| fs::remove_file(gateway.path("aegis.toml")))
        .unwrap();
    let verify = format!("trace verify out --key {}", gateway.read("key").trim());
    assert_has(gateway.output(&verify), "ok: 301 records");

    for file in files_below(&gateway.path("out")) {
        let whole = fs::read(&file).unwrap();
        let mut changed = whole.clone();
        changed[whole.len() - 20] ^= 1;
        fs::write(&file, changed).unwrap();
        let errors = gateway.failure(&verify);
        if file.ends_with("entries/000") {
            assert_has(errors, "record 255 is the first bad record");
        }
        fs::write(&file, whole).unwrap();
    }
}
