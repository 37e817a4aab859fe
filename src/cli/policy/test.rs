//! `aegis policy test`.

use std::fmt::Write as _;
use std::io::Write;
use std::path::PathBuf;

use serde_json::json;

use super::Folder;
use super::document::list;
use crate::call::Name;
use crate::cli::admin::printable;
use crate::cli::{ConfigFile, Failure, count, report};
use crate::rollout::{Suite, Tested};
use crate::source::Problem;

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// Also write the results to this file, as JUnit XML
    #[arg(long, value_name = "FILE")]
    junit: Option<PathBuf>,
    /// Also fail if some policy matches in no case
    #[arg(long)]
    cover_all: bool,
    /// Print JSON
    #[arg(long)]
    json: bool,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    config: ConfigFile,
}

pub(super) fn run(
    Arguments { junit, cover_all, json, folder, config }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let offline = folder.load(config)?;
    report(offline.policies.warnings());
    let (cases, idle) =
        Suite::load(offline.bench()).map_err(Failure::Problems)?.run(offline.bench());
    if cases.is_empty() {
        let problem =
            Problem::error(format!("there are no cases in {}", offline.config.policies.display()));
        return Err(problem.help("add a file such as refunds.test.toml, with a [[case]] for each call; `aegis init DIR` writes examples").into());
    }
    if let Some(file) = junit {
        let written = file
            .parent()
            .map_or(Ok(()), std::fs::create_dir_all)
            .and_then(|()| std::fs::write(file, xml(&cases, &idle, *cover_all)));
        written
            .map_err(|error| Problem::error(format!("cannot write {}: {error}", file.display())))?;
    }
    let failed: Vec<_> = cases.iter().filter_map(|it| Some((it, it.failure.as_ref()?))).collect();
    if *json {
        writeln!(
            out,
            "{}",
            json!({ "cases": cases, "failed": failed.len(), "not_exercised": idle })
        )?;
    } else {
        for (case, why) in &failed {
            writeln!(
                out,
                "FAILED {}: {}\n       {}",
                printable(&case.place),
                printable(&case.name),
                printable(why)
            )?;
        }
        let policies = count(offline.policies.len(), "policy", "policies");
        writeln!(
            out,
            "{} passed, {} failed. They exercise {} of {policies}.",
            cases.len() - failed.len(),
            failed.len(),
            offline.policies.len() - idle.len()
        )?;
        if !idle.is_empty() {
            writeln!(out, "No case exercises: {}", printable(&list(&idle)))?;
        }
    }
    match (failed.len(), *cover_all && !idle.is_empty()) {
        (0, false) => Ok(()),
        (0, true) => Err(Problem::error("some policy matches in no case").into()),
        (failed, _) => {
            Err(Problem::error(format!("{} failed", count(failed, "case", "cases"))).into())
        }
    }
}

/// A suite for each file, and one whose cases are the policies that none exercises.
fn xml(cases: &[Tested], idle: &[Name], cover_all: bool) -> String {
    let mut xml = String::from(
        "<?xml version=\"1.0\" encoding=\"UTF-8\"?>\n<testsuites name=\"aegis policy test\">\n",
    );
    let mut suite = |name: &str, cases: Vec<(&str, Option<(&str, String)>)>| {
        let [failures, skipped] = ["failure", "skipped"].map(|tag| {
            cases.iter().filter(|(_, it)| it.as_ref().is_some_and(|it| it.0 == tag)).count()
        });
        let (name, tests) = (escape(name), cases.len());
        let _ = writeln!(
            xml,
            r#"  <testsuite name="{name}" tests="{tests}" failures="{failures}" errors="0" skipped="{skipped}">"#
        );
        for (case, result) in cases {
            let result = result
                .map(|(tag, why)| format!(r#"<{tag} message="{0}">{0}</{tag}>"#, escape(&why)));
            let _ = writeln!(
                xml,
                r#"    <testcase classname="{name}" name="{}">{}</testcase>"#,
                escape(case),
                result.unwrap_or_default()
            );
        }
        xml += "  </testsuite>\n";
    };
    for own in cases.chunk_by(|a, b| a.file == b.file) {
        let each = own.iter().map(|it| {
            (&*it.name, it.failure.as_ref().map(|why| ("failure", format!("{}: {why}", it.place))))
        });
        suite(own.first().map_or("", |it| &it.file), each.collect());
    }
    if !idle.is_empty() {
        let result = (
            if cover_all { "failure" } else { "skipped" },
            "no case exercises this policy".to_owned(),
        );
        suite("coverage", idle.iter().map(|id| (&**id, Some(result.clone()))).collect());
    }
    xml + "</testsuites>\n"
}

/// XML has no way to write most control characters, or the last two of the first plane.
fn escape(text: &str) -> String {
    let text = printable(text).replace(['\u{FFFE}', '\u{FFFF}'], " ");
    text.replace('&', "&amp;").replace('<', "&lt;").replace('>', "&gt;").replace('"', "&quot;")
}
