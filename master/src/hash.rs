//! Hash maps for the pure core, which must behave the same in every run.

use std::hash::{BuildHasherDefault, Hasher};

/// A hash map with a fixed seed, for small integer keys: ids that the master issues, and hashes.
#[expect(clippy::disallowed_types, reason = "the hasher is fixed here")]
pub type FixedMap<K, V> = hashbrown::HashMap<K, V, BuildHasherDefault<IntegerHasher>>;

/// The set that corresponds to [`FixedMap`].
#[expect(clippy::disallowed_types, reason = "the hasher is fixed here")]
pub type FixedSet<K> = hashbrown::HashSet<K, BuildHasherDefault<IntegerHasher>>;

/// Chains xxh3 over the fields of a key.
#[derive(Default)]
pub struct IntegerHasher(u64);

impl Hasher for IntegerHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        self.0 = twox_hash::XxHash3_64::oneshot_with_seed(self.0, bytes);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
