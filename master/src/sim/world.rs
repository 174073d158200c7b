//! The clock, the queue of events and the network.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::wire::codec;
use kvmesh_protocol::{MasterId, Member, Request, Response};

use super::host::{Host, HostEvent};
use super::links::Health;
use super::oracle::{Oracle, Write};
use super::versions::Versions;
use super::{Bug, FAULT_PHASE_MS};
use crate::raft::PeerMessage;
use crate::state::Now;

pub type TaskId = usize;
/// A task, and which of its waits wants the answer.
pub type Caller = (TaskId, u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum Endpoint {
    Master(MasterId),
    Task(TaskId),
}

#[derive(Clone)]
pub struct Wake {
    pub wait: u64,
    /// None when the time is up.
    pub response: Option<Response>,
}

#[derive(Clone)]
pub enum Event {
    Wake(TaskId, Wake),
    Call(MasterId, Caller, Arc<Request>),
    Message {
        from: MasterId,
        to: MasterId,
        message: PeerMessage,
    },
    /// Something inside one run of a master's process.
    Host {
        id: MasterId,
        run: u64,
        local: HostEvent,
    },
    /// Bytes that were on their way when their writer gave up.
    Land(Write),
}

pub struct World {
    pub now_ms: u64,
    pub random: fastrand::Rng,
    pub bug: Option<Bug>,
    pub oracle: Oracle,
    pub versions: Versions,
    pub health: Health,
    /// The masters, and all messages to and from them, have no faults in this run.
    pub spares_masters: bool,
    pub hosts: BTreeMap<MasterId, Host>,
    /// Directions in which nothing gets through.
    pub cuts: BTreeSet<(Endpoint, Endpoint)>,
    /// For the task that is being polled.
    pub wake: Option<Wake>,
    /// One message in this many is lost, as many are duplicated, and as many are delayed.
    glitch_odds: u64,
    events: BTreeMap<(u64, u64), Box<Event>>,
    scheduled: u64,
}

pub fn member(id: MasterId) -> Member {
    Member { id, address: format!("master-{id}:7460").parse().unwrap() }
}

impl World {
    pub fn new(seed: u64, bug: Option<Bug>) -> Self {
        let mut random = fastrand::Rng::with_seed(seed);
        let founders = random.choice([1, 3, 3, 3, 3, 3, 5]).unwrap();
        let mut world = Self {
            now_ms: 0,
            glitch_odds: random.choice([15, 50, 200, 2000]).unwrap(),
            spares_masters: random.u8(..4) == 0,
            random,
            bug,
            oracle: Oracle::default(),
            versions: Versions::default(),
            health: Health::default(),
            hosts: BTreeMap::new(),
            cuts: BTreeSet::new(),
            wake: None,
            events: BTreeMap::new(),
            scheduled: 0,
        };
        let founders: Vec<_> = (1..=founders).map(member).collect();
        founders.iter().for_each(|founder| world.add_host(founder.id, founders.clone()));
        world
    }

    pub fn in_fault_phase(&self) -> bool {
        self.now_ms < FAULT_PHASE_MS
    }

    pub fn masters_have_faults(&self) -> bool {
        self.in_fault_phase() && !self.spares_masters
    }

    pub fn now(&self) -> Now {
        let monotonic = Duration::from_millis(self.now_ms);
        Now { monotonic, unix: Duration::from_secs(1 << 30) + monotonic }
    }

    pub fn after(&mut self, ms: u64, event: Event) {
        self.scheduled += 1;
        self.events.insert((self.now_ms + ms, self.scheduled), Box::new(event));
    }

    pub fn has_glitch(&mut self) -> bool {
        self.masters_have_faults() && self.random.u64(..self.glitch_odds) == 0
    }

    /// How long the network or a disk takes.
    pub fn delay_ms(&mut self) -> u64 {
        if self.has_glitch() { self.random.u64(10..500) } else { self.random.u64(1..4) }
    }

    pub fn transmit(&mut self, from: Endpoint, to: Endpoint, event: Event) {
        if self.cuts.contains(&(from, to)) || self.has_glitch() {
            return self.oracle.count("lost messages");
        }
        if self.has_glitch() {
            let ms = self.random.u64(1..500);
            self.after(ms, event.clone());
        }
        let ms = self.delay_ms();
        self.after(ms, event);
    }

    pub fn send(&mut self, from: MasterId, to: MasterId, mut message: PeerMessage) {
        if self.bug == Some(Bug::GarbledMessages) && self.has_glitch() {
            let mut bytes = codec::encode(&message);
            let at = self.random.usize(..bytes.len());
            bytes[at] ^= 1 << self.random.u8(..8);
            message = codec::decode(&bytes).unwrap_or(message);
        }
        self.transmit(
            Endpoint::Master(from),
            Endpoint::Master(to),
            Event::Message { from, to, message },
        );
    }

    pub fn any_master(&mut self) -> MasterId {
        let at = self.random.usize(..self.hosts.len());
        *self.hosts.keys().nth(at).unwrap()
    }

    /// Handles the next event, and returns the task that it is for, if any.
    pub fn step(&mut self) -> Option<TaskId> {
        let ((now_ms, _), event) = self.events.pop_first().expect("masters always tick");
        self.now_ms = now_ms;
        match *event {
            Event::Wake(task, wake) => {
                self.wake = Some(wake);
                return Some(task);
            }
            Event::Land(write) => _ = self.oracle.land(&write),
            Event::Call(id, ..) | Event::Message { to: id, .. } | Event::Host { id, .. } => {
                self.deliver(id, *event);
            }
        }
        None
    }
}
