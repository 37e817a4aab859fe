//! `aegis trace`. These only read the data folder, so they work the same whether or not a gateway
//! runs. With `--server`, some ask a gateway elsewhere.

use std::io::Write;
use std::path::{Path, PathBuf};

use super::admin::Reach;
use super::{ConfigFile, Failure, count, listing, usage};
use crate::keys::{Keys, Layout};
use crate::source::{Problem, read_text};
use crate::trace::{self, Checkpoint, Proof, Stored, Verifier};

#[derive(clap::Subcommand)]
pub(super) enum Command {
    /// Print records, oldest first
    List(listing::Arguments),
    /// Check every record and signature, an export, or a proof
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
            let key = String::from_utf8_lossy(&admin.get("/v1/trace/key")?).into_owned();
            let seq = seq(record, key.split('+').next().unwrap_or_default())?;
            out.write_all(&admin.get(&format!("/v1/trace/proof/{seq}"))?)?;
        }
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
                Some(file) => {
                    Proof::consistency(&stored, &verifier, &saved_checkpoint(file, &verifier)?)?
                }
                None => Proof::inclusion(
                    &stored,
                    &verifier,
                    seq(record.as_deref().unwrap_or_default(), &verifier.origin)?,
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
            let records = count(trace::export(&stored, &verifier, folder)?, "record", "records");
            writeln!(out, "exported {records} to {}\nverifier key: {verifier}", folder.display())?;
        }
    }
    Ok(())
}

impl Verify {
    /// Gives what was shown to hold.
    fn run(&self) -> Result<String, Failure> {
        let verifier = match &self.key {
            Some(key) if Path::new(key).is_file() => {
                read(Path::new(key))?.parse().map_err(usage)?
            }
            Some(key) => key.parse().map_err(usage)?,
            None if self.config.config.is_file()
                || (self.folder.is_none() && self.proof.is_none()) =>
            {
                open_with_key(&self.config)?.1
            }
            None => {
                return Err(usage(
                    "give the verifier key with --key, or the node's config with --config",
                ));
            }
        };
        let earlier =
            self.checkpoint.as_ref().map(|file| saved_checkpoint(file, &verifier)).transpose()?;
        if let Some(file) = &self.proof {
            return self.check_proof(file, &verifier, earlier.as_ref());
        }
        let (checkpoint, torn) = match &self.folder {
            Some(folder) if !folder.is_dir() => {
                return Err(usage(format!("{} is not a folder", folder.display())));
            }
            Some(folder)
                if ["checkpoint", "tile"].iter().any(|name| folder.join(name).exists()) =>
            {
                (trace::verify_export(folder, &verifier, earlier.as_ref())?, 0)
            }
            folder => {
                let stored = match folder {
                    Some(data) if data.join("trace").is_dir() => {
                        Stored::open(Layout(data.clone()).trace())?
                    }
                    Some(trace) => Stored::open(Layout::trace_at(trace.clone()))?,
                    None => open(&self.config)?.0,
                };
                let walk = stored.verify(&verifier, earlier.as_ref())?;
                (walk.checkpoint().clone(), walk.torn())
            }
        };
        let mut summary = format!(
            "{} of {}, whole and signed",
            count(checkpoint.size, "record", "records"),
            verifier.origin
        );
        if let Some(earlier) = earlier {
            summary += &format!("; the saved checkpoint covers the first {}", earlier.size);
        }
        if torn > 0 {
            summary +=
                &format!("; {torn} bytes of an unfinished write follow, which nothing relies on");
        }
        Ok(summary)
    }

    fn check_proof(
        &self,
        file: &Path,
        verifier: &Verifier,
        earlier: Option<&Checkpoint>,
    ) -> Result<String, Failure> {
        let proof = Proof::parse(&read(file)?)
            .ok_or_else(|| Problem::error(format!("{} is not a proof", file.display())))?;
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

fn open(config: &ConfigFile) -> Result<(Stored, Layout), Failure> {
    let layout = Layout(config.load()?.data_dir);
    if !layout.0.exists() {
        let problem = Problem::error(format!("there is no trace in {}", layout.0.display()));
        return Err(problem.help("`aegis serve` starts one").into());
    }
    Ok((Stored::open(layout.trace())?, layout))
}

fn open_with_key(config: &ConfigFile) -> Result<(Stored, Verifier), Failure> {
    let (stored, layout) = open(config)?;
    let verifier = Verifier::of(stored.origin(), &Keys::load(&layout.keys())?.signing);
    Ok((stored, verifier))
}

fn saved_checkpoint(file: &Path, verifier: &Verifier) -> Result<Checkpoint, Failure> {
    let opened = verifier.open(&read(file)?);
    Ok(opened.map_err(|error| Problem::error(format!("cannot use {}: {error}", file.display())))?)
}

/// Reads `SEQ`, or `ORIGIN:SEQ` of this log.
fn seq(id: &str, origin: &str) -> Result<u64, Failure> {
    let (given, seq) = id.trim().rsplit_once(':').unwrap_or((origin, id.trim()));
    let seq = seq.parse().map_err(|_| usage("a record is named by SEQ or ORIGIN:SEQ"))?;
    if given == origin {
        Ok(seq)
    } else {
        Err(usage(format!("that record is of another log; this one is {origin}")))
    }
}

fn read(file: &Path) -> Result<String, Failure> {
    read_text(file).map_err(|error| usage(format!("cannot read {}: {error}", file.display())))
}
