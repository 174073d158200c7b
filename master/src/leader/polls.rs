//! Stores' polls: their heartbeats, their reports and their orders.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvmesh_protocol::limits::{MAX_KEYS_PER_CALL, check_count};
use kvmesh_protocol::{
    Absence, CheckDisk, Copied, CopyOrder, CopyPath, DiskId, Order, OrderId, Poll, Refusal,
    ReplicaId, Report, Response, StoreId,
};

use super::{Outcome, Proof, ROUND};
use crate::catalog::Standing;
use crate::catalog::record::{CopyJob, Record};
use crate::state::State;

/// The most discards that wait for one disk. The store finds any others by asking.
const MAX_DISCARDS: usize = 1 << 17;

/// An answer takes no further copy once it has this many extents, so that it fits a frame.
const MAX_ORDERED_EXTENTS: usize = 1 << 18;

struct Parked {
    request_id: u64,
    working: BTreeSet<OrderId>,
    reported: bool,
    until: Duration,
}

/// What waits to go to one store.
#[derive(Default)]
pub struct Mailbox {
    poll: Option<Parked>,
    discards: BTreeMap<DiskId, Vec<ReplicaId>>,
}

fn extents_in(path: &CopyPath) -> usize {
    match path {
        CopyPath::Pull { from, to, .. } => from.len() + to.extents.len(),
        CopyPath::Demote { from: own, .. } | CopyPath::Promote { to: own, .. } => own.extents.len(),
    }
}

impl State {
    /// Takes in a poll. It is answered at the end of this call, or of a later one.
    pub(super) fn poll(&mut self, request_id: u64, poll: &Poll) -> Result<(), Refusal> {
        check_count("orders", poll.working.len() + poll.reports.len(), MAX_KEYS_PER_CALL)?;
        let store = self.member(poll.member)?;
        if self.is_silent(store) {
            self.leader.targets = None;
        }
        self.end_poll(store);
        let now = self.leader.now;
        let wait = (Poll::LONGEST_WAIT - 2 * ROUND).min(self.settings.suspect_after / 4);
        let (working, reported) =
            (poll.working.iter().copied().collect(), !poll.reports.is_empty());
        let watch = self.watch(store);
        (watch.heard, watch.disconnected) = (now, false);
        watch.mailbox.poll = Some(Parked { request_id, working, reported, until: now + wait });
        for &report in &poll.reports {
            match report {
                Report::Fenced(epoch) => {
                    let quarantines = &self.catalog.stores[&store].quarantines;
                    if let Some(writer) = self.writer_of(epoch)
                        && quarantines.contains_key(&writer)
                    {
                        self.decide(Record::Fenced(store, writer));
                    }
                }
                Report::Copied(replica, copied) => self.finish_copy(store, replica, copied),
            }
        }
        self.leader.pressed.insert(store);
        self.leader.stirred.insert(store);
        Ok(())
    }

    pub(super) fn check_disk(&self, CheckDisk { member, disk, replicas }: &CheckDisk) -> Outcome {
        check_count("replicas", replicas.len(), MAX_KEYS_PER_CALL)?;
        let store = &self.catalog.stores[&self.member(*member)?];
        let mut disks = store.membership.disks.iter().map(|at| (*at, &self.catalog.disks[at]));
        let (medium, disk) = disks.find(|(_, known)| known.id == *disk).ok_or_else(|| {
            Refusal::Invalid("the store did not offer this disk when it joined".into())
        })?;
        let is_wanted = |replica: &ReplicaId| match disk.replicas.get(replica) {
            Some(_) => true,
            None => store.copies.get(replica).is_some_and(|job| job.target.medium == medium),
        };
        Ok(Response::Flags(replicas.iter().map(is_wanted).collect()))
    }

    pub(super) fn start_copy(&mut self, store: StoreId, job: CopyJob) {
        self.decide(Record::CopyStarted(store, Box::new(job)));
        self.leader.stirred.insert(store);
    }

