//! Model processes, written as async functions that the world's events wake.

use std::cell::{RefCell, RefMut};
use std::future::poll_fn;
use std::ops::Range;
use std::pin::Pin;
use std::rc::Rc;
use std::sync::Arc;
use std::task::{Context, Poll, Waker};

use kvmesh_protocol::{MasterId, Request, Response, Status};

use super::Bug;
use super::links::Part;
use super::oracle::EventCounts;
use super::world::{Endpoint, Event, TaskId, Wake, World};

/// Longer than a leader keeps a poll.
const CALL_TIMEOUT_MS: u64 = 350;

pub struct Sim {
    world: Rc<RefCell<World>>,
    tasks: Vec<Option<Pin<Box<dyn Future<Output = ()>>>>>,
}

impl Sim {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        Self { world: Rc::new(RefCell::new(World::new(seed, bug))), tasks: Vec::new() }
    }

    pub fn spawn<F: Future<Output = ()> + 'static>(&mut self, process: impl FnOnce(Task) -> F) {
        let id = self.tasks.len();
        let task = Task { id, world: self.world.clone(), waits: 0, master: 1 };
        self.tasks.push(Some(Box::pin(process(task))));
        self.world.borrow_mut().after(0, Event::Wake(id, Wake { wait: 0, response: None }));
    }

    pub fn spares_masters(&self) -> bool {
        self.world.borrow().spares_masters
    }

    pub fn run_until(mut self, deadline_ms: u64) -> Result<EventCounts, String> {
        loop {
            let woken = self.world.borrow_mut().step();
            if let Some(slot) = woken.map(|id| &mut self.tasks[id]) {
                slot.take_if(|it| {
                    it.as_mut().poll(&mut Context::from_waker(Waker::noop())).is_ready()
                });
            }
            let mut world = self.world.borrow_mut();
            if world.now_ms > deadline_ms {
                let stuck = world.oracle.waiting_for;
                world.oracle.fail(stuck.into());
            }
            if let Some(violation) = world.oracle.violation.take() {
                return Err(format!("at {} ms, {violation}", world.now_ms));
            }
            if world.oracle.is_finished {
                return Ok(std::mem::take(&mut world.oracle.counts));
            }
        }
    }
}

/// A process's handle on the world.
pub struct Task {
    pub id: TaskId,
    world: Rc<RefCell<World>>,
    /// Numbers its waits, so that what was meant for an earlier one is ignored.
    waits: u64,
    /// Whom it takes for the leader.
    master: MasterId,
}

impl Task {
    pub fn world(&self) -> RefMut<'_, World> {
        self.world.borrow_mut()
    }

    pub fn random(&self, range: Range<u64>) -> u64 {
        self.world().random.u64(range)
    }

    pub fn one_in(&self, chances: u64) -> bool {
        self.random(0..chances) == 0
    }

    pub fn count(&self, what: &'static str) {
        self.world().oracle.count(what);
    }

    pub fn in_fault_phase(&self) -> bool {
        self.world().in_fault_phase()
    }

    pub fn has_bug(&self, bug: Bug) -> bool {
        self.world().bug == Some(bug)
    }

    pub async fn sleep(&mut self, ms: u64) {
        self.waits += 1;
        self.wait(ms).await;
    }

    pub async fn sleep_within(&mut self, ms: Range<u64>) {
        self.sleep(self.random(ms)).await;
    }

    /// Stops the process for a while, which is a fault of it.
    pub async fn stall_within(&mut self, ms: Range<u64>) {
        let ms = self.random(ms);
        self.note_fault(ms);
        self.sleep(ms).await;
    }

    /// Records that this process is faulty from now, for `ms`.
    pub fn note_fault(&self, ms: u64) {
        let world = &mut *self.world();
        world.health.note_fault(Part::Process(self.id), world.now_ms + ms);
    }

    /// Sends a request once, and ignores its answer.
    pub fn send(&mut self, request: Arc<Request>) {
        self.waits += 1;
        let call = Event::Call(self.master, (self.id, self.waits), request);
        self.world().transmit(Endpoint::Task(self.id), Endpoint::Master(self.master), call);
    }

    pub async fn wait_for(&mut self, otherwise: &'static str, test: impl Fn(&mut World) -> bool) {
        self.world().oracle.waiting_for = otherwise;
        while !test(&mut self.world()) {
            self.sleep(50).await;
        }
    }

    /// Sends a request until a leader answers it, as `MasterClient` does.
    pub async fn call(&mut self, request: Request) -> Response {
        let request = Arc::new(request);
        loop {
            self.send(request.clone());
            let hint = match self.wait(CALL_TIMEOUT_MS).await {
                Some(Response::View(view)) => view.leader.filter(|id| *id != self.master),
                Some(response) => return response,
                None => None,
            };
            self.master = hint.unwrap_or_else(|| self.world().any_master());
            self.sleep(if hint.is_some() { 2 } else { 30 }).await;
        }
    }

    pub async fn status(&mut self) -> Status {
        match self.call(Request::Status).await {
            Response::Status(status) => *status,
            other => self.unexpected(&other).await,
        }
    }

    /// Ends the run.
    pub async fn unexpected<T>(&self, response: &Response) -> T {
        self.world().oracle.fail(format!("a leader answered {response:?}"));
        std::future::pending().await
    }

    async fn wait(&mut self, ms: u64) -> Option<Response> {
        let timeout = Event::Wake(self.id, Wake { wait: self.waits, response: None });
        self.world().after(ms, timeout);
        poll_fn(|_| match self.world().wake.take() {
            Some(Wake { wait, response }) if wait == self.waits => Poll::Ready(response),
            _ => Poll::Pending,
        })
        .await
    }
}
