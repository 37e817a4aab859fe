//! The content of blobs: one encrypted file each, named by its item's keyed hash.
//!
//! A file is a line with the format, the data key and a salt, and then chunks that are each sealed
//! with their number. Its size and its SHA-256 are in its item, so a cut or a swap shows.

use std::fs::File;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tempfile::NamedTempFile;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::{Memory, Version};
use crate::call::{Code, Refusal};
use crate::clock::Time;
use crate::keys::{self, Cipher, Keys};
use crate::segment::sync_parent;
use crate::services::Objects;
use crate::trace::Receipt;

const FORMAT: &str = "aegis-blob 1";
const CHUNK: usize = 256 << 10;
/// A chunk's tag and nonce.
const SEAL: usize = 28;
const MAX_ARRIVING: usize = 16;
/// A draft that has not grown for this long was left by a crash.
const ABANDONED: Duration = Duration::from_secs(3600);

#[derive(Clone, Debug)]
pub(super) struct Blobs {
    folder: PathBuf,
    objects: Option<Arc<Objects>>,
    keys: Arc<Keys>,
    arriving: Arc<Semaphore>,
}

/// A blob's value.
#[derive(Debug, Serialize, Deserialize)]
pub struct Descriptor {
    pub size: usize,
    pub content_type: String,
}

#[derive(Debug)]
pub enum Content {
    Whole(Bytes),
    Spooled(Box<Spool>),
}

/// An encrypted draft, which is deleted unless it is kept.
pub struct Spool {
    file: NamedTempFile,
    cipher: Cipher,
    digest: Context,
    size: usize,
    pending: Vec<u8>,
    _place: Option<OwnedSemaphorePermit>,
}

/// A blob that is being read.
pub struct Blob {
    file: BufReader<File>,
    cipher: Cipher,
    digest: Context,
    address: String,
    size: usize,
    read: usize,
}

impl Content {
    /// Its SHA-256, and its size.
    pub fn measure(&self) -> (String, usize) {
        match self {
            Self::Whole(bytes) => (hex::encode(ring::digest::digest(&SHA256, bytes)), bytes.len()),
            Self::Spooled(spool) => (hex::encode(spool.digest.clone().finish()), spool.size),
        }
    }
}

impl Blobs {
    pub fn new(folder: PathBuf, objects: Option<Arc<Objects>>, keys: Arc<Keys>) -> Self {
        Self { folder, objects, keys, arriving: Semaphore::new(MAX_ARRIVING).into() }
    }

    fn path(&self, hash: &str) -> PathBuf {
        self.folder.join(name(hash))
    }

    fn draft(&self, place: Option<OwnedSemaphorePermit>) -> io::Result<Box<Spool>> {
        keys::make_folder(&self.folder)?;
        let (mut file, salt) =
            (NamedTempFile::with_prefix_in("draft-", &self.folder)?, keys::random::<32>()?);
        writeln!(file, "{FORMAT} {} {}", self.keys.data_name(), hex::encode(salt))?;
        let cipher = self.keys.cipher(&self.keys.data_name(), &salt).ok_or_else(damaged)?;
        Ok(Spool {
            file,
            cipher,
            digest: Context::new(&SHA256),
            size: 0,
            pending: Vec::new(),
            _place: place,
        }
        .into())
    }

    pub async fn keep(&self, content: Content, hash: &str, _: &Receipt) -> Result<(), Refusal> {
        let (blobs, path) = (self.clone(), self.path(hash));
        let draft = on_disk(move || {
            let mut spool = match content {
                Content::Spooled(spool) => spool,
                Content::Whole(bytes) => blobs.draft(None)?.with(&bytes)?,
            };
            if !spool.pending.is_empty() {
                spool.seal()?;
            }
            if blobs.objects.is_some() {
                return spool.file.reopen().map(Some);
            }
            spool.file.as_file().sync_all()?;
            spool.file.persist(&path)?;
            sync_parent(&path).map(|()| None)
        });
        match self.objects.as_ref().zip(draft.await?) {
            Some((objects, draft)) => objects.upload(&name(hash), draft).await.map_err(afar),
            None => Ok(()),
        }
    }

    async fn open(&self, hash: &str) -> Result<File, Refusal> {
        let (folder, path) = (self.folder.clone(), self.path(hash));
        let Some(objects) = &self.objects else { return on_disk(move || File::open(path)).await };
        let mut copy = on_disk(move || {
            tempfile::tempfile_in(&folder).or_else(|_| {
                keys::make_folder(&folder).and_then(|()| tempfile::tempfile_in(folder))
            })
        })
        .await?;
        let is_there = objects.download(&name(hash), &mut copy).await.map_err(afar)?;
        is_there
            .then_some(copy)
            .ok_or_else(|| Refusal::new(Code::StoreUnavailable, "the object store lacks the blob"))
    }
}

impl Spool {
    pub fn size(&self) -> usize {
        self.size
    }

    pub async fn push(self: Box<Self>, bytes: Bytes) -> Result<Box<Self>, Refusal> {
        on_disk(move || self.with(&bytes)).await
    }

    fn with(mut self: Box<Self>, mut bytes: &[u8]) -> io::Result<Box<Self>> {
        self.digest.update(bytes);
        while let Some(piece) = bytes
            .split_off(..bytes.len().min(CHUNK - self.pending.len()))
            .filter(|it| !it.is_empty())
        {
            self.pending.extend(piece);
            self.size += piece.len();
            if self.pending.len() == CHUNK {
                self.seal()?;
            }
        }
        Ok(self)
    }

