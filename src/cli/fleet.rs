//! `aegis fleet`.

use std::io::Write;

use serde_json::json;

use super::admin::{self, Row};
use super::incident::Output;
use super::progress::Progress;
use super::{ConfigFile, Failure, count};
use crate::keys::Layout;
use crate::server::{Server, move_in};
use crate::source::Problem;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// List each gateway's log, policy version and health, as the hub sees them
    List {
        /// Also the logs that were sealed and shipped whole
        #[arg(long)]
        all: bool,
        #[command(flatten)]
        output: Output,
    },
    /// Have the hub fetch shipped logs again, and check every record and tile
    Verify {
        /// Left out, all of them
        origin: Option<String>,
        #[command(flatten)]
        output: Output,
    },
    /// Move a stopped gateway's state into the config's empty database
    Move(ConfigFile),
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::List { all, output } => {
            let listing = output.reach.connect()?.get(&format!("/v1/fleet?all={all}"))?;
            let headings = [
                "LOG",
                "NAME",
                "STATE",
                "POLICY",
                "RECORDS",
                "UNSHIPPED",
                "LAST HEARD",
                "PROBLEMS",
            ];
            let cells = |row: &Row| {
                let name =
                    row.text("name") + if row.raw("is_hub") == "true" { " (hub)" } else { "" };
                let fault = (row.raw("fault") != "null")
                    .then(|| format!("{}: {}", row.text("fault"), row.text("detail")));
                let problems =
                    fault.into_iter().chain([row.text("problems")]).filter(|it| !it.is_empty());
                let (policy, problems) = (
                    format!("{:.12}", row.text("policy_version")),
                    Vec::from_iter(problems).join("; "),
                );
                [
                    row.text("origin"),
                    name,
                    row.text("state"),
                    policy,
                    row.text("records"),
                    row.text("unshipped"),
                    row.time("seen"),
                    problems,
                ]
            };
            admin::print(&listing, output.json, (headings, "There are no gateways."), cells, out)
        }
        Command::Verify { origin, output } => {
            let results =
                output.reach.connect()?.job("/v1/fleet/verify", &json!({ "origin": origin }))?;
            let cells = |row: &Row| {
                let result = match (row.text("error"), &*row.text("state")) {
                    (error, _) if !error.is_empty() => format!("FAILED: {error}"),
                    (_, "lost") => {
                        "what is shipped verifies; it ended unsealed, and may have had more".into()
                    }
                    _ => "what is shipped verifies".into(),
                };
                [
                    row.text("origin"),
                    row.text("state"),
                    row.text("records"),
                    row.text("unshipped"),
                    result,
                ]
            };
            admin::print(
                &results,
                output.json,
                (["LOG", "STATE", "RECORDS", "UNSHIPPED", "RESULT"], ""),
                cells,
                out,
            )?;
            match admin::rows(&results)?.iter().filter(|it| it.raw("error") != "null").count() {
                0 => Ok(()),
                failed => {
                    Err(Problem::error(count(failed, "log does not verify", "logs do not verify"))
                        .into())
                }
            }
        }
        Command::Move(file) => {
            let (config, progress) = (file.load()?, Progress::start("moving"));
            let (entries, blobs) = Server::runtime()?.block_on(move_in(&config))?;
            drop(progress);
            writeln!(
                out,
                "Moved {} and {}.",
                count(entries, "entry", "entries"),
                count(blobs, "blob", "blobs")
            )?;
            writeln!(out, "Start the gateway on this folder again, so that it ships its trace.")?;
            let moved = Layout(config.data_dir).moved();
            Ok(writeln!(out, "Then delete {}: no erasure reaches it.", moved.display())?)
        }
    }
}
