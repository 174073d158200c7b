//! Clients and stores: their connections, and their open requests.

use std::collections::VecDeque;
use std::io;
use std::net::IpAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvmesh_protocol::wire::handshake::{Greeted, Role};
use kvmesh_protocol::wire::{Address, admission, codec};
use kvmesh_protocol::{Call, Refusal, Reply, Request, Response, StoreId};
use tokio::net::TcpStream;
use tokio::sync::oneshot;

use super::answer_size::{heap_bytes, may_have_large_answer};
use super::busy_poll::{BusyPoll, Predictor};
use super::framing::{Inbound, Outbox};
use super::mailbox::{Batch, CallerEvent, CallerId, Shared};
use super::probe;
use crate::config::is_dialable;
use crate::metrics::{self, Timings};
use crate::raft::{Node, RequestId};
use crate::state::HostId;

/// Every valid request is shorter. A longer one is refused undecoded, to bound memory.
const MAX_REQUEST_BYTES: usize = 16 << 20;
const MAX_OPEN_PER_CALLER: usize = 16_384;
const MAX_OPEN: usize = 1 << 20;
/// A caller is not served while more than this many bytes of its replies are unsent, whether they
/// wait for it to read or for the other masters.
const MAX_UNREAD_BYTES: usize = 1 << 20;
/// While more than this waits for the other masters in all, requests with large answers are refused.
const MAX_WAITING_BYTES: usize = 256 << 20;
/// The most calls of one connection that are served before the next connection's.
const CALLS_PER_TURN: usize = 64;
/// How long calls are served before heartbeats and answers get their turn.
const SERVING_SLICE: Duration = Duration::from_millis(2);
/// For further stores on one connection, only their silence shows that they have gone.
const MAX_STORES_PER_CALLER: usize = 1024;
const MAX_PROBES: u64 = 1024;
const DESCRIPTORS_PER_PROBE: u64 = 32;

struct Caller {
    outbox: Arc<Outbox>,
    /// The protocol version agreed with it.
    version: u16,
    /// Our end of its connection.
    local: Address,
    role: Role,
    /// As its last link report had it. Every client that is in use sends those.
    host: Option<HostId>,
    predictor: Predictor,
    open: usize,
    stores: Vec<StoreId>,
}

impl Caller {
    fn send(&self, call: u64, response: Response) -> io::Result<()> {
        self.outbox.push(self.version, &Reply { id: call, response })
    }
}

struct OpenRequest {
    caller: CallerId,
    call: u64,
    /// The index of its latency histogram, and when serving it began.
    timed: Option<(usize, Instant)>,
    /// The memory that its answer takes while it waits for the other masters.
    answer_bytes: usize,
}

pub(super) struct Callers {
    shared: Arc<Shared>,
    timings: Timings,
    connected: HashMap<CallerId, Caller>,
    open: HashMap<RequestId, OpenRequest>,
    /// The sum of their `answer_bytes`.
    waiting_bytes: usize,
    last_request_id: RequestId,
    /// At most one batch from each connection, in turn.
    waiting: VecDeque<Batch>,
    /// The connection that carried each store's latest poll.
    polling: HashMap<StoreId, CallerId>,
    probes: usize,
    /// `None` if busy-polling is switched off.
    busy_poll: Option<BusyPoll>,
}

pub(super) async fn serve(
    mut stream: TcpStream,
    id: CallerId,
    greeted: Greeted,
    shared: &Shared,
) -> io::Result<()> {
    let (outbox, local) = (Arc::new(Outbox::default()), stream.local_addr()?);
    let local = std::net::SocketAddr::new(IpAddr::to_canonical(&local.ip()), local.port());
    shared.caller_event(CallerEvent::Connected(id, outbox.clone(), local.into(), greeted));
    let (reader, writer) = stream.split();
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
    };
    shared.caller_event(CallerEvent::Closed(id));
    ended
}

impl Callers {
    pub fn new(shared: Arc<Shared>, timings: Timings, busy_poll: bool) -> Self {
        let (connected, open, waiting, polling) = Default::default();
        let busy_poll = busy_poll.then(BusyPoll::default);
        Self {
            shared,
            timings,
            connected,
            open,
            waiting_bytes: 0,
            last_request_id: 0,
            waiting,
            polling,
            probes: 0,
            busy_poll,
        }
    }

