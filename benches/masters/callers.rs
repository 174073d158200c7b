//! Stores and clients, as far as a master can tell. Each has a real connection of its own.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};

use kvmesh_protocol::*;
use kvmesh_rpc::{MasterClient, RpcError, SystemThread};
use kvmesh_wire::handshake::{Greeter, Role};
use kvmesh_wire::{Addresses, Epoch, Incarnation, RegionId, Trust};
use tokio::net::TcpListener;
use tokio::task::JoinHandle;

pub const OBJECT_BYTES: u64 = 4096;
pub const PROMPT_KEYS: u64 = 128;

const NAMESPACE: &str = "bench";
const HEARTBEAT: Duration = Duration::from_millis(500);
pub const TIMEOUT: Duration = Duration::from_secs(120);

/// Clients on one thread. Dropping it ends them, and all that was spawned there.
pub struct Callers {
    thread: SystemThread,
    pub clients: Vec<MasterClient>,
}

impl Callers {
    /// Returns once every client has found the leader.
    pub fn connect(masters: &str, count: usize) -> Self {
        let masters: Addresses = masters.parse().unwrap();
        let (found, clients) = tokio::sync::oneshot::channel();
        let connect = async move {
            let mut clients = Vec::new();
            // In turn, because this one thread stands in for as many machines.
            for _ in 0..count {
                let client = MasterClient::start(
                    &masters,
                    Trust::default(),
                    Incarnation::mint(),
                    Default::default(),
                )
                .unwrap();
                client.leader_term().wait_for(Option::is_some).await.unwrap();
                clients.push(client);
            }
            _ = found.send(clients);
        };
        let start = || {
            tokio::task::spawn_local(connect);
            Ok(())
        };
        let (thread, ()) = SystemThread::spawn("callers", 1, start).unwrap();
        Self { thread, clients: clients.blocking_recv().unwrap() }
    }

    /// Starts `work` for every client.
    pub fn spawn<F>(&self, work: impl Fn(MasterClient) -> F) -> Vec<JoinHandle<F::Output>>
    where
        F: Future<Output: Send + 'static> + Send + 'static,
    {
        self.clients
            .iter()
            .map(|client| self.thread.runtime().spawn(work(client.clone())))
            .collect()
    }

    /// Runs `work` on the clients' thread, and waits for it.
    pub fn run<T: Send + 'static>(&self, work: impl Future<Output = T> + Send + 'static) -> T {
        self.block_on(self.thread.runtime().spawn(work)).unwrap()
    }

    pub fn finish<T>(&self, tasks: Vec<JoinHandle<T>>) -> Vec<T> {
        tasks.into_iter().map(|task| self.block_on(task).unwrap()).collect()
    }

    pub fn block_on<T>(&self, work: impl Future<Output = T>) -> T {
        self.thread.runtime().block_on(work)
    }

    /// Makes every client a store, and returns once all have joined.
    pub fn become_stores(&self, objects_each: u64) {
        self.finish(self.spawn(|client| join(client, objects_each * OBJECT_BYTES)));
    }
}

pub async fn call(client: &MasterClient, request: Request) -> Response {
    client.call(request, Instant::now() + TIMEOUT).await.unwrap()
}

