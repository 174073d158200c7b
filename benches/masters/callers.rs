//! Stores and clients, as far as a master can tell. Each has a real link of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvmesh_protocol::link::{Link, LinkError, SystemThread};
use kvmesh_protocol::*;
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Addresses, Epoch, Incarnation, RegionId, Trust};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub const OBJECT_BYTES: u64 = 4096;
pub const PROMPT_KEYS: u64 = 128;

const NAMESPACE: &str = "bench";
const HEARTBEAT: Duration = Duration::from_millis(500);
const PATIENCE: Duration = Duration::from_secs(120);

/// Links on one thread. Dropping it ends them, and all that was spawned there.
pub struct Callers {
    thread: SystemThread,
    pub links: Vec<Link>,
}

impl Callers {
    /// Returns once every link has found the leader.
    pub fn connect(masters: &str, count: usize) -> Self {
        let masters: Addresses = masters.parse().unwrap();
        let (found, links) = tokio::sync::oneshot::channel();
        let connect = async move {
            let mut links = Vec::new();
            // In turn, because this one thread stands in for as many machines.
            for _ in 0..count {
                let link = Link::start(&masters, Trust::default(), Incarnation::mint());
                link.reign().wait_for(Option::is_some).await.unwrap();
                links.push(link);
            }
            _ = found.send(links);
        };
        let start = || drop(tokio::task::spawn_local(connect));
        let (thread, ()) = SystemThread::spawn("callers", 1, start).unwrap();
        Self { thread, links: links.blocking_recv().unwrap() }
    }

    /// Starts `work` for every link.
    pub fn spawn<F>(&self, work: impl Fn(Link) -> F) -> Vec<JoinHandle<F::Output>>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.links.iter().map(|link| self.thread.runtime().spawn(work(link.clone()))).collect()
    }

    pub fn finish<T>(&self, tasks: Vec<JoinHandle<T>>) -> Vec<T> {
        tasks.into_iter().map(|task| self.block_on(task).unwrap()).collect()
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.thread.runtime().block_on(work)
    }

    /// Makes every link a store, and returns once all have joined.
    pub fn become_stores(&self, objects_each: u64) {
        self.finish(self.spawn(|link| join(link, objects_each * OBJECT_BYTES)));
    }
}

pub async fn call(link: &Link, request: Request) -> Response {
    link.call(request, Instant::now() + PATIENCE).await.unwrap()
}

async fn join(link: Link, bytes: u64) {
    let (listener, incarnation) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Incarnation::mint());
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let greeter = Greeter::new(Trust::default(), Role::Engine, incarnation);
        while let Ok((mut stream, _)) = listener.accept().await {
            _ = greeter.answer_async(&mut stream).await;
        }
    });
    let join = Join {
        address: address.into(),
        incarnation,
        host: format!("host-{}", address.port()),
        labels: Default::default(),
        segments: vec![SegmentOffer { region: RegionId(1), tier: Tier::Dram, bytes }],
        disks: Vec::new(),
    };
    let Response::Joined(member) = call(&link, Request::Join(join)).await else { unreachable!() };
    tokio::spawn(async move {
        let mut reports = Vec::new();
        loop {
            let poll = Request::Poll(Poll { member, working: Vec::new(), reports });
            let answer = link.call(poll, Instant::now() + PATIENCE).await;
            let Ok(Response::Orders(orders)) = answer else { return };
            let report = |order| match order {
                Order::Fence(epoch) => Some(Report::Fenced(epoch)),
                Order::Copy(copy) => Some(Report::Copied(copy.replica, Copied::InMemory)),
                Order::Discard(..) => None,
            };
            reports = orders.into_iter().filter_map(report).collect();
        }
    });
}

fn key(number: u64) -> String {
    format!("{:016x}", xxhash_rust::xxh3::xxh3_64(&number.to_le_bytes())).repeat(4)
}

