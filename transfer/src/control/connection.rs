//! The calling end of a control connection, to one incarnation of a peer.

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use dashmap::DashMap;
use kvmesh_wire::credential::Principal;
use kvmesh_wire::{Address, Incarnation, RegionId};
use parking_lot::Mutex;
use serde_bytes::ByteBuf;

use super::LocalEngine;
use super::dial::{dial, dial_host};
use super::message::{Opening, Request, Welcome};
use crate::fence::{FencingToken, Permit, PermitCache, Refusal};
use crate::sys::peer_watch::{PeerWatch, open_process};
use crate::sys::socket::FramedSocket;
use crate::transport::{Channel, Context, Job, Reply, Workers};
use crate::types::{Deadline, Direction};
use crate::{Error, ErrorKind, RegionInfo, Result, Transport};

/// The most descriptions of a peer's regions that a connection caches.
const MAX_KNOWN_REGIONS: usize = 65_536;

struct Control {
    socket: FramedSocket,
    /// An earlier call timed out before its reply came, so the next call must discard one.
    reply_owed: bool,
}

/// A control socket, and a channel to the same peer for each usable transport.
///
/// Calls keep the connection alive while they copy, so its socket never closes with a copy in
/// flight unless the process dies. Fences rely on that on kernels without `pidfd`.
pub(crate) struct Connection {
    /// In order of preference.
    channels: Vec<(Transport, Box<dyn Channel>)>,
    local: Arc<LocalEngine>,
    address: Address,
    pub incarnation: Incarnation,
    /// Our credential, if the peer lets it only read.
    read_only: Option<Principal>,
    /// Present if the peer is on this host.
    permits: Option<PermitCache>,
    /// Why each transport was last passed over.
    reasons: Mutex<BTreeMap<Transport, Cow<'static, str>>>,
    /// The peer's regions by address, as last listed.
    pub listed_regions: Mutex<Arc<[RegionInfo]>>,
    regions: DashMap<RegionId, RegionInfo>,
    control: Mutex<Control>,
    watch: PeerWatch,
    broken: AtomicBool,
    this: Weak<Self>,
}

impl Connection {
    pub fn open(
        local: &Arc<LocalEngine>,
        address: &Address,
        expected: Option<Incarnation>,
        deadline: &Deadline,
    ) -> Result<Arc<Self>> {
        let (tcp, greeted) = dial(local, address, expected, deadline)?;
        let incarnation = greeted.incarnation;
        // The peer is on this host if the Unix socket named after its incarnation answers.
        let unix = local.transports.any_mapped().then(|| dial_host(local, incarnation, deadline));
        let (mut socket, watch) = match unix.transpose()?.flatten() {
            Some(unix) => unix,
            None => {
                tcp.set_user_timeout()?;
                let watch = tcp.watch();
                (tcp, watch)
            }
        };
        let same_host = socket.same_host;
        // The peer's fences need our pidfd, which it cannot open from another PID namespace.
        let own = same_host.then(|| open_process(std::process::id() as i32)).flatten();
        socket.send_with(&Opening::Control, own.as_slice(), deadline)?;
        let welcome: Welcome = socket.receive(deadline)?;
        let permits = socket.take_descriptors()?.pop().map(PermitCache::new).transpose()?;

        let (mut channels, mut reasons) = (Vec::new(), BTreeMap::new());
        for (transport, driver) in &local.drivers {
            let offer = welcome.offers.iter().find(|(number, _)| *number == *transport as u8);
            let channel = match (driver, offer) {
                (Err(reason), _) => Err(reason.clone()),
                (_, None) => Err("the peer's release does not have it".into()),
                (_, Some((_, Err(reason)))) => Err(format!("at the peer, {reason}")),
                (Ok(driver), Some((_, Ok(offer)))) => driver.channel(offer, same_host),
            };
            match channel {
                Ok(channel) => channels.push((*transport, channel)),
                Err(reason) => drop(reasons.insert(*transport, reason.into())),
            }
        }
        Ok(Arc::new_cyclic(|this| Self {
            this: this.clone(),
            channels,
            local: local.clone(),
            address: address.clone(),
            incarnation,
            read_only: greeted.read_only.then_some(greeted.caller),
            permits,
            reasons: Mutex::new(reasons),
            listed_regions: Mutex::default(),
            regions: DashMap::new(),
            control: Mutex::new(Control { socket, reply_owed: false }),
            watch,
            broken: AtomicBool::new(false),
        }))
    }

    /// Whether the peer is still there, as far as this host's kernel knows.
    pub fn is_alive(&self) -> bool {
        !self.broken.load(Ordering::Relaxed) && !self.watch.has_hung_up()
    }

    /// Describes one of the peer's regions. A cached answer may outlive its region, which is
    /// harmless since ids are never reused.
    pub fn region(&self, id: RegionId, deadline: &Deadline) -> Result<RegionInfo> {
        if let Some(known) = self.regions.get(&id) {
            return Ok(*known);
        }
        let region = self.request(&Request::Describe(id), deadline)?.decode()?;
        if self.regions.len() >= MAX_KNOWN_REGIONS {
            self.regions.clear();
        }
        self.regions.insert(id, region);
        Ok(region)
    }

    /// The peer's current regions, by address.
    pub fn list_regions(&self, deadline: &Deadline) -> Result<Vec<RegionInfo>> {
        self.request(&Request::List, deadline)?.decode()
    }

