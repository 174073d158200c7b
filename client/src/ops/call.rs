//! One call in progress: its deadline, and its requests to the leader.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use kvmesh_protocol::limits::{self, MAX_KEYS_PER_CALL, MAX_PIECES_PER_CALL};
use kvmesh_protocol::{KeepEpoch, Keys, Refusal, Request, Response, Route, WriteId};
use kvmesh_rpc::{Answer, PendingCall, RpcError};
use kvmesh_transfer::codec::Codec;
use parking_lot::Mutex;

use crate::session::{Flow, Handle, OpenEpoch, Session, WriteSeq};
use crate::{Error, Result};

/// How often a waiting call checks whether it was cancelled.
pub(super) const CANCEL_CHECK: Duration = Duration::from_millis(20);
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);
const LONGEST_PAUSE: Duration = Duration::from_secs(1);
/// A batch stops copying a tenth of its time before its deadline, within these bounds, so that what
/// has arrived can still be confirmed or committed.
const TIME_TO_FINISH: (Duration, Duration) =
    (Duration::from_millis(25), Duration::from_millis(250));
/// `cudaStreamPerThread`. On a worker it would name that worker's stream, and not the caller's.
const PER_THREAD_STREAM: u64 = 2;

/// Takes the payload out of the response that a request must get.
macro_rules! payload {
    ($response:expr, $variant:ident) => {
        match $response {
            kvmesh_protocol::Response::$variant(payload) => Ok(payload),
            _ => Err($crate::Error::PROTOCOL),
        }
    };
}
pub(crate) use payload;

/// Checks that an answer has one item for each that was asked about.
pub(crate) fn one_each<T>(answers: Vec<T>, asked: usize) -> Result<Vec<T>> {
    if answers.len() == asked { Ok(answers) } else { Err(Error::PROTOCOL) }
}

pub(crate) struct Call<'a> {
    pub handle: &'a Handle,
    pub session: &'a Session,
    pub started: Instant,
    pub deadline: Instant,
    /// When copies stop.
    pub copy_deadline: Instant,
    /// The epoch of its writes, from the first on.
    epoch: Mutex<Option<Arc<OpenEpoch>>>,
}

/// A request on its way.
pub(crate) struct Sent<'a> {
    request: Arc<Request>,
    pending: PendingCall<'a>,
    /// Set if it came before anyone waited for it.
    answer: Option<Answer>,
}

impl Sent<'_> {
    /// Whether the leader answers in a moment, and does not refuse.
    pub fn is_promptly_accepted(&mut self) -> bool {
        self.answer = self.wait_briefly();
        matches!(self.answer, Some(Ok(_)))
    }

    fn wait_briefly(&mut self) -> Option<Answer> {
        self.answer.take().or_else(|| self.pending.wait(CANCEL_CHECK))
    }
}

/// Paces the rounds of a batch, each of which tries what is still unfinished.
pub(crate) struct Retries {
    stalled: u32,
    unfinished: usize,
}

impl Retries {
    pub fn new() -> Self {
        Self { stalled: 0, unfinished: usize::MAX }
    }

    /// Whether another round is needed. If the last one finished nothing, this backs off first.
    pub fn next_round(&mut self, call: &Call, unfinished: usize) -> Result<bool> {
        if unfinished == 0 {
            return Ok(false);
        }
        self.stalled = if unfinished < self.unfinished { 0 } else { self.stalled + 1 };
        self.unfinished = unfinished;
        call.pause(self.stalled)?;
        call.check_may_copy().map(|()| true)
    }
}

/// Whether a write may be made again although it may already have happened.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Repeat {
    Harmless,
    /// It could undo what another writer has done since.
    Harmful,
}

