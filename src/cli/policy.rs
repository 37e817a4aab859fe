//! `aegis policy`. `check` and `schema` need no data folder, no secrets and no network.

use std::io::Write;

use super::{ConfigFile, Failure, count, pull, report};
use crate::policy::{PolicySet, schema_text};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Validate the config and every policy, as a reload would
    Check(ConfigFile),
    /// Print the Cedar schema that the config amounts to
    Schema(ConfigFile),
    /// Pin the MCP servers' tool definitions in the policy folder's tools.lock.json
    Pull(pull::Arguments),
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Pull(arguments) => pull::run(arguments, out)?,
        Command::Schema(file) => write!(out, "{}", schema_text(&file.load()?.pinned()?))?,
        Command::Check(file) => {
            let set = PolicySet::load(&file.load()?).map_err(Failure::Problems)?;
            report(set.warnings());
            let policies = count(set.len(), "policy", "policies");
            writeln!(out, "ok: {policies}, version {}", set.version())?;
        }
    }
    Ok(())
}
