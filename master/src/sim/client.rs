//! A model client. It follows the protocol, stalls and cancels at the worst moments, and checks all
//! it reads.

use std::collections::BTreeMap;

use kvmesh_protocol::wire::{ClusterId, Incarnation};
use kvmesh_protocol::{
    Commit, Confirm, Edit, EditKeys, Found, Grant, Keys, Landing, LinkFault, LinkReport, Locate,
    Located, NewObject, Parent, Pin, Purpose, PutTerms, Request, Reserve, Reserved, Response,
    Route, StoreId, StoreState,
};

use super::host::WRITER_TIMEOUT_MS;
use super::links::{LinkState, SETTLING_MS, store_number};
use super::oracle::{Acknowledged, CELL_BYTES, Value, Write};
use super::task::Task;
use super::world::Event;
use super::writer::{Stop, Writer};
use super::{Bug, CLIENTS, STORES};

pub const NAMESPACE: &str = "simulated";

/// Keys below this are put by everyone, and the first put wins. Each client has this many more
/// that only it replaces and removes, so that their history is known.
const KEYS: u64 = 8;
/// How many of a client's own keys are pinned.
const PINNED_KEYS: u64 = 2;
const CROWD_READS: usize = 16;

/// Long enough to outwait a stalled writer of the same key.
const TIMEOUT_MS: u64 = 3 * WRITER_TIMEOUT_MS;
/// How long a client waits for a store before it tries another.
const PATIENCE_MS: u64 = 100;

struct Client {
    task: Task,
    writer: Writer,
    cluster: Option<ClusterId>,
    /// Until when, in ms, and why.
    avoided: BTreeMap<StoreId, (u64, LinkFault)>,
    reported: Option<Vec<(StoreId, LinkFault)>>,
}

/// Every key that the clients use.
pub fn all_keys() -> Keys {
    (0..KEYS * (1 + CLIENTS as u64)).map(|key| key.to_string()).collect()
}

pub async fn run(task: Task) {
    task.world().oracle.busy_tasks += 1;
    let first_own = {
        let acknowledged = &mut task.world().oracle.acknowledged;
        let first = KEYS + acknowledged.len() as u64;
        acknowledged.extend((first..first + KEYS).map(|key| (key, Acknowledged::default())));
        first
    };
    let (writer, avoided) = Default::default();
    let mut client = Client { task, writer, cluster: None, avoided, reported: None };
    while client.task.in_fault_phase() {
        let task = &client.task;
        let own = first_own + task.random(0..KEYS).min(task.random(0..KEYS));
        let known_keys = KEYS + task.world().oracle.acknowledged.len() as u64;
        let (shared, any) = (task.random(0..KEYS), task.random(0..known_keys));
        match task.random(0..16) {
            0..6 => _ = client.put(own).await,
            6..9 => _ = client.put(shared).await,
            9 => client.remove(own).await,
            10 => client.read_as_a_crowd(any).await,
            _ => _ = client.get(any).await,
        }
        client.task.sleep_within(0..50).await;
    }
    for key in first_own..first_own + KEYS {
        client.get(key).await;
    }
    while !(client.put(first_own).await && client.get(first_own).await) {
        client.task.sleep(100).await;
    }
    client.task.world().oracle.busy_tasks -= 1;
}

impl Client {
    fn now_ms(&self) -> u64 {
        self.task.world().now_ms
    }

    fn faults(&self) -> Vec<(StoreId, LinkFault)> {
        let current = self.avoided.iter().filter(|(_, (until_ms, _))| *until_ms > self.now_ms());
        current.map(|(store, (_, fault))| (*store, *fault)).collect()
    }

    fn avoided(&self) -> Vec<StoreId> {
        self.faults().into_iter().map(|(store, _)| store).collect()
    }

    fn give_up_on(&mut self, route: &Route) {
        let is_slow = self.link(route) == LinkState::Slow;
        let fault = if is_slow { LinkFault::Slow } else { LinkFault::Unreachable };
        self.avoided.insert(route.store, (self.now_ms() + SETTLING_MS / 2, fault));
    }

