//! Memory that outlives its engine, and the fence words that outlive it too.
//!
//! ```text
//! | the region | label: 4 KiB | slot | slot | ... |        the label and the slots take 2 MiB
//! ```
//!
//! A peer that has mapped the file can go on writing after the engine's process has died. It cannot
//! reach the next engine, which has another incarnation, so these are the only writers that the next
//! engine's [region table](super::RegionTable) does not see. They are fenced here:
//!
//! 1. Each peer that maps the file gets a slot of [words](super::shared_word). It counts every copy
//!    into the word for its epoch, besides the word of its permit.
//! 2. The next engine can lock the directory only when the last one has stopped using the file. It
//!    then closes every word, before it serves. From there on no earlier peer starts a copy, and
//!    each copy in flight shows in a word.
//! 3. A fence waits for its epoch's words to reach zero, or for their peers to die.
//! 4. A peer maps the file through a descriptor of its own, which holds a lock on its slot. The
//!    kernel keeps that lock for as long as the mapping exists, so a free lock proves that the peer
//!    cannot write, whatever its user or PID namespace.
//!
//! Memory on several NUMA nodes has such a file for each, and they are taken over all or none.
//!
//! A file that is discarded is never reused. Its pages are freed early only if no copy is in
//! flight, so a late reader gets the bytes that it asked for, and a late writer harms nothing.

#[cfg(test)]
mod tests;

use std::fs::File;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::sync::atomic::AtomicU64;
use std::time::{Duration, Instant, SystemTime};

use kvmesh_wire::codec::{DecodeError, Format};
use kvmesh_wire::{Epoch, Incarnation, RegionId};
use parking_lot::Mutex;
use rustix::fs::FallocateFlags;
use serde::{Deserialize, Serialize};

use super::Refusal;
use super::shared_word::{CopyGuard, Permit};
use crate::sys::memcpy::{self, Run};
use crate::sys::memfd::Mapping;
use crate::sys::memory_file::{self, FileLock, MemoryDir};
use crate::sys::pool::ThreadPool;
use crate::{Error, Result};

/// The version covers the whole layout. Peers know the size of a slot and which word is whose.
const FORMAT: Format = Format { name: "a memory file", version: 1 };
const TAIL_BYTES: u64 = 2 << 20;
const LABEL_BYTES: u64 = 4096;
const SLOT_WORDS: u64 = 128;
const SLOT_BYTES: u64 = SLOT_WORDS * size_of::<u64>() as u64;

/// Every word has the same generation, because a slot is reused only when its peer is gone.
const PERMIT: Permit = Permit { index: 0, generation: 1 };

/// The runs that a label lists. A store that starts this often without joining loses its contents.
const MAX_RUNS: usize = 128;

/// A dying process loses its locks, its GPU work and its queue pairs in no fixed order. So a fence
/// waits this much longer after a takeover, and for a peer that died in mid-copy.
const DEVICE_RELEASE_TIME: Duration = Duration::from_secs(1);

/// Tells a file from a copy of it, and from one of an earlier boot.
#[derive(PartialEq, Serialize, Deserialize)]
struct Identity {
    boot: String,
    device: u64,
    inode: u64,
    created: Option<SystemTime>,
}

impl Identity {
    fn of(file: &File) -> Result<Self> {
        let found = file.metadata()?;
        let boot = std::fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        Ok(Self { boot, device: found.dev(), inode: found.ino(), created: found.created().ok() })
    }
}

#[derive(Serialize, Deserialize)]
struct Label {
    identity: Identity,
    region_bytes: u64,
    /// The engines that have had the memory, oldest first, each with its id for the region.
    runs: Vec<(Incarnation, RegionId)>,
}

impl Label {
    /// Its length as two bytes, and then itself.
    fn encode(&self) -> Vec<u8> {
        let encoded = FORMAT.encode(self);
        [&(encoded.len() as u16).to_le_bytes(), &encoded[..]].concat()
    }

    /// The label of a file that is as its last engine left it, or else what is wrong with the file.
    fn read(directory: &MemoryDir, file: &File) -> Result<Self, String> {
        directory.check_untouched(file)?;
        let mut bytes = [0; LABEL_BYTES as usize];
        let length = file.metadata().map_err(|error| error.to_string())?.len();
        let at = length.checked_sub(TAIL_BYTES).filter(|at| at.is_multiple_of(TAIL_BYTES));
        at.and_then(|at| file.read_exact_at(&mut bytes, at).ok()).ok_or("it has no label")?;
        let encoded = bytes[2..].get(..u16::from_le_bytes([bytes[0], bytes[1]]).into());
        let label: Self = FORMAT
            .decode(encoded.unwrap_or_default())
            .map_err(|error: DecodeError| format!("its label cannot be read: {error}"))?;
        let identity = Identity::of(file).map_err(|error| error.to_string())?;
        if label.identity.boot != identity.boot {
            Err("it is from before the last boot".into())
        } else if label.identity != identity {
            Err("it is a copy".into())
        } else {
            Ok(label)
        }
    }
}

