//! One gateway among many: joining a fleet, shipping the trace, and the hub that reads them all.

mod hub;
mod join;
mod shipper;

use std::time::Duration;

use serde::{Deserialize, Serialize};

pub use hub::{Hub, State};
pub use join::{Ground, open};
pub use shipper::Shipper;

use crate::call::{Mode, Name};
use crate::clock::Time;

/// What a gateway says of itself, each time that it ships.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct About {
    /// Its host's, which in Kubernetes is its pod's.
    pub name: String,
    pub is_hub: bool,
    pub version: String,
    pub mode: Mode,
    pub policy_version: Name,
    pub started: Time,
    /// What is wrong with it, in a few words each.
    pub problems: Vec<String>,
    pub records: u64,
    /// `None` if it does not ship its trace.
    pub shipped: Option<u64>,
    /// By the database's clock. All that it had recorded by then is shipped.
    pub shipped_as_of: Time,
    /// It has stopped in good order, and `records` is final.
    pub is_sealed: bool,
    /// How often it says this.
    pub every: Duration,
    /// How far its clock is ahead of the database's, in microseconds.
    pub skew: i64,
}
