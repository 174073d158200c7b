//! The one place that turns values into bytes.
//!
//! The encoding is positional: a released struct never gains, loses or reorders a field, and a
//! released enum only gains variants at its end. Messages take their version from the handshake;
//! stored values carry their own through [`Format`].

use bincode::config::{Config, standard};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::frame::MAX_FRAME_BYTES;

/// Bincode counts each number at its full width against this limit, however few bytes it took.
const DECODE_LIMIT_BYTES: usize = 4 * MAX_FRAME_BYTES;

/// Bytes that do not hold the value expected.
#[derive(Debug, thiserror::Error)]
pub enum DecodeError {
    /// They are damaged, or were never ours.
    #[error("malformed data: {0}")]
    Malformed(String),
    /// A later release wrote them.
    #[error(
        "{format} has format version {found} and this release reads version {known}; \
         run the release that wrote it, or a later one"
    )]
    UnknownVersion {
        /// What was being read.
        format: &'static str,
        /// The version in the data.
        found: u16,
        /// The version that this release writes.
        known: u16,
    },
}

fn config() -> impl Config {
    standard().with_limit::<DECODE_LIMIT_BYTES>()
}

/// Appends `value` to `out`.
pub fn encode_into<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, out, config())
        .expect("our types all encode, and writing to a vector cannot fail");
}

/// The bytes of `value`.
pub fn encode<T: Serialize + ?Sized>(value: &T) -> Vec<u8> {
    let mut out = Vec::new();
    encode_into(value, &mut out);
    out
}

/// The value that fills `bytes` exactly.
pub fn decode<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, DecodeError> {
    match bincode::serde::decode_from_slice(bytes, config()) {
        Ok((value, used)) if used == bytes.len() => Ok(value),
        Ok((_, used)) => {
            Err(DecodeError::Malformed(format!("{} bytes follow the value", bytes.len() - used)))
        }
        Err(error) => Err(DecodeError::Malformed(error.to_string())),
    }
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
            found if found == self.version => decode(value),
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
