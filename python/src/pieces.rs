//! The local memory of a batch.

use std::ops::Range;

use kvmesh::Memory;
use pyo3::prelude::*;
use pyo3::types::{PyList, PyTuple};

use crate::error::invalid;
use crate::gil::CallGuard;
use crate::table::Table;
use crate::view::View;

/// Runs of host or GPU memory in rows, one row for each key.
///
/// `Pieces(addresses, lengths)` takes raw addresses: a list or an int64 array with one for each
/// key, or with a row for each key. `lengths` has the same shape, or is one row that all keys
/// share, or one number. The memory must stay valid while a call uses it; `owner` is kept alive
/// for that purpose.
#[pyclass(frozen, module = "kvmesh")]
pub struct Pieces {
    pub addresses: Table,
    /// One for each address, or one row that all share: fresh memory costs more than reading it.
    lengths: Vec<u64>,
    pub memory: Memory,
    /// The CUDA stream that was current for its tensors.
    #[pyo3(get, name = "_stream")]
    stream: Option<u64>,
    writable: bool,
    views: Vec<View>,
    owners: Vec<Py<PyAny>>,
}

#[pymethods]
impl Pieces {
    #[new]
    #[pyo3(signature = (addresses, lengths, owner = None))]
    fn new(
        addresses: &Bound<'_, PyAny>,
        lengths: &Bound<'_, PyAny>,
        owner: Option<Py<PyAny>>,
    ) -> PyResult<Self> {
        let _guard = CallGuard::begin(addresses.py())?;
        let addresses = Table::read("addresses", addresses)?;
        let lengths = addresses.broadcast("lengths", lengths)?;
        let (memory, owners) = (Memory::Detect, owner.into_iter().collect());
        Ok(Self { addresses, lengths, memory, owners, ..Self::none() })
    }

    /// The memory of buffers, or of lists of buffers. `describe` gives the address, the length and
    /// the CUDA stream of an object that lacks the buffer protocol.
    #[staticmethod]
    #[pyo3(name = "_of")]
    fn of(values: &Bound<'_, PyAny>, describe: &Bound<'_, PyAny>) -> PyResult<Self> {
        let _guard = CallGuard::begin(values.py())?;
        let mut pieces = Self::none();
        for value in values.try_iter()? {
            let value = value?;
            if value.is_instance_of::<PyList>() || value.is_instance_of::<PyTuple>() {
                value.try_iter()?.try_for_each(|part| pieces.push(part?, describe))?;
            } else {
                pieces.push(value, describe)?;
            }
            pieces.addresses.ends.push(pieces.lengths.len());
        }
        Ok(pieces)
    }

    /// The bytes in each row.
    fn sizes(&self) -> Vec<u64> {
        let total = |row| self.runs(row).fold(0, |sum, run| run.1.saturating_add(sum));
        self.rows().map(total).collect()
    }

    /// The address and length of the one writable run that this must be.
    #[pyo3(name = "_only_run")]
    pub fn only_run(&self) -> PyResult<(u64, u64)> {
        match (&self.addresses.numbers[..], &self.lengths[..]) {
            (&[address], &[length]) => self.check_writable().map(|()| (address, length)),
            _ => Err(invalid("register one contiguous buffer at a time")),
        }
    }

    fn __len__(&self) -> usize {
        self.addresses.ends.len()
    }
}

impl Pieces {
    fn none() -> Self {
        Self {
            addresses: Table::default(),
            lengths: Vec::new(),
            memory: Memory::Host,
            stream: None,
            writable: true,
            views: Vec::new(),
            owners: Vec::new(),
        }
    }

    fn push(&mut self, part: Bound<'_, PyAny>, describe: &Bound<'_, PyAny>) -> PyResult<()> {
        let (address, length) = if let Some(view) = View::of(&part)? {
            let run = view.run();
            self.writable &= view.is_writable();
            self.views.push(view);
            run
        } else {
            let (address, length, stream): (_, _, Option<u64>) =
                describe.call1((&part,))?.extract()?;
            if let Some(stream) = stream {
                if self.stream.replace(stream).is_some_and(|other| other != stream) {
                    return Err(invalid(
                        "the tensors use several CUDA streams; make a call for each",
                    ));
                }
                self.memory = Memory::Detect;
            }
            self.owners.push(part.unbind());
            (address, length)
        };
        self.addresses.numbers.push(address);
        self.lengths.push(length);
        Ok(())
    }

    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.addresses.rows()
    }

    pub fn lengths(&self, row: Range<usize>) -> &[u64] {
        let is_shared = self.lengths.len() < self.addresses.numbers.len();
        &self.lengths[if is_shared { 0..row.len() } else { row }]
    }

    pub fn runs(&self, row: Range<usize>) -> impl Iterator<Item = (u64, u64)> {
        let addresses = self.addresses.numbers[row.clone()].iter().copied();
        addresses.zip(self.lengths(row).iter().copied())
    }

    pub fn check_writable(&self) -> PyResult<()> {
        let message = "the buffer is read-only; pass a writable one, such as a bytearray";
        self.writable.then_some(()).ok_or_else(|| invalid(message))
    }

    /// Where each run lies on the other side. `offsets` has a number for each run, or one for each
    /// row, whose runs then follow one another.
    pub fn offsets(&self, what: &str, offsets: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
        let _guard = CallGuard::begin(offsets.py())?;
        let given = Table::read(what, offsets)?;
        if given.ends == self.addresses.ends {
            return Ok(given.numbers);
        }
        if given.ends.len() != self.__len__() || given.numbers.len() != given.ends.len() {
            return Err(invalid(format_args!(
                "give one of {what} for each row, or for each piece"
            )));
        }
        let place = |(row, first): (Range<usize>, u64)| {
            let advance = |next: &mut u64, length: &u64| {
                Some(std::mem::replace(next, next.saturating_add(*length)))
            };
            self.lengths(row).iter().scan(first, advance)
        };
        Ok(self.rows().zip(given.numbers).flat_map(place).collect())
    }
}
