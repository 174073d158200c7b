//! Cuts a transfer into chains of work requests that fit a connection's limits.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::limits::Negotiated;
use super::verbs::{Key, Sge, WorkRequest};

/// A chain is a list of work requests that is posted at once, with one signalled completion. It is
/// the unit of striping, staging and resending. This size takes 10 µs at 400 Gb/s.
pub(super) const CHAIN_BYTES: usize = 512 << 10;
pub(super) const CHAIN_REQUESTS: u32 = 64;
const CHAINS_IN_FLIGHT: u32 = 8;

/// The keys of memory that is registered in equal chunks.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Keys {
    pub chunk_bytes: u64,
    pub chunks: Vec<Key>,
}

impl Keys {
    /// The key of the byte at `offset`, and how many bytes are left in its chunk.
    pub fn at(&self, offset: u64) -> Option<(Key, u64)> {
        let chunk = self.chunks.get(offset.checked_div(self.chunk_bytes)? as usize)?;
        let within = offset % self.chunk_bytes;
        let key = Key { address: chunk.address.wrapping_add(within), key: chunk.key };
        Some((key, self.chunk_bytes - within))
    }
}

/// A non-empty run of bytes to move. `buffer` indexes the job's registered ranges and `region` its
/// remote regions. `address` is local, and `offset` is in that region.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Slice {
    pub buffer: u32,
    pub region: u32,
    pub address: u64,
    pub offset: u64,
    pub length: usize,
}

#[derive(Debug, Default)]
pub(super) struct Chain {
    pub slices: Vec<Slice>,
    pub bytes: usize,
    pub requests: Vec<WorkRequest>,
    pub sges: Vec<Sge>,
}

impl Negotiated {
    fn requests_per_chain(&self) -> u32 {
        CHAIN_REQUESTS.min(self.requests)
    }

    pub fn chains_in_flight(&self) -> usize {
        CHAINS_IN_FLIGHT.min(self.requests / self.requests_per_chain()) as usize
    }
}

impl Chain {
    /// Keeps its allocations for the next chain.
    pub fn clear(&mut self) {
        self.slices.clear();
        self.requests.clear();
        self.sges.clear();
        self.bytes = 0;
    }

    /// Fills an empty chain from the front of `todo`, merging slices that are adjacent at the peer
    /// into one request. `local` gives a slice's local key, and is passed the bytes in the chain so
    /// far. Returns `None` if a slice has no key.
    ///
    /// A write's acknowledgement means only that the peer's NIC has the bytes. So a chain of writes
    /// ends with a read of its last byte into `sink`: PCIe ordering makes that read wait until the
    /// writes have reached memory.
    pub fn cut(
        &mut self,
        todo: &mut VecDeque<Slice>,
        write: bool,
        negotiated: &Negotiated,
        sink: Key,
        local: impl Fn(&Slice, usize) -> Option<(Key, u64)>,
        remote: impl Fn(&Slice) -> Option<(Key, u64)>,
    ) -> Option<()> {
        let most_requests = (negotiated.requests_per_chain() - u32::from(write)) as usize;
        let most_sges = if write { negotiated.write_sges } else { negotiated.read_sges } as usize;
        let message_bytes = negotiated.message_bytes as usize;
        let (mut chain_bytes, mut request_bytes) = (0, 0);
        let mut remote_end = None;
        while let Some(slice) = todo.front_mut().filter(|_| chain_bytes < CHAIN_BYTES) {
            let ((ours, our_room), (theirs, their_room)) =
                (local(slice, chain_bytes)?, remote(slice)?);
            let room = our_room.min(their_room) as usize;
            let length = slice.length.min(room).min(message_bytes).min(CHAIN_BYTES - chain_bytes);

            let adjoins = remote_end == Some(theirs) && request_bytes + length <= message_bytes;
            let is_full = self.requests.len() == most_requests;
            let sge = Sge { addr: ours.address, length: length as u32, lkey: ours.key };
            match (self.requests.last_mut().filter(|_| adjoins), self.sges.last_mut()) {
                (Some(_), Some(last))
                    if last.lkey == sge.lkey && last.addr + u64::from(last.length) == sge.addr =>
                {
                    last.length += sge.length;
                }
                (Some(request), _) if request.sges.len() < most_sges => {
                    request.sges.end += 1;
                    self.sges.push(sge);
                }
                _ if is_full => break,
                _ => {
                    self.push(write, sge, theirs);
                    request_bytes = 0;
                }
            }
            self.slices.push(Slice { length, ..*slice });
            request_bytes += length;
            chain_bytes += length;
            remote_end =
                Some(Key { address: theirs.address.wrapping_add(length as u64), ..theirs });

            slice.address += length as u64;
            slice.offset += length as u64;
            slice.length -= length;
            if slice.length == 0 {
                todo.pop_front();
            }
        }
        if let Some(end) = remote_end.filter(|_| write) {
            let last_byte = Key { address: end.address.wrapping_sub(1), ..end };
            self.push(false, Sge { addr: sink.address, length: 1, lkey: sink.key }, last_byte);
        }
        self.bytes = chain_bytes;
        Some(())
    }

