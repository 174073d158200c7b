//! Addresses, lengths and offsets, from lists or arrays, at a few nanoseconds each.

use std::borrow::Cow;
use std::fmt::Debug;
use std::ops::Range;

use pyo3::exceptions::PyTypeError;
use pyo3::ffi;
use pyo3::prelude::*;
use pyo3::types::{PyInt, PyList};

use crate::error::invalid;
use crate::view::View;

/// A table reserves room as if all rows were as long as the first, up to this many numbers.
const MAX_GUESSED_NUMBERS: usize = 1 << 20;

/// Numbers in rows, one row for each key. A flat list has rows of one.
#[derive(Default)]
pub struct Table {
    pub numbers: Vec<u64>,
    /// Where each row ends in `numbers`.
    pub ends: Vec<usize>,
}

impl Table {
    /// Reads a sequence of integers or of rows, or an array of one or two dimensions.
    pub fn read(what: &str, source: &Bound<'_, PyAny>) -> PyResult<Self> {
        let mut table = Self::default();
        if let Some(view) = View::of_integers(what, source)? {
            table.numbers = integers(what, &view)?;
            let (rows, width) = match *view.shape() {
                [rows] => (rows as usize, 1),
                [rows, width] => (rows as usize, width as usize),
                _ => return Err(invalid(format_args!("{what} must have one or two dimensions"))),
            };
            table.ends = (1..=rows).map(|row| row * width).collect();
            return Ok(table);
        }
        let rows = as_list(what, source)?;
        let flat = table.take_plain_integers(&rows);
        table.ends.extend(1..=flat);
        for row in rows.iter().skip(flat) {
            table.take_row(what, &row)?;
            if table.ends.is_empty() {
                let if_all_alike = table.numbers.len().saturating_mul(rows.len());
                table.numbers.reserve(if_all_alike.min(MAX_GUESSED_NUMBERS));
            }
            table.ends.push(table.numbers.len());
        }
        Ok(table)
    }

    fn take_row(&mut self, what: &str, row: &Bound<'_, PyAny>) -> PyResult<()> {
        if row.len().is_err() {
            self.numbers.push(number(what, row)?);
        } else if let Some(view) = View::of_integers(what, row)? {
            self.numbers.extend(integers(what, &view)?);
        } else {
            let items = as_list(what, row)?;
            for item in items.iter().skip(self.take_plain_integers(&items)) {
                self.numbers.push(number(what, &item)?);
            }
        }
        Ok(())
    }

    /// Takes the leading items that are exactly `int` and not negative, and counts them. PyO3's
    /// general conversion is several times slower, which shows at 16,384 pieces a call.
    fn take_plain_integers(&mut self, list: &Bound<'_, PyList>) -> usize {
        let (length, mut overflow) = (list.len(), 0);
        self.numbers.reserve(length);
        for at in 0..length {
            // SAFETY: we hold the GIL and run no Python code, so the list keeps its length and its
            // items. Converting an exact `int` raises nothing: an overflow gives -1.
            let value = unsafe {
                let item = ffi::PyList_GetItem(list.as_ptr(), at as isize);
                match ffi::PyLong_CheckExact(item) {
                    0 => -1,
                    _ => ffi::PyLong_AsLongLongAndOverflow(item, &mut overflow),
                }
            };
            let Ok(value) = u64::try_from(value) else { return at };
            self.numbers.push(value);
        }
        length
    }

    /// Reads one number from `source` for each of this table's. As in NumPy's broadcasting,
    /// `source` may also be a single number, or a single row that all rows share. The result is
    /// then only as long as the longest row.
    pub fn broadcast(&self, what: &str, source: &Bound<'_, PyAny>) -> PyResult<Vec<u64>> {
        if source.is_instance_of::<PyInt>() || source.len().is_err() {
            let longest = self.rows().map(|row| row.len()).max().unwrap_or(0);
            return Ok(vec![number(what, source)?; longest]);
        }
        let other = Self::read(what, source)?;
        if other.ends == self.ends {
            return Ok(other.numbers);
        }
        let width = other.numbers.len();
        let shared = width > 1
            && other.ends.len() == width
            && self.ends.iter().zip(1..).all(|(&end, rows)| end == rows * width);
        if !shared || self.ends.is_empty() {
            return Err(invalid(format_args!("{what} must have the same shape as the addresses")));
        }
        Ok(other.numbers)
    }

    pub fn rows(&self) -> impl Iterator<Item = Range<usize>> {
        self.ends.iter().scan(0, |start, &end| Some(std::mem::replace(start, end)..end))
    }
}

fn as_list<'a, 'py>(
    what: &str,
    source: &'a Bound<'py, PyAny>,
) -> PyResult<Cow<'a, Bound<'py, PyList>>> {
    if let Ok(list) = source.cast::<PyList>() {
        return Ok(Cow::Borrowed(list));
    }
    let items = source.try_iter().map_err(|_| {
        PyTypeError::new_err(format!("{what} must be a sequence or an array of integers"))
    })?;
    PyList::new(source.py(), items.collect::<PyResult<Vec<_>>>()?).map(Cow::Owned)
}

fn integers(what: &str, view: &View) -> PyResult<Vec<u64>> {
    let numbers = view.integers();
    match numbers.iter().find(|number| number.cast_signed() < 0) {
        None => Ok(numbers),
        Some(negative) => Err(not_a_number(what, negative.cast_signed())),
    }
}

fn not_a_number(what: &str, item: impl Debug) -> PyErr {
    invalid(format_args!("{what}: {item:?} is not an integer from 0 up"))
}

fn number(what: &str, item: &Bound<'_, PyAny>) -> PyResult<u64> {
    item.extract().map_err(|_| not_a_number(what, item))
}
