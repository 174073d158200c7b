//! Describing replicas to the clients and stores that must reach them.

use std::collections::BTreeMap;

use kvmesh_protocol as protocol;

use super::context::Context;
use super::convert::wire_extents;
use crate::catalog::Catalog;
use crate::catalog::record::Replica;
use crate::catalog::types::{Extents, MediumId, OwnExtents, Route};

/// The extents that hold an object's bytes. An empty one has none, whatever it is charged.
pub fn data_extents(replica: &Replica, size: u64) -> Extents {
    if size == 0 { Extents::new() } else { replica.place.extents(size) }
}

/// The routes of one answer.
#[derive(Default)]
pub struct Routes {
    list: Vec<protocol::Route>,
    positions: BTreeMap<MediumId, u32>,
}

impl Routes {
    /// Where a replica is, unless it is on a disk or its segment is gone.
    pub fn place(
        &mut self,
        cx: &Context,
        replica: &Replica,
        size: u64,
    ) -> Option<protocol::Placement> {
        let route = match self.positions.get(&replica.medium) {
            Some(&position) => position,
            None => {
                let position = self.list.len() as u32;
                self.list.push(route(cx, replica.medium)?.into());
                self.positions.insert(replica.medium, position);
                position
            }
        };
        let extents = wire_extents(&data_extents(replica, size));
        Some(protocol::Placement { replica: replica.id().into(), route, extents })
    }

    pub fn into_list(self) -> Vec<protocol::Route> {
        self.list
    }
}

/// How to reach a segment, unless it is gone.
pub fn route(cx: &Context, medium: MediumId) -> Option<Route> {
    let segment = cx.catalog.segments().get(&medium)?;
    let offer = &cx.catalog.stores()[&segment.store].registration.offer;
    Some(Route {
        store: segment.store,
        address: offer.address.clone(),
        incarnation: offer.incarnation,
        region: segment.region,
        host: offer.host.clone(),
        tier: segment.tier,
        suspect: cx.is_suspect(segment.store),
    })
}

/// A replica in memory, as its own store names it.
pub fn own_extents(catalog: &Catalog, replica: &Replica, size: u64) -> OwnExtents {
    let region = catalog.segments()[&replica.medium].region;
    OwnExtents { region, extents: data_extents(replica, size) }
}