    /// Adds a request with one local piece.
    pub fn push(&mut self, write: bool, sge: Sge, remote: Key) {
        self.requests.push(WorkRequest {
            write,
            sges: self.sges.len()..self.sges.len() + 1,
            remote,
        });
        self.sges.push(sge);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::transport::rdma::limits::Limits;
    use crate::transport::rdma::limits::tests::LARGE;

    const SINK: Key = Key { address: 0, key: u32::MAX };
    const MEMORY_BYTES: u64 = 4 << 20;

    /// Chunk `n` has key `n`, and the NIC's addresses equal offsets.
    fn keys(chunk_bytes: u64) -> Keys {
        let chunk = |n| Key { address: n * chunk_bytes, key: n as u32 };
        Keys { chunk_bytes, chunks: (0..MEMORY_BYTES.div_ceil(chunk_bytes)).map(chunk).collect() }
    }

    fn slice(address: usize, offset: usize, length: usize) -> Slice {
        Slice { buffer: 0, region: 0, address: address as u64, offset: offset as u64, length }
    }

    fn chains(
        slices: &[Slice],
        write: bool,
        negotiated: &Negotiated,
        chunk_bytes: [u64; 2],
    ) -> Vec<Chain> {
        let [ours, theirs] = chunk_bytes.map(keys);
        let mut todo = VecDeque::from(slices.to_vec());
        let mut next = || {
            let local = |slice: &Slice, _| ours.at(slice.address);
            let mut chain = Chain::default();
            chain.cut(&mut todo, write, negotiated, SINK, local, |it| theirs.at(it.offset))?;
            (chain.bytes > 0).then_some(chain)
        };
        std::iter::from_fn(&mut next).collect()
    }

    /// Each byte's local address and remote offset.
    fn bytes(slices: impl IntoIterator<Item = Slice>) -> Vec<(u64, u64)> {
        let each = |s: Slice| (0..s.length as u64).map(move |i| (s.address + i, s.offset + i));
        slices.into_iter().flat_map(each).collect()
    }

    #[test]
    fn every_byte_moves_once_within_every_limit() {
        for seed in 0..60 {
            let mut random = fastrand::Rng::with_seed(seed);
            let limits = Limits {
                requests: random.u32(2..100),
                write_sges: random.u32(1..20),
                read_sges: random.u32(1..3),
                message_bytes: random.u32(500..50_000),
                ..LARGE
            };
            let negotiated = Negotiated::between(&limits, &LARGE).unwrap();
            let chunk_bytes = [random.u64(1000..200_000), random.u64(1000..200_000)];
            let (write, mut slices, mut ends) = (random.bool(), Vec::new(), [0, 0]);
            for _ in 0..40 {
                let [address, offset] = ends.map(|end| end + random.usize(..2) * 100);
                let length = random.usize(1..30_000);
                slices.push(slice(address, offset, length));
                ends = [address + length, offset + length];
            }

            let (mut moved, mut recorded) = (Vec::new(), Vec::new());
            for mut chain in chains(&slices, write, &negotiated, chunk_bytes) {
                assert!(
                    chain.requests.len() * negotiated.chains_in_flight()
                        <= negotiated.requests as usize
                );
                if write {
                    let proof = chain.requests.pop().unwrap();
                    let last = chain.slices.last().unwrap();
                    assert!(
                        !proof.write
                            && proof.remote.address + 1 == last.offset + last.length as u64
                    );
                }
                for request in &chain.requests {
                    let most = if write { negotiated.write_sges } else { negotiated.read_sges };
                    assert!(request.sges.len() <= most as usize, "seed {seed}");
                    let mut offset = request.remote.address;
                    for sge in &chain.sges[request.sges.clone()] {
                        let length = u64::from(sge.length);
                        assert_eq!((sge.addr + length - 1) / chunk_bytes[0], u64::from(sge.lkey));
                        moved.push(slice(sge.addr as usize, offset as usize, length as usize));
                        offset += length;
                    }
                    assert_eq!((offset - 1) / chunk_bytes[1], u64::from(request.remote.key));
                    assert!(offset - request.remote.address <= negotiated.message_bytes.into());
                }
                recorded.extend(chain.slices);
            }
            let wanted = bytes(slices);
            assert!(bytes(moved) == wanted && bytes(recorded) == wanted, "seed {seed}");
        }
    }

    #[test]
    fn scattered_pages_bound_for_one_extent_share_requests() {
        let negotiated = Negotiated::between(&LARGE, &LARGE).unwrap();
        let pages: Vec<_> = (0..16).map(|page| slice(page << 16, page << 15, 1 << 15)).collect();
        let chains = chains(&pages, false, &negotiated, [MEMORY_BYTES; 2]);
        assert_eq!(chains.iter().map(|chain| chain.requests.len()).collect::<Vec<_>>(), [1]);
    }

    #[test]
    fn keys_that_do_not_cover_an_offset_give_nothing() {
        assert_eq!(keys(1 << 20).at(MEMORY_BYTES), None);
        assert_eq!(Keys { chunk_bytes: 0, chunks: vec![SINK] }.at(0), None);
    }
}
