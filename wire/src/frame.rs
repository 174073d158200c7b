//! Messages on a stream: four bytes of length, little-endian, then one encoded value.

use std::io::{self, Read, Write};

use bytes::{Buf, Bytes, BytesMut};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::codec::{self, DecodeError};
pub use crate::positional::MAX_FRAME_BYTES;

const HEADER_BYTES: usize = 4;

/// Buffers grow by at most this much at a time, so that a header alone cannot claim much memory.
const GROWTH_BYTES: usize = 1 << 20;

impl From<DecodeError> for io::Error {
    fn from(error: DecodeError) -> Self {
        io::Error::new(io::ErrorKind::InvalidData, error)
    }
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_FRAME_BYTES {
        let message = format!("a frame of {length} bytes exceeds the limit of 64 MiB");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok(length)
}

/// Like [`append_for`], for a message that has no added fields.
pub fn append<T: Serialize + ?Sized>(message: &T, out: &mut Vec<u8>) -> io::Result<()> {
    append_for(1, message, out)
}

/// Appends `message` to `out` as one frame, for a peer that speaks protocol `version`. A message
/// over the limit leaves `out` as it was.
pub fn append_for<T: Serialize + ?Sized>(
    version: u16,
    message: &T,
    out: &mut Vec<u8>,
) -> io::Result<()> {
    let start = out.len();
    out.extend_from_slice(&[0; HEADER_BYTES]);
    codec::encode_into_for(version, message, out);
    let length =
        within_limit(out.len() - start - HEADER_BYTES).inspect_err(|_| out.truncate(start))?;
    out[start..][..HEADER_BYTES].copy_from_slice(&(length as u32).to_le_bytes());
    Ok(())
}

/// Writes `message` as one frame, without any added fields.
pub fn write<T: Serialize + ?Sized>(stream: &mut impl Write, message: &T) -> io::Result<()> {
    let mut out = Vec::new();
    append(message, &mut out)?;
    stream.write_all(&out)
}

/// Reads one frame, and nothing past it.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<T> {
    let mut header = [0; HEADER_BYTES];
    stream.read_exact(&mut header)?;
    let length = within_limit(u32::from_le_bytes(header) as usize)?;
    let mut body = Vec::with_capacity(length.min(GROWTH_BYTES));
    if stream.take(length as u64).read_to_end(&mut body)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    Ok(codec::decode(&body)?)
}

/// The first frame's body and the bytes that the frame takes, once all of it is in `bytes`.
pub fn first(bytes: &[u8]) -> io::Result<Option<(&[u8], usize)>> {
    Ok(first_end(bytes)?.and_then(|end| Some((bytes.get(HEADER_BYTES..end)?, end))))
}

/// Where the first frame will end, once its header is in `bytes`.
fn first_end(bytes: &[u8]) -> io::Result<Option<usize>> {
    let Some(header) = bytes.first_chunk() else { return Ok(None) };
    Ok(Some(HEADER_BYTES + within_limit(u32::from_le_bytes(*header) as usize)?))
}

/// Splits a stream into frames, each ready for [`codec::decode`].
#[derive(Clone, Copy, Debug, Default)]
pub struct Splitter;

impl Splitter {
    /// Takes the first frame's body out of `buffer`, once all of it has arrived.
    pub fn decode(&mut self, buffer: &mut BytesMut) -> io::Result<Option<Bytes>> {
        let Some(end) = first_end(buffer)? else { return Ok(None) };
        let missing = end.saturating_sub(buffer.len());
        if missing > 0 {
            buffer.reserve(missing.min(GROWTH_BYTES));
            return Ok(None);
        }
        buffer.advance(HEADER_BYTES);
        Ok(Some(buffer.split_to(end - HEADER_BYTES).freeze()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn frames_survive_arriving_byte_by_byte() {
        let mut stream = Vec::new();
        append("first", &mut stream).unwrap();
        append("", &mut stream).unwrap();
        let (mut buffer, mut seen) = (BytesMut::new(), Vec::<String>::new());
        for byte in &stream {
            buffer.extend_from_slice(&[*byte]);
            let frame = Splitter.decode(&mut buffer).unwrap();
            seen.extend(frame.map(|frame| codec::decode(&frame).unwrap()));
        }
        assert_eq!(seen, ["first", ""]);
        assert_eq!(read::<String>(&mut &stream[..]).unwrap(), "first");
    }

    #[test]
    fn an_oversized_frame_is_refused_from_its_header() {
        let header = (MAX_FRAME_BYTES as u32 + 1).to_le_bytes();
        assert!(Splitter.decode(&mut BytesMut::from(&header[..])).is_err());
        assert!(read::<u8>(&mut &header[..]).unwrap_err().to_string().contains("64 MiB"));
        let mut out = vec![7];
        assert!(append(&"x".repeat(MAX_FRAME_BYTES), &mut out).is_err());
        assert_eq!(out, [7]);
    }
}
