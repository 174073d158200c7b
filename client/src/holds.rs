//! The client's record of its holds. They live in the leader's memory, so a new leader must be told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use kvmesh_protocol::link::Link;
use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::{HoldFor, HoldId, Rehold, Request};
use parking_lot::Mutex;

/// Past this many keys the oldest holds are forgotten, and do not outlive their leader.
const MAX_REMEMBERED_KEYS: usize = 262_144;

/// One request's share of a hold. The request is kept as sent, which saves copying its keys.
struct Part {
    locate: Arc<Request>,
    answered: usize,
    lapses_at: Instant,
}

#[derive(Default)]
struct Remembered {
    parts: BTreeMap<u64, Vec<Part>>,
    keys: usize,
}

impl Remembered {
    fn forget(&mut self, serial: u64) {
        let parts = self.parts.remove(&serial).unwrap_or_default();
        self.keys -= parts.iter().map(|part| part.answered).sum::<usize>();
    }
}

pub(crate) struct Holds {
    client: Incarnation,
    taken: AtomicU64,
    remembered: Mutex<Remembered>,
}

impl Holds {
    pub fn new(client: Incarnation) -> Self {
        Self { client, taken: AtomicU64::new(0), remembered: Mutex::default() }
    }

    pub fn next_id(&self) -> HoldId {
        HoldId { client: self.client, serial: self.taken.fetch_add(1, Ordering::Relaxed) }
    }

    pub fn any_taken(&self) -> bool {
        self.taken.load(Ordering::Relaxed) > 0
    }

    /// Remembers that `hold` covers the first `answered` keys of `locate`.
    pub fn remember(&self, hold: HoldFor, locate: Arc<Request>, answered: usize) {
        let mut remembered = self.remembered.lock();
        let part = Part { locate, answered, lapses_at: Instant::now() + hold.duration };
        remembered.parts.entry(hold.id.serial).or_default().push(part);
        remembered.keys += answered;
        while remembered.keys > MAX_REMEMBERED_KEYS
            && let Some(&oldest) = remembered.parts.keys().next()
        {
            remembered.forget(oldest);
        }
    }

    pub fn forget(&self, id: HoldId) {
        self.remembered.lock().forget(id.serial);
    }

    pub fn forget_lapsed(&self) {
        let (now, mut remembered) = (Instant::now(), self.remembered.lock());
        let lapsed =
            remembered.parts.iter().filter(|(_, parts)| parts.iter().all(|p| p.lapses_at <= now));
        for serial in lapsed.map(|(serial, _)| *serial).collect::<Vec<_>>() {
            remembered.forget(serial);
        }
    }

    pub fn reassert(&self, link: &Link) {
        let now = Instant::now();
        // The lock is kept while sending, so that a release cannot overtake its hold.
        for (&serial, parts) in &self.remembered.lock().parts {
            for part in parts.iter().filter(|part| part.lapses_at > now) {
                let Request::Locate(locate) = &*part.locate else { continue };
                let id = HoldId { client: self.client, serial };
                let rehold = Rehold {
                    namespace: locate.namespace.clone(),
                    keys: locate.keys[..part.answered].to_vec(),
                    hold: HoldFor { id, duration: part.lapses_at - now },
                };
                link.send(Request::Rehold(rehold), part.lapses_at, drop);
            }
        }
    }
}
