//! A model store: it joins, polls, fences, copies, stalls and dies.

use kvmesh_protocol::wire::{Incarnation, RegionId};
use kvmesh_protocol::{
    Copied, CopyOrder, CopyPath, Join, Joined, Order, Poll, Refusal, Report, Request, Response,
    SegmentOffer, Tier,
};

use super::Bug;
use super::host::LOST_AFTER_MS;
use super::links::{LinkState, store_number};
use super::oracle::{CELL_BYTES, Cell, Region, Write};
use super::task::Task;

/// Small enough that the clients keep it full.
const MEMORY_CELLS: u64 = 80;

pub async fn run(mut task: Task, number: usize) {
    loop {
        let region = RegionId(task.world().oracle.mint());
        let cells = vec![Cell::default(); MEMORY_CELLS as usize];
        task.world().oracle.regions.insert(region, Region { cells, ..Region::default() });
        let bytes = MEMORY_CELLS * CELL_BYTES;
        let join = Join {
            address: format!("store-{number}:{}", region.0 % 60_000 + 1).parse().unwrap(),
            incarnation: Incarnation::from_bits(region.0.into()),
            host: format!("store-{number}"),
            labels: Default::default(),
            segments: vec![SegmentOffer { region, tier: Tier::Dram, bytes }],
            disks: Vec::new(),
        };
        match task.call(Request::Join(join)).await {
            Response::Joined(member) => serve(&mut task, member, region).await,
            other => task.unexpected(&other).await,
        }
        task.count("lost stores");
        task.note_fault(0);
        task.world().oracle.regions.remove(&region);
    }
}

/// Follows orders until the store dies, or learns that it was lost.
async fn serve(task: &mut Task, member: Joined, region: RegionId) {
    let mut reports = Vec::new();
    while !(task.in_fault_phase() && task.one_in(150)) {
        if task.in_fault_phase() && task.one_in(60) {
            task.stall_within(0..LOST_AFTER_MS * 3 / 2).await;
        }
        let poll = Poll { member, working: Vec::new(), reports: std::mem::take(&mut reports) };
        let orders = match task.call(Request::Poll(poll)).await {
            Response::Orders(orders) => orders,
            Response::Refused(Refusal::UnknownStore) => return,
            other => task.unexpected(&other).await,
        };
        for order in orders {
            match order {
                Order::Fence(epoch) => {
                    if !task.has_bug(Bug::NoFence) {
                        task.world().oracle.regions.get_mut(&region).unwrap().fenced.insert(epoch);
                    }
                    reports.push(Report::Fenced(epoch));
                }
                Order::Copy(order) => {
                    reports.push(Report::Copied(order.replica, copy(task, order).await));
                }
                Order::Discard(..) => unreachable!("a model store has no disk"),
            }
        }
    }
}

async fn copy(task: &mut Task, CopyOrder { replica, size, path }: CopyOrder) -> Copied {
    let CopyPath::Pull { route, from, to } = path else { unreachable!("it has no disk") };
    let mut write =
        Write { replica, epoch: None, region: to.region, extents: to.extents, cells: Vec::new() };
    task.world().oracle.begin_write(&write);
    let link = task.world().health.link(task.id, store_number(&route));
    task.sleep_within(if link == LinkState::Healthy { 1..60 } else { 60..200 }).await;
    let oracle = &mut task.world().oracle;
    oracle.end_write(&write);
    let cells = oracle.read(route.region, &from, size).filter(|_| link != LinkState::Cut);
    let Some(cells) = cells else { return Copied::Failed };
    write.cells = cells;
    oracle.count("repairs");
    if oracle.land(&write) { Copied::InMemory } else { Copied::Failed }
}