    /// Returns the stores whose connection has closed.
    pub fn handle(&mut self, event: CallerEvent, node: &mut Node) -> Vec<StoreId> {
        match event {
            CallerEvent::Connected(id, outbox, local, Greeted { role, version, .. }) => {
                let (host, predictor, stores) = Default::default();
                let caller =
                    Caller { outbox, version, local, role, host, predictor, open: 0, stores };
                self.connected.insert(id, caller);
            }
            CallerEvent::Calls(batch) => self.waiting.push_back(batch),
            CallerEvent::View(answer) => _ = answer.send(node.view()),
            CallerEvent::Closed(id) => return self.on_closed(id),
            CallerEvent::Probed(request_id, join, outcome) => {
                self.probes -= 1;
                match outcome {
                    Ok(()) => node.request(request_id, &join, self.shared.now()),
                    Err(refusal) => self.reply(request_id, Response::Refused(refusal)),
                }
            }
        }
        Vec::new()
    }

    /// Serves waiting calls for a while, and says whether any are left.
    pub fn serve_calls(&mut self, node: &mut Node) -> bool {
        let until = Instant::now() + SERVING_SLICE;
        'batches: while let Some(mut batch) = self.waiting.pop_front() {
            let Some(caller) = self.connected.get(&batch.caller) else { continue };
            let (outbox, mut is_late) = (caller.outbox.clone(), false);
            for _ in 0..CALLS_PER_TURN {
                let Some(frame) = batch.frames.pop_front() else { break };
                if self.serve_call(batch.caller, &frame, node).is_none() {
                    continue 'batches;
                }
                is_late = Instant::now() >= until;
                if is_late || outbox.queued_bytes() > MAX_UNREAD_BYTES {
                    break;
                }
            }
            if batch.frames.is_empty() || outbox.queued_bytes() > MAX_UNREAD_BYTES {
                _ = batch.rest.send(batch.frames);
            } else {
                self.waiting.push_back(batch);
            }
            if is_late {
                break;
            }
        }
        !self.waiting.is_empty()
    }

    /// Returns `None` for a frame that has no call id to refuse it under, which ends the connection.
    fn serve_call(&mut self, id: CallerId, frame: &[u8], node: &mut Node) -> Option<()> {
        let now = self.shared.now();
        let caller = self.connected.get_mut(&id)?;
        let refuse = |id, refusal| caller.send(id, Response::Refused(refusal)).ok();
        let Call { id: call, request } = match decode_call(frame) {
            Ok(call) => call,
            Err(reason) => return refuse(codec::leading_number(frame)?, Refusal::Invalid(reason)),
        };
        if caller.open >= MAX_OPEN_PER_CALLER
            || self.open.len() >= MAX_OPEN
            || (self.waiting_bytes > MAX_WAITING_BYTES && may_have_large_answer(&request))
        {
            return refuse(call, Refusal::Busy("too many requests are open; retry".into()));
        }
        caller.open += 1;
        if let Request::Links(report) = &*request {
            caller.host = Some(HostId::of(&report.host));
        }
        let host = caller.host;
        caller.predictor.note_request(self.shared.started + now.monotonic);
        self.last_request_id += 1;
        let request_id = self.last_request_id;
        let timed = metrics::operation(&request)
            .map(|operation| (operation, self.shared.started + now.monotonic));
        self.open.insert(request_id, OpenRequest { caller: id, call, timed, answer_bytes: 0 });
        match &*request {
            Request::Join(_) | Request::Return(_) if node.is_serving() => {
                self.probe(request_id, request)
            }
            Request::Poll(poll) if node.cluster() == Some(poll.member.cluster) => {
                self.note_poll(id, poll.member.store);
                node.request(request_id, &request, now);
            }
            _ => {
                node.request_from(host, request_id, &request, now);
                self.count_answer(id, request_id, node);
            }
        }
        Some(())
    }

    /// Charges a caller for the answer that was just decided, until that is sent.
    fn count_answer(&mut self, id: CallerId, request_id: RequestId, node: &mut Node) {
        if let Some(bytes @ 1..) = node.decided_answer(request_id).map(heap_bytes)
            && let Some(open) = self.open.get_mut(&request_id)
        {
            open.answer_bytes = bytes;
            self.waiting_bytes += bytes;
            self.connected[&id].outbox.promise(bytes);
        }
    }

    /// Lets a store join only if it answers at the address that it advertises.
    fn probe(&mut self, request_id: RequestId, request: Arc<Request>) {
        if self.probes >= admission::share(DESCRIPTORS_PER_PROBE, MAX_PROBES) {
            let busy = Refusal::Busy("too many stores are joining at once; retry".into());
            return self.reply(request_id, Response::Refused(busy));
        }
        self.probes += 1;
        let shared = self.shared.clone();
        actix::spawn(async move {
            let join = request.offer().expect("only a join is probed");
            let outcome = probe::joining_store(join, &shared).await.map_err(|cause| {
                Refusal::Invalid(format!(
                    "the master cannot reach this store at {}: {cause}; pass --advertise with an \
                     address that other hosts can connect to",
                    join.address
                ))
            });
            shared.caller_event(CallerEvent::Probed(request_id, request, outcome));
        });
    }

    pub fn reply(&mut self, request_id: RequestId, mut response: Response) {
        let Some(open) = self.open.remove(&request_id) else { return };
        self.waiting_bytes -= open.answer_bytes;
        let Some(caller) = self.connected.get_mut(&open.caller) else { return };
        caller.open -= 1;
        caller.outbox.redeem(open.answer_bytes);
        let now = Instant::now();
        if let Some(busy_poll) = &mut self.busy_poll
            && let Some(is_expected) = caller.predictor.note_reply(&response, now)
        {
            busy_poll.restart(is_expected, now);
        }
        if let Some((operation, began)) = open.timed {
            self.timings.by_operation[operation].observe((now - began).as_secs_f64());
        }
        name_own_address(&mut response, &caller.local);
        if let Err(error) = caller.send(open.call, response) {
            let refusal = Refusal::Invalid(format!("{error}; ask for fewer keys at once"));
            _ = caller.send(open.call, Response::Refused(refusal));
        }
    }

    pub fn reply_to_all(&mut self, response: &Response) {
        for request_id in self.open.keys().copied().collect::<Vec<_>>() {
            self.reply(request_id, response.clone());
        }
    }

    fn on_closed(&mut self, id: CallerId) -> Vec<StoreId> {
        let mut stores = self.connected.remove(&id).map(|caller| caller.stores).unwrap_or_default();
        stores.retain(|store| {
            self.polling.get(store) == Some(&id) && self.polling.remove(store).is_some()
        });
        stores
    }

    /// Whether a request is expected so soon that the thread should not sleep.
    pub fn busy_polls(&mut self) -> bool {
        self.busy_poll.as_mut().is_some_and(BusyPoll::continues)
    }

    /// How many are connected, and how many of their requests are open.
    pub fn counts(&self) -> (usize, usize) {
        let callers = self.connected.values().filter(|caller| caller.role == Role::Client);
        (callers.count(), self.open.len())
    }

    fn note_poll(&mut self, id: CallerId, store: StoreId) {
        if self.polling.get(&store) != Some(&id)
            && let Some(caller) = self.connected.get_mut(&id)
            && caller.stores.len() < MAX_STORES_PER_CALLER
        {
            caller.stores.push(store);
            self.polling.insert(store, id);
        }
    }
}