impl<'a> Call<'a> {
    pub fn begin(handle: &'a Handle, keys: usize, pieces: usize) -> Result<Self> {
        handle.session.check_open()?;
        limits::check_count("keys", keys, MAX_KEYS_PER_CALL)?;
        limits::check_count("pieces", pieces, MAX_PIECES_PER_CALL)?;
        limits::check_name("namespace", &handle.namespace)?;
        let started = Instant::now();
        let (session, deadline) = (&*handle.session, started + handle.timeout);
        let mut copy_deadline = deadline;
        if keys > 1 {
            let (timeout, (least, most)) = (handle.timeout, TIME_TO_FINISH);
            copy_deadline -= (timeout / 10).clamp(least, most).min(timeout / 4);
        }
        if keys > 0 && !session.links.is_in_use.load(Ordering::Relaxed) {
            session.links.is_in_use.store(true, Ordering::Relaxed);
        }
        Ok(Self { handle, session, started, deadline, copy_deadline, epoch: Mutex::default() })
    }

    pub fn namespace(&self) -> String {
        self.handle.namespace.to_string()
    }

    pub fn codec(&self) -> Codec<'a> {
        let Handle { stream, cancel, .. } = self.handle;
        self.session.engine.codec(*stream, self.copy_deadline, cancel.as_ref())
    }

    /// Whether these stores were last reached through mappings, and not over a network.
    pub fn are_mapped(&self, routes: &[Route], flow: Flow) -> bool {
        let health = self.session.links.health.lock();
        routes.iter().all(|route| health.is_mapped(route.store, flow))
    }

    /// Whether other threads may copy for it.
    pub fn may_use_threads(&self) -> bool {
        self.handle.stream != PER_THREAD_STREAM
    }

    /// Calls `work` on up to this many `threads` at once.
    pub fn run_parallel(&self, threads: usize, work: &(dyn Fn() + Sync)) {
        let threads = if self.may_use_threads() { threads } else { 1 };
        self.session.engine.run_parallel(threads, work, self.handle.cancel.as_ref());
    }

    fn check_not_cancelled(&self) -> Result<()> {
        if self.session.is_closed() {
            return Err(Error::CLOSED);
        }
        match &self.handle.cancel {
            Some(cancel) if cancel.is_cancelled() => Err(Error::CANCELLED),
            _ => Ok(()),
        }
    }

    /// Fails if the client is closed, or the call is cancelled or past its deadline.
    pub fn check(&self) -> Result<()> {
        self.check_not_cancelled()?;
        if Instant::now() < self.deadline { Ok(()) } else { Err(Error::TIMED_OUT) }
    }

    /// Like [`Self::check`], but with the time at which copies stop.
    pub fn check_may_copy(&self) -> Result<()> {
        self.check_not_cancelled()?;
        if Instant::now() < self.copy_deadline { Ok(()) } else { Err(Error::TIMED_OUT) }
    }

    /// Backs off exponentially, by the number of attempts in a row that have `stalled`. A long pause
    /// is at most an eighth of the call's time so far, and half of what it has left.
    pub fn pause(&self, stalled: u32) -> Result<()> {
        if stalled > 0 {
            let now = Instant::now();
            let left = self.deadline.saturating_duration_since(now);
            let longest =
                ((now - self.started) / 8).min(left / 2).clamp(CANCEL_CHECK, LONGEST_PAUSE);
            let end = now + (SHORTEST_PAUSE * (1 << (stalled - 1).min(12))).min(longest).min(left);
            while let Some(rest) = end.checked_duration_since(Instant::now()) {
                std::thread::sleep(rest.min(CANCEL_CHECK));
                self.check_not_cancelled()?;
            }
        }
        self.check()
    }

    pub fn send(&self, request: impl Into<Arc<Request>>) -> Sent<'a> {
        let request = request.into();
        let pending = self.session.master.begin(request.clone(), self.deadline);
        Sent { request, pending, answer: None }
    }

    /// Blocks until the answer comes, which is by the deadline, or the call is cancelled.
    fn answer(&self, sent: &mut Sent) -> Result<Answer> {
        loop {
            if let Some(answer) = sent.wait_briefly() {
                return Ok(answer);
            }
            self.check_not_cancelled()?;
        }
    }

    pub fn wait(&self, mut sent: Sent) -> Result<Response> {
        Ok(self.answer(&mut sent)??)
    }

    pub fn ask(&self, request: impl Into<Arc<Request>>) -> Result<Response> {
        self.check()?;
        self.wait(self.send(request))
    }

    /// Numbers a write, under this call's own epoch.
    pub fn next_seq(&self) -> Result<WriteSeq> {
        let (pool, mut own) = (&self.session.epochs, self.epoch.lock());
        loop {
            if let Some(open) = own.clone().filter(|open| !open.has_ended()) {
                return Ok(open.next_seq());
            }
            *own = pool.take();
            if own.is_none() {
                let epoch = payload!(self.ask(Request::OpenEpoch)?, Epoch)?;
                *own = pool.add(epoch);
                if own.is_none() {
                    let unused = Request::EndEpoch(KeepEpoch { epoch, settled_below: 0 });
                    self.session.master.send(unused, self.deadline, drop);
                }
            }
        }
    }

    /// Waits for the answer to a write, and sends it again while the leader is busy. `None` means
    /// that its epoch has ended, and that the caller should repeat it under a new one.
    pub fn wait_for_write(
        &self,
        seq: &WriteSeq,
        mut sent: Sent<'a>,
        repeat: Repeat,
    ) -> Result<Option<Response>> {
        let mut refusals = 0;
        loop {
            match self.answer(&mut sent)? {
                Err(RpcError::Refused(busy @ Refusal::Busy(_))) => {
                    refusals += 1;
                    self.pause(refusals).map_err(|stopped| stopped.or_cause(Some(busy.into())))?;
                    sent = self.send(sent.request);
                }
                Err(ended @ (RpcError::Refused(Refusal::EpochEnded) | RpcError::Forgotten)) => {
                    seq.end_epoch();
                    let unsafe_to_repeat =
                        ended == RpcError::Forgotten && repeat == Repeat::Harmful;
                    return if unsafe_to_repeat { Err(ended.into()) } else { Ok(None) };
                }
                answer => return Ok(Some(answer?)),
            }
        }
    }

    /// Makes a write that moves no bytes.
    pub fn write(&self, request: impl Fn(WriteId) -> Request) -> Result<Response> {
        loop {
            self.check()?;
            let seq = self.next_seq()?;
            let sent = self.send(request(seq.id()));
            if let Some(response) = self.wait_for_write(&seq, sent, Repeat::Harmful)? {
                return Ok(response);
            }
        }
    }
}

/// Makes a call that has one result for each key. `ask` answers for the valid keys, a request's
/// worth at a time.
pub(crate) fn for_each_key<T: Clone>(
    handle: &Handle,
    keys: &[impl AsRef<str>],
    ask: impl Fn(&Call, Keys) -> Result<Vec<Result<T>>>,
) -> Vec<Result<T>> {
    let call = match Call::begin(handle, keys.len(), 0) {
        Ok(call) => call,
        Err(error) => return vec![Err(error); keys.len()],
    };
    let mut results = Vec::with_capacity(keys.len());
    for chunk in keys.chunks(limits::MAX_KEYS_PER_REQUEST) {
        let keys = chunk.iter().map(AsRef::as_ref);
        let valid: Keys = keys.clone().filter(|key| limits::check_key(key).is_ok()).collect();
        let asked = valid.len();
        let answers = ask(&call, valid).and_then(|answers| one_each(answers, asked));
        let mut answers = answers.unwrap_or_else(|error| vec![Err(error); asked]).into_iter();
        results.extend(keys.map(|key| {
            limits::check_key(key)?;
            answers.next().expect("one answer for each valid key")
        }));
    }
    results
}
