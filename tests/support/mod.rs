//! Clusters of real processes on loopback, for every test binary.

// Each test binary uses its own part of this.
#![allow(dead_code, unused_imports)]

mod cluster;
pub mod network;
mod process;
pub mod relay;
pub mod site;
mod stalled;
mod values;

use std::time::{Duration, Instant};

pub use cluster::{Cluster, free_address};
pub use process::{Process, child_role, kvmesh, spawn_child, tls_flags};
pub use stalled::stop_on_touching;
pub use values::{assert_stored, bf16, is_a_version, keys, put_all, value};

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// Long enough for any recovery on a machine that is busy with other things.
pub const PATIENCE: Duration = Duration::from_secs(60);

/// Waits until `probe` yields something.
#[track_caller]
pub fn wait_for<T>(what: &str, mut probe: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + PATIENCE;
    loop {
        if let Some(found) = probe() {
            return found;
        }
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// Waits until `holds` is true.
#[track_caller]
pub fn wait_until(what: &str, mut holds: impl FnMut() -> bool) {
    wait_for(what, || holds().then_some(()));
}
