//! Frees the space of replicas that the masters have forgotten: those that were removed or replaced
//! while the store was away, those whose discard was missed, and those of another cluster.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_protocol::limits::MAX_KEYS_PER_REQUEST;
use kvmesh_protocol::{CheckDisk, Joined, Request, Response};
use kvmesh_rpc::MasterClient;
use tokio::task::spawn_blocking;

use super::Disk;

const CALL_TIMEOUT: Duration = Duration::from_secs(5);
const PAUSE_BETWEEN_AUDITS: Duration = Duration::from_secs(1);

/// Audits the disk now, and again whenever it may hold forgotten replicas, until this future is
/// dropped.
pub async fn keep_tidy(disk: Arc<Disk>, master: MasterClient, member: Joined) {
    loop {
        if audit(&disk, &master, member).await.is_some() {
            disk.shared.audit_needed.notified().await;
        }
        tokio::time::sleep(PAUSE_BETWEEN_AUDITS).await;
    }
}

/// Returns `None` if it could not finish.
async fn audit(disk: &Disk, master: &MasterClient, member: Joined) -> Option<()> {
    let mut after = None;
    loop {
        let shared = disk.shared.clone();
        let listing = spawn_blocking(move || shared.index.list(after, MAX_KEYS_PER_REQUEST));
        let replicas = listing.await.ok()?.ok()?;
        let Some(&last) = replicas.last() else { return Some(()) };
        after = Some(last);

        let check = CheckDisk { member, disk: disk.id(), replicas: replicas.clone() };
        let answer = master.call(Request::CheckDisk(check), Instant::now() + CALL_TIMEOUT).await;
        let Ok(Response::Flags(wanted)) = answer else { return None };
        let unwanted = replicas.into_iter().zip(wanted).filter(|&(_, wanted)| !wanted);
        disk.discard(unwanted.map(|(replica, _)| replica).collect());
    }
}
