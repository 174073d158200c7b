//! The `kvmesh` command. It lives in the library so that the Python package can run it too.

mod admin;
mod command;
mod objects;
mod serve;
mod support;
mod tools;

pub use command::run;
