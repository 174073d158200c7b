//! The background task of a `MasterClient`: timers, the search for the leader, and leftover I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::LocalBoxFuture;
use futures_util::stream::{FuturesUnordered, LocalBoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use kvmesh_protocol::{Member, View};
use kvmesh_wire::handshake::Greeter;
use kvmesh_wire::{Address, Addresses, ClusterId};
use tokio::io::unix::AsyncFd;
use tokio::sync::watch;
use tokio::time::sleep_until;

use crate::connection::Connection;
use crate::discovery::{Dialled, ProbeResult, probe, through};
use crate::error::RpcError;

const MAX_LEARNED_MEMBERS: usize = 32;
/// How long followers must name a leader that we cannot reach before one is asked to relay. They
/// replace a dead one sooner.
const RELAY_AFTER: Duration = Duration::from_millis(600);
/// The pause between attempts at the direct path, while a follower relays.
const DIRECT_PAUSE: Duration = Duration::from_secs(2);

type Probes = SelectAll<LocalBoxStream<'static, (Address, ProbeResult)>>;
/// A follower, and the leader that it led to.
type RelayAttempt = LocalBoxFuture<'static, Option<(Address, View, Dialled)>>;

/// One leader's term. What a leader keeps only in memory, such as holds, ends with it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct LeaderTerm {
    /// The cluster that it leads.
    pub cluster: ClusterId,
    /// Its Raft term.
    pub term: u64,
}

/// Why the last attempt at an address found no leader.
enum ProbeFailure {
    NotLeading,
    Unreachable(String),
    Denied(String),
}

pub(crate) struct Driver {
    connection: Arc<Connection>,
    greeter: Greeter,
    /// The addresses that the user gave, and those that masters have named.
    seeds: Vec<Address>,
    members: Vec<Address>,
    term: watch::Sender<Option<LeaderTerm>>,
    /// Where the connection leads, if there is one.
    leader: Option<Address>,
    probes: Probes,
    /// The addresses that `probes` covers.
    probed: BTreeMap<Address, Option<ProbeFailure>>,
    /// The latest term for which a follower has named a leader in this search, and since when.
    named_since: Option<(u64, Instant)>,
    /// At most one, so that an overloaded leader gets few extra handshakes.
    relay_attempt: FuturesUnordered<RelayAttempt>,
    /// Looks for the direct path. It is empty unless the connection is relayed.
    direct_probes: Probes,
}

impl Driver {
    pub fn new(
        connection: Arc<Connection>,
        seeds: &Addresses,
        greeter: Greeter,
        term: watch::Sender<Option<LeaderTerm>>,
    ) -> Self {
        let (seeds, (members, leader, probes, probed)) =
            (seeds.as_slice().to_vec(), Default::default());
        let (named_since, relay_attempt, direct_probes) = Default::default();
        Self {
            connection,
            greeter,
            seeds,
            members,
            term,
            leader,
            probes,
            probed,
            named_since,
            relay_attempt,
            direct_probes,
        }
    }

    /// Runs until the runtime stops. `epoll` is the connection's.
    pub async fn run(mut self, epoll: AsyncFd<Arc<OwnedFd>>) {
        let connection = self.connection.clone();
        self.search();
        loop {
            let next_tick = self.step();
            let tick = async {
                match next_tick {
                    Some(due) => sleep_until(due.into()).await,
                    None => std::future::pending().await,
                }
            };
            tokio::select! {
                ready = epoll.readable() => match ready {
                    Ok(mut ready) => ready.clear_ready(),
                    Err(_) => return,
                },
                // This may be ready at once, and the thread's other tasks need their turn.
                () = connection.wake_driver.notified() => tokio::task::yield_now().await,
                () = tick => {}
                Some((address, result)) = self.probes.next() => self.consider(address, result),
                Some(relayed) = self.relay_attempt.next() => self.consider_relayed(relayed),
                Some((address, result)) = self.direct_probes.next() => {
                    self.consider_direct(address, result);
                }
            }
        }
    }

