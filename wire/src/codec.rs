//! Turns values into bytes, and back.
//!
//! The encoding is positional: a released struct never loses or reorders a field, and a released
//! enum only gains variants at its end. A message can gain [`Added`](crate::Added) fields, which are
//! sent only to peers that agreed on protocol 2 in the handshake. A stored value cannot: it carries
//! its own version through [`Format`].

use serde::Serialize;
use serde::de::DeserializeOwned;

pub use crate::positional::DecodeError;
use crate::{added, positional};

/// Appends `value` to `out`, without any added fields.
pub fn encode_into<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    positional::encode(value, out);
}

/// The bytes of `value`, without any added fields.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut out = Vec::new();
    encode_into(value, &mut out);
    out
}

/// Appends `message` to `out`, for a peer that speaks protocol `version`.
pub fn encode_into_for<T: Serialize + ?Sized>(version: u16, message: &T, out: &mut Vec<u8>) {
    match version {
        ..=1 => positional::encode(message, out),
        _ => added::encode(message, out),
    }
}

/// The bytes of `message`, for a peer that speaks protocol `version`.
pub fn encode_for<T: Serialize + ?Sized>(version: u16, message: &T) -> Vec<u8> {
    let mut out = Vec::new();
    encode_into_for(version, message, &mut out);
    out
}

/// The message that fills `bytes` exactly, in any protocol version.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    added::decode(bytes)
}

/// The number that a message starts with. It can be read even if the rest cannot.
pub fn leading_number(bytes: &[u8]) -> Option<u64> {
    positional::decode_prefix(bytes).ok().map(|(number, _)| number)
}

/// A stored format: two bytes of version, then the value.
#[derive(Clone, Copy, Debug)]
pub struct Format {
    /// What errors call it, such as "a log entry".
    pub name: &'static str,
    /// The version written, and the only one that [`Format::decode`] accepts.
    pub version: u16,
}

impl Format {
    /// The bytes of `value`, behind the version.
    pub fn encode<T: Serialize + ?Sized>(self, value: &T) -> Vec<u8> {
        let mut out = self.version.to_le_bytes().to_vec();
        encode_into(value, &mut out);
        out
    }

    /// The value in `bytes`, if they have this version.
    pub fn decode<T: DeserializeOwned>(self, bytes: &[u8]) -> Result<T, DecodeError> {
        let (version, value) = bytes
            .split_first_chunk()
            .ok_or_else(|| DecodeError::Malformed(format!("{} has no version", self.name)))?;
        match u16::from_le_bytes(*version) {
            found if found == self.version => positional::decode(value),
            found => {
                Err(DecodeError::UnknownVersion { format: self.name, found, known: self.version })
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_encoding_is_pinned() {
        let format = Format { name: "a sample", version: 1 };
        let value = (300u64, "ab".to_owned(), Some(true));
        let bytes = [1, 0, 251, 44, 1, 2, b'a', b'b', 1, 1];
        assert_eq!(format.encode(&value), bytes);
        assert_eq!(format.decode::<(u64, String, Option<bool>)>(&bytes).unwrap(), value);
    }

    #[test]
    fn a_later_version_is_named() {
        let bytes = Format { name: "a sample", version: 2 }.encode(&1u8);
        let error = Format { name: "a sample", version: 1 }.decode::<u8>(&bytes).unwrap_err();
        assert!(matches!(error, DecodeError::UnknownVersion { found: 2, known: 1, .. }));
    }

    #[test]
    fn a_claimed_length_allocates_nothing() {
        let huge = encode(&(u64::MAX / 2));
        assert!(decode::<String>(&huge).is_err());
        assert!(decode::<Vec<u64>>(&huge).is_err());
    }
}
