//! The atomic word that fences memory which a peer on this host has mapped.
//!
//! A mapping cannot be taken back, so the two processes share one word for each region and fencing
//! token in use:
//!
//! ```text
//! | generation: 32 bits | open: 1 bit | copies in flight: 31 bits |
//! ```
//!
//! The caller increments the count before it copies, provided that the word is open, and decrements
//! it afterwards. The owner clears the open bit, and knows that no more bytes can land once the
//! count is zero. Both update the same word, so a copy either sees the closure or is counted by it.
//! A caller that is paused between copies delays nothing. A word is reused under a new generation.

use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};

use crate::sys::sync::AtomicU64;

const OPEN: u64 = 1 << 31;
const COPIES: u64 = OPEN - 1;

/// The right to copy while the word at `index` is open and has this generation.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Permit {
    pub(super) index: u32,
    pub(super) generation: u32,
}

impl Permit {
    /// The owner's side: opens a word that is new or [reusable](is_reusable).
    pub(super) fn open(self, word: &AtomicU64) {
        // A store would do, but loom does not order one against a concurrent compare-and-swap.
        word.swap(self.idle(), SeqCst);
    }

    /// The owner's side: refuses further copies. Returns true if none is in flight.
    pub(super) fn close(self, word: &AtomicU64) -> bool {
        let close = |value: u64| (value >> 32 == self.idle() >> 32).then_some(value & !OPEN);
        match word.fetch_update(SeqCst, SeqCst, close) {
            Ok(value) => value & COPIES == 0,
            // The word has a later generation, so this one had no copy left.
            Err(_) => true,
        }
    }

    pub(super) fn is_open(self, word: &AtomicU64) -> bool {
        self.admits(word.load(SeqCst))
    }

    /// The caller's side: counts one copy in, unless the word has been closed.
    pub(super) fn enter(self, word: &AtomicU64) -> Option<CopyGuard<'_>> {
        word.fetch_update(SeqCst, SeqCst, |value| self.admits(value).then(|| value + 1)).ok()?;
        Some(CopyGuard(word))
    }

    /// The open word with no copy in flight.
    fn idle(self) -> u64 {
        u64::from(self.generation) << 32 | OPEN
    }

    fn admits(self, value: u64) -> bool {
        value & !COPIES == self.idle()
    }
}

/// Whether the word is closed and has no copy in flight.
pub(super) fn is_reusable(word: &AtomicU64) -> bool {
    word.load(SeqCst) & (OPEN | COPIES) == 0
}

/// One copy in flight. The owner's fences wait for it, so hold it across nothing but the copy.
pub(crate) struct CopyGuard<'a>(&'a AtomicU64);

impl Drop for CopyGuard<'_> {
    fn drop(&mut self) {
        self.0.fetch_sub(1, SeqCst);
    }
}
