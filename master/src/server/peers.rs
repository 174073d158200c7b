//! Connections between masters. Each sends on one that it dialled, and receives on the other's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::time::Duration;

use actix::{Context, Handler, Message, MessageResult};
use kvmesh_protocol::wire::handshake::{HandshakeError, Role};
use kvmesh_protocol::wire::{Address, codec};
use kvmesh_protocol::{MasterId, Member};
use parking_lot::Mutex;
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::framing::{Inbound, Outbox, read_one, write_one};
use super::introduction::{Introduction, Opening, Purpose, Verdict};
use super::socket::{self, HANDSHAKE_TIMEOUT};
use super::{Server, Shared, snapshots, version};
use crate::config::{MAX_MEMBERS, is_dialable};
use crate::raft::{Input, PeerMessage};
use crate::storage::{Identity, Job};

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
    pub fn new(identity: Identity, listen: Address) -> Self {
        Self { identity, listen, connected: BTreeMap::new() }
    }
}

impl Server {
    pub(super) fn send_to_peer(&mut self, to: MasterId, message: &PeerMessage) {
        let is_sent = self.peers.connected.get(&to).is_some_and(|Peer { outbound, .. }| {
            outbound.version.lock().is_some_and(|version| {
                outbound.outbox.queued_bytes() < MAX_QUEUED_BYTES
                    && outbound.outbox.push(version, message).is_ok()
            })
        });
        if !is_sent {
            self.input(Input::Unreachable(to));
        }
    }

    /// Connects to the members of the group, and drops the connections to removed ones.
    pub(super) fn update_peers(&mut self) {
        self.peers.connected.retain(|id, _| !self.node.dismissed().contains(id));
        for member in self.node.group().members().collect::<Vec<_>>() {
            self.connect_peer(member);
        }
    }

    fn connect_peer(&mut self, member: Member) {
        let Member { id, address } = member.clone();
        let is_current = self.peers.connected.get(&id).is_some_and(|peer| peer.address == address);
        if id != self.peers.identity.id && !is_current {
            let outbound = Arc::new(Outbound::default());
            let task =
                actix::spawn(maintain_connection(member, outbound.clone(), self.shared.clone()));
            self.peers
                .connected
                .insert(id, Peer { address, outbound, task, hang_up: Arc::default() });
        }
    }

    pub(super) fn introduction(&self) -> Introduction {
        let Peers { identity: Identity { id, directories }, listen, .. } = &self.peers;
        Introduction {
            id: *id,
            address: self.node.group().address(*id).unwrap_or(listen).clone(),
            cluster: self.node.cluster(),
            founders: self.node.group().founders().clone(),
            dismissed: self.node.dismissed().clone(),
            directories: directories.clone(),
            has_been_led: self.node.has_been_led(),
        }
    }

    pub(super) fn ask_version(&self, to: Member, asked_at: Duration) {
        let (ours, shared) = (self.introduction(), self.shared.clone());
        actix::spawn(async move {
            let version = version::ask(&to, ours, &shared.greeter).await;
            shared.server.do_send(Input::VersionAnswered { from: to.id, asked_at, version });
        });
    }

