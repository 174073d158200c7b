//! Three masters with synced logs: their put rate, their failover, and what they cost when idle.

use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use rustix::process::Signal;

use super::pages::{KIB, Pages};
use super::report::{Report, Unit};
use super::watchers::watched;
use super::workload::{Shape, Workload};
use crate::cli::support::children::ChildCluster;
use crate::cli::support::output::progress;
use crate::{Client, Transport};

const SMALL_KEYS: usize = 16_384;
const SMALL: Shape = Shape::whole(4 * KIB, 128).measured_in(Unit::KeysPerSecond);
const WATCHERS: usize = 10;
const IDLE_FOR: Duration = Duration::from_secs(3);
/// How long a writer runs before the fault, and after it.
const WRITING_FOR: Duration = Duration::from_millis(150);

fn start() -> Result<(ChildCluster, Client)> {
    let mut cluster = ChildCluster::start(3, &[])?;
    cluster.add_store(&["--memory", "256MiB"])?;
    cluster.connect().map(|client| (cluster, client))
}

pub fn measure(rounds: u32, report: &mut Report) -> Result<()> {
    let bar = progress("masters", 2 * u64::from(rounds) + 1);
    let (cluster, client) = start()?;
    let pages = || Pages::host(SMALL_KEYS * 4 * KIB);
    let mut workload = Workload::new(pages()?, pages()?);
    workload.round(&client, &SMALL)?;
    let watchers = (0..WATCHERS).map(|_| cluster.connect()).collect::<Result<Vec<_>>>()?;
    for _ in 0..rounds {
        let case = format!("3 masters, {}", workload.describe(&SMALL));
        report.add(&case, Some(Transport::Shm), SMALL.unit, workload.round(&client, &SMALL)?, None);
        // In turn with the plain rounds, so that a drift in the disk's speed affects both alike.
        let figures = watched(&watchers, SMALL_KEYS, || workload.round(&client, &SMALL))?;
        let case = format!("{case}, {WATCHERS} watchers");
        report.add(&case, Some(Transport::Shm), SMALL.unit, figures, None);
    }
    drop(watchers);
    report.note("3 masters and a store, idle", Unit::PercentOfACore, idle_cost(&cluster)?);
    drop((client, cluster));
    bar.inc(1);

    for (fault, signal) in [("killed", Signal::KILL), ("paused", Signal::STOP)] {
        for _ in 0..rounds {
            let gap = failover(signal)?.as_secs_f64() * 1e3;
            report.note(
                &format!("slowest put when the leader is {fault}"),
                Unit::Milliseconds,
                gap,
            );
            bar.inc(1);
        }
    }
    Ok(())
}

fn idle_cost(cluster: &ChildCluster) -> Result<f64> {
    let cpu_nanos = || {
        let mut total = 0;
        for child in cluster.masters.iter().chain(&cluster.stores) {
            for thread in std::fs::read_dir(format!("/proc/{}/task", child.id()))? {
                // A thread may end while we look.
                let stat = std::fs::read_to_string(thread?.path().join("schedstat"));
                total += stat.ok().and_then(|s| s.split(' ').next()?.parse().ok()).unwrap_or(0u64);
            }
        }
        anyhow::Ok(total)
    };
    thread::sleep(Duration::from_secs(1));
    let before = cpu_nanos()?;
    thread::sleep(IDLE_FOR);
    Ok(100.0 * cpu_nanos()?.saturating_sub(before) as f64 / IDLE_FOR.as_nanos() as f64)
}

/// Sends `signal` to the leader under a stream of puts, none of which may fail or be lost, and
/// returns the time that the slowest took.
fn failover(signal: Signal) -> Result<Duration> {
    let (mut cluster, client) = start()?;
    let (_, leader) = cluster.leader(&client)?;
    let (mut keys, mut slowest) = (Vec::new(), Duration::ZERO);
    thread::scope(|scope| {
        let fault = scope.spawn(|| {
            thread::sleep(WRITING_FOR);
            leader.signal(signal).map(|()| thread::sleep(WRITING_FOR))
        });
        while !fault.is_finished() {
            let (key, started) = (keys.len().to_string(), Instant::now());
            client.put(&key, &key)?;
            slowest = slowest.max(started.elapsed());
            keys.push(key);
        }
        fault.join().expect("signalling does not panic")
    })?;
    for (key, value) in keys.iter().zip(client.get_values(&keys)) {
        let value = value.with_context(|| format!("acknowledged key {key} is unreadable"))?;
        anyhow::ensure!(value == key.as_bytes(), "key {key} has wrong bytes");
    }
    Ok(slowest)
}
