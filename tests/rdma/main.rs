//! RDMA on real verbs. `scripts/test-rdma` runs these one at a time in the guest that
//! `scripts/soft-roce` describes, whose devices and interfaces they name.

// The tests register their own memory.
#![allow(unsafe_code)]

mod doctor;
mod memory;
mod misconfigured;
mod numa;
mod peers;
mod rails;
mod rig;
mod slow_nic;
mod store;
#[path = "../support/mod.rs"]
mod support;
