//! One key, which usually needs no allocation.

use std::fmt;
use std::ops::Deref;

use arrayvec::ArrayString;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

/// Room for a hash in hexadecimal behind a model's name, as the serving engines make them.
const INLINE_BYTES: usize = 120;

/// A key. It is encoded as a `String` is.
#[derive(Clone, PartialEq, Eq)]
pub struct Key(Text);

#[derive(Clone, PartialEq, Eq)]
enum Text {
    Inline(ArrayString<INLINE_BYTES>),
    Long(Box<str>),
}

impl From<&str> for Key {
    #[inline]
    fn from(key: &str) -> Self {
        Self(ArrayString::from(key).map_or_else(|_| Text::Long(key.into()), Text::Inline))
    }
}

impl Deref for Key {
    type Target = str;

    #[inline]
    fn deref(&self) -> &str {
        match &self.0 {
            Text::Inline(key) => key,
            Text::Long(key) => key,
        }
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        (**self).fmt(f)
    }
}

impl Serialize for Key {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(self)
    }
}

impl<'de> Deserialize<'de> for Key {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        <&str>::deserialize(deserializer).map(Self::from)
    }
}

#[cfg(test)]
mod tests {
    use kvmesh_wire::codec;

    use super::*;

    #[test]
    fn it_is_encoded_as_a_string_at_any_length() {
        for text in [0, INLINE_BYTES, INLINE_BYTES + 1].map(|length| "k".repeat(length)) {
            assert_eq!(codec::encode(&Key::from(&*text)), codec::encode(&text));
            assert_eq!(*codec::decode::<Key>(&codec::encode(&text)).unwrap(), text);
        }
    }
}
