//! How the two doctors talk, over the transfer engine's own authenticated connection.
//!
//! A request is a notice. The listener leaves its answer in a region, the mailbox, which the caller
//! reads. So only one host opens a port. Both are JSON.
//!
//! ```text
//! mailbox = magic, the request's number, the answer's length, its checksum, the answer
//! ```

use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use twox_hash::XxHash3_64;

use super::path::Place;
use crate::Address;
use crate::cli::support::output::printable;
use crate::transfer::{Batch, Engine, Incarnation, Peer, Piece, Region, RegionId};

/// It tells a doctor from a store, whose memory must never be written. It ends with the version.
const MAGIC: u64 = u64::from_le_bytes(*b"kvmdoc01");
const MAILBOX_BYTES: u64 = 256 << 10;
const HEADER_BYTES: u64 = 32;
const POLL_PAUSE: Duration = Duration::from_millis(5);

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Request {
    /// Answered with the listener's facts.
    Describe,
    /// Replaces its buffer. Answered with the new one's region.
    Allocate(Place, u64),
    /// Answered with the checksum of the buffer's new bytes.
    Scramble,
    /// Answered with that of its present bytes.
    Checksum,
    /// Answered with its ports' counters.
    Traffic,
    /// It stops, and does not answer.
    Finish,
}

/// The listener's side.
pub struct Mailbox(Region);

impl Mailbox {
    pub fn new(engine: &Engine) -> Result<Self> {
        let region = engine.allocate(MAILBOX_BYTES)?;
        region.write(0, &MAGIC.to_le_bytes())?;
        Ok(Self(region))
    }

    pub fn answer(&self, number: u64, answer: Result<Value>) -> Result<()> {
        let body = serde_json::to_vec(&answer.map_err(|error| format!("{error:#}")))?;
        self.0.write(HEADER_BYTES, &body)?;
        let checksum = XxHash3_64::oneshot_with_seed(number, &body);
        let header = [MAGIC, number, body.len() as u64, checksum].map(u64::to_le_bytes);
        Ok(self.0.write(0, header.as_flattened())?)
    }
}

/// The caller's side.
pub struct Listener {
    pub incarnation: Incarnation,
    peer: Peer,
    mailbox: RegionId,
    copy: Region,
    timeout: Duration,
}

impl Listener {
    /// Sends nothing to an engine that is not a waiting doctor.
    pub fn find(engine: &Engine, address: &Address, timeout: Duration) -> Result<Self> {
        let (deadline, remedy) = (Instant::now() + timeout, "run `kvmesh doctor --listen` there");
        let incarnation = engine.peer(address, None).incarnation(deadline).map_err(|error| {
            anyhow!("{}; {remedy}, with the same token", printable(&error.to_string()))
        })?;
        let peer = engine.peer(address, Some(incarnation));
        let stranger = || format!("{address} is not a doctor of this release; {remedy}");
        let regions = peer.regions(deadline)?;
        let mailbox =
            regions.iter().find(|it| it.length == MAILBOX_BYTES).with_context(stranger)?;
        let copy = engine.allocate(MAILBOX_BYTES)?;
        let listener = Self { incarnation, peer, mailbox: mailbox.id, copy, timeout };
        let [magic, answered, ..] = listener.header(deadline)?;
        ensure!(magic == MAGIC, stranger());
        ensure!(answered == 0, "the doctor at {address} has served another host; start it again");
        Ok(listener)
    }

    /// The inner error is the listener's own. After the outer one it is of no more use.
    pub fn ask<T: DeserializeOwned>(&self, request: Request) -> Result<Result<T, String>> {
        let deadline = Instant::now() + self.timeout;
        let number = self.send(request)?;
        while Instant::now() < deadline {
            // Each read has its own time, so that silence is reported as that.
            let read_by = Instant::now() + self.timeout;
            let [_, answered, length, checksum] = self.header(read_by)?;
            // A header that was read while it was written fails one of these checks.
            if answered == number && length <= MAILBOX_BYTES - HEADER_BYTES {
                let body = self.read(HEADER_BYTES, length, read_by)?;
                if XxHash3_64::oneshot_with_seed(number, &body) == checksum {
                    let text = "its answer cannot be read; run the same release on both hosts";
                    return serde_json::from_slice(&body).map_err(|_| anyhow!(text));
                }
            }
            std::thread::sleep(POLL_PAUSE);
        }
        bail!("it does not answer; see its output, or raise --timeout")
    }

    /// Returns the request's number, which is never 0.
    pub fn send(&self, request: Request) -> Result<u64> {
        let number = fastrand::u64(1..);
        let body = serde_json::to_vec(&(number, request))?;
        self.peer.notify(&body, Instant::now() + self.timeout)?;
        Ok(number)
    }

    fn header(&self, deadline: Instant) -> Result<[u64; 4]> {
        let bytes = self.read(0, HEADER_BYTES, deadline)?;
        Ok(std::array::from_fn(|at| u64::from_le_bytes(bytes.as_chunks().0[at])))
    }

    fn read(&self, remote: u64, length: u64, deadline: Instant) -> Result<Vec<u8>> {
        let pieces = [Piece { local: 0, remote, length }];
        self.peer.transfer_region(&self.copy, &Batch::read(self.mailbox, &pieces, deadline))?;
        let mut bytes = vec![0; length as usize];
        self.copy.read(0, &mut bytes)?;
        Ok(bytes)
    }
}
