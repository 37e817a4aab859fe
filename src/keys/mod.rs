//! The node's keys, and the data folder that they belong to.
//!
//! Each purpose has its own key, and each key has a number that its hashes and ciphertexts name.
//! Rotating adds the next number. Earlier keys stay, for what was made with them.

mod folder;
mod lid;

use std::fmt::{self, Write};
use std::path::{Path, PathBuf};

use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::Ed25519KeyPair;
use ring::{aead, hkdf, hmac};
use serde::{Deserialize, Serialize};

pub use folder::{DataFolder, Layout, lock, make_folder, match_keys};

pub use lid::{KeyFiles, Master, MasterKey, Wrapper};

use crate::segment::sha256;
use crate::source::Problem;
use lid::Lid;

/// Starts a value that is sealed by itself.
const SEALED: u8 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Signing,
    Hashing,
    Data,
    Handles,
    Chain,
}

pub struct Keys {
    signing: Generations<Ed25519KeyPair>,
    /// Signs the hops of call chains.
    pub chain: Ed25519KeyPair,
    hashing: Generations<hmac::Key>,
    handles: Generations<hmac::Key>,
    data: Generations<[u8; 32]>,
    /// Lines that tell these keys from any others, and reveal nothing of them: one for all of the
    /// first keys, and one for each later key.
    fingerprints: Vec<String>,
}

struct Generations<T> {
    first: T,
    later: Vec<T>,
}

impl Purpose {
    pub const ALL: [Self; 5] =
        [Self::Signing, Self::Hashing, Self::Data, Self::Handles, Self::Chain];

    /// Such as `signing-2`.
    fn name(self, number: usize) -> String {
        format!("{self:?}-{number}").to_ascii_lowercase()
    }

    fn file(self, folder: &Path, number: usize) -> PathBuf {
        folder.join(self.name(number)).with_extension("key")
    }
}

impl<T> Generations<T> {
    fn newest(&self) -> &T {
        self.later.last().unwrap_or(&self.first)
    }

    fn number(&self) -> usize {
        self.later.len() + 1
    }

    fn all(&self) -> impl Iterator<Item = &T> {
        std::iter::once(&self.first).chain(&self.later)
    }

    fn map<U>(&self, make: impl Fn(&T) -> Option<U>) -> Result<Generations<U>, Problem> {
        let made = || {
            Some(Generations {
                first: make(&self.first)?,
                later: self.later.iter().map(&make).collect::<Option<_>>()?,
            })
        };
        made().ok_or_else(|| Problem::error("a signing key is not an Ed25519 seed"))
    }
}

impl Keys {
    /// For judging calls that are not being made. Nothing is stored under them.
    pub fn throwaway() -> Result<Self, Problem> {
        Self::of(&|_, _| Ok([0; 32]), &|_, _| false)
    }

    pub fn load(folder: &Path, master: Master<'_>) -> Result<Self, Problem> {
        Self::open(folder, &Lid::open(folder, master)?)
    }

    /// New keys for a fleet. They are nowhere but in what this gives.
    pub fn invent(within: &Path, master: Master<'_>) -> Result<KeyFiles, Problem> {
        let failed =
            |error| Problem::error(format!("cannot make keys in {}: {error}", within.display()));
        let folder =
            make_folder(within).and_then(|()| tempfile::tempdir_in(within)).map_err(failed)?;
        Self::create(folder.path(), &Lid::fit(folder.path(), master)?).map_err(failed)?;
        KeyFiles::read(folder.path())
    }

    fn open(folder: &Path, lid: &Lid) -> Result<Self, Problem> {
        Self::of(&|purpose, number| read(folder, lid, purpose, number), &|purpose, number| {
            // If that cannot be told, reading it says why.
            purpose.file(folder, number).try_exists().unwrap_or(true)
        })
    }

