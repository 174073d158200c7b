//! The label in which a store lists the NUMA nodes of its first segments, such as `0,1`.
//!
//! It is a label because masters of every release log those, and show them in a status.

use std::collections::BTreeMap;

const NAME: &str = "kvmesh.numa-nodes";

/// Lists `nodes`. With none, the label is left out.
pub fn set(labels: &mut BTreeMap<String, String>, nodes: &[u32]) {
    labels.remove(NAME);
    let list = nodes.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    labels.extend((!nodes.is_empty()).then(|| (NAME.to_owned(), list)));
}

/// The nodes listed, up to the first item that is not a number.
pub fn get(labels: &BTreeMap<String, String>) -> impl Iterator<Item = u32> {
    let items = labels.get(NAME).into_iter().flat_map(|list| list.split(','));
    items.map_while(|item| item.parse().ok()).fuse()
}
