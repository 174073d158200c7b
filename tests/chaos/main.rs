//! Writers and readers under eviction, while masters, stores and clients are killed, paused, slowed
//! and cut off. `CHAOS_SEED` chooses the faults and `CHAOS_SECONDS` how long they go on.

#[path = "../support/mod.rs"]
mod support;

mod availability;
mod faults;
mod ledger;
mod worker;
mod world;

use std::time::{Duration, Instant};

use self::faults::{Fault, Harm, Victim};
use self::support::*;
use self::world::World;

fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect(name))
}

fn conduct(seed: u64, duration: Duration) {
    let (mut random, end) = (fastrand::Rng::with_seed(seed), Instant::now() + duration);
    let (mut world, mut faults) = (World::start(seed), Vec::new());
    let mut count = 0;
    while Instant::now() < end {
        // Every kind comes up once before any comes up again.
        if faults.is_empty() {
            faults = faults::every_kind();
            random.shuffle(&mut faults);
        }
        let fault = faults.pop().unwrap();
        eprintln!("fault {count}: {fault:?}");
        world.inflict(fault, &mut random);
        count += 1;
    }
    let ledger = world.finish();
    println!("seed {seed}, {count} faults, {ledger}");
    ledger.assert_clean();
}

/// Plays this process's part in a run that `conduct` leads.
fn run(duration: Duration, conduct: impl FnOnce()) {
    match child_role().as_deref() {
        Some([role, rest @ ..]) if role == "worker" => worker::work(rest, duration + 10 * PATIENCE),
        Some([role, rest @ ..]) if role == "stalled" => worker::stall(rest),
        _ => network::in_sandbox_for(duration, conduct),
    }
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn no_byte_is_wrong_and_no_acknowledged_key_is_lost() {
    let duration = Duration::from_secs(setting("CHAOS_SECONDS", 45));
    run(duration, || conduct(setting("CHAOS_SEED", 1), duration));
}

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn freeing_a_returning_stores_reserved_extents_unfenced_is_caught() {
    run(3 * PATIENCE, || {
        let (mut world, mut random) = (World::start(0), fastrand::Rng::with_seed(0));
        world.erases_fence_words = true;
        // Eviction may remove the damaged objects before anyone reads them.
        let is_caught = (0..15).any(|_| {
            world.inflict(Fault(Harm::KillUnderWriter, &[Victim::Store]), &mut random);
            world.ledger.wrong_values > 0
        });
        assert!(is_caught, "{}", world.ledger);
    });
}
