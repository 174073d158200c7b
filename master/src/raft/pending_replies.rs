//! Answers that wait for a commit or a ReadIndex round before they may be sent.

use std::collections::VecDeque;

use kvmesh_protocol::Response;

use crate::state::RequestId;

struct Reply {
    request_id: RequestId,
    response: Response,
    /// The entry that must commit first.
    index: u64,
}

/// Bounded by the requests that the server keeps open.
#[derive(Default)]
pub(super) struct PendingReplies {
    /// Each with the ReadIndex round that it waits for, in order.
    unconfirmed: VecDeque<(u64, Reply)>,
    uncommitted: VecDeque<Reply>,
    ready: VecDeque<Reply>,
    rounds_begun: u64,
    rounds_confirmed: u64,
}

impl PendingReplies {
    /// With two, a read that arrives during a round can start its own at once, and later reads
    /// share one.
    const MAX_ROUNDS_IN_FLIGHT: u64 = 2;

    /// Queues an answer until entry `index` commits and, if it `reads`, until a ReadIndex round
    /// that begins after now has confirmed the leadership.
    pub fn push(&mut self, request_id: RequestId, response: Response, index: u64, reads: bool) {
        let reply = Reply { request_id, response, index };
        if reads {
            self.unconfirmed.push_back((self.rounds_begun + 1, reply));
        } else {
            self.await_commit(reply);
        }
    }

    /// The number of the round to begin now, if any.
    pub fn begin_round(&mut self) -> Option<u64> {
        let (wanted, _) = self.unconfirmed.back()?;
        let has_room = self.rounds_begun - self.rounds_confirmed < Self::MAX_ROUNDS_IN_FLIGHT;
        (*wanted > self.rounds_begun && has_room).then(|| {
            self.rounds_begun += 1;
            self.rounds_begun
        })
    }

    pub fn confirm(&mut self, round: u64) {
        self.rounds_confirmed = self.rounds_confirmed.max(round);
        while let Some((_, reply)) = self.unconfirmed.pop_front_if(|(wanted, _)| *wanted <= round) {
            self.await_commit(reply);
        }
    }

    /// The next answer that may be given.
    pub fn release(&mut self, committed: u64) -> Option<(RequestId, Response)> {
        let reply = self.ready.pop_front();
        let reply =
            reply.or_else(|| self.uncommitted.pop_front_if(|reply| reply.index <= committed))?;
        Some((reply.request_id, reply.response))
    }

    fn await_commit(&mut self, reply: Reply) {
        let queue = if reply.index == 0 { &mut self.ready } else { &mut self.uncommitted };
        queue.push_back(reply);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn released(replies: &mut PendingReplies, committed: u64) -> Vec<RequestId> {
        std::iter::from_fn(|| replies.release(committed))
            .map(|(request_id, _)| request_id)
            .collect()
    }

    #[test]
    fn a_read_is_not_answered_by_a_round_that_began_before_it() {
        let mut replies = PendingReplies::default();
        replies.push(1, Response::Done, 0, true);
        let first = replies.begin_round().unwrap();
        replies.push(2, Response::Done, 0, true);
        replies.confirm(first);
        assert_eq!(released(&mut replies, 0), [1]);
        let second = replies.begin_round().unwrap();
        assert_eq!(replies.begin_round(), None);
        replies.confirm(second);
        assert_eq!(released(&mut replies, 0), [2]);
    }

    #[test]
    fn a_read_does_not_queue_behind_a_write() {
        let mut replies = PendingReplies::default();
        replies.push(1, Response::Done, 7, false);
        replies.push(2, Response::Done, 0, true);
        let round = replies.begin_round().unwrap();
        replies.confirm(round);
        assert_eq!(released(&mut replies, 6), [2]);
        assert_eq!(released(&mut replies, 7), [1]);
    }
}
