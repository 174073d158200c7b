//! Serving the requests of all clients and stores.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use hashbrown::HashMap;
use kvmesh_protocol::limits::check_name;
use kvmesh_protocol::wire::audit::{self, Actor};
use kvmesh_protocol::wire::credential::Principal;
use kvmesh_protocol::wire::handshake::Role;
use kvmesh_protocol::wire::keyring::incarnation_of;
use kvmesh_protocol::wire::{Address, admission, codec};
use kvmesh_protocol::{AskPolicy, Call, Refusal, Request, Response, StoreId};

use super::answer_size::{heap_bytes, may_have_large_answer};
use super::busy_poll::BusyPoll;
use super::caller::{Caller, MAX_UNREAD_BYTES};
use super::mailbox::{Batch, CallerEvent, CallerId, Shared};
use super::policy::Policy;
use super::{acts, probe};
use crate::config::{MasterConfig, is_dialable};
use crate::metrics::{self, Timings};
use crate::raft::{Node, RequestId};
use crate::state::{HostId, Origin};

/// Every valid request is shorter. A longer one is refused undecoded, to bound memory.
const MAX_REQUEST_BYTES: usize = 16 << 20;
/// The same for a join, which is kept for as long as its store is being probed.
const MAX_OFFER_BYTES: usize = 512 << 10;
const MAX_OPEN_PER_CALLER: usize = 16_384;
const MAX_OPEN: usize = 1 << 20;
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
/// How often callers are checked for a withdrawn token or an expired credential.
const REVIEW_EVERY: Duration = Duration::from_millis(500);

struct OpenRequest {
    caller: CallerId,
    call: u64,
    /// The index of its latency histogram, and when serving it began.
    timed: Option<(usize, Instant)>,
    /// The memory that its answer takes while it waits for the other masters.
    answer_bytes: usize,
    /// The prefix of the caller's credential, to which the answer is cut down.
    prefix: Option<Arc<str>>,
    /// For an administrative act: who asked, from where, and for what.
    act: Option<Box<(Principal, Arc<str>, String)>>,
}