    /// Answers the polls of the stores that have orders or have reported.
    pub(super) fn send_orders(&mut self) {
        for (medium, replica) in self.catalog.discarded.drain(..) {
            if let Some(disk) = self.catalog.disks.get(&medium)
                && let Some(watch) = self.leader.watches.get_mut(&disk.store)
            {
                let discards = watch.mailbox.discards.entry(disk.id).or_default();
                discards.extend((discards.len() < MAX_DISCARDS).then_some(replica));
                self.leader.stirred.insert(disk.store);
            }
        }
        while let Some(store) = self.leader.stirred.pop_first() {
            let watch = self.leader.watches.get_mut(&store);
            let Some(poll) = watch.and_then(|watch| watch.mailbox.poll.take()) else { continue };
            let orders = self.orders(store, &poll.working);
            if orders.is_empty() && !poll.reported {
                self.watch(store).mailbox.poll = Some(poll);
            } else {
                // A deposed leader could repeat a copy whose target has long been given to others.
                self.answer(poll.request_id, Response::Orders(orders), Proof::Replication);
            }
        }
    }

    /// Answers a store's parked poll, if it has one, with no orders.
    pub(super) fn end_poll(&mut self, store: StoreId) {
        if let Some(poll) = self.watch(store).mailbox.poll.take() {
            self.answer(poll.request_id, Response::Orders(Vec::new()), Proof::Nothing);
        }
    }

    pub(super) fn end_long_polls(&mut self) {
        let now = self.leader.now;
        let long = self.leader.watches.iter().filter_map(|(&store, watch)| {
            watch.mailbox.poll.as_ref().is_some_and(|poll| poll.until <= now).then_some(store)
        });
        long.collect::<Vec<_>>().into_iter().for_each(|store| self.end_poll(store));
    }

    fn orders(&mut self, id: StoreId, working: &BTreeSet<OrderId>) -> Vec<Order> {
        let discards = std::mem::take(&mut self.watch(id).mailbox.discards).into_iter();
        let mut orders: Vec<_> = discards.map(|(disk, list)| Order::Discard(disk, list)).collect();
        let store = &self.catalog.stores[&id];
        let epochs = store.quarantines.keys().map(|&writer| self.epoch_of(writer));
        orders
            .extend(epochs.filter(|&it| !working.contains(&OrderId::Fence(it))).map(Order::Fence));
        let mut extents = 0;
        for (&replica, CopyJob { size, path, .. }) in &store.copies {
            if extents < MAX_ORDERED_EXTENTS && !working.contains(&OrderId::Copy(replica)) {
                extents += extents_in(path);
                orders.push(Order::Copy(CopyOrder { replica, size: *size, path: path.clone() }));
            }
        }
        orders
    }

    fn finish_copy(&mut self, store: StoreId, replica: ReplicaId, copied: Copied) {
        let Some(job) = self.catalog.stores[&store].copies.get(&replica) else { return };
        let &CopyJob { slot, source, size, .. } = job;
        let promotes = matches!(job.path, CopyPath::Promote { .. });
        let landed = match (copied, job.target.on_disk()) {
            (Copied::InMemory, false) => Some(0),
            (Copied::OnDisk(checksum), true) => Some(checksum),
            _ => None,
        };
        // While the source exists its bytes are intact, so the copy of them is right.
        let source_medium =
            self.catalog.owner(slot, source).and_then(|it| it.replicas.medium_of(source));
        let kept = landed.is_some() && source_medium.is_some();
        self.leader.totals.counters.count_copy(&job.path, kept, size);
        self.decide(Record::CopyEnded { store, replica, kept, checksum: landed.unwrap_or(0) });
        self.stop_sparing(slot);
        if kept {
            if promotes {
                self.raise_shield(store, slot, replica);
            }
            self.mend(slot);
        } else if let Some(disk) = source_medium
            && promotes
            && copied == Copied::SourceDamaged
        {
            match self.standing(slot) {
                Standing::InMemory => self.decide(Record::ReplicaDropped(slot, disk)),
                _ => self.drop_object(slot, Absence::Lost),
            }
        }
    }
}
