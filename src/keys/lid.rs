//! Keys that are wrapped. One key of its own seals all the key files, and `master.key` holds that one
//! as the master has wrapped it. So a start asks the master once, and a new master changes one file.

use std::collections::BTreeMap;
use std::io;
use std::path::{Path, PathBuf};

use base64::prelude::{BASE64_STANDARD, Engine};

use super::{Cipher, random};
use crate::segment::write_durably;
use crate::source::{Problem, read_text};

const FORMAT: &str = "aegis-master 1 ";
const PLAIN: &str = "aegis-key 1";
const SEALED: &str = "aegis-sealed-key 1";
const FILE: &str = "master.key";

/// A master key, or a service that has one.
pub trait Wrapper: Send + Sync {
    /// Gives one word.
    fn wrap(&self, secret: &[u8; 32]) -> Result<String, Problem>;
    fn unwrap(&self, wrapped: &str) -> Result<[u8; 32], Problem>;
}

pub type Master<'a> = Option<&'a dyn Wrapper>;

/// A master key that the config names.
pub struct MasterKey(Cipher);

/// What opens the key files of a folder.
#[derive(Debug, Default)]
pub(super) struct Lid(Option<Cipher>);

/// The files of a keys folder by their names, as a fleet's database keeps them.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize, serde::Deserialize)]
pub struct KeyFiles(BTreeMap<String, String>);

impl MasterKey {
    const START: &str = "key:";
    const LEAST: usize = 32;

    pub fn new(text: &str) -> Result<Self, Problem> {
        let cipher = Cipher::derived(text.as_bytes(), &[], "aegis master");
        cipher.filter(|_| text.len() >= Self::LEAST).map(Self).ok_or_else(|| {
            Problem::error(format!("the master key has fewer than {} characters", Self::LEAST))
                .help("make one with `openssl rand -base64 32`")
        })
    }
}

impl Wrapper for MasterKey {
    fn wrap(&self, secret: &[u8; 32]) -> Result<String, Problem> {
        let sealed =
            self.0.seal(&[], secret.into()).map_err(|it| Problem::error(it.to_string()))?;
        Ok([Self::START, &BASE64_STANDARD.encode(sealed)].concat())
    }

    fn unwrap(&self, wrapped: &str) -> Result<[u8; 32], Problem> {
        let sealed =
            wrapped.strip_prefix(Self::START).and_then(|it| BASE64_STANDARD.decode(it).ok());
        sealed.and_then(|it| self.0.open(&[], it)?.try_into().ok()).ok_or_else(|| {
            Problem::error("the master key is not the one that wraps these keys")
                .help("name the right one; `aegis keys rewrap` changes it")
        })
    }
}

impl Lid {
    pub fn open(folder: &Path, master: Master<'_>) -> Result<Self, Problem> {
        let text = match read_text(&folder.join(FILE)) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Self(None)),
            text => text.map_err(|error| failure(folder, &error))?,
        };
        let master = master.ok_or_else(|| {
            Problem::error(format!("the keys in {} are wrapped", folder.display()))
                .help("set `keys.master_key_file` or [keys.vault], as when they were made")
        })?;
        Ok(Self::of(&unwrap(&text, master)?))
    }

    /// Makes one if there is a master and none yet.
    pub fn fit(folder: &Path, master: Master<'_>) -> Result<Self, Problem> {
        let (Some(master), false) = (master, folder.join(FILE).exists()) else {
            return Self::open(folder, master);
        };
        let secret = random().map_err(|error| failure(folder, &error))?;
        let line = format!("{FORMAT}{}\n", master.wrap(&secret)?);
        write_durably(&folder.join(FILE), line.as_bytes())
            .map_err(|error| failure(folder, &error))?;
        Ok(Self::of(&secret))
    }

    fn of(secret: &[u8; 32]) -> Self {
        Self(Cipher::derived(secret, &[], "aegis keys"))
    }

    pub fn write(&self, file: &Path, name: &str, secret: &[u8; 32]) -> io::Result<()> {
        let (format, bytes) = match &self.0 {
            Some(cipher) => (SEALED, cipher.seal(name.as_bytes(), secret.into())?),
            None => (PLAIN, secret.into()),
        };
        write_durably(
            file,
            format!("{format} {name} {}\n", BASE64_STANDARD.encode(bytes)).as_bytes(),
        )
    }

    /// Also gives whether the file is sealed. `None` if it is damaged.
    pub fn read(&self, text: &str, name: &str) -> Option<([u8; 32], bool)> {
        let after = |format| {
            BASE64_STANDARD.decode(text.trim().strip_prefix(&format!("{format} {name} "))?).ok()
        };
        match after(SEALED) {
            Some(sealed) => {
                Some((self.0.as_ref()?.open(name.as_bytes(), sealed)?.try_into().ok()?, true))
            }
            None => Some((after(PLAIN)?.try_into().ok()?, false)),
        }
    }

    /// Seals the files that are not. A crash in between leaves each readable.
    pub fn close(&self, folder: &Path) -> io::Result<()> {
        for file in key_files(folder)?.into_iter().filter(|_| self.0.is_some()) {
            let name = file.file_stem().unwrap_or_default().to_string_lossy();
            if let Some((secret, false)) = self.read(&read_text(&file)?, &name) {
                self.write(&file, &name, &secret)?;
            }
        }
        Ok(())
    }
}

