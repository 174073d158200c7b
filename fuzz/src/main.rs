//! Coverage-guided fuzz targets, internal to kvmesh. `scripts/fuzz` builds and runs them.
//!
//! `FUZZ_TARGET` names the target, and its seeds are written into the directory `FUZZ_CORPUS`.

// libFuzzer has the `main`. The `libfuzzer-sys` crate would turn on a feature of `cc`, and so rebuild
// every dependency with C in it.
#![cfg_attr(fuzzing, no_main)]

mod control;
mod data;
mod disk_index;
mod handshake;
mod snapshot;
mod target;

use std::ffi::{c_int, c_void};
use std::path::PathBuf;
use std::sync::LazyLock;

use crate::target::Target;

static TARGET: LazyLock<Target> = LazyLock::new(|| match &*variable("FUZZ_TARGET") {
    "control" => control::TARGET,
    "data" => data::TARGET,
    "disk-index" => disk_index::TARGET,
    "handshake" => handshake::TARGET,
    "snapshot" => snapshot::TARGET,
    other => panic!("{other:?} is no fuzz target; scripts/fuzz lists them"),
});

fn variable(name: &str) -> String {
    std::env::var(name).unwrap_or_else(|_| panic!("{name} is not set; run scripts/fuzz"))
}

#[unsafe(export_name = "LLVMFuzzerInitialize")]
extern "C" fn initialize(_count: *mut c_int, _arguments: *mut c_void) -> c_int {
    // libFuzzer saves the input when the process aborts. A panic on any thread is a finding.
    let report = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        report(panic);
        std::process::abort();
    }));
    let corpus = PathBuf::from(variable("FUZZ_CORPUS"));
    for (number, seed) in (TARGET.seeds)().into_iter().enumerate() {
        std::fs::write(corpus.join(format!("seed-{number}")), seed).unwrap();
    }
    0
}

#[unsafe(export_name = "LLVMFuzzerTestOneInput")]
unsafe extern "C" fn test_one_input(input: *const u8, length: usize) -> c_int {
    // SAFETY: libFuzzer passes an allocation of `length` bytes, and keeps it until this returns.
    (TARGET.run)(unsafe { std::slice::from_raw_parts(input, length) });
    0
}

#[cfg(not(fuzzing))]
fn main() -> Result<(), &'static str> {
    Err("this build has no libFuzzer; run scripts/fuzz")
}
