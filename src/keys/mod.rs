//! The node's keys, and the data folder that they belong to.
//!
//! Each purpose has its own key, and each key has a number that its hashes and ciphertexts name.

mod folder;

use std::fmt;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::rand::{SecureRandom, SystemRandom};
use ring::signature::Ed25519KeyPair;
use ring::{aead, hkdf, hmac};

pub use folder::{DataFolder, Layout, make_folder};

use crate::segment::{sha256, write_durably};
use crate::source::Problem;

const FORMAT: &str = "aegis-key 1";
const SIGNING: &str = "signing-1";
const HASHING: &str = "hashing-1";
const HANDLES: &str = "handles-1";
const CHAIN: &str = "chain-1";
pub const DATA: &str = "data-1";

pub struct Keys {
    pub signing: Ed25519KeyPair,
    /// Signs the hops of call chains.
    pub chain: Ed25519KeyPair,
    hashing: hmac::Key,
    handles: hmac::Key,
    data: [u8; 32],
    /// Tells these keys from any others, and reveals nothing of them.
    fingerprint: String,
}

impl Keys {
    pub fn load(folder: &Path) -> Result<Self, Problem> {
        let (signing, hashing, data) =
            (read(folder, SIGNING)?, read(folder, HASHING)?, read(folder, DATA)?);
        let (handles, chain) = (read(folder, HANDLES)?, read(folder, CHAIN)?);
        let pair = |seed: &[u8]| {
            Ed25519KeyPair::from_seed_unchecked(seed)
                .map_err(|_| Problem::error("a signing key is not an Ed25519 seed"))
        };
        Ok(Self {
            signing: pair(&signing)?,
            chain: pair(&chain)?,
            hashing: hmac::Key::new(hmac::HMAC_SHA256, &hashing),
            handles: hmac::Key::new(hmac::HMAC_SHA256, &handles),
            data,
            fingerprint: hex::encode(sha256(&[
                b"aegis keys",
                &signing,
                &hashing,
                &data,
                &handles,
                &chain,
            ])),
        })
    }

    /// Writes the keys that are missing. Only a folder without data may be given new keys.
    fn create(folder: &Path) -> std::io::Result<()> {
        for name in [SIGNING, HASHING, HANDLES, CHAIN, DATA] {
            let path = folder.join(format!("{name}.key"));
            if !path.try_exists()? {
                let secret = BASE64_STANDARD.encode(random::<32>()?);
                write_durably(&path, format!("{FORMAT} {name} {secret}\n").as_bytes())?;
            }
        }
        Ok(())
    }

    /// A hash that only this node can compute, since a plain hash of an email address can be
    /// guessed. `purpose` keeps equal values of different sorts apart.
    pub fn hash<'a>(&self, purpose: &str, pieces: impl IntoIterator<Item = &'a [u8]>) -> String {
        let mut text = *b"h1:................................";
        let tag = sign(&self.hashing, purpose, pieces);
        let _ = hex::encode_to_slice(tag.as_ref().split_at(16).0, text.split_at_mut(3).1);
        String::from_utf8_lossy(&text).into_owned()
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
        let tag = sign(&self.handles, purpose, pieces);
        u128::from_be_bytes(tag.as_ref().first_chunk().copied().unwrap_or_default())
    }

    /// The cipher of one segment, derived from the data key and the segment's random salt.
    pub fn cipher(&self, salt: &[u8]) -> Option<Cipher> {
        let extracted = hkdf::Salt::new(hkdf::HKDF_SHA256, salt).extract(&self.data);
        let key = extracted.expand(&[b"aegis journal"], &aead::AES_256_GCM).ok()?;
        Some(Cipher(aead::LessSafeKey::new(key.into())))
    }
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

fn read(folder: &Path, name: &str) -> Result<[u8; 32], Problem> {
    let path = folder.join(format!("{name}.key"));
    let problem = |cause: String| {
        Problem::error(format!("cannot read the key {}: {cause}", path.display()))
            .help("restore the keys folder from a backup; new keys could not open this node's data")
    };
    let text = crate::source::read_text(&path).map_err(|error| problem(error.to_string()))?;
    let encoded = text.trim().strip_prefix(&format!("{FORMAT} {name} "));
    (encoded.and_then(|encoded| BASE64_STANDARD.decode(encoded).ok()?.try_into().ok()))
        .ok_or_else(|| problem("it is damaged, or a later version wrote it".into()))
}
