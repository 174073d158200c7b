//! Turning replicas into what callers need to reach them.

use std::collections::BTreeMap;

use kvmesh_protocol::{Extents, OwnExtents, Placement, Route};

use crate::catalog::record::{MediumId, Replica};
use crate::state::State;

/// The extents that hold an object's bytes. An empty one has none, whatever it is charged.
pub fn data_extents(replica: &Replica, size: u64) -> Extents {
    if size == 0 { Extents::new() } else { replica.place.extents(size) }
}

/// The routes of one answer.
#[derive(Default)]
pub struct Routes {
    list: Vec<Route>,
    positions: BTreeMap<MediumId, u32>,
}

impl Routes {
    /// Where a replica is, unless it is on a disk or its segment is gone.
    pub fn place(&mut self, state: &State, replica: &Replica, size: u64) -> Option<Placement> {
        let route = match self.positions.get(&replica.medium) {
            Some(&position) => position,
            None => {
                let position = self.list.len() as u32;
                self.list.push(state.route(replica.medium)?);
                self.positions.insert(replica.medium, position);
                position
            }
        };
        Some(Placement { replica: replica.id(), route, extents: data_extents(replica, size) })
    }

    pub fn into_list(self) -> Vec<Route> {
        self.list
    }
}

impl State {
    pub(super) fn route(&self, medium: MediumId) -> Option<Route> {
        let segment = self.catalog.segments.get(&medium)?;
        let join = &self.catalog.stores[&segment.store].membership.join;
        Some(Route {
            store: segment.store,
            address: join.address.clone(),
            incarnation: join.incarnation,
            region: segment.region,
            host: join.host.clone(),
            tier: segment.tier,
            doubtful: self.is_silent(segment.store) || self.is_doubted(segment.store),
        })
    }

    /// A replica in memory, as its own store names it.
    pub(super) fn own_extents(&self, replica: &Replica, size: u64) -> OwnExtents {
        let region = self.catalog.segments[&replica.medium].region;
        OwnExtents { region, extents: data_extents(replica, size) }
    }
}
