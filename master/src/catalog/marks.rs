//! Per-object state that only the leader has. It is not logged.

/// What the leader tracks for one object.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Mark {
    pub holds: u32,
    /// Incremented when a marked object is dropped, so that a stale hold cannot affect the next
    /// object in its slot.
    pub generation: u16,
    /// It was promoted from disk for a reader that has not read it yet.
    pub promoted: bool,
    /// A lookup has counted a use, so the get that follows it must not count another.
    pub looked_up: bool,
}

impl Mark {
    pub fn protects(self) -> bool {
        self.holds > 0 || self.promoted
    }
}