    /// Tells the leader which stores it avoids, whenever that has changed.
    fn report_links(&mut self) {
        let (Some(cluster), faults) = (self.cluster, self.faults()) else { return };
        if self.reported.replace(faults.clone()).as_ref() == Some(&faults) {
            return;
        }
        let condemns = self.task.has_bug(Bug::OneClientCondemns) && !faults.is_empty();
        let hosts = if condemns { 2 * CLIENTS } else { 1 };
        for number in (self.task.id..).step_by(100).take(hosts) {
            let (client, host) = (Incarnation::from_bits(number as u128), number.to_string());
            let report = LinkReport {
                cluster,
                client,
                host,
                pid: 1,
                is_in_use: true,
                faults: faults.clone(),
            };
            self.task.send(Request::Links(report).into());
        }
    }

    fn link(&self, route: &Route) -> LinkState {
        self.task.world().health.link(self.task.id, store_number(route))
    }

    /// Sleeps briefly, or now and then for long enough that its epoch times out.
    async fn maybe_stall(&mut self) {
        if self.task.in_fault_phase() && self.task.one_in(25) {
            self.task.stall_within(0..3 * WRITER_TIMEOUT_MS).await;
        } else {
            self.task.sleep_within(0..3).await;
        }
    }

    /// Makes attempts until one ends the call, or time is up.
    async fn retry<T>(
        &mut self,
        attempt: impl AsyncFn(&mut Self) -> Result<T, Stop>,
    ) -> Result<T, Stop> {
        let deadline_ms = self.now_ms() + TIMEOUT_MS;
        loop {
            self.report_links();
            match attempt(self).await {
                Err(Stop::Failed) if self.now_ms() < deadline_ms => self.task.sleep(40).await,
                Err(Stop::Cancelled) => {
                    self.task.count("cancelled calls");
                    return Err(Stop::Cancelled);
                }
                result => return result,
            }
        }
    }

    /// Checks that a call succeeded, if `needed` of `stores` were healthy for this client throughout.
    fn judge(&self, call: &str, succeeded: bool, began_ms: u64, stores: &[usize], needed: usize) {
        let world = &mut *self.task.world();
        let is_healthy =
            |it: &&usize| world.health.path_healthy_since(self.task.id, **it, began_ms);
        if world.spares_masters && stores.iter().filter(is_healthy).count() >= needed {
            world.oracle.count("calls that had all they needed");
            if !succeeded {
                world.oracle.fail(format!("{call} failed, though all that it needed was healthy"));
            }
        }
    }

    /// From here on the key may be gone or elsewhere, whatever the outcome.
    fn begin_change(&self, key: u64) -> u64 {
        let oracle = &mut self.task.world().oracle;
        oracle.acknowledged.entry(key).and_modify(|acked| acked.kept_by.clear());
        oracle.mint()
    }

    async fn put(&mut self, key: u64) -> bool {
        let is_pinned = key >= KEYS && key % KEYS < PINNED_KEYS;
        let cells = self.task.random(1..if is_pinned { 4 } else { 14 });
        let value = Value { key, version: self.begin_change(key), cells };
        let terms = PutTerms {
            replicas: self.task.random(1..3) as u8,
            replace: key >= KEYS,
            pin: if is_pinned { Pin::Hard } else { Pin::None },
            ..PutTerms::plain(NAMESPACE)
        };
        let began_ms = self.now_ms();
        let result = self.retry(async |client| client.try_put(value, terms.clone()).await).await;
        if result != Err(Stop::Cancelled) {
            let stores = Vec::from_iter(0..STORES);
            self.judge("a put", result.is_ok(), began_ms, &stores, terms.replicas.into());
        }
        result.is_ok()
    }

