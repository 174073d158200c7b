//! What each end says first.

use std::fmt;
use std::io;

use crate::credential::random;
use crate::{Incarnation, SHARD};

/// The protocol versions that this release speaks. Version 2 is version 1 with
/// [`Added`](crate::Added) fields, and version 3 has credentials in the handshake.
pub const VERSIONS: Versions = Versions { oldest: 1, newest: 3 };

pub(super) const MAGIC: [u8; 6] = *b"kvmesh";

/// A range of protocol versions.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Versions {
    /// The oldest one spoken.
    pub oldest: u16,
    /// The newest one spoken.
    pub newest: u16,
}

impl fmt::Display for Versions {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.oldest == self.newest {
            write!(f, "version {}", self.newest)
        } else {
            write!(f, "versions {} to {}", self.oldest, self.newest)
        }
    }
}

/// What a process is to the other end of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role {
    /// A master.
    Master = 1,
    /// A client or store, calling a master.
    Client = 2,
    /// A transfer engine.
    Engine = 3,
    /// A caller that only wants to see who answers, and then hangs up.
    Probe = 4,
    /// An extra connection that clients of release 0.1.0 open for their blocking calls.
    Line = 5,
    /// A caller that wants a master to reach another process for it. Protocol 1 does not have it.
    Relay = 6,
}

/// The magic, four numbers, the incarnation and a nonce.
pub(super) struct Hello(pub [u8; 46]);

impl Hello {
    pub fn new(versions: Versions, role: Role, incarnation: Incarnation) -> io::Result<Self> {
        let mut hello: [u8; 46] = random()?;
        hello[..6].copy_from_slice(&MAGIC);
        let numbers = [versions.oldest, versions.newest, SHARD, role as u16];
        hello[6..14].copy_from_slice(numbers.map(u16::to_le_bytes).as_flattened());
        hello[14..30].copy_from_slice(&incarnation.to_bits().to_le_bytes());
        Ok(Self(hello))
    }

    pub fn versions(&self) -> Versions {
        Versions { oldest: self.number(6), newest: self.number(8) }
    }

    pub fn shard(&self) -> u16 {
        self.number(10)
    }

    pub fn role(&self) -> Option<Role> {
        [Role::Master, Role::Client, Role::Engine, Role::Probe, Role::Line, Role::Relay]
            .into_iter()
            .find(|known| *known as u16 == self.number(12))
    }

    pub fn incarnation(&self) -> Incarnation {
        Incarnation::from_bits(u128::from_le_bytes(std::array::from_fn(|at| self.0[14 + at])))
    }

    fn number(&self, at: usize) -> u16 {
        u16::from_le_bytes([self.0[at], self.0[at + 1]])
    }
}
