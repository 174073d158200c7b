//! The steps of each kind of call.

mod avoid;
pub(crate) mod call;
mod copy;
pub(crate) mod edit;
pub(crate) mod get;
pub(crate) mod lookup;
mod pace;
pub(crate) mod put;
mod repeats;
mod share;
