//! Making a data folder of a backup. All of it is done in a folder within, which is moved up last.

use std::fs::{self, File};
use std::io::{self, Read};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use super::{Manifest, check, files_in};
use crate::approval::Status;
use crate::clock::Time;
use crate::config::Config;
use crate::keys::{self, DataFolder, Layout, make_folder};
use crate::segment::sync_parent;
use crate::server::Node;
use crate::source::Problem;
use crate::trace::{Event, Stored};

pub struct Restoring<'a> {
    pub config: &'a Config,
    pub backup: &'a Path,
    /// A keys folder, for a backup that was made without.
    pub keys: Option<&'a Path>,
    /// A copy of the ledger that is newer than the backup, beside the config's.
    pub ledger: Option<&'a Path>,
    pub without_ledger: bool,
}

#[derive(Debug)]
pub struct Restored {
    pub manifest: Manifest,
    pub records: u64,
    /// The verifier key under the new origin.
    pub key: String,
    pub ledger_lines: usize,
    pub approvals: usize,
}

impl Restoring<'_> {
    pub async fn run(&self) -> Result<Restored, Problem> {
        let layout = Layout(self.config.data_dir.clone());
        let failed = |error: io::Error| {
            Problem::error(format!("cannot restore into {}: {error}", layout.0.display()))
        };
        let ledgers = self.ledgers()?;
        make_folder(&layout.0).map_err(failed)?;
        let _lock = keys::lock(&layout.0)?;
        let entries = files_in(&layout.0, "")
            .map_err(failed)?
            .into_iter()
            .filter(|it| !it.ends_with("lost+found"));
        for entry in entries.collect::<Vec<_>>().iter().filter(|it| **it != layout.restoring()) {
            if !layout.restoring().exists() {
                let problem = Problem::error(format!(
                    "{} is not empty, so nothing was restored",
                    layout.0.display()
                ));
                return Err(problem.help("move it aside, or give the config another `data_dir`"));
            }
            remove(entry).map_err(failed)?;
        }
        let within = Layout(layout.restoring());
        remove(&within.0).map_err(failed)?;
        let restored =
            self.make_ready(&within, &ledgers).await.inspect_err(|_| drop(remove(&within.0)))?;
        let move_up = || {
            for entry in files_in(&within.0, "")? {
                fs::rename(&entry, layout.0.join(entry.file_name().unwrap_or_default()))?;
            }
            sync_parent(&within.0)
                .and_then(|()| fs::remove_dir(&within.0))
                .and_then(|()| sync_parent(&within.0))
        };
        move_up().map_err(failed).map(|()| restored)
    }

    fn ledgers(&self) -> Result<Vec<PathBuf>, Problem> {
        let own = self.config.incidents.ledger_file.as_deref();
        let missing = match (self.ledger, own) {
            (Some(given), _) => Some(given).filter(|it| !it.is_file()),
            (None, own) => own.filter(|it| !it.is_file() && !self.without_ledger),
        };
        if let Some(file) = missing {
            let problem = Problem::error(format!(
                "the ledger {} is not there, so erased content could come back",
                file.display()
            ));
            return Err(problem.help("bring it, or accept that with --without-ledger"));
        }
        Ok(own.into_iter().chain(self.ledger).map(Path::to_owned).collect())
    }

    async fn make_ready(&self, within: &Layout, ledgers: &[PathBuf]) -> Result<Restored, Problem> {
        let master = crate::services::master(self.config)?;
        let manifest = check(self.backup, &mut |name, content| put(&within.0.join(name), content))?;
        match (self.keys, within.keys().exists()) {
            (None, true) => {}
            (None, false) => {
                return Err(Problem::error("this backup has no keys")
                    .help("name the node's keys folder with --keys"));
            }
            (Some(folder), _) => {
                let copy = |file: &PathBuf| {
                    put(
                        &within.keys().join(file.file_name().unwrap_or_default()),
                        &mut File::open(file)?,
                    )
                };
                keys::Keys::load(folder, master.as_deref())?;
                let copied = files_in(folder, "")
                    .and_then(|all| all.iter().filter(|it| it.is_file()).try_for_each(copy));
                copied.map_err(|error| {
                    Problem::error(format!("cannot copy the keys in {}: {error}", folder.display()))
                })?;
            }
        }
        let mut data = DataFolder::open(&within.0, master.as_deref(), None).map_err(|problem| {
            match self.keys {
                Some(folder) => Problem::error(format!(
                    "the keys in {} are not those of this backup, or some are missing",
                    folder.display()
                )),
                None => problem,
            }
        })?;
        let damaged = |fault| Problem::error(format!("the backup's trace is damaged: {fault}"));
        let stored = Stored::open(within.trace()).map_err(damaged)?;
        let records =
            stored.verify(&stored.signer(&data.keys).0, None).map_err(damaged)?.checkpoint().size;
        data.is_restored = true;
        let node = Node::open_unattended(self.config, data).await?;
        let applied = apply(&node, &manifest, ledgers).await;
        node.close();
        let (ledger_lines, approvals) = applied?;
        Ok(Restored {
            manifest,
            records,
            key: node.gateway.trace.verifier().to_string(),
            ledger_lines,
            approvals,
        })
    }
}

/// Does again what must not be undone. An approval may have been used since.
async fn apply(
    node: &Node,
    manifest: &Manifest,
    ledgers: &[PathBuf],
) -> Result<(usize, usize), Problem> {
    let (gateway, lines) = (&node.gateway, node.scene.ledger.news(ledgers)?);
    let applied = async {
        let receipt = gateway
            .trace
            .commit_event(Event::BackupRestored {
                taken: manifest.taken,
                ledger_lines: lines.len(),
            })
            .await?;
        let is_open = |it: &&_| {
            matches!(gateway.approvals.status(it, Time::now()), Status::Pending | Status::Approved)
        };
        let open: Vec<_> = gateway
            .approvals
            .list()
            .iter()
            .map(|it| &**it)
            .filter(is_open)
            .map(|it| it.id)
            .collect();
        gateway.approvals.turn().await?.withdraw(&open, &receipt).await?;
        node.scene.withdraw_again(&lines, &receipt).await.map(|()| (lines.len(), open.len()))
    };
    applied.await.map_err(|error| Problem::error(format!("cannot apply the ledger: {error}")))
}

fn put(path: &Path, content: &mut dyn Read) -> io::Result<()> {
    make_folder(path.parent().unwrap_or(path))?;
    let mut file =
        File::options().write(true).create(true).truncate(true).mode(0o600).open(path)?;
    io::copy(content, &mut file)?;
    file.sync_all().and_then(|()| sync_parent(path))
}

fn remove(path: &Path) -> io::Result<()> {
    match path.symlink_metadata() {
        Ok(about) if about.is_dir() => fs::remove_dir_all(path),
        Ok(_) => fs::remove_file(path),
        Err(_) => Ok(()),
    }
}
