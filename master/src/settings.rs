//! What an operator can tune. None of it changes how a log is applied.

use std::num::NonZeroU16;
use std::time::Duration;

use crate::catalog::ClusterVersion;
use crate::eviction::{Evictor, Lru};

/// Which objects leave first.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EvictionPolicy {
    /// The best policy of this release.
    #[default]
    Default,
    /// The least recently used.
    Lru,
}

impl EvictionPolicy {
    pub(crate) fn evictor(self) -> Evictor {
        match self {
            Self::Default => Evictor::default(),
            Self::Lru => Evictor::new(Box::new(Lru)),
        }
    }
}

/// How a leader decides. The masters of one group may differ in these.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Settings {
    /// A store that is silent for this long gets no new replicas.
    pub suspect_after: Duration,
    /// A store that is silent for this long is away: its replicas are no longer counted on. Below
    /// cluster version 3, those in its memory are lost.
    pub lost_after: Duration,
    /// A writer that is silent for this long is given up.
    pub writer_timeout: Duration,
    /// How long the catalog keeps the contents of a disk whose store is away.
    pub disk_kept_for: Duration,
    /// How long the catalog keeps the contents of the memory of a store that is away.
    pub memory_kept_for: Duration,
    /// Which objects leave first.
    pub eviction: EvictionPolicy,
    /// The share of the pool, from 0 to 1, that holds may cover.
    pub hold_share: f64,
    /// How fast repair and drain copy, in the whole cluster.
    pub repair_bytes_per_second: u64,
    /// Whether a lookup or commit is answered before its effect on holds and on the eviction order
    /// is worked out. It lowers latency, and changes no result.
    pub defer_bookkeeping: bool,
    /// The memory for recent events. A watcher that is further behind must start again.
    pub event_backlog_bytes: usize,
    /// The highest cluster version that this master reports and accepts, if that is to be lower
    /// than its release supports. It keeps a rollback to an older release possible.
    pub max_cluster_version: Option<NonZeroU16>,
}

impl Settings {
    pub(crate) fn supported_version(&self) -> ClusterVersion {
        let cap = self.max_cluster_version.map_or(u16::MAX, NonZeroU16::get);
        ClusterVersion::LATEST.min(ClusterVersion(cap))
    }
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            suspect_after: Duration::from_secs(1),
            lost_after: Duration::from_secs(10),
            writer_timeout: Duration::from_secs(5),
            disk_kept_for: Duration::from_secs(24 * 60 * 60),
            memory_kept_for: Duration::from_secs(60 * 60),
            eviction: EvictionPolicy::Default,
            hold_share: 0.5,
            repair_bytes_per_second: 512 << 20,
            defer_bookkeeping: true,
            event_backlog_bytes: 32 << 20,
            max_cluster_version: None,
        }
    }
}
