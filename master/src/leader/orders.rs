//! Delivering orders to stores. Each store keeps one long poll open, which is answered when there
//! is work for it.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvmesh_protocol::{self as protocol, CopyOrder, Order, OrderId, Poll, Response};

use super::context::{Context, TIMER_PERIOD};
use super::output::{Consistency, RequestId};
use crate::catalog::record::CopyJob;
use crate::catalog::types::{CopyPath, DiskId, StoreId};

/// The most discards that wait for one disk. The store finds any others with `CheckDisk`.
const MAX_DISCARDS: usize = 1 << 17;

/// An answer takes no further copy once it has this many extents, so that it fits a frame.
const MAX_ORDERED_EXTENTS: usize = 1 << 18;

struct ParkedPoll {
    request_id: RequestId,
    /// The orders that the store already has, which must not be sent again.
    working: BTreeSet<OrderId>,
    has_reports: bool,
    until: Duration,
}

/// Fences and copies are read from the catalog. Only discards are queued here.
#[derive(Default)]
pub struct Orders {
    polls: BTreeMap<StoreId, ParkedPoll>,
    discards: BTreeMap<StoreId, BTreeMap<DiskId, Vec<protocol::ReplicaId>>>,
}

fn extents_in(path: &CopyPath) -> usize {
    match path {
        CopyPath::Pull { from, to, .. } => from.len() + to.extents.len(),
        CopyPath::Demote { from: own, .. } | CopyPath::Promote { to: own, .. } => own.extents.len(),
    }
}

impl Orders {
    /// Keeps a poll until there is an answer for it, in place of the store's previous one.
    pub fn park(&mut self, cx: &mut Context, store: StoreId, request_id: RequestId, poll: &Poll) {
        self.end_poll(cx, store);
        let wait = (Poll::LONGEST_WAIT - 2 * TIMER_PERIOD).min(cx.settings.suspect_after / 4);
        let working = poll.working.iter().copied().collect();
        let has_reports = !poll.reports.is_empty();
        self.polls
            .insert(store, ParkedPoll { request_id, working, has_reports, until: cx.now + wait });
        cx.dirty.orders.insert(store);
    }

    /// Answers the polls of the stores that have orders, or that wait for their reports to commit.
    pub fn send(&mut self, cx: &mut Context) {
        for (medium, replica) in cx.catalog.take_discarded() {
            if let Some(disk) = cx.catalog.disks().get(&medium)
                && cx.catalog.stores().contains_key(&disk.store)
            {
                let list = self.discards.entry(disk.store).or_default().entry(disk.id).or_default();
                if list.len() < MAX_DISCARDS {
                    list.push(replica.into());
                }
                cx.dirty.orders.insert(disk.store);
            }
        }
        while let Some(store) = cx.dirty.orders.pop_first() {
            let Some(poll) = self.polls.remove(&store) else { continue };
            let orders = self.outstanding(cx, store, &poll.working);
            if orders.is_empty() && !poll.has_reports {
                self.polls.insert(store, poll);
            } else {
                // Otherwise a deposed leader could order a copy into space that was since reused.
                cx.output.answer(
                    poll.request_id,
                    Response::Orders(orders),
                    Consistency::Replicated,
                );
            }
        }
    }

    /// Answers a store's parked poll, if it has one, with no orders.
    pub fn end_poll(&mut self, cx: &mut Context, store: StoreId) {
        if let Some(poll) = self.polls.remove(&store) {
            cx.output.answer(poll.request_id, Response::Orders(Vec::new()), Consistency::Local);
        }
    }

    /// Answers the polls that have waited long enough, so that their stores poll again.
    pub fn expire(&mut self, cx: &mut Context) {
        let due = self.polls.iter().filter(|(_, poll)| poll.until <= cx.now);
        for store in due.map(|(&store, _)| store).collect::<Vec<_>>() {
            self.end_poll(cx, store);
        }
    }

    pub fn forget_store(&mut self, cx: &mut Context, store: StoreId) {
        self.end_poll(cx, store);
        self.discards.remove(&store);
    }

    fn outstanding(
        &mut self,
        cx: &Context,
        id: StoreId,
        working: &BTreeSet<OrderId>,
    ) -> Vec<Order> {
        let discards = self.discards.remove(&id).into_iter().flatten();
        let mut orders: Vec<_> =
            discards.map(|(disk, list)| Order::Discard(disk.into(), list)).collect();
        let store = &cx.catalog.stores()[&id];
        let epochs = store.quarantines.keys().map(|&writer| cx.epoch_of(writer));
        orders
            .extend(epochs.filter(|&it| !working.contains(&OrderId::Fence(it))).map(Order::Fence));
        let mut extents = 0;
        for (&replica, CopyJob { size, path, .. }) in &store.copies {
            let replica = replica.into();
            if extents < MAX_ORDERED_EXTENTS && !working.contains(&OrderId::Copy(replica)) {
                extents += extents_in(path);
                orders.push(Order::Copy(CopyOrder { replica, size: *size, path: path.into() }));
            }
        }
        orders
    }
}
