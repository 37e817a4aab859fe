//! The commands: their arguments, their printing and their exit codes.

mod admin;
mod approvals;
mod control;
mod demo;
mod doctor;
mod erase;
mod examples;
mod fleet;
mod import;
mod incident;
mod init;
mod listing;
mod mcp;
mod memory;
mod plan;
mod policy;
mod progress;
mod pull;
mod replay;
mod scan;
mod serve;
mod snapshot;
mod storage;
mod token;
mod trace;

use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, FromArgMatches, Parser, Subcommand};

use crate::config::Config;
use crate::source::Problem;
use crate::trace::Fault;

/// A sidecar policy gateway for the tool calls and memory of AI agents
#[derive(Parser)]
#[command(name = "aegis", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Take a tour on a real gateway; it needs nothing else
    Demo(demo::Arguments),
    /// Write a starter folder that `aegis serve` runs as it stands
    Init(init::Arguments),
    /// Run the gateway
    Serve(serve::Arguments),
    /// Run a fleet's hub: the console and the admin API over all of its gateways
    Hub(ConfigFile),
    /// See and check a fleet's logs, or start a fleet from this gateway's state
    #[command(subcommand)]
    Fleet(fleet::Command),
    /// Speak MCP on stdio for a desktop client, starting the gateway if none runs
    Mcp(mcp::Arguments),
    /// Find personal data and secrets in a file
    Scan(scan::Arguments),
    /// Check, test, explain and try out policies
    #[command(subcommand)]
    Policy(policy::Command),
    /// Read, verify and export the signed record
    #[command(subcommand)]
    Trace(trace::Command),
    /// See and decide the calls that wait for a person
    #[command(subcommand)]
    Approvals(approvals::Command),
    /// Show what is used of each limit
    Budget(control::Listing),
    /// Stop an agent, a session or a tool at once, until it is resumed
    Suspend(control::Suspend),
    /// Let what was suspended go on
    Resume(control::Switch),
    /// Issue and revoke short-lived tokens for agents
    #[command(subcommand)]
    Token(token::Command),
    /// See where memory items came from, confirm them, and adopt a store
    #[command(subcommand)]
    Memory(memory::Command),
    /// Show or reset what a session has been exposed to
    #[command(subcommand)]
    Session(control::Session),
    /// Let gateways trust each other's call chains
    #[command(subcommand)]
    Chain(control::Chain),
    /// Find the cause of a bad call, see what followed, and undo it
    #[command(subcommand)]
    Incident(incident::Command),
    /// Take, compare and restore snapshots of a namespace
    #[command(subcommand)]
    Snapshot(snapshot::Command),
    /// Take a value, an end user or an item out of everything, for good
    Erase(erase::Arguments),
    /// Write the whole node to one file, while it runs
    Backup(storage::Backup),
    /// Make the config's data folder from a backup
    Restore(storage::Restore),
    /// Apply every retention and compact the journal now; the gateway also does that by itself
    Compact(storage::Compact),
    /// Rotate the node's keys, or change what wraps them
    #[command(subcommand)]
    Keys(storage::Keys),
    /// Check the config, keys, disk, upstreams and collector, and say how to fix what is wrong
    Doctor(doctor::Arguments),
    /// Print a script that completes these commands in a shell
    Completions {
        #[arg(ignore_case = true)]
        shell: clap_complete::Shell,
    },
}

#[derive(Args)]
struct ConfigFile {
    /// The config file
    #[arg(long, short, value_name = "FILE", env = "AEGIS_CONFIG", default_value = "aegis.toml")]
    config: PathBuf,
}

impl ConfigFile {
    fn load(&self) -> Result<Config, Failure> {
        Config::load(&self.config).map_err(|problem| match self.config.is_file() {
            true => problem.into(),
            false => Failure::Usage(problem),
        })
    }
}

/// Why a command did not succeed.
#[derive(Debug)]
enum Failure {
    /// What was checked is wrong, or the work could not be done.
    Problems(Vec<Problem>),
    /// The command was called wrongly.
    Usage(Problem),
    Output(io::Error),
}

impl From<Problem> for Failure {
    fn from(problem: Problem) -> Self {
        Self::Problems(vec![problem])
    }
}

impl From<Fault> for Failure {
    fn from(fault: Fault) -> Self {
        Problem::error(fault.to_string()).into()
    }
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Output(error)
    }
}

/// Runs the command in the process's arguments.
pub fn run() -> ExitCode {
    let out = &mut io::BufWriter::new(io::stdout());
    let given = Cli::from_arg_matches(&examples::add(Cli::command(), "").get_matches());
    let result = dispatch(given.unwrap_or_else(|error| error.exit()).command, out);
    let flushed = out.flush().map_err(Failure::from);
    let (problems, code) = match result.and(flushed) {
        Ok(()) => return ExitCode::SUCCESS,
        // `aegis trace list | head` is no failure.
        Err(Failure::Output(error)) if error.kind() == io::ErrorKind::BrokenPipe => {
            return ExitCode::SUCCESS;
        }
        Err(Failure::Output(error)) => {
            (vec![Problem::error(format!("cannot write the output: {error}"))], 1)
        }
        Err(Failure::Problems(problems)) => (problems, 1),
        Err(Failure::Usage(problem)) => (vec![problem], 2),
    };
    report(&problems);
    ExitCode::from(code)
}

fn dispatch(command: Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::Demo(arguments) => demo::run(&arguments, out),
        Command::Init(arguments) => init::run(&arguments, out),
        Command::Serve(arguments) => serve::run(&arguments),
        Command::Hub(file) => serve::hub(&file),
        Command::Fleet(command) => fleet::run(&command, out),
        Command::Mcp(arguments) => mcp::run(&arguments),
        Command::Scan(arguments) => scan::run(&arguments, out),
        Command::Policy(command) => policy::run(&command, out),
        Command::Trace(command) => trace::run(&command, out),
        Command::Approvals(command) => approvals::run(&command, out),
        Command::Budget(listing) => control::budget(&listing, out),
        Command::Suspend(arguments) => control::suspend(&arguments, out),
        Command::Resume(switch) => control::resume(&switch, out),
        Command::Token(command) => token::run(&command, out),
        Command::Memory(command) => memory::run(&command, out),
        Command::Session(command) => control::session(&command, out),
        Command::Chain(command) => control::chain(&command, out),
        Command::Incident(command) => incident::run(&command, out),
        Command::Snapshot(command) => snapshot::run(&command, out),
        Command::Erase(arguments) => erase::run(&arguments, out),
        Command::Backup(arguments) => storage::backup(&arguments, out),
        Command::Restore(arguments) => storage::restore(&arguments, out),
        Command::Compact(arguments) => storage::compact(&arguments, out),
        Command::Keys(command) => storage::keys(&command, out),
        Command::Doctor(arguments) => doctor::run(&arguments, out),
        Command::Completions { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "aegis", &mut script);
            Ok(out.write_all(&script)?)
        }
    }
}

fn usage(message: impl ToString) -> Failure {
    Failure::Usage(Problem::error(message.to_string()))
}

fn report(problems: &[Problem]) {
    for problem in problems {
        let _ = writeln!(io::stderr(), "{}", problem.render());
    }
}

/// `1 policy` or `2 policies`.
fn count(number: impl TryInto<u64>, one: &str, many: &str) -> String {
    let number = number.try_into().unwrap_or(u64::MAX);
    format!("{number} {}", if number == 1 { one } else { many })
}
