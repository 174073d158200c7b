//! A snapshot as bytes, the same in a file and on a connection.
//!
//! Each block is its length, a checksum and its bytes. The first holds the [`SnapshotMeta`], after
//! the format's version; the catalog's chunks follow; a length of all ones ends the stream. Every
//! checksum is seeded with the one before, so blocks cannot be dropped or swapped unnoticed.

use std::fs::{self, File};
use std::io::{self, Read, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use kvmesh_protocol::wire::codec::Format;
use kvmesh_protocol::wire::frame::MAX_FRAME_BYTES;
use twox_hash::XxHash3_64;

use crate::MasterError;
use crate::raft::{LoadedSnapshot, SnapshotMeta};
use crate::settings::Settings;
use crate::state::{CatalogError, Loader};

const FORMAT: Format = Format { name: "a snapshot", version: 1 };
const END: u32 = u32::MAX;
const HEADER_BYTES: usize = 12;

/// Why a snapshot could not be read.
#[derive(Debug, thiserror::Error)]
pub(crate) enum StreamError {
    #[error("it cannot be read to its end ({0})")]
    Source(io::Error),
    #[error("{0}")]
    Content(MasterError),
    #[error("its copy cannot be written ({0})")]
    Copy(io::Error),
}

fn header(length: u32, checksum: u64) -> Vec<u8> {
    [&length.to_le_bytes()[..], &checksum.to_le_bytes()].concat()
}

/// Writes a snapshot, and returns its size.
pub(crate) fn write(
    mut out: impl Write,
    meta: &SnapshotMeta,
    chunks: impl Iterator<Item = Vec<u8>>,
    is_cancelled: impl Fn() -> bool,
) -> io::Result<u64> {
    let (mut checksum, mut bytes) = (0, HEADER_BYTES);
    for block in [FORMAT.encode(meta)].into_iter().chain(chunks) {
        if is_cancelled() {
            return Err(io::Error::other("the master is stopping"));
        }
        assert!(block.len() <= MAX_FRAME_BYTES, "the state cuts its snapshots into small chunks");
        checksum = XxHash3_64::oneshot_with_seed(checksum, &block);
        out.write_all(&header(block.len() as u32, checksum))?;
        out.write_all(&block)?;
        bytes += HEADER_BYTES + block.len();
    }
    out.write_all(&header(END, checksum))?;
    Ok(bytes as u64)
}

/// Loads a snapshot, and writes all that it reads to `copy`.
pub(crate) fn read(
    source: impl Read,
    copy: impl Write,
    settings: &Settings,
) -> Result<LoadedSnapshot, StreamError> {
    fn unreadable(error: impl Into<CatalogError>) -> StreamError {
        StreamError::Content(MasterError::unreadable(error))
    }
    let mut blocks = Blocks { source, copy, block: Vec::new(), checksum: 0, bytes: 0 };
    let meta = FORMAT.decode(blocks.next()?.unwrap_or_default()).map_err(unreadable)?;
    let mut loader = Loader::new(settings.clone());
    while let Some(chunk) = blocks.next()? {
        loader.feed(chunk).map_err(unreadable)?;
    }
    let state = Box::new(loader.finish().map_err(unreadable)?);
    Ok(LoadedSnapshot { meta, state, bytes: blocks.bytes })
}

struct Blocks<R, W> {
    source: R,
    copy: W,
    block: Vec<u8>,
    checksum: u64,
    bytes: u64,
}

impl<R: Read, W: Write> Blocks<R, W> {
    fn next(&mut self) -> Result<Option<&[u8]>, StreamError> {
        let damaged = |cause| Err(StreamError::Content(MasterError::damaged(cause)));
        self.fill(HEADER_BYTES)?;
        let length = u32::from_le_bytes(std::array::from_fn(|at| self.block[at]));
        let claimed = u64::from_le_bytes(std::array::from_fn(|at| self.block[4 + at]));
        if length != END {
            if length as usize > MAX_FRAME_BYTES {
                return damaged("a block is longer than any that a master writes");
            }
            self.fill(length as usize)?;
            self.checksum = XxHash3_64::oneshot_with_seed(self.checksum, &self.block);
        }
        if claimed != self.checksum {
            return damaged("a checksum does not match");
        }
        Ok((length != END).then_some(&self.block))
    }

    fn fill(&mut self, length: usize) -> Result<(), StreamError> {
        self.block.clear();
        let read = self.source.by_ref().take(length as u64).read_to_end(&mut self.block);
        if read.map_err(StreamError::Source)? < length {
            return Err(StreamError::Source(io::ErrorKind::UnexpectedEof.into()));
        }
        self.bytes += length as u64;
        self.copy.write_all(&self.block).map_err(StreamError::Copy)
    }
}

/// A file that is synced as it grows, so that no sync of the log waits behind all of it at once.
pub(super) struct SyncedFile {
    path: PathBuf,
    file: File,
    unsynced_bytes: usize,
}

impl SyncedFile {
    const SYNC_EVERY_BYTES: usize = 4 << 20;

    pub fn create(path: PathBuf) -> io::Result<Self> {
        // A snapshot holds the keys of credentials.
        let file =
            File::options().write(true).create(true).truncate(true).mode(0o600).open(&path)?;
        Ok(Self { file, path, unsynced_bytes: 0 })
    }

    pub fn keep_as(self, path: &Path) -> io::Result<()> {
        self.file.sync_all()?;
        fs::rename(self.path, path)
    }

    pub fn delete(self) -> io::Result<()> {
        fs::remove_file(self.path)
    }
}

impl Write for SyncedFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if self.unsynced_bytes >= Self::SYNC_EVERY_BYTES {
            self.flush()?;
        }
        self.file.write(bytes).inspect(|written| self.unsynced_bytes += written)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.unsynced_bytes = 0;
        self.file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EvictionPolicy, MasterConfig};

    fn sample() -> (Vec<u8>, Settings) {
        let mut config = MasterConfig::new("master:7460".parse().unwrap());
        config.settings.eviction = EvictionPolicy::Lru;
        let (LoadedSnapshot { meta, mut state, .. }, mut bytes) =
            (LoadedSnapshot::initial(&config), Vec::new());
        let size = write(&mut bytes, &meta, state.snapshot(), || false).unwrap();
        assert_eq!(size, bytes.len() as u64);
        (bytes, config.settings)
    }

    #[test]
    fn the_copy_is_the_stream_and_nothing_after_it() {
        let ((bytes, settings), mut copy) = (sample(), Vec::new());
        let snapshot = read(bytes.chain(&b"more"[..]), &mut copy, &settings).unwrap();
        assert_eq!((snapshot.meta.index, snapshot.bytes, &copy), (1, bytes.len() as u64, &bytes));
    }

    #[test]
    fn every_changed_bit_and_every_cut_is_refused() {
        let (bytes, settings) = sample();
        for at in 0..bytes.len() {
            assert!(read(&bytes[..at], io::sink(), &settings).is_err());
            for bit in 0..8 {
                let mut changed = bytes.clone();
                changed[at] ^= 1 << bit;
                assert!(read(&changed[..], io::sink(), &settings).is_err());
            }
        }
    }

    #[test]
    fn noise_under_good_checksums_is_refused() {
        let mut random = fastrand::Rng::with_seed(1);
        for length in 0..300 {
            let (noise, mut bytes) = ((0..length).map(|_| random.u8(..)).collect(), Vec::new());
            write(&mut bytes, &SnapshotMeta::default(), [noise].into_iter(), || false).unwrap();
            let refused = read(&bytes[..], io::sink(), &Settings::default());
            assert!(matches!(refused, Err(StreamError::Content(_))));
        }
    }
}
