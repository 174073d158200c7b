//! Keys that one batch names more than once.

use std::collections::HashMap;

/// Each position whose key comes again, with the position where it next does. The last comes first.
pub(super) fn repeats<'a>(
    keys: impl DoubleEndedIterator<Item = (usize, &'a str)>,
) -> Vec<(usize, usize)> {
    let mut next = HashMap::with_capacity(keys.size_hint().1.unwrap_or(0));
    keys.rev().filter_map(|(at, key)| Some((at, next.insert(key, at)?))).collect()
}
