//! What a leader produces: log entries, and answers with the conditions for sending them.

use std::collections::VecDeque;

use kvmesh_protocol::Response;

use crate::catalog::record::Record;
use crate::catalog::{Catalog, ListEncoder};

/// Identifies a request from its arrival until it is answered.
pub type RequestId = u64;

/// What must happen before an answer may be sent.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct WaitFor {
    /// Every entry taken so far has committed.
    pub committed: bool,
    /// A ReadIndex round that begins after now has ended.
    pub read_index: bool,
}

/// The answer to one request.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Answer {
    /// The request that it answers.
    pub request_id: RequestId,
    /// What to send.
    pub response: Response,
    /// When to send it.
    pub wait_for: WaitFor,
}

/// The guarantee that an answer needs.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Consistency {
    /// None: a stale answer does no harm.
    Local,
    /// No newer leader exists that could have changed what it says.
    Leadership,
    /// That, and every record that it depends on has committed.
    Replicated,
}

#[derive(Default)]
pub struct Output {
    /// The records of the entry that is still open.
    records: ListEncoder,
    /// How many of them were there when the current call began.
    records_before_call: u64,
    entries: VecDeque<Vec<u8>>,
    answers: Vec<Answer>,
}

impl Output {
    pub fn begin_call(&mut self) {
        self.records_before_call = self.records.len();
    }

    /// Entries are closed only between calls, so that one request's records commit together.
    pub fn end_call(&mut self, catalog: &mut Catalog) {
        if self.records.is_full() {
            self.close_entry(catalog);
        }
    }

    pub fn has_open_entry(&self) -> bool {
        !self.records.is_empty()
    }

    /// Closes the open entry, if there is one.
    fn close_entry(&mut self, catalog: &mut Catalog) {
        if self.has_open_entry() {
            self.entries.push_back(self.records.take(catalog.version()));
            catalog.backlog_mut().end_entry();
        }
    }

    pub fn log(&mut self, record: &Record) {
        self.records.push(record);
    }

    pub fn answer(&mut self, request_id: RequestId, response: Response, needs: Consistency) {
        // Committing a record of this call proves leadership as well as a ReadIndex round does.
        let logged = self.records.len() > self.records_before_call;
        let wait_for = match needs {
            Consistency::Local => WaitFor::default(),
            Consistency::Leadership => WaitFor { committed: false, read_index: true },
            Consistency::Replicated => WaitFor { committed: true, read_index: !logged },
        };
        self.answers.push(Answer { request_id, response, wait_for });
    }

    pub fn take_entry(&mut self, catalog: &mut Catalog) -> Option<Vec<u8>> {
        self.close_entry(catalog);
        self.entries.pop_front()
    }

    pub fn take_answers(&mut self) -> Vec<Answer> {
        std::mem::take(&mut self.answers)
    }
}
