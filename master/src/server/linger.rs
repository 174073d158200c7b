//! Staying awake for a caller that is about to ask again, since waking the serving thread takes
//! longer than serving a call.

use std::mem::Discriminant;
use std::time::{Duration, Instant};

use kvmesh_protocol::Response;
use smallvec::SmallVec;

const LINGER: Duration = Duration::from_micros(250);
/// A call that finds the thread asleep is seen this much later.
const WAKING: Duration = Duration::from_micros(250);

type Kind = Discriminant<Response>;

/// After which answers one line has last come straight back. A large copy follows some kinds, and
/// wants the core.
#[derive(Default)]
pub(super) struct Rhythm {
    answered: Option<(Kind, Instant)>,
    quick_after: SmallVec<[Kind; 4]>,
}

impl Rhythm {
    pub fn note_call(&mut self, now: Instant) {
        let Some((kind, answered_at)) = self.answered.take() else { return };
        self.quick_after.retain(|known| *known != kind);
        if now - answered_at < LINGER + WAKING {
            self.quick_after.push(kind);
        }
    }

    /// How long to stay awake after this answer.
    pub fn note_answer(&mut self, response: &Response, now: Instant) -> Linger {
        let kind = std::mem::discriminant(response);
        self.answered = Some((kind, now));
        Linger { until: self.quick_after.contains(&kind).then(|| now + LINGER), has_turned: false }
    }
}

#[derive(Default)]
pub(super) struct Linger {
    until: Option<Instant>,
    /// Whether the answer has had its turn to leave.
    has_turned: bool,
}

impl Linger {
    /// Whether to look at the sockets again without sleeping. Any other thread goes first.
    pub fn goes_on(&mut self) -> bool {
        self.until.take_if(|until| Instant::now() >= *until);
        if self.until.is_some() && std::mem::replace(&mut self.has_turned, true) {
            std::thread::yield_now();
        }
        self.until.is_some()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_lingers_only_after_the_answers_that_a_call_has_followed_closely() {
        let (mut rhythm, mut now) = (Rhythm::default(), Instant::now());
        let mut lingered = Vec::new();
        for _ in 0..2 {
            for (response, gap) in [(Response::Done, 10 * LINGER), (Response::Count(0), LINGER / 2)]
            {
                lingered.push(rhythm.note_answer(&response, now).until.is_some());
                now += gap;
                rhythm.note_call(now);
            }
        }
        assert_eq!(lingered, [false, false, false, true]);
    }
}
