//! `aegis erase`, and `aegis trace find`: the two commands that are given content.

use std::io::Write;

use serde::Serialize;
use serde_json::json;

use super::admin::Row;
use super::incident::{Applying, Output, with};
use super::{Failure, listing, plan, usage};
use crate::source::{Problem, decode};

const MAX_SHOWN: usize = 20;

#[derive(clap::Args, Serialize)]
#[command(group(clap::ArgGroup::new("what").required(true).args(["value", "user", "key", "item"])))]
pub(super) struct Arguments {
    /// Everything that has this text in it; `-` reads it from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    value: Option<String>,
    /// Everything that this end user owns, or that was written or sent for them
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Every item that has this key or id
    #[arg(long)]
    key: Option<String>,
    /// With --key, only in this namespace or store
    #[arg(long, value_name = "NAME", requires = "key")]
    namespace: Option<String>,
    /// One item, as NAMESPACE/MEMORY_KEY
    #[arg(long, value_name = "REF")]
    item: Option<String>,
    #[command(flatten)]
    #[serde(flatten)]
    applying: Applying,
    #[command(flatten)]
    #[serde(skip)]
    output: Output,
}

#[derive(clap::Args)]
pub(super) struct Find {
    /// An address, a reply's id, or a memory's key or text; `-` reads it from standard input
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    value: String,
    /// How many of the newest to print
    #[arg(long, default_value = "100")]
    limit: usize,
    #[command(flatten)]
    output: Output,
}

pub(super) fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    let body = with(arguments, "value", arguments.value.as_deref().map(typed).transpose()?);
    let receipt = arguments.output.reach.connect()?.job("/v1/erase", &body)?;
    arguments.output.show(&receipt, out, tell)?;
    let failed = Row::of(&receipt)?.lines("failed");
    let problems: Vec<_> = failed
        .lines()
        .map(|what| {
            Problem::error(format!("it may still be in {what}"))
                .help("it is safe to run this again")
        })
        .collect();
    if problems.is_empty() { Ok(()) } else { Err(Failure::Problems(problems)) }
}

fn tell(receipt: &Row, out: &mut dyn Write) -> Result<(), Failure> {
    let (items, is_applied) = (receipt.lines("items"), receipt.raw("applied") == "true");
    items.lines().take(MAX_SHOWN).try_for_each(|item| writeln!(out, "{item}"))?;
    items
        .lines()
        .nth(MAX_SHOWN)
        .map_or(Ok(()), |_| writeln!(out, "... and more; --json has the first 1,000"))?;
    let counts: std::collections::BTreeMap<String, u64> =
        serde_json::from_str(receipt.raw("erased")).unwrap_or_default();
    let counts: Vec<_> =
        counts.iter().map(|(what, count)| format!("{}: {count}", what.replace('_', " "))).collect();
    let counts =
        if counts.is_empty() { "nothing, since it is nowhere".into() } else { counts.join(", ") };
    writeln!(
        out,
        "{} {counts}.\nWhat remains:",
        if is_applied { "Erased" } else { "This would erase" }
    )?;
    receipt.lines("remains").lines().try_for_each(|what| writeln!(out, "- {what}"))?;
    Ok(match is_applied {
        true => writeln!(out, "The signed receipt is record {}.", receipt.text("receipt")),
        false => writeln!(out, "{} It cannot be undone.", plan::PREVIEW),
    }?)
}

pub(super) fn find(
    Find { value, limit, output }: &Find,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let found = Row::of(
        &output
            .reach
            .connect()?
            .post("/v1/trace/find", &json!({ "value": typed(value)?, "limit": limit }))?,
    )?;
    let records: Vec<String> = serde_json::from_str(found.raw("records")).unwrap_or_default();
    for record in &records {
        writeln!(
            out,
            "{}",
            if output.json {
                record.clone()
            } else {
                listing::line(&serde_json::from_str(record).unwrap_or_default())
            }
        )?;
    }
    let note = match found.raw("total") {
        "0" => "no record is known by that value".into(),
        total if total == records.len().to_string() => return Ok(()),
        total => format!("these are the newest {} of {total}; --limit shows more", records.len()),
    };
    Ok(writeln!(std::io::stderr(), "note: {note}")?)
}

/// A command line is seen by other processes, and kept in a shell's history.
fn typed(value: &str) -> Result<String, Failure> {
    let mut bytes = Vec::new();
    match value {
        "-" => std::io::copy(&mut std::io::stdin(), &mut bytes)
            .and_then(|_| decode(&bytes))
            .map_err(|error| usage(format!("cannot read the value: {error}"))),
        value => Ok(value.to_owned()),
    }
}
