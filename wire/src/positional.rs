//! The encoding of protocol 1 and of the stored formats: bincode, with no names or tags.

use bincode::config::{Config, standard};
use serde::{Deserialize, Serialize};

/// The most that one frame may hold.
pub const MAX_FRAME_BYTES: usize = 64 << 20;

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

impl DecodeError {
    pub(crate) fn trailing(bytes: usize) -> Self {
        Self::Malformed(format!("{bytes} bytes follow the value"))
    }
}

fn config() -> impl Config {
    standard().with_limit::<DECODE_LIMIT_BYTES>()
}

pub(crate) fn encode<T: Serialize + ?Sized>(value: &T, out: &mut Vec<u8>) {
    bincode::serde::encode_into_std_write(value, out, config())
        .expect("our types all encode, and writing to a vector cannot fail");
}

/// The value at the start of `bytes`, and its length.
pub(crate) fn decode_prefix<'a, T: Deserialize<'a>>(
    bytes: &'a [u8],
) -> Result<(T, usize), DecodeError> {
    bincode::serde::borrow_decode_from_slice(bytes, config())
        .map_err(|error| DecodeError::Malformed(error.to_string()))
}

/// The value that fills `bytes` exactly.
pub(crate) fn decode<'a, T: Deserialize<'a>>(bytes: &'a [u8]) -> Result<T, DecodeError> {
    match decode_prefix(bytes)? {
        (value, length) if length == bytes.len() => Ok(value),
        (_, length) => Err(DecodeError::trailing(bytes.len() - length)),
    }
}
