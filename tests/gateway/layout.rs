//! A module imports only from the rows below its own.

use std::path::Path;

use crate::harness::files_below;

const ROWS: &[&[&str]] = &[
    &["cli", "unstable"],
    &["server"],
    &["rollout"],
    &["incident"],
    &["fleet", "protocol"],
    &["gateway"],
    &["stores"],
    &["approval", "evidence", "handles", "memory", "session"],
    &["limits"],
    &["telemetry"],
    &["policy"],
    &["dlp", "identity"],
    &["services"],
    &["upstream"],
    &["state"],
    &["trace"],
    &["config", "keys"],
    &["segment", "source", "call"],
    &["json", "clock", "recent", "sync"],
];

#[test]
fn imports_point_downward() {
    let source = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let row = |module: &str| {
        ROWS.iter()
            .position(|row| row.contains(&module))
            .unwrap_or_else(|| panic!("`{module}` is in no row"))
    };
    for file in files_below(&source)
        .iter()
        .filter(|file| !file.ends_with("lib.rs") && !file.ends_with("main.rs"))
    {
        let module = file
            .strip_prefix(&source)
            .unwrap()
            .iter()
            .next()
            .unwrap()
            .to_str()
            .unwrap()
            .trim_end_matches(".rs");
        for rest in std::fs::read_to_string(file).unwrap().split("crate::").skip(1) {
            let used = rest.split(|c: char| !c.is_ascii_lowercase()).next().unwrap();
            assert!(
                used == module || row(used) > row(module),
                "{} imports `{used}`",
                file.display()
            );
        }
    }
}
