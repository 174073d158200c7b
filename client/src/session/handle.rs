//! The settings that can differ between handles on one session.

use std::sync::Arc;
use std::time::Duration;

use kvmesh_transfer::Cancel;

use super::locations::LocationCache;
use super::state::SharedSession;

/// All that a call needs to know of the `Client` that it was made on.
#[derive(Clone)]
pub(crate) struct Handle {
    pub session: SharedSession,
    pub namespace: Arc<str>,
    pub locations: Arc<LocationCache>,
    pub timeout: Duration,
    pub hold: Duration,
    /// The CUDA stream that GPU copies follow.
    pub stream: u64,
    pub cancel: Option<Cancel>,
}
