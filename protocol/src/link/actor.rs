//! The actor behind a [`Link`](super::Link).

use std::collections::BTreeMap;
use std::io;
use std::sync::Arc;
use std::time::{Duration, Instant};

use actix::{
    Actor, ActorFutureExt, ActorStreamExt, AsyncContext, Context, Handler, Message, SpawnHandle,
    WrapFuture, WrapStream,
};
use futures_util::{StreamExt, stream};
use kvmesh_wire::handshake::Greeter;
use kvmesh_wire::{Address, Addresses, codec, frame};
use tokio::io::AsyncWriteExt;
use tokio::net::tcp::OwnedWriteHalf;
use tokio::sync::{mpsc, watch};

use super::line::Lines;
use super::open::OpenCall;
use super::pulse::{OVERDUE_AFTER, Pulse, Step};
use super::search::{Connection, Sighting, VIEW_CALL, open_line, sightings};
use super::{Answer, LinkError, MAX_OPEN_CALLS, Reign, too_many_calls};
use crate::{Call, Refusal, Reply, Request, Response, View};

/// The least time between two ticks, which bounds their cost with many calls open.
const TICK: Duration = Duration::from_millis(20);
const MAX_LEARNED_MEMBERS: usize = 32;
const FRAMES_PER_WRITE: usize = 256;

struct Leader {
    frames: mpsc::Sender<Vec<u8>>,
    tasks: [SpawnHandle; 2],
    address: Address,
    pulse: Pulse,
}

/// The search at one address, and how its last attempt ended.
struct Probe {
    task: SpawnHandle,
    trouble: Option<Trouble>,
}

enum Trouble {
    NotLeading,
    Unreachable(String),
    Denied(String),
}

pub(super) struct LinkActor {
    greeter: Greeter,
    seeds: Vec<Address>,
    members: Vec<Address>,
    reign: watch::Sender<Option<Reign>>,
    leader: Option<Leader>,
    probes: BTreeMap<Address, Probe>,
    /// By id, so that a new leader gets them in the order in which they were made.
    open: BTreeMap<u64, OpenCall>,
    last_id: u64,
    /// The next tick.
    alarm: Option<(Instant, SpawnHandle)>,
    lines: Arc<Lines>,
}

impl LinkActor {
    pub fn new(
        seeds: &Addresses,
        greeter: Greeter,
        reign: watch::Sender<Option<Reign>>,
        lines: Arc<Lines>,
    ) -> Self {
        Self {
            greeter,
            seeds: seeds.as_slice().to_vec(),
            members: Vec::new(),
            reign,
            leader: None,
            probes: BTreeMap::new(),
            open: BTreeMap::new(),
            last_id: VIEW_CALL,
            alarm: None,
            lines,
        }
    }

    fn tick(&mut self, context: &mut Context<Self>) {
        let now = Instant::now();
        self.alarm = None;
        let overdue_at = self.open.values().map(|call| call.overdue_at).min();
        let expired: Vec<_> = self.open.extract_if(.., |_, call| call.deadline <= now).collect();
        for (_, call) in expired {
            (call.done)(Err(self.why_unanswered()));
        }
        self.lines.close_unused();
        if let Some(deadline) = self.open.values().map(|call| call.deadline).min() {
            self.tick_by(deadline, context);
        }
        self.watch_leader(overdue_at, context);
    }

    /// Ticks come only when something may be due, since a cluster has thousands of idle links.
    fn tick_by(&mut self, due: Instant, context: &mut Context<Self>) {
        let now = Instant::now();
        let due = due.max(now + TICK);
        if self.alarm.is_none_or(|(set_for, _)| due < set_for) {
            let alarm = (due, context.run_later(due - now, Self::tick));
            if let Some((_, later)) = self.alarm.replace(alarm) {
                context.cancel_future(later);
            }
        }
    }

    /// An unanswered ping starts a search. The connection stays until that finds a newer leader.
    fn watch_leader(&mut self, overdue_at: Option<Instant>, context: &mut Context<Self>) {
        let Some(Leader { pulse, .. }) = &mut self.leader else { return };
        let (now, (step, mut due)) = (Instant::now(), pulse.next(overdue_at));
        match step {
            _ if due > now => {}
            Step::Ping => {
                pulse.note_ping(now);
                (_, due) = pulse.next(overdue_at);
                self.transmit(VIEW_CALL, Arc::new(Request::View), context);
            }
            Step::Search => {
                due = now + OVERDUE_AFTER;
                self.search(context);
            }
        }
        self.tick_by(due, context);
    }

    fn transmit(&mut self, id: u64, request: Arc<Request>, context: &mut Context<Self>) {
        let Some(leader) = &self.leader else { return };
        self.open.entry(id).and_modify(OpenCall::note_sent);
        let mut bytes = Vec::with_capacity(256);
        if let Err(error) = frame::append(&Call { id, request }, &mut bytes) {
            self.finish(id, Err(Refusal::Invalid(error.to_string()).into()));
        } else if leader.frames.try_send(bytes).is_err() {
            self.lose_leader(context);
        }
    }

