//! One client or store: its connection, and what it has proved.

use std::collections::VecDeque;
use std::io;
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Instant;

use kvmesh_protocol::wire::audit::{self, Actor};
use kvmesh_protocol::wire::credential::Principal;
use kvmesh_protocol::wire::handshake::{Greeted, Role};
use kvmesh_protocol::wire::stream::Stream;
use kvmesh_protocol::wire::{Address, Incarnation};
use kvmesh_protocol::{AskPolicy, Refusal, Reply, Request, Response, StoreId};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::busy_poll::Predictor;
use super::framing::{Inbound, Outbox};
use super::mailbox::{Batch, CallerEvent, CallerId, NewCaller, Shared};
use crate::raft::{Node, RequestId};
use crate::state::{HostId, Now};

/// A caller is not served while more than this many bytes of its replies are unsent, whether they
/// wait for it to read or for the other masters.
pub(super) const MAX_UNREAD_BYTES: usize = 1 << 20;

pub(super) struct Caller {
    pub outbox: Arc<Outbox>,
    /// The protocol version agreed with it.
    version: u16,
    /// Our end of its connection.
    pub local: Address,
    pub role: Role,
    pub principal: Principal,
    /// Its address, for the audit trail.
    pub from: Arc<str>,
    /// Dropping this closes its connection.
    _hang_up: oneshot::Sender<()>,
    /// A store's long poll for its policy, and when that ends.
    pub awaits_policy: Option<(RequestId, AskPolicy, Instant)>,
    /// The incarnation whose seed it has shown.
    pub engine: Option<Incarnation>,
    /// As its last link report had it. Every client that is in use sends those.
    pub host: Option<HostId>,
    pub predictor: Predictor,
    pub open: usize,
    pub stores: Vec<StoreId>,
}

impl Caller {
    pub fn new(NewCaller { outbox, local, from, greeted, hang_up }: NewCaller) -> Self {
        Self {
            outbox,
            version: greeted.version,
            local,
            role: greeted.role,
            principal: greeted.caller,
            from: from.to_string().into(),
            _hang_up: hang_up,
            awaits_policy: None,
            engine: None,
            host: None,
            predictor: Predictor::default(),
            open: 0,
            stores: Vec::new(),
        }
    }

    /// The prefix of its credential, if it has one and that allows `request`. Only a serving leader
    /// can tell.
    pub fn authorize(
        &self,
        request: &Request,
        node: &mut Node,
        now: Now,
    ) -> Result<Option<Arc<str>>, Response> {
        let Some(id) = self.principal.credential() else { return Ok(None) };
        if !node.is_serving() {
            return Err(Response::View(node.view()));
        }
        let state = node.state().expect("a serving leader has a state");
        let prefix = state.authorize(id, request, now).map_err(|denial| {
            audit::denial(Actor::Proved(self.principal), &self.from, denial.action, &denial.reason);
            Response::Refused(denial.refusal(id))
        })?;
        // It may only have reconnected since it showed its seed, and then begins again.
        if request.offer().is_some_and(|join| self.engine != Some(join.incarnation)) {
            let text = "a store with a credential must first show that its incarnation is its own";
            return Err(Response::Refused(Refusal::Busy(text.into())));
        }
        Ok(Some(prefix))
    }

    pub fn send(&self, call: u64, response: Response) -> io::Result<()> {
        self.outbox.push(self.version, &Reply { id: call, response })
    }
}

pub(super) async fn serve(
    stream: Stream<TcpStream>,
    from: SocketAddr,
    id: CallerId,
    greeted: Greeted,
    shared: &Shared,
) -> io::Result<()> {
    let (outbox, local) = (Arc::new(Outbox::default()), stream.socket.local_addr()?);
    let local = SocketAddr::new(IpAddr::to_canonical(&local.ip()), local.port()).into();
    let (hang_up, hung_up) = oneshot::channel();
    let caller = NewCaller { outbox: outbox.clone(), local, from, greeted, hang_up };
    shared.caller_event(CallerEvent::Connected(id, caller.into()));
    let (reader, writer) = tokio::io::split(stream);
    let read = async {
        let mut inbound = Inbound::new(reader, &shared.caller_budget);
        let mut frames = VecDeque::new();
        loop {
            if frames.is_empty() {
                inbound.receive(&mut frames).await?;
            }
            outbox.drained_to(MAX_UNREAD_BYTES).await;
            let (rest, served) = oneshot::channel();
            shared.caller_event(CallerEvent::Calls(Batch { caller: id, frames, rest }));
            frames = served.await.map_err(|_| io::Error::other("it sent what is not a call"))?;
        }
    };
    let ended = tokio::select! {
        biased;
        ended = outbox.write_loop(writer) => ended,
        ended = read => ended,
        _ = hung_up => Ok(()),
    };
    shared.caller_event(CallerEvent::Closed(id));
    ended
}
