//! The calling end of a connection to one incarnation of a peer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use dashmap::DashMap;
use kvmesh_wire::handshake::Role;
use kvmesh_wire::{Address, Incarnation, RegionId, codec};
use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_bytes::ByteBuf;

use crate::engine::Core;
use crate::gate::Gate;
use crate::keeper::Ticket;
use crate::message::{Opening, Refusal, Request, Welcome};
use crate::patience::Patience;
use crate::seam::Path;
use crate::stream::{Stream, Watch, open_process};
use crate::{Error, ErrorKind, RegionInfo, Result, Transport};

/// The most descriptions of a peer's regions that a link remembers.
const MAX_KNOWN_REGIONS: usize = 65_536;

struct Control {
    stream: Stream,
    /// A caller gave up on its reply, which the next one must skip.
    reply_owed: bool,
}

/// A control connection, and each transport's path over it.
///
/// Calls hold the link while they copy, so its socket never closes with a copy in flight unless
/// the process dies. Fences rely on that.
pub(crate) struct Link {
    /// The usable transports, the preferred one first.
    pub paths: Vec<(Transport, Box<dyn Path>)>,
    pub core: Arc<Core>,
    pub address: Address,
    pub incarnation: Incarnation,
    /// Present if the peer is on this host.
    pub gate: Option<Gate>,
    /// Why each transport was last passed over.
    pub reasons: Mutex<BTreeMap<Transport, Cow<'static, str>>>,
    /// The peer's regions by address, as last listed.
    pub directory: Mutex<Arc<[RegionInfo]>>,
    regions: DashMap<RegionId, RegionInfo>,
    control: Mutex<Control>,
    watch: Watch,
    broken: AtomicBool,
    /// For work that outlives the call that began it.
    #[cfg_attr(not(feature = "rdma"), expect(dead_code))]
    pub this: Weak<Self>,
}

