//! Connections between masters. Each sends on one that it dialled, and receives on the other's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::handshake::{HandshakeError, Role};
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::wire::{Address, codec, resolver};
use kvmesh_protocol::{MasterId, Member};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::framing::{Inbound, Outbox, read_one, write_one};
use super::introduction::{Introduction, Opening, Purpose};
use super::mailbox::{Event, Shared};
use super::socket::{self, HANDSHAKE_TIMEOUT};
use super::{snapshots, version};
use crate::config::{MAX_MEMBERS, is_dialable};
use crate::raft::{Input, Node, PeerMessage};
use crate::storage::Identity;

/// Messages beyond this backlog are dropped, and Raft sends them again.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LAST_REDIAL: Duration = Duration::from_millis(500);
/// A lost SYN is sent again after a second, and later ever more rarely; a fresh dial is quicker.
const DIAL_TIMEOUT: Duration = Duration::from_secs(2);
/// Bytes unacknowledged for this long end a connection, which heals sooner than TCP's back-off.
const UNACKNOWLEDGED_MS: u32 = 2000;
const MAX_PEERS: usize = 4 * MAX_MEMBERS;
const MAX_KNOWN_DIRECTORIES: usize = 1024;

pub(super) struct Peers {
    shared: Arc<Shared>,
    identity: Identity,
    listen: Address,
    connected: BTreeMap<MasterId, Peer>,
}

struct Peer {
    address: Address,
    outbound: Arc<Outbound>,
    task: JoinHandle<()>,
    /// Hangs up the connection on which that master sends to us.
    hang_up: Arc<Notify>,
}

#[derive(Default)]
struct Outbound {
    outbox: Outbox,
    /// The protocol version of the connection, while it is up.
    version: Mutex<Option<u16>>,
    /// Ends the pause before the next dial, because the other master has just connected to us.
    redial: Notify,
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.task.abort();
        self.hang_up.notify_one();
    }
}

impl Peers {
    pub fn new(shared: Arc<Shared>, identity: Identity, listen: Address) -> Self {
        Self { shared, identity, listen, connected: BTreeMap::new() }
    }

    /// Returns whether the message was queued.
    pub fn send(&self, to: MasterId, message: &PeerMessage) -> bool {
        self.connected.get(&to).is_some_and(|Peer { outbound, .. }| {
            outbound.version.lock().is_some_and(|version| {
                outbound.outbox.queued_bytes() < MAX_QUEUED_BYTES
                    && outbound.outbox.push(version, message).is_ok()
            })
        })
    }

    /// Connects to the members of the group, and drops the connections to removed ones.
    pub fn update(&mut self, node: &Node) {
        self.connected.retain(|id, _| !node.dismissed().contains(id));
        for member in node.group().members().collect::<Vec<_>>() {
            self.connect(member);
        }
    }

    fn connect(&mut self, member: Member) {
        let Member { id, address } = member.clone();
        let is_current = self.connected.get(&id).is_some_and(|peer| peer.address == address);
        if id != self.identity.id && !is_current {
            let outbound = Arc::new(Outbound::default());
            let task =
                actix::spawn(maintain_connection(member, outbound.clone(), self.shared.clone()));
            self.connected.insert(id, Peer { address, outbound, task, hang_up: Arc::default() });
        }
    }

    pub fn introduction(&self, node: &Node) -> Introduction {
        let Peers { identity: Identity { id, directories }, listen, .. } = self;
        Introduction {
            id: *id,
            address: node.group().address(*id).unwrap_or(listen).clone(),
            cluster: node.cluster(),
            founders: node.group().founders().clone(),
            dismissed: node.dismissed().clone(),
            directories: directories.clone(),
            has_been_led: node.has_been_led(),
        }
    }

    pub fn ask_version(&self, to: Member, asked_at: Duration, node: &Node) {
        let (ours, shared) = (self.introduction(node), self.shared.clone());
        actix::spawn(async move {
            let version = version::ask(&to, ours, &shared.greeter).await;
            shared.input(Input::VersionAnswered { from: to.id, asked_at, version });
        });
    }

    /// Notes the data directories that another master knows of. Returns our identity if that has
    /// changed it, to be saved.
    pub fn learn_directories(&mut self, theirs: &Introduction) -> Option<Identity> {
        let known = &mut self.identity.directories;
        let before = known.len();
        for (id, directory) in theirs.directories.iter().take(MAX_KNOWN_DIRECTORIES - before) {
            known.entry(*id).or_insert(*directory);
        }
        (known.len() > before).then(|| self.identity.clone())
    }

    /// Notes a new connection from a master, and returns what will hang it up.
    pub fn admit(&mut self, theirs: Introduction) -> Option<Arc<Notify>> {
        let Introduction { id, address, .. } = theirs;
        // A member that is joining, or lags, must answer a leader that it does not know yet.
        let connected = &self.connected;
        if !connected.contains_key(&id) && connected.len() < MAX_PEERS && is_dialable(&address) {
            self.connect(Member { id, address });
        }
        let peer = self.connected.get_mut(&id)?;
        peer.outbound.redial.notify_one();
        std::mem::take(&mut peer.hang_up).notify_one();
        Some(peer.hang_up.clone())
    }
}

