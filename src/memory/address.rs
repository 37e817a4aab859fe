//! Which item a key names, for whom, and how it is known without its key.

use std::fmt;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

use super::Memory;
use crate::call::{Caller, Code, Name, Refusal, is_name};
use crate::config::{Namespace, Owner};
use crate::keys::Keys;

pub const MAX_KEY: usize = 1024;
/// So many of a key's folders narrow a listing. The rest of a prefix is found by reading.
const FOLDERS: usize = 4;

#[derive(Clone, Debug)]
pub struct Address {
    pub namespace: Name,
    pub key: String,
    pub owner: Option<String>,
    /// The record's `memory_key`.
    pub hash: String,
}

/// `NAMESPACE/MEMORY_KEY/VERSION`. It holds no content. For a store, the namespace is its upstream.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub struct Reference {
    pub namespace: Name,
    pub hash: String,
    /// `None` is the newest.
    pub version: Option<u64>,
}

/// Whose items a caller has in a namespace. `None` is everyone's.
pub fn owner_of(
    namespace: &Namespace,
    caller: &Caller,
    keys: &Keys,
) -> Result<Option<String>, Refusal> {
    let nobody = "this memory is kept for each end user, and the call names none";
    Ok(Some(match namespace.owner {
        Owner::Shared => return Ok(None),
        Owner::Agent => caller.agent.to_string(),
        Owner::User => caller.user.clone().ok_or_else(|| Refusal::new(Code::NotOwner, nobody))?,
        Owner::Session => keys.session(&caller.agent, caller.session.as_deref()),
    }))
}

impl Memory {
    /// Normalises the key as a path is.
    pub fn address(&self, namespace: &str, key: &str, caller: &Caller) -> Result<Address, Refusal> {
        let steps: Vec<_> = key.split('/').filter(|step| !step.is_empty()).collect();
        let key = steps.join("/");
        let reason = if key.is_empty() || key.len() > MAX_KEY {
            format!("a key is 1 to {MAX_KEY} bytes")
        } else if key.contains(char::is_control) || steps.iter().any(|it| matches!(*it, "." | ".."))
        {
            "a key has no control character, and no `.` or `..` between its slashes".into()
        } else {
            let (name, settings) = self.namespace(namespace)?;
            return Ok(self.locate(name, key, owner_of(settings, caller, &self.keys)?));
        };
        Err(Refusal::new(Code::Malformed, reason))
    }

    pub(super) fn locate(&self, namespace: &Name, key: String, owner: Option<String>) -> Address {
        let pieces =
            [&**namespace, &key].into_iter().chain(self.scope(namespace, owner.as_deref()));
        let hash = self.keys.hash("memory key", pieces.map(str::as_bytes));
        Address { namespace: namespace.clone(), key, owner, hash }
    }

    /// The start of the store's keys for the items whose own keys start with `prefix`.
    pub(super) fn listing(&self, namespace: &str, owner: Option<&str>, prefix: &str) -> String {
        let mut start = format!("listed/{namespace}/");
        start += &match owner {
            Some(_) => self.keys.hash("owner", self.scope(namespace, owner).map(str::as_bytes)),
            None => "-".into(),
        };
        for (end, _) in prefix.match_indices('/').take(FOLDERS) {
            let pieces = [start.as_bytes(), prefix.as_bytes().get(..end).unwrap_or_default()];
            let folder = self.keys.hash("folder", pieces);
            start.extend(["/", folder.get(3..11).unwrap_or_default()]);
        }
        start + "/"
    }

    /// An agent and an end user of the same name are not one owner.
    fn scope<'a>(
        &self,
        namespace: &str,
        owner: Option<&'a str>,
    ) -> impl Iterator<Item = &'a str> + use<'a> {
        let sort = match self.config.memory.get(namespace).map(|namespace| namespace.owner) {
            Some(Owner::Agent) => "agent",
            Some(Owner::User) => "user",
            _ => "session",
        };
        owner.into_iter().flat_map(move |owner| [sort, owner])
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.namespace, self.hash)?;
        self.version.map_or(Ok(()), |version| write!(f, "/{version}"))
    }
}

impl FromStr for Reference {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let read = || {
            let mut steps = text.trim().trim_end_matches('/').splitn(3, '/');
            let namespace = steps.next().filter(|name| is_name(name))?.into();
            let hash = steps.next()?.to_ascii_lowercase();
            hex::decode(hash.strip_prefix("h1:")?).ok().filter(|bytes| bytes.len() == 16)?;
            Some(Self { namespace, hash, version: steps.next().map(str::parse).transpose().ok()? })
        };
        read().ok_or("a reference is NAMESPACE/MEMORY_KEY/VERSION, as a write gives it")
    }
}

impl From<Reference> for String {
    fn from(reference: Reference) -> Self {
        reference.to_string()
    }
}

impl TryFrom<String> for Reference {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        text.parse()
    }
}