    fn seal(&mut self) -> io::Result<()> {
        let number = ((self.size - 1) / CHUNK) as u64;
        self.file
            .write_all(&self.cipher.seal(&number.to_be_bytes(), std::mem::take(&mut self.pending))?)
    }
}

impl Blob {
    pub fn is_read(&self) -> bool {
        self.read == self.size
    }

    /// The next chunk. The last is given only if all of them were right.
    pub async fn next(mut self) -> Result<Option<(Bytes, Self)>, Refusal> {
        if self.is_read() {
            return Ok(None);
        }
        on_disk(move || {
            let mut sealed = vec![0; CHUNK.min(self.size - self.read) + SEAL];
            self.file.read_exact(&mut sealed)?;
            let chunk = self
                .cipher
                .open(&((self.read / CHUNK) as u64).to_be_bytes(), sealed)
                .ok_or_else(damaged)?;
            self.digest.update(&chunk);
            self.read += chunk.len();
            match self.is_read() && hex::encode(self.digest.clone().finish()) != self.address {
                true => Err(damaged()),
                false => Ok(Some((chunk.into(), self))),
            }
        })
        .await
    }
}

impl Memory {
    /// For content that is too large to hold while its call is judged.
    pub async fn spool(&self) -> Result<Box<Spool>, Refusal> {
        let busy = || {
            Refusal::new(
                Code::Overloaded,
                format!("{MAX_ARRIVING} blobs are arriving already; try again"),
            )
        };
        let (blobs, place) = (
            self.blobs.clone(),
            self.blobs.arriving.clone().try_acquire_owned().map_err(|_| busy())?,
        );
        on_disk(move || blobs.draft(Some(place))).await
    }

    pub async fn open_blob(&self, version: &Version, size: usize) -> Result<Blob, Refusal> {
        let (file, keys, address) =
            (self.blobs.open(&version.hash).await?, self.keys.clone(), version.key.clone());
        on_disk(move || {
            let (mut file, mut line) = (BufReader::new(file), String::new());
            file.by_ref().take(128).read_line(&mut line)?;
            let named = line.strip_prefix(FORMAT).and_then(|rest| rest.trim().split_once(' '));
            let cipher = named.and_then(|(name, salt)| keys.cipher(name, &hex::decode(salt).ok()?));
            let cipher = cipher.ok_or_else(damaged)?;
            Ok(Blob { file, cipher, digest: Context::new(&SHA256), address, size, read: 0 })
        })
        .await
    }

    pub async fn has_blob(&self, hash: &str) -> bool {
        match &self.blobs.objects {
            Some(objects) => objects.size(&name(hash)).await != Ok(None),
            None => !matches!(self.blobs.path(hash).try_exists(), Ok(false)),
        }
    }

    /// Deletes an item's file, if it has one.
    pub(super) async fn remove_blob(&self, hash: &str) -> Result<(), Refusal> {
        let path = self.blobs.path(hash);
        match &self.blobs.objects {
            Some(objects) => objects.delete(&name(hash)).await.map_err(afar),
            None => on_disk(move || remove(&path)).await,
        }
    }

    /// Deletes the files that no version has as its value, and abandoned drafts.
    pub async fn sweep_blobs(&self, now: Time) -> Result<(), Refusal> {
        let folder = self.blobs.folder.clone();
        let mut names = on_disk(move || sweep_drafts(&folder)).await?;
        if let Some(objects) = &self.blobs.objects {
            names = objects.list().await.map_err(afar)?;
        }
        for hash in
            names.iter().filter_map(|name| Some(format!("h1:{}", name.strip_prefix("h1-")?)))
        {
            let _turn = self.turns.take([&*hash].into()).await?;
            if self.entries_at(&hash, now).await?.iter().all(|it| it.value.is_empty()) {
                self.remove_blob(&hash).await?;
            }
        }
        Ok(())
    }
}

fn name(hash: &str) -> String {
    hash.replace(':', "-")
}

/// The cause is logged, and may name a bucket.
fn afar(_: String) -> Refusal {
    Refusal::new(Code::StoreUnavailable, "the object store that has the blobs cannot be used")
}

fn remove(path: &Path) -> io::Result<()> {
    match path.try_exists()? {
        true => std::fs::remove_file(path).and_then(|()| sync_parent(path)),
        false => Ok(()),
    }
}

/// Deletes the abandoned drafts, and gives the names of the other files.
fn sweep_drafts(folder: &Path) -> io::Result<Vec<String>> {
    let is_old = |entry: &std::fs::DirEntry| {
        let changed = entry.metadata().and_then(|about| about.modified());
        changed.is_ok_and(|time| time.elapsed().is_ok_and(|age| age > ABANDONED))
    };
    let entries =
        folder.exists().then(|| folder.read_dir()).transpose()?.into_iter().flatten().flatten();
    let mut names = Vec::new();
    for entry in entries {
        match entry.file_name().to_string_lossy().into_owned() {
            name if name.starts_with("draft-") && is_old(&entry) => remove(&entry.path())?,
            name => names.push(name),
        }
    }
    Ok(names)
}

async fn on_disk<T: Send + 'static>(
    work: impl FnOnce() -> io::Result<T> + Send + 'static,
) -> Result<T, Refusal> {
    let done = tokio::task::spawn_blocking(work).await.map_err(io::Error::other).flatten();
    done.map_err(|error| {
        tracing::error!(%error, "cannot use a blob's file");
        Refusal::new(
            Code::StoreUnavailable,
            format!("the blob's file cannot be used: {}", error.kind()),
        )
    })
}

fn damaged() -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, "it is damaged, or a later version wrote it")
}

impl std::fmt::Debug for Spool {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Spool").field("size", &self.size).finish_non_exhaustive()
    }
}
