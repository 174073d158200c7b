//! A model store: it joins, polls, fences, copies, stalls, restarts and dies.

use kvmesh_protocol::wire::{Incarnation, RegionId};
use kvmesh_protocol::{
    Copied, CopyOrder, CopyPath, Earlier, Join, Joined, Order, Poll, Refusal, Report, Request,
    Response, Return, SegmentOffer, Tier,
};

use super::Bug;
use super::host::LOST_AFTER_MS;
use super::links::{LinkState, store_number};
use super::oracle::{CELL_BYTES, Cell, Region, Write};
use super::task::Task;

/// Small enough that the clients keep it full.
const MEMORY_CELLS: u64 = 80;

/// How a store's time in the cluster ends.
enum End {
    GivenUp,
    Stopped,
}

pub async fn run(mut task: Task, number: usize) {
    loop {
        let region = RegionId(task.world().oracle.mint());
        let cells = vec![Cell::default(); MEMORY_CELLS as usize];
        task.world().oracle.regions.insert(region, Region { cells, ..Region::default() });
        let region = lend(&mut task, number, region).await;
        task.count("lost stores");
        task.note_fault(0);
        task.world().oracle.regions.remove(&region);
    }
}

/// Each run of a store has an address, an incarnation and a region of its own.
fn offer(number: usize, region: RegionId) -> Join {
    Join {
        address: format!("store-{number}:{}", region.0 % 60_000 + 1).parse().unwrap(),
        incarnation: Incarnation::from_bits(region.0.into()),
        host: format!("store-{number}"),
        labels: Default::default(),
        segments: vec![SegmentOffer { region, tier: Tier::Dram, bytes: MEMORY_CELLS * CELL_BYTES }],
        disks: Vec::new(),
    }
}

/// Lends one memory, across absences and restarts, until it is lost. Returns its last region.
async fn lend(task: &mut Task, number: usize, mut region: RegionId) -> RegionId {
    let (mut request, mut runs) = (Request::Join(offer(number, region)), Vec::new());
    loop {
        let returns = matches!(request, Request::Return(_));
        let member = match task.call(request).await {
            Response::Joined(member) => member,
            Response::Refused(Refusal::UnknownStore) if returns => return region,
            other => task.unexpected(&other).await,
        };
        if returns {
            task.note_fault(0);
            task.world().oracle.note_return(region, member.store);
        }
        let from = match serve(task, member, region).await {
            End::GivenUp => {
                task.count("stores that asked to return after silence");
                Earlier::Joined(member)
            }
            End::Stopped if task.one_in(3) => return region,
            End::Stopped => {
                if task.one_in(2) {
                    task.send(Request::Suspend(member).into());
                }
                region = restart(task, number, region, &mut runs).await;
                Earlier::Runs(runs.clone())
            }
        };
        request = Request::Return(Return { join: offer(number, region), from });
    }
}

/// Starts a new process on the same memory. Some die again before they hear from the leader.
async fn restart(
    task: &mut Task,
    number: usize,
    mut region: RegionId,
    runs: &mut Vec<(Incarnation, RegionId)>,
) -> RegionId {
    loop {
        runs.push((offer(number, region).incarnation, region));
        let forgets_writers = task.has_bug(Bug::ReturnUnfenced);
        region = task.world().oracle.restart(region, forgets_writers);
        task.stall_within(0..LOST_AFTER_MS).await;
        if !task.one_in(4) {
            return region;
        }
        let from = Earlier::Runs(runs.clone());
        task.send(Request::Return(Return { join: offer(number, region), from }).into());
    }
}

/// Follows orders until the store stops, or learns that it was given up.
async fn serve(task: &mut Task, member: Joined, region: RegionId) -> End {
    let mut reports = Vec::new();
    while !(task.in_fault_phase() && task.one_in(80)) {
        if task.in_fault_phase() && task.one_in(60) {
            task.stall_within(0..LOST_AFTER_MS * 3 / 2).await;
        }
        let poll = Poll {
            member,
            working: Vec::new(),
            reports: std::mem::take(&mut reports),
            disk_faults: Default::default(),
        };
        let orders = match task.call(Request::Poll(poll)).await {
            Response::Orders(orders) => orders,
            Response::Refused(Refusal::UnknownStore) => return End::GivenUp,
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
    End::Stopped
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
