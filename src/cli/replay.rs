//! `aegis incident replay`.

use std::io::Write;
use std::path::Path;

use serde_json::json;

use super::admin::{self, Row};
use super::incident::{Applying, Output, with};
use super::policy::Past;
use super::{Failure, plan};
use crate::policy::Written;

const DECISIONS: [&str; 5] = ["since", "until", "agent", "action", "policy"];

#[derive(clap::Args)]
pub(super) struct Arguments {
    #[command(flatten)]
    past: Past,
    /// Decide by a kept policy version, by `current`, or by a folder of policies; left out, by the version of each call's time
    #[arg(long, value_name = "VERSION|DIR")]
    policy: Option<String>,
    /// Instead, apply again the writes that restoring this snapshot took away
    #[arg(long, value_name = "SNAPSHOT", conflicts_with_all = DECISIONS)]
    writes_since: Option<String>,
    /// Leave out what followed from these records, as well as what is contained or was rolled back
    #[arg(long, value_name = "SEQ", value_delimiter = ',', requires = "writes_since")]
    without: Vec<String>,
    #[command(flatten)]
    applying: Applying,
    #[command(flatten)]
    output: Output,
}

pub(super) fn run(arguments: &Arguments, out: &mut dyn Write) -> Result<(), Failure> {
    let Arguments { past, policy, writes_since, without, applying, output } = arguments;
    if let Some(snapshot) = writes_since {
        let body = json!({ "snapshot": snapshot, "without": without, "apply": applying.apply, "comment": applying.comment });
        return plan::show(
            &output.reach.connect()?.job("/v1/snapshots/replay", &body)?,
            output,
            out,
        );
    } else if applying.apply || applying.comment.is_some() {
        return Err(super::usage(
            "deciding again changes nothing; --apply and --comment go with --writes-since",
        ));
    }
    let policy = match policy {
        Some(folder) if Path::new(folder).is_dir() => {
            Some(json!({ "written": Written::in_folder(Path::new(folder))? }))
        }
        version => version.as_ref().map(|version| json!({ "version": version })),
    };
    let body = with(past, "policy", policy);
    output.show(&output.reach.connect()?.job("/v1/policy/backtest", &body)?, out, |replayed, out| {
        let cells = |row: &Row| [row.text("seq"), row.time("time"), row.text("agent_id"), row.text("action"), row.text("was"), row.text("now"), row.text("reason")];
        let headings = ["RECORD", "TIME", "AGENT", "ACTION", "WAS", "NOW", "REASON"];
        admin::print(replayed.raw("differences").as_bytes(), false, (headings, "No decision that could be made again differs."), cells, out)?;
        let [same, different, other] = ["same", "different", "not_by_policy"].map(|name| replayed.text(name));
        writeln!(out, "{same} the same, {different} different; {other} had been refused by something other than a policy.")?;
        let undecided: std::collections::BTreeMap<String, serde_json::Value> = serde_json::from_str(replayed.raw("undecided")).unwrap_or_default();
        for (why, tally) in undecided {
            let [count, first] = ["count", "first"].map(|name| tally.get(name).map(ToString::to_string).unwrap_or_default());
            writeln!(out, "{count} could not be decided, such as record {first}: {}.", admin::printable(&why))?;
        }
        Ok(())
    })
}
