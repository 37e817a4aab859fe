//! From shadow mode to enforcing: what the rules did, what they would do, and what they should be.

mod cases;
mod draft;
mod explain;
mod fuzz;
mod report;
mod tallies;
mod tally;
mod typed;

pub use cases::{Suite, Tested};
pub use draft::{Draft, draft};
pub use explain::Explanation;
pub use fuzz::{Fuzzed, Fuzzing, Sort};
pub use report::{Report, Row};
pub use tallies::Tallies;
pub use tally::Filter;
pub use typed::{Bench, Offline, Typed};
