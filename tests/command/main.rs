//! The `kvmesh` command, run as users run it.

mod administering;
mod bad_input;
mod hardware_check;
mod monitoring;
mod objects;
mod observing;
mod pods;
mod rejoining;
mod run;
mod servers;
mod settings;
#[path = "../support/mod.rs"]
mod support;