    fn of(
        read: &dyn Fn(Purpose, usize) -> Result<[u8; 32], Problem>,
        exists: &dyn Fn(Purpose, usize) -> bool,
    ) -> Result<Self, Problem> {
        let (mut firsts, mut fingerprints) = (b"aegis keys".to_vec(), Vec::new());
        let mut load = |purpose: Purpose| {
            let mut secrets = Generations { first: read(purpose, 1)?, later: Vec::new() };
            firsts.extend(secrets.first);
            for number in (2..).take_while(|number| exists(purpose, *number)) {
                let secret = read(purpose, number)?;
                fingerprints.push(format!(
                    "{} {}",
                    purpose.name(number),
                    hex::encode(sha256(&[b"aegis key", &secret]))
                ));
                secrets.later.push(secret);
            }
            Ok::<_, Problem>(secrets)
        };
        let [signing, hashing, data, handles, chain] = Purpose::ALL.map(&mut load);
        let pair = |seed: &[u8; 32]| Ed25519KeyPair::from_seed_unchecked(seed).ok();
        let mac = |secret: &[u8; 32]| Some(hmac::Key::new(hmac::HMAC_SHA256, secret));
        let (signing, hashing, data, handles) =
            (signing?.map(pair)?, hashing?.map(mac)?, data?, handles?.map(mac)?);
        let mut chain = chain?.map(pair)?;
        fingerprints.insert(0, hex::encode(sha256(&[&firsts])));
        Ok(Self {
            signing,
            chain: chain.later.pop().unwrap_or(chain.first),
            hashing,
            handles,
            data,
            fingerprints,
        })
    }

    /// Writes the keys that are missing. Only a folder without data may be given new keys.
    fn create(folder: &Path, lid: &Lid) -> std::io::Result<()> {
        for purpose in Purpose::ALL {
            if !purpose.file(folder, 1).try_exists()? {
                Self::add(folder, lid, purpose)?;
            }
        }
        Ok(())
    }

    /// Writes the next key of a purpose, and gives its name.
    fn add(folder: &Path, lid: &Lid, purpose: Purpose) -> std::io::Result<String> {
        let mut number = 1;
        while purpose.file(folder, number).try_exists()? {
            number += 1;
        }
        let name = purpose.name(number);
        lid.write(&purpose.file(folder, number), &name, &random()?)?;
        Ok(name)
    }

    /// The newest.
    pub fn signing(&self) -> &Ed25519KeyPair {
        self.signing.newest()
    }

    /// The oldest first.
    pub fn all_signing(&self) -> impl Iterator<Item = &Ed25519KeyPair> {
        self.signing.all()
    }

    /// A hash that only this node can compute, since a plain hash of an email address can be
    /// guessed. `purpose` keeps equal values of different sorts apart.
    ///
    /// What is stored is found by such hashes, so they are always made with the first key.
    pub fn hash<'a>(&self, purpose: &str, pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
        spell(1, &sign(&self.hashing.first, purpose, pieces))
    }

    /// The same with the newest key, for content, by which nothing is stored.
    pub fn digest<'a>(&self, purpose: &str, pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
        spell(self.hashing.number(), &sign(self.hashing.newest(), purpose, pieces))
    }

    /// A short hash of a value that a record can be found by.
    pub fn clue(&self, term: &str) -> u64 {
        clue(self.hashing.newest(), term)
    }

    /// That hash under each key that there has been.
    pub fn clues<'a>(&'a self, term: &'a str) -> impl Iterator<Item = u64> + 'a {
        self.hashing.all().map(move |key| clue(key, term))
    }

    /// A session as records name it. `None` is the agent's standing session.
    pub fn session(&self, agent: &str, name: Option<&str>) -> String {
        self.hash("session", [Some(agent), name].into_iter().flatten().map(str::as_bytes))
    }

    pub fn user(&self, name: &str) -> String {
        self.hash("user", [name.as_bytes()])
    }

    /// The secret part of a handle, or of a hash that takes a value's place. Agents see these, so
    /// they have a key of their own.
    pub fn pseudonym<'a>(&self, purpose: &str, pieces: impl IntoIterator<Item = &'a [u8]>) -> u128 {
        let tag = sign(self.handles.newest(), purpose, pieces);
        u128::from_be_bytes(tag.as_ref().first_chunk().copied().unwrap_or_default())
    }

    /// The digit by which a handle names its key. After 9 comes 1.
    pub fn handle_digit(&self) -> usize {
        self.handles.later.len() % 9 + 1
    }

    /// That of the key which encrypts from now on, such as `data-1`.
    pub fn data_name(&self) -> String {
        Purpose::Data.name(self.data.number())
    }

    /// The cipher of one file, derived from the data key of that name and the file's random salt.
    pub fn cipher(&self, name: &str, salt: &[u8]) -> Option<Cipher> {
        let (_, secret) =
            (1..).zip(self.data.all()).find(|(number, _)| Purpose::Data.name(*number) == name)?;
        Cipher::derived(secret, salt, "aegis journal")
    }

    /// Encrypts a value that is kept on another server under the name `context`. Each has a key of
    /// its own, so no number of them wears the data key out.
    pub fn seal(&self, context: &str, value: &[u8]) -> Option<Vec<u8>> {
        let (salt, number) = (random::<16>().ok()?, u16::try_from(self.data.number()).ok()?);
        let cipher = Cipher::derived(self.data.newest(), &salt, "aegis value")?;
        let sealed = cipher.seal(context.as_bytes(), value.into()).ok()?;
        Some([&[SEALED][..], &number.to_be_bytes(), &salt, &sealed].concat())
    }

    pub fn unseal(&self, context: &str, stored: &[u8]) -> Option<Vec<u8>> {
        let (number, rest) = stored.strip_prefix(&[SEALED])?.split_first_chunk()?;
        let (salt, sealed) = rest.split_first_chunk::<16>()?;
        let secret =
            self.data.all().nth(usize::from(u16::from_be_bytes(*number)).checked_sub(1)?)?;
        Cipher::derived(secret, salt, "aegis value")?.open(context.as_bytes(), sealed.into())
    }
}

