//! How many queue pairs a job can keep busy.

use super::chain::{CHAIN_BYTES, CHAIN_REQUESTS};
use super::limits::{WANTED_READ_DEPTH, WANTED_SGES};
use crate::transport::Job;
use crate::types::{Direction, joined};

/// The bytes that a rail's reads should have in flight: twice what 400 Gb/s carries in a round trip
/// of 5 µs. A queue pair has few reads outstanding, so small ones need several. Writes have no such
/// limit.
const READ_WINDOW_BYTES: u64 = 512 << 10;
const MAX_READ_LANES: u64 = 8;

/// No byte moves while pieces are sampled, and those of one batch tend to be alike.
const SAMPLED_PIECES: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Width {
    /// About how many chains the job has. More lanes than that would be idle.
    pub chains: usize,
    pub lanes_per_rail: usize,
}

impl Width {
    pub fn of(job: &Job, queue_pairs: Option<u8>) -> Self {
        let pieces = job.parts.iter().flat_map(|part| part.span.iter()).take(SAMPLED_PIECES);
        let sample = pieces.map(|piece| (piece.remote, piece.length));
        let (count, bytes) = sample.clone().fold((0u64, 0), |sum, it| (sum.0 + 1, sum.1 + it.1));
        let requests = (joined(sample).count() as u64).max(count.div_ceil(WANTED_SGES.into()));
        let request_bytes = bytes.checked_div(requests).unwrap_or(1).min(CHAIN_BYTES as u64);
        let needed = match job.direction {
            Direction::Write => 1,
            Direction::Read => {
                READ_WINDOW_BYTES.div_ceil(request_bytes * u64::from(WANTED_READ_DEPTH))
            }
        };
        let chain_bytes = (request_bytes * u64::from(CHAIN_REQUESTS)).min(CHAIN_BYTES as u64);
        Self {
            chains: job.bytes.div_ceil(chain_bytes).max(1) as usize,
            lanes_per_rail: queue_pairs.map_or(needed.min(MAX_READ_LANES), u64::from) as usize,
        }
    }
}
