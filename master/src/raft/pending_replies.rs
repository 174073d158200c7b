//! Answers that are decided, and wait until they are safe to give.

use std::collections::VecDeque;

use kvmesh_protocol::Response;

use super::RequestId;

struct Held {
    request_id: RequestId,
    response: Response,
    /// The entry that must commit first.
    index: u64,
}

/// Bounded by the requests that the server keeps open.
#[derive(Default)]
pub(super) struct PendingReplies {
    /// Each with the ReadIndex round that it waits for, in order.
    unconfirmed: VecDeque<(u64, Held)>,
    uncommitted: VecDeque<Held>,
    open: VecDeque<Held>,
    rounds_begun: u64,
    rounds_confirmed: u64,
}

impl PendingReplies {
    /// One round more than the one in flight lets a read start at once, and later reads share one.
    const MAX_ROUNDS_IN_FLIGHT: u64 = 2;

    /// Holds an answer until entry `index` commits and, if it `reads`, until a round that is yet to
    /// begin has shown that we still lead.
    pub fn hold(&mut self, request_id: RequestId, response: Response, index: u64, reads: bool) {
        let held = Held { request_id, response, index };
        if reads {
            self.unconfirmed.push_back((self.rounds_begun + 1, held));
        } else {
            self.await_commit(held);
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
        while let Some((_, held)) = self.unconfirmed.pop_front_if(|(wanted, _)| *wanted <= round) {
            self.await_commit(held);
        }
    }

    /// The next answer that may be given.
    pub fn release(&mut self, committed: u64) -> Option<(RequestId, Response)> {
        let held = self.open.pop_front();
        let held =
            held.or_else(|| self.uncommitted.pop_front_if(|held| held.index <= committed))?;
        Some((held.request_id, held.response))
    }

    fn await_commit(&mut self, held: Held) {
        let queue = if held.index == 0 { &mut self.open } else { &mut self.uncommitted };
        queue.push_back(held);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn released(gates: &mut PendingReplies, committed: u64) -> Vec<RequestId> {
        std::iter::from_fn(|| gates.release(committed)).map(|(request_id, _)| request_id).collect()
    }

    #[test]
    fn a_read_is_not_answered_by_a_round_that_began_before_it() {
        let mut gates = PendingReplies::default();
        gates.hold(1, Response::Done, 0, true);
        let first = gates.begin_round().unwrap();
        gates.hold(2, Response::Done, 0, true);
        gates.confirm(first);
        assert_eq!(released(&mut gates, 0), [1]);
        let second = gates.begin_round().unwrap();
        assert_eq!(gates.begin_round(), None);
        gates.confirm(second);
        assert_eq!(released(&mut gates, 0), [2]);
    }

    #[test]
    fn a_read_does_not_queue_behind_a_write() {
        let mut gates = PendingReplies::default();
        gates.hold(1, Response::Done, 7, false);
        gates.hold(2, Response::Done, 0, true);
        let round = gates.begin_round().unwrap();
        gates.confirm(round);
        assert_eq!(released(&mut gates, 6), [2]);
        assert_eq!(released(&mut gates, 7), [1]);
    }
}
