//! What keeps single clients from a store, for `status` and `doctor`.

use super::node;
use crate::{BadLink, ClusterStatus, LinkFault, Status};

/// More would not fit one screen.
const MAX_LINKS_SHOWN: usize = 8;

/// A sentence for each bad link, and for each store that only its own host can use.
pub fn findings(ClusterStatus { status, bad_links, .. }: &ClusterStatus) -> Vec<String> {
    let shown = bad_links.iter().take(MAX_LINKS_SHOWN);
    let mut findings: Vec<_> = shown.filter_map(|link| describe(link, status)).collect();
    if let rest @ 1.. = bad_links.len().saturating_sub(MAX_LINKS_SHOWN) {
        findings.push(format!("Bad links not shown: {rest}. All are in: kvmesh status --json"));
    }
    if status.masters.iter().any(|master| !master.address.is_loopback()) {
        let local = status.stores.iter().filter(|store| store.address.is_loopback());
        findings.extend(local.map(|store| {
            format!(
                "{} advertises {}, which other hosts cannot reach. Restart it with --listen.",
                node::name(store, &status.stores),
                store.address
            )
        }));
    }
    findings
}

fn describe(BadLink { host, pid, store, fault, .. }: &BadLink, status: &Status) -> Option<String> {
    let store = status.stores.iter().find(|it| it.id == *store)?;
    let trouble = if *fault == LinkFault::Slow { "has a slow link to" } else { "cannot reach" };
    Some(format!(
        "The client on {} (pid {pid}) {trouble} {}. To test that, run there: kvmesh doctor",
        host.escape_debug(),
        node::name(store, &status.stores)
    ))
}
