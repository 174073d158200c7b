//! Writers and readers under eviction, while masters, stores and clients are killed, paused and cut
//! off. `CHAOS_SEED` chooses the faults and `CHAOS_SECONDS` how long they go on.

#[path = "../support/mod.rs"]
mod support;

mod ledger;
mod worker;
mod world;

use std::time::{Duration, Instant};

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
            faults = World::faults();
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

#[test]
#[ignore = "needs network namespaces and iproute2: scripts/test runs it where there are any"]
fn no_byte_is_wrong_and_no_acknowledged_key_is_lost() {
    let duration = Duration::from_secs(setting("CHAOS_SECONDS", 45));
    match child_role().as_deref() {
        Some([worker, role @ ..]) if worker == "worker" => {
            worker::work(role, duration + 10 * PATIENCE);
        }
        _ => network::in_sandbox_for(duration, || conduct(setting("CHAOS_SEED", 1), duration)),
    }
}
