//! `kvmesh node drain`: what it will cost, and following it to its end.

use std::io::{self, IsTerminal};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, bail, ensure};
use kvmesh_protocol::team_of;

use crate::cli::support::output::{counted, note, progress};
use crate::{Client, Size, Status, StoreState, StoreStatus};

const PROGRESS_CHECK: Duration = Duration::from_millis(100);
/// How long a person has to read a warning and press Ctrl-C.
const WARNING_PAUSE: Duration = Duration::from_secs(5);

/// How a store's replicas fit on the others.
pub struct Plan {
    /// The bytes for which the others have no free memory.
    pub shortfall: u64,
    has_target: bool,
}

/// The objects that were evicted to make room for a drain's replicas.
#[derive(Default)]
pub struct Dropped {
    pub objects: u64,
    pub bytes: u64,
}

impl Plan {
    pub fn new(store: &StoreStatus, all: &[StoreStatus]) -> Self {
        let is_alike = |other: &StoreStatus| {
            other.id != store.id && team_of(&other.labels) == team_of(&store.labels)
        };
        let targets = || all.iter().filter(|it| is_alike(it) && it.state == StoreState::Up);
        let free: u64 = targets().map(|it| it.capacity_bytes.saturating_sub(it.used_bytes)).sum();
        // Replicas on its disks move through memory too.
        let used: u64 = store.tiers.iter().map(|tier| tier.used_bytes).sum();
        let moving = used.saturating_sub(store.quarantined_bytes);
        Self { shortfall: moving.saturating_sub(free), has_target: targets().next().is_some() }
    }

    /// What is in the way, if anything is.
    pub fn warning(&self) -> Option<String> {
        match (self.has_target, self.shortfall) {
            (false, _) => {
                Some("no other store takes writes, so puts will fail and nothing can move".into())
            }
            (true, 0) => None,
            (true, bytes) => Some(format!(
                "the other stores are too full, so about {} of objects will be evicted from memory",
                Size(bytes)
            )),
        }
    }

    /// Warns before the drain begins. Only a terminal waits, so that scripts run as they are.
    pub fn announce(&self, undo: &str) {
        let Some(warning) = self.warning() else { return };
        note!("warning: {warning}; add a store first, or end the drain with `{undo}`");
        if io::stdin().is_terminal() && io::stderr().is_terminal() {
            note!("starting in {} s; Ctrl-C stops before anything moves", WARNING_PAUSE.as_secs());
            thread::sleep(WARNING_PAUSE);
        }
    }
}

impl Dropped {
    /// Adds what was counted between two reports. A new leader counts from 0.
    fn add(&mut self, before: &Status, now: &Status) {
        // A master of the first release counts only evictions as a whole.
        let increase = |names: [&str; 2]| {
            let of =
                |status: &Status| names.iter().find_map(|it| status.counters.get(*it).copied());
            let earlier = of(before).filter(|_| before.term == now.term);
            of(now).unwrap_or(0).saturating_sub(earlier.unwrap_or(0))
        };
        self.objects += increase(["drain_dropped_objects", "evictions"]);
        self.bytes += increase(["drain_dropped_bytes", "evicted_bytes"]);
    }

    /// A clause that follows a semicolon, or nothing.
    pub fn clause(&self) -> String {
        match self.objects {
            0 => String::new(),
            objects => format!(
                "; to make room it dropped {} ({})",
                counted(objects, "object"),
                Size(self.bytes)
            ),
        }
    }
}

/// Waits for as long as replicas keep leaving, and for `timeout` more. `last` is from before the
/// drain began.
pub fn wait_until_drained(
    client: &Client,
    store: &StoreStatus,
    mut last: Status,
    timeout: Duration,
) -> Result<Dropped> {
    let (bar, mut dropped) = (progress("draining", store.replicas), Dropped::default());
    let (mut fewest, mut moved_at) = (store.replicas, Instant::now());
    loop {
        let status = client.admin().status()?;
        dropped.add(&last, &status);
        last = status;
        let Some(now) = last.stores.iter().find(|now| now.id == store.id) else {
            let left = counted(fewest, "replica");
            bail!("the store left with {left} still to move{}", dropped.clause());
        };
        if now.state == StoreState::Drained {
            return Ok(dropped);
        }
        ensure!(now.state != StoreState::Up, "the drain was undone{}", dropped.clause());
        if now.replicas < fewest {
            (fewest, moved_at) = (now.replicas, Instant::now());
            bar.set_position(store.replicas - fewest);
        }
        ensure!(
            moved_at.elapsed() < timeout,
            "the drain has stalled with {} left, and goes on once other stores can take them; add \
             a store, end it with `kvmesh node undrain`, or give them up with `kvmesh node remove \
             --yes`{}",
            counted(now.replicas, "replica"),
            dropped.clause()
        );
        thread::sleep(PROGRESS_CHECK);
    }
}