    pub fn notify(&self, token: FencingToken, body: &[u8], deadline: &Deadline) -> Result<()> {
        self.request(&Request::Notify(token, body.to_vec()), deadline)?.decode()
    }

    /// Tries `attempt` on each channel that supports `job`, until one does not decline.
    pub fn try_channels(
        &self,
        job: &Job,
        attempt: impl Fn(&dyn Channel) -> Result<()>,
    ) -> Result<Transport> {
        // The peer cannot see a write through a mapping or a NIC, so it is refused here.
        if let Some(principal) = self.read_only.filter(|_| job.direction == Direction::Write) {
            return Err(Refusal::read_only(principal, "write").into());
        }
        for (transport, channel) in &self.channels {
            let outcome =
                channel.supports(job.first_region(), job.place).map(|()| attempt(&**channel));
            let reason: Cow<str> = match outcome {
                Err(unsupported) => unsupported.into(),
                Ok(Err(error)) if error.kind() == ErrorKind::NoTransport => {
                    let reason = error.to_string();
                    if self.reasons.lock().get(transport).is_none_or(|known| *known != reason) {
                        tracing::warn!(peer = %self.address, %transport, reason, "passing over");
                    }
                    reason.into()
                }
                Ok(outcome) => return outcome.map(|()| *transport),
            };
            self.reasons.lock().insert(*transport, reason);
        }
        Err(self.no_transport())
    }

    pub fn preferred_transport(&self) -> Result<Transport> {
        self.channels.first().map(|(transport, _)| *transport).ok_or_else(|| self.no_transport())
    }

    pub fn passed_over(&self) -> Vec<(Transport, String)> {
        self.reasons.lock().iter().map(|(it, reason)| (*it, reason.to_string())).collect()
    }

    /// Releases closed permits, and whatever the channels no longer need.
    pub fn maintain(&self) {
        self.channels.iter().for_each(|(_, channel)| channel.maintain(self));
        self.permits.iter().for_each(PermitCache::maintain);
    }

    fn no_transport(&self) -> Error {
        let reasons = self.reasons.lock();
        let allowed = reasons.iter().filter(|(it, _)| self.local.transports.contains(**it));
        let reasons: Vec<_> = allowed.map(|(it, reason)| format!("{it}: {reason}")).collect();
        Error::declined(format_args!(
            "no allowed transport reaches that memory ({}); allow more transports at both ends",
            reasons.join("; ")
        ))
    }

    fn request(&self, request: &Request, deadline: &Deadline) -> Result<Reply> {
        let mut control = deadline.lock(&self.control)?;
        if self.broken.load(Ordering::Relaxed) {
            return Err(Error::new(ErrorKind::Unreachable, "the connection broke; try again"));
        }
        if control.reply_owed {
            drop(self.await_reply(&mut control, deadline)?);
            drop(control.socket.take_descriptors());
        }
        deadline.check()?;
        let sent = control.socket.send(request, deadline);
        sent.inspect_err(|_| self.broken.store(true, Ordering::Relaxed))?;
        control.reply_owed = true;
        let reply = self.await_reply(&mut control, deadline)?;
        let descriptors = control.socket.take_descriptors()?;
        Ok(Reply { body: reply?.into_vec(), descriptors })
    }

    /// A timeout does not break the connection, which would cost other calls their mappings.
    fn await_reply(
        &self,
        control: &mut Control,
        deadline: &Deadline,
    ) -> Result<Result<ByteBuf, Refusal>> {
        let reply = control.socket.receive(deadline).inspect_err(|error| {
            self.broken.fetch_or(error.kind() == ErrorKind::Unreachable, Ordering::Relaxed);
        })?;
        control.reply_owed = false;
        Ok(reply)
    }
}

impl Context for Connection {
    fn address(&self) -> &Address {
        &self.address
    }

    fn workers(&self) -> &Workers {
        &self.local.workers
    }

    fn call_service(
        &self,
        transport: Transport,
        request: Vec<u8>,
        deadline: &Deadline,
    ) -> Result<Reply> {
        self.request(&Request::Service(transport as u8, request), deadline)
    }

    fn open_stream(&self, deadline: &Deadline) -> Result<FramedSocket> {
        let (mut socket, _) = dial(&self.local, &self.address, Some(self.incarnation), deadline)?;
        socket.send(&Opening::Stream, deadline)?;
        Ok(socket)
    }

    fn check_access(
        &self,
        region: Option<RegionId>,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<()> {
        self.request(&Request::Check(region, token), deadline)?.decode()
    }

    fn regions(&self, deadline: &Deadline) -> Result<Vec<RegionInfo>> {
        self.list_regions(deadline)
    }

    fn permits(&self) -> Option<&PermitCache> {
        self.permits.as_ref()
    }

    fn request_permit(
        &self,
        region: RegionId,
        token: FencingToken,
        deadline: &Deadline,
    ) -> Result<Permit> {
        self.request(&Request::Permit(region, token), deadline)?.decode()
    }

    fn has_fallback(&self, transport: Transport) -> bool {
        self.channels.last().is_some_and(|(last, _)| *last != transport)
    }

    fn note_degraded(&self, transport: Transport, reason: String) -> bool {
        self.reasons.lock().insert(transport, reason.into()).is_none()
    }

    fn to_shared(&self) -> Arc<dyn Context> {
        self.this.upgrade().expect("a call keeps its connection alive")
    }
}
