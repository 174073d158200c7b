//! A list of keys in one allocation.

use std::fmt;

use serde::de::{SeqAccess, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::limits::MAX_KEYS_PER_REQUEST;

/// The room that each key is first given: a hash in hexadecimal, and a short prefix.
const USUAL_KEY_BYTES: usize = 96;

/// Keys in order. It is encoded as a `Vec<String>` is, whose allocations would cost as much as
/// looking the keys up.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Keys {
    text: String,
    ends: Vec<usize>,
}

impl Keys {
    fn with_room_for(keys: usize) -> Self {
        let keys = keys.min(MAX_KEYS_PER_REQUEST);
        Self { text: String::with_capacity(keys * USUAL_KEY_BYTES), ends: Vec::with_capacity(keys) }
    }

    fn push(&mut self, key: &str) {
        self.text.push_str(key);
        self.ends.push(self.text.len());
    }

    /// How many there are.
    pub fn len(&self) -> usize {
        self.ends.len()
    }

    /// Whether there are none.
    pub fn is_empty(&self) -> bool {
        self.ends.is_empty()
    }

    /// The keys.
    pub fn iter(&self) -> impl ExactSizeIterator<Item = &str> + Clone {
        let mut start = 0;
        self.ends.iter().map(move |&end| &self.text[std::mem::replace(&mut start, end)..end])
    }
}

impl<K: AsRef<str>> FromIterator<K> for Keys {
    fn from_iter<I: IntoIterator<Item = K>>(keys: I) -> Self {
        let keys = keys.into_iter();
        let (least, most) = keys.size_hint();
        let mut list = Self::with_room_for(most.unwrap_or(least));
        keys.for_each(|key| list.push(key.as_ref()));
        list
    }
}

impl fmt::Debug for Keys {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.iter()).finish()
    }
}

impl Serialize for Keys {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_seq(self.iter())
    }
}

impl<'de> Deserialize<'de> for Keys {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(List)
    }
}

struct List;

impl<'de> Visitor<'de> for List {
    type Value = Keys;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("a list of keys")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut list: A) -> Result<Keys, A::Error> {
        let mut keys = Keys::with_room_for(list.size_hint().unwrap_or(0));
        while let Some(key) = list.next_element()? {
            keys.push(key);
        }
        Ok(keys)
    }
}

#[cfg(test)]
mod tests {
    use kvmesh_wire::codec;

    use super::*;

    #[test]
    fn it_is_encoded_as_a_vector_of_strings() {
        let strings = ["a", "", "ключ"].map(String::from).to_vec();
        let keys: Keys = strings.iter().collect();
        assert_eq!(codec::encode(&keys), codec::encode(&strings));
        let decoded: Keys = codec::decode(&codec::encode(&strings)).unwrap();
        assert_eq!(decoded.iter().collect::<Vec<_>>(), strings);
        assert!(codec::decode::<Keys>(&codec::encode(&(u64::MAX / 2))).is_err());
    }
}
