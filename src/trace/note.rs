//! Checkpoints and verifier keys, as C2SP's `signed-note` and `tlog-checkpoint` define them.

use std::fmt;
use std::str::FromStr;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::merkle::{Frontier, Hash};
use crate::segment::sha256;

const ALGORITHM: u8 = 1;

/// The public half of a log's signing key, under the log's origin as its name.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Verifier {
    pub origin: String,
    key: Vec<u8>,
}

/// A signed statement of a log's size and root.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checkpoint {
    pub size: u64,
    pub root: Hash,
    signature: Vec<u8>,
}

#[derive(Debug, thiserror::Error)]
pub enum NoteError {
    #[error("this is not a verifier key of the form NAME+ID+KEY, as `aegis trace key` prints it")]
    Key,
    #[error("it is not a signed checkpoint")]
    Malformed,
    #[error("it is a checkpoint of another log than {0}")]
    Origin(String),
    #[error("it has no valid signature by the key of {0}")]
    Signature(String),
}

impl Verifier {
    pub fn of(origin: &str, key: &Ed25519KeyPair) -> Self {
        Self { origin: origin.to_owned(), key: key.public_key().as_ref().to_vec() }
    }

    /// The fleet's key, for another of its logs.
    pub fn for_log(&self, log: u64) -> Self {
        Self { origin: super::origin_beside(&self.origin, log), key: self.key.clone() }
    }

    /// The same for the log that has this origin, if that is of the fleet.
    pub fn for_origin(&self, origin: &str) -> Option<Self> {
        Some(self.for_log(super::base_of(origin) / super::LOG)).filter(|it| it.origin == origin)
    }

    pub fn accepts(&self, checkpoint: &Checkpoint) -> bool {
        self.has_signed(
            &body(&self.origin, checkpoint.size, &checkpoint.root),
            &checkpoint.signature,
        )
    }

    pub(super) fn has_signed(&self, text: &str, signature: &[u8]) -> bool {
        UnparsedPublicKey::new(&ED25519, &self.key).verify(text.as_bytes(), signature).is_ok()
    }

    /// A checkpoint as the note that is handed out.
    pub fn note(&self, checkpoint: &Checkpoint) -> String {
        let signature = BASE64_STANDARD.encode([&self.id()[..], &checkpoint.signature].concat());
        let body = body(&self.origin, checkpoint.size, &checkpoint.root);
        format!("{body}\n\u{2014} {} {signature}\n", self.origin)
    }

    /// Reads a note and checks our signature on it. Other signatures, such as a witness's, may
    /// stand beside it.
    pub fn open(&self, note: &str) -> Result<Checkpoint, NoteError> {
        let mut lines = note.trim().lines().map(str::trim);
        let mut head = || Some((lines.next()?, lines.next()?.parse().ok()?, hash(lines.next()?)?));
        let (origin, size, root) = head().ok_or(NoteError::Malformed)?;
        if origin != self.origin {
            return Err(NoteError::Origin(self.origin.clone()));
        }
        if lines.next() != Some("") {
            return Err(NoteError::Malformed);
        }
        let prefix = format!("\u{2014} {origin} ");
        lines
            .filter_map(|line| BASE64_STANDARD.decode(line.strip_prefix(&prefix)?).ok())
            .filter_map(|signed| Some(signed.strip_prefix(&self.id())?.to_vec()))
            .map(|signature| Checkpoint { size, root, signature })
            .find(|checkpoint| self.accepts(checkpoint))
            .ok_or_else(|| NoteError::Signature(self.origin.clone()))
    }

    fn id(&self) -> [u8; 4] {
        let [a, b, c, d, ..] = sha256(&[self.origin.as_bytes(), &[b'\n', ALGORITHM], &self.key]);
        [a, b, c, d]
    }
}

impl fmt::Display for Verifier {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = BASE64_STANDARD.encode([&[ALGORITHM], &self.key[..]].concat());
        write!(f, "{}+{}+{key}", self.origin, hex::encode(self.id()))
    }
}

impl FromStr for Verifier {
    type Err = NoteError;

    fn from_str(text: &str) -> Result<Self, NoteError> {
        let parse = || {
            let (origin, rest) = text.trim().split_once('+')?;
            let (id, key) = rest.split_once('+')?;
            let key = BASE64_STANDARD.decode(key).ok()?.strip_prefix(&[ALGORITHM])?.to_vec();
            let verifier = Self { origin: origin.to_owned(), key };
            (hex::encode(verifier.id()) == id).then_some(verifier)
        };
        parse().ok_or(NoteError::Key)
    }
}

impl From<Verifier> for String {
    fn from(verifier: Verifier) -> Self {
        verifier.to_string()
    }
}

impl TryFrom<String> for Verifier {
    type Error = NoteError;

    fn try_from(text: String) -> Result<Self, NoteError> {
        text.parse()
    }
}

impl Checkpoint {
    /// Reads a note that any of these keys has signed.
    pub fn open(note: &str, signers: &[Verifier]) -> Result<Self, NoteError> {
        let opened = signers.iter().rev().map(|signer| signer.open(note));
        opened
            .reduce(|newer, older| newer.or_else(|error| older.or(Err(error))))
            .unwrap_or(Err(NoteError::Key))
    }

    pub(super) fn sign(origin: &str, tree: &Frontier, key: &Ed25519KeyPair) -> Self {
        let (size, root) = (tree.size(), tree.root());
        let signature = key.sign(body(origin, size, &root).as_bytes()).as_ref().to_vec();
        Self { size, root, signature }
    }

    /// For a copy of a log, between two of its checkpoints.
    pub(super) fn unsigned(tree: &Frontier) -> Self {
        Self { size: tree.size(), root: tree.root(), signature: vec![0] }
    }

    /// The form that closes a batch in a segment.
    pub(super) fn to_line(&self) -> String {
        let [root, signature] =
            [&self.root[..], &self.signature].map(|b| BASE64_STANDARD.encode(b));
        format!("{} {root} {signature}", self.size)
    }

    pub(super) fn from_line(line: &str) -> Option<Self> {
        let mut words = line.splitn(3, ' ');
        let (size, root) = (words.next()?.parse().ok()?, hash(words.next()?)?);
        Some(Self { size, root, signature: BASE64_STANDARD.decode(words.next()?).ok()? })
    }
}

pub(super) fn hash(encoded: &str) -> Option<Hash> {
    BASE64_STANDARD.decode(encoded).ok()?.try_into().ok()
}

fn body(origin: &str, size: u64, root: &Hash) -> String {
    format!("{origin}\n{size}\n{}\n", BASE64_STANDARD.encode(root))
}
