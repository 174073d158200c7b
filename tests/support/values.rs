//! Values that derive from (key, version, offset), so that any wrong byte shows.

use std::sync::LazyLock;

use kvmesh::{Client, Put, PutOptions};
use twox_hash::XxHash3_64;

const PAGE: usize = 4096;
const WINDOWS: usize = 1 << 20;

/// Pages are cut from this, because tests run unoptimised and a copy is fast anyway.
static NOISE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut noise = vec![0; WINDOWS + PAGE];
    fastrand::Rng::with_seed(1).fill(&mut noise);
    noise
});

/// `length` bytes for this version of `key`. The first eight spell the version.
pub fn value(key: &str, version: u64, length: usize) -> Vec<u8> {
    let seed = XxHash3_64::oneshot_with_seed(version, key.as_bytes());
    let mut value = Vec::with_capacity(length + 2 * PAGE);
    value.extend_from_slice(&version.to_le_bytes());
    while value.len() < length {
        let stamp = XxHash3_64::oneshot_with_seed(seed, &value.len().to_le_bytes());
        value.extend_from_slice(&stamp.to_le_bytes());
        value.extend_from_slice(&NOISE[stamp as usize % WINDOWS..][..PAGE - 8]);
    }
    value.truncate(length);
    value
}

/// Whether `bytes` are some one version of `key`.
pub fn is_a_version(key: &str, bytes: &[u8]) -> bool {
    let version = bytes.first_chunk().map(|version| u64::from_le_bytes(*version));
    version.is_some_and(|version| bytes == value(key, version, bytes.len()))
}

pub fn keys(prefix: &str, count: usize) -> Vec<String> {
    (0..count).map(|n| format!("{prefix}/{n}")).collect()
}

/// Stores version 0 of each key.
#[track_caller]
pub fn put_all(client: &Client, keys: &[String], length: usize, options: &PutOptions) {
    let puts: Vec<_> = keys.iter().map(|key| Put::new(key, value(key, 0, length))).collect();
    for (key, result) in keys.iter().zip(client.put_batch(&puts, options)) {
        assert!(result.is_ok(), "putting {key}: {result:?}");
    }
}

/// Checks that each key holds its version 0.
#[track_caller]
pub fn assert_stored(client: &Client, keys: &[String], length: usize) {
    for (key, result) in keys.iter().zip(client.get_values(keys)) {
        match result {
            Ok(bytes) => assert!(bytes == value(key, 0, length), "{key} has wrong bytes"),
            Err(error) => panic!("getting {key}: {error}"),
        }
    }
}

/// `length` bytes of bf16 numbers whose exponents spread as those of KV do.
pub fn bf16(seed: u64, length: usize) -> Vec<u8> {
    let (mut random, mut bytes) = (fastrand::Rng::with_seed(seed), Vec::with_capacity(length + 1));
    while bytes.len() < length {
        let (noise, below) = (random.u16(..), random.u32(..).leading_zeros() as u16);
        bytes.extend((noise & 0x807f | (130 - below) << 7).to_le_bytes());
    }
    bytes.truncate(length);
    bytes
}
