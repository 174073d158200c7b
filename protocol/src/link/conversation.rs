//! The requests of one blocking call: on a line while that works, and else through the link.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::sync::mpsc::{self, Receiver, RecvTimeoutError};
use std::time::{Duration, Instant};

use smallvec::SmallVec;

use super::actor::{Concern, WantLine};
use super::line::{Lack, Line};
use super::open::OpenCall;
use super::pulse::{GIVE_UP_AFTER, OVERDUE_AFTER};
use super::{Answer, Link, LinkError};
use crate::{Reply, Request, Response};

/// How often a thread that waits on a line looks whether the link has found another leader.
const LEADER_CHECK: Duration = Duration::from_millis(10);

/// Names a request within its [`Conversation`].
#[derive(Debug, PartialEq, Eq)]
pub struct Asked(u64);

enum Stage {
    OnLine { id: u64, request: Arc<Request>, sent_at: Instant },
    WithLink(Receiver<Answer>),
    Answered(Answer),
}

/// Requests that one thread makes and waits for, all under one deadline. They reach the leader in
/// order, but one that is left unanswered may reach it after those of later conversations.
pub struct Conversation<'a> {
    link: &'a Link,
    deadline: Instant,
    line: Option<Line>,
    /// Those whose answers have not been taken, in order.
    open: SmallVec<[(Asked, Stage); 2]>,
    asked: u64,
}

impl Link {
    /// Begins a series of requests. Each is answered by `deadline`.
    pub fn converse(&self, deadline: Instant) -> Conversation<'_> {
        let may_overtake = self.ahead.load(Ordering::SeqCst) == 0;
        let line = may_overtake.then(|| self.lines.take());
        if matches!(line, Some(Err(Lack::OneIsWanted))) {
            self.actor.do_send(WantLine);
        }
        let line = line.and_then(Result::ok);
        Conversation { link: self, deadline, line, open: SmallVec::new(), asked: 0 }
    }
}

impl Conversation<'_> {
    /// Sends `request` without waiting.
    pub fn send(&mut self, request: Arc<Request>) -> Asked {
        // Read first, so that a pause while sending counts towards the age of a write.
        let sent_at = Instant::now();
        let stage = match self.line.as_mut().map(|line| line.send(request.clone())) {
            Some(Ok(id)) => Stage::OnLine { id, request, sent_at },
            // No whole frame has left, so this is still the request's first sending.
            _ => {
                self.leave_line();
                hand_over(self.link, request, self.deadline, None)
            }
        };
        self.asked += 1;
        self.open.push((Asked(self.asked), stage));
        Asked(self.asked)
    }

    /// The answer, if it comes within `patience`. It is given only once.
    pub fn answer(&mut self, asked: &Asked, patience: Duration) -> Option<Answer> {
        let at = self.open.iter().position(|(open, _)| open == asked)?;
        let until = Instant::now() + patience;
        loop {
            let left = until.saturating_duration_since(Instant::now());
            self.open[at].1 = match &self.open[at].1 {
                Stage::Answered(_) => {
                    let Stage::Answered(answer) = self.open.remove(at).1 else { unreachable!() };
                    return Some(answer);
                }
                Stage::WithLink(answered) => match answered.recv_timeout(left) {
                    Ok(answer) => Stage::Answered(answer),
                    Err(RecvTimeoutError::Timeout) => return None,
                    Err(RecvTimeoutError::Disconnected) => Stage::Answered(Err(LinkError::Closed)),
                },
                Stage::OnLine { .. } if left.is_zero() => return None,
                &Stage::OnLine { sent_at, .. } => {
                    self.listen(left.min(LEADER_CHECK), sent_at);
                    continue;
                }
            };
        }
    }

    /// Takes in the line's next reply, or gives the line up.
    fn listen(&mut self, patience: Duration, sent_at: Instant) {
        let line = self.line.as_mut().expect("requests leave a line along with it");
        let received = line.receive(patience);
        // Looked at after reading, so that no answer follows one from a later leader.
        let is_current = self.link.lines.is_current(line);
        match received {
            Ok(Some(reply)) if is_current => self.take(reply),
            Ok(None) if is_current => self.bear_silence(sent_at),
            _ => self.leave_line(),
        }
    }

    fn take(&mut self, Reply { id, response }: Reply) {
        let mut stages = self.open.iter_mut().map(|(_, stage)| stage);
        let stage = stages.find(|it| matches!(it, Stage::OnLine { id: own, .. } if *own == id));
        match (stage, response) {
            (None, _) | (_, Response::View(_)) => self.leave_line(),
            (Some(stage), Response::Refused(it)) => *stage = Stage::Answered(Err(it.into())),
            (Some(stage), response) => *stage = Stage::Answered(Ok(response)),
        }
    }

    /// A leader that is merely slow is not sent everything twice. The link finds out which it is.
    fn bear_silence(&mut self, sent_at: Instant) {
        let now = Instant::now();
        if now >= self.deadline.min(sent_at + OVERDUE_AFTER) {
            _ = self.link.actor.try_send(Concern);
        }
        if now >= self.deadline {
            for (_, stage) in &mut self.open {
                if let Stage::OnLine { .. } = stage {
                    *stage = Stage::Answered(Err(LinkError::TimedOut));
                }
            }
            self.line = None;
        } else if now - sent_at >= GIVE_UP_AFTER {
            self.leave_line();
        }
    }

    fn leave_line(&mut self) {
        self.line = None;
        for (_, stage) in &mut self.open {
            if let Stage::OnLine { request, sent_at, .. } = stage {
                *stage = hand_over(self.link, request.clone(), self.deadline, Some(*sent_at));
            }
        }
    }
}

fn hand_over(
    link: &Link,
    request: Arc<Request>,
    deadline: Instant,
    sent: Option<Instant>,
) -> Stage {
    let (answer, answered) = mpsc::sync_channel(1);
    let done = Box::new(move |it| drop(answer.send(it)));
    link.submit(OpenCall::new(request, deadline, done).first_sent_at(sent));
    Stage::WithLink(answered)
}

impl Drop for Conversation<'_> {
    fn drop(&mut self) {
        let is_clear = !self.open.iter().any(|(_, stage)| matches!(stage, Stage::OnLine { .. }));
        if let Some(line) = self.line.take().filter(|_| is_clear) {
            self.link.lines.put_back(line);
        }
    }
}
