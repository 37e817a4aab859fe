//! `aegis trace`. These only read the data folder, so they work the same whether or not a gateway
//! runs. With `--server`, some ask a gateway elsewhere.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::admin::Reach;
use super::progress::Progress;
use super::{ConfigFile, Failure, count, listing, usage};
use crate::call::percent_encode;
use crate::config::Config;
use crate::incident::verify_report;
use crate::keys::{Keys, Layout};
use crate::source::{Problem, read_text};
use crate::trace::{self, Checkpoint, Handover, Proof, Stored, Verifier, signers};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print records, oldest first
    List(listing::Arguments),
    /// Print the records of the calls that had a value
    Find(super::erase::Find),
    /// Check every record, an export, a proof or a report
    Verify(Verify),
    /// Print the public key that checks this trace, as a C2SP verifier key
    Key(Reach),
    /// Print the newest signed checkpoint, to keep somewhere else
    Checkpoint(Reach),
    /// Print the proof that a record is in the trace
    Prove {
        /// The record: SEQ or ORIGIN:SEQ
        #[arg(value_name = "SEQ", required_unless_present = "checkpoint")]
        record: Option<String>,
        /// Prove instead that the trace extends this earlier checkpoint
        #[arg(long, value_name = "FILE", conflicts_with_all = ["record", "server"])]
        checkpoint: Option<PathBuf>,
        #[command(flatten)]
        reach: Reach,
    },
    /// Write the trace to a new folder as C2SP tlog-tiles
    Export {
        #[arg(value_name = "DIR")]
        folder: PathBuf,
        #[command(flatten)]
        config: ConfigFile,
    },
}

#[derive(clap::Args)]
pub(super) struct Verify {
    /// An export, or a copy of a data or trace folder; left out, the config's own trace
    #[arg(value_name = "DIR")]
    folder: Option<PathBuf>,
    /// The verifier key, or a file that holds it; left out, the key of the config's node
    #[arg(long)]
    key: Option<String>,
    /// A checkpoint saved earlier, which the trace must extend
    #[arg(long, value_name = "FILE")]
    checkpoint: Option<PathBuf>,
    /// Check only this output of `aegis trace prove`, against --record or --checkpoint
    #[arg(long, value_name = "FILE", conflicts_with = "folder")]
    proof: Option<PathBuf>,
    /// A file that holds one line of `aegis trace list --json`
    #[arg(long, value_name = "FILE", requires = "proof", conflicts_with = "checkpoint")]
    record: Option<PathBuf>,
    /// Check only this output of `aegis incident report`, in HTML or JSON
    #[arg(long, value_name = "FILE", conflicts_with_all = ["folder", "proof", "checkpoint"])]
    report: Option<PathBuf>,
    #[command(flatten)]
    config: ConfigFile,
}

