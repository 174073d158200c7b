//! The state machine behind a `MasterClient`. It touches no socket and reads no clock.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_protocol::{AskPolicy, Call, Poll, Refusal, Reply, Request, Response, View, Watch};
use kvmesh_wire::{codec, frame};

use crate::error::{Answer, RpcError};
use crate::failure_detector::{FailureDetector, OVERDUE_AFTER, Step};

/// The id of the [`Request::View`] that serves as a ping, and as the first call on a connection.
pub(crate) const PING_ID: RequestId = 0;
const MAX_OPEN_CALLS: usize = 16_384;
/// The least time between two ticks, which bounds their cost when many calls are open.
const TICK: Duration = Duration::from_millis(20);
/// A master remembers an ended epoch's answers for the writer timeout, which is at least this.
const ANSWERS_KEPT_FOR: Duration = Duration::from_secs(1);
/// The send buffer shrinks to this when it is empty.
const KEPT_BYTES: usize = 256 << 10;

pub(crate) type RequestId = u64;
pub(crate) type Callback = Box<dyn FnOnce(Answer) + Send>;

struct OpenCall {
    request: Arc<Request>,
    deadline: Instant,
    /// If it is still unanswered then, the leader is pinged.
    overdue_at: Instant,
    done: Callback,
    first_sent_at: Option<Instant>,
    resent: bool,
}

/// The state of the connection to the current leader.
struct Leader {
    version: u16,
    detector: FailureDetector,
    /// Encoded calls, of which the first `sent_bytes` have been written to the socket.
    outgoing: Vec<u8>,
    sent_bytes: usize,
    /// For each call in `outgoing`, how many of its bytes the socket has yet to take.
    backlog: VecDeque<usize>,
}

#[derive(Default)]
pub(crate) struct Calls {
    /// By id, so that a new leader gets them in the order in which they were made.
    open: BTreeMap<RequestId, OpenCall>,
    last_id: RequestId,
    leader: Option<Leader>,
    next_tick: Option<Instant>,
    /// Output: the calls that have ended, whose callbacks are yet to run.
    pub finished: Vec<(Callback, Answer)>,
    /// Output: the latest view of the group that arrived on the connection.
    pub view: Option<View>,
}

impl Calls {
    /// Opens a call, and queues it if there is a leader. It ends by `deadline` at the latest.
    pub fn open(
        &mut self,
        request: Arc<Request>,
        deadline: Instant,
        done: Callback,
        now: Instant,
    ) -> RequestId {
        self.last_id += 1;
        if self.open.len() >= MAX_OPEN_CALLS {
            let reason =
                format!("{MAX_OPEN_CALLS} calls are waiting for the master; make fewer at once");
            self.finished.push((done, Err(Refusal::Busy(reason).into())));
            return self.last_id;
        }
        let usual_wait = long_poll_wait(&request).unwrap_or(OVERDUE_AFTER);
        // A call that times out sooner than that must still trigger a ping.
        let overdue_at = deadline.min(now + usual_wait);
        let call =
            OpenCall { request, deadline, overdue_at, done, first_sent_at: None, resent: false };
        self.open.insert(self.last_id, call);
        self.tick_by(overdue_at, now);
        self.transmit(self.last_id, now);
        self.last_id
    }

    pub fn is_open(&self, id: RequestId) -> bool {
        self.open.contains_key(&id)
    }

    pub fn open_count(&self) -> usize {
        self.open.len()
    }

    /// Whether any call or ping is unanswered.
    pub fn awaits_reply(&self) -> bool {
        !self.open.is_empty() || self.detector().is_some_and(FailureDetector::awaits_ping)
    }

    /// The current connection's failure detector, if there is a connection.
    pub fn detector(&self) -> Option<&FailureDetector> {
        self.leader.as_ref().map(|leader| &leader.detector)
    }

    /// Starts on a new connection, in protocol `version`, and queues every open call again.
    pub fn connect(&mut self, version: u16, now: Instant) {
        let (detector, (outgoing, backlog)) = (FailureDetector::new(now), Default::default());
        self.leader = Some(Leader { version, detector, outgoing, sent_bytes: 0, backlog });
        self.view = None;
        self.tick_by(now, now);
        for id in self.open.keys().copied().collect::<Vec<_>>() {
            self.transmit(id, now);
        }
    }

    /// Forgets the connection. Open calls wait for the next one.
    pub fn disconnect(&mut self) {
        self.leader = None;
    }

