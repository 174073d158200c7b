//! Choosing the segment for a new replica.

mod choice;
mod targets;

pub use self::choice::{Placement, PlacementRequest, Run};
pub use self::targets::{HostId, Site, Target, shortage};
