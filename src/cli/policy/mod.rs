//! `aegis policy`. What is not about past calls needs no data folder, no secrets and no network.

mod backtest;
mod bundle;
mod document;
mod draft;
mod explain;
mod fuzz;
mod report;
mod test;

use std::io::Write;
use std::path::PathBuf;

use super::{ConfigFile, Failure, count, pull, usage};
use crate::clock::moment_as_given;
use crate::config::Config;
use crate::policy::{PolicySet, schema_text};
use crate::rollout::Offline;

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Validate the config and every policy, as a reload would
    Check {
        #[command(flatten)]
        config: ConfigFile,
        #[command(flatten)]
        folder: Folder,
    },
    /// Run the cases in the *.test.toml files beside the policies
    Test(test::Arguments),
    /// Show why a recorded call got its decision, or what a typed-in one would get
    Explain(Box<explain::Arguments>),
    /// Count what would have been blocked, by rule, agent and tool
    Report(report::Arguments),
    /// List the past decisions that other policies would change
    Backtest(backtest::Arguments),
    /// Write tool declarations and permits for the calls that were seen
    Draft(draft::Arguments),
    /// Try seeded variations of calls, and list those that the rules let through
    Fuzz(fuzz::Arguments),
    /// Check, test and sign the policies as one file, for gateways to fetch
    Bundle(bundle::Arguments),
    /// Print the public half of a key that signs bundles, and make the key if it is not there
    Key {
        #[arg(value_name = "FILE")]
        file: PathBuf,
    },
    /// Print the Cedar schema that the config amounts to
    Schema(ConfigFile),
    /// Pin the MCP servers' tool definitions in the policy folder's tools.lock.json
    Pull(pull::Arguments),
}

#[derive(clap::Args)]
pub(super) struct Folder {
    /// Take this folder's policies in place of the config's
    #[arg(long, value_name = "DIR")]
    policies: Option<PathBuf>,
}

#[derive(clap::Args, serde::Serialize)]
pub(super) struct Past {
    /// Only the calls from this time: 2026-01-31T09:00:00Z, or an age such as 7d
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    since: Option<String>,
    /// Only those before this time
    #[arg(long, value_name = "TIME", value_parser = moment_as_given)]
    until: Option<String>,
    /// Only this agent's
    #[arg(long, value_name = "NAME")]
    agent: Option<String>,
    /// Only those of this action, such as pay.refund, pay.* or write
    #[arg(long, value_name = "NAME")]
    action: Option<String>,
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Pull(arguments) => pull::run(arguments, out),
        Command::Schema(file) => Ok(write!(out, "{}", schema_text(&file.load()?.pinned()?))?),
        Command::Check { config, folder } => {
            let set = PolicySet::load(&folder.config(config)?).map_err(Failure::Problems)?;
            super::report(set.warnings());
            Ok(writeln!(
                out,
                "ok: {}, version {}",
                count(set.len(), "policy", "policies"),
                set.version()
            )?)
        }
        Command::Bundle(arguments) => bundle::run(arguments, out),
        Command::Key { file } => bundle::key(file, out),
        Command::Test(arguments) => test::run(arguments, out),
        Command::Explain(arguments) => explain::run(arguments, out),
        Command::Report(arguments) => report::run(arguments, out),
        Command::Backtest(arguments) => backtest::run(arguments, out),
        Command::Draft(arguments) => draft::run(arguments, out),
        Command::Fuzz(arguments) => fuzz::run(arguments, out),
    }
}

impl Folder {
    fn config(&self, file: &ConfigFile) -> Result<Config, Failure> {
        match &self.policies {
            Some(folder) if !folder.is_dir() => {
                Err(usage(format!("{} is not a folder", folder.display())))
            }
            Some(folder) => Ok(Config { policies: folder.clone(), ..file.load()? }),
            None => file.load(),
        }
    }

    fn load(&self, file: &ConfigFile) -> Result<Offline, Failure> {
        Offline::load(self.config(file)?).map_err(Failure::Problems)
    }
}