/// The length of the file for a region of `bytes`.
fn file_bytes(directory: &MemoryDir, bytes: u64) -> Result<u64> {
    directory.file_bytes(bytes.saturating_add(TAIL_BYTES))
}

/// Which word of a slot counts the copies under `epoch`. Epochs that share one delay each other's
/// fences, and nothing worse.
fn word_index(epoch: Option<Epoch>) -> u64 {
    epoch.map_or(0, |epoch| 1 + epoch.serial % (SLOT_WORDS - 1))
}

/// # Safety
/// `slot` is the offset of a slot inside `mapping`.
unsafe fn word(mapping: &Mapping, slot: u64, index: u64) -> &AtomicU64 {
    let slot = (mapping.address() + slot) as *mut u64;
    // SAFETY: the word is aligned, lies inside the slot, and is only ever used atomically.
    unsafe { AtomicU64::from_ptr(slot.add((index % SLOT_WORDS) as usize)) }
}

/// A word that had a copy in flight when it was closed.
struct Unfinished {
    slot: u64,
    index: u64,
    unlocked_at: Option<Instant>,
}

/// The owner's side: the file, and this process's mapping of it.
pub(crate) struct KeptMemory {
    file: File,
    mapping: Mapping,
    length: u64,
    pub region_bytes: u64,
    /// The NUMA node that its pages are bound to.
    pub node: Option<u32>,
    /// The engines that had it before, oldest first, each with its id for the region.
    pub earlier_runs: Vec<(Incarnation, RegionId)>,
    /// The copies that earlier engines' peers have yet to finish.
    unfinished: Mutex<Vec<Unfinished>>,
    /// When it was taken over from an earlier engine, if it was.
    taken_over_at: Option<Instant>,
    /// Declared last, so that the locks outlast the mapping.
    _lock: FileLock,
    _directory: MemoryDir,
}

impl KeptMemory {
    /// Takes over the directory's files if they have `bytes` in all, and otherwise discards them.
    /// No page of a region is touched.
    pub fn take_over(directory: &MemoryDir, bytes: u64) -> Result<Vec<Self>> {
        let (mut found, mut fault) = (Vec::new(), None);
        for (node, file) in directory.existing()? {
            let (lock, length) = (directory.lock(&file)?, file.metadata()?.len());
            match Label::read(directory, &file) {
                Ok(Label { region_bytes, runs, .. }) => {
                    let mapping = Mapping::unsealed(file.as_fd(), length)?;
                    let mut memory = Self::new(directory, lock, file, mapping, length);
                    (memory.region_bytes, memory.node) = (region_bytes, node);
                    memory.earlier_runs = runs;
                    found.push(memory);
                }
                Err(cause) => fault = Some(format!("is unusable: {cause}")),
            }
        }
        let total = found.iter().fold(0, |sum, it| it.region_bytes.saturating_add(sum));
        let is_whole =
            |it: &Self| file_bytes(directory, it.region_bytes).is_ok_and(|due| due == it.length);
        let fits = found.is_empty() || total == bytes && found.iter().all(is_whole);
        if let Some(fault) = fault.or_else(|| (!fits).then(|| "has another size".into())) {
            tracing::warn!(path = ?directory.path(), "starting empty: the kept memory {fault}");
            return directory.discard().map(|()| Vec::new());
        }
        for memory in &mut found {
            memory.close_words();
            memory.taken_over_at = Some(Instant::now());
        }
        Ok(found)
    }

    /// Makes new memory in a directory that has none for `node`.
    pub fn create(
        directory: &MemoryDir,
        bytes: u64,
        node: Option<u32>,
        pool: &ThreadPool,
    ) -> Result<Self> {
        let length = file_bytes(directory, bytes)?;
        let (file, mapping) = directory.create(length, node, pool)?;
        let mut memory = Self::new(directory, directory.lock(&file)?, file, mapping, length);
        (memory.region_bytes, memory.node) = (bytes, node);
        Ok(memory)
    }

    fn new(
        directory: &MemoryDir,
        lock: FileLock,
        file: File,
        mapping: Mapping,
        length: u64,
    ) -> Self {
        Self {
            file,
            mapping,
            length,
            region_bytes: 0,
            node: None,
            earlier_runs: Vec::new(),
            unfinished: Mutex::default(),
            taken_over_at: None,
            _lock: lock,
            _directory: directory.clone(),
        }
    }

    pub fn address(&self) -> u64 {
        self.mapping.address()
    }

    /// Records that the engine `own` has had the memory too. Call it before offering the memory.
    pub fn write_label(&self, own: (Incarnation, RegionId)) -> Result<()> {
        let forgotten = self.earlier_runs.len().saturating_sub(MAX_RUNS - 1);
        let (region_bytes, runs) =
            (self.region_bytes, [&self.earlier_runs[forgotten..], &[own]].concat());
        let bytes = Label { identity: Identity::of(&self.file)?, region_bytes, runs }.encode();
        let (from, length) = (bytes.as_ptr() as u64, bytes.len() as u64);
        assert!(length <= LABEL_BYTES, "the label fits its place");
        // Through the mapping, because hugetlbfs has no `write`.
        let to = self.address() + self.length - TAIL_BYTES;
        // SAFETY: `from` is a live slice, and `to` is the label's place in the mapping.
        unsafe { memcpy::cached(std::iter::once(Run { from, to, length })) };
        Ok(())
    }

