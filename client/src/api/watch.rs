//! Following the catalog's changes.

use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use kvmesh_protocol::limits;
use kvmesh_protocol::{self as protocol, Changes, Refusal, Request};
use kvmesh_rpc::{Answer, RpcError};

use crate::ops::call::{Call, payload};
use crate::session::Handle;
use crate::{Error, ErrorKind, Event, Result};

/// How often a waiting watch checks whether it was cancelled.
const CANCEL_CHECK: Duration = Duration::from_millis(20);

/// What a [`Watch`] follows. The default is every change to the client's namespace from now on.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct WatchOptions {
    /// Only the replicas in this host's stores.
    pub host: Option<String>,
    /// Every namespace, in place of the client's.
    pub all_namespaces: bool,
    /// Report what is already stored too, and again after each [`Event::Lagged`].
    pub existing: bool,
}

impl WatchOptions {
    /// Sets [`WatchOptions::host`].
    pub fn host(self, host: &str) -> Self {
        Self { host: Some(host.to_owned()), ..self }
    }

    /// Sets [`WatchOptions::all_namespaces`].
    pub fn all_namespaces(self) -> Self {
        Self { all_namespaces: true, ..self }
    }

    /// Sets [`WatchOptions::existing`].
    pub fn existing(self) -> Self {
        Self { existing: true, ..self }
    }
}

/// The committed changes to a cluster's objects, in order and across failovers.
///
/// It fetches one batch ahead and no more, so a slow reader costs neither side any memory.
pub struct Watch {
    handle: Handle,
    /// Its cursor is past everything in `ready`.
    request: protocol::Watch,
    ready: Vec<Event>,
    answer: Option<Receiver<Answer>>,
}

impl Watch {
    pub(super) fn start(handle: &Handle, options: &WatchOptions) -> Result<Self> {
        let call = Call::begin(handle, 0, 0)?;
        let WatchOptions { host, all_namespaces, existing } = options.clone();
        host.iter().try_for_each(|host| limits::check_name("host", host))?;
        let namespace = (!all_namespaces).then(|| call.namespace());
        let request = protocol::Watch { namespace, host, existing, cursor: None };
        let first = call.ask(Request::Watch(request.clone())).map_err(explain)?;
        let mut watch = Self { handle: handle.clone(), request, ready: Vec::new(), answer: None };
        watch.accept(*payload!(first, Changes)?)?;
        Ok(watch)
    }

    /// The next events, or none if `timeout` passes first.
    ///
    /// It fails if the client is closed or cancelled, or if no master serves for the client's own
    /// timeout. An error loses nothing: the next call carries on from the same place.
    pub fn poll(&mut self, timeout: Duration) -> Result<Vec<Event>> {
        let started = Instant::now();
        loop {
            Call::begin(&self.handle, 0, 0)?.check()?;
            if !self.ready.is_empty() {
                return Ok(std::mem::take(&mut self.ready));
            }
            let (left, answer) = (timeout.saturating_sub(started.elapsed()), self.answer.take());
            let answer = answer.unwrap_or_else(|| self.send());
            let answer = match answer.recv_timeout(left.min(CANCEL_CHECK)) {
                Ok(answer) => answer,
                Err(RecvTimeoutError::Disconnected) => Err(RpcError::Closed),
                Err(RecvTimeoutError::Timeout) => {
                    self.answer = Some(answer);
                    if left <= CANCEL_CHECK {
                        return Ok(Vec::new());
                    }
                    continue;
                }
            };
            let response = answer.map_err(|error| explain(error.into()))?;
            self.accept(*payload!(response, Changes)?)?;
        }
    }

    /// Takes in an answer, and asks for the next.
    fn accept(&mut self, Changes { lagged, runs, synced, cursor }: Changes) -> Result<()> {
        let mut events = Vec::with_capacity(runs.iter().map(|run| run.lengths.len()).sum());
        events.extend(lagged.then_some(Event::Lagged));
        for run in runs {
            Event::extend_from_wire(&mut events, run).ok_or(Error::PROTOCOL)?;
        }
        events.extend(synced.then_some(Event::Synced));
        (self.ready, self.request.cursor) = (events, Some(cursor));
        self.answer = Some(self.send());
        Ok(())
    }

    fn send(&self) -> Receiver<Answer> {
        let (answer, answered) = mpsc::sync_channel(1);
        let deadline = Instant::now() + protocol::Watch::LONGEST_WAIT + self.handle.timeout;
        let request = Request::Watch(self.request.clone());
        self.handle.session.master.send(request, deadline, move |it| drop(answer.send(it)));
        answered
    }
}

/// The names were checked before sending, so a master calls a watch invalid only if it is too old.
fn explain(error: Error) -> Error {
    if error.kind() != ErrorKind::Invalid {
        return error;
    }
    Refusal::Invalid(format!("the leading master has no events; upgrade the masters ({error})"))
        .into()
}