    fn finish(&mut self, id: u64, answer: Answer) {
        if let Some(call) = self.open.remove(&id) {
            (call.done)(answer);
        }
    }

    fn receive(&mut self, reply: io::Result<Reply>, context: &mut Context<Self>) {
        let Ok(Reply { id, response }) = reply else { return self.lose_leader(context) };
        if let Some(leader) = &mut self.leader {
            let now = Instant::now();
            let waited = self.open.get(&id).and_then(|call| call.waited(now));
            leader.pulse.hear(now, waited.unwrap_or_default());
        }
        self.stop_searching(context);
        match response {
            Response::View(view) => {
                self.learn_members(&view);
                if id == VIEW_CALL && view.serving {
                    self.announce(&view);
                } else {
                    self.lose_leader(context);
                }
            }
            Response::Refused(Refusal::EpochEnded)
                if self.open.get(&id).is_some_and(OpenCall::may_be_forgotten) =>
            {
                self.finish(id, Err(LinkError::Forgotten));
            }
            Response::Refused(refusal) => self.finish(id, Err(refusal.into())),
            response => self.finish(id, Ok(response)),
        }
    }

    fn lose_leader(&mut self, context: &mut Context<Self>) {
        self.hang_up(context);
        // Any probes there are go at the pace for a leader that is only slow.
        self.stop_searching(context);
        self.search(context);
    }

    fn hang_up(&mut self, context: &mut Context<Self>) {
        self.lines.outdate();
        for task in self.leader.take().into_iter().flat_map(|leader| leader.tasks) {
            context.cancel_future(task);
        }
    }

    /// Probes every known address that is not being probed yet.
    fn search(&mut self, context: &mut Context<Self>) {
        // While its connection stands, the leader can say nothing new on another.
        let spared = self.leader.as_ref().filter(|it| !it.pulse.is_given_up(Instant::now()));
        let pause = spared.map(|leader| leader.pulse.search_pause()).unwrap_or_default();
        let is_news = |address: &&Address| spared.is_none_or(|it| it.address != **address);
        for address in self.seeds.iter().chain(&self.members).filter(is_news) {
            self.probes.entry(address.clone()).or_insert_with_key(|address| {
                let (at, attempts) =
                    (address.clone(), sightings(address.clone(), self.greeter.clone(), pause));
                let probe = actix::fut::wrap_stream::<_, Self>(attempts)
                    .map(move |sighting, link, context| link.consider(&at, sighting, context));
                Probe { task: context.spawn(probe.finish()), trouble: None }
            });
        }
    }

    fn stop_searching(&mut self, context: &mut Context<Self>) {
        while let Some((_, probe)) = self.probes.pop_first() {
            context.cancel_future(probe.task);
        }
    }

    fn consider(&mut self, address: &Address, sighting: Sighting, context: &mut Context<Self>) {
        // A cancelled stream still yields what it had ready.
        if !self.probes.contains_key(address) {
            return;
        }
        let trouble = match sighting {
            Sighting::Leader(view, connection) if self.should_follow(&view) => {
                return self.follow(address, &view, connection, context);
            }
            Sighting::Leader(..) => Trouble::NotLeading,
            Sighting::Follower(view) => {
                self.learn_members(&view);
                self.search(context);
                Trouble::NotLeading
            }
            Sighting::Unreachable(why) => Trouble::Unreachable(why),
            Sighting::Denied(why) => Trouble::Denied(why),
        };
        self.probes.entry(address.clone()).and_modify(|probe| probe.trouble = Some(trouble));
        if let Some(denial) = self.denial() {
            for call in std::mem::take(&mut self.open).into_values() {
                (call.done)(Err(denial.clone()));
            }
        }
    }

    fn should_follow(&self, view: &View) -> bool {
        let free = self.leader.as_ref().is_none_or(|it| it.pulse.is_given_up(Instant::now()));
        match *self.reign.borrow() {
            Some(reign) if view.cluster == Some(reign.cluster) => {
                view.term > reign.term || (view.term == reign.term && free)
            }
            _ => free,
        }
    }