impl Link {
    pub fn open(
        core: &Arc<Core>,
        address: &Address,
        expected: Option<Incarnation>,
        patience: &Patience,
    ) -> Result<Arc<Self>> {
        let mut stream = Stream::dial(address, patience)?;
        let incarnation = greet(core, &mut stream, expected, patience)?;
        // Only that incarnation on this very host can answer on its Unix socket.
        let near = core.transports.any_mapped().then(|| Stream::dial_host(incarnation, patience));
        let same_host = matches!(near, Some(Ok(Some(_))));
        stream = near.transpose()?.flatten().unwrap_or(stream);
        let watch = stream.watch();
        if same_host {
            greet(core, &mut stream, Some(incarnation), patience)?;
        } else {
            stream.give_up_when_unacknowledged()?;
        }
        // The peer cannot look this process up from another PID namespace, and its fences need to.
        let own = same_host.then(|| open_process(std::process::id() as i32)).flatten();
        stream.send_with(&Opening::Link, own.as_slice(), patience)?;
        let welcome: Welcome = stream.receive(patience)?;
        let gate = stream.take_descriptors()?.pop().map(Gate::open).transpose()?;

        let (mut paths, mut reasons) = (Vec::new(), BTreeMap::new());
        for (transport, driver) in &core.drivers {
            let offer = welcome.offers.iter().find(|(number, _)| *number == *transport as u8);
            let path = match (driver, offer) {
                (Err(reason), _) => Err(reason.clone()),
                (_, None) => Err("the peer's release does not have it".into()),
                (_, Some((_, Err(reason)))) => Err(format!("at the peer, {reason}")),
                (Ok(driver), Some((_, Ok(offer)))) => driver.path(offer, same_host),
            };
            match path {
                Ok(path) => paths.push((*transport, path)),
                Err(reason) => drop(reasons.insert(*transport, reason.into())),
            }
        }
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            paths,
            core: core.clone(),
            address: address.clone(),
            incarnation,
            gate,
            reasons: Mutex::new(reasons),
            directory: Mutex::default(),
            regions: DashMap::new(),
            control: Mutex::new(Control { stream, reply_owed: false }),
            watch,
            broken: AtomicBool::new(false),
        }))
    }

    /// Opens a further TCP connection to the same incarnation.
    pub fn dial_stream(&self, patience: &Patience) -> Result<Stream> {
        let mut stream = Stream::dial(&self.address, patience)?;
        greet(&self.core, &mut stream, Some(self.incarnation), patience)?;
        stream.send(&Opening::Stream, patience)?;
        Ok(stream)
    }

    /// Whether the peer is still there, as far as this host's kernel knows.
    pub fn is_alive(&self) -> bool {
        !self.broken.load(Ordering::Relaxed) && !self.watch.has_hung_up()
    }

    /// Puts `request` to the peer's service for `transport`.
    pub fn ask<R: DeserializeOwned>(
        &self,
        transport: Transport,
        request: &impl Serialize,
        patience: &Patience,
    ) -> Result<(R, Vec<OwnedFd>)> {
        self.exchange(&Request::Service(transport as u8, codec::encode(request)), patience)
    }

    pub fn request<R: DeserializeOwned>(&self, request: &Request, wait: &Patience) -> Result<R> {
        self.exchange(request, wait).map(|(reply, _)| reply)
    }

    /// Describes one of the peer's regions. The answer may outlive the region, whose id is never
    /// issued again.
    pub fn region(&self, id: RegionId, patience: &Patience) -> Result<RegionInfo> {
        if let Some(known) = self.regions.get(&id) {
            return Ok(*known);
        }
        let region = self.request(&Request::Describe(id), patience)?;
        if self.regions.len() >= MAX_KNOWN_REGIONS {
            self.regions.clear();
        }
        self.regions.insert(id, region);
        Ok(region)
    }

    /// Asks why the peer cut an access short, and falls back on `error`.
    pub fn explain(
        &self,
        error: Error,
        region: RegionId,
        ticket: Ticket,
        wait: &Patience,
    ) -> Error {
        use ErrorKind::{Fenced, Revoked, Stale};
        match self.request::<()>(&Request::Check(Some(region), ticket), wait) {
            Err(cause) if matches!(cause.kind(), Fenced | Revoked | Stale) => {
                cause.landing_if(error.may_still_land())
            }
            _ => error,
        }
    }

    fn exchange<R: DeserializeOwned>(
        &self,
        request: &Request,
        patience: &Patience,
    ) -> Result<(R, Vec<OwnedFd>)> {
        let mut control = patience.lock(&self.control)?;
        if self.broken.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Unreachable, "the connection broke; try again"));
        }
        if control.reply_owed {
            drop(self.await_reply(&mut control, patience)?);
            drop(control.stream.take_descriptors());
        }
        patience.check()?;
        let sent = control.stream.send(request, patience);
        sent.inspect_err(|_| self.broken.store(true, Ordering::Relaxed))?;
        control.reply_owed = true;
        let reply = self.await_reply(&mut control, patience)?;
        let descriptors = control.stream.take_descriptors()?;
        Ok((codec::decode(&reply?).map_err(std::io::Error::from)?, descriptors))
    }

    /// One impatient caller must not cost the others their mappings, so only a failure of the
    /// connection itself breaks the link.
    fn await_reply(
        &self,
        control: &mut Control,
        wait: &Patience,
    ) -> Result<Result<ByteBuf, Refusal>> {
        let reply = control.stream.receive(wait).inspect_err(|error| {
            self.broken.fetch_or(error.kind() == ErrorKind::Unreachable, Ordering::Relaxed);
        })?;
        control.reply_owed = false;
        Ok(reply)
    }
}

fn greet(
    core: &Core,
    stream: &mut Stream,
    expected: Option<Incarnation>,
    patience: &Patience,
) -> Result<Incarnation> {
    let greeted = core.greeter.call(&mut stream.timed(patience))?;
    if greeted.role != Role::Engine {
        let text = "a master listens there, not a transfer engine; check the port";
        return Err(Error::new(ErrorKind::Unreachable, text));
    }
    if expected.is_some_and(|expected| expected != greeted.incarnation) {
        let text = "another process listens there now, and the memory asked for is gone";
        return Err(Error::new(ErrorKind::Stale, text));
    }
    Ok(greeted.incarnation)
}