    async fn try_put(&mut self, value: Value, terms: PutTerms) -> Result<(), Stop> {
        let (id, pin) = (self.writer.next_id(&mut self.task).await, terms.pin);
        let objects = vec![NewObject {
            key: value.key.to_string().as_str().into(),
            size: value.cells * CELL_BYTES,
            parent: Parent::None,
            group: None,
        }];
        let reserve = Reserve { id, terms: PutTerms { avoid: self.avoided(), ..terms }, objects };
        let Reserved { grants, routes } =
            match self.writer.call(&mut self.task, Request::Reserve(reserve)).await? {
                Response::Reserved(reserved) => reserved,
                other => self.task.unexpected(&other).await,
            };
        let placements = match &grants[0] {
            Grant::Write(placements) => placements,
            Grant::AlreadyStored => return Ok(()),
            _ => return Err(Stop::Failed),
        };
        let (mut writes, mut stores) = (Vec::new(), Vec::new());
        for placement in placements {
            let (route, extents) = (&routes[placement.route as usize], placement.extents.clone());
            let (replica, epoch, cells) = (placement.replica, Some(id.epoch), value.bytes());
            writes.push(Write { replica, epoch, region: route.region, extents, cells });
            stores.push(route.clone());
        }
        let (landing, stop) = self.write(&writes, &stores).await;
        let commit = Request::Commit(Commit { id, landings: vec![landing] });
        let response = self.writer.call(&mut self.task, commit).await;
        if landing == Landing::Unknown {
            self.writer = Writer::default();
        }
        if response? != Response::Flags(vec![true]) {
            return Err(stop);
        }
        self.task.count("acknowledged puts");
        let kept_by = if pin == Pin::Hard { stores } else { Vec::new() };
        let acked =
            Acknowledged { oldest: value.version, is_replicated: kept_by.len() > 1, kept_by };
        self.task.world().oracle.acknowledged.entry(value.key).and_modify(|it| *it = acked);
        Ok(())
    }

    /// Returns what became of the bytes, and how the attempt ends if they are not committed.
    async fn write(&mut self, writes: &[Write], routes: &[Route]) -> (Landing, Stop) {
        writes.iter().for_each(|write| self.task.world().oracle.begin_write(write));
        self.maybe_stall().await;
        let is_cancelled = self.task.in_fault_phase() && self.task.one_in(30);
        let faulty: Vec<_> =
            routes.iter().filter(|it| self.link(it) != LinkState::Healthy).collect();
        if is_cancelled || !faulty.is_empty() {
            let ms = self.task.random(0..3 * WRITER_TIMEOUT_MS);
            writes.iter().for_each(|write| self.task.world().after(ms, Event::Land(write.clone())));
            if is_cancelled {
                return (Landing::Unknown, Stop::Cancelled);
            }
            self.task.sleep(PATIENCE_MS).await;
            faulty.into_iter().for_each(|route| self.give_up_on(route));
            return (Landing::Unknown, Stop::Failed);
        }
        let mut landing = Landing::Landed;
        for (write, route) in writes.iter().zip(routes) {
            self.task.world().oracle.end_write(write);
            if !self.task.world().oracle.land(write) {
                landing = Landing::Dropped;
            }
            if !self.task.world().oracle.regions.contains_key(&route.region) {
                self.give_up_on(route);
            }
        }
        (landing, Stop::Failed)
    }

    async fn remove(&mut self, key: u64) {
        let (version, id) = (self.begin_change(key), self.writer.next_id(&mut self.task).await);
        let (namespace, keys) = (NAMESPACE.into(), Keys::from_iter([key.to_string()]));
        let edit = Request::Edit(EditKeys { id, namespace, keys, edit: Edit::Remove });
        match self.writer.call(&mut self.task, edit).await {
            Ok(Response::Edited(_)) => {
                let acknowledged = &mut self.task.world().oracle.acknowledged;
                acknowledged.entry(key).and_modify(|it| it.oldest = version);
            }
            Ok(other) => self.task.unexpected(&other).await,
            Err(_) => {}
        }
    }

    fn acknowledged(&self, key: u64) -> Acknowledged {
        self.task.world().oracle.acknowledged.get(&key).cloned().unwrap_or_default()
    }