    fn transmit(&mut self, id: RequestId, now: Instant) {
        let Some(leader) = &mut self.leader else { return };
        let request = match self.open.get_mut(&id) {
            Some(call) => {
                call.resent = call.first_sent_at.is_some();
                call.first_sent_at.get_or_insert(now);
                call.request.clone()
            }
            None => Arc::new(Request::View),
        };
        if leader.backlog.len() >= 2 * MAX_OPEN_CALLS {
            // Calls that timed out stay queued, so a leader that reads too slowly would fill memory.
            return self.disconnect();
        }
        let start = leader.outgoing.len();
        match frame::append_for(leader.version, &Call { id, request }, &mut leader.outgoing) {
            Ok(()) => leader.backlog.push_back(leader.outgoing.len() - start),
            Err(error) => self.finish(id, Err(Refusal::Invalid(error.to_string()).into())),
        }
    }

    /// The bytes that are waiting to be written to the socket.
    pub fn unsent(&self) -> &[u8] {
        self.leader.as_ref().map_or(&[], |leader| &leader.outgoing[leader.sent_bytes..])
    }

    /// Notes that the socket took the first `bytes` of [`Self::unsent`].
    pub fn note_sent(&mut self, mut bytes: usize) {
        let Some(leader) = &mut self.leader else { return };
        leader.sent_bytes += bytes;
        while let Some(whole) = leader.backlog.pop_front_if(|left| *left <= bytes) {
            bytes -= whole;
        }
        leader.backlog.iter_mut().take(1).for_each(|left| *left -= bytes);
        if 2 * leader.sent_bytes >= leader.outgoing.len() {
            leader.outgoing.drain(..std::mem::take(&mut leader.sent_bytes));
            leader.outgoing.shrink_to(KEPT_BYTES);
        }
    }

    /// Takes in one frame from the leader. Frames that follow a disconnection are ignored, because
    /// that master may have been deposed.
    pub fn receive(&mut self, frame: &[u8], now: Instant) {
        let Some(leader) = &mut self.leader else { return };
        let (id, response) = match (codec::decode(frame), codec::leading_number(frame)) {
            (Ok(Reply { id, response }), _) => (id, Ok(response)),
            (Err(error), Some(id)) if self.open.contains_key(&id) => (id, Err(error)),
            (Err(_), _) => return self.disconnect(),
        };
        let call = self.open.get(&id);
        let waited = |call: &OpenCall| Some(now - call.first_sent_at?);
        // A long poll waits on purpose, and a resent call has waited for an earlier leader.
        let timed = call.filter(|call| !call.resent && long_poll_wait(&call.request).is_none());
        leader.detector.note_answer(now, timed.and_then(waited).unwrap_or_default());
        let may_be_forgotten =
            call.filter(|call| call.resent).and_then(waited) >= Some(ANSWERS_KEPT_FOR);
        match response {
            Ok(Response::View(view)) => {
                // As the answer to anything but a ping, a view means "ask the leader".
                if id != PING_ID || !view.serving {
                    self.disconnect();
                }
                self.view = Some(view);
            }
            Ok(Response::Refused(Refusal::EpochEnded)) if may_be_forgotten => {
                self.finish(id, Err(RpcError::Forgotten));
            }
            Ok(Response::Refused(refusal)) => self.finish(id, Err(refusal.into())),
            Ok(response) => self.finish(id, Ok(response)),
            Err(error) => self.finish(id, Err(RpcError::Unreadable(error.to_string()))),
        }
    }

    fn finish(&mut self, id: RequestId, answer: Answer) {
        self.finished.extend(self.open.remove(&id).map(|call| (call.done, answer)));
    }

    pub fn fail_all(&mut self, error: &RpcError) {
        let calls = std::mem::take(&mut self.open).into_values();
        self.finished.extend(calls.map(|call| (call.done, Err(error.clone()))));
    }

    /// When [`Self::tick`] next has work. Ticks are not periodic, because a cluster has thousands
    /// of idle connections.
    pub fn next_tick(&self) -> Option<Instant> {
        self.next_tick
    }

    fn tick_by(&mut self, due: Instant, now: Instant) {
        let due = due.max(now + TICK);
        self.next_tick = Some(self.next_tick.map_or(due, |planned| planned.min(due)));
    }

    /// Fails the calls that are past their deadline, and pings a silent leader. Returns whether a
    /// ping has gone unanswered, so that it is time to search for another leader.
    pub fn tick(&mut self, now: Instant, why_unanswered: impl Fn() -> RpcError) -> bool {
        if self.next_tick.take_if(|due| *due <= now).is_none() {
            return false;
        }
        let overdue_at = self.open.values().map(|call| call.overdue_at).min();
        for (_, call) in self.open.extract_if(.., |_, call| call.deadline <= now) {
            let error = if self.leader.is_some() { RpcError::TimedOut } else { why_unanswered() };
            self.finished.push((call.done, Err(error)));
        }
        if let Some(deadline) = self.open.values().map(|call| call.deadline).min() {
            self.tick_by(deadline, now);
        }
        let Some(Leader { detector, .. }) = &mut self.leader else { return false };
        let (due, should_search) = match detector.next(overdue_at) {
            (_, due) if due > now => (due, false),
            (Step::Ping, _) => {
                detector.note_ping(now);
                let (_, due) = detector.next(overdue_at);
                self.transmit(PING_ID, now);
                (due, false)
            }
            (Step::Search, _) => (now + OVERDUE_AFTER, true),
        };
        self.tick_by(due, now);
        should_search
    }
}

