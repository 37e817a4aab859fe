//! `kill -9` in the middle of a job, and then a start, against the same job left in peace.

use std::path::Path;
use std::process::Stdio;

use super::*;

const ITEMS: usize = 800;

fn copy(from: &Path, to: &Path) {
    let _ = std::fs::remove_dir_all(to);
    for file in files_below(from).iter().filter(|it| !it.ends_with("reserve")) {
        let target = to.join(file.strip_prefix(from).unwrap());
        std::fs::create_dir_all(target.parent().unwrap()).unwrap();
        std::fs::copy(file, target).unwrap();
    }
}

/// Every item's key, version and value.
fn state(gateway: &Gateway) -> Vec<String> {
    let page = billing(gateway, "look").read("memory/profile?limit=1000");
    page["items"]
        .as_array()
        .unwrap()
        .iter()
        .map(|it| format!("{} {} {}", it["key"], it["version"], it["value"]))
        .collect()
}

/// Each has a clean version, and then one that is tainted or has the address.
fn prepared() -> (Gateway, usize) {
    let mut gateway = begin("trace.segment_size = \"64KiB\"\n", &[]);
    let fill = |agent: Agent<'_>, value: &dyn Fn(usize) -> String| {
        for first in (0..ITEMS).step_by(100) {
            agent
                .transact(Vec::from_iter(
                    (first..first + 100).map(|n| put_op(&format!("profile/{n}"), value(n))),
                ))
                .expect(200);
        }
    };
    fill(billing(&gateway, "clean"), &|n| format!("good {n}"));
    let poison = save(billing(&gateway, "w"), "profile/bank", "666");
    other(&gateway, "r").value("profile/bank");
    fill(other(&gateway, "r"), &|n| if n % 2 == 0 { ANA.into() } else { "bad".into() });
    gateway.stop();
    copy(&gateway.path("data"), &gateway.path("before"));
    (gateway, poison)
}

/// Runs a command undisturbed, and then again for each of `moments`, at which the gateway is killed.
/// Gives how many of those kills cut it short.
fn compare(
    gateway: &mut Gateway,
    command: &str,
    moments: &[&dyn Fn(&Gateway) -> bool],
    check: impl Fn(&Gateway),
) -> usize {
    gateway.run();
    gateway.output(command);
    let (expected, mut cut_short) = (state(gateway), 0);
    for has_come in moments {
        gateway.kill();
        copy(&gateway.path("before"), &gateway.path("data"));
        gateway.run();
        let mut job = aegis(gateway.folder.path())
            .args(command.split(' '))
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        eventually("the moment comes", || {
            (has_come(gateway) || job.try_wait().unwrap().is_some()).then_some(())
        });
        gateway.kill();
        cut_short += usize::from(!job.wait().unwrap().success());
        gateway.run();
        assert_eq!(state(gateway), expected);
        gateway.output("trace verify");
        check(gateway);
    }
    cut_short
}

fn restores(gateway: &Gateway) -> usize {
    let texts = files_below(&gateway.path("data/trace"))
        .into_iter()
        .rev()
        .filter(|it| it.extension().is_some_and(|it| it == "seg"))
        .take(3);
    texts
        .filter_map(|file| std::fs::read(file).ok())
        .map(|text| memchr::memmem::find_iter(&text, br#""kind":"restore""#).count())
        .sum()
}

/// How many of the journal's first segments have gone, and how many it has had.
fn segments(gateway: &Gateway, folder: &str) -> (usize, usize) {
    let names = std::fs::read_dir(gateway.path(folder).join("journal"))
        .unwrap()
        .map(|it| it.unwrap().file_name());
    let numbers: Vec<usize> =
        names.filter_map(|name| name.to_str()?.strip_suffix(".seg")?.parse().ok()).collect();
    (*numbers.iter().min().unwrap(), *numbers.iter().max().unwrap())
}

#[test]
fn a_rollback_goes_on_by_itself() {
    let (mut gateway, poison) = prepared();
    let moments: [&dyn Fn(&Gateway) -> bool; 2] =
        [&|it| restores(it) >= 1, &|it| restores(it) >= 3];
    let command = format!("incident rollback {poison} --apply");
    assert!(
        compare(&mut gateway, &command, &moments, |it| drop(
            it.record_with(json!({"event": "restored", "failed": 0}))
        )) > 0
    );
}

#[test]
fn an_erasure_goes_on_by_itself() {
    let (mut gateway, _) = prepared();
    let has_begun = |it: &Gateway| it.path("data/erasures").exists();
    let is_sweeping = |it: &Gateway| segments(it, "data").1 > segments(it, "before").1 + 1;
    let is_compacting = |it: &Gateway| segments(it, "data").0 > segments(it, "before").1 / 2;
    let check = |it: &Gateway| {
        it.record_with(json!({"event": "erased"}));
        eventually("it is gone", || {
            std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| everything_in(it, "data")))
                .is_ok_and(|all| !all.contains(ANA))
                .then_some(())
        });
    };
    assert!(
        compare(
            &mut gateway,
            &format!("erase --value {ANA} --apply"),
            &[&has_begun, &is_sweeping, &is_compacting],
            check
        ) > 0
    );
}

#[test]
fn a_compaction_loses_nothing() {
    let (mut gateway, _) = prepared();
    let past = |share: usize| {
        move |it: &Gateway| segments(it, "data").0 > segments(it, "before").1 * share / 4
    };
    assert!(
        compare(&mut gateway, "compact", &[&past(1), &past(3)], |it| drop(it.output("compact")))
            > 0
    );
}
