//! The listening end: a thread that accepts, and one for each connection.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::io;
use std::net::{Shutdown, SocketAddr};
use std::os::fd::{AsRawFd, OwnedFd, RawFd};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_wire::handshake::Role;
use kvmesh_wire::{Address, Trust};
use parking_lot::Mutex;
use rustix::event::{EventfdFlags, PollFd, PollFlags};
use serde_bytes::ByteBuf;
use socket2::{SockAddr, Socket, Type};

use crate::engine::Core;
use crate::gate::Gatehouse;
use crate::keeper::Claim;
use crate::message::{Opening, Refusal, Request, Welcome};
use crate::patience::{Patience, TICK};
use crate::seam::{Answer, Caller, Service};
use crate::stream::{Stream, host_socket_name};
use crate::{Error, ErrorKind, Result, Transport, tcp};

/// The most connections that an engine serves. Further ones are closed at once.
const MAX_CONNECTIONS: usize = 16_384;

const HANDSHAKE_TIME: Duration = Duration::from_secs(10);

/// Open sockets, and how to end each.
type Connections = HashMap<RawFd, (Arc<Socket>, Shutdown)>;

pub(crate) struct Server {
    stop: OwnedFd,
    /// `None` once stopped.
    connections: Mutex<Option<Connections>>,
}

/// Binds `address`, if `trust` allows listening there.
pub(crate) fn bind(address: &Address, trust: &Trust) -> Result<(Socket, SocketAddr)> {
    let failed = |error| {
        Error::invalid(format_args!(
            "cannot listen on {address}: {error}; choose an address of this host and a free port"
        ))
    };
    let target = address.resolve().map_err(failed)?[0];
    trust.check_listen(target).map_err(|error| Error::new(ErrorKind::Denied, error))?;
    let socket = listen(&target.into()).map_err(failed)?;
    let bound = socket.local_addr().map_err(failed)?.as_socket().unwrap_or(target);
    Ok((socket, bound))
}

fn listen(address: &SockAddr) -> io::Result<Socket> {
    let socket = Socket::new(address.domain(), Type::STREAM.nonblocking(), None)?;
    socket.set_reuse_address(true)?;
    socket.bind(address)?;
    socket.listen(MAX_CONNECTIONS as i32)?;
    Ok(socket)
}

impl Server {
    pub fn start(core: &Arc<Core>, tcp: Socket) -> Result<Arc<Self>> {
        let mut listeners = vec![tcp];
        if core.transports.any_mapped() {
            listeners.push(listen(&host_socket_name(core.greeter.incarnation)?)?);
        }
        let stop = rustix::event::eventfd(0, EventfdFlags::CLOEXEC).map_err(io::Error::from)?;
        let server = Arc::new(Self { stop, connections: Mutex::new(Some(HashMap::new())) });
        let (accepting, shared) = (server.clone(), core.clone());
        core.threads.spawn("accept", move || accepting.accept(&shared, &listeners))?;
        Ok(server)
    }

    pub fn stop(&self) {
        let _ = rustix::io::write(&self.stop, &1u64.to_ne_bytes());
        for (socket, how) in self.connections.lock().take().unwrap_or_default().into_values() {
            let _ = socket.shutdown(how);
        }
    }

    fn accept(self: Arc<Self>, core: &Arc<Core>, listeners: &[Socket]) {
        let sockets = listeners.iter().map(|socket| PollFd::new(socket, PollFlags::IN));
        let mut watched: Vec<_> = sockets.chain([PollFd::new(&self.stop, PollFlags::IN)]).collect();
        while !core.closed.is_cancelled() {
            let _ = rustix::event::poll(&mut watched, None);
            for listener in listeners {
                let accepted =
                    listener.accept().and_then(|(socket, peer)| Stream::new(socket, &peer));
                let outcome = match accepted {
                    Err(error) if error.kind() == io::ErrorKind::WouldBlock => continue,
                    other => other.map_err(Error::from).and_then(|it| self.adopt(core, it)),
                };
                if let Err(error) = outcome {
                    tracing::warn!(%error, "turned a connection away");
                    std::thread::sleep(TICK);
                }
            }
        }
        // A forked child may hold these sockets too, and would keep the port taken.
        listeners.iter().for_each(|socket| drop(socket.shutdown(Shutdown::Both)));
    }

