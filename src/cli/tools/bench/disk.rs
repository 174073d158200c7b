//! Large objects on their way to a store's disk and back, beside that disk's own direct rates.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use rustix::fs::{FallocateFlags, OFlags, fallocate, fcntl_setfl};
use tempfile::TempDir;

use super::args::Args;
use super::pages::{MIB, Pages};
use super::report::{Limit, Report, Unit, median};
use super::workload::Workload;
use crate::cli::support::children::ChildCluster;
use crate::cli::support::output::progress;
use crate::cli::support::signals;
use crate::transfer::Region;
use crate::{Client, Get, Pin, Put, PutOptions, Tier, Transport};

const OBJECT_BYTES: usize = 2 * MIB;
const THREAD_COUNTS: [usize; 3] = [1, 4, 8];
const DEMOTED_WITHIN: Duration = Duration::from_secs(120);

type FileIo = fn(&Region, BorrowedFd, u64, &[(u64, u64)]) -> io::Result<()>;

pub fn measure(args: &Args, report: &mut Report) -> Result<()> {
    let parent = args.disk_dir.as_ref().context("--disk-dir is missing")?;
    let directory = TempDir::with_prefix_in("kvmesh-", parent)
        .with_context(|| format!("cannot make a directory in {parent:?}"))?;
    let path = directory.path().to_owned();
    let (bytes, mut cluster) = (args.bytes(), ChildCluster::start(1, &[])?);
    let scratch = tempfile::tempfile_in(&path)?;
    fcntl_setfl(&scratch, OFlags::DIRECT)
        .with_context(|| format!("{parent:?} has no direct I/O; name a directory on a disk"))?;
    fallocate(&scratch, FallocateFlags::empty(), 0, bytes as u64)?;
    // Memory takes half of what is read, so reading has to evict as it goes.
    let (memory, disk) = (bytes / 2, format!("--disk={}={}", path.display(), 2 * bytes));
    signals::on_stop(move || drop(std::fs::remove_dir_all(path)))?;
    cluster.add_store(&["--memory", &memory.to_string(), &disk])?;
    let client = cluster.connect()?.with_timeout(DEMOTED_WITHIN);
    let mut workload = Workload::new(Pages::host(bytes)?, Pages::host(bytes)?);
    // Huge pages, as a store has, let the device take its largest requests.
    let direct = client.engine()?.allocate(bytes as u64)?;
    direct.write(0, &workload.from.host)?;

    let (mut ours, mut writes, mut reads) = (Vec::new(), Vec::new(), Vec::new());
    let speed = |time: Duration| bytes as f64 / time.as_secs_f64() / 1e9;
    let bar = progress("disk", u64::from(args.rounds) + 1);
    for round in 0..=args.rounds {
        workload.refresh()?;
        let keys: Vec<_> = (0..bytes / OBJECT_BYTES).map(|n| format!("{round}/{n}")).collect();
        let write = time_passes(&direct, &scratch, Region::write_file)?;
        let down = demote(&client, &keys, &workload.from.host, memory)?;
        let read = time_passes(&direct, &scratch, Region::read_file)?;

        let targets = keys.iter().zip(workload.to.host.chunks_mut(OBJECT_BYTES));
        let mut gets: Vec<_> = targets.map(|(key, target)| Get::new(key, target)).collect();
        let started = Instant::now();
        let results = client.get_batch(&mut gets);
        let up = started.elapsed();
        drop(gets);
        results.into_iter().try_for_each(|result| result.map(drop))?;
        workload.verify(bytes)?;
        client.remove(&keys).into_iter().try_for_each(|removed| removed.map(drop))?;

        if round > 0 {
            ours.push([down, up]);
            writes.push(write);
            reads.push(read);
        }
        bar.inc(1);
    }
    let limits = at_best_thread_count(&writes).into_iter().zip(at_best_thread_count(&reads));
    for (times, (write, read)) in ours.into_iter().zip(limits) {
        let limit = Some(Limit { name: "direct I/O", speeds: [write, read].map(speed) });
        let (case, unit) = ("2 MiB, to and from disk", Unit::GigabytesPerSecond);
        report.add(case, Some(Transport::Shm), unit, times.map(speed), limit);
    }
    Ok(())
}

/// Puts objects no faster than the disk takes them, and then crowds them out of memory. Returns the
/// time until all were on disk.
fn demote(client: &Client, keys: &[String], values: &[u8], memory: usize) -> Result<Duration> {
    let demoted = || -> Result<usize> {
        Ok(client.admin().status()?.counters.get("demotions").copied().unwrap_or(0) as usize)
    };
    let (before, started, room) = (demoted()?, Instant::now(), memory / OBJECT_BYTES);
    let fillers: Vec<_> = (0..room).map(|n| format!("filler/{n}")).collect();
    let (mut sent, mut options) = (0_usize, PutOptions::default());
    for (names, pin) in [(keys, Pin::None), (&fillers, Pin::Hard)] {
        options.pin = pin;
        let objects = names.iter().zip(values.chunks(OBJECT_BYTES));
        let puts: Vec<_> = objects.map(|(key, value)| Put::new(key, value).parent(None)).collect();
        for batch in puts.chunks(room / 8) {
            while demoted()? - before < sent.saturating_sub(room / 2).min(keys.len()) {
                ensure!(started.elapsed() < DEMOTED_WITHIN, "the disk has stopped taking objects");
                thread::sleep(Duration::from_millis(1));
            }
            client.put_batch(batch, &options).into_iter().try_for_each(|put| put.map(drop))?;
            sent += batch.len();
        }
    }
    let time = started.elapsed();
    client.remove(&fillers).into_iter().try_for_each(|removed| removed.map(drop))?;
    for object in client.stat(keys) {
        let only_on_disk =
            object?.is_ok_and(|it| it.replicas.iter().all(|at| at.tier == Tier::Disk));
        ensure!(only_on_disk, "an object is not on disk alone, so reading it would prove nothing");
    }
    Ok(time)
}

/// The time that each of [`THREAD_COUNTS`] takes to `act` on all of `memory`, an object at a time.
fn time_passes(memory: &Region, file: &File, act: FileIo) -> io::Result<Vec<Duration>> {
    let pass = |threads| {
        let (next, started) = (AtomicU64::new(0), Instant::now());
        let work = || {
            let offsets = std::iter::repeat_with(|| next.fetch_add(OBJECT_BYTES as u64, Relaxed));
            let mut offsets = offsets.take_while(|offset| *offset < memory.length());
            offsets.try_for_each(|at| act(memory, file.as_fd(), at, &[(at, OBJECT_BYTES as u64)]))
        };
        thread::scope(|scope| {
            let workers: Vec<_> = (0..threads).map(|_| scope.spawn(work)).collect();
            workers.into_iter().try_for_each(|it| it.join().expect("file I/O does not panic"))
        })?;
        Ok(started.elapsed())
    };
    THREAD_COUNTS.into_iter().map(pass).collect()
}

/// Each round's time with the number of threads whose median is best. The best pass of each round
/// would pick out a noisy disk's lucky moments.
fn at_best_thread_count(rounds: &[Vec<Duration>]) -> Vec<Duration> {
    let with = |count: usize| rounds.iter().map(|round| round[count]).collect::<Vec<_>>();
    let median = |times: &Vec<Duration>| median(times.iter().map(Duration::as_secs_f64));
    let choices = (0..THREAD_COUNTS.len()).map(with);
    choices.min_by(|one, other| median(one).total_cmp(&median(other))).unwrap_or_default()
}
