//! The origin of one version of a memory item. The gateway assigns all of it.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use super::{Label, Name};
use crate::clock::Time;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Provenance {
    pub writer: Name,
    pub author: Author,
    pub session: String,
    pub labels: BTreeSet<Label>,
    pub written_at: Time,
    /// The id of the decision record that let the write through.
    pub record: String,
    pub policy_version: Name,
    pub parent_span: Option<String>,
    pub content_hash: String,
    /// An agent, an end user, or a session's keyed hash.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub owner: Option<String>,
    /// The id of the record by which a person took it out of quarantine.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub confirmed: Option<String>,
    /// That of the record by which a person left it there for good.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub discarded: Option<String>,
    /// That of the operator's record, if a rollback, a restore or a replay wrote it.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub restored: Option<String>,
    /// Then, the `record` of the version that it is a copy of.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub copy_of: Option<String>,
}

impl Provenance {
    /// The label of what was written to a store behind the gateway's back.
    pub const UNVERIFIED: &str = "unverified";
    /// Its writer. No agent can have this name.
    pub const NOBODY: &str = "?";
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Author {
    #[default]
    Model,
    System,
    Human,
}

impl Author {
    pub const ALL: [Self; 3] = [Self::Model, Self::System, Self::Human];

    pub fn name(self) -> &'static str {
        match self {
            Self::Model => "model",
            Self::System => "system",
            Self::Human => "human",
        }
    }

    pub fn is_model(&self) -> bool {
        *self == Self::Model
    }
}
