//! Notices: small messages that tell a peer that a transfer's bytes have landed.

use std::collections::VecDeque;
use std::time::Instant;

use kvmesh_wire::Incarnation;

use crate::fence::{AccessRequest, FencingToken, Refusal, RegionTable};
use crate::sys::threads::Monitor;
use crate::{Cancel, Error, Result};

/// The most bytes in one notice.
pub const MAX_NOTICE_BYTES: usize = 4096;

/// The most notices that wait to be taken. Senders of further ones get an error.
const MAX_WAITING_NOTICES: usize = 16_384;

/// A peer's message. The bytes that were submitted with it have landed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Notice {
    /// The engine that sent it.
    pub from: Incarnation,
    /// What it says.
    pub body: Vec<u8>,
}

pub(crate) fn check_size(body: &[u8]) -> Result<()> {
    if body.len() > MAX_NOTICE_BYTES {
        return Err(Error::invalid(format_args!(
            "a notice of {} bytes exceeds the limit of {MAX_NOTICE_BYTES}; write the rest to a region",
            body.len()
        )));
    }
    Ok(())
}

#[derive(Default)]
pub(crate) struct Notices {
    waiting: Monitor<VecDeque<Notice>>,
}

impl Notices {
    pub fn deliver(
        &self,
        regions: &RegionTable,
        from: Incarnation,
        token: FencingToken,
        body: Vec<u8>,
    ) -> Result<(), Refusal> {
        check_size(&body)?;
        // Checked under the queue's lock, so that a revoked peer cannot add one after `barrier`.
        let mut waiting = self.waiting.lock();
        regions.check(&AccessRequest { caller: from, region: None, token })?;
        if waiting.len() >= MAX_WAITING_NOTICES {
            let text = format!("{MAX_WAITING_NOTICES} notices wait there; it must take them first");
            return Err(Refusal::Exhausted(text));
        }
        waiting.push_back(Notice { from, body });
        self.waiting.wake();
        Ok(())
    }

    pub fn next(&self, deadline: Instant, closed: &Cancel) -> Option<Notice> {
        let idle = |waiting: &mut VecDeque<_>| waiting.is_empty() && !closed.is_cancelled();
        self.waiting.wait_while(deadline, idle).pop_front()
    }

    /// Waits for deliveries in progress, and wakes the threads in [`Self::next`] to recheck
    /// `closed`.
    pub fn barrier(&self) {
        let _waiting = self.waiting.lock();
        self.waiting.wake();
    }
}
