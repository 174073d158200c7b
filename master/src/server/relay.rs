//! Working around a cut between the leader and a client or store that both reach this master.
//!
//! A follower relays to its own leader and nowhere else, and a leader relays to nobody. What it
//! copies begins with a handshake between the two ends, so neither trusts the follower for who the
//! other is.

use std::io;

use kvmesh_protocol::wire::audit::{self, Actor};
use kvmesh_protocol::wire::handshake::Greeted;
use kvmesh_protocol::wire::relay::{Relay, Relayed};
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::wire::{admission, resolver};
use tokio::io::copy;
use tokio::net::TcpStream;
use tokio::time::timeout;

use super::framing::{read_one, write_one};
use super::mailbox::Shared;
use super::probe;
use super::socket::{HANDSHAKE_TIMEOUT, set_options};

/// Serves a connection with `Role::Relay`.
pub(super) async fn serve(
    mut caller: Stream<TcpStream>,
    greeted: Greeted,
    shared: &Shared,
) -> io::Result<()> {
    let version = greeted.version;
    match timeout(HANDSHAKE_TIMEOUT, read_one(&mut caller)).await?? {
        Relay::ToLeader => {}
        Relay::Probe(..) if greeted.caller.credential().is_some() => {
            let (from, reason) =
                (caller.socket.peer_addr()?.to_string(), "that needs the cluster token");
            audit::denial(Actor::Proved(greeted.caller), &from, "have an address probed", reason);
            return write_one(&mut caller, version, &Relayed::Err(format!("denied: {reason}")))
                .await;
        }
        Relay::Probe(address, incarnation) => {
            let answer: Relayed = probe::directly(&address, incarnation, &shared.greeter).await;
            return write_one(&mut caller, version, &answer).await;
        }
    }
    let leader = async { timeout(HANDSHAKE_TIMEOUT, connect_to_leader(shared)).await? }.await;
    let answer: Relayed = leader.as_ref().map(drop).map_err(io::Error::to_string);
    write_one(&mut caller, version, &answer).await?;
    let mut leader = leader?;
    let ((mut calls, mut to_caller), (mut replies, mut to_leader)) =
        (caller.socket.split(), leader.split());
    // Either end's close ends both, so that the other learns of it as on a direct connection.
    tokio::select! {
        ended = copy(&mut calls, &mut to_leader) => ended.map(drop),
        ended = copy(&mut replies, &mut to_caller) => ended.map(drop),
    }
}

async fn connect_to_leader(shared: &Shared) -> io::Result<TcpStream> {
    let view = shared.view().await?;
    let leader = view.members.iter().find(|it| Some(it.id) == view.leader && it.id != view.id);
    let leader = leader.ok_or_else(|| io::Error::other("this master follows no leader"))?;
    let stream = resolver::connect(&leader.address, HANDSHAKE_TIMEOUT).await?;
    admission::check_reserve(&stream).map_err(io::Error::other)?;
    set_options(&stream)?;
    Ok(stream)
}
