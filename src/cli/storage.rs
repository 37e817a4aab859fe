//! `aegis backup`, `restore`, `compact` and `keys`.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use http::Method;
use serde_json::json;

use super::admin::{self, Reach, Row};
use super::incident::Output;
use super::progress::Progress;
use super::{ConfigFile, Failure, count, usage};
use crate::config::{Config, Secret};
use crate::keys::{KeyFiles, Layout, MasterKey, Purpose, Wrapper};
use crate::segment::sync_parent;
use crate::server::{Restoring, Server, check_backup};
use crate::services::{self, Database};
use crate::source::Problem;

#[derive(clap::Args)]
pub(super) struct Backup {
    /// A new tar file. With the keys in it, it opens everything
    file: PathBuf,
    /// Leave the keys and the admin token out
    #[arg(long)]
    without_keys: bool,
    #[command(flatten)]
    reach: Reach,
}

#[derive(clap::Args)]
pub(super) struct Restore {
    /// What `aegis backup` wrote
    file: PathBuf,
    /// The node's keys folder, for a backup without keys
    #[arg(long, value_name = "DIR")]
    keys: Option<PathBuf>,
    /// The newest copy of the ledger of erasures and revocations, if the config does not name it
    #[arg(long, value_name = "FILE")]
    ledger: Option<PathBuf>,
    /// Go on although the config's ledger is lost, so that what was erased since comes back
    #[arg(long, conflicts_with = "ledger")]
    without_ledger: bool,
    #[command(flatten)]
    config: ConfigFile,
}

#[derive(clap::Args)]
pub(super) struct Compact {
    /// The clock is right, although it has jumped
    #[arg(long)]
    trust_clock: bool,
    #[command(flatten)]
    output: Output,
}

#[derive(clap::Subcommand)]
pub(super) enum Keys {
    /// Make new keys, for use from the next start on; the old ones stay, for old data
    Rotate {
        /// Left out, all of them
        #[arg(value_name = "KEY", ignore_case = true)]
        keys: Vec<Purpose>,
        #[command(flatten)]
        output: Output,
    },
    /// Wrap the keys with the config's master key, or with the newest version of Vault's
    Rewrap {
        /// The master key that wraps them now, if that is another
        #[arg(long, value_name = "FILE")]
        from: Option<PathBuf>,
        #[command(flatten)]
        config: ConfigFile,
    },
}

pub(super) fn backup(
    Backup { file, without_keys, reach }: &Backup,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    if file.symlink_metadata().is_ok() {
        return Err(usage(format!("{} already exists; name a new file", file.display())));
    }
    let failed =
        |error: io::Error| Problem::error(format!("cannot write {}: {error}", file.display()));
    let folder = file.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
    let mut draft = tempfile::NamedTempFile::new_in(folder).map_err(failed)?;
    let (admin, _progress) = (reach.connect()?, Progress::start("backing up"));
    admin.stream(
        Method::POST,
        "/v1/backup",
        &json!({ "without_keys": without_keys }),
        &mut |piece| Ok(draft.write_all(piece).map_err(failed)?),
    )?;
    let manifest = check_backup(draft.path(), &mut |_, _| Ok(()))?;
    draft
        .as_file()
        .sync_all()
        .and_then(|()| Ok(draft.persist_noclobber(file)?))
        .and_then(|_| sync_parent(file))
        .map_err(failed)?;
    let keys = if *without_keys {
        "It is of no use without the keys folder."
    } else {
        "It has the keys, so guard it as you do them."
    };
    Ok(writeln!(
        out,
        "Wrote {}: {} as of {}. {keys}",
        file.display(),
        admin::printable(&manifest.origin),
        manifest.taken
    )?)
}

