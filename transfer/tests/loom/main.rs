//! Model checks of the fence word and the thread pool: loom runs each test under every
//! interleaving and weak-memory outcome, up to a bound on preemptions.
//!
//! The crate's own source files are compiled here, with `sys::sync` and `sys::threads` replaced by
//! loom's primitives. That needs no `--cfg loom`, which would rebuild every dependency.

// The files under test have unsafe code, and items that these tests do not use.
#![allow(unsafe_code, dead_code)]

#[path = "../../src/types/error.rs"]
mod error;
#[path = "../../src/fence/shared_word.rs"]
mod shared_word;
mod sys;

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use error::{Error, Result};
use loom::cell::UnsafeCell;
use loom::sync::atomic::{AtomicU64, AtomicUsize};
use loom::thread;
use shared_word::{Permit, is_reusable};
use sys::pool::ThreadPool;
use sys::threads::Threads;

fn model(test: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(test);
}

/// Plain memory. Loom fails the test if two accesses to it are not ordered.
#[derive(Default)]
struct Memory(UnsafeCell<u32>);

// SAFETY: loom runs one thread at a time, and reports any race before the access happens.
unsafe impl Sync for Memory {}

impl Memory {
    fn add_one(&self) -> u32 {
        // SAFETY: as above.
        self.0.with_mut(|value| unsafe { value.replace(*value + 1) })
    }
}

/// A fence word, and the memory that each of two writers may use under it.
#[derive(Default)]
struct Fenced {
    word: AtomicU64,
    memory: [Memory; 2],
}

const FIRST: Permit = Permit { index: 0, generation: 1 };
const SECOND: Permit = Permit { index: 0, generation: 2 };

fn spawn_writer(shared: &Arc<Fenced>, permit: Permit, slot: usize) -> thread::JoinHandle<bool> {
    let shared = shared.clone();
    thread::spawn(move || {
        permit.enter(&shared.word).inspect(|_| _ = shared.memory[slot].add_one()).is_some()
    })
}

#[test]
fn once_a_word_reports_closed_no_copy_is_running_or_can_start() {
    model(|| {
        let shared = Arc::new(Fenced::default());
        FIRST.open(&shared.word);
        let writers = [0, 1].map(|slot| spawn_writer(&shared, FIRST, slot));
        let seen = FIRST.close(&shared.word).then(|| shared.memory.each_ref().map(Memory::add_one));
        let wrote = writers.map(|writer| u32::from(writer.join().unwrap()));
        assert!(seen.is_none_or(|seen| seen == wrote));
        assert!(FIRST.close(&shared.word) && is_reusable(&shared.word));
    });
}

#[test]
fn an_old_permit_neither_enters_nor_closes_a_reused_word() {
    model(|| {
        let shared = Arc::new(Fenced::default());
        FIRST.open(&shared.word);
        let writer = spawn_writer(&shared, FIRST, 0);
        let fence = thread::spawn({
            let shared = shared.clone();
            move || FIRST.close(&shared.word)
        });
        FIRST.close(&shared.word);
        let reused = is_reusable(&shared.word);
        if reused {
            SECOND.open(&shared.word);
            shared.memory[0].add_one();
        }
        writer.join().unwrap();
        fence.join().unwrap();
        assert_eq!(SECOND.is_open(&shared.word), reused);
    });
}

fn with_pool(workers: usize, test: fn(&ThreadPool)) {
    model(move || {
        let threads = Threads::default();
        let pool = ThreadPool::new("test", workers, threads.clone());
        test(&pool);
        pool.shutdown();
        threads.join();
    });
}

/// Runs a task, and then reuses what it borrowed, as a caller may.
fn run_and_reuse<const PARTS: usize>(pool: &ThreadPool) {
    let parts = [(); PARTS].map(|()| Memory::default());
    let work = |part: usize| {
        assert_eq!(parts[part].add_one(), 0);
        Ok(())
    };
    pool.run(PARTS, &work).unwrap();
    assert_eq!(parts.each_ref().map(Memory::add_one), [1; PARTS]);
}

#[test]
fn the_pool_runs_each_part_once_and_returns_after_all() {
    with_pool(2, run_and_reuse::<3>);
}

#[test]
fn a_late_worker_of_one_task_does_not_disturb_the_next() {
    with_pool(1, |pool| (0..2).for_each(|_| run_and_reuse::<2>(pool)));
}

#[test]
fn a_failed_task_waits_for_its_running_parts_and_reports_writes_in_flight() {
    with_pool(1, |pool| {
        let (parts, second_ran) = ([(); 2].map(|()| Memory::default()), AtomicUsize::new(0));
        let work = |part: usize| {
            parts[part].add_one();
            second_ran.fetch_add(part, Relaxed);
            Err(Error::invalid("failed").landing_if(part == 1))
        };
        let error = pool.run(2, &work).unwrap_err();
        parts.iter().for_each(|part| _ = part.add_one());
        assert_eq!(error.may_still_land(), second_ran.load(Relaxed) == 1);
    });
}