    fn adopt(self: &Arc<Self>, core: &Arc<Core>, mut stream: Stream) -> Result<()> {
        let key = stream.socket.as_raw_fd();
        // A Unix socket that is shut both ways would look as if its caller had ended.
        let how = if stream.same_host { Shutdown::Read } else { Shutdown::Both };
        match self.connections.lock().as_mut() {
            None => return Ok(()),
            Some(all) if all.len() < MAX_CONNECTIONS => {
                all.insert(key, (stream.socket.clone(), how))
            }
            Some(_) => return Err(Error::exhausted("accept", "too many connections are open")),
        };
        let (server, shared) = (self.clone(), core.clone());
        let spawned = core.threads.spawn("serve", move || {
            match serve(&shared, &mut stream) {
                // The caller sees only a closed connection, so the cause has to show here.
                Err(error) if matches!(error.kind(), ErrorKind::Device | ErrorKind::Exhausted) => {
                    tracing::warn!(%error, "could not serve a peer");
                }
                outcome => tracing::debug!(?outcome, "a connection ended"),
            }
            // A fence or a forked child may hold the socket, so dropping it is not enough.
            let _ = stream.socket.shutdown(how);
            server.forget(key);
        });
        spawned.inspect_err(|_| self.forget(key))
    }

    fn forget(&self, key: RawFd) {
        self.connections.lock().as_mut().map(|all| all.remove(&key));
    }
}

fn serve(core: &Core, stream: &mut Stream) -> Result<()> {
    let watch = stream.watch();
    let patience = Patience::until(Instant::now() + HANDSHAKE_TIME, &core.closed);
    let greeted = core.greeter.answer(&mut stream.timed(&patience))?;
    if greeted.role != Role::Engine {
        return Ok(());
    }
    stream.wait_without_limit()?;
    let (incarnation, same_host) = (greeted.incarnation, stream.same_host);
    let caller = Caller { incarnation, same_host, keeper: core.keeper.clone() };
    match stream.receive(&Patience::default())? {
        Opening::Stream if core.transports.contains(Transport::Tcp) => tcp::serve(stream, &caller),
        Opening::Stream => Err(Error::invalid("tcp is not allowed here")),
        Opening::Link => {
            let watch = watch.or(stream.take_descriptors()?.pop());
            let gatehouse = same_host.then(|| Gatehouse::new(watch)).transpose()?;
            Session { core, caller, gatehouse, services: HashMap::new() }.run(stream)
        }
    }
}

/// The listening end of a link.
struct Session<'a> {
    core: &'a Core,
    caller: Caller,
    gatehouse: Option<Gatehouse>,
    services: HashMap<u8, Box<dyn Service>>,
}

impl Session<'_> {
    fn run(mut self, stream: &mut Stream) -> Result<()> {
        let offers = self.core.drivers.iter().map(|(transport, driver)| {
            (*transport as u8, driver.as_ref().map(|it| it.offer()).map_err(String::clone))
        });
        let gate = self.gatehouse.as_ref().map(Gatehouse::share).transpose()?;
        let patience = Patience::while_open(&self.core.closed);
        let send = |stream: &mut Stream, reply: &_, descriptors: &[OwnedFd]| {
            stream.send_with::<Result<ByteBuf, Refusal>>(reply, descriptors, &patience)
        };
        // A caller that stops reading must not keep this thread from ending.
        stream.socket.set_write_timeout(Some(TICK))?;
        stream.send_with(&Welcome { offers: offers.collect() }, gate.as_slice(), &patience)?;
        drop(gate);
        loop {
            match self.answer(stream.receive(&patience)?) {
                Ok(answer) => send(stream, &Ok(ByteBuf::from(answer.body)), &answer.descriptors)?,
                Err(refusal) => send(stream, &Err(refusal), &[])?,
            }
        }
    }

    fn answer(&mut self, request: Request) -> Result<Answer, Refusal> {
        let (keeper, from) = (&self.core.keeper, self.caller.incarnation);
        let claim = |region, ticket| Claim { caller: from, region, ticket };
        let unavailable = || Refusal::Declined("the peer does not offer it on this link".into());
        match request {
            Request::Describe(region) => Ok(Answer::of(&keeper.entry(region)?.info)),
            Request::List => Ok(Answer::of(&keeper.list())),
            Request::Check(region, ticket) => {
                Ok(Answer::of(&keeper.check(&claim(region, ticket))?))
            }
            Request::Permit(region, ticket) => {
                let gatehouse = self.gatehouse.as_mut().ok_or_else(unavailable)?;
                Ok(Answer::of(&gatehouse.grant(keeper, claim(Some(region), ticket))?))
            }
            Request::Notify(ticket, body) => {
                Ok(Answer::of(&self.core.notices.deliver(keeper, from, ticket, body)?))
            }
            Request::Service(number, request) => match self.services.entry(number) {
                Entry::Occupied(known) => known.into_mut().answer(&request),
                Entry::Vacant(vacant) => {
                    let driver = self.core.drivers.iter().find(|(it, _)| *it as u8 == number);
                    let driver = driver.and_then(|(_, driver)| driver.as_ref().ok());
                    let service = driver.and_then(|it| it.service(self.caller.clone()));
                    vacant.insert(service.ok_or_else(unavailable)?).answer(&request)
                }
            },
        }
    }
}
