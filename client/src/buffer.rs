//! The caller's memory: scatter-gather lists in host or GPU memory.

use std::any::Any;
use std::marker::PhantomData;

use kvmesh_transfer::Memory;
use smallvec::SmallVec;

use crate::{Error, ErrorKind, Result};

type Owner = Box<dyn Any + Send + Sync>;

/// Runs of local memory as (address, length), which stay valid while their buffer exists.
pub(crate) struct Spans {
    pub runs: SmallVec<[(u64, u64); 1]>,
    pub memory: Memory,
    /// Whether this is the client's own memory for packed bytes, and not the caller's.
    pub is_staging: bool,
    /// The sum of the runs, or the first that is impossible. It is found while they are in the CPU's
    /// cache.
    length: Result<u64, (u64, u64)>,
}

impl Spans {
    fn host(address: *const u8, length: usize) -> Self {
        Self::new([run(address, length)], Memory::Host)
    }

    fn new(runs: impl IntoIterator<Item = (u64, u64)>, memory: Memory) -> Self {
        let runs: SmallVec<[(u64, u64); 1]> = runs.into_iter().collect();
        let length = runs.iter().try_fold(0u64, |total, &run @ (address, length)| {
            let possible = (address != 0 || length == 0) && address.checked_add(length).is_some();
            total.checked_add(length).filter(|_| possible).ok_or(run)
        });
        Self { runs, memory, is_staging: false, length }
    }

    pub fn staged(run: (u64, u64), memory: Memory) -> Self {
        Self { is_staging: true, ..Self::new([run], memory) }
    }

    /// The bytes in all runs, if each is a possible piece of memory.
    pub fn length(&self) -> Result<u64> {
        self.length.map_err(|(address, length)| {
            let message = format!("{length} bytes at {address:#x} are not valid memory");
            Error::new(ErrorKind::Invalid, message)
        })
    }
}

fn run(address: *const u8, length: usize) -> (u64, u64) {
    (address.expose_provenance() as u64, length as u64)
}

/// The bytes that a put stores, in one piece or many. A `&[u8]` or a `Vec<u8>` converts into one.
pub struct Source<'a> {
    pub(crate) spans: Spans,
    owner: Option<Owner>,
    borrow: PhantomData<&'a [u8]>,
}

impl<'a> Source<'a> {
    fn new(spans: Spans, owner: Option<Owner>) -> Self {
        Self { spans, owner, borrow: PhantomData }
    }

    /// These slices, one after the other.
    pub fn gather(slices: impl IntoIterator<Item = &'a [u8]>) -> Self {
        let runs = slices.into_iter().map(|slice| run(slice.as_ptr(), slice.len()));
        Self::new(Spans::new(runs, Memory::Host), None)
    }

    /// Runs of host or GPU memory, each an address and a length.
    ///
    /// # Safety
    ///
    /// Each run must be readable memory of the kind that `memory` says, and stay so, unchanged, for
    /// as long as a call uses this value. An async call may outlast its future: give the memory's
    /// owner to [`Source::keep_alive`].
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(runs: impl IntoIterator<Item = (u64, u64)>, memory: Memory) -> Self {
        Self::new(Spans::new(runs, memory), None)
    }

    /// Keeps `owner` until nothing can read the memory any more.
    pub fn keep_alive(self, owner: impl Any + Send + Sync) -> Self {
        Self::new(self.spans, Some(Box::new((self.owner, owner))))
    }
}

impl<'a, T: AsRef<[u8]> + ?Sized> From<&'a T> for Source<'a> {
    fn from(bytes: &'a T) -> Self {
        let bytes = bytes.as_ref();
        Self::new(Spans::host(bytes.as_ptr(), bytes.len()), None)
    }
}

impl From<Vec<u8>> for Source<'static> {
    fn from(bytes: Vec<u8>) -> Self {
        Self::new(Spans::host(bytes.as_ptr(), bytes.len()), Some(Box::new(bytes)))
    }
}

/// Where a get puts its bytes, in one piece or many. A `&mut [u8]` converts into one, and it may be
/// longer than needed. After a failed get its contents are undefined.
pub struct Target<'a> {
    pub(crate) spans: Spans,
    /// Set if the target sizes itself to what is fetched.
    grown: Option<Vec<u8>>,
    owner: Option<Owner>,
    borrow: PhantomData<&'a mut [u8]>,
}

impl<'a> Target<'a> {
    fn new(spans: Spans) -> Self {
        Self { spans, grown: None, owner: None, borrow: PhantomData }
    }

    /// A vector that takes the size of what is fetched. [`Target::into_vec`] returns it.
    pub fn vec() -> Self {
        Vec::new().into()
    }

    /// These slices, filled one after the other.
    pub fn scatter(slices: impl IntoIterator<Item = &'a mut [u8]>) -> Self {
        let runs = slices.into_iter().map(|slice| run(slice.as_mut_ptr(), slice.len()));
        Self::new(Spans::new(runs, Memory::Host))
    }

    /// Runs of host or GPU memory, each an address and a length.
    ///
    /// # Safety
    ///
    /// Each run must be writable memory of the kind that `memory` says, which nothing else uses
    /// for as long as a call uses this value. An async call may outlast its future: give the
    /// memory's owner to [`Target::keep_alive`].
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(runs: impl IntoIterator<Item = (u64, u64)>, memory: Memory) -> Self {
        Self::new(Spans::new(runs, memory))
    }

    /// Keeps `owner` until nothing can write the memory any more.
    pub fn keep_alive(mut self, owner: impl Any + Send + Sync) -> Self {
        self.owner = Some(Box::new((self.owner.take(), owner)));
        self
    }

    /// The vector of a target that was made from one, or by [`Target::vec`].
    pub fn into_vec(self) -> Option<Vec<u8>> {
        self.grown
    }

    /// Makes room for `bytes`, or says why there is none.
    pub(crate) fn make_room(&mut self, bytes: u64) -> Result<()> {
        if let Some(vector) = &mut self.grown {
            let length = usize::try_from(bytes).unwrap_or(usize::MAX);
            vector.try_reserve_exact(length.saturating_sub(vector.len())).map_err(|_| {
                let message = format!("this process cannot allocate {bytes} bytes; get ranges");
                Error::new(ErrorKind::BufferTooSmall, message)
            })?;
            vector.resize(length, 0);
            self.spans = Spans::host(vector.as_mut_ptr(), length);
        }
        match self.spans.length()? {
            room if room >= bytes => Ok(()),
            room => Err(Error::new(
                ErrorKind::BufferTooSmall,
                format!("the buffer has {room} bytes and {bytes} are needed; pass a larger one"),
            )),
        }
    }
}

impl<'a, T: AsMut<[u8]> + ?Sized> From<&'a mut T> for Target<'a> {
    fn from(bytes: &'a mut T) -> Self {
        Self::scatter([bytes.as_mut()])
    }
}

impl From<Vec<u8>> for Target<'_> {
    /// Reuses the vector's memory, and resizes it to what is fetched.
    fn from(vector: Vec<u8>) -> Self {
        Self { grown: Some(vector), ..Self::scatter([]) }
    }
}