impl KeyFiles {
    pub fn read(folder: &Path) -> Result<Self, Problem> {
        let read = |file: PathBuf| {
            Ok((file.file_name().unwrap_or_default().to_string_lossy().into(), read_text(&file)?))
        };
        let all = key_files(folder).and_then(|files| files.into_iter().map(read).collect());
        all.map(Self).map_err(|error| failure(folder, &error))
    }

    /// Puts them in a folder that has no other keys.
    pub fn write(&self, folder: &Path) -> Result<(), Problem> {
        // Otherwise whoever can write to the database could choose a new pod's keys.
        let is_sealed = |(name, text): (&String, &String)| name == FILE || text.starts_with(SEALED);
        if !(self.0.contains_key(FILE) && self.0.iter().all(is_sealed)) {
            let problem = Problem::error(
                "the database has keys that are not wrapped, which no gateway puts there",
            );
            return Err(
                problem.help("find out who changed `aegis_fleet`, and restore it from a backup")
            );
        }
        super::make_folder(folder).map_err(|error| failure(folder, &error))?;
        let own = Self::read(folder)?;
        if own.0.iter().any(|(name, text)| name != FILE && self.0.get(name) != Some(text)) {
            let problem = Problem::error(format!(
                "the keys in {} are not those of this database",
                folder.display()
            ));
            return Err(problem.help("name the database that this folder belongs to, or give the gateway a new data folder"));
        }
        let mut due = self.0.iter().filter(|(name, text)| own.0.get(*name) != Some(text));
        due.try_for_each(|(name, text)| match crate::call::is_name(name) {
            true => write_durably(&folder.join(name), text.as_bytes()),
            false => Err(io::Error::other("the database has a key whose name is none")),
        })
        .map_err(|error| failure(folder, &error))
    }

    /// The same keys under another master, or under the newest version of Vault's key.
    pub fn rewrapped(mut self, old: &dyn Wrapper, new: &dyn Wrapper) -> Result<Self, Problem> {
        let text = self.0.get_mut(FILE).ok_or_else(|| {
            Problem::error("the keys are not wrapped yet")
                .help("the gateway's next start wraps them")
        })?;
        *text = format!("{FORMAT}{}\n", new.wrap(&unwrap(text, old)?)?);
        Ok(self)
    }
}

fn unwrap(text: &str, master: &dyn Wrapper) -> Result<[u8; 32], Problem> {
    let damaged = || Problem::error(format!("{FILE} is damaged, or a later version wrote it"));
    master.unwrap(text.trim().strip_prefix(FORMAT).ok_or_else(damaged)?)
}

fn key_files(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let all: Vec<_> = folder.read_dir()?.map(|it| Ok(it?.path())).collect::<io::Result<_>>()?;
    Ok(all.into_iter().filter(|it| it.extension().is_some_and(|it| it == "key")).collect())
}

fn failure(folder: &Path, error: &io::Error) -> Problem {
    Problem::error(format!("cannot use the keys in {}: {error}", folder.display()))
}