    /// Checks the introduction of a master on a new connection, and remembers what it tells.
    fn meet(&mut self, theirs: &Introduction) -> Result<(), &'static str> {
        match self.introduction().judge(theirs) {
            Verdict::Accept if self.disk.is_some() => {}
            Verdict::Accept => return Err("this master keeps no log"),
            Verdict::Refuse(reason) => return Err(reason),
            Verdict::Stop(error) => {
                self.end(Err(error));
                return Err("this master is stopping");
            }
        }
        let known = &mut self.peers.identity.directories;
        let before = known.len();
        for (id, directory) in theirs.directories.iter().take(MAX_KNOWN_DIRECTORIES - before) {
            known.entry(*id).or_insert(*directory);
        }
        if known.len() > before {
            self.submit(Job::SaveIdentity(self.peers.identity.clone()));
        }
        Ok(())
    }

    /// Notes a new connection from a master, and returns what will hang it up.
    fn admit(&mut self, theirs: Introduction) -> Option<Arc<Notify>> {
        let Introduction { id, address, .. } = theirs;
        // A member that is joining, or lags, must answer a leader that it does not know yet.
        let connected = &self.peers.connected;
        if !connected.contains_key(&id) && connected.len() < MAX_PEERS && is_dialable(&address) {
            self.connect_peer(Member { id, address });
        }
        let peer = self.peers.connected.get_mut(&id)?;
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
            Ok(Ok((mut stream, version))) => {
                (pause, last_problem) = (FIRST_REDIAL, None);
                *outbound.version.lock() = Some(version);
                let (mut reader, writer) = stream.split();
                tokio::select! {
                    biased;
                    _ = outbound.outbox.write_loop(writer) => {}
                    _ = reader.read_u8() => {}
                }
                *outbound.version.lock() = None;
                outbound.outbox.clear();
                shared.server.do_send(Input::Unreachable(to.id));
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
    Refused(String),
}

impl From<io::Error> for DialError {
    fn from(_: io::Error) -> Self {
        Self::Unreachable
    }
}

async fn open(to: &Member, shared: &Shared) -> Result<(TcpStream, u16), DialError> {
    let (mut stream, version) = match socket::dial(&to.address, &shared.greeter).await {
        Ok((stream, greeted)) if greeted.role == Role::Master => (stream, greeted.version),
        Ok(_) => return Err(DialError::Refused("what listens there is not a master".into())),
        Err(HandshakeError::Io(_)) => return Err(DialError::Unreachable),
        Err(error) => return Err(DialError::Refused(error.to_string())),
    };
    rustix::net::sockopt::set_tcp_user_timeout(&stream, UNACKNOWLEDGED_MS)
        .map_err(io::Error::from)?;
    let from = shared.server.send(Introduce).await.map_err(io::Error::other)?;
    write_one(&mut stream, version, &Opening { to: to.id, purpose: Purpose::Messages, from })
        .await?;
    let theirs: Introduction = read_one(&mut stream).await?;
    if theirs.id != to.id {
        return Err(DialError::Refused(format!("master {} answers there", theirs.id)));
    }
    let verdict = shared.server.send(Meet(theirs)).await.map_err(io::Error::other)?;
    verdict.map(|()| (stream, version)).map_err(|reason| DialError::Refused(reason.into()))
}

/// Receives from a master that has dialled us.
pub(super) async fn serve(mut stream: TcpStream, version: u16, shared: &Shared) -> io::Result<()> {
    let Opening { to, purpose, from } = timeout(HANDSHAKE_TIMEOUT, read_one(&mut stream)).await??;
    let ours = shared.server.send(Introduce).await.map_err(io::Error::other)?;
    // Sent even to one that we will refuse, so that it can tell if the fault is its own.
    write_one(&mut stream, version, &ours).await?;
    if to == version::ANY_MASTER {
        return write_one(&mut stream, version, &shared.supported_version).await;
    }
    if to != ours.id {
        return Err(io::Error::other(format!("it is looking for master {to}")));
    }
    let verdict = shared.server.send(Meet(from.clone())).await.map_err(io::Error::other)?;
    verdict.map_err(io::Error::other)?;
    let id = from.id;
    if let Purpose::Snapshot { term } = purpose {
        return snapshots::receive(stream, id, term, shared);
    }
    let hang_up = shared.server.send(Admit(from)).await.map_err(io::Error::other)?;
    let hang_up = hang_up.ok_or_else(|| io::Error::other("it cannot be answered"))?;
    let read = async {
        let (mut inbound, mut frames) =
            (Inbound::new(stream, &shared.peer_budget), VecDeque::new());
        loop {
            inbound.receive(&mut frames).await?;
            let messages = frames.drain(..).map(|frame| codec::decode(&frame));
            let delivery = Deliver(id, messages.collect::<Result<_, _>>()?);
            shared.server.send(delivery).await.map_err(io::Error::other)?;
        }
    };
    tokio::select! {
        biased;
        () = hang_up.notified() => Ok(()),
        ended = read => {
            shared.server.do_send(Input::Disconnected(id));
            ended
        }
    }
}

struct Introduce;

impl Message for Introduce {
    type Result = Introduction;
}

impl Handler<Introduce> for Server {
    type Result = MessageResult<Introduce>;

    fn handle(&mut self, _: Introduce, _: &mut Context<Self>) -> Self::Result {
        MessageResult(self.introduction())
    }
}

struct Meet(Introduction);

impl Message for Meet {
    type Result = Result<(), &'static str>;
}

impl Handler<Meet> for Server {
    type Result = Result<(), &'static str>;

    fn handle(&mut self, Meet(theirs): Meet, _: &mut Context<Self>) -> Self::Result {
        self.meet(&theirs)
    }
}

struct Admit(Introduction);

impl Message for Admit {
    type Result = Option<Arc<Notify>>;
}

impl Handler<Admit> for Server {
    type Result = Option<Arc<Notify>>;

    fn handle(&mut self, Admit(theirs): Admit, _: &mut Context<Self>) -> Self::Result {
        self.admit(theirs)
    }
}

struct Deliver(MasterId, Vec<PeerMessage>);

impl Message for Deliver {
    type Result = ();
}

impl Handler<Deliver> for Server {
    type Result = ();

    fn handle(&mut self, Deliver(from, messages): Deliver, context: &mut Context<Self>) {
        messages.into_iter().for_each(|message| self.input(Input::Message(from, message)));
        self.schedule(context);
    }
}
