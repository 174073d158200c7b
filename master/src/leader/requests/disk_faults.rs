//! What stores say of their failing disks.

use kvmesh_protocol::{DiskFault, Poll};

use crate::leader::context::Context;

const MAX_CHARS: usize = 256;

/// Takes them from a poll that was accepted. It keeps no more than a status can show, whatever the
/// store sends.
pub fn note(cx: &mut Context, poll: &Poll) {
    let store = poll.member.store.into();
    let disks = cx.catalog.stores().get(&store).map_or(0, |it| it.registration.disks.len());
    if disks == 0 {
        return;
    }
    let short = |text: &str| text.chars().take(MAX_CHARS).collect();
    let faults = poll.disk_faults.0.iter().flatten().take(disks).map(|fault| DiskFault {
        disk: fault.disk,
        path: short(&fault.path),
        cause: short(&fault.cause),
    });
    cx.liveness.on_disk_faults(store, faults.collect());
}
