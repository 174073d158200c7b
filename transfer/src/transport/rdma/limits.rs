//! What a device can do, and what two devices can do together.

use serde::{Deserialize, Serialize};

use crate::{Error, Result};

pub(super) const WANTED_READ_DEPTH: u32 = 16;
const WANTED_REQUESTS: u32 = 512;
/// With this many, the outstanding reads of 4 KiB pages from one extent cover 1 MiB.
pub(super) const WANTED_SGES: u32 = 16;

/// The MTUs that verbs knows, in the order of their codes from 1.
pub(super) const MTUS: [u32; 5] = [256, 512, 1024, 2048, 4096];

/// The limits that one port and its device report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Limits {
    /// Reads that a queue pair may have outstanding.
    pub reads_issued: u32,
    /// Reads that a queue pair may be answering.
    pub reads_answered: u32,
    pub requests: u32,
    pub write_sges: u32,
    pub read_sges: u32,
    pub completions: u32,
    pub mtu_bytes: u32,
    pub message_bytes: u32,
}

/// The settings of one connection, on which only the initiator posts requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Negotiated {
    pub read_depth: u8,
    /// The size of the initiator's send queue, and of its completion queue too: after an error
    /// even unsignalled requests complete.
    pub requests: u32,
    pub write_sges: u32,
    pub read_sges: u32,
    pub mtu_bytes: u32,
    pub message_bytes: u32,
}

impl Negotiated {
    /// Both ends compute this from the same two sets of limits, and so agree.
    pub fn between(initiator: &Limits, target: &Limits) -> Result<Self> {
        let at_least = |least: u32, what: &str, value: u32| {
            if value < least {
                return Err(Error::declined(format_args!(
                    "the two RDMA devices allow {what} of {value} where {least} is needed; \
                     pick others with KVMESH_RDMA_DEVICES, or use the tcp transport"
                )));
            }
            Ok(value)
        };
        let read_depth = WANTED_READ_DEPTH.min(initiator.reads_issued).min(target.reads_answered);
        let requests = WANTED_REQUESTS.min(initiator.requests).min(initiator.completions);
        let mtu_bytes = initiator.mtu_bytes.min(target.mtu_bytes);
        let message_bytes = initiator.message_bytes.min(target.message_bytes);
        let write_sges = at_least(1, "a scatter list", WANTED_SGES.min(initiator.write_sges))?;
        Ok(Self {
            read_depth: at_least(1, "a read depth", read_depth)? as u8,
            // A write needs room for the read that flushes it.
            requests: at_least(2, "a queue length", requests)?,
            write_sges,
            // Some devices leave the limit for reads unset.
            read_sges: initiator.read_sges.clamp(1, write_sges),
            mtu_bytes: at_least(MTUS[0], "an MTU", mtu_bytes)?,
            message_bytes: at_least(1, "a message size", message_bytes)?,
        })
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub const LARGE: Limits = Limits {
        reads_issued: 128,
        reads_answered: 128,
        requests: 32768,
        write_sges: 30,
        read_sges: 30,
        completions: 1 << 22,
        mtu_bytes: 4096,
        message_bytes: 1 << 30,
    };

    #[test]
    fn read_depth_follows_the_direction_of_the_connection() {
        let small = Limits { reads_issued: 8, reads_answered: 4, ..LARGE };
        assert_eq!(Negotiated::between(&LARGE, &small).unwrap().read_depth, 4);
        assert_eq!(Negotiated::between(&small, &LARGE).unwrap().read_depth, 8);
        assert_eq!(Negotiated::between(&LARGE, &LARGE).unwrap().read_depth, 16);
    }

    #[test]
    fn the_path_takes_the_smaller_mtu_and_message_size() {
        let small = Limits { mtu_bytes: 1024, message_bytes: 65536, ..LARGE };
        for negotiated in [Negotiated::between(&LARGE, &small), Negotiated::between(&small, &LARGE)]
        {
            let negotiated = negotiated.unwrap();
            assert_eq!((negotiated.mtu_bytes, negotiated.message_bytes), (1024, 65536));
        }
    }

    #[test]
    fn queues_fit_the_device_that_holds_them() {
        let small = Limits { requests: 64, write_sges: 2, read_sges: 0, ..LARGE };
        let negotiated = Negotiated::between(&small, &LARGE).unwrap();
        assert_eq!((negotiated.requests, negotiated.write_sges, negotiated.read_sges), (64, 2, 1));
        let few_completions = Limits { completions: 15, ..small };
        assert_eq!(Negotiated::between(&few_completions, &LARGE).unwrap().requests, 15);
    }

    #[test]
    fn a_device_that_cannot_answer_reads_is_refused_with_a_remedy() {
        let error =
            Negotiated::between(&LARGE, &Limits { reads_answered: 0, ..LARGE }).unwrap_err();
        let error = error.to_string();
        assert!(error.contains("read depth of 0") && error.contains("tcp"), "{error}");
    }
}
