//! Lookups and gets: locate, copy, confirm.

use std::time::Duration;

use kvmesh_wire::{Added, Address, ClusterId, Tag};
use serde::{Deserialize, Serialize};

use crate::{HoldId, Keys, Pin, Placements, ReplicaId, Route, Tier};

/// Why a caller looks keys up.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Purpose {
    /// Only to check existence. It does not count as a use for eviction, and a hit is answered with
    /// [`Found::Present`].
    Exists,
    /// To decide what to skip computing. It counts as a use, and promotes objects from disk.
    Lookup {
        /// Stop at the first miss: the answer has only the hits before it.
        prefix: bool,
        /// Answer [`Found::At`] instead of [`Found::Present`] where possible.
        placements: bool,
    },
    /// To read them now. Like a lookup with placements, except that a get which follows a lookup
    /// does not count as a second use.
    Get,
}

/// Keeps objects from eviction for a while.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct HoldFor {
    /// Several requests may add to one hold.
    pub id: HoldId,
    /// When it lapses.
    pub duration: Duration,
}

/// Asks where keys are. Answered by [`Located`].
///
/// An answer with only placements may be stale, because [`Confirm`] follows. Any other, such as a
/// miss, waits for a Raft ReadIndex round, which proves that the master still leads.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Locate {
    /// The keys' namespace.
    pub namespace: String,
    /// The keys, in prompt order.
    pub keys: Keys,
    /// What the caller wants.
    pub purpose: Purpose,
    /// Holds the hits.
    pub hold: Option<HoldFor>,
    /// Whether the caller understands [`Found::Packed`]. For any other, a packed object is a miss.
    pub unpacks: Added<bool, { Tag::Unpacks as u16 }>,
}

/// An object that can be read.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Location {
    /// Its size in bytes.
    pub size: u64,
    /// Its index in the catalog, which saves [`Confirm`] from sending keys.
    pub slot: u32,
    /// Its replicas in memory; at least one.
    pub placements: Placements,
}

/// What the catalog has for one key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Found {
    /// Nothing.
    Missing,
    /// An object of this size. Where placements were asked for, it is being promoted from disk: ask
    /// again shortly.
    Present(u64),
    /// An object in memory.
    At(Location),
    /// The same for packed bf16, whose value has this size. The location has the stored size.
    Packed(Location, u64),
}

/// The answer to [`Locate`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Located {
    /// The cluster whose ids these are.
    pub cluster: ClusterId,
    /// One for each key in order, or for each key of the prefix.
    pub found: Vec<Found>,
    /// The segments that the placements name.
    pub routes: Vec<Route>,
}

/// Asks whether replicas still exist. Answered with one flag each, under a ReadIndex round that
/// began after it arrived.
///
/// A free is logged before its space is reused, so a yes proves that bytes copied before asking
/// were the object's. A wrong no is harmless: the caller locates again.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Confirm {
    /// The cluster that located them. Any other answers no.
    pub cluster: ClusterId,
    /// Each replica with its object's [`Location::slot`].
    pub replicas: Vec<(u32, ReplicaId)>,
}

/// Takes a hold again at a new leader, without counting as a use of the objects.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Rehold {
    /// The keys' namespace.
    pub namespace: String,
    /// The keys.
    pub keys: Keys,
    /// The hold, with the time that it has left.
    pub hold: HoldFor,
}

/// Asks for one page of keys, in no particular order. Answered by [`Page`].
///
/// A key that exists throughout a listing appears exactly once, across failovers too.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct List {
    /// The namespace to list.
    pub namespace: String,
    /// Only keys that start with this.
    pub prefix: String,
    /// 0, or the last page's [`Page::next`].
    pub cursor: u64,
    /// Also the keys that only stores which are away have, so that a removal covers them.
    pub with_away: Added<bool, { Tag::WithAway as u16 }>,
}

/// One key of a listing.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Listed {
    /// The key.
    pub key: String,
    /// Its object's size in bytes.
    pub size: u64,
}

/// The answer to [`List`]. It costs bounded work, so it may be empty and yet not the last.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Page {
    /// The keys found.
    pub entries: Vec<Listed>,
    /// Where to go on, unless this was the last page.
    pub next: Option<u64>,
}

/// Where one replica is.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ReplicaInfo {
    /// Its store's failure domain.
    pub host: String,
    /// Its store's address.
    pub address: Address,
    /// Its medium.
    pub tier: Tier,
}

/// All that the catalog knows of an object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct ObjectInfo {
    /// Its size in bytes.
    pub size: u64,
    /// Its copies.
    pub replicas: Vec<ReplicaInfo>,
    /// The copies that its put asked for.
    pub replicas_wanted: u8,
    /// Its pin.
    pub pin: Pin,
    /// Whether a lookup holds it.
    pub held: bool,
    /// The time that it has left.
    pub expires_in: Option<Duration>,
    /// The bytes of each replica, if it is packed.
    pub packed_bytes: Added<u64, { Tag::PackedBytes as u16 }>,
}

/// Why a key has no object, as far as the leader remembers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Absence {
    /// It was never stored, or left long ago.
    Unknown,
    /// Its put has not finished.
    BeingWritten,
    /// It made room for others.
    Evicted,
    /// Its time to live ran out.
    Expired,
    /// It was removed.
    Removed,
    /// Its last replica went with a store.
    Lost,
}
