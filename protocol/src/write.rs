//! Puts and removals: reserve, write, commit.

use std::fmt;
use std::time::Duration;

use kvmesh_wire::{Added, Epoch, Tag};
use serde::de::{self, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize};

use crate::limits::{MAX_KEYS_PER_CALL, check_count};
use crate::{Key, Keys, Placements, Route, Shortage, StoreId, WriteId};

/// How firmly an object resists eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
#[non_exhaustive]
pub enum Pin {
    /// Evicted as the policy sees fit.
    #[default]
    None,
    /// Evicted only when nothing unpinned is left.
    Soft,
    /// Never evicted.
    Hard,
}

/// The block before an object in its prompt.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub enum Parent {
    /// The object before it in the request, if there is one.
    #[default]
    Previous,
    /// It starts a prompt, or is not part of one.
    None,
    /// This key of the same namespace, which need not exist.
    Key(String),
}

/// An object to be stored.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct NewObject {
    /// Its key.
    pub key: Key,
    /// Its size in bytes, which may be 0.
    pub size: u64,
    /// The block before it in its prompt.
    pub parent: Parent,
    /// Its group: objects, such as K and V, that are useless apart and so are evicted together.
    pub group: Option<String>,
}

/// What all objects of one put have in common.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PutTerms {
    /// Their namespace.
    pub namespace: String,
    /// The copies that each gets, on as many stores.
    pub replicas: u8,
    /// Whether the commit takes the key from an object that already has it.
    pub replace: bool,
    /// Their pin.
    pub pin: Pin,
    /// How long after the commit they expire.
    pub time_to_live: Option<Duration>,
    /// The host, or store address, that should get the first copy.
    pub near: String,
    /// The NUMA node of the writer's GPU, whose segments should get the copies.
    pub near_node: Added<u32, { Tag::NearNode as u16 }>,
    /// Stores that this writer has lately failed to reach.
    pub avoid: Vec<StoreId>,
}

impl PutTerms {
    /// One unpinned copy, anywhere, that does not expire.
    pub fn plain(namespace: impl Into<String>) -> Self {
        Self {
            namespace: namespace.into(),
            replicas: 1,
            replace: false,
            pin: Pin::None,
            time_to_live: None,
            near: String::new(),
            near_node: Added(None),
            avoid: Vec::new(),
        }
    }
}

/// Asks for space. Answered by [`Reserved`] once that is replicated.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserve {
    /// Names the reservation. Its commit has the same epoch and sequence.
    pub id: WriteId,
    /// What the objects have in common.
    pub terms: PutTerms,
    /// The objects, in prompt order.
    #[serde(deserialize_with = "bounded")]
    pub objects: Vec<NewObject>,
}

/// Refuses an excessive count before decoding, because an object takes up to fifty times as much
/// memory as its encoding.
fn bounded<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Vec<NewObject>, D::Error> {
    struct Objects;

    impl<'de> Visitor<'de> for Objects {
        type Value = Vec<NewObject>;

        fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("a list of objects")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, list: A) -> Result<Self::Value, A::Error> {
            let count = list.size_hint().unwrap_or(0);
            check_count("keys", count, MAX_KEYS_PER_CALL).map_err(de::Error::custom)?;
            Vec::deserialize(de::value::SeqAccessDeserializer::new(list))
        }
    }

    deserializer.deserialize_seq(Objects)
}

/// The master's decision on one object.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Grant {
    /// Write it to all of these.
    Write(Placements),
    /// The key is readable already.
    AlreadyStored,
    /// Another reservation, or an earlier object of this one, has the key. Ask again shortly.
    BeingWritten,
    /// There is no space for it now.
    Refused(Shortage),
}

/// The answer to [`Reserve`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Reserved {
    /// One for each object, in order.
    pub grants: Vec<Grant>,
    /// The segments that the grants name.
    pub routes: Vec<Route>,
}

/// What became of the writes for one object.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Landing {
    /// Every replica has all its bytes.
    Landed,
    /// It is incomplete or had no grant, and nothing more can land: its space is free at once.
    Dropped,
    /// Bytes may still land. This ends the epoch, and the space is quarantined until it is fenced.
    Unknown,
}

/// Closes a reservation. Answered with one flag per object, set where this made it visible.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Commit {
    /// The reservation.
    pub id: WriteId,
    /// One for each object of the [`Reserve`], in order.
    pub landings: Vec<Landing>,
}

/// What to do to stored objects.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edit {
    /// Remove them.
    Remove,
    /// Remove those that no lookup holds.
    RemoveUnheld,
    /// Set their pin.
    Pin(Pin),
    /// Make them expire this long from now, or never.
    Expire(Option<Duration>),
}

/// Changes stored objects. Answered with one [`Edited`] per key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct EditKeys {
    /// Names the change.
    pub id: WriteId,
    /// The keys' namespace.
    pub namespace: String,
    /// The keys.
    pub keys: Keys,
    /// The change.
    pub edit: Edit,
}

/// What an [`Edit`] did to one key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Edited {
    /// It was changed.
    Done,
    /// No object has it.
    Absent,
    /// A lookup holds it, so it stays.
    Held,
}

/// A writer's heartbeat. Every request with a [`WriteId`] counts as one too.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeepEpoch {
    /// The epoch to keep.
    pub epoch: Epoch,
    /// As in [`WriteId`].
    pub settled_below: u64,
}

#[cfg(test)]
mod tests {
    use kvmesh_wire::{ClusterId, codec};

    use super::*;

    #[test]
    fn a_reserve_of_more_objects_than_any_call_has_is_not_decoded() {
        let epoch = Epoch { cluster: ClusterId::from_bits(1), shard: 0, term: 1, serial: 1 };
        let object = NewObject { key: "k".into(), size: 0, parent: Parent::None, group: None };
        let reserve = Reserve {
            id: WriteId { epoch, sequence: 0, settled_below: 0 },
            terms: PutTerms::plain("default"),
            objects: vec![object; MAX_KEYS_PER_CALL + 1],
        };
        let error = codec::decode::<Reserve>(&codec::encode(&reserve)).unwrap_err();
        assert!(error.to_string().contains("exceed the limit"), "{error}");
    }
}
