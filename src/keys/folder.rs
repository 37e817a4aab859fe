//! Taking hold of a data folder: its lock, its first start, and the proof that its keys are its own.

use std::fs::{DirBuilder, File, TryLockError};
use std::io;
use std::net::{Ipv4Addr, SocketAddr};
use std::os::unix::fs::DirBuilderExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{KeyFiles, Keys, Lid, Master, Purpose, new_token};
use crate::segment::{Folder, sync_parent, write_durably};
use crate::source::{Problem, read_text};

const FORMAT: &str = "aegis-data 1";

/// Where things are in a data folder.
#[derive(Clone, Debug)]
pub struct Layout(pub PathBuf);

impl Layout {
    pub fn keys(&self) -> PathBuf {
        self.0.join("keys")
    }

    pub fn trace(&self) -> Folder {
        Self::trace_at(self.0.join("trace"))
    }

    pub fn trace_at(path: PathBuf) -> Folder {
        Folder { path, format: "aegis-trace 1" }
    }

    pub fn journal(&self) -> Folder {
        Folder { path: self.0.join("journal"), format: "aegis-journal 1" }
    }

    pub fn blobs(&self) -> PathBuf {
        self.0.join("blobs")
    }

    pub fn index(&self) -> PathBuf {
        self.0.join("index/store")
    }

    /// Budgets and claims as of some record, so that a start need not read all before it.
    pub fn counters(&self) -> PathBuf {
        self.0.join("index/counters")
    }

    /// The same as of the last pruning. The records that it was made from are gone.
    pub fn pruned_counters(&self) -> PathBuf {
        self.0.join("trace/counters")
    }

    /// The erasures and revocations that a restore must apply again.
    pub fn erasures(&self) -> PathBuf {
        self.0.join("erasures")
    }

    /// Space that is given up when the disk is full.
    pub fn reserve(&self) -> PathBuf {
        self.0.join("reserve")
    }

    /// The last time that was believed.
    pub fn clock(&self) -> PathBuf {
        self.0.join("clock")
    }

    /// Where a backup is unpacked and made ready.
    pub fn restoring(&self) -> PathBuf {
        self.0.join("restoring")
    }

    /// Whether the folder has a state of its own.
    pub fn has_journal(&self) -> bool {
        self.journal().segments().is_ok_and(|it| !it.is_empty())
    }

    /// Where the journal goes once its content is in a fleet's database.
    pub fn moved(&self) -> PathBuf {
        self.0.join("moved")
    }

    /// A hub's copies of the other gateways' traces.
    pub fn mirrors(&self) -> PathBuf {
        self.0.join("mirrors")
    }

    pub fn admin_token(&self) -> PathBuf {
        self.0.join("admin.token")
    }

    fn address(&self) -> PathBuf {
        self.0.join("address")
    }

    /// Where the gateway that holds this folder is reached by agents and by operators, if one
    /// runs. It keeps the file locked.
    pub fn running_gateway(&self) -> Option<[SocketAddr; 2]> {
        let file = File::open(self.address()).ok()?;
        let locked = matches!(file.try_lock_shared(), Err(TryLockError::WouldBlock));
        let text = io::read_to_string(file).ok().filter(|_| locked)?;
        let mut addresses = text.lines().filter_map(|line| line.parse().ok()).map(reachable);
        Some([addresses.next()?, addresses.next()?])
    }

    /// Whether some process holds the folder.
    pub fn is_in_use(&self) -> bool {
        File::open(&self.0)
            .is_ok_and(|folder| matches!(folder.try_lock(), Err(TryLockError::WouldBlock)))
    }

    /// The log of a gateway that `aegis mcp` started.
    pub fn open_log(&self) -> io::Result<(PathBuf, File)> {
        make_folder(&self.0)?;
        let path = self.0.join("gateway.log");
        File::options().create(true).append(true).open(&path).map(|file| (path, file))
    }

    /// Written last on the first start. From then on, a missing part is a loss.
    pub fn node(&self) -> PathBuf {
        self.0.join("node")
    }
}

/// A data folder that this process alone may write, for as long as it holds this.
#[derive(Debug)]
pub struct DataFolder {
    pub layout: Layout,
    pub keys: Arc<Keys>,
    /// No start has finished here, so the trace and the journal may still be made.
    pub is_new: bool,
    /// It has just come from a backup, so its trace must go on under another origin.
    pub is_restored: bool,
    /// That of a new trace, where a fleet has given one.
    pub origin: Option<String>,
    lid: Lid,
    /// The folder itself, and the file that gives the address.
    locks: Vec<File>,
}

