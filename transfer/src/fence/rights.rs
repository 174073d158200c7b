//! What the secret that a caller has proved allows it.

use std::sync::Arc;

use kvmesh_wire::audit::{self, Actor};
use kvmesh_wire::credential::Principal;

use super::Refusal;

/// A listener's view of one caller. Regions belong to no team, so a caller that was admitted may
/// read them all.
#[derive(Clone)]
pub(crate) struct Rights {
    pub principal: Principal,
    pub read_only: bool,
    /// Its address, for the audit trail.
    pub from: Arc<str>,
}

impl Rights {
    /// Denies an `action` that `writes`, if the caller may only read.
    pub fn check(&self, writes: bool, action: &str) -> Result<(), Refusal> {
        if !(writes && self.read_only) {
            return Ok(());
        }
        audit::denial(Actor::Proved(self.principal), &self.from, action, "it is read-only");
        Err(Refusal::read_only(self.principal, action))
    }
}
