//! A backup: a tar file of the data folder as it stood at one moment, without its index.
//!
//! Its last member, `MANIFEST`, has each file's SHA-256. So damage shows, and so does a cut.

mod restore;

use std::collections::BTreeMap;
use std::fs::File;
use std::io::{self, BufWriter, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use ring::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc;

pub use restore::Restoring;

use super::Node;
use crate::clock::Time;
use crate::segment::{Folder, Position};
use crate::source::Problem;

const FORMAT: &str = "aegis-backup 1";
const MANIFEST: &str = "MANIFEST";

#[derive(Debug, Serialize, Deserialize)]
pub struct Manifest {
    format: String,
    pub taken: Time,
    pub origin: String,
    files: BTreeMap<String, String>,
}

/// Hashes what is read through it.
struct Hashing<R>(R, Context);

struct Pipe(mpsc::Sender<io::Result<Bytes>>);

/// Gives the backup piece by piece. A failure breaks it off.
pub(super) fn start(node: Arc<Node>, with_keys: bool) -> mpsc::Receiver<io::Result<Bytes>> {
    let (out, pieces) = mpsc::channel(4);
    tokio::spawn(async move {
        let (_turn, pipe, gateway) =
            (node.scene.turn.lock().await, Pipe(out.clone()), node.gateway.clone());
        gateway.evidence.flush().await;
        let written = async {
            // A line of the ledger is written after what it tells of, so those so far are all applied.
            let ledger = length(&node.data.layout.erasures())?;
            // Each log vouches for the other, so they are cut while the journal stands still.
            let (journal, trace) = node
                .embedded()
                .ok_or_else(|| io::Error::other("its state is in a database"))?
                .end_with(move || gateway.trace.end())
                .await
                .map_err(io::Error::other)?;
            let node = node.clone();
            tokio::task::spawn_blocking(move || {
                write(&node, (journal, trace, ledger), with_keys, pipe)
            })
            .await?
        };
        if let Err(error) = written.await {
            tracing::error!(%error, "cannot make a backup");
            let _ = out.try_send(Err(error));
        }
    });
    pieces
}

fn write(
    node: &Node,
    (journal, trace, ledger): (Position, Position, Option<u64>),
    with_keys: bool,
    pipe: Pipe,
) -> io::Result<()> {
    let layout = &node.data.layout;
    let mut whole = vec![
        layout.node(),
        layout.pruned_counters(),
        layout.trace().path.join("edge"),
        layout.journal().path.join("first"),
    ];
    whole.extend(files_in(&layout.blobs(), "h1-")?);
    if with_keys {
        whole.extend(
            files_in(&layout.keys(), "")?
                .into_iter()
                .filter(|it| it.extension().is_some_and(|it| it == "key")),
        );
        whole.push(layout.admin_token());
    }
    let cut = [segments(&layout.trace(), trace)?, segments(&layout.journal(), journal)?].concat();
    let ledger = ledger.map(|length| (layout.erasures(), Some(length)));
    let origin = node.gateway.trace.verifier().origin.clone();
    let mut manifest =
        Manifest { format: FORMAT.into(), taken: Time::now(), origin, files: BTreeMap::new() };
    let mut archive = tar::Builder::new(BufWriter::with_capacity(256 << 10, pipe));
    for (path, length) in
        whole.into_iter().filter(|it| it.exists()).map(|it| (it, None)).chain(cut).chain(ledger)
    {
        let (file, name) =
            (File::open(&path)?, path.strip_prefix(&layout.0).unwrap_or(&path).to_string_lossy());
        let length = length.map_or_else(|| file.metadata().map(|it| it.len()), Ok)?;
        let mut content = Hashing(file.take(length), Context::new(&SHA256));
        archive.append_data(&mut header(length, manifest.taken), &*name, &mut content)?;
        manifest.files.insert(name.into(), hex::encode(content.1.finish()));
    }
    let json = serde_json::to_vec_pretty(&manifest)?;
    archive.append_data(&mut header(json.len() as u64, manifest.taken), MANIFEST, &*json)?;
    archive.into_inner()?.flush()
}

/// Reads a backup to its end, and sees that it is whole. `keep` gets each of its files.
pub fn check(
    file: &Path,
    keep: &mut dyn FnMut(&str, &mut dyn Read) -> io::Result<()>,
) -> Result<Manifest, Problem> {
    let (mut found, mut manifest) = (BTreeMap::new(), None::<Manifest>);
    let mut read = || {
        for entry in tar::Archive::new(io::BufReader::with_capacity(256 << 10, File::open(file)?))
            .entries()?
        {
            let entry = entry?;
            let name = String::from_utf8_lossy(&entry.path_bytes()).into_owned();
            let is_plain = |step: &str| {
                step.starts_with(char::is_alphanumeric)
                    && step.chars().all(|c| c.is_ascii_alphanumeric() || ".-".contains(c))
            };
            if !entry.header().entry_type().is_file()
                || name.matches('/').count() > 1
                || !name.split('/').all(is_plain)
            {
                return Err(io::Error::other("it has a member that no backup has"));
            } else if name == MANIFEST {
                manifest = serde_json::from_reader(entry).ok();
                continue;
            }
            let mut content = Hashing(entry, Context::new(&SHA256));
            keep(&name, &mut content).and_then(|()| io::copy(&mut content, &mut io::sink()))?;
            found.insert(name, hex::encode(content.1.finish()));
        }
        Ok(())
    };
    let bad = |cause: String| {
        Problem::error(format!(
            "cannot use the backup {}: {}",
            file.display(),
            crate::approval::printable(&format!("{cause:.200}"))
        ))
    };
    read().map_err(|error| match error.kind() {
        // These are the tar reader's, which quote bytes of the file.
        io::ErrorKind::Other | io::ErrorKind::UnexpectedEof
            if !error.to_string().starts_with("it ") =>
        {
            bad("it is cut short or damaged, or it is no backup; unpack one that is compressed"
                .into())
        }
        _ => bad(error.to_string()),
    })?;
    let manifest =
        manifest.ok_or_else(|| bad("it is cut short or damaged, or it is no backup".into()))?;
    match manifest
        .files
        .keys()
        .chain(found.keys())
        .find(|name| manifest.files.get(*name) != found.get(*name))
    {
        _ if manifest.format != FORMAT => {
            Err(bad("it is damaged, or a later version wrote it".into()))
        }
        Some(name) => Err(bad(format!("its file {name} is damaged or missing"))),
        None => Ok(manifest),
    }
}

fn header(length: u64, time: Time) -> tar::Header {
    let mut header = tar::Header::new_gnu();
    header.set_size(length);
    header.set_mode(0o600);
    header.set_mtime(time.micros().unsigned_abs() / 1_000_000);
    header
}

/// Each with the length that it is cut to, if it is.
fn segments(folder: &Folder, end: Position) -> io::Result<Vec<(PathBuf, Option<u64>)>> {
    let numbers = folder.segments()?.into_iter().filter(|it| *it <= end.segment);
    Ok(numbers.map(|it| (folder.file(it), (it == end.segment).then_some(end.offset))).collect())
}

fn files_in(folder: &Path, prefix: &str) -> io::Result<Vec<PathBuf>> {
    let entries = folder.exists().then(|| folder.read_dir()).transpose()?.into_iter().flatten();
    let paths: Vec<_> = entries.map(|entry| entry.map(|it| it.path())).collect::<Result<_, _>>()?;
    Ok(paths
        .into_iter()
        .filter(|it| it.file_name().is_some_and(|name| name.to_string_lossy().starts_with(prefix)))
        .collect())
}

fn length(file: &Path) -> io::Result<Option<u64>> {
    file.exists().then(|| file.metadata().map(|it| it.len())).transpose()
}

impl<R: Read> Read for Hashing<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer).inspect(|count| self.1.update(buffer.get(..*count).unwrap_or_default()))
    }
}

impl Write for Pipe {
    /// A client that stops reading must not keep erasures waiting for good.
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let sent = self
            .0
            .send_timeout(Ok(Bytes::copy_from_slice(bytes)), std::time::Duration::from_secs(60));
        tokio::runtime::Handle::current()
            .block_on(sent)
            .map(|()| bytes.len())
            .map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
