//! This client's own view of which stores it can reach.

use std::time::{Duration, Instant};

use dashmap::DashMap;
use kvmesh_protocol::StoreId;

/// How long a store is tried last after a failure to reach it.
pub(super) const UNHEALTHY_FOR: Duration = Duration::from_secs(5);

/// Gets prefer replicas on healthy stores, and puts ask the leader to avoid the others. It reads no
/// clock: callers pass the time.
#[derive(Default)]
pub(crate) struct StoreHealth {
    unhealthy_until: DashMap<StoreId, Instant>,
}

impl StoreHealth {
    pub fn note_failure(&self, store: StoreId, now: Instant) {
        self.unhealthy_until.retain(|_, until| *until > now);
        self.unhealthy_until.insert(store, now + UNHEALTHY_FOR);
    }

    pub fn is_healthy(&self, store: StoreId, now: Instant) -> bool {
        self.unhealthy_until.get(&store).is_none_or(|until| *until <= now)
    }

    pub fn unhealthy(&self, now: Instant) -> Vec<StoreId> {
        self.unhealthy_until.iter().filter(|it| *it.value() > now).map(|it| *it.key()).collect()
    }
}
