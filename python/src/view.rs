//! Python's buffer protocol, in both directions.

use std::ffi::{CStr, c_int};

use pyo3::ffi;
use pyo3::prelude::*;

use crate::error::invalid;

/// An object's contiguous memory, which it can neither move nor free while this exists.
pub struct View(Box<ffi::Py_buffer>);

// SAFETY: the description is only read, and is released under the GIL.
unsafe impl Send for View {}
// SAFETY: as above.
unsafe impl Sync for View {}

impl View {
    /// `None` if the object has no buffer at all.
    pub fn of(object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let mut raw = Box::new(ffi::Py_buffer::new());
        // SAFETY: we hold the GIL, and the box keeps `raw` at one address until it is released.
        let status = unsafe {
            if ffi::PyObject_CheckBuffer(object.as_ptr()) == 0 {
                return Ok(None);
            }
            let flags = ffi::PyBUF_C_CONTIGUOUS | ffi::PyBUF_FORMAT;
            ffi::PyObject_GetBuffer(object.as_ptr(), &mut *raw, flags)
        };
        if status != 0 {
            let cause = PyErr::fetch(object.py());
            return Err(invalid(format_args!("{cause}; pass one contiguous run of plain bytes")));
        }
        let view = Self(raw);
        // The names of a structure's fields stand between colons, and the types outside them.
        if view.format().split(|&byte| byte == b':').step_by(2).any(|types| types.contains(&b'O')) {
            return Err(invalid("an array of Python objects holds pointers; pass one of numbers"));
        }
        Ok(Some(view))
    }

    /// The view of a contiguous array, which must hold integers. `None` for anything that is
    /// better read item by item.
    pub fn of_integers(what: &str, object: &Bound<'_, PyAny>) -> PyResult<Option<Self>> {
        let Ok(Some(view)) = Self::of(object) else { return Ok(None) };
        match view.format() {
            [b'l' | b'L' | b'q' | b'Q'] | [b'@' | b'=' | b'<', b'l' | b'L' | b'q' | b'Q']
                if view.0.itemsize == 8 =>
            {
                Ok(Some(view))
            }
            // An address in a narrower integer has been cut short.
            [.., kind] if b"bBhHiI".contains(kind) && !what.ends_with("addresses") => Ok(None),
            _ => Err(invalid(format_args!("an array of {what} must have dtype int64 or uint64"))),
        }
    }

    pub fn run(&self) -> (u64, u64) {
        (self.0.buf.expose_provenance() as u64, self.0.len as u64)
    }

    pub fn is_writable(&self) -> bool {
        self.0.readonly == 0
    }

    pub fn shape(&self) -> &[isize] {
        if self.0.shape.is_null() {
            return &[];
        }
        // SAFETY: the exporter keeps `ndim` extents there until the release.
        unsafe { std::slice::from_raw_parts(self.0.shape, self.0.ndim as usize) }
    }

    /// The contents as 64-bit integers.
    pub fn integers(&self) -> Vec<u64> {
        let first = self.0.buf.cast::<u64>();
        // SAFETY: each read lies within the buffer's `len` bytes.
        (0..self.0.len as usize / 8).map(|at| unsafe { first.add(at).read_unaligned() }).collect()
    }

    fn format(&self) -> &[u8] {
        if self.0.format.is_null() {
            return b"B";
        }
        // SAFETY: the exporter keeps a C string there until the release.
        unsafe { CStr::from_ptr(self.0.format) }.to_bytes()
    }
}

impl Drop for View {
    fn drop(&mut self) {
        // SAFETY: the buffer was acquired, and is released once. If the interpreter is already
        // gone, there is nothing to release it to.
        Python::try_attach(|_| unsafe { ffi::PyBuffer_Release(&mut *self.0) });
    }
}

/// A fetched value that exposes its bytes through the buffer protocol, without a copy.
#[pyclass(module = "kvmesh._native")]
pub struct Value(pub Vec<u8>);

#[pymethods]
impl Value {
    /// Where the bytes are, for as long as this object lives.
    fn ptr(&mut self) -> usize {
        self.0.as_mut_ptr().expose_provenance()
    }

    /// How many there are.
    fn size(&self) -> usize {
        self.0.len()
    }

    fn __len__(&self) -> usize {
        self.size()
    }

    unsafe fn __getbuffer__(
        this: Bound<'_, Self>,
        view: *mut ffi::Py_buffer,
        flags: c_int,
    ) -> PyResult<()> {
        let bytes = &mut this.borrow_mut().0;
        let (start, length) = (bytes.as_mut_ptr().cast(), bytes.len() as isize);
        // SAFETY: the view takes a reference to this object, whose vector is never resized.
        match unsafe { ffi::PyBuffer_FillInfo(view, this.as_ptr(), start, length, 0, flags) } {
            0 => Ok(()),
            _ => Err(PyErr::fetch(this.py())),
        }
    }
}
