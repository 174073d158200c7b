//! The steps of each kind of call.

pub(crate) mod call;
mod copy;
pub(crate) mod edit;
pub(crate) mod get;
pub(crate) mod lookup;
pub(crate) mod put;
mod repeats;
