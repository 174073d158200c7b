//! A request that the link has yet to answer.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::Answer;
use super::pulse::OVERDUE_AFTER;
use crate::{Poll, Request};

/// An ended epoch keeps its answers for the writer timeout, which is no shorter than this.
const ANSWERS_KEPT_FOR: Duration = Duration::from_secs(1);

pub(super) struct OpenCall {
    pub request: Arc<Request>,
    pub deadline: Instant,
    /// From when its wait casts doubt on the leader.
    pub overdue_at: Instant,
    pub done: Box<dyn FnOnce(Answer) + Send>,
    first_sent_at: Option<Instant>,
    resent: bool,
}

impl OpenCall {
    pub fn new(
        request: Arc<Request>,
        deadline: Instant,
        done: Box<dyn FnOnce(Answer) + Send>,
    ) -> Self {
        let wait = if may_be_parked(&request) { Poll::LONGEST_WAIT } else { OVERDUE_AFTER };
        // A call that gives up sooner must still have the leader looked at.
        let overdue_at = deadline.min(Instant::now() + wait);
        Self { request, deadline, overdue_at, done, first_sent_at: None, resent: false }
    }

    /// For a request that has already been sent on a line.
    pub fn first_sent_at(self, first_sent_at: Option<Instant>) -> Self {
        Self { first_sent_at, ..self }
    }

    pub fn note_sent(&mut self) {
        self.resent = self.first_sent_at.is_some();
        self.first_sent_at.get_or_insert_with(Instant::now);
    }

    /// How long the leader has taken over it, unless that was on purpose or not this leader's doing.
    pub fn waited(&self, now: Instant) -> Option<Duration> {
        let counts = !self.resent && !may_be_parked(&self.request);
        self.first_sent_at.filter(|_| counts).map(|at| now - at)
    }

    pub fn may_be_forgotten(&self) -> bool {
        self.resent && self.first_sent_at.is_some_and(|at| at.elapsed() >= ANSWERS_KEPT_FOR)
    }
}

fn may_be_parked(request: &Request) -> bool {
    matches!(request, Request::Poll(poll) if poll.reports.is_empty())
}

impl actix::Message for OpenCall {
    type Result = ();
}