/// Asks for keys, in as many requests at once as they need.
pub async fn locate(link: &Link, numbers: Range<u64>, purpose: Purpose) -> Vec<Located> {
    let deadline = Instant::now() + PATIENCE;
    let ask = |first| {
        let keys = (first..numbers.end).take(limits::MAX_KEYS_PER_REQUEST).map(key).collect();
        let locate = Locate { namespace: NAMESPACE.into(), keys, purpose, hold: None };
        link.call(Request::Locate(locate), deadline)
    };
    let mut answers = Vec::new();
    for call in numbers.clone().step_by(limits::MAX_KEYS_PER_REQUEST).map(ask).collect::<Vec<_>>() {
        let Response::Located(located) = call.await.unwrap() else { unreachable!() };
        answers.push(located);
    }
    answers
}

pub async fn lookup(link: &Link, numbers: Range<u64>) -> usize {
    let answers = locate(link, numbers, Purpose::Lookup { prefix: false, placements: false }).await;
    answers.iter().flat_map(|it| &it.found).filter(|found| **found != Found::Missing).count()
}

/// A get's two round trips.
pub async fn get(link: &Link, numbers: Range<u64>) {
    for Located { cluster, found, .. } in locate(link, numbers, Purpose::Get).await {
        let replica = |found| match found {
            Found::At(location) => Some((location.slot, location.placements[0].replica)),
            _ => None,
        };
        let replicas = found.into_iter().filter_map(replica).collect();
        call(link, Request::Confirm(Confirm { cluster, replicas })).await;
    }
}

/// Puts keys that nobody has put before.
pub struct Writer {
    link: Link,
    epoch: Epoch,
    sequence: u64,
    next_key: Arc<AtomicU64>,
}

impl Writer {
    pub async fn open(link: Link, next_key: Arc<AtomicU64>) -> Self {
        let Response::Epoch(epoch) = call(&link, Request::OpenEpoch).await else { unreachable!() };
        Self { link, epoch, sequence: 0, next_key }
    }

    /// Like a real client, it carries on under a new epoch if it was given up.
    pub async fn put(&mut self, count: u64) -> Range<u64> {
        let first = self.next_key.fetch_add(count, Ordering::Relaxed);
        loop {
            match self.try_put(first..first + count).await {
                Ok(()) => return first..first + count,
                Err(LinkError::Refused(Refusal::EpochEnded)) => {
                    *self = Self::open(self.link.clone(), self.next_key.clone()).await;
                }
                Err(error) => panic!("{error}"),
            }
        }
    }

    async fn try_put(&mut self, numbers: Range<u64>) -> Result<(), LinkError> {
        self.sequence += 1;
        let id =
            WriteId { epoch: self.epoch, sequence: self.sequence, settled_below: self.sequence };
        let object = |number| {
            let parent = if number % PROMPT_KEYS == 0 { Parent::None } else { Parent::Previous };
            NewObject { key: key(number).as_str().into(), size: OBJECT_BYTES, parent, group: None }
        };
        let objects: Vec<_> = numbers.map(object).collect();
        let (count, deadline) = (objects.len(), Instant::now() + PATIENCE);
        let reserve = Reserve { id, terms: PutTerms::plain(NAMESPACE), objects };
        let reserved = self.link.call(Request::Reserve(reserve), deadline).await?;
        let commit = Commit { id, landings: vec![Landing::Landed; count] };
        let committed = self.link.call(Request::Commit(commit), deadline).await?;
        assert!(committed == Response::Flags(vec![true; count]), "{reserved:?}");
        Ok(())
    }

    /// Waits, with the heartbeats of a real client.
    pub async fn rest_until(&self, end: Instant) {
        while Instant::now() + HEARTBEAT < end {
            tokio::time::sleep(HEARTBEAT).await;
            self.link.send(Request::KeepEpoch(self.keep()), Instant::now() + 2 * HEARTBEAT, drop);
        }
        tokio::time::sleep_until(end.into()).await;
    }

    pub async fn close(self) {
        call(&self.link, Request::EndEpoch(self.keep())).await;
    }

    fn keep(&self) -> KeepEpoch {
        KeepEpoch { epoch: self.epoch, settled_below: self.sequence + 1 }
    }
}
