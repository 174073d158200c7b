//! Demonstrations, measurements and shell completions.

pub mod bench;
pub mod completions;
pub mod demo;
pub mod replay;
pub mod simulate;
mod trace;