fn spell(number: usize, tag: &hmac::Tag) -> String {
    let (mut text, mut digits) = (String::with_capacity(36), [0; 32]);
    let _ = hex::encode_to_slice(tag.as_ref().split_at(16).0, &mut digits);
    let _ = write!(text, "h{number}:{}", str::from_utf8(&digits).unwrap_or_default());
    text
}

fn clue(key: &hmac::Key, term: &str) -> u64 {
    u64::from_be_bytes(
        sign(key, "clue", [term.as_bytes()]).as_ref().first_chunk().copied().unwrap_or_default(),
    )
}

fn sign<'a>(
    key: &hmac::Key,
    purpose: &str,
    pieces: impl IntoIterator<Item = &'a [u8]>,
) -> hmac::Tag {
    let mut context = hmac::Context::with_key(key);
    context.update(purpose.as_bytes());
    context.update(&[0]);
    for piece in pieces {
        context.update(&(piece.len() as u64).to_be_bytes());
        context.update(piece);
    }
    context.sign()
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Keys").finish_non_exhaustive()
    }
}

/// AES-256-GCM. Nonces are random: a place in a file is written again after a failed write, so a
/// counter could repeat.
#[derive(Debug)]
pub struct Cipher(aead::LessSafeKey);

impl Cipher {
    fn derived(secret: &[u8], salt: &[u8], purpose: &str) -> Option<Self> {
        let (extracted, purpose) =
            (hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(secret), [purpose.as_bytes()]);
        Some(Self(aead::LessSafeKey::new(
            extracted.expand(&purpose, &aead::AES_256_GCM).ok()?.into(),
        )))
    }

    /// Gives the ciphertext, its tag and its nonce.
    pub fn seal(&self, context: &[u8], mut bytes: Vec<u8>) -> std::io::Result<Vec<u8>> {
        let nonce = random()?;
        let unique = aead::Nonce::assume_unique_for_key(nonce);
        let sealed = self.0.seal_in_place_append_tag(unique, aead::Aad::from(context), &mut bytes);
        sealed.map_err(|_| std::io::Error::other("the value is too large to encrypt"))?;
        bytes.extend(nonce);
        Ok(bytes)
    }

    pub fn open(&self, context: &[u8], mut bytes: Vec<u8>) -> Option<Vec<u8>> {
        let (sealed, nonce) = bytes.split_last_chunk_mut()?;
        let nonce = aead::Nonce::assume_unique_for_key(*nonce);
        let length = self.0.open_in_place(nonce, aead::Aad::from(context), sealed).ok()?.len();
        bytes.truncate(length);
        Some(bytes)
    }
}

pub fn random<const N: usize>() -> std::io::Result<[u8; N]> {
    let mut bytes = [0; N];
    let filled = SystemRandom::new().fill(&mut bytes);
    filled.map(|()| bytes).map_err(|_| std::io::Error::other("the system gave no random bytes"))
}

/// A fresh bearer token.
pub fn new_token() -> std::io::Result<String> {
    Ok(format!("aegis_{}", hex::encode(random::<24>()?)))
}

fn read(folder: &Path, lid: &Lid, purpose: Purpose, number: usize) -> Result<[u8; 32], Problem> {
    let (path, name) = (purpose.file(folder, number), purpose.name(number));
    let problem = |cause: String| {
        Problem::error(format!("cannot read the key {}: {cause}", path.display()))
            .help("restore the keys folder from a backup; new keys could not open this node's data")
    };
    let text = crate::source::read_text(&path).map_err(|error| problem(error.to_string()))?;
    lid.read(&text, &name)
        .map(|(secret, _)| secret)
        .ok_or_else(|| problem("it is damaged, or a later version wrote it".into()))
}