    /// Gives a peer a slot, and the descriptor through which it must map the file.
    pub fn export(&self) -> Result<(Export, OwnedFd), Refusal> {
        let file = memory_file::reopen(&self.file).map_err(|error| {
            Refusal::Declined(format!("the peer cannot share its memory file: {error}"))
        })?;
        let unfinished = self.unfinished.lock();
        let slot = (self.slots())
            .filter(|&slot| unfinished.iter().all(|it| it.slot != slot))
            .find(|&slot| memory_file::try_lock_byte(&file, slot))
            .ok_or_else(|| Refusal::Declined("too many engines map the peer's memory".into()))?;
        (0..SLOT_WORDS).for_each(|index| PERMIT.open(self.word(slot, index)));
        Ok((Export { file_bytes: self.length, slot }, file.into()))
    }

    /// Whether no earlier engine's peer can still write under `epoch`.
    pub fn is_fenced(&self, epoch: Epoch) -> bool {
        let mut unfinished = self.unfinished.lock();
        unfinished.retain_mut(|copy| {
            if copy.unlocked_at.is_none() && !memory_file::is_byte_locked(&self.file, copy.slot) {
                copy.unlocked_at = Some(Instant::now());
            }
            let is_dead = copy.unlocked_at.is_some_and(|at| at.elapsed() >= DEVICE_RELEASE_TIME);
            !is_dead && !PERMIT.close(self.word(copy.slot, copy.index))
        });
        self.taken_over_at.is_none_or(|at| at.elapsed() >= DEVICE_RELEASE_TIME)
            && unfinished.iter().all(|copy| copy.index != word_index(Some(epoch)))
    }

    /// Refuses all further copies, and notes those in flight.
    fn close_words(&self) {
        let words = self.slots().flat_map(|slot| (0..SLOT_WORDS).map(move |index| (slot, index)));
        let busy = words.filter(|&(slot, index)| !PERMIT.close(self.word(slot, index)));
        let unfinished = busy.map(|(slot, index)| Unfinished { slot, index, unlocked_at: None });
        *self.unfinished.lock() = unfinished.collect();
    }

    /// The offset of each slot in the file.
    fn slots(&self) -> impl Iterator<Item = u64> + use<> {
        (self.length - TAIL_BYTES + LABEL_BYTES..self.length).step_by(SLOT_BYTES as usize)
    }

    fn word(&self, slot: u64, index: u64) -> &AtomicU64 {
        // SAFETY: every caller has its slot from `slots`.
        unsafe { word(&self.mapping, slot, index) }
    }
}

impl AsFd for KeptMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}

impl Drop for KeptMemory {
    /// Frees a discarded file's region even if idle peers still map it. The words stay, closed.
    fn drop(&mut self) {
        if !self.file.metadata().is_ok_and(|found| found.nlink() == 0) {
            return;
        }
        self.close_words();
        let is_alive = |copy: &Unfinished| memory_file::is_byte_locked(&self.file, copy.slot);
        if !self.unfinished.lock().iter().any(is_alive) {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = rustix::fs::fallocate(&self.file, punch, 0, self.length - TAIL_BYTES);
        }
    }
}

/// What a peer needs to know besides the descriptor.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub(crate) struct Export {
    file_bytes: u64,
    slot: u64,
}

/// The peer's side: its mapping of the file, which holds the lock on its slot.
pub(crate) struct KeptMapping {
    pub mapping: Mapping,
    slot: u64,
}

impl KeptMapping {
    pub fn new(file: BorrowedFd, export: Export, region_bytes: u64) -> Result<Self> {
        let Export { file_bytes, slot } = export;
        let is_inside = region_bytes <= slot && slot.saturating_add(SLOT_BYTES) <= file_bytes;
        if !is_inside || !slot.is_multiple_of(SLOT_BYTES) {
            return Err(Error::declined("the peer's fence words lie outside its memory file"));
        }
        Ok(Self { mapping: Mapping::unsealed(file, file_bytes)?, slot })
    }

    /// The word that counts this peer's copies under `epoch`.
    pub fn word(&self, epoch: Option<Epoch>) -> KeptWord<'_> {
        // SAFETY: `new` has checked the slot.
        KeptWord(unsafe { word(&self.mapping, self.slot, word_index(epoch)) })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct KeptWord<'a>(&'a AtomicU64);

impl<'a> KeptWord<'a> {
    /// Counts one copy in, unless a later engine has taken the memory over.
    pub fn enter(self) -> Option<CopyGuard<'a>> {
        PERMIT.enter(self.0)
    }
}
