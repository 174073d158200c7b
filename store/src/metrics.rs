//! What a store counts. It sees its own copies and `tcp`; the other transports pass it by.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use kvmesh_http::metrics::{Metrics, label};
use kvmesh_protocol::{Copied, CopyPath};
use kvmesh_transfer::Engine;

/// The kinds of copy, as label values.
const KINDS: [&str; 3] = ["pull", "demote", "promote"];

/// A copy in progress.
#[derive(Clone, Copy)]
pub(crate) struct Copying {
    kind: usize,
    bytes: u64,
}

impl Copying {
    pub fn new(path: &CopyPath, bytes: u64) -> Self {
        let kind = match path {
            CopyPath::Pull { .. } => 0,
            CopyPath::Demote { .. } => 1,
            CopyPath::Promote { .. } => 2,
        };
        Self { kind, bytes }
    }
}

#[derive(Default)]
pub(crate) struct Counters {
    /// The HTTP server starts before the engine.
    pub engine: OnceLock<Engine>,
    copied_bytes: [AtomicU64; KINDS.len()],
    failed_copies: [AtomicU64; KINDS.len()],
    failed_polls: AtomicU64,
    failed_joins: AtomicU64,
}

impl Counters {
    pub fn count_copy(&self, Copying { kind, bytes }: Copying, outcome: &Copied) {
        match outcome {
            Copied::InMemory | Copied::OnDisk { .. } => {
                self.copied_bytes[kind].fetch_add(bytes, Relaxed)
            }
            _ => self.failed_copies[kind].fetch_add(1, Relaxed),
        };
    }

    pub fn count_failed_poll(&self) {
        self.failed_polls.fetch_add(1, Relaxed);
    }

    pub fn count_failed_join(&self) {
        self.failed_joins.fetch_add(1, Relaxed);
    }

    pub fn register(&self, metrics: &mut Metrics<'_>) {
        let (read, written) = self.engine.get().map(Engine::tcp_bytes_served).unwrap_or_default();
        let served = [("read", read), ("written", written)];
        let served = served.map(|(direction, bytes)| (vec![label("direction", direction)], bytes));
        metrics.counters("tcp_bytes", "Bytes that peers have read and written over tcp", served);

        let by_kind =
            |(kind, count): (&str, &AtomicU64)| (vec![label("kind", kind)], count.load(Relaxed));
        let copied = KINDS.into_iter().zip(&self.copied_bytes).map(by_kind);
        metrics.counters(
            "copied_bytes",
            "Bytes copied from other stores and between tiers",
            copied,
        );
        let calls = [("poll", &self.failed_polls), ("join", &self.failed_joins)];
        let errors = KINDS.into_iter().zip(&self.failed_copies).chain(calls).map(by_kind);
        metrics.counters("errors", "Copies, and calls to the leader, that failed", errors);
    }
}
