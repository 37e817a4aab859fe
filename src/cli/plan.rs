//! Printing what a rollback, a restore or a replay did to each item, or would.

use std::io::Write;

use super::Failure;
use super::admin::{self, Row};
use super::incident::Output;
use crate::source::Problem;

pub(super) const PREVIEW: &str = "Nothing was changed; --apply does it.";
/// Of the items that need no person. `--json` has them all.
const MAX_SHOWN: usize = 20;

pub(super) fn show(plan: &[u8], output: &Output, out: &mut dyn Write) -> Result<(), Failure> {
    output.show(plan, out, tell)?;
    match Row::of(Row::of(plan)?.raw("totals").as_bytes())? {
        totals if totals.raw("failed") == "0" => Ok(()),
        totals => Err(Problem::error(format!(
            "{} could not be restored",
            totals.counted("failed", "item")
        ))
        .help("it is safe to run this again")
        .into()),
    }
}

fn tell(plan: &Row, out: &mut dyn Write) -> Result<(), Failure> {
    let (items, totals) =
        (admin::rows(plan.raw("items").as_bytes())?, Row::of(plan.raw("totals").as_bytes())?);
    let mut changed: Vec<_> = items.iter().filter(|it| it.text("change") != "unchanged").collect();
    changed.sort_by_cached_key(|it| it.text("change"));
    let (plain, notable): (Vec<&Row>, Vec<_>) =
        changed.into_iter().partition(|it| it.raw("why") == "null");
    for (some, most) in [(&plain, MAX_SHOWN), (&notable, MAX_SHOWN * 10)] {
        for item in some.iter().take(most) {
            let to = Some(item.text("to"))
                .filter(|it| !it.is_empty())
                .map(|number| format!("to version {number}"));
            let line = format!(
                "{:10}{}  {}",
                item.text("change").replace('_', " "),
                item.text("ref"),
                to.unwrap_or_else(|| item.text("why"))
            );
            writeln!(out, "{}", line.trim_end())?;
        }
        if some.len() > most {
            writeln!(out, "... and {} more; --json has them all", some.len() - most)?;
        }
    }
    let counts = ["restored", "deleted", "unchanged", "conflicts", "left_out", "failed"]
        .into_iter()
        .filter(|name| totals.raw(name) != "0");
    let counts: Vec<_> = counts
        .map(|name| {
            format!(
                "{} {}",
                totals.raw(name),
                name.replace("conflicts", "in conflict").replace('_', " ")
            )
        })
        .collect();
    let counts = if counts.is_empty() { "no items".into() } else { counts.join(", ") };
    write!(out, "{}", plan.lines("notes"))?;
    Ok(match plan.raw("applied") {
        "true" => writeln!(out, "Done, as record {}: {counts}.", plan.text("record")),
        _ => writeln!(out, "It would be: {counts}.\n{PREVIEW}"),
    }?)
}
