//! What a watch reports.

use std::fmt;
use std::ops::Range;
use std::sync::Arc;

use kvmesh_protocol::{KeyRun, Tier};

/// One step of a [`Watch`](crate::Watch).
///
/// Events maintain a set of (namespace, key, host, tier). One may add what the set already has, or
/// remove what it lacks.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum Event {
    /// The key can now be read from this host and tier.
    Stored(Change),
    /// The key can no longer be read from this host and tier.
    Removed(Change),
    /// Events were missed, so the set is no longer known. The watch has started again from now.
    Lagged,
    /// Everything that was stored when the watch started, or last lagged, has been reported.
    Synced,
}

/// The key and place that an [`Event`] concerns.
///
/// It shares its memory with the events that arrived with it, so copy the key to keep it.
#[derive(Clone)]
pub struct Change {
    run: Arc<KeyRun>,
    key: Range<usize>,
}

impl Change {
    /// The key's namespace.
    pub fn namespace(&self) -> &str {
        &self.run.namespace
    }

    /// The key.
    pub fn key(&self) -> &str {
        &self.run.keys[self.key.clone()]
    }

    /// The host of the store.
    pub fn host(&self) -> &str {
        &self.run.host
    }

    /// The kind of medium.
    pub fn tier(&self) -> Tier {
        self.run.tier
    }

    /// The masters' log index as of which this holds. Several events may share one.
    pub fn index(&self) -> u64 {
        self.run.index
    }
}

impl fmt::Debug for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Change")
            .field("namespace", &self.namespace())
            .field("key", &self.key())
            .field("host", &self.host())
            .field("tier", &self.tier())
            .field("index", &self.index())
            .finish()
    }
}

impl Event {
    /// `stored`, `removed`, `lagged` or `synced`.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Stored(_) => "stored",
            Self::Removed(_) => "removed",
            Self::Lagged => "lagged",
            Self::Synced => "synced",
        }
    }

    /// The key and place, if it concerns one.
    pub fn change(&self) -> Option<&Change> {
        match self {
            Self::Stored(change) | Self::Removed(change) => Some(change),
            Self::Lagged | Self::Synced => None,
        }
    }

    /// Appends an event for each key. `None` if the lengths do not fit the keys.
    pub(crate) fn extend_from_wire(events: &mut Vec<Self>, run: KeyRun) -> Option<()> {
        let (run, mut end) = (Arc::new(run), 0);
        for &length in &run.lengths {
            let key = end..end + usize::from(length);
            end = run.keys.get(key.clone()).map(|_| key.end)?;
            let change = Change { run: run.clone(), key };
            events.push(if run.stored { Self::Stored(change) } else { Self::Removed(change) });
        }
        Some(())
    }
}
