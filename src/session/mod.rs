//! What the gateway remembers of agents and their sessions, across restarts.

mod claims;
mod containment;
mod in_force;
mod marks;
mod suspension;

pub use claims::{Claim, Claims, Origin};
pub use containment::{Containment, Containments, Taint};
pub use marks::{Marks, Sessions, Visit};
pub use suspension::{Suspended, Suspension, Suspensions};
