//! A policy folder as one signed file.
//!
//! Its first line has the format, the public key and the signature of the rest, which is JSON.

use base64::prelude::{BASE64_STANDARD, Engine};
use ring::signature::{ED25519, Ed25519KeyPair, KeyPair, UnparsedPublicKey};
use serde::{Deserialize, Serialize};

use super::Written;
use crate::call::Name;
use crate::config::BundleSource;
use crate::source::Problem;

const FORMAT: &str = "aegis-bundle 1";
const KEY: &str = "aegis-bundle-key 1 ";

#[derive(Debug, Serialize, Deserialize)]
pub struct Signed {
    /// So that one team's bundle cannot stand in for another's.
    pub name: Name,
    /// A later bundle has a greater one.
    pub serial: u64,
    #[serde(flatten)]
    pub written: Written,
}

pub struct BundleKey(Ed25519KeyPair);

impl BundleKey {
    /// The text of a new key's file.
    pub fn invent() -> std::io::Result<String> {
        Ok(format!("{KEY}{}\n", BASE64_STANDARD.encode(crate::keys::random::<32>()?)))
    }

    pub fn parse(text: &str) -> Result<Self, Problem> {
        let seed =
            text.trim().strip_prefix(KEY).and_then(|it| BASE64_STANDARD.decode(it.trim()).ok());
        seed.and_then(|it| Ed25519KeyPair::from_seed_unchecked(&it).ok()).map(Self).ok_or_else(
            || {
                Problem::error("this is no key for bundles")
                    .help("`aegis policy key FILE` makes one")
            },
        )
    }

    pub fn public(&self) -> String {
        [BundleSource::MARK, &BASE64_STANDARD.encode(self.0.public_key())].concat()
    }

    pub fn sign(&self, bundle: &Signed) -> String {
        let body = serde_json::json!(bundle).to_string();
        let signature = BASE64_STANDARD.encode(self.0.sign(statement(&body).as_bytes()));
        format!("{FORMAT} {} {signature}\n{body}\n", self.public())
    }
}

impl Signed {
    /// The error says why it is refused, and quotes nothing.
    pub fn open(text: &str, source: &BundleSource) -> Result<Self, String> {
        let parts = || {
            let (head, body) = text.trim().split_once('\n')?;
            let (_, signature) =
                head.strip_prefix(FORMAT)?.strip_prefix(' ')?.trim().split_once(' ')?;
            Some((BASE64_STANDARD.decode(signature).ok()?, body))
        };
        let (signature, body) = parts().ok_or("it is no bundle, or a later version wrote it")?;
        let signs = |key| {
            UnparsedPublicKey::new(&ED25519, key)
                .verify(statement(body).as_bytes(), &signature)
                .is_ok()
        };
        source
            .keys
            .iter()
            .any(signs)
            .then_some(())
            .ok_or("none of the config's `keys` has signed it, or it was changed since")?;
        let bundle: Self = serde_json::from_str(body).or(Err("a later version wrote it"))?;
        match bundle.name == source.name {
            true => Ok(bundle),
            false => Err(format!("it is the bundle `{}`, and not `{}`", bundle.name, source.name)),
        }
    }
}

fn statement(body: &str) -> String {
    format!("{FORMAT}\n{body}")
}