/// Sends to one master for as long as it is a peer.
async fn maintain_connection(to: Member, outbound: Arc<Outbound>, shared: Arc<Shared>) {
    let (mut pause, mut last_problem) = (FIRST_REDIAL, None);
    loop {
        match timeout(DIAL_TIMEOUT, open(&to, &shared)).await {
            Ok(Ok((stream, version))) => {
                (pause, last_problem) = (FIRST_REDIAL, None);
                *outbound.version.lock() = Some(version);
                let (mut reader, writer) = tokio::io::split(stream);
                tokio::select! {
                    biased;
                    _ = outbound.outbox.write_loop(writer) => {}
                    _ = reader.read_u8() => {}
                }
                *outbound.version.lock() = None;
                outbound.outbox.clear();
                shared.input(Input::Unreachable(to.id));
            }
            Ok(Err(DialError::Refused(problem))) if last_problem.as_ref() != Some(&problem) => {
                tracing::warn!("cannot work with master {} at {}: {problem}", to.id, to.address);
                last_problem = Some(problem);
            }
            Ok(Err(DialError::Refused(_) | DialError::Unreachable)) | Err(_) => {}
        }
        _ = timeout(pause, outbound.redial.notified()).await;
        pause = LAST_REDIAL.min(2 * pause);
    }
}

enum DialError {
    Unreachable,
    /// A cause that is worth a warning.
    Refused(String),
}

impl From<io::Error> for DialError {
    fn from(_: io::Error) -> Self {
        Self::Unreachable
    }
}

async fn open(to: &Member, shared: &Shared) -> Result<(Stream<TcpStream>, u16), DialError> {
    let (mut stream, version) = match socket::dial(&to.address, &shared.greeter).await {
        Ok((stream, greeted)) if greeted.role == Role::Master => (stream, greeted.version),
        Ok(_) => return Err(DialError::Refused("what listens there is not a master".into())),
        Err(HandshakeError::Io(error)) if resolver::is_unresolved(&error) => {
            return Err(DialError::Refused(error.to_string()));
        }
        Err(HandshakeError::Io(_) | HandshakeError::Redial) => return Err(DialError::Unreachable),
        Err(error) => return Err(DialError::Refused(error.to_string())),
    };
    rustix::net::sockopt::set_tcp_user_timeout(&stream.socket, UNACKNOWLEDGED_MS)
        .map_err(io::Error::from)?;
    let from = shared.ask(Event::Introduce).await?;
    write_one(&mut stream, version, &Opening { to: to.id, purpose: Purpose::Messages, from })
        .await?;
    let theirs: Introduction = read_one(&mut stream).await?;
    if theirs.id != to.id {
        return Err(DialError::Refused(format!("master {} answers there", theirs.id)));
    }
    let verdict = shared.ask(|answer| Event::Meet(theirs, answer)).await?;
    verdict.map(|()| (stream, version)).map_err(|reason| DialError::Refused(reason.into()))
}

/// Receives from a master that has dialled us.
pub(super) async fn serve(
    mut stream: Stream<TcpStream>,
    version: u16,
    shared: &Shared,
) -> io::Result<()> {
    let Opening { to, purpose, from } = timeout(HANDSHAKE_TIMEOUT, read_one(&mut stream)).await??;
    let ours = shared.ask(Event::Introduce).await?;
    // Sent even to one that we will refuse, so that it can tell if the fault is its own.
    write_one(&mut stream, version, &ours).await?;
    if to == version::ANY_MASTER {
        return write_one(&mut stream, version, &shared.supported_version).await;
    }
    if to != ours.id {
        return Err(io::Error::other(format!("it is looking for master {to}")));
    }
    let verdict = shared.ask(|answer| Event::Meet(from.clone(), answer)).await?;
    verdict.map_err(io::Error::other)?;
    let id = from.id;
    if let Purpose::Snapshot { term } = purpose {
        return snapshots::receive(stream, id, term, shared);
    }
    let hang_up = shared.ask(|answer| Event::Admit(from, answer)).await?;
    let hang_up = hang_up.ok_or_else(|| io::Error::other("it cannot be answered"))?;
    let read = async {
        let (mut inbound, mut frames) =
            (Inbound::new(stream, &shared.peer_budget), VecDeque::new());
        loop {
            inbound.receive(&mut frames).await?;
            let messages = frames.drain(..).map(|frame| codec::decode(&frame));
            let delivery = Event::Deliver(id, messages.collect::<Result<_, _>>()?);
            shared.mailbox.send(delivery).await.map_err(io::Error::other)?;
        }
    };
    tokio::select! {
        biased;
        () = hang_up.notified() => Ok(()),
        ended = read => {
            shared.input(Input::Disconnected(id));
            ended
        }
    }
}
