//! Registering memory in the background, so that no call waits for a NIC to pin a whole segment.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::registration::RegisteredRange;
use super::verbs::Device;
use crate::sys::threads::Threads;
use crate::types::Deadline;

/// The ranges that wait for each device, by its index. A device has a thread while it has an entry.
type Queues = Mutex<HashMap<usize, VecDeque<Weak<RegisteredRange>>>>;

pub(super) struct Registrar {
    queues: Arc<Queues>,
    threads: Threads,
}

impl Registrar {
    pub fn new() -> Self {
        Self { queues: Arc::default(), threads: Threads::new() }
    }

    /// Starts to register `range` with `device`, unless that has begun already.
    pub fn request(&self, range: &Arc<RegisteredRange>, device: &Arc<Device>) {
        if !range.mark_queued(device) {
            return;
        }
        let mut queues = self.queues.lock();
        if !queues.contains_key(&device.index) {
            let (shared, own) = (self.queues.clone(), device.clone());
            self.threads.reap();
            if let Err(error) = self.threads.spawn("register", move || work(&shared, &own)) {
                return range.fail(device, &error);
            }
        }
        queues.entry(device.index).or_default().push_back(Arc::downgrade(range));
    }

    /// Returns once the chunks in progress are done.
    pub fn close(&self) {
        self.queues.lock().clear();
        self.threads.join();
    }
}

/// Ranges take turns by the chunk, so that a small one does not wait for a large one.
fn work(queues: &Queues, device: &Arc<Device>) {
    let mut unfinished = None;
    loop {
        let mut all = queues.lock();
        let Some(queue) = all.get_mut(&device.index) else { return };
        queue.extend(unfinished.take());
        let Some(next) = queue.pop_front() else { return drop(all.remove(&device.index)) };
        drop(all);
        let Some(range) = next.upgrade() else { continue };
        match range.advance(device, &Deadline::default()) {
            Ok(None) => unfinished = Some(next),
            Ok(Some(_)) => {}
            // The job that needs the range reports it.
            Err(error) => range.fail(device, &error),
        }
    }
}