/// Replaces a wildcard address, on which a lone master may listen, by the one that the caller used.
fn name_own_address(response: &mut Response, called: &Address) {
    let own = match response {
        Response::View(view) => view.members.first_mut().map(|it| &mut it.address),
        Response::Status(status) => status.masters.first_mut().map(|it| &mut it.address),
        _ => None,
    };
    if let Some(address) = own.filter(|address| !is_dialable(address)) {
        *address = called.clone();
    }
}

fn decode_call(frame: &[u8]) -> Result<Call, String> {
    if frame.len() > MAX_REQUEST_BYTES {
        let bytes = frame.len();
        return Err(format!("a request of {bytes} bytes exceeds the limit of 16 MiB; split it"));
    }
    codec::decode(frame).map_err(|error| {
        format!("the master cannot read this request ({error}); upgrade it if the caller is newer")
    })
}

#[cfg(test)]
mod tests {
    use kvmesh_protocol::{Member, View};

    use super::*;

    #[test]
    fn a_master_on_every_address_names_the_one_that_was_called() {
        let view = |address: &str| {
            let members = vec![Member { id: 1, address: address.parse().unwrap() }];
            let (cluster, leader) = (None, Some(1));
            Response::View(View { id: 1, cluster, term: 2, serving: true, leader, members })
        };
        for (own, told) in [("0.0.0.0:9", "called:9"), ("[::]:9", "called:9"), ("own:9", "own:9")] {
            let mut response = view(own);
            name_own_address(&mut response, &"called:9".parse().unwrap());
            assert_eq!(response, view(told));
        }
    }
}