    fn follow(
        &mut self,
        address: &Address,
        view: &View,
        connection: Connection,
        context: &mut Context<Self>,
    ) {
        self.hang_up(context);
        self.stop_searching(context);
        self.learn_members(view);
        self.announce(view);

        let (frames, queued) = mpsc::channel(2 * MAX_OPEN_CALLS);
        let ours = frames.downgrade();
        let replies = connection
            .replies
            .map(|frame| Ok(codec::decode(&frame?)?))
            .chain(stream::iter([Err(io::ErrorKind::UnexpectedEof.into())]))
            .into_actor(self)
            .map(move |reply, link, context| {
                // Replies that were buffered when we hung up may come from a deposed leader.
                if ours.strong_count() > 0 {
                    link.receive(reply, context);
                }
            });
        let writer = write_frames(connection.calls, queued).into_actor(self);
        let tasks = [context.spawn(replies.finish()), context.spawn(writer)];
        let (address, pulse) = (address.clone(), Pulse::new(Instant::now()));
        self.leader = Some(Leader { frames, tasks, address, pulse });
        self.tick_by(Instant::now(), context);

        let open: Vec<_> = self.open.iter().map(|(id, call)| (*id, call.request.clone())).collect();
        for (id, request) in open {
            self.transmit(id, request, context);
        }
    }

    fn announce(&self, view: &View) {
        let reign = Reign::of(view);
        self.reign.send_if_modified(|known| std::mem::replace(known, reign) != reign);
    }

    fn learn_members(&mut self, view: &View) {
        // A master that waits to be added knows of none.
        if !view.members.is_empty() {
            let members = view.members.iter().take(MAX_LEARNED_MEMBERS);
            self.members = members.map(|member| member.address.clone()).collect();
        }
    }

    /// The refusal to report, once some address has refused us and no other gives hope.
    fn denial(&self) -> Option<LinkError> {
        let mut denial = None;
        for (address, probe) in &self.probes {
            match probe.trouble.as_ref()? {
                Trouble::NotLeading => return None,
                Trouble::Unreachable(_) => {}
                Trouble::Denied(why) => denial = Some(format!("cannot use {address}: {why}")),
            }
        }
        denial.filter(|_| self.leader.is_none()).map(LinkError::Denied)
    }

    fn why_unanswered(&self) -> LinkError {
        if self.leader.is_some() {
            return LinkError::TimedOut;
        }
        let (mut seen, mut remedy) =
            (Vec::new(), "start one with `kvmesh up`, or set --master or KVMESH_MASTER");
        for (address, probe) in &self.probes {
            let what = match &probe.trouble {
                None => "no answer",
                Some(Trouble::Unreachable(why) | Trouble::Denied(why)) => why,
                Some(Trouble::NotLeading) => {
                    remedy = "a majority of the masters must be running and in touch";
                    "not the leader"
                }
            };
            seen.push(format!("{address}: {what}"));
        }
        LinkError::NoLeader(format!("{}; {remedy}", seen.join(", ")))
    }
}

/// Sends everything that is queued in one write, so that concurrent callers share a round trip.
async fn write_frames(mut socket: OwnedWriteHalf, mut queued: mpsc::Receiver<Vec<u8>>) {
    let mut frames = Vec::new();
    while queued.recv_many(&mut frames, FRAMES_PER_WRITE).await > 0 {
        let joined = frames.drain(..).reduce(|mut joined, frame| {
            joined.extend(frame);
            joined
        });
        // The reading half notices a broken connection.
        if socket.write_all(&joined.unwrap_or_default()).await.is_err() {
            return;
        }
    }
}

impl Actor for LinkActor {
    type Context = Context<Self>;

    fn started(&mut self, context: &mut Context<Self>) {
        context.set_mailbox_capacity(MAX_OPEN_CALLS);
        self.search(context);
    }
}

impl Handler<OpenCall> for LinkActor {
    type Result = ();

    fn handle(&mut self, call: OpenCall, context: &mut Context<Self>) {
        if self.open.len() >= MAX_OPEN_CALLS {
            return (call.done)(Err(too_many_calls()));
        }
        self.last_id += 1;
        self.tick_by(call.overdue_at, context);
        let request = call.request.clone();
        self.open.insert(self.last_id, call);
        self.transmit(self.last_id, request, context);
    }
}

/// Asks for one more line to the leader.
pub(super) struct WantLine;

impl Message for WantLine {
    type Result = ();
}

impl Handler<WantLine> for LinkActor {
    type Result = ();

    fn handle(&mut self, _: WantLine, context: &mut Context<Self>) {
        let (Some(leader), Some(reign)) = (&self.leader, *self.reign.borrow()) else { return };
        let opening = open_line(leader.address.clone(), self.greeter.clone(), reign);
        context.spawn(opening.into_actor(self).map(move |socket, link, _| {
            let is_current = link.leader.is_some() && *link.reign.borrow() == Some(reign);
            socket.into_iter().filter(|_| is_current).for_each(|socket| link.lines.add(socket));
        }));
    }
}

/// Says that a request on a line is overdue.
pub(super) struct Concern;

impl Message for Concern {
    type Result = ();
}

impl Handler<Concern> for LinkActor {
    type Result = ();

    fn handle(&mut self, _: Concern, context: &mut Context<Self>) {
        self.watch_leader(Some(Instant::now()), context);
    }
}

impl Drop for LinkActor {
    fn drop(&mut self) {
        self.lines.outdate();
    }
}