pub(super) fn restore(
    Restore { file, keys, ledger, without_ledger, config }: &Restore,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let (config, keys, ledger) = (&config.load()?, keys.as_deref(), ledger.as_deref());
    if config.postgres.is_some() {
        return Err(usage(
            "a backup is of a lone gateway; restore it without [postgres], and then run `aegis fleet move`",
        ));
    }
    let _progress = Progress::start("restoring");
    let done = Server::runtime()?.block_on(
        Restoring { config, backup: file, keys, ledger, without_ledger: *without_ledger }.run(),
    )?;
    writeln!(
        out,
        "Restored {} as of {} into {}.",
        count(done.records, "record", "records"),
        done.manifest.taken,
        config.data_dir.display()
    )?;
    writeln!(
        out,
        "Applied {} since, and voided {}.",
        count(done.ledger_lines, "erasure or revocation", "erasures and revocations"),
        count(done.approvals, "open approval", "open approvals")
    )?;
    writeln!(
        out,
        "Rollbacks, containments and suspensions since the backup are not applied again."
    )?;
    if ledger.is_none() && (config.incidents.ledger_file.is_none() || *without_ledger) {
        writeln!(
            out,
            "No ledger from after the backup was at hand, so whatever was erased or revoked since is back."
        )?;
    }
    Ok(writeln!(
        out,
        "The trace goes on under a new origin, which the old verifier key vouches for:\n{}",
        done.key
    )?)
}

pub(super) fn compact(
    Compact { trust_clock, output }: &Compact,
    out: &mut dyn Write,
) -> Result<(), Failure> {
    let done =
        output.reach.connect()?.post("/v1/compact", &json!({ "trust_clock": trust_clock }))?;
    output.show(&done, out, |done, out| {
        for part in ["trace", "journal"] {
            let [before, after]: [f64; 2] =
                serde_json::from_str(done.raw(&format!("{part}_bytes"))).unwrap_or_default();
            writeln!(out, "The {part} went from {:.1} MB to {:.1} MB.", before / 1e6, after / 1e6)?;
        }
        if done.raw("clock_doubted") == "true" {
            writeln!(
                out,
                "The clock has jumped, and is not followed; if it is right, add --trust-clock."
            )?;
        }
        Ok(())
    })
}

pub(super) fn keys(command: &Keys, out: &mut dyn Write) -> Result<(), Failure> {
    match command {
        Keys::Rotate { keys, output } => rotate(keys, output, out),
        Keys::Rewrap { from, config } => {
            Server::runtime()?.block_on(rewrap(&config.load()?, from.as_deref()))?;
            Ok(writeln!(
                out,
                "The keys are wrapped anew. Running gateways go on; a backup from before needs the old master."
            )?)
        }
    }
}

async fn rewrap(config: &Config, from: Option<&Path>) -> Result<(), Problem> {
    let new = services::master(config)?
        .ok_or_else(|| Problem::error("the config has no master key and no [keys.vault]"))?;
    let old = from.map(|file| MasterKey::new(&Secret::File(file.into()).read()?)).transpose()?;
    let (old, folder) = (
        old.as_ref().map_or(&*new, |it| it as &dyn Wrapper),
        Layout(config.data_dir.clone()).keys(),
    );
    let Some(database) = config.postgres.as_ref().map(Database::new).transpose()? else {
        return KeyFiles::read(&folder)?.rewrapped(old, &*new)?.write(&folder);
    };
    let mut founding =
        database.founding().await?.ok_or_else(|| Problem::error("the database has no keys yet"))?;
    founding.keys = founding.keys.rewrapped(old, &*new)?;
    database.amend(&founding).await?;
    if folder.exists() { founding.keys.write(&folder) } else { Ok(()) }
}

fn rotate(keys: &[Purpose], output: &Output, out: &mut dyn Write) -> Result<(), Failure> {
    let made = output.reach.connect()?.post("/v1/keys/rotate", &json!({ "keys": keys }))?;
    admin::print(
        &made,
        output.json,
        (["KEY", "PUBLIC HALF"], ""),
        |row: &Row| [row.text("key"), row.text("public")],
        out,
    )?;
    if !output.json {
        writeln!(
            out,
            "They are used from the gateway's next start on. Back the keys up again, and give peers a new chain key before that start."
        )?;
    }
    Ok(())
}
