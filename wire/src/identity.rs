//! Identifiers that, unlike addresses, are never reused.

use std::fmt;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The only catalog shard. Ids and the handshake have a field for it, and any other is refused.
pub const SHARD: u16 = 0;

macro_rules! random_identity {
    ($(#[$doc:meta])* $name:ident) => {
        $(#[$doc])*
        #[derive(Clone, Copy, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
        pub struct $name(Uuid);

        impl $name {
            /// An identity that nobody has had before.
            pub fn mint() -> Self {
                Self(Uuid::new_v4())
            }

            /// The identity with these bits, for fixed layouts and seeded simulations.
            pub const fn from_bits(bits: u128) -> Self {
                Self(Uuid::from_u128(bits))
            }

            /// The inverse of [`Self::from_bits`].
            pub const fn to_bits(self) -> u128 {
                self.0.as_u128()
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                self.0.fmt(f)
            }
        }
    };
}

random_identity! {
    /// One Raft log's history, minted when the log is empty.
    ClusterId
}

random_identity! {
    /// One run of a master, client or transfer engine.
    Incarnation
}

/// The generation of one registration of memory. An incarnation never issues it twice.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct RegionId(pub u64);

/// A writer's permission to write. The master issues it, and stores refuse it once it is fenced.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Epoch {
    /// The cluster that issued it.
    pub cluster: ClusterId,
    /// The shard that issued it.
    pub shard: u16,
    /// The Raft term that issued it.
    pub term: u64,
    /// Its number within that term.
    pub serial: u64,
}

impl fmt::Display for Epoch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}.{}.{}", self.shard, self.term, self.serial)
    }
}
