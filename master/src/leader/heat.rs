//! How often, and by how many hosts, objects have lately been read.
//!
//! It is a direct-mapped table of fixed size. A read touches one cell and nothing of the catalog,
//! and a prompt's consecutive slots have consecutive cells.

use std::collections::BTreeMap;
use std::time::Duration;

use super::placement::HostId;
use crate::eviction::Slot;

const CELLS: usize = 1 << 16;

/// Counts halve after this long, or once 1/16 of the pool has been written. The faster a pool
/// turns over, the more its space is worth, so the more often an object must be read to get more.
const HALF_LIFE: Duration = Duration::from_secs(8);
const TURNOVER_DIVISOR: u64 = 16;

/// An object is hot from the first two figures on, and stays warm down to the other two. The gap
/// keeps replicas from coming and going.
const HOT_READS: u8 = 10;
const HOT_HOSTS: u32 = 3;
const WARM_READS: u8 = 3;
const WARM_HOSTS: u32 = 2;

/// Counts stop here, so that even the hottest object is cold after three half-lives.
const MAX_READS: u8 = 16;

/// As many as may be connected. Beyond that, hosts are numbered anew.
const MAX_HOSTS: usize = 16_384;

/// One host, as a bit in a set of hosts.
#[derive(Clone, Copy)]
pub struct Reader(u64);

#[derive(Clone, Copy, Default)]
struct Cell {
    slot: Slot,
    period: u32,
    reads: u8,
    /// Who read it in `period`, and in the one before.
    readers: [u64; 2],
}

impl Cell {
    fn aged_to(self, period: u32) -> Self {
        let age = period.wrapping_sub(self.period);
        let readers = match age {
            0 => return self,
            1 => [0, self.readers[0]],
            _ => [0, 0],
        };
        Self { period, reads: self.reads.checked_shr(age).unwrap_or(0), readers, ..self }
    }

    fn hosts(&self) -> u32 {
        (self.readers[0] | self.readers[1]).count_ones()
    }

    fn is_hot(&self) -> bool {
        self.reads >= HOT_READS && self.hosts() >= HOT_HOSTS
    }

    fn is_warm(&self) -> bool {
        self.reads >= WARM_READS && self.hosts() >= WARM_HOSTS
    }
}

#[derive(Default)]
pub struct Heat {
    /// It grows up to [`CELLS`].
    cells: Vec<Cell>,
    /// Bits are given out in turn, because hashing would let two of a few hosts share one.
    readers: BTreeMap<HostId, Reader>,
    period: u32,
    period_began: Duration,
    put_bytes_then: u64,
}

impl Heat {
    pub fn reader(&mut self, host: HostId) -> Reader {
        if self.readers.len() > MAX_HOSTS {
            self.readers.clear();
        }
        let next = Reader(1 << (self.readers.len() as u32 % u64::BITS));
        *self.readers.entry(host).or_insert(next)
    }

    /// Counts a read of any slot, even one that does not exist. Returns whether it is hot.
    pub fn note_read(&mut self, slot: Slot, Reader(bit): Reader) -> bool {
        let at = slot as usize % CELLS;
        if at >= self.cells.len() {
            self.cells.resize((at + 1).next_power_of_two(), Cell::default());
        }
        let cell = &mut self.cells[at];
        *cell = cell.aged_to(self.period);
        if cell.slot != slot {
            // As in a majority vote, the slot that is read most ends up with the cell.
            if cell.reads > 1 {
                cell.reads -= u8::from(!cell.is_warm());
                return false;
            }
            *cell = Cell { slot, period: self.period, ..Cell::default() };
        }
        cell.reads = MAX_READS.min(cell.reads + 1);
        cell.readers[0] |= bit;
        cell.is_hot()
    }

    /// Starts a new period if one is due. `put_bytes` is a running total.
    pub fn age(&mut self, now: Duration, put_bytes: u64, pool_bytes: u64) {
        let has_turned = put_bytes - self.put_bytes_then > pool_bytes / TURNOVER_DIVISOR;
        if has_turned || now >= self.period_began + HALF_LIFE {
            self.period = self.period.wrapping_add(1);
            (self.period_began, self.put_bytes_then) = (now, put_bytes);
        }
    }

    /// How many hosts read an object, unless it is cold.
    pub fn hosts_reading(&self, slot: Slot) -> Option<usize> {
        let cell = self.cells.get(slot as usize % CELLS)?.aged_to(self.period);
        (cell.slot == slot && cell.is_warm()).then(|| cell.hosts() as usize)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_slot_that_is_read_most_wins_a_shared_cell_and_keeps_it() {
        let mut heat = Heat::default();
        let readers = ["a", "b", "c"].map(|host| heat.reader(HostId::of(host)));
        let rival = |number: u32| Slot::MAX - number * CELLS as u32;
        for round in 1..10 {
            readers.iter().for_each(|&reader| _ = heat.note_read(rival(0), reader));
            assert!(!heat.note_read(rival(round), readers[0]));
        }
        assert!((1..100).all(|number| !heat.note_read(rival(number), readers[0])));
        assert!(heat.note_read(rival(0), readers[0]));
        assert_eq!((heat.hosts_reading(rival(0)), heat.hosts_reading(rival(1))), (Some(3), None));
        assert_eq!(heat.cells.len(), CELLS);
    }
}
