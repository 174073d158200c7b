//! Snapshots between masters. Each has a connection and a thread of its own, so that neither
//! heartbeats nor callers wait behind it.

use std::io::{self, Write};
use std::net::TcpStream;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::MasterId;
use kvmesh_protocol::wire::handshake::Callee;
use kvmesh_protocol::wire::resolver::Lookup;
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::wire::{Address, frame};

use super::introduction::{Introduction, Opening, Purpose};
use super::mailbox::{Event, Shared};
use super::socket::HANDSHAKE_TIMEOUT;
use crate::raft::{Input, SnapshotMeta};
use crate::state::Snapshot;
use crate::storage::{Job, stream};

/// How long either end waits for the other to make any progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(10);
/// The receiver builds its indexes and syncs its copy before it acknowledges.
const ACKNOWLEDGEMENT_TIMEOUT: Duration = Duration::from_secs(120);

/// Starts sending a snapshot to `address`. The outcome comes back as [`Input::SnapshotSent`].
pub(super) fn start_sending(
    (to, address): (MasterId, Option<Address>),
    from: Introduction,
    term: u64,
    (meta, chunks): (SnapshotMeta, Snapshot),
    shared: &Arc<Shared>,
) {
    let (opening, own) =
        (Opening { to, purpose: Purpose::Snapshot { term }, from }, shared.clone());
    let work = move || {
        let address = address.ok_or_else(|| io::Error::other("it is no longer a member"));
        let sent = address.and_then(|address| send(&address, &opening, &meta, chunks, &own));
        if let Err(error) = &sent {
            tracing::info!(to, %error, "a snapshot was not delivered");
        }
        own.input(Input::SnapshotSent { to, term, delivered: sent.is_ok() });
    };
    if std::thread::Builder::new().name("kvmesh-snapshot".into()).spawn(work).is_err() {
        shared.input(Input::SnapshotSent { to, term, delivered: false });
    }
}

fn send(
    address: &Address,
    opening: &Opening,
    meta: &SnapshotMeta,
    chunks: Snapshot,
    shared: &Shared,
) -> io::Result<()> {
    let connect = |socket| TcpStream::connect_timeout(&socket, HANDSHAKE_TIMEOUT).ok();
    let socket = Lookup::start(address).finish(HANDSHAKE_TIMEOUT)?.into_iter().find_map(connect);
    let mut socket = socket.ok_or(io::ErrorKind::NotConnected)?;
    socket.set_nodelay(true)?;
    socket.set_read_timeout(Some(STALL_TIMEOUT))?;
    socket.set_write_timeout(Some(STALL_TIMEOUT))?;
    let greeted = shared.greeter.connect_blocking(&mut socket, Callee::at(address));
    let (tls, greeted) = greeted.map_err(io::Error::other)?;
    let (mut socket, mut bytes) = (Stream { socket, tls }, Vec::new());
    frame::append_for(greeted.version, opening, &mut bytes)?;
    socket.write_all(&bytes)?;
    // The receiver checks our introduction, and hangs up if it refuses it.
    frame::read::<Introduction>(&mut socket)?;
    stream::write(&mut socket, meta, chunks, || !shared.mailbox.connected())?;
    socket.socket.set_read_timeout(Some(ACKNOWLEDGEMENT_TIMEOUT))?;
    frame::read(&mut socket)
}

/// Hands a connection on which a snapshot is about to arrive to the disk's threads.
pub(super) fn receive(
    stream: Stream<tokio::net::TcpStream>,
    from: MasterId,
    term: u64,
    shared: &Shared,
) -> io::Result<()> {
    let stream = stream.into_std()?;
    stream.socket.set_nonblocking(false)?;
    stream.socket.set_read_timeout(Some(STALL_TIMEOUT))?;
    shared.mailbox.do_send(Event::Disk(Job::Receive { from, term, stream }));
    Ok(())
}
