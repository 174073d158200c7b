//! How listeners share the process's file descriptors.
//!
//! Anyone who can reach a port can open connections to it. Those that have not proved the token are
//! [`Pending`], and get a small share of `RLIMIT_NOFILE`. Those that have must still leave
//! [a reserve](check_reserve) for files, other masters, and the program that embeds us.

#[cfg(feature = "tokio")]
mod listener;

use std::os::fd::{AsFd, AsRawFd};
use std::time::{Duration, Instant};

use rustix::process::{Resource, getrlimit};

#[cfg(feature = "tokio")]
pub use self::listener::{Listener, PendingStream};

/// Connections leave a quarter of the descriptors free, but no more than this.
const MAX_RESERVE: u64 = 4096;

/// A socket that was silent for its whole grace period shows a flood. For the next
/// [`FLOOD_LASTS`], silent sockets get only this long, so that honest peers do not wait behind
/// them in the listen backlog.
const GRACE_IN_FLOOD: Duration = Duration::from_millis(10);
const FLOOD_LASTS: Duration = Duration::from_secs(1);

fn descriptor_limit() -> u64 {
    getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX)
}

/// One for every `descriptors` of the process's limit, but at least one and at most `most`.
pub fn share(descriptors: u64, most: u64) -> usize {
    (descriptor_limit() / descriptors).clamp(1, most) as usize
}

/// A connection would take a descriptor that is reserved for other uses.
#[derive(Clone, Copy, Debug, thiserror::Error)]
#[error("it is near its limit of {0} open files; raise `ulimit -n` there")]
pub struct ShortOfDescriptors(u64);

/// Checks that keeping `socket` leaves the reserve free.
///
/// The kernel hands out the lowest free descriptor, so a high one means that all below were in use.
/// This therefore counts whatever else the process has open, at no cost.
pub fn check_reserve(socket: impl AsFd) -> Result<(), ShortOfDescriptors> {
    let limit = descriptor_limit();
    let is_low = (socket.as_fd().as_raw_fd() as u64) < limit - MAX_RESERVE.min(limit / 4);
    is_low.then_some(()).ok_or(ShortOfDescriptors(limit))
}

/// How many sockets may be [`Pending`] on one listener, and how soon they give way to new ones.
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// One socket is allowed for every this many descriptors.
    descriptors_each: u64,
    most: u64,
    /// How old a socket must be before it is dropped to make room. Meanwhile new sockets wait in the
    /// listen backlog, so a burst of honest peers do not evict each other.
    grace: Duration,
    /// An honest peer sends at once, so a socket that has sent nothing gets less time.
    grace_if_silent: Duration,
}

impl Policy {
    /// For sockets that will shake hands. A silent one has time for one retransmission.
    pub const HANDSHAKES: Self = Self {
        descriptors_each: 16,
        most: 1024,
        grace: Duration::from_secs(1),
        grace_if_silent: Duration::from_millis(300),
    };

    /// For HTTP, whose sockets never prove a token. A health check must not wait behind idle ones.
    pub const HTTP: Self = Self {
        descriptors_each: 16,
        most: 64,
        grace: GRACE_IN_FLOOD,
        grace_if_silent: GRACE_IN_FLOOD,
    };
}

/// A socket that has not proved the token.
pub trait Unproven {
    /// When it was accepted.
    fn accepted(&self) -> Instant;
    /// Whether any byte has arrived on it.
    fn has_spoken(&self) -> bool;
}

/// The accepted sockets of one listener that have not proved the token.
pub struct Pending<T> {
    /// Oldest first. Call [`Self::evict`] before adding one while [`Self::full_until`] is set.
    pub sockets: Vec<T>,
    policy: Policy,
    flood_seen_at: Option<Instant>,
    warned_at: Option<Instant>,
}

impl<T: Unproven> Pending<T> {
    const WARNING_PAUSE: Duration = Duration::from_secs(60);

    /// Starts with no socket.
    pub fn new(policy: Policy) -> Self {
        Self { sockets: Vec::new(), policy, flood_seen_at: None, warned_at: None }
    }

    /// If no socket can be added without an eviction, from when there is one to evict.
    pub fn full_until(&self) -> Option<Instant> {
        if self.sockets.len() < share(self.policy.descriptors_each, self.policy.most) {
            return None;
        }
        let now = Instant::now();
        self.sockets.iter().map(|socket| self.evictable_at(socket, now)).min()
    }

    /// Takes out the oldest socket that is past its grace period, for the caller to close.
    pub fn evict(&mut self) -> Option<T> {
        let now = Instant::now();
        let oldest = self.sockets.iter().position(|it| self.evictable_at(it, now) <= now)?;
        let socket = self.sockets.remove(oldest);
        if !socket.has_spoken() && socket.accepted() + self.policy.grace_if_silent <= now {
            self.flood_seen_at = Some(now);
        }
        if self.warned_at.is_none_or(|at| now - at >= Self::WARNING_PAUSE) {
            self.warned_at = Some(now);
            tracing::warn!(
                pending = self.sockets.len() + 1,
                "dropping the oldest connections that have not proved the token; find what opens \
                 them, or raise `ulimit -n`"
            );
        }
        Some(socket)
    }

    fn evictable_at(&self, socket: &T, now: Instant) -> Instant {
        let is_flooded = self.flood_seen_at.is_some_and(|at| now - at < FLOOD_LASTS);
        socket.accepted()
            + match socket.has_spoken() {
                true => self.policy.grace,
                false if is_flooded => GRACE_IN_FLOOD,
                false => self.policy.grace_if_silent,
            }
    }
}
