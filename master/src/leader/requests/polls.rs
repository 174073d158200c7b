//! Stores' polls, which are their heartbeats and carry their reports on finished orders.

use kvmesh_protocol::limits::{MAX_KEYS_PER_CALL, check_count};
use kvmesh_protocol::{self as protocol, CheckDisk, Copied, Poll, Refusal, Report, Response};

use super::stores::identify;
use crate::catalog::record::{CopyJob, Record};
use crate::catalog::types::{Absence, CopyPath, ReplicaId, StoreId};
use crate::leader::components::Components;
use crate::leader::context::{Context, Handled};
use crate::leader::output::RequestId;

/// Handles a poll. It is answered at the end of this call, or of a later one.
pub fn poll(
    cx: &mut Context,
    parts: &mut Components,
    request_id: RequestId,
    poll: &Poll,
) -> Result<(), Refusal> {
    check_count("orders", poll.working.len() + poll.reports.len(), MAX_KEYS_PER_CALL)?;
    let store = identify(cx, poll.member)?;
    cx.liveness.on_poll(store, cx.now);
    parts.orders.park(cx, store, request_id, poll);
    for &report in &poll.reports {
        match report {
            Report::Fenced(epoch) => {
                let quarantines = &cx.catalog.stores()[&store].quarantines;
                if let Some(writer) = cx.writer_of(epoch)
                    && quarantines.contains_key(&writer)
                {
                    cx.decide(Record::Fenced(store, writer));
                }
            }
            Report::Copied(replica, copied) => {
                finish_copy(cx, parts, store, replica.into(), copied)
            }
        }
    }
    cx.dirty.tiering.insert(store);
    Ok(())
}

pub fn check_disk(cx: &Context, CheckDisk { member, disk, replicas }: &CheckDisk) -> Handled {
    check_count("replicas", replicas.len(), MAX_KEYS_PER_CALL)?;
    let store = &cx.catalog.stores()[&identify(cx, *member)?];
    let mut disks = store.registration.disks.iter().map(|at| (*at, &cx.catalog.disks()[at]));
    let (medium, disk) = disks.find(|(_, known)| known.id == (*disk).into()).ok_or_else(|| {
        Refusal::Invalid("the store did not offer this disk when it joined".into())
    })?;
    let is_wanted = |&replica: &protocol::ReplicaId| match disk.replicas.get(&replica.into()) {
        Some(_) => true,
        None => store.copies.get(&replica.into()).is_some_and(|job| job.target.medium == medium),
    };
    Ok(Response::Flags(replicas.iter().map(is_wanted).collect()))
}

fn finish_copy(
    cx: &mut Context,
    parts: &mut Components,
    store: StoreId,
    replica: ReplicaId,
    copied: Copied,
) {
    let Some(job) = cx.catalog.stores()[&store].copies.get(&replica) else { return };
    let &CopyJob { slot, source, size, .. } = job;
    let promotes = matches!(job.path, CopyPath::Promote { .. });
    let landed = match (copied, job.target.on_disk()) {
        (Copied::InMemory, false) => Some(0),
        (Copied::OnDisk(checksum), true) => Some(checksum),
        _ => None,
    };
    // While the source exists its bytes are intact, so the copy of them is right.
    let source_medium = cx.catalog.owner(slot, source).and_then(|it| it.replicas.medium_of(source));
    let kept = landed.is_some() && source_medium.is_some();
    if kept && parts.spread.extras.was_ordered(slot, replica) {
        cx.stats.counters.hot_replicas_added += 1;
        cx.stats.counters.hot_copied_bytes += size;
    } else {
        cx.stats.counters.count_copy(&job.path, kept, size);
    }
    cx.decide(Record::CopyEnded { store, replica, kept, checksum: landed.unwrap_or(0) });
    parts.reclaimer.unskip(cx.catalog, slot);
    if kept {
        if cx.catalog.object(slot).replicas.on_disk().is_some() {
            parts.reclaimer.backed.insert(cx.catalog, slot);
        }
        if promotes {
            parts.tiering.on_promoted(cx, store, slot, replica);
        }
        let (repair, mut movers) = parts.repair();
        repair.repair(cx, &mut movers, slot);
    } else if let Some(disk) = source_medium
        && promotes
        && copied == Copied::SourceDamaged
    {
        let (catalog, replicas) = (&*cx.catalog, &cx.catalog.object(slot).replicas);
        let has_memory = replicas.in_memory().any(|it| catalog.remembers_medium(it.medium));
        match has_memory {
            true => cx.decide(Record::ReplicaDropped(slot, disk)),
            false => parts.reclaimer.drop_object(cx, slot, Absence::Lost),
        }
    }
}
