//! Finding the policy files, and noticing that they have changed.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::PolicySet;
use crate::config::{Config, LOCK_FILE, Lock};
use crate::source::{Problem, Source};

/// Links are followed, so this also ends a loop of them.
const MAX_DEPTH: usize = 16;
const CEDAR: &str = ".cedar";

/// A policy folder's content. With the config's text it is what is kept of a policy version.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Written {
    /// Each with its path below the folder.
    policies: Vec<(String, Source)>,
    lock: Lock,
}

impl Written {
    pub fn read(config: &Config) -> Result<Self, Problem> {
        match config.policies_named || config.policies.try_exists().unwrap_or(true) {
            true => Self::in_folder(&config.policies),
            false => Ok(Self { policies: Vec::new(), lock: Lock::default() }),
        }
    }

    pub fn in_folder(folder: &Path) -> Result<Self, Problem> {
        Ok(Self { policies: read_sources(folder)?, lock: Lock::read(folder)? })
    }

    pub fn compile(&self, config: &Config) -> Result<PolicySet, Vec<Problem>> {
        let pinned = config.pinned_by(self.lock.clone()).map_err(|problem| vec![problem])?;
        PolicySet::compile(&pinned, &self.policies)
    }
}

/// Every `*.cedar` file below the policy folder, in order, with its path from there.
fn read_sources(folder: &Path) -> Result<Vec<(String, Source)>, Problem> {
    read_all(folder, CEDAR)
}

/// The same for `*.test.toml`.
pub fn test_files(folder: &Path) -> Result<Vec<(String, Source)>, Problem> {
    read_all(folder, ".test.toml")
}

fn read_all(folder: &Path, ending: &str) -> Result<Vec<(String, Source)>, Problem> {
    let files = list(folder, ending).map_err(|error| {
        Problem::error(format!("cannot read the policies in {}: {error}", folder.display()))
    })?;
    let read = |(path, _): &(PathBuf, Metadata)| {
        let relative = path.strip_prefix(folder).unwrap_or(path);
        Ok((relative.display().to_string(), Source::read(path)?))
    };
    files.iter().filter(|(path, _)| !path.ends_with(LOCK_FILE)).map(read).collect()
}

/// Changes whenever a policy file or the lock file does. It is cheap enough to take several times a second, and
/// unlike a file system's notifications it sees through a swapped link and works on any mount.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Stamp(Result<Vec<FileStamp>, io::ErrorKind>);

/// A path, its inode, its length and its times.
type FileStamp = (PathBuf, u64, u64, [i64; 4]);

impl Stamp {
    pub fn take(folder: &Path) -> Self {
        let stamp = |(path, file): (PathBuf, Metadata)| {
            let times = [file.mtime(), file.mtime_nsec(), file.ctime(), file.ctime_nsec()];
            (path, file.ino(), file.len(), times)
        };
        Self(
            list(folder, CEDAR)
                .map(|files| files.into_iter().map(stamp).collect())
                .map_err(|e| e.kind()),
        )
    }
}

fn list(folder: &Path, ending: &str) -> io::Result<Vec<(PathBuf, Metadata)>> {
    let mut files = Vec::new();
    walk(folder, (0, ending), &mut files)?;
    files.sort_by(|(a, _), (b, _)| a.cmp(b));
    Ok(files)
}

fn walk(
    folder: &Path,
    (depth, ending): (usize, &str),
    files: &mut Vec<(PathBuf, Metadata)>,
) -> io::Result<()> {
    if depth > MAX_DEPTH {
        return Err(io::Error::other(format!("folders are nested deeper than {MAX_DEPTH} levels")));
    }
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        // This passes over editors' lock files, and over a ConfigMap's `..data` folders, whose
        // files are also linked from the top.
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        let path = entry.path();
        // A broken link may have led to a folder of `forbid`s, so it is never passed over.
        let named =
            |error: io::Error| io::Error::new(error.kind(), format!("{}: {error}", path.display()));
        let (metadata, name) = (
            fs::metadata(&path).map_err(named)?,
            entry.file_name().to_string_lossy().to_lowercase(),
        );
        if metadata.is_dir() {
            walk(&path, (depth + 1, ending), files)?;
        } else if name.strip_suffix(".txt").is_some_and(|name| name.ends_with(ending)) {
            return Err(named(io::Error::other("this would not be loaded; remove the `.txt`")));
        } else if name.ends_with(ending) || (depth == 0 && ending == CEDAR && name == LOCK_FILE) {
            files.push((path, metadata));
        }
    }
    Ok(())
}
