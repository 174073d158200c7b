//! One object's metadata, kept compact because a catalog holds tens of millions.

use std::borrow::Cow;
use std::num::NonZeroU64;

use super::record::{Place, Replica, ReplicaList};
use super::types::{Absence, MediumId, Pin, ReplicaId, UnixMs};
use crate::eviction::NamespaceId;

#[derive(Clone, Debug)]
pub struct Object {
    /// The bytes of each replica.
    pub size: u64,
    /// The size of its value, if that is stored packed.
    pub packed_from: Option<NonZeroU64>,
    /// At least one, each on a different medium, and at most one on a disk. Those on media that are
    /// gone stay listed until garbage collection drops them.
    pub replicas: Replicas,
    pub expires: Option<UnixMs>,
    pub namespace: NamespaceId,
    /// The replicas in memory that its put asked for.
    pub wanted: u8,
    pub pin: Pin,
}

const _: () = assert!(size_of::<Option<Object>>() <= 56);

impl Object {
    /// The bytes that a get returns.
    pub fn value_size(&self) -> u64 {
        self.packed_from.map_or(self.size, NonZeroU64::get)
    }
}

/// Whether an object in the table can be read, and from where.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Availability {
    InMemory,
    OnDisk,
    /// Its replicas are all with stores that may come back.
    Away,
    /// It is logically deleted, and awaits garbage collection.
    Gone(Absence),
}

impl Availability {
    pub fn is_readable(self) -> bool {
        matches!(self, Self::InMemory | Self::OnDisk)
    }
}

/// What an object counts for against a quota.
pub fn charge(size: u64, replicas: u8) -> u64 {
    size.saturating_mul(replicas.into())
}

/// A list of replicas, whose commonest form needs no allocation.
#[derive(Clone, Debug)]
pub enum Replicas {
    OneRun { term: u32, serial: u64, medium: MediumId, offset: u64 },
    Other(Box<[Replica]>),
}

impl From<ReplicaList> for Replicas {
    fn from(list: ReplicaList) -> Self {
        match list[..] {
            [Replica { term, serial, medium, place: Place::Run(offset) }] => {
                Self::OneRun { term, serial, medium, offset }
            }
            _ => Self::Other(list.into_boxed_slice()),
        }
    }
}

impl Replicas {
    pub fn iter(&self) -> impl Iterator<Item = Cow<'_, Replica>> {
        let (one, other) = match *self {
            Self::OneRun { term, serial, medium, offset } => {
                (Some(Replica { term, serial, medium, place: Place::Run(offset) }), &[][..])
            }
            Self::Other(ref list) => (None, &list[..]),
        };
        one.map(Cow::Owned).into_iter().chain(other.iter().map(Cow::Borrowed))
    }

    pub fn to_list(&self) -> ReplicaList {
        self.iter().map(Cow::into_owned).collect()
    }

    pub fn media(&self) -> impl Iterator<Item = MediumId> {
        self.iter().map(|replica| replica.medium)
    }

    pub fn in_memory(&self) -> impl Iterator<Item = Cow<'_, Replica>> {
        self.iter().filter(|replica| !replica.on_disk())
    }

    pub fn on_disk(&self) -> Option<Cow<'_, Replica>> {
        self.iter().find(|replica| replica.on_disk())
    }

    pub fn medium_of(&self, id: ReplicaId) -> Option<MediumId> {
        self.iter().find(|replica| replica.id() == id).map(|replica| replica.medium)
    }
}
