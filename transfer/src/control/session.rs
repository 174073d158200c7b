//! Serving one authenticated socket, on its own thread.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::os::fd::OwnedFd;

use kvmesh_wire::Incarnation;
use serde_bytes::ByteBuf;

use super::LocalEngine;
use super::message::{Opening, Request, Welcome};
use crate::fence::{AccessRequest, PermitIssuer, Refusal, Rights};
use crate::sys::peer_watch::PeerWatch;
use crate::sys::socket::FramedSocket;
use crate::transport::{Caller, Reply, Service};
use crate::types::{Deadline, POLL_INTERVAL};
use crate::{Result, Transport};

/// Serves a control connection until it closes. For a stream, returns what will serve its requests.
pub(super) fn open(
    local: &LocalEngine,
    socket: &mut FramedSocket,
    watch: PeerWatch,
    incarnation: Incarnation,
    rights: Rights,
) -> Result<Option<Box<dyn Service>>> {
    socket.clear_timeouts()?;
    let same_host = socket.same_host;
    let caller = Caller {
        incarnation,
        same_host,
        rights,
        regions: local.regions.clone(),
        served: local.served.clone(),
    };
    match socket.receive(&Deadline::default())? {
        Opening::Stream => Ok(Some(start_service(local, Transport::Tcp as u8, caller)?)),
        Opening::Control => {
            let watch = watch.or(socket.take_descriptors()?.pop());
            let permits = same_host.then(|| PermitIssuer::new(watch)).transpose()?;
            Session { local, caller, permits, services: HashMap::new() }.run(socket).map(|()| None)
        }
    }
}

fn start_service(
    local: &LocalEngine,
    transport: u8,
    caller: Caller,
) -> Result<Box<dyn Service>, Refusal> {
    let driver = local.drivers.iter().find(|(it, _)| *it as u8 == transport);
    let driver = driver.filter(|(it, _)| !local.is_forbidden(*it));
    let driver = driver.and_then(|(_, driver)| driver.as_ref().ok());
    driver.and_then(|driver| driver.service(caller)).ok_or_else(Refusal::not_offered)
}

/// The listening end of a control connection.
struct Session<'a> {
    local: &'a LocalEngine,
    caller: Caller,
    /// Present if the caller is on this host.
    permits: Option<PermitIssuer>,
    /// By transport number, each started by its first request.
    services: HashMap<u8, Box<dyn Service>>,
}

impl Session<'_> {
    fn run(mut self, socket: &mut FramedSocket) -> Result<()> {
        let offers = self.local.drivers.iter().map(|(transport, driver)| {
            let offer = match self.local.is_forbidden(*transport) {
                true => Err("the cluster forbids it".into()),
                false => driver.as_ref().map(|it| it.offer()).map_err(String::clone),
            };
            (*transport as u8, offer)
        });
        let table = self.permits.as_ref().map(PermitIssuer::share).transpose()?;
        let deadline = Deadline::while_open(&self.local.workers.closed);
        let send = |socket: &mut FramedSocket, reply: &_, descriptors: &[OwnedFd]| {
            socket.send_with::<Result<ByteBuf, Refusal>>(reply, descriptors, &deadline)
        };
        // A caller that stops reading must not keep this thread from ending.
        socket.socket.set_write_timeout(Some(POLL_INTERVAL))?;
        socket.send_with(&Welcome { offers: offers.collect() }, table.as_slice(), &deadline)?;
        drop(table);
        loop {
            match self.answer(socket.receive(&deadline)?) {
                Ok(reply) => send(socket, &Ok(ByteBuf::from(reply.body)), &reply.descriptors)?,
                Err(refusal) => send(socket, &Err(refusal), &[])?,
            }
        }
    }

    fn answer(&mut self, request: Request) -> Result<Reply, Refusal> {
        let (regions, caller) = (&self.local.regions, self.caller.incarnation);
        self.caller.rights.check(request.writes(), "write or send notices")?;
        let access = |region, token| AccessRequest { caller, region, token };
        match request {
            Request::Describe(region) => Ok(Reply::of(&regions.entry(region)?.info)),
            Request::List => Ok(Reply::of(&regions.list())),
            Request::Check(region, token) => Ok(Reply::of(&regions.check(&access(region, token))?)),
            Request::Permit(region, token) => {
                let permits = self.permits.as_mut().ok_or_else(Refusal::not_offered)?;
                Ok(Reply::of(&permits.grant(regions, access(Some(region), token))?))
            }
            Request::Notify(token, body) => {
                Ok(Reply::of(&self.local.notices.deliver(regions, caller, token, body)?))
            }
            Request::Service(transport, request) => match self.services.entry(transport) {
                Entry::Occupied(known) => known.into_mut().answer(&request),
                Entry::Vacant(vacant) => {
                    let service = start_service(self.local, transport, self.caller.clone())?;
                    vacant.insert(service).answer(&request)
                }
            },
        }
    }
}
