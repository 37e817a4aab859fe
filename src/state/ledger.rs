//! The ledger of erasures and revocations. A backup is older than some of them, so a restore
//! applies them again. It holds no content, and is kept in the data folder and maybe elsewhere too.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex};

use serde::{Deserialize, Serialize};

use crate::call::{Code, Executed, Name, Refusal};
use crate::clock::Time;
use crate::keys::Keys;
use crate::segment::sync_parent;
use crate::source::{Problem, read_text};
use crate::sync::lock;
use crate::trace::Receipt;

const FORMAT: &str = "aegis-erasures 1";

#[derive(Debug)]
pub struct Ledger {
    /// The data folder's own first.
    files: Mutex<Vec<PathBuf>>,
    keys: Arc<Keys>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Line {
    pub time: Time,
    pub record: String,
    #[serde(flatten)]
    pub withdrawn: Withdrawn,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Withdrawn {
    /// Its id.
    Token(Name),
    /// Its reference.
    Version(String),
    Erased(Erased),
}

/// What an erasure is of, in keyed hashes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Erased {
    Value(Needle),
    User {
        hash: String,
        /// That of the user's own handles.
        scope: String,
    },
    /// Every item that has some key, in one namespace or in all.
    Key {
        namespace: Option<Name>,
        hash: String,
        /// These find the calls that wrote it.
        clues: Vec<u64>,
    },
    Item {
        namespace: Name,
        hash: String,
    },
}

/// Enough to know a value again, and not enough to tell it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Needle {
    /// Its length and the sum of its bytes, which spare hashing most texts. They would also rule
    /// out most of a list of customers, so they are masked.
    outline: u64,
    pub hash: String,
    /// These know it in the other spellings that DLP does.
    pub clues: Vec<u64>,
}

impl Needle {
    pub fn new(hash: String, (length, sum): (usize, u8), clues: Vec<u64>, keys: &Keys) -> Self {
        Self { outline: ((length as u64) << 8 | u64::from(sum)) ^ mask(&hash, keys), hash, clues }
    }

    pub fn outline(&self, keys: &Keys) -> (usize, u8) {
        let plain = self.outline ^ mask(&self.hash, keys);
        ((plain >> 8) as usize, plain as u8)
    }
}

fn mask(hash: &str, keys: &Keys) -> u64 {
    let mask = keys.hash("outline", [hash.as_bytes()]);
    mask.get(3..15).and_then(|digits| u64::from_str_radix(digits, 16).ok()).unwrap_or_default()
}

impl Erased {
    pub fn sort(&self) -> &'static str {
        match self {
            Self::Value(_) => "value",
            Self::User { .. } => "user",
            Self::Key { .. } => "key",
            Self::Item { .. } => "item",
        }
    }
}

impl Ledger {
    /// Brings the copy `elsewhere` up to date.
    pub fn open(own: PathBuf, elsewhere: Option<&Path>, keys: Arc<Keys>) -> Result<Self, Problem> {
        let files = [own.clone()].into_iter().chain(elsewhere.map(Path::to_owned)).collect();
        let ledger = Self { files: Mutex::new(files), keys };
        if let Some(path) = elsewhere {
            let lacking = ledger.beyond(&[own], path)?;
            ledger.append(path, &lacking).map_err(|error| failure(path, &error))?;
        }
        Ok(ledger)
    }

    /// The lines of these files that the data folder does not have.
    pub fn news(&self, files: &[PathBuf]) -> Result<Vec<Line>, Problem> {
        let own = lock(&self.files).first().cloned().unwrap_or_default();
        self.beyond(files, &own)
    }

    pub async fn note(
        self: &Arc<Self>,
        withdrawn: Withdrawn,
        receipt: &Receipt,
    ) -> Result<(), Refusal> {
        self.add(vec![Line { time: Time::now(), record: receipt.id().to_owned(), withdrawn }]).await
    }

