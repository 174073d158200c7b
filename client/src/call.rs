//! One call in progress: its deadline, and its requests to the leader.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_protocol::limits::{self, MAX_KEYS_PER_CALL, MAX_PIECES_PER_CALL};
use kvmesh_protocol::link::{Answer, Asked, Conversation, LinkError};
use kvmesh_protocol::{Keys, Refusal, Request, Response, WriteId};
use parking_lot::Mutex;

use crate::session::Session;
use crate::writer::Ticket;
use crate::{Client, Error, Result};

/// How often a waiting call looks whether it was cancelled.
const CANCEL_CHECK: Duration = Duration::from_millis(20);
const SHORTEST_PAUSE: Duration = Duration::from_micros(250);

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
    pub client: &'a Client,
    pub session: &'a Session,
    pub started: Instant,
    pub deadline: Instant,
    conversation: Mutex<Conversation<'a>>,
}

/// A request on its way.
pub(crate) struct Sent {
    request: Arc<Request>,
    asked: Asked,
}

/// Paces the rounds of a batch, each of which tries what is still unfinished.
pub(crate) struct Rounds {
    fruitless: u32,
    unfinished: usize,
}

impl Rounds {
    pub fn new() -> Self {
        Self { fruitless: 0, unfinished: usize::MAX }
    }

    /// Whether another round is needed. If the last achieved nothing, this first waits.
    pub fn go_on(&mut self, call: &Call, unfinished: usize) -> Result<bool> {
        if unfinished == 0 {
            return Ok(false);
        }
        self.fruitless = if unfinished < self.unfinished { 0 } else { self.fruitless + 1 };
        self.unfinished = unfinished;
        call.pause(self.fruitless).map(|()| true)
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
    pub fn begin(client: &'a Client, keys: usize, pieces: usize) -> Result<Self> {
        client.session.check_open()?;
        limits::check_count("keys", keys, MAX_KEYS_PER_CALL)?;
        limits::check_count("pieces", pieces, MAX_PIECES_PER_CALL)?;
        limits::check_name("namespace", &client.namespace)?;
        let started = Instant::now();
        let (session, deadline) = (&*client.session, started + client.timeout);
        let conversation = Mutex::new(session.link.converse(deadline));
        Ok(Self { client, session, started, deadline, conversation })
    }

    pub fn namespace(&self) -> String {
        self.client.namespace.to_string()
    }

    fn check_wanted(&self) -> Result<()> {
        if self.session.is_closed() {
            return Err(Error::CLOSED);
        }
        match &self.client.cancel {
            Some(cancel) if cancel.is_cancelled() => Err(Error::CANCELLED),
            _ => Ok(()),
        }
    }

    /// Fails once the call is to stop, for whatever reason.
    pub fn check(&self) -> Result<()> {
        self.check_wanted()?;
        if Instant::now() < self.deadline { Ok(()) } else { Err(Error::TIMED_OUT) }
    }

    /// Waits before another attempt: the longer, the more attempts in a row have achieved nothing.
    fn pause(&self, fruitless: u32) -> Result<()> {
        if fruitless > 0 {
            let pause = (SHORTEST_PAUSE * (1 << (fruitless - 1).min(10))).min(CANCEL_CHECK);
            std::thread::sleep(pause.min(self.deadline.saturating_duration_since(Instant::now())));
        }
        self.check()
    }

    pub fn send(&self, request: impl Into<Arc<Request>>) -> Sent {
        let request = request.into();
        Sent { asked: self.conversation.lock().send(request.clone()), request }
    }

    /// Every request is answered by its deadline.
    fn answer(&self, sent: &Sent) -> Result<Answer> {
        loop {
            if let Some(answer) = self.conversation.lock().answer(&sent.asked, CANCEL_CHECK) {
                return Ok(answer);
            }
            self.check_wanted()?;
        }
    }

    pub fn wait(&self, sent: Sent) -> Result<Response> {
        Ok(self.answer(&sent)??)
    }

    pub fn ask(&self, request: impl Into<Arc<Request>>) -> Result<Response> {
        self.check()?;
        self.wait(self.send(request))
    }

    /// Numbers a write, under a new epoch if none is open.
    pub fn ticket(&self) -> Result<Ticket> {
        let writer = &self.session.writer;
        let open = match writer.current() {
            Some(open) => open,
            None => writer.adopt(payload!(self.ask(Request::OpenEpoch)?, Epoch)?),
        };
        Ok(open.ticket())
    }

    /// Waits for the answer to a write. There is none if its epoch has ended: make it again.
    pub fn wait_for_write(
        &self,
        ticket: &Ticket,
        mut sent: Sent,
        repeat: Repeat,
    ) -> Result<Option<Response>> {
        let mut refusals = 0;
        loop {
            match self.answer(&sent)? {
                Err(LinkError::Refused(busy @ Refusal::Busy(_))) => {
                    refusals += 1;
                    self.pause(refusals).map_err(|stopped| stopped.or_cause(Some(busy.into())))?;
                    sent = self.send(sent.request);
                }
                Err(ended @ (LinkError::Refused(Refusal::EpochEnded) | LinkError::Forgotten)) => {
                    ticket.end_epoch();
                    let unsafe_to_repeat =
                        ended == LinkError::Forgotten && repeat == Repeat::Harmful;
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
            let ticket = self.ticket()?;
            let sent = self.send(request(ticket.id()));
            if let Some(response) = self.wait_for_write(&ticket, sent, Repeat::Harmful)? {
                return Ok(response);
            }
        }
    }
}

/// Makes a call that has one result for each key. `ask` answers for the valid keys, a request's
/// worth at a time.
pub(crate) fn for_each_key<T: Clone>(
    client: &Client,
    keys: &[impl AsRef<str>],
    ask: impl Fn(&Call, Keys) -> Result<Vec<Result<T>>>,
) -> Vec<Result<T>> {
    let call = match Call::begin(client, keys.len(), 0) {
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
