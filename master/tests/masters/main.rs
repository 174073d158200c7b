//! Real masters, in this process, over real sockets and data directories.

mod abuse;
mod data_dir;
mod group;
mod http;
mod lone;
mod membership;
mod support;
