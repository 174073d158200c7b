//! Optional fields that messages gain after their first release.
//!
//! The codec is positional, so a new field cannot go among the old ones. From protocol 2 it goes
//! into a trailer behind them, which a message without such fields does not have:
//!
//! ```text
//! message = fields of protocol 1 [ 0xFF entry... ]
//! entry   = tag, occurrence, length, value
//! ```
//!
//! The *tag* names the field. The *occurrence* counts the structs with that field that came earlier
//! in the message, so one item of a list can have a value while the others have none. The value is
//! itself a message, and can have a trailer of its own. A reader skips tags that it does not know.
//!
//! To add a field, give it a [`Tag`] and declare it anywhere in any struct or enum variant:
//!
//! ```
//! # use kvmesh_wire::{Added, Tag};
//! struct Status {
//!     healthy: bool,
//!     cluster_version: Added<u16, { Tag::ClusterVersion as u16 }>,
//! }
//! ```
//!
//! An older peer ignores the field without saying so. If ignoring it would be wrong, have the peer
//! acknowledge it with a field of the answer, or send it only from a certain cluster version on.
//! Never give it one of serde's `skip` attributes, which would make the occurrences miscount.
//!
//! Serde passes no context down to a field, so the trailer of the message that is being encoded or
//! decoded is kept in a thread-local variable.

use std::cell::RefCell;
use std::mem::ManuallyDrop;
use std::rc::Rc;

use serde::de::{DeserializeOwned, Error as _};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::positional::{self, DecodeError};

/// Every added field of every message. A number is used for one field, and never reused.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
#[repr(u16)]
pub enum Tag {
    /// The logged cluster version, in the answer to a status request.
    ClusterVersion = 1,
    /// The bad links between clients and stores, in a status.
    BadLinks = 2,
    /// Whether the masters serve other hosts, in a status.
    BeyondLoopback = 3,
    /// A store's failing disks, in its poll.
    DiskFaults = 10,
    /// All failing disks, in a status.
    FailingDisks = 11,
    /// The stores that are away, in the answer to a status request.
    AwayStores = 20,
    /// Whether a listing includes the objects that are away.
    WithAway = 21,
    /// Whether a reader understands packed objects, in a locate.
    Unpacks = 22,
    /// What a packed object takes in a store, in the answer to a stat.
    PackedBytes = 23,
    /// The NUMA node of the writer's GPU, in a reserve.
    NearNode = 40,
}

/// A field that protocol 1 does not have. It is `None` if the sender did not set it, does not know
/// it, or speaks protocol 1. Stored formats never include it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Added<T, const TAG: u16>(pub Option<T>);

impl<T, const TAG: u16> Default for Added<T, TAG> {
    fn default() -> Self {
        Self(None)
    }
}

impl<T, const TAG: u16> From<T> for Added<T, TAG> {
    fn from(value: T) -> Self {
        Self(Some(value))
    }
}

impl<T: Serialize, const TAG: u16> Serialize for Added<T, TAG> {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        if serializer.is_human_readable() {
            return self.0.serialize(serializer);
        }
        let occurrence = with_current(|trailer| Some(trailer.cursor(TAG).next_occurrence()));
        if let Some((occurrence, value)) = occurrence.zip(self.0.as_ref()) {
            let mut bytes = Vec::new();
            encode(value, &mut bytes);
            with_current(|trailer| {
                // A length and its bytes, as `Entry` reads them.
                positional::encode(&(TAG, occurrence, bytes.len()), &mut trailer.written);
                trailer.written.extend(bytes);
                Some(())
            });
        }
        serializer.serialize_unit()
    }
}

impl<'de, T: DeserializeOwned, const TAG: u16> Deserialize<'de> for Added<T, TAG> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        if deserializer.is_human_readable() {
            return Option::deserialize(deserializer).map(Self);
        }
        let value = with_current(|trailer| trailer.next_value(TAG));
        value.map(|bytes| decode(&bytes)).transpose().map(Self).map_err(D::Error::custom)
    }
}

const TRAILER_MARK: u8 = 0xFF;

/// A tag, an occurrence and an encoded value.
type Entry<'a> = (u16, u32, &'a [u8]);

/// The trailer of the message that this thread is encoding or decoding.
#[derive(Default)]
struct Trailer {
    written: Vec<u8>,
    received: Option<Rc<[u8]>>,
    cursors: Vec<Cursor>,
}

/// How far the message has got with one tag.
struct Cursor {
    tag: u16,
    occurrences: u32,
    /// No unread entry with this tag starts before this offset in the received trailer.
    offset: usize,
}

impl Cursor {
    fn next_occurrence(&mut self) -> u32 {
        self.occurrences += 1;
        self.occurrences - 1
    }
}

impl Trailer {
    fn cursor(&mut self, tag: u16) -> &mut Cursor {
        let known = self.cursors.iter().position(|cursor| cursor.tag == tag);
        let at = known.unwrap_or_else(|| {
            self.cursors.push(Cursor { tag, occurrences: 0, offset: 0 });
            self.cursors.len() - 1
        });
        &mut self.cursors[at]
    }

