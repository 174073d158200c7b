//! Preparing the stores of this host, so that the first transfer is as fast as later ones.

use std::time::Instant;

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::{Request, StoreState};

use super::call::{Call, payload};
use crate::Result;
use crate::session::{ANSWER_WITHIN, Handle};

/// Returns how many stores it found. One that fails does not stop the others.
pub(crate) fn warm(handle: &Handle) -> Result<usize> {
    let call = Call::begin(handle, 0, 0)?;
    let mut stores = payload!(call.ask(Request::Status)?, Status)?.stores;
    stores.retain(|store| store.host == call.session.host && store.state == StoreState::Up);
    let outcomes: Vec<_> = stores.iter().map(|store| warm_store(&call, &store.address)).collect();
    outcomes.into_iter().collect::<Result<()>>().map(|()| stores.len())
}

fn warm_store(call: &Call, address: &Address) -> Result<()> {
    call.check()?;
    let (engine, soon) =
        (&call.session.engine, || call.deadline.min(Instant::now() + ANSWER_WITHIN));
    // Gets and puts name the incarnation, and share mappings only with a peer that does too.
    let peer = engine.peer(address, Some(engine.peer(address, None).incarnation(soon())?));
    for region in peer.regions(soon())? {
        peer.warm_in_background(region.id, call.deadline, call.handle.cancel.as_ref())?;
    }
    Ok(())
}