    pub async fn add(self: &Arc<Self>, lines: Vec<Line>) -> Result<(), Refusal> {
        let ledger = self.clone();
        let add = move || {
            let files = lock(&ledger.files);
            files.iter().try_for_each(|path| {
                ledger.append(path, &lines).map_err(|error| failure(path, &error))
            })
        };
        let done = tokio::task::spawn_blocking(add)
            .await
            .map_err(|error| Problem::error(error.to_string()));
        done.flatten().map_err(|problem| {
            tracing::error!(
                problem = problem.brief(),
                "a restore might undo an erasure or a revocation"
            );
            let reason = "it is in force, but the ledger that a restore applies cannot be written";
            Refusal::new(Code::StoreUnavailable, reason).executed(Executed::Yes)
        })
    }

    fn beyond(&self, files: &[PathBuf], other: &Path) -> Result<Vec<Line>, Problem> {
        let mut seen: HashSet<_> = self.read(other)?.iter().map(|line| self.spell(line)).collect();
        let all: Vec<_> = files.iter().map(|file| self.read(file)).collect::<Result<_, _>>()?;
        Ok(all.into_iter().flatten().filter(|line| seen.insert(self.spell(line))).collect())
    }

    /// A last line that is not whole was never acknowledged, and is passed over.
    fn read(&self, path: &Path) -> Result<Vec<Line>, Problem> {
        let text = match read_text(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            text => text.map_err(|error| failure(path, &error))?,
        };
        let bad = |number| {
            let cause =
                format!("line {number} is damaged, or of other keys, or of a later version");
            failure(path, &io::Error::other(cause))
        };
        let mut all = Vec::new();
        for (number, given) in (1..).zip(text.split_inclusive('\n')) {
            // One whose end was damaged was acknowledged.
            match self.parse(given.trim()).or_else(|| self.parse(but_last(given))) {
                Some(line) => all.push(line),
                None if ["", &self.header()].contains(&given.trim()) || !given.ends_with('\n') => {}
                None => return Err(bad(number)),
            }
        }
        Ok(all)
    }

    fn append(&self, path: &Path, lines: &[Line]) -> io::Result<()> {
        let mut file =
            File::options().read(true).append(true).create(true).mode(0o600).open(path)?;
        let (start, mut tail) = (file.metadata()?.len().saturating_sub(1 << 16), Vec::new());
        file.seek(SeekFrom::Start(start)).and_then(|_| file.read_to_end(&mut tail))?;
        let ended = memchr::memrchr(b'\n', &tail).map_or(0, |end| end + 1);
        let unended = String::from_utf8_lossy(tail.split_at(ended).1);
        let last = [&unended, but_last(&unended)].into_iter().find(|it| self.parse(it).is_some());
        let whole = start + (ended + last.map_or(0, str::len)) as u64;
        let opening = last.map(|_| String::new()).or((whole == 0).then(|| self.header()));
        let text: String = opening
            .into_iter()
            .chain(lines.iter().map(|line| self.spell(line)))
            .map(|line| line + "\n")
            .collect();
        if !text.is_empty() {
            file.set_len(whole).and_then(|()| file.write_all(text.as_bytes()))?;
            file.sync_all().and_then(|()| sync_parent(path))?;
        }
        Ok(())
    }

    fn parse(&self, given: &str) -> Option<Line> {
        serde_json::from_str(given.split_once(' ')?.1).ok().filter(|line| self.spell(line) == given)
    }

    /// It names the keys. An empty ledger that another node has begun must not pass for this one's.
    fn header(&self) -> String {
        format!("{FORMAT} {}", self.keys.hash("ledger of erasures", []))
    }

    fn spell(&self, line: &Line) -> String {
        let json = serde_json::to_string(line).unwrap_or_default();
        format!("{} {json}", self.keys.hash("line of the ledger", [json.as_bytes()]))
    }
}

fn but_last(text: &str) -> &str {
    text.strip_suffix(|_| true).unwrap_or_default()
}

fn failure(path: &Path, error: &io::Error) -> Problem {
    Problem::error(format!("cannot use the ledger {}: {error}", path.display()))
}
