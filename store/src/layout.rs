//! How a store's host memory is shared out among NUMA nodes.

use kvmesh_protocol::wire::Size;
use kvmesh_transfer::numa::Node;

use crate::StoreError;

/// By default memory is split only into segments of this size or more, because an object must fit
/// one.
const LEAST_SHARE_BYTES: u64 = 1 << 30;

/// Shares are multiples of this, but for the last. It is also what a memory file needs beside its
/// segment.
const GRANULE_BYTES: u64 = 2 << 20;

/// A leader takes 64 segments from a store, its GPUs' included.
const MAX_NODES: usize = 32;

#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Layout {
    /// One segment, wherever the kernel puts it.
    Unbound,
    /// A segment of so many bytes on each of these nodes.
    Bound(Vec<(u32, u64)>),
    /// The nodes seem too full for binding, though unbound memory may still fit.
    NoRoom(StoreError),
}

/// The nodes that should each get a share of `bytes`, room aside. None means one unbound segment.
/// `setting` is [`StoreConfig::numa`](crate::StoreConfig::numa).
pub(crate) fn choose_nodes(
    nodes: &[Node],
    bytes: u64,
    setting: Option<bool>,
) -> Result<Vec<Node>, StoreError> {
    if nodes.len() < 2 || setting == Some(false) {
        return Ok(Vec::new());
    }
    let chosen: Vec<_> = nodes.iter().filter(|it| it.has_cpus && it.is_allowed).copied().collect();
    let least = if setting.is_some() { GRANULE_BYTES } else { LEAST_SHARE_BYTES };
    let obstacle = match chosen.len() {
        0 => {
            return Err(StoreError::new(
                "this process may use only NUMA nodes without CPUs, which may be a GPU's memory; \
                 widen its cpuset or memory policy, or pass --numa=false to lend that memory",
            ));
        }
        1 => return Ok(chosen),
        count if count > MAX_NODES => format!("allow it at most {MAX_NODES} in its cpuset"),
        count if bytes / (count as u64) < least => format!("lend {} for each", Size(least)),
        _ => return Ok(chosen),
    };
    setting.map_or(Ok(Vec::new()), |_| {
        let (size, count) = (Size(bytes), chosen.len());
        Err(StoreError::new(format!(
            "a store cannot split {size} among {count} NUMA nodes; {obstacle}, or leave --numa out"
        )))
    })
}

/// Equal shares, except that what a fuller node cannot take goes to the others.
pub(crate) fn plan(
    nodes: &[Node],
    bytes: u64,
    setting: Option<bool>,
) -> Result<Layout, StoreError> {
    let mut chosen = choose_nodes(nodes, bytes, setting)?;
    if chosen.is_empty() {
        return Ok(Layout::Unbound);
    }
    let whole = |bytes: u64| bytes / GRANULE_BYTES * GRANULE_BYTES;
    let room = |node: &Node| whole(node.available_bytes).saturating_sub(GRANULE_BYTES);
    chosen.sort_by_key(room);
    let (mut shares, mut left) = (Vec::new(), bytes);
    for (node, sharers) in chosen.iter().zip((1..=chosen.len() as u64).rev()) {
        let share = room(node).min(if sharers == 1 { left } else { whole(left / sharers) });
        shares.extend((share > 0).then_some((node.id, share)));
        left -= share;
    }
    if left == 0 {
        shares.sort_unstable();
        return Ok(Layout::Bound(shares));
    }
    let room = Size(chosen.iter().map(room).sum());
    let full = format!("the NUMA nodes with CPUs have only {room} available; lend less");
    // Unbound memory would spill there, and take it from the engines.
    if nodes.iter().any(|node| !node.has_cpus && node.is_allowed) {
        return Err(StoreError::new(format!(
            "{full}, or pass --numa=false to use the nodes without CPUs too, which may be a GPU's \
             memory"
        )));
    }
    Ok(Layout::NoRoom(StoreError::new(full)))
}

#[cfg(test)]
mod tests {
    use kvmesh_fixtures::hosts::{CLOUD, EIGHT_GPUS, GB200, Host};
    use kvmesh_transfer::numa::nodes_under;

    use super::Layout::{Bound, NoRoom, Unbound};
    use super::*;

    const GIB: u64 = 1 << 30;

    fn nodes(host: Host, cpuset: Option<&str>) -> Vec<Node> {
        let root = host.lay_out();
        if let Some(list) = cpuset {
            let status = format!("Name:\tkvmesh\nMems_allowed_list:\t{list}\n");
            std::fs::write(root.path().join("proc/self/status"), status).unwrap();
        }
        nodes_under(root.path(), None)
    }

    #[track_caller]
    fn assert_refused(planned: Result<Layout, StoreError>, remedy: &str) {
        let error = planned.unwrap_err().to_string();
        assert!(error.contains(remedy), "{error}");
    }

    #[test]
    fn each_socket_gets_half_and_no_gpu_gets_any() {
        for host in [EIGHT_GPUS, GB200] {
            let halves = Bound(vec![(0, 256 * GIB), (1, 256 * GIB)]);
            assert_eq!(plan(&nodes(host, None), 512 * GIB, None), Ok(halves));
        }
    }

    #[test]
    fn a_host_that_shows_one_node_or_none_has_one_unbound_segment() {
        for setting in [None, Some(true), Some(false)] {
            assert_eq!(plan(&nodes(CLOUD, None), 64 * GIB, setting), Ok(Unbound));
            assert_eq!(plan(&[], 64 * GIB, setting), Ok(Unbound));
        }
    }

    #[test]
    fn small_stores_are_split_only_on_request_and_large_ones_not_on_request() {
        let nodes = nodes(EIGHT_GPUS, None);
        assert_eq!(plan(&nodes, 2 * GIB - 1, None), Ok(Unbound));
        assert_eq!(plan(&nodes, 512 * GIB, Some(false)), Ok(Unbound));
        let Ok(Bound(shares)) = plan(&nodes, 9_000_001, Some(true)) else { panic!() };
        assert_eq!(shares, [(0, 4 << 20), (1, 9_000_001 - (4 << 20))]);
        assert_refused(plan(&nodes, 1 << 20, Some(true)), "leave --numa out");
    }

    #[test]
    fn the_cpuset_is_respected() {
        assert_eq!(plan(&nodes(EIGHT_GPUS, Some("1")), GIB, None), Ok(Bound(vec![(1, GIB)])));
        assert_eq!(plan(&nodes(GB200, Some("0,2-17")), GIB, None), Ok(Bound(vec![(0, GIB)])));
        assert_refused(plan(&nodes(GB200, Some("2")), GIB, None), "--numa=false");
    }

    #[test]
    fn what_a_fuller_node_cannot_take_goes_to_the_other() {
        let mut nodes = nodes(EIGHT_GPUS, None);
        nodes[1].available_bytes = 100 * GIB + GRANULE_BYTES;
        assert_eq!(plan(&nodes, 512 * GIB, None), Ok(Bound(vec![(0, 412 * GIB), (1, 100 * GIB)])));
        nodes[1].available_bytes = 0;
        assert_eq!(plan(&nodes, 512 * GIB, None), Ok(Bound(vec![(0, 512 * GIB)])));
        assert!(matches!(plan(&nodes, 1024 * GIB, None), Ok(NoRoom(_))));
    }

    #[test]
    fn memory_that_would_fit_only_with_the_gpus_is_refused() {
        assert_refused(plan(&nodes(GB200, None), 1200 * GIB, None), "lend less");
    }
}
