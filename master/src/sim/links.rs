//! The links over which object bytes move, their faults, and the record of what was healthy when.

use std::collections::BTreeMap;

use kvmesh_protocol::Route;

use super::task::Task;
use super::world::TaskId;
use super::{CLIENTS, FAULT_PHASE_MS, STORES};

/// How long after its fault a part may still be avoided, and so does not count as healthy.
pub const SETTLING_MS: u64 = 700;

/// Something that a call may need. A store's number is also its task's.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Part {
    Process(TaskId),
    /// From a client or a store, to a store.
    Link(TaskId, TaskId),
}

#[derive(Clone, Copy, PartialEq)]
pub enum LinkState {
    Healthy,
    Slow,
    Cut,
}

#[derive(Default)]
pub struct Health {
    faulty_until_ms: BTreeMap<Part, u64>,
    link_faults: BTreeMap<(TaskId, TaskId), LinkState>,
}

impl Health {
    pub fn note_fault(&mut self, part: Part, until_ms: u64) {
        let end = self.faulty_until_ms.entry(part).or_default();
        *end = until_ms.max(*end);
    }

    pub fn link(&self, from: TaskId, store: TaskId) -> LinkState {
        self.link_faults.get(&(from, store)).copied().unwrap_or(LinkState::Healthy)
    }

    /// Whether the client, the store and the link between them have all been healthy since then.
    pub fn path_healthy_since(&self, client: TaskId, store: TaskId, since_ms: u64) -> bool {
        [Part::Process(client), Part::Process(store), Part::Link(client, store)].iter().all(
            |part| self.faulty_until_ms.get(part).is_none_or(|end| end + SETTLING_MS < since_ms),
        )
    }
}

/// The number of the store that a route leads to.
pub fn store_number(route: &Route) -> TaskId {
    route.host.trim_start_matches("store-").parse().unwrap()
}

/// Slows and cuts links until the fault phase ends. Among the clients only one is ever cut off, so
/// the others have a right to every store.
pub async fn inject(mut task: Task) {
    let unlucky = STORES + task.random(0..CLIENTS as u64) as usize;
    task.sleep_within(0..FAULT_PHASE_MS / 2).await;
    while task.in_fault_phase() {
        let [store, other] = [(); 2].map(|()| task.random(0..STORES as u64) as usize);
        let (what, state, links): (_, _, Vec<_>) = match task.random(0..5) {
            0 => ("slow links", LinkState::Slow, vec![(unlucky, store)]),
            1 => (
                "slow stores",
                LinkState::Slow,
                (0..STORES + CLIENTS).map(|it| (it, store)).collect(),
            ),
            2 => ("cuts between stores", LinkState::Cut, vec![(other, store), (store, other)]),
            _ => ("cuts from stores", LinkState::Cut, vec![(unlucky, store), (unlucky, other)]),
        };
        let now_ms = task.world().now_ms;
        let until_ms = FAULT_PHASE_MS.min(now_ms + task.random(100..2500));
        task.count(what);
        for (from, store) in links {
            let health = &mut task.world().health;
            health.link_faults.insert((from, store), state);
            health.note_fault(Part::Link(from, store), until_ms);
        }
        task.sleep(until_ms - now_ms).await;
        task.world().health.link_faults.clear();
        task.sleep_within(0..1500).await;
    }
}
