//! What the pool keeps: eviction, quotas, pins, expiry and the disk tier, on real processes.

mod disk;
mod keeping;
#[path = "../support/mod.rs"]
mod support;
mod traces;
