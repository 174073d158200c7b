//! Running totals of a segment, disk or namespace.

use super::types::{Occupied, Pin};

/// Whether something is entering the totals or leaving them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Sign {
    Plus,
    Minus,
}

impl Sign {
    /// Wraps, because a damaged log may claim any size and must not panic us.
    pub fn shift(self, total: &mut u64, amount: u64) {
        *total = match self {
            Self::Plus => total.wrapping_add(amount),
            Self::Minus => total.wrapping_sub(amount),
        };
    }
}

/// Bytes by state. `pinned` (hard pins), `held` (holds and unread promotions) and `soft` (soft
/// pins) are disjoint parts of `stored`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub entries: u64,
    pub stored: u64,
    pub pinned: u64,
    pub held: u64,
    pub soft: u64,
    pub reserved: u64,
    pub quarantined: u64,
}

impl Usage {
    /// Counts one stored entry.
    pub fn tally(&mut self, sign: Sign, bytes: u64, pin: Pin, held: bool) {
        sign.shift(&mut self.entries, 1);
        sign.shift(&mut self.stored, bytes);
        match (pin, held) {
            (Pin::None, false) => {}
            (Pin::Soft, false) => sign.shift(&mut self.soft, bytes),
            (Pin::None | Pin::Soft, true) => sign.shift(&mut self.held, bytes),
            _ => sign.shift(&mut self.pinned, bytes),
        }
    }

    pub fn plus(self, other: &Self) -> Self {
        Self {
            entries: self.entries + other.entries,
            stored: self.stored + other.stored,
            pinned: self.pinned + other.pinned,
            held: self.held + other.held,
            soft: self.soft + other.soft,
            reserved: self.reserved + other.reserved,
            quarantined: self.quarantined + other.quarantined,
        }
    }

    pub fn used(&self) -> u64 {
        self.stored + self.reserved + self.quarantined
    }

    /// The bytes that eviction may not take.
    pub fn unevictable(&self) -> u64 {
        self.pinned + self.held + self.reserved + self.quarantined
    }

    pub fn add_to(&self, occupied: &mut Occupied) {
        occupied.pinned_bytes += self.pinned;
        occupied.held_bytes += self.held;
        occupied.reserved_bytes += self.reserved;
        occupied.quarantined_bytes += self.quarantined;
    }
}
