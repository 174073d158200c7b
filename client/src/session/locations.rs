//! The locations that lookups found, which save the following get a round trip.

use std::sync::Arc;

use dashmap::DashMap;
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{Location, Route};

const MAX_CACHED_LOCATIONS: usize = 65_536;

/// The routes that the locations of one answer refer to by index.
pub(crate) struct RouteTable {
    pub cluster: ClusterId,
    pub routes: Vec<Route>,
}

/// An object's location, and the size of its value if what is stored is packed.
pub(crate) type Whereabouts = (Location, Option<u64>);

/// Each location is used for one get. It may be stale by then, which that get's confirm reveals.
#[derive(Default)]
pub(crate) struct LocationCache(DashMap<String, (Arc<RouteTable>, Whereabouts)>);

impl LocationCache {
    pub fn extend<'k>(
        &self,
        table: RouteTable,
        found: impl Iterator<Item = (&'k str, Whereabouts)>,
    ) {
        if self.0.len() >= MAX_CACHED_LOCATIONS {
            self.0.clear();
        }
        let table = Arc::new(table);
        for (key, location) in found {
            self.0.insert(key.to_owned(), (table.clone(), location));
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn take(&self, key: &str) -> Option<(Arc<RouteTable>, Whereabouts)> {
        self.0.remove(key).map(|(_, cached)| cached)
    }
}