    /// Does whatever is due, and returns the time of the next tick.
    fn step(&mut self) -> Option<Instant> {
        // Reading comes first, so that an answer which has arrived is not taken for silence.
        self.connection.drive();
        let (should_search, view, awaits_ping, next_tick) = self.connection.with_calls(|calls| {
            let should_search = calls.tick(Instant::now(), || self.why_no_leader());
            let awaits_ping = calls.detector().map(|detector| detector.awaits_ping());
            (should_search, calls.view.take(), awaits_ping, calls.next_tick())
        });
        if let Some(view) = view {
            self.learn_members(&view);
            if awaits_ping.is_some() {
                self.publish_term(&view);
            }
        }
        match awaits_ping {
            // The connection is lost. Probes that began before run at the pace for a slow leader.
            None if self.leader.take().is_some() => {
                self.direct_probes.clear();
                self.stop_searching();
                self.search();
            }
            Some(false) => self.stop_searching(),
            // The connection stays until the search finds a newer leader.
            Some(true) if should_search => self.search(),
            _ => {}
        }
        next_tick
    }

    /// The pause between probes while the leader may only be slow, or `None` once it is given up.
    fn slow_leader_pause(&self) -> Option<Duration> {
        self.connection.with_calls(|calls| {
            let detector = calls.detector().filter(|it| !it.is_given_up(Instant::now()));
            detector.map(|detector| detector.search_pause())
        })
    }

    /// Probes every known address that is not being probed yet.
    fn search(&mut self) {
        let pause = self.slow_leader_pause();
        // A leader that is only slow would be no quicker on a second connection.
        let skipped = self.leader.as_ref().filter(|_| pause.is_some());
        for address in self.seeds.iter().chain(&self.members).filter(|it| Some(*it) != skipped) {
            self.probed.entry(address.clone()).or_insert_with(|| {
                let attempts =
                    probe(address.clone(), self.greeter.clone(), pause.unwrap_or_default());
                self.probes.push(attempts.boxed_local());
                None
            });
        }
    }

    fn stop_searching(&mut self) {
        self.probes.clear();
        self.probed.clear();
        self.relay_attempt.clear();
        self.named_since = None;
    }

    fn consider(&mut self, address: Address, result: ProbeResult) {
        let failure = match result {
            ProbeResult::Leader(view, dialled) if self.should_follow(&view) => {
                return self.follow(address, &view, *dialled);
            }
            ProbeResult::Leader(..) => ProbeFailure::NotLeading,
            ProbeResult::Follower(view, can_relay) => {
                self.learn_members(&view);
                self.search();
                if can_relay {
                    self.relay_if_due(&address, &view);
                }
                ProbeFailure::NotLeading
            }
            ProbeResult::Unreachable(why) | ProbeResult::UnknownCredential(why) => {
                ProbeFailure::Unreachable(why)
            }
            ProbeResult::Denied(why) => ProbeFailure::Denied(why),
        };
        self.probed.insert(address, Some(failure));
        if let Some(denial) = self.denial() {
            self.connection.with_calls(|calls| calls.fail_all(&denial));
        }
    }

    /// Asks `follower` to relay, if it has a leader that we have not reached in a while.
    fn relay_if_due(&mut self, follower: &Address, view: &View) {
        let is_leader = |member: &&Member| Some(member.id) == view.leader && member.id != view.id;
        let Some(leader) = view.members.iter().find(is_leader) else { return };
        self.named_since.take_if(|(term, _)| *term < view.term);
        let (_, since) = *self.named_since.get_or_insert((view.term, Instant::now()));
        if since.elapsed() >= RELAY_AFTER
            && self.relay_attempt.is_empty()
            && self.should_follow(view)
        {
            let (follower, greeter) = (follower.clone(), self.greeter.clone());
            let leader = leader.address.clone();
            let attempt = async move {
                let (view, dialled) = through(&follower, &leader, &greeter).await?;
                Some((follower, view, dialled))
            };
            self.relay_attempt.push(attempt.boxed_local());
        }
    }

