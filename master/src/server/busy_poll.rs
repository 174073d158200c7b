//! Busy-polling the sockets after a reply when the next request is expected at once, because waking
//! the serving thread takes longer than serving a call.

use std::time::{Duration, Instant};

use kvmesh_protocol::Response;

const BUSY_POLL_FOR: Duration = Duration::from_micros(250);
/// About how much later a request is seen if it finds the thread asleep.
const WAKE_UP_TIME: Duration = Duration::from_micros(250);

/// Predicts, for one connection, whether a request will follow a reply at once: it does if one
/// followed the last reply of that kind. After other replies the client is usually copying bytes,
/// and may need this core.
#[derive(Default)]
pub(super) struct Predictor {
    last_reply: Option<(usize, Instant)>,
    was_followed: [bool; 3],
}

impl Predictor {
    pub fn note_request(&mut self, now: Instant) {
        if let Some((kind, sent_at)) = self.last_reply.take() {
            self.was_followed[kind] = now - sent_at < BUSY_POLL_FOR + WAKE_UP_TIME;
        }
    }

    /// Predicts for the steps of puts and gets only. Busy-polling after stores' polls and after
    /// heartbeats would keep the master of an idle cluster spinning.
    pub fn note_reply(&mut self, response: &Response, now: Instant) -> Option<bool> {
        let kind = match response {
            Response::Reserved(_) => 0,
            Response::Located(_) => 1,
            Response::Flags(_) => 2,
            _ => return None,
        };
        self.last_reply = Some((kind, now));
        Some(self.was_followed[kind])
    }
}

#[derive(Default)]
pub(super) struct BusyPoll {
    until: Option<Instant>,
    /// Whether the connection's task has had a turn to write the reply.
    is_reply_written: bool,
}

impl BusyPoll {
    /// Starts after a reply if a request `is_expected`, and otherwise stops.
    pub fn restart(&mut self, is_expected: bool, now: Instant) {
        *self = Self { until: is_expected.then(|| now + BUSY_POLL_FOR), is_reply_written: false };
    }

    /// Whether to check the sockets again without sleeping. It yields to other threads first.
    pub fn continues(&mut self) -> bool {
        self.until.take_if(|until| Instant::now() >= *until);
        if self.until.is_some() && std::mem::replace(&mut self.is_reply_written, true) {
            std::thread::yield_now();
        }
        self.until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use kvmesh_protocol::Reserved;

    use super::*;

    #[test]
    fn it_busy_polls_only_after_steps_that_a_request_followed_closely() {
        let reserved = Response::Reserved(Reserved { grants: vec![], routes: vec![] });
        let (soon, late) = (BUSY_POLL_FOR / 2, 10 * BUSY_POLL_FOR);
        let replies =
            [(reserved, late), (Response::Flags(vec![]), soon), (Response::Orders(vec![]), soon)];
        let (mut predictor, mut now, mut polled) = (Predictor::default(), Instant::now(), vec![]);
        for (response, gap) in replies.iter().chain(&replies) {
            polled.push(predictor.note_reply(response, now) == Some(true));
            now += *gap;
            predictor.note_request(now);
        }
        assert_eq!(polled, [false, false, false, false, true, false]);
    }
}
