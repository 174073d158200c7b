//! Connections between masters. Each sends on one that it dialled, and receives on the other's.

use std::collections::{BTreeMap, VecDeque};
use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use actix::{Context, Handler, Message, MessageResult};
use kvmesh_protocol::wire::handshake::{HandshakeError, Role};
use kvmesh_protocol::wire::{Address, codec};
use kvmesh_protocol::{MasterId, Member};
use tokio::io::AsyncReadExt;
use tokio::net::TcpStream;
use tokio::sync::Notify;
use tokio::task::JoinHandle;
use tokio::time::timeout;

use super::introduction::{Introduction, Opening, Purpose, Verdict};
use super::listener::{self, HANDSHAKE_TIME};
use super::pipe::{Inbound, Outbox, read_one, write_one};
use super::{Server, Shared, transfer, version};
use crate::config::{MAX_MEMBERS, is_dialable};
use crate::raft::{Input, PeerMessage};
use crate::storage::{Identity, Job};

/// Messages beyond it are dropped, and Raft sends them again.
const MAX_QUEUED_BYTES: usize = 64 << 20;
const FIRST_REDIAL: Duration = Duration::from_millis(20);
const LAST_REDIAL: Duration = Duration::from_millis(500);
/// A lost SYN is sent again after a second, and later ever more rarely; a fresh dial is quicker.
const DIAL_TIME: Duration = Duration::from_secs(2);
/// Bytes unacknowledged for this long end a connection, which heals sooner than TCP's back-off.
const UNACKNOWLEDGED_MS: u32 = 2000;
const MAX_LINKS: usize = 4 * MAX_MEMBERS;
const MAX_KNOWN_DIRECTORIES: usize = 1024;

pub(super) struct Peers {
    identity: Identity,
    listen: Address,
    links: BTreeMap<MasterId, Link>,
}

struct Link {
    address: Address,
    line: Arc<Line>,
    task: JoinHandle<()>,
    /// Hangs up the connection on which that master sends to us.
    hang_up: Arc<Notify>,
}

#[derive(Default)]
struct Line {
    outbox: Outbox,
    is_up: AtomicBool,
    /// The other master has just been heard from, so dialling will work.
    redial: Notify,
}

impl Drop for Link {
    fn drop(&mut self) {
        self.task.abort();
        self.hang_up.notify_one();
    }
}

impl Peers {
    pub fn new(identity: Identity, listen: Address) -> Self {
        Self { identity, listen, links: BTreeMap::new() }
    }
}

impl Server {
    pub(super) fn send_to_peer(&mut self, to: MasterId, message: &PeerMessage) {
        let is_sent = self.peers.links.get(&to).is_some_and(|Link { line, .. }| {
            line.is_up.load(Ordering::Relaxed)
                && line.outbox.queued_bytes() < MAX_QUEUED_BYTES
                && line.outbox.push(message).is_ok()
        });
        if !is_sent {
            self.input(Input::Unreachable(to));
        }
    }

    /// Makes the links match the group.
    pub(super) fn relink(&mut self) {
        self.peers.links.retain(|id, _| !self.node.dismissed().contains(id));
        for member in self.node.group().members().collect::<Vec<_>>() {
            self.link(member);
        }
    }

    fn link(&mut self, member: Member) {
        let Member { id, address } = member.clone();
        let is_linked = self.peers.links.get(&id).is_some_and(|link| link.address == address);
        if id != self.peers.identity.id && !is_linked {
            let line = Arc::new(Line::default());
            let task = actix::spawn(keep_up(member, line.clone(), self.shared.clone()));
            self.peers.links.insert(id, Link { address, line, task, hang_up: Arc::default() });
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
        let links = &self.peers.links;
        if !links.contains_key(&id) && links.len() < MAX_LINKS && is_dialable(&address) {
            self.link(Member { id, address });
        }
        let link = self.peers.links.get_mut(&id)?;
        link.line.redial.notify_one();
        std::mem::take(&mut link.hang_up).notify_one();
        Some(link.hang_up.clone())
    }
}

/// Sends to one master for as long as it is linked.
async fn keep_up(to: Member, line: Arc<Line>, shared: Arc<Shared>) {
    let (mut pause, mut last_problem) = (FIRST_REDIAL, None);
    loop {
        match timeout(DIAL_TIME, open(&to, &shared)).await {
            Ok(Ok(mut stream)) => {
                (pause, last_problem) = (FIRST_REDIAL, None);
                line.is_up.store(true, Ordering::Relaxed);
                let (mut reader, writer) = stream.split();
                tokio::select! {
                    biased;
                    _ = line.outbox.pour_into(writer) => {}
                    _ = reader.read_u8() => {}
                }
                line.is_up.store(false, Ordering::Relaxed);
                line.outbox.clear();
                shared.server.do_send(Input::Unreachable(to.id));
            }
            Ok(Err(Failed::Refused(problem))) if last_problem.as_ref() != Some(&problem) => {
                tracing::warn!("cannot work with master {} at {}: {problem}", to.id, to.address);
                last_problem = Some(problem);
            }
            Ok(Err(Failed::Refused(_) | Failed::Unreachable)) | Err(_) => {}
        }
        _ = timeout(pause, line.redial.notified()).await;
        pause = LAST_REDIAL.min(2 * pause);
    }
}

enum Failed {
    Unreachable,
    Refused(String),
}

impl From<io::Error> for Failed {
    fn from(_: io::Error) -> Self {
        Self::Unreachable
    }
}

async fn open(to: &Member, shared: &Shared) -> Result<TcpStream, Failed> {
    let mut stream = match listener::dial(&to.address, &shared.greeter).await {
        Ok((stream, greeted)) if greeted.role == Role::Master => stream,
        Ok(_) => return Err(Failed::Refused("what listens there is not a master".into())),
        Err(HandshakeError::Io(_)) => return Err(Failed::Unreachable),
        Err(error) => return Err(Failed::Refused(error.to_string())),
    };
    rustix::net::sockopt::set_tcp_user_timeout(&stream, UNACKNOWLEDGED_MS)
        .map_err(io::Error::from)?;
    let from = shared.server.send(Introduce).await.map_err(io::Error::other)?;
    write_one(&mut stream, &Opening { to: to.id, purpose: Purpose::Messages, from }).await?;
    let theirs: Introduction = read_one(&mut stream).await?;
    if theirs.id != to.id {
        return Err(Failed::Refused(format!("master {} answers there", theirs.id)));
    }
    let verdict = shared.server.send(Meet(theirs)).await.map_err(io::Error::other)?;
    verdict.map(|()| stream).map_err(|reason| Failed::Refused(reason.into()))
}

/// Receives from a master that has dialled us.
pub(super) async fn serve(mut stream: TcpStream, shared: &Shared) -> io::Result<()> {
    let Opening { to, purpose, from } = timeout(HANDSHAKE_TIME, read_one(&mut stream)).await??;
    let ours = shared.server.send(Introduce).await.map_err(io::Error::other)?;
    // Sent even to one that we will refuse, so that it can tell if the fault is its own.
    write_one(&mut stream, &ours).await?;
    if to == version::ANY_MASTER {
        return write_one(&mut stream, &shared.supported_version).await;
    }
    if to != ours.id {
        return Err(io::Error::other(format!("it is looking for master {to}")));
    }
    let verdict = shared.server.send(Meet(from.clone())).await.map_err(io::Error::other)?;
    verdict.map_err(io::Error::other)?;
    let id = from.id;
    if let Purpose::Snapshot { term } = purpose {
        return transfer::receive(stream, id, term, shared);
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
