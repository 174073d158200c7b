//! The steps of each kind of call.

mod avoid;
pub(crate) mod call;
mod copy;
pub(crate) mod edit;
pub(crate) mod get;
pub(crate) mod lookup;
mod pace;
pub(crate) mod pack;
pub(crate) mod put;
mod read;
mod repeats;
mod share;
pub(crate) mod warm;
mod write;
