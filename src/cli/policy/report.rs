//! `aegis policy report`.

use std::io::{self, Write};

use serde_json::json;

use super::document::{Document, Style, list};
use crate::cli::Failure;
use crate::cli::admin::{self, Reach};
use crate::clock::{moment_as_given, spell};
use crate::incident::{counted, grouped};
use crate::rollout::{Report, Row};

#[derive(clap::Args)]
pub(in crate::cli) struct Arguments {
    /// From this time: 2026-01-31T09:00:00Z, or an age such as 24h; left out, seven days back
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    since: Option<String>,
    /// Before this time
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    until: Option<String>,
    #[command(flatten)]
    style: Style,
    #[command(flatten)]
    reach: Reach,
}

pub(super) fn run(
    Arguments { since, until, style, reach }: &Arguments,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let query = admin::query(&json!({ "since": since, "until": until }));
    Ok(style.print(
        &admin::parse(&reach.connect()?.get(&format!("/v1/policy/report?{query}"))?)?,
        out,
        write,
    )?)
}

fn write(report: &Report, page: &mut Document<'_>) -> io::Result<()> {
    let Report { since, until, totals, .. } = report;
    page.title(&format!(
        "Shadow report, {:.16}Z to {:.16}Z",
        since.to_string(),
        until.to_string()
    ))?;
    let [would, sanitize, blocked] =
        [totals.would_block, totals.would_sanitize, totals.deny + totals.approval_needed]
            .map(grouped);
    page.paragraph(&format!(
        "Of {}, {would} would have been blocked ({}) and {sanitize} sanitized. {blocked} were denied or held.",
        counted(totals.decisions, "decision"),
        share(totals.would_block, totals.decisions)
    ))?;
    report.caveats.iter().try_for_each(|it| page.paragraph(it))?;
    let trend =
        format!("Trend, {} a bar", spell(std::time::Duration::from_secs(report.step_seconds)));
    let cells = |row: &Row| {
        let blocked = row.would_deny + row.would_hold;
        [
            row.name.clone(),
            grouped(row.would_deny),
            grouped(row.would_hold),
            share(blocked, row.decisions),
            bars(&row.trend),
            list(&row.examples),
        ]
    };
    for (name, rows) in
        [("Rule", &report.by_rule), ("Agent", &report.by_agent), ("Tool", &report.by_tool)]
    {
        if !rows.is_empty() {
            page.heading(&format!("By {}", name.to_lowercase()))?;
            page.table(
                [name, "Would deny", "Would hold", "Share", &trend, "Records"],
                rows.iter().map(cells),
            )?;
        }
    }
    for trial in &report.candidates {
        let changed = grouped(trial.changes.iter().map(|it| it.count).sum());
        page.heading(&format!(
            "Candidate {:.12}: {} the same, {changed} different",
            trial.policy_version,
            grouped(trial.same)
        ))?;
        let rows = trial.changes.iter().map(|it| {
            [
                grouped(it.count),
                it.was.name().into(),
                it.now.name().into(),
                list(&it.policy_ids),
                list(&it.examples),
            ]
        });
        if rows.len() > 0 {
            page.table(["Decisions", "In force", "Candidate", "By", "Records"], rows)?;
        }
    }
    if !report.never_fired.is_empty() {
        page.heading("Rules that never fired")?;
        page.table(["Rule"], report.never_fired.iter().map(|id| [id.to_string()]))?;
    }
    match report.by_rule.first().and_then(|it| it.examples.last()) {
        Some(seq) => page.paragraph(&format!("To see why: `aegis policy explain {seq}`")),
        None => Ok(()),
    }
}

fn share(part: u64, whole: u64) -> String {
    format!("{:.1}%", part as f64 * 100.0 / whole.max(1) as f64)
}

/// Only none at all gets the lowest.
fn bars(counts: &[u64]) -> String {
    let most = counts.iter().copied().max().unwrap_or_default().max(1);
    counts
        .iter()
        .filter_map(|count| "▁▂▃▄▅▆▇█".chars().nth((count * 7).div_ceil(most) as usize))
        .collect()
}
