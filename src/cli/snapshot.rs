//! `aegis snapshot`.

use std::io::Write;

use serde_json::json;

use super::admin::{self, Reach, Row};
use super::incident::{Applying, Output, with};
use super::{Failure, plan};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Note the version that each item of a namespace is at, and put the hash of that in the trace
    Create {
        /// A native namespace, or a store's upstream
        namespace: String,
        /// Left out, it is named for its namespace and its time
        name: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// List the snapshots, the oldest first
    List(Output),
    /// List the items that differ between two snapshots, or between one and the present
    Diff {
        from: String,
        to: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Give every item the content that it had, as new versions
    Restore {
        snapshot: String,
        #[command(flatten)]
        applying: Applying,
        #[command(flatten)]
        output: Output,
    },
    /// Delete a snapshot; no item changes
    Delete {
        snapshot: String,
        #[command(flatten)]
        reach: Reach,
    },
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Create { namespace, name, output } => {
            let taken = output
                .reach
                .connect()?
                .post("/v1/snapshots", &json!({ "namespace": namespace, "name": name }))?;
            output.show(&taken, out, |it, out| {
                Ok(writeln!(
                    out,
                    "{} has {}; its hash is in record {}",
                    it.text("snapshot"),
                    it.counted("items", "item"),
                    it.text("record")
                )?)
            })
        }
        Command::List(output) => {
            let cells = |row: &Row| {
                [
                    row.text("snapshot"),
                    row.text("namespace"),
                    row.time("taken"),
                    row.text("items"),
                    row.text("record"),
                ]
            };
            let table =
                (["NAME", "NAMESPACE", "TAKEN", "ITEMS", "RECORD"], "There are no snapshots.");
            admin::print(
                &output.reach.connect()?.get("/v1/snapshots")?,
                output.json,
                table,
                cells,
                out,
            )
        }
        Command::Diff { from, to, output } => {
            let differences = output
                .reach
                .connect()?
                .post("/v1/snapshots/diff", &json!({ "from": from, "to": to }))?;
            let cells = |row: &Row| ["change", "ref", "from", "to"].map(|name| row.text(name));
            admin::print(
                &differences,
                output.json,
                (["CHANGE", "ITEM", "FROM", "TO"], "Nothing differs."),
                cells,
                out,
            )
        }
        Command::Restore { snapshot, applying, output } => plan::show(
            &output
                .reach
                .connect()?
                .job("/v1/snapshots/restore", &with(applying, "snapshot", snapshot))?,
            output,
            out,
        ),
        Command::Delete { snapshot, reach } => {
            let deleted = Row::of(
                &reach.connect()?.post("/v1/snapshots/delete", &json!({ "snapshot": snapshot }))?,
            )?;
            Ok(writeln!(out, "{} is deleted", deleted.text("snapshot"))?)
        }
    }
}
