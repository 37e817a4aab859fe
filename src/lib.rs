//! Aegis, a sidecar policy gateway for the tool calls and memory of AI agents.
//!
//! The product's interface is its binary, so this library exports only the entry point.

#![warn(
    clippy::expect_used,
    clippy::indexing_slicing,
    clippy::panic,
    clippy::string_slice,
    clippy::unreachable,
    clippy::unwrap_used
)]

mod approval;
mod call;
mod cli;
mod clock;
mod config;
mod dlp;
mod evidence;
mod fleet;
mod gateway;
mod handles;
mod identity;
mod incident;
mod json;
mod keys;
mod limits;
mod memory;
mod policy;
mod protocol;
mod recent;
mod rollout;
mod segment;
mod server;
mod services;
mod session;
mod source;
mod state;
mod stores;
mod sync;
mod telemetry;
mod trace;
#[cfg(any(test, feature = "unstable"))]
pub mod unstable;
mod upstream;

pub use cli::run;
