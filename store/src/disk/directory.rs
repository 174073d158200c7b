//! The directory of a disk: its lock, its format version and its file names.

use std::fs::{self, File, TryLockError};
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use twox_hash::XxHash3_64;

/// Covers the names of the files, the index and the checksums.
const FORMAT_VERSION: u16 = 1;
const LABEL_BYTES: usize = 10;
/// A store that was just killed may hold its locks for a moment longer.
const LOCK_WITHIN: Duration = Duration::from_secs(2);

/// A directory that this process alone uses. Only names that start with `kvmesh-` are touched.
pub struct Directory {
    path: PathBuf,
    _lock: File,
}

impl Directory {
    pub fn claim(path: &Path) -> io::Result<Self> {
        fs::create_dir_all(path)?;
        let file = open_or_create().open(path.join("kvmesh-label"))?;
        let is_taken = |error: &TryLockError| matches!(error, TryLockError::WouldBlock);
        match retry_while_locked(|| file.try_lock(), is_taken) {
            Err(TryLockError::WouldBlock) => {
                return Err(io::Error::other("it is in use; give each disk its own directory"));
            }
            locked => locked?,
        }
        let mut found = Vec::new();
        (&file).take(LABEL_BYTES as u64).read_to_end(&mut found)?;
        // A damaged label is rewritten. The checksums still protect the data.
        let version = found.first_chunk().map(|version| u16::from_le_bytes(*version));
        if let Some(other) = version.filter(|&it| it != FORMAT_VERSION && found == label(it)) {
            return Err(io::Error::other(format!(
                "it has format {other} and this release reads {FORMAT_VERSION}; upgrade kvmesh, or \
                 empty the directory"
            )));
        }
        file.write_all_at(&label(FORMAT_VERSION), 0)?;
        Ok(Self { path: path.to_owned(), _lock: file })
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn index(&self) -> PathBuf {
        self.path.join("kvmesh-index")
    }

    /// Checks that the file system takes `bytes` more.
    pub fn check_room(&self, bytes: usize) -> io::Result<()> {
        let path = self.path.join("kvmesh-probe");
        let file = open_or_create().open(&path)?;
        fs::remove_file(path)?;
        file.write_all_at(&vec![0xFF; bytes], 0)?;
        file.sync_data()
    }

    pub fn data_file(&self, number: usize) -> PathBuf {
        self.path.join(format!("kvmesh-data-{number}"))
    }
}

/// A version and its checksum. This layout never changes.
pub fn label(version: u16) -> Vec<u8> {
    let version = version.to_le_bytes();
    [&version[..], &XxHash3_64::oneshot(&version).to_le_bytes()].concat()
}

/// Cached KV reveals prompts, so the files are for their owner alone.
pub fn open_or_create() -> fs::OpenOptions {
    use std::os::unix::fs::OpenOptionsExt;
    let mut options = File::options();
    options.read(true).write(true).create(true).truncate(false).mode(0o600);
    options
}

pub fn retry_while_locked<T, E>(
    mut attempt: impl FnMut() -> Result<T, E>,
    is_taken: impl Fn(&E) -> bool,
) -> Result<T, E> {
    let deadline = Instant::now() + LOCK_WITHIN;
    loop {
        match attempt() {
            Err(error) if is_taken(&error) && Instant::now() < deadline => {
                std::thread::sleep(Duration::from_millis(20));
            }
            outcome => return outcome,
        }
    }
}