    /// Whether it read the key.
    async fn get(&mut self, key: u64) -> bool {
        let (acked, began_ms) = (self.acknowledged(key), self.now_ms());
        let result = self.retry(async |client| client.try_get(key, acked.oldest).await).await;
        if self.acknowledged(key) == acked {
            let exists = |it: &&Route| self.task.world().oracle.regions.contains_key(&it.region);
            let stores: Vec<_> = acked.kept_by.iter().filter(exists).map(store_number).collect();
            self.judge("a get", result == Ok(true), began_ms, &stores, 1);
        }
        if result == Ok(false) {
            self.check_miss(key, &acked).await;
        }
        result == Ok(true)
    }

    /// Reads a key often enough to make it hot.
    async fn read_as_a_crowd(&mut self, key: u64) {
        for _ in 0..CROWD_READS {
            if !(self.task.in_fault_phase() && self.get(key).await) {
                return;
            }
        }
        if self.task.status().await.counters["hot_replicas_added"] > 0 {
            self.task.count("hot replicas");
        }
    }

    async fn locate(&mut self, key: u64) -> Located {
        let (namespace, keys) = (NAMESPACE.into(), Keys::from_iter([key.to_string()]));
        let locate = Request::Locate(Locate {
            namespace,
            keys,
            purpose: Purpose::Get,
            hold: None,
            unpacks: true.into(),
        });
        match self.task.call(locate).await {
            Response::Located(located) => located,
            other => self.task.unexpected(&other).await,
        }
    }

    /// Whether the key was there. No version before `oldest` may be read.
    async fn try_get(&mut self, key: u64, oldest: u64) -> Result<bool, Stop> {
        let Located { cluster, found, routes } = self.locate(key).await;
        self.cluster = Some(cluster);
        let Found::At(location) = &found[0] else { return Ok(false) };
        self.maybe_stall().await;
        let (mut placements, avoided) = (location.placements.clone(), self.avoided());
        self.task.world().random.shuffle(&mut placements);
        let placement = placements
            .iter()
            .min_by_key(|placement| avoided.contains(&routes[placement.route as usize].store))
            .expect("a location has a replica");
        let route = &routes[placement.route as usize];
        let link = self.link(route);
        if link != LinkState::Healthy {
            self.task.sleep(PATIENCE_MS).await;
        }
        let cells = self.task.world().oracle.read(route.region, &placement.extents, location.size);
        // A slow store is waited for only if it has the only replica.
        let arrives =
            link == LinkState::Healthy || link == LinkState::Slow && placements.len() == 1;
        let Some(cells) = cells.filter(|_| arrives) else {
            self.give_up_on(route);
            return Err(Stop::Failed);
        };
        let replicas = vec![(location.slot, placement.replica)];
        let confirm = Request::Confirm(Confirm { cluster, replicas });
        if !self.task.has_bug(Bug::NoConfirm)
            && self.task.call(confirm).await != Response::Flags(vec![true])
        {
            self.task.count("refused confirms");
            return Err(Stop::Failed);
        }
        let (oracle, (value, _)) = (&mut self.task.world().oracle, cells[0]);
        oracle.count("checked gets");
        if value.key != key || cells != value.bytes() {
            oracle
                .fail(format!("a get of key {key} returned wrong bytes, starting with {value:?}"));
        } else if value.version < oldest {
            oracle.fail(format!("a get returned {value:?} after its end had been acknowledged"));
        }
        Ok(true)
    }

    /// A pinned key may miss while its stores are suspect. A store can turn so between a status and
    /// a locate, but not time after time.
    async fn check_miss(&mut self, key: u64, acked: &Acknowledged) {
        if acked.kept_by.is_empty() {
            return self.task.count("gets of evicted keys");
        }
        for _ in 0..5 {
            let stores = self.task.status().await.stores;
            let mut up = stores.iter().filter(|store| store.state == StoreState::Up);
            if !up.any(|store| acked.kept_by.iter().any(|route| route.store == store.id))
                || self.locate(key).await.found[0] != Found::Missing
                || self.acknowledged(key) != *acked
            {
                return;
            }
        }
        self.task.world().oracle.fail(format!("the acknowledged put of pinned key {key} is gone"));
    }
}