pub(super) fn run(command: &Command, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Command::List(arguments) if arguments.reach.server.is_some() => {
            listing::remote(arguments, out)?
        }
        Command::List(arguments) => {
            listing::run(arguments, &open(&arguments.reach.config)?.0, out)?
        }
        Command::Key(reach @ Reach { server: Some(_), .. }) => {
            out.write_all(&reach.connect()?.get("/v1/trace/key")?)?
        }
        Command::Checkpoint(reach @ Reach { server: Some(_), .. }) => {
            out.write_all(&reach.connect()?.get("/v1/trace/checkpoint")?)?;
        }
        Command::Prove {
            record: Some(record),
            reach: reach @ Reach { server: Some(_), .. },
            ..
        } => {
            let admin = reach.connect()?;
            out.write_all(
                &admin.get(&format!("/v1/trace/proof/{}", percent_encode(record.trim())))?,
            )?;
        }
        Command::Find(arguments) => super::erase::find(arguments, out)?,
        Command::Verify(arguments) => writeln!(out, "ok: {}", arguments.run()?)?,
        Command::Key(Reach { config, .. }) => writeln!(out, "{}", open_with_key(config)?.1)?,
        Command::Checkpoint(Reach { config, .. }) => {
            let (stored, verifier) = open_with_key(config)?;
            let mut walk = stored.walk_newest()?;
            while walk.advance()? {}
            write!(out, "{}", walk.publish(&verifier)?)?;
        }
        Command::Prove { record, checkpoint, reach: Reach { config, .. } } => {
            let (stored, verifier) = open_with_key(config)?;
            let proof = match checkpoint {
                Some(file) => Proof::consistency(
                    &stored,
                    &verifier,
                    &saved_checkpoint(file, &verifier, stored.handovers())?,
                )?,
                None => Proof::inclusion(
                    &stored,
                    &verifier,
                    stored.seq_of(record.as_deref().unwrap_or_default()).map_err(usage)?,
                )?,
            };
            write!(out, "{proof}")?;
        }
        Command::Export { folder, config } => {
            let (stored, verifier) = open_with_key(config)?;
            if folder.read_dir().is_ok_and(|mut entries| entries.next().is_some()) {
                return Err(usage(format!(
                    "{} is not empty; export to a new folder",
                    folder.display()
                )));
            }
            let _progress = Progress::start("exporting");
            let records = count(trace::export(&stored, &verifier, folder)?, "record", "records");
            writeln!(out, "exported {records} to {}\nverifier key: {verifier}", folder.display())?;
        }
    }
    Ok(())
}

impl Verify {
    /// Gives what was shown to hold.
    fn run(&self) -> Result<String, Failure> {
        let _progress = Progress::start("verifying");
        let verifier = match &self.key {
            Some(key) if Path::new(key).is_file() => {
                read(Path::new(key))?.parse().map_err(usage)?
            }
            Some(key) => key.parse().map_err(usage)?,
            None if self.config.config.is_file()
                || (self.folder.is_none() && self.proof.is_none() && self.report.is_none()) =>
            {
                open_with_key(&self.config)?.1
            }
            None => {
                return Err(usage(
                    "give the verifier key with --key, or the node's config with --config",
                ));
            }
        };
        if let Some(file) =
            self.report.as_ref().or(self.folder.as_ref().filter(|it| it.is_file() && is_report(it)))
        {
            let own = self.key.is_none().then(|| open(&self.config)).transpose()?;
            let keys =
                signers(own.as_ref().map_or(&[][..], |(stored, _)| stored.handovers()), &verifier)?;
            let proved = verify_report(&read(file)?, &keys).map_err(|why| {
                Problem::error(format!("{} does not verify: {why}", file.display()))
            })?;
            return Ok(format!(
                "this report is as the gateway wrote it, and proves {}",
                count(proved, "record", "records")
            ));
        }
        let stored = match &self.folder {
            // The keys that a proof is checked with are known only where the trace is.
            _ if self.proof.is_some() => {
                self.key.is_none().then(|| open(&self.config).map(|it| it.0)).transpose()?
            }
            Some(folder) if !folder.is_dir() => {
                return Err(usage(format!("{} is not a folder", folder.display())));
            }
            Some(folder)
                if ["checkpoint", "tile"].iter().any(|name| folder.join(name).exists()) =>
            {
                None
            }
            Some(data) if data.join("trace").is_dir() => {
                Some(Stored::open(Layout(data.clone()).trace())?)
            }
            Some(trace) => Some(Stored::open(Layout::trace_at(trace.clone()))?),
            None => Some(open(&self.config)?.0),
        };
        let handovers = stored.as_ref().map_or(&[][..], Stored::handovers);
        let earlier = self
            .checkpoint
            .as_ref()
            .map(|file| saved_checkpoint(file, &verifier, handovers))
            .transpose()?;
        let (checkpoint, torn) = match (&self.proof, &stored) {
            (Some(file), _) => {
                return self.check_proof(file, &signers(handovers, &verifier)?, earlier.as_ref());
            }
            (None, Some(stored)) => stored
                .verify(&verifier, earlier.as_ref())
                .map(|walk| (walk.checkpoint().clone(), walk.torn()))?,
            (None, None) => (
                trace::verify_export(
                    &self.folder.clone().unwrap_or_default(),
                    &verifier,
                    earlier.as_ref(),
                )?,
                0,
            ),
        };
        let note = self.folder.as_ref().and_then(|it| read_text(&it.join("checkpoint")).ok());
        let exported = note.as_deref().and_then(|it| it.lines().next()).unwrap_or(&verifier.origin);
        let mut summary = format!(
            "{} of {}, whole and signed",
            count(checkpoint.size, "record", "records"),
            stored.as_ref().map_or(exported.trim(), Stored::origin)
        );
        if let Some(first) = stored.as_ref().map(Stored::first).filter(|first| *first > 0) {
            summary += &format!("; the first {first} have been pruned");
        }
        if let Some(earlier) = earlier {
            summary += &format!("; the saved checkpoint covers the first {}", earlier.size);
        }
        if torn > 0 {
            let torn = count(torn, "byte", "bytes");
            summary +=
                &format!("; {torn} of an unfinished write at the end, which nothing relies on");
        }
        Ok(summary)
    }

