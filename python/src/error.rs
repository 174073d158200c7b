//! Failures as the exceptions of `kvmesh.errors`.

use std::fmt::Display;

use kvmesh::{ErrorKind, transfer};
use pyo3::prelude::*;

macro_rules! import {
    ($($name:ident),*) => { $(pyo3::import_exception!(kvmesh.errors, $name);)* };
}

import!(
    BufferTooSmallError,
    BusyError,
    CancelledError,
    ClosedError,
    DeniedError,
    HeldError,
    InvalidError,
    KvmeshError,
    NoSpaceError,
    NotFoundError,
    OverlapError,
    RevokedError,
    TimedOutError,
    TransferError,
    UnavailableError
);

pub fn invalid(message: impl Display) -> PyErr {
    InvalidError::new_err(message.to_string())
}

pub fn closed(message: &'static str) -> PyErr {
    ClosedError::new_err(message)
}

pub fn from_store(error: kvmesh::Error) -> PyErr {
    let raise = match error.kind() {
        ErrorKind::NotFound => NotFoundError::new_err,
        ErrorKind::Invalid => InvalidError::new_err,
        ErrorKind::BufferTooSmall => BufferTooSmallError::new_err,
        ErrorKind::NoSpace => NoSpaceError::new_err,
        ErrorKind::Held => HeldError::new_err,
        ErrorKind::Unavailable => UnavailableError::new_err,
        ErrorKind::Denied => DeniedError::new_err,
        ErrorKind::Transfer => TransferError::new_err,
        ErrorKind::TimedOut => TimedOutError::new_err,
        ErrorKind::Cancelled => CancelledError::new_err,
        ErrorKind::Busy => BusyError::new_err,
        ErrorKind::Closed => ClosedError::new_err,
        _ => KvmeshError::new_err,
    };
    raise(error.to_string())
}

pub fn from_transfer(error: transfer::Error) -> PyErr {
    match error.kind() {
        transfer::ErrorKind::Overlap => OverlapError::new_err(error.to_string()),
        transfer::ErrorKind::Revoked => RevokedError::new_err(error.to_string()),
        transfer::ErrorKind::Closed => ClosedError::new_err(error.to_string()),
        _ => from_store(error.into()),
    }
}
