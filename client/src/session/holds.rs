//! The client's record of its holds. They live in the leader's memory, so a new leader must be told.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::{HoldFor, HoldId, Locate, Rehold, Request};
use kvmesh_rpc::{Answer, MasterClient};
use parking_lot::Mutex;

/// Past this many keys the oldest holds are forgotten, and do not outlive their leader.
const MAX_REMEMBERED_KEYS: usize = 262_144;
const REASSERTED_AT_ONCE: usize = 256;

/// One request's share of a hold. The request is kept as sent, which saves copying its keys.
struct Part {
    request: Arc<Request>,
    answered: usize,
    lapses_at: Instant,
}

impl Part {
    fn locate(&self) -> Option<&Locate> {
        if let Request::Locate(locate) = &*self.request { Some(locate) } else { None }
    }

    fn keys_kept(&self) -> usize {
        self.locate().map_or(0, |locate| locate.keys.len())
    }
}

#[derive(Default)]
struct Remembered {
    parts: BTreeMap<u64, Vec<Part>>,
    keys: usize,
}

impl Remembered {
    fn forget(&mut self, serial: u64) {
        let parts = self.parts.remove(&serial).unwrap_or_default();
        self.keys -= parts.iter().map(Part::keys_kept).sum::<usize>();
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
        let part = Part { request: locate, answered, lapses_at: Instant::now() + hold.duration };
        remembered.keys += part.keys_kept();
        remembered.parts.entry(hold.id.serial).or_default().push(part);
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

    /// Takes the holds again at a new leader, in batches so that other calls are not starved. The
    /// newest go first, because their gets are the most likely to be still pending.
    pub async fn reassert(&self, master: &MasterClient) {
        let mut below = u64::MAX;
        while let Some(answers) = self.reassert_batch(master, &mut below) {
            for answer in answers {
                let _ = answer.await;
            }
        }
    }

    fn reassert_batch(
        &self,
        master: &MasterClient,
        below: &mut u64,
    ) -> Option<Vec<impl Future<Output = Answer> + use<>>> {
        // The lock is kept while sending, so that a release cannot overtake its hold.
        let (now, remembered) = (Instant::now(), self.remembered.lock());
        let (before, mut answers) = (*below, Vec::new());
        for (&serial, parts) in remembered.parts.range(..before).rev().take(REASSERTED_AT_ONCE) {
            *below = serial;
            for part in parts.iter().filter(|part| part.lapses_at > now) {
                let Some(locate) = part.locate() else { continue };
                let id = HoldId { client: self.client, serial };
                let rehold = Rehold {
                    namespace: locate.namespace.clone(),
                    keys: locate.keys.iter().take(part.answered).collect(),
                    hold: HoldFor { id, duration: part.lapses_at - now },
                };
                answers.push(master.call(Request::Rehold(rehold), part.lapses_at));
            }
        }
        (*below < before).then_some(answers)
    }
}
