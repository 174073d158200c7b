//! Request handlers. They keep no state: each checks a request, and calls the components.

pub mod disk_faults;
pub mod edits;
mod finder;
pub mod links;
pub mod polls;
pub mod puts;
pub mod reads;
pub mod status;
pub mod stores;
pub mod teams;