    fn check_proof(
        &self,
        file: &Path,
        signers: &[Verifier],
        earlier: Option<&Checkpoint>,
    ) -> Result<String, Failure> {
        let not_one = || Problem::error(format!("{} is not a proof", file.display()));
        let proof = Proof::parse(&read(file)?).ok_or_else(not_one)?;
        let beside = signers.last().and_then(|it| it.for_origin(proof.origin()));
        let verifier = signers
            .iter()
            .chain(&beside)
            .find(|it| proof.is_signed_by(it))
            .or(signers.last())
            .ok_or_else(not_one)?;
        match (&self.record, earlier) {
            (Some(record), _) => {
                let seq = proof.check_record(verifier, read(record)?.trim().as_bytes())?;
                Ok(format!("this is record {seq} of {}", verifier.origin))
            }
            (None, Some(earlier)) => {
                let size = proof.check_extends(verifier, earlier)?.size;
                Ok(format!("the checkpoint at {size} extends the one at {}", earlier.size))
            }
            (None, None) => Err(usage("--proof needs --record or --checkpoint")),
        }
    }
}

fn open(config: &ConfigFile) -> Result<(Stored, Config), Failure> {
    let config = config.load()?;
    let layout = Layout(config.data_dir.clone());
    if !layout.0.exists() {
        let problem = Problem::error(format!("there is no trace in {}", layout.0.display()));
        return Err(problem.help("`aegis serve` starts one").into());
    }
    Ok((Stored::open(layout.trace())?, config))
}

fn open_with_key(config: &ConfigFile) -> Result<(Stored, Verifier), Failure> {
    let (stored, config) = open(config)?;
    let master = crate::services::master(&config)?;
    let keys = Keys::load(&Layout(config.data_dir).keys(), master.as_deref())?;
    let verifier = stored.signer(&keys).0;
    Ok((stored, verifier))
}

fn saved_checkpoint(
    file: &Path,
    verifier: &Verifier,
    handovers: &[Handover],
) -> Result<Checkpoint, Failure> {
    let opened = Checkpoint::open(&read(file)?, &signers(handovers, verifier)?);
    Ok(opened.map_err(|error| Problem::error(format!("cannot use {}: {error}", file.display())))?)
}

fn is_report(file: &Path) -> bool {
    file.extension()
        .is_some_and(|it| ["html", "json"].iter().any(|known| it.eq_ignore_ascii_case(known)))
}

fn read(file: &Path) -> Result<String, Failure> {
    read_text(file).map_err(|error| usage(format!("cannot read {}: {error}", file.display())))
}
