//! Preparing the stores of this host, so that the first transfer is as fast as later ones.

use kvmesh_protocol::{Request, StoreState};

use super::call::{Call, payload};
use crate::Result;
use crate::session::Handle;

/// Returns how many stores it found.
pub(crate) fn warm(handle: &Handle) -> Result<usize> {
    let call = Call::begin(handle, 0, 0)?;
    let (engine, mut stores) =
        (&call.session.engine, payload!(call.ask(Request::Status)?, Status)?.stores);
    stores.retain(|store| store.host == call.session.host && store.state == StoreState::Up);
    for store in &stores {
        // Gets and puts name the incarnation, and share mappings only with a peer that does too.
        let incarnation = engine.peer(&store.address, None).incarnation(call.deadline)?;
        let peer = engine.peer(&store.address, Some(incarnation));
        for region in peer.regions(call.deadline)? {
            peer.warm(region.id, call.deadline)?;
        }
    }
    Ok(stores.len())
}