impl DataFolder {
    /// `given` are a fleet's keys.
    pub fn open(
        path: &Path,
        master: Master<'_>,
        given: Option<&KeyFiles>,
    ) -> Result<Self, Problem> {
        let layout = Layout(path.to_owned());
        let failed = |error: io::Error| failure(path, &error);
        make_folder(path).map_err(failed)?;
        let lock = lock(path)?;
        if layout.restoring().exists() {
            let problem =
                Problem::error(format!("a restore into {} was not finished", path.display()));
            return Err(problem.help("run `aegis restore` again"));
        }
        let node = match read_text(&layout.node()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            other => Some(other.map_err(failed)?),
        };
        if node.as_ref().is_some_and(|node| node.lines().next() != Some(FORMAT)) {
            let cause = "it is damaged, or a later version of Aegis wrote it";
            return Err(Problem::error(format!("cannot use {}: {cause}", layout.node().display())));
        }
        given.map_or(Ok(()), |files| files.write(&layout.keys()))?;
        let logs = [layout.trace(), layout.journal()];
        if node.is_none() {
            for folder in [&layout.keys(), &logs[0].path, &logs[1].path] {
                make_folder(folder).map_err(failed)?;
            }
        }
        let is_empty =
            node.is_none() && logs.iter().all(|log| log.segments().is_ok_and(|it| it.is_empty()));
        // Keys that are lost must not be given a lid that hides that.
        let lid = match master.is_some() && (is_empty || Keys::load(&layout.keys(), None).is_ok()) {
            true => Lid::fit(&layout.keys(), master)?,
            false => Lid::open(&layout.keys(), master)?,
        };
        if is_empty {
            Keys::create(&layout.keys(), &lid).map_err(failed)?;
        }
        let keys = Arc::new(Keys::open(&layout.keys(), &lid)?);
        let listed = node.as_deref().map(|node| match_keys(&layout, node, &keys)).transpose()?;
        // A key is listed before anything is made with it.
        if listed.is_some_and(|listed| listed < keys.fingerprints.len()) {
            list_keys(&layout, &keys).map_err(failed)?;
        }
        lid.close(&layout.keys()).map_err(failed)?;
        Ok(Self {
            layout,
            keys,
            is_new: node.is_none(),
            is_restored: false,
            origin: None,
            lid,
            locks: vec![lock],
        })
    }

    /// Adds the next key of a purpose, which is used from the next start on. Gives its name, and
    /// the keys as they will then be.
    pub fn rotate(&self, purpose: Purpose) -> Result<(String, Keys), Problem> {
        let failed = |error: io::Error| failure(&self.layout.0, &error);
        let name = Keys::add(&self.layout.keys(), &self.lid, purpose).map_err(failed)?;
        let keys = Keys::open(&self.layout.keys(), &self.lid)?;
        match_keys(&self.layout, &read_text(&self.layout.node()).map_err(failed)?, &keys)?;
        list_keys(&self.layout, &keys).map_err(failed).map(|()| (name, keys))
    }

    /// Tells commands where this gateway listens.
    pub fn announce(&mut self, agents: SocketAddr, admin: SocketAddr) -> Result<(), Problem> {
        let write = || {
            // It is locked before it has its name, so no reader ever competes for the lock.
            let draft = self.layout.address().with_extension("tmp");
            std::fs::write(&draft, format!("{agents}\n{admin}\n"))?;
            let file = File::open(&draft)?;
            file.lock()?;
            std::fs::rename(&draft, self.layout.address()).map(|()| file)
        };
        self.locks.push(write().map_err(|error| failure(&self.layout.0, &error))?);
        Ok(())
    }

    /// Call once the trace and the journal are open.
    pub fn finish_setup(&self) -> Result<(), Problem> {
        let write = || {
            if !self.layout.admin_token().try_exists()? {
                write_durably(
                    &self.layout.admin_token(),
                    format!("{}\n", new_token()?).as_bytes(),
                )?;
            }
            if self.is_new {
                list_keys(&self.layout, &self.keys)?;
            }
            Ok(())
        };
        write().map_err(|error| failure(&self.layout.0, &error))
    }
}

fn list_keys(layout: &Layout, keys: &Keys) -> io::Result<()> {
    File::open(layout.keys())?.sync_all()?;
    write_durably(
        &layout.node(),
        format!("{FORMAT}\n{}\n", keys.fingerprints.join("\n")).as_bytes(),
    )
}

fn reachable(mut address: SocketAddr) -> SocketAddr {
    if address.ip().is_unspecified() {
        address.set_ip(Ipv4Addr::LOCALHOST.into());
    }
    address
}

/// One that is there is synced too, since whoever made it may not have got that far.
pub fn make_folder(path: &Path) -> io::Result<()> {
    use io::ErrorKind::{InvalidInput, PermissionDenied, ReadOnlyFilesystem};
    if path.is_dir() {
        return sync_parent(path).or_else(|error| match error.kind() {
            InvalidInput | PermissionDenied | ReadOnlyFilesystem => Ok(()),
            _ => Err(error),
        });
    }
    path.parent().filter(|it| !it.as_os_str().is_empty()).map_or(Ok(()), make_folder)?;
    DirBuilder::new().recursive(true).mode(0o700).create(path)?;
    sync_parent(path)
}

/// Locks the folder itself, so that there is no lock file to delete by mistake.
pub fn lock(path: &Path) -> Result<File, Problem> {
    let folder = File::open(path).map_err(|error| failure(path, &error))?;
    match folder.try_lock() {
        Ok(()) => Ok(folder),
        Err(TryLockError::WouldBlock) => {
            let message =
                format!("the data folder {} is in use by another gateway", path.display());
            Err(Problem::error(message).help("give each gateway its own `data_dir`"))
        }
        Err(TryLockError::Error(error)) => Err(failure(path, &error)),
    }
}

fn failure(path: &Path, error: &io::Error) -> Problem {
    Problem::error(format!("cannot use the data folder {}: {error}", path.display()))
}

/// Refuses keys that are not those which the `node` file lists. Gives how many it lists.
pub fn match_keys(layout: &Layout, node: &str, keys: &Keys) -> Result<usize, Problem> {
    let listed: Vec<_> = node.lines().skip(1).collect();
    let unmatched = listed.iter().find(|line| !keys.fingerprints.iter().any(|own| own == *line));
    if unmatched.is_none() && !listed.is_empty() {
        return Ok(listed.len());
    }
    let folder = layout.keys();
    let message = match unmatched.and_then(|line| line.split_once(' ')) {
        Some((name, _)) => format!("the key {name} of this data is not in {}", folder.display()),
        None => format!("the keys in {} are not those of this data", folder.display()),
    };
    Err(Problem::error(message).help("restore the keys folder from a backup"))
}