    fn consider_relayed(&mut self, relayed: Option<(Address, View, Dialled)>) {
        let Some((follower, view, dialled)) = relayed.filter(|it| self.should_follow(&it.1)) else {
            self.named_since = None;
            return;
        };
        let leader = view.members.iter().find(|member| member.id == view.id);
        let leader = leader.map_or(&follower, |member| &member.address).clone();
        tracing::warn!(
            "cannot reach the leading master at {leader}, so calls go through {follower}; check \
             the network between this host and the leader"
        );
        self.follow(leader, &view, dialled);
        for address in self.seeds.iter().chain(&self.members).collect::<BTreeSet<_>>() {
            let attempts = probe(address.clone(), self.greeter.clone(), DIRECT_PAUSE);
            self.direct_probes.push(attempts.boxed_local());
        }
    }

    /// Leaves a relay, though it works, for a direct connection to the same leader or a later one.
    fn consider_direct(&mut self, address: Address, result: ProbeResult) {
        let known = *self.term.borrow();
        if let ProbeResult::Leader(view, dialled) = result
            && known.is_some_and(|it| view.cluster == Some(it.cluster) && view.term >= it.term)
        {
            tracing::info!("the leading master at {address} is reached directly again");
            self.follow(address, &view, *dialled);
        }
    }

    /// Within one cluster, the term of the followed leader never goes down.
    fn should_follow(&self, view: &View) -> bool {
        let is_free = self.slow_leader_pause().is_none();
        match *self.term.borrow() {
            Some(known) if view.cluster == Some(known.cluster) => {
                view.term > known.term || (view.term == known.term && is_free)
            }
            _ => is_free,
        }
    }

    fn follow(&mut self, address: Address, view: &View, Dialled { stream, version }: Dialled) {
        let Ok(stream) = stream.into_std() else { return };
        self.stop_searching();
        self.direct_probes.clear();
        self.learn_members(view);
        self.publish_term(view);
        self.connection.replace_socket(stream, version);
        self.leader = Some(address);
    }

    fn publish_term(&self, view: &View) {
        let term = view.cluster.map(|cluster| LeaderTerm { cluster, term: view.term });
        self.term.send_if_modified(|known| std::mem::replace(known, term) != term);
    }

    fn learn_members(&mut self, view: &View) {
        // A master that waits to be added knows of none.
        if !view.members.is_empty() {
            let members = view.members.iter().take(MAX_LEARNED_MEMBERS);
            self.members = members.map(|member| member.address.clone()).collect();
        }
    }

    /// The error for all calls, once some address has refused us and the others are unreachable.
    fn denial(&self) -> Option<RpcError> {
        let mut denial = None;
        for (address, failure) in &self.probed {
            match failure.as_ref()? {
                ProbeFailure::NotLeading => return None,
                ProbeFailure::Unreachable(_) => {}
                ProbeFailure::Denied(why) => denial = Some(format!("cannot use {address}: {why}")),
            }
        }
        denial.filter(|_| self.leader.is_none()).map(RpcError::Denied)
    }

    fn why_no_leader(&self) -> RpcError {
        // The connection broke a moment ago, and no search has begun.
        if self.probed.is_empty() {
            return RpcError::TimedOut;
        }
        let mut unresolved = 0;
        let (mut seen, mut remedy) =
            (Vec::new(), "start one with `kvmesh up`, or set --master or KVMESH_MASTER");
        for (address, failure) in &self.probed {
            let what = match failure {
                None => "no answer",
                Some(ProbeFailure::Unreachable(why)) if why.starts_with("cannot resolve") => {
                    unresolved += 1;
                    why
                }
                Some(ProbeFailure::Unreachable(why) | ProbeFailure::Denied(why)) => why,
                Some(ProbeFailure::NotLeading) => {
                    remedy = "a majority of the masters must be running and in touch";
                    "not the leader"
                }
            };
            seen.push(format!("{address}: {what}"));
        }
        if unresolved == seen.len() {
            remedy = "check those names, and DNS";
        }
        RpcError::NoLeader(format!("{}; {remedy}", seen.join(", ")))
    }
}

impl Drop for Driver {
    fn drop(&mut self) {
        self.connection.close();
    }
}