/// How long the leader may keep a request unanswered on purpose.
fn long_poll_wait(request: &Request) -> Option<Duration> {
    match request {
        Request::Poll(poll) if poll.reports.is_empty() => Some(Poll::LONGEST_WAIT),
        Request::Watch(_) => Some(Watch::LONGEST_WAIT),
        Request::Policy(AskPolicy { known: Some(_), .. }) => Some(AskPolicy::LONGEST_WAIT),
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn connected(now: Instant) -> Calls {
        let mut calls = Calls::default();
        calls.connect(2, now);
        calls
    }

    fn open(calls: &mut Calls, now: Instant) -> RequestId {
        calls.open(Arc::new(Request::Status), now + 5 * SECOND, Box::new(drop), now)
    }

    /// Takes the queued calls, as a socket would, and returns their ids.
    fn sent(calls: &mut Calls) -> Vec<RequestId> {
        let (mut bytes, mut ids) = (calls.unsent(), Vec::new());
        while !bytes.is_empty() {
            ids.push(frame::read::<Call>(&mut bytes).unwrap().id);
        }
        calls.note_sent(calls.unsent().len());
        ids
    }

    fn reply(calls: &mut Calls, id: RequestId, response: Response, now: Instant) {
        calls.receive(&codec::encode(&Reply { id, response }), now);
    }

    fn answers(calls: &mut Calls) -> Vec<Answer> {
        calls.finished.drain(..).map(|(_, answer)| answer).collect()
    }

    #[test]
    fn a_new_leader_gets_the_unanswered_calls_in_order_and_the_old_one_is_ignored() {
        let now = Instant::now();
        let mut calls = connected(now);
        let ids = [(); 3].map(|()| open(&mut calls, now));
        assert_eq!(sent(&mut calls), ids);
        reply(&mut calls, ids[1], Response::Done, now);
        calls.disconnect();
        reply(&mut calls, ids[0], Response::Count(1), now);
        assert_eq!(answers(&mut calls), [Ok(Response::Done)]);
        calls.connect(1, now);
        assert_eq!(sent(&mut calls), [ids[0], ids[2]]);
    }

    #[test]
    fn a_silent_leader_is_pinged_then_searched_for_and_its_calls_time_out() {
        let start = Instant::now();
        let mut calls = connected(start);
        let id = open(&mut calls, start);
        let (mut ids, mut searched_after) = (Vec::new(), None);
        while calls.is_open(id) {
            let now = calls.next_tick().unwrap();
            if calls.tick(now, || RpcError::Closed) {
                searched_after.get_or_insert(now - start);
            }
            ids.extend(sent(&mut calls));
        }
        assert_eq!(ids, [id, PING_ID]);
        assert_eq!(searched_after, Some(2 * OVERDUE_AFTER));
        assert_eq!(answers(&mut calls), [Err(RpcError::TimedOut)]);
    }

    #[test]
    fn a_write_that_is_refused_long_after_its_first_sending_may_have_happened() {
        let (start, ended) = (Instant::now(), Refusal::EpochEnded);
        for (delay, error) in [(SECOND / 2, ended.clone().into()), (SECOND, RpcError::Forgotten)] {
            let mut calls = connected(start);
            let id = open(&mut calls, start);
            calls.connect(2, start + delay);
            reply(&mut calls, id, Response::Refused(ended.clone()), start + delay);
            assert_eq!(answers(&mut calls), [Err(error)]);
        }
    }

    #[test]
    fn a_leader_that_reads_only_a_trickle_is_dropped_before_the_queue_fills_memory() {
        let now = Instant::now();
        let mut calls = connected(now);
        for _ in 0..4 * MAX_OPEN_CALLS {
            open(&mut calls, now);
            calls.fail_all(&RpcError::TimedOut);
            calls.note_sent(1);
        }
        assert!(calls.detector().is_none());
    }

    #[test]
    fn an_answer_of_an_unknown_kind_fails_only_its_own_call() {
        let now = Instant::now();
        let mut calls = connected(now);
        let [first, second] = [(); 2].map(|()| open(&mut calls, now));
        calls.receive(&codec::encode(&(first, 200u32, "from a later release")), now);
        reply(&mut calls, second, Response::Done, now);
        let answers = answers(&mut calls);
        assert!(matches!(answers[..], [Err(RpcError::Unreadable(_)), Ok(_)]), "{answers:?}");
    }
}
