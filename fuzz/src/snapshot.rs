//! A chunk of the catalog's snapshot, or a log entry. The chunk's checksum is computed here, so
//! that every input reaches the decoder.

use kvmesh_master::Settings;
use kvmesh_master::state::{Loader, State};
use kvmesh_wire::codec;
use twox_hash::XxHash3_64;

use crate::target::Target;

pub const TARGET: Target = Target { run, seeds };

const CHECKSUM_BYTES: usize = 8;

type List = Vec<Vec<u8>>;

/// Log entries, and the chunks of a snapshot taken after them, at each cluster version.
fn catalogs() -> [(List, List); 2] {
    let first = codec::decode(include_bytes!("../../master/tests/fixtures/catalog-v1.bin"));
    let second = codec::decode(include_bytes!("../../master/tests/fixtures/catalog-v2.bin"));
    let (entries, chunks, _digest): (_, _, u64) = second.unwrap();
    [first.unwrap(), (entries, chunks)]
}

fn load(chunks: impl IntoIterator<Item = Vec<u8>>) -> Option<State> {
    let mut loader = Loader::new(Settings::default());
    chunks.into_iter().try_for_each(|chunk| loader.feed(&chunk)).ok()?;
    loader.finish().ok()
}

fn run(input: &[u8]) {
    let _ = State::new(Settings::default()).apply(input);
    let chunk = [input, &XxHash3_64::oneshot(input).to_le_bytes()].concat();
    if let Some(mut state) = load([chunk]) {
        // A master that has loaded a snapshot goes on to write its own.
        state.snapshot().for_each(drop);
    }
}

/// Snapshots from early in each log, which are small, and the one from its end.
fn seeds() -> Vec<Vec<u8>> {
    let mut chunks = Vec::new();
    for (entries, last) in catalogs() {
        let mut state = State::new(Settings::default());
        for (count, entry) in (1u32..).zip(&entries) {
            state.apply(entry).unwrap();
            if count.is_power_of_two() {
                chunks.extend(state.snapshot());
            }
        }
        chunks.extend(last);
    }
    chunks.iter().map(|chunk| chunk[..chunk.len() - CHECKSUM_BYTES].to_vec()).collect()
}
