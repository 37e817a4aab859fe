//! `aegis policy fuzz`.

use std::io::{self, Write};

use super::Folder;
use super::document::{Document, Style, list};
use crate::cli::Failure;
use crate::cli::admin::{self, Reach};
use crate::cli::progress::Progress;
use crate::incident::{counted, grouped};
use crate::rollout::{Fuzzed, Fuzzing, Sort};
use crate::source::Problem;

#[derive(clap::Args)]
#[command(mut_arg("policies", |it| it.conflicts_with("server")))]
pub(in crate::cli) struct Arguments {
    #[command(flatten)]
    fuzzing: Fuzzing,
    /// Exit with 1 if any of these sorts passes
    #[arg(long, value_enum, value_name = "SORT", value_delimiter = ',')]
    fail_on: Vec<Sort>,
    #[command(flatten)]
    folder: Folder,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    reach: Reach,
}

pub(super) fn run(
    Arguments { fuzzing, fail_on, folder, style, reach }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let fuzzed = if reach.server.is_some() {
        admin::parse(&reach.connect()?.job("/v1/policy/fuzz", fuzzing)?)?
    } else {
        let (offline, progress) = (folder.load(&reach.config)?, Progress::start("fuzzing"));
        let tell = |done, total| {
            progress.tell("tools", done as u64, total as u64);
            true
        };
        fuzzing.run(offline.bench(), &tell).map_err(Failure::Problems)?
    };
    style.print(&fuzzed, out, write)?;
    match fuzzed.findings.iter().any(|it| fail_on.contains(&it.sort)) {
        true => Err(Problem::error("the rules let through what --fail-on names").into()),
        false => Ok(()),
    }
}

fn write(fuzzed: &Fuzzed, page: &mut Document<'_>) -> io::Result<()> {
    page.title(&format!(
        "Fuzzing the policy version {:.12}, with seed {}",
        fuzzed.policy_version, fuzzed.seed
    ))?;
    page.paragraph(&format!(
        "The rules let {} of {} through.",
        grouped(fuzzed.passed),
        counted(fuzzed.tried, "variation")
    ))?;
    let sorts = [
        (Sort::Escape, "Escapes: stopped or sanitized in plain form, and let through in these"),
        (Sort::Planted, "Personal data and secrets that pass as they are"),
        (Sort::Boundary, "Extreme values that pass"),
        (Sort::Shape, "Missing or mistyped fields that pass"),
    ];
    for (sort, heading) in sorts {
        let rows = fuzzed.findings.iter().filter(|it| it.sort == sort).map(|it| {
            let (field, more) = (
                if it.field.is_empty() { "(the value)" } else { &it.field },
                it.variations.len().saturating_sub(6),
            );
            let some = it
                .variations
                .iter()
                .take(6)
                .cloned()
                .chain((more > 0).then(|| format!("and {more} more")));
            let cut = if it.example.chars().count() > 70 { "…" } else { "" };
            [
                it.agent_id.to_string(),
                it.target.clone(),
                field.into(),
                format!("{:.70}{cut}", it.example),
                list(some),
            ]
        });
        let rows: Vec<_> = rows.collect();
        if !rows.is_empty() {
            page.heading(heading)?;
            page.table(["Agent", "Tool", "Field", "Example", "Variations"], rows.into_iter())?;
        }
    }
    if !fuzzed.always_stopped.is_empty() {
        page.heading("No call was found that passes; add a test case with one, and it is varied")?;
        page.table(["Agent and tool"], fuzzed.always_stopped.iter().map(|it| [it.clone()]))?;
    }
    Ok(())
}