    /// The encoded value of the next occurrence of `tag`, if the sender gave it one.
    fn next_value(&mut self, tag: u16) -> Option<Vec<u8>> {
        let received = self.received.clone()?;
        let cursor = self.cursor(tag);
        let wanted = cursor.next_occurrence();
        while cursor.offset < received.len() {
            let ((found, occurrence, value), length): (Entry, _) =
                positional::decode_prefix(&received[cursor.offset..]).ok()?;
            if found == tag && occurrence > wanted {
                break;
            }
            cursor.offset += length;
            if found == tag && occurrence == wanted {
                return Some(value.to_vec());
            }
        }
        None
    }
}

thread_local! {
    // Without a destructor it stays usable while other thread-local values, such as a client, are
    // dropped. Nothing leaks, because it is `None` between messages.
    static CURRENT: RefCell<ManuallyDrop<Option<Trailer>>> =
        const { RefCell::new(ManuallyDrop::new(None)) };
}

fn with_current<R>(work: impl FnOnce(&mut Trailer) -> Option<R>) -> Option<R> {
    CURRENT.with_borrow_mut(|current| current.as_mut().and_then(work))
}

/// Runs `work` with `trailer` as the current one, and hands the trailer back.
fn scoped<R>(trailer: Option<Trailer>, work: impl FnOnce() -> R) -> (R, Option<Trailer>) {
    let outer = CURRENT.replace(ManuallyDrop::new(trailer));
    let result = work();
    (result, ManuallyDrop::into_inner(CURRENT.replace(outer)))
}

/// Appends `message` to `out`, with a trailer if any added field is set.
pub(crate) fn encode<T: Serialize + ?Sized>(message: &T, out: &mut Vec<u8>) {
    let ((), trailer) = scoped(Some(Trailer::default()), || positional::encode(message, out));
    if let Some(trailer) = trailer.filter(|trailer| !trailer.written.is_empty()) {
        out.push(TRAILER_MARK);
        out.extend(trailer.written);
    }
}

/// Decodes a message that may have a trailer. One that has is read twice, because only reading the
/// positional fields shows where the trailer starts.
pub(crate) fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    let (message, length) = scoped(None, || positional::decode_prefix(bytes)).0?;
    let entries = match &bytes[length..] {
        [] => return Ok(message),
        [TRAILER_MARK, entries @ ..] if !entries.is_empty() => entries,
        rest => return Err(DecodeError::trailing(rest.len())),
    };
    drop(message);
    let mut unchecked = entries;
    while !unchecked.is_empty() {
        unchecked = &unchecked[positional::decode_prefix::<Entry>(unchecked)?.1..];
    }
    let trailer = Trailer { received: Some(entries.into()), ..Trailer::default() };
    scoped(Some(trailer), || positional::decode(&bytes[..length])).0
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::codec;

    #[derive(Debug, Default, PartialEq, Serialize, Deserialize)]
    struct Item<A, B> {
        first: A,
        number: u64,
        second: B,
    }

    /// One list of items, as three successive releases declare it.
    type Oldest = Vec<Item<(), ()>>;
    type Middle = Vec<Item<(), Added<Item<(), ()>, 901>>>;
    type Newest = Vec<Item<Added<String, 902>, Added<Item<Added<bool, 903>, ()>, 901>>>;

    fn newest() -> Newest {
        let inner = |number| Item { first: true.into(), number, second: () }.into();
        vec![
            Item { first: "a".to_owned().into(), number: 0, second: Added(None) },
            Item { first: Added(None), number: 1, second: inner(300) },
            Item { first: "c".to_owned().into(), number: 2, second: inner(7) },
        ]
    }

    #[test]
    fn each_release_reads_the_fields_that_it_knows() {
        let bytes = codec::encode_for(2, &newest());
        assert_eq!(codec::decode::<Newest>(&bytes).unwrap(), newest());
        let middle = codec::decode::<Middle>(&bytes).unwrap();
        let inner: Vec<_> =
            middle.iter().map(|it| it.second.0.as_ref().map(|it| it.number)).collect();
        assert_eq!(inner, [None, Some(300), Some(7)]);
        let oldest = codec::decode::<Oldest>(&bytes).unwrap();
        assert_eq!(oldest.iter().map(|item| item.number).collect::<Vec<_>>(), [0, 1, 2]);
    }

    #[test]
    fn protocol_1_and_stored_formats_leave_added_fields_out() {
        assert_eq!(codec::encode_for(1, &newest()), [3, 0, 1, 2]);
        let format = codec::Format { name: "a sample", version: 1 };
        assert_eq!(format.encode(&newest()), [1, 0, 3, 0, 1, 2]);
        let read = codec::decode::<Newest>(&[3, 0, 1, 2]).unwrap();
        assert!(read.iter().all(|item| item.first.0.is_none() && item.second.0.is_none()));
        let with_trailer = [&[1, 0], &*codec::encode_for(2, &newest())].concat();
        assert!(format.decode::<Newest>(&with_trailer).is_err());
    }

    #[test]
    fn a_damaged_trailer_is_an_error() {
        let bytes = codec::encode_for(2, &newest());
        assert!(codec::decode::<Oldest>(&bytes[..bytes.len() - 1]).is_err());
        for trailer in [&[0][..], &[TRAILER_MARK], &[TRAILER_MARK, 9, 0, 200]] {
            assert!(codec::decode::<u8>(&[&[1], trailer].concat()).is_err(), "{trailer:?}");
        }
        let wrong_type = codec::encode_for(2, &Added::<u8, 903>::from(7));
        assert!(codec::decode::<Added<bool, 903>>(&wrong_type).is_err());
    }
}
