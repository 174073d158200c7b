//! `kvmesh._native`, the compiled half of the Python package. This crate is internal to kvmesh.
//!
//! It turns Python's arguments into batches with no Python code per key or piece, and runs them on
//! the calling thread without the GIL. Names, defaults and types are in the `kvmesh` directory.

// Python hands over raw addresses and buffers.
#![allow(unsafe_code)]

mod allocator;
mod client;
mod engine;
mod error;
mod gil;
mod handles;
mod logs;
mod pieces;
mod report;
mod settings;
mod table;
mod view;
mod watch;

use std::ffi::OsString;

use pyo3::prelude::*;

/// Runs the `kvmesh` command, which `relaunch` starts again, and returns its exit status.
#[pyfunction]
fn command(py: Python<'_>, relaunch: Vec<OsString>, arguments: Vec<OsString>) -> u8 {
    py.detach(|| kvmesh::cli::run(relaunch, arguments))
}

#[pymodule(name = "_native")]
mod native {
    #[pymodule_export]
    use super::{
        client::Client,
        command,
        engine::{Engine, Peer, Region, Transfer},
        gil::{PyCancel, forked, leave},
        handles::{Cluster, Lookup, Prepared},
        logs::LogQueue,
        pieces::Pieces,
        settings::{duration, size, switch},
        view::Value,
        watch::Watch,
    };

    #[pymodule_export]
    const VERSION: &str = env!("CARGO_PKG_VERSION");
    #[pymodule_export]
    const HAS_RDMA: bool = cfg!(feature = "rdma");
}
