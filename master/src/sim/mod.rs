//! A seeded simulation of a whole cluster around the real [`Node`](crate::raft::Node).
//!
//! Masters run raft-rs and the catalog as they do in production. The network, disks, clock, stores
//! and clients are models. A run has a fault phase, with every kind of fault and with upgrades
//! and rollbacks, and then a recovery phase in which the cluster must converge. The same seed gives
//! the same run.
//!
//! In a quarter of the runs the masters are spared, and only stores, clients and links fail. There
//! a call must succeed if everything that it needs is healthy.
//!
//! `KVMESH_SIM_SEEDS=0..20000 cargo test -p kvmesh-master --lib sim::` runs other seeds.

mod client;
mod faults;
mod host;
mod links;
mod oracle;
mod store;
mod task;
mod versions;
mod world;
mod writer;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};

use kvmesh_protocol::{NamespaceChange, Request, Response};

use self::client::NAMESPACE;
use self::oracle::EventCounts;
use self::task::{Sim, Task};
use self::writer::Writer;

const DEFAULT_SEEDS: Range<u64> = 0..300;
const FAULT_PHASE_MS: u64 = 8000;
/// The time that the cluster has to finish all calls, converge and free its space.
const RECOVERY_PHASE_MS: u64 = 60_000;
const CLIENTS: usize = 4;
const STORES: usize = 3;

/// A planted bug, which the checks must catch.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Bug {
    /// Stores report a fence without making one.
    NoFence,
    /// A restarted store reports fences that miss the writers from before the restart, so their
    /// reserved extents are freed under them.
    ReturnUnfenced,
    /// Readers trust what they copied.
    NoConfirm,
    ReplyBeforeCommit,
    /// A master that once ran the new release is always taken to support it.
    StaleVersion,
    /// A client that is cut off from a store is believed as if it were most hosts.
    OneClientCondemns,
    /// Bytes between masters are changed. Nothing is promised then, except that nobody panics.
    GarbledMessages,
}

/// Runs one seed, and returns what happened or the first promise that was broken.
fn run(seed: u64, bug: Option<Bug>) -> Result<EventCounts, String> {
    let mut sim = Sim::new(seed, bug);
    (0..STORES).for_each(|number| sim.spawn(move |task| store::run(task, number)));
    (0..CLIENTS).for_each(|_| sim.spawn(client::run));
    sim.spawn(links::inject);
    if !sim.spares_masters() {
        sim.spawn(faults::operate);
        sim.spawn(faults::inject);
        sim.spawn(versions::roll_out);
    }
    sim.spawn(check_recovery);
    sim.run_until(FAULT_PHASE_MS + RECOVERY_PHASE_MS)
}

/// Once the faults have ended and every client has succeeded again, waits for hot objects to cool,
/// empties the cluster, and waits for the masters to converge.
async fn check_recovery(mut task: Task) {
    task.sleep(FAULT_PHASE_MS).await;
    task.wait_for("a call never finished", |world| world.oracle.busy_tasks == 0).await;
    task.world().oracle.waiting_for = "an extra replica was never dropped";
    while has_extra_replicas(&mut task).await {
        task.count("hot replicas left to cool");
        task.sleep(2000).await;
    }
    task.world().oracle.waiting_for = "the space never returned";
    let mut writer = Writer::default();
    loop {
        let clear = NamespaceChange::Clear(writer.next_id(&mut task).await);
        match task.call(Request::ChangeNamespace(NAMESPACE.into(), clear)).await {
            Response::Count(_) => {}
            _ => writer = Writer::default(),
        }
        let status = task.status().await;
        let is_empty = status.stores.iter().all(|it| it.used_bytes + it.quarantined_bytes == 0);
        if is_empty && status.objects == 0 && status.stores.len() == STORES && status.healthy {
            break;
        }
        task.sleep(200).await;
    }
    task.wait_for("the masters never converged", world::World::has_converged).await;
    task.world().oracle.is_finished = true;
}

async fn has_extra_replicas(task: &mut Task) -> bool {
    match task.call(Request::Stat { namespace: NAMESPACE.into(), keys: client::all_keys() }).await {
        Response::Stats(objects) => {
            objects.iter().flatten().any(|it| it.replicas.len() > it.replicas_wanted.into())
        }
        other => task.unexpected(&other).await,
    }
}

fn seeds() -> Range<u64> {
    let Ok(text) = std::env::var("KVMESH_SIM_SEEDS") else { return DEFAULT_SEEDS };
    let range = text.split_once("..").and_then(|(a, b)| Some(a.parse().ok()?..b.parse().ok()?));
    range.expect("KVMESH_SIM_SEEDS is a range, such as 0..20000")
}

fn run_or_name_seed(seed: u64, bug: Option<Bug>) -> Result<EventCounts, String> {
    catch_unwind(AssertUnwindSafe(|| run(seed, bug)))
        .unwrap_or_else(|_| panic!("replay it with KVMESH_SIM_SEEDS={seed}..{}", seed + 1))
}

#[test]
fn every_promise_holds_under_faults() {
    let (seeds, mut total) = (seeds(), EventCounts::new());
    for seed in seeds.clone() {
        let counts = run_or_name_seed(seed, None).unwrap_or_else(|violation| {
            panic!("{violation}; replay it with KVMESH_SIM_SEEDS={seed}..{}", seed + 1)
        });
        counts.into_iter().for_each(|(what, count)| *total.entry(what).or_default() += count);
    }
    println!("seeds {seeds:?}: {total:#?}");
    if seeds.count() >= 100 {
        for what in oracle::EXPECTED_EVENTS {
            assert!(total.contains_key(what), "no run had any {what}");
        }
    }
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..5 {
        assert_eq!(run(seed, None), run(seed, None));
    }
}

#[test]
fn planted_bugs_are_caught() {
    for (bug, symptom) in [
        (Bug::NoFence, "share a byte"),
        (Bug::ReturnUnfenced, "share a byte"),
        (Bug::NoConfirm, "wrong bytes"),
        (Bug::ReplyBeforeCommit, "acknowledged"),
        (Bug::StaleVersion, "raised without"),
        (Bug::OneClientCondemns, "was healthy"),
    ] {
        let shows = |seed: &u64| run(*seed, Some(bug)).is_err_and(|it| it.contains(symptom));
        let seed = (0..1000).find(shows).unwrap_or_else(|| panic!("no seed catches {bug:?}"));
        println!("seed {seed} catches {bug:?}: {}", run(seed, Some(bug)).unwrap_err());
    }
}

#[test]
fn garbled_messages_panic_no_master() {
    let garbled = |seed| run_or_name_seed(seed, Some(Bug::GarbledMessages));
    let stopped = seeds().step_by(4).filter(|seed| garbled(*seed).is_err()).count();
    assert!(stopped > 0 || seeds().count() < 100, "the garbling had no effect");
}
