//! Real masters, in this process, over real sockets and data directories.

#![allow(clippy::disallowed_methods, clippy::disallowed_types, reason = "they run in real time")]

mod abuse;
mod data_dir;
mod group;
mod http;
mod lone;
mod membership;
mod support;
mod versions;