pub(super) struct Callers {
    shared: Arc<Shared>,
    timings: Timings,
    policy: Policy,
    review_at: Instant,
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

impl Callers {
    pub fn new(shared: Arc<Shared>, timings: Timings, config: &MasterConfig) -> Self {
        let (connected, open, waiting, polling) = Default::default();
        let busy_poll = config.busy_poll.then(BusyPoll::default);
        Self {
            policy: Policy::new(shared.greeter.clone(), config.forbidden_transports.clone()),
            review_at: Instant::now(),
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
            CallerEvent::Connected(id, caller) => {
                _ = self.connected.insert(id, Caller::new(*caller))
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
        let prefix = match caller.authorize(&request, node, now) {
            Ok(prefix) => prefix,
            Err(mut response) => {
                name_own_address(&mut response, &caller.local);
                return caller.send(call, response).ok();
            }
        };
        let act = acts::describe(&request).filter(|_| node.is_serving());
        let act = act.map(|action| Box::new((caller.principal, caller.from.clone(), action)));
        caller.open += 1;
        if let Request::Links(report) = &*request {
            caller.host = Some(HostId::of(&report.host));
        }
        let origin = Origin { host: caller.host, prefix: prefix.clone() };
        caller.predictor.note_request(self.shared.started + now.monotonic);
        self.last_request_id += 1;
        let request_id = self.last_request_id;
        let timed = metrics::operation(&request)
            .map(|operation| (operation, self.shared.started + now.monotonic));
        self.open.insert(
            request_id,
            OpenRequest { caller: id, call, timed, answer_bytes: 0, prefix, act },
        );
        match &*request {
            Request::Join(_) | Request::Return(_) if node.is_serving() => {
                self.probe(request_id, request)
            }
            Request::Poll(poll) if node.cluster() == Some(poll.member.cluster) => {
                self.note_poll(id, poll.member.store);
                node.request(request_id, &request, now);
            }
            Request::Policy(ask) if node.is_serving() => self.await_policy(id, request_id, ask),
            Request::SetCredential(_) if self.shared.greeter.trust.token.is_none() => {
                let text = "this cluster has no token, so it admits anyone without a credential; \
                            give the masters and stores KVMESH_TOKEN or --token-file first";
                self.reply(request_id, Response::Refused(Refusal::Invalid(text.into())));
            }
            _ => {
                node.request_from(origin, request_id, &request, now);
                self.count_answer(id, request_id, node);
            }
        }
        Some(())
    }

    /// Follows changes to the credentials and the tokens: hangs up on callers who are no longer
    /// admitted, and tells the stores.
    pub fn review(&mut self, node: &mut Node) {
        let has_changed = node.state().is_some_and(|state| self.policy.follow(state.credentials()));
        let now = Instant::now();
        if !has_changed && now < self.review_at {
            return;
        }
        self.review_at = now + REVIEW_EVERY;
        self.policy.reread_tokens();
        for id in self.connected.keys().copied().collect::<Vec<_>>() {
            let Caller { principal, from, .. } = &self.connected[&id];
            let Some(reason) = self.policy.lapse(*principal) else {
                self.answer_policy(id, now);
                continue;
            };
            // In a rotation every caller comes back at once with the new token, which is no denial.
            if principal.credential().is_some() {
                audit::denial(Actor::Proved(*principal), from, "stay connected", &reason);
            }
            // For the same reason its stores become suspect only if they then stay silent.
            self.on_closed(id);
        }
    }

    fn await_policy(&mut self, id: CallerId, request_id: RequestId, ask: &AskPolicy) {
        let (caller, now) =
            (self.connected.get_mut(&id).expect("it has just called"), Instant::now());
        caller.engine = Some(incarnation_of(&ask.seed));
        let waiting = (request_id, ask.clone(), now + AskPolicy::LONGEST_WAIT - 2 * REVIEW_EVERY);
        if let Some((superseded, ..)) = caller.awaits_policy.replace(waiting) {
            self.reply(superseded, Response::Done);
        }
        self.answer_policy(id, now);
    }

    /// Answers a store's long poll, if its policy is out of date or its time is up.
    fn answer_policy(&mut self, id: CallerId, now: Instant) {
        let Some(caller) = self.connected.get_mut(&id) else { return };
        let store = caller.principal;
        let is_current = |ask: &AskPolicy| ask.known == Some(self.policy.digest_for(store));
        let due = caller.awaits_policy.take_if(|(_, ask, until)| !is_current(ask) || *until <= now);
        let Some((request_id, ask, _)) = due else { return };
        let response = match is_current(&ask) {
            true => Response::Done,
            false => Response::Policy(self.policy.for_store(store, &ask).into()),
        };
        self.reply(request_id, response);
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
        if let Some((principal, from, action)) = open.act.as_deref() {
            audit::act(*principal, from, action, &acts::outcome(&response));
        }
        open.prefix.iter().for_each(|prefix| response.restrict_to(prefix));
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
        let Some(Caller { mut stores, awaits_policy, .. }) = self.connected.remove(&id) else {
            return Vec::new();
        };
        awaits_policy
            .into_iter()
            .for_each(|(request_id, ..)| self.reply(request_id, Response::Done));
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
    let call: Call = codec::decode(frame).map_err(|error| {
        format!("the master cannot read this request ({error}); upgrade it if the caller is newer")
    })?;
    match &*call.request {
        Request::Policy(AskPolicy { team: Some(team), .. }) => {
            check_name("prefix", team).map_err(|it| it.to_string())?
        }
        request if request.offer().is_some() && frame.len() > MAX_OFFER_BYTES => {
            return Err("a store's offer exceeds the limit of 512 KiB; give it fewer labels".into());
        }
        _ => {}
    }
    Ok(call)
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