async fn join(client: MasterClient, bytes: u64) {
    let (listener, incarnation) =
        (TcpListener::bind("127.0.0.1:0").await.unwrap(), Incarnation::mint());
    let address = listener.local_addr().unwrap();
    tokio::spawn(async move {
        let greeter = Greeter::new(Trust::default(), Role::Engine, incarnation);
        while let Ok((stream, _)) = listener.accept().await {
            _ = greeter.accept(stream).await;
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
    let Response::Joined(member) = call(&client, Request::Join(join)).await else { unreachable!() };
    tokio::spawn(async move {
        let mut reports = Vec::new();
        loop {
            let poll = Request::Poll(Poll {
                member,
                working: Vec::new(),
                reports,
                disk_faults: Default::default(),
            });
            let answer = client.call(poll, Instant::now() + TIMEOUT).await;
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
    format!("{:016x}", twox_hash::XxHash3_64::oneshot(&number.to_le_bytes())).repeat(4)
}

pub fn lookup_request(numbers: impl Iterator<Item = u64>) -> Request {
    let (keys, purpose) =
        (numbers.map(key).collect(), Purpose::Lookup { prefix: false, placements: false });
    Request::Locate(Locate {
        namespace: NAMESPACE.into(),
        keys,
        purpose,
        hold: None,
        unpacks: true.into(),
    })
}

/// Asks for keys, in as many requests at once as they need.
pub async fn locate(client: &MasterClient, numbers: Range<u64>, purpose: Purpose) -> Vec<Located> {
    let deadline = Instant::now() + TIMEOUT;
    let ask = |first| {
        let keys = (first..numbers.end).take(limits::MAX_KEYS_PER_REQUEST).map(key).collect();
        let locate =
            Locate { namespace: NAMESPACE.into(), keys, purpose, hold: None, unpacks: true.into() };
        client.call(Request::Locate(locate), deadline)
    };
    let mut answers = Vec::new();
    for call in numbers.clone().step_by(limits::MAX_KEYS_PER_REQUEST).map(ask).collect::<Vec<_>>() {
        let Response::Located(located) = call.await.unwrap() else { unreachable!() };
        answers.push(located);
    }
    answers
}

pub async fn lookup(client: &MasterClient, numbers: Range<u64>) -> usize {
    let answers =
        locate(client, numbers, Purpose::Lookup { prefix: false, placements: false }).await;
    answers.iter().flat_map(|it| &it.found).filter(|found| **found != Found::Missing).count()
}

/// A get's two round trips.
pub async fn get(client: &MasterClient, numbers: Range<u64>) {
    for Located { cluster, found, .. } in locate(client, numbers, Purpose::Get).await {
        let replica = |found| match found {
            Found::At(location) => Some((location.slot, location.placements[0].replica)),
            _ => None,
        };
        let replicas = found.into_iter().filter_map(replica).collect();
        call(client, Request::Confirm(Confirm { cluster, replicas })).await;
    }
}

/// Puts keys that nobody has put before.
pub struct Writer {
    client: MasterClient,
    epoch: Epoch,
    sequence: u64,
    next_key: Arc<AtomicU64>,
}

impl Writer {
    pub async fn open(client: MasterClient, next_key: Arc<AtomicU64>) -> Self {
        let Response::Epoch(epoch) = call(&client, Request::OpenEpoch).await else {
            unreachable!()
        };
        Self { client, epoch, sequence: 0, next_key }
    }

    /// Like a real client, it carries on under a new epoch if it was given up.
    pub async fn put(&mut self, count: u64) -> Range<u64> {
        let first = self.next_key.fetch_add(count, Ordering::Relaxed);
        loop {
            match self.try_put(first..first + count).await {
                Ok(()) => return first..first + count,
                Err(RpcError::Refused(Refusal::EpochEnded)) => {
                    *self = Self::open(self.client.clone(), self.next_key.clone()).await;
                }
                Err(error) => panic!("{error}"),
            }
        }
    }

    async fn try_put(&mut self, numbers: Range<u64>) -> Result<(), RpcError> {
        self.sequence += 1;
        let id =
            WriteId { epoch: self.epoch, sequence: self.sequence, settled_below: self.sequence };
        let object = |number| {
            let parent = if number % PROMPT_KEYS == 0 { Parent::None } else { Parent::Previous };
            NewObject { key: key(number).as_str().into(), size: OBJECT_BYTES, parent, group: None }
        };
        let objects: Vec<_> = numbers.map(object).collect();
        let (count, deadline) = (objects.len(), Instant::now() + TIMEOUT);
        let reserve = Reserve { id, terms: PutTerms::plain(NAMESPACE), objects };
        let reserved = self.client.call(Request::Reserve(reserve), deadline).await?;
        let commit = Commit { id, landings: vec![Landing::Landed; count] };
        let committed = self.client.call(Request::Commit(commit), deadline).await?;
        assert!(committed == Response::Flags(vec![true; count]), "{reserved:?}");
        Ok(())
    }

    /// Waits, with the heartbeats of a real client.
    pub async fn rest_until(&self, end: Instant) {
        while Instant::now() + HEARTBEAT < end {
            tokio::time::sleep(HEARTBEAT).await;
            self.client.send(Request::KeepEpoch(self.keep()), Instant::now() + 2 * HEARTBEAT, drop);
        }
        tokio::time::sleep_until(end.into()).await;
    }

    pub async fn close(self) {
        call(&self.client, Request::EndEpoch(self.keep())).await;
    }

    fn keep(&self) -> KeepEpoch {
        KeepEpoch { epoch: self.epoch, settled_below: self.sequence + 1 }
    }
}
