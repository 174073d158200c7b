//! Checking that a joining store answers at the address that it advertises.

use std::time::Duration;

use kvmesh_protocol::Join;
use kvmesh_protocol::wire::handshake::{Greeter, Role};
use kvmesh_protocol::wire::relay::{Relay, Relayed};
use kvmesh_protocol::wire::{Address, Incarnation};
use tokio::time::{Instant, timeout, timeout_at};

use super::framing::{read_one, write_one};
use super::mailbox::Shared;
use super::socket;
use crate::config::is_dialable;

const TIMEOUT: Duration = Duration::from_secs(3);
/// How long the leader tries alone. The cut may be between just it and the store.
const ASK_OTHERS_AFTER: Duration = Duration::from_secs(1);

/// Succeeds if this master or another reaches the store. The error is this master's own.
pub(super) async fn joining_store(join: &Join, shared: &Shared) -> Result<(), String> {
    let began = Instant::now();
    let mut own = std::pin::pin!(directly(&join.address, join.incarnation, &shared.greeter));
    let others = || async {
        timeout_at(began + TIMEOUT, any_other_reaches(join, shared)).await == Ok(Some(()))
    };
    match timeout(ASK_OTHERS_AFTER, &mut own).await.ok() {
        Some(Err(_)) if others().await => Ok(()),
        Some(outcome) => outcome,
        None if others().await => Ok(()),
        None => own.await,
    }
}

pub(super) async fn directly(
    address: &Address,
    incarnation: Incarnation,
    greeter: &Greeter,
) -> Result<(), String> {
    if !is_dialable(address) {
        return Err("that names no host and port".into());
    }
    let greeter = Greeter { role: Role::Probe, ..greeter.clone() };
    match timeout(TIMEOUT, socket::dial(address, &greeter)).await {
        Ok(Ok((_, greeted))) if greeted.incarnation == incarnation => Ok(()),
        Ok(Ok(_)) => Err("another process answers there".into()),
        Ok(Err(error)) => Err(error.to_string()),
        Err(_) => Err(format!("nothing answers within {TIMEOUT:?}")),
    }
}

/// Asks the other masters in turn, so that one probe holds at most two sockets.
async fn any_other_reaches(join: &Join, shared: &Shared) -> Option<()> {
    let view = shared.view().await.ok()?;
    let greeter = Greeter { role: Role::Relay, ..shared.greeter.clone() };
    let request = Relay::Probe(join.address.clone(), join.incarnation);
    for member in view.members.iter().filter(|member| member.id != view.id) {
        let ask = async {
            let (mut stream, greeted) = socket::dial(&member.address, &greeter).await.ok()?;
            write_one(&mut stream, greeted.version, &request).await.ok()?;
            read_one::<Relayed>(&mut stream).await.ok()?.ok()
        };
        if timeout(ASK_OTHERS_AFTER, ask).await == Ok(Some(())) {
            return Some(());
        }
    }
    None
}
