//! A leader, a follower that applies its entries, and stores that obey it.

use std::collections::BTreeMap;
use std::time::Duration;

pub use kvmesh_protocol::wire::{ClusterId, Epoch, Incarnation, RegionId};
pub use kvmesh_protocol::*;

use crate::settings::{EvictionPolicy, Settings};
use crate::state::{Answer, Loader, Now, State};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const BLOCK: u64 = 4 * KIB;
pub const SECOND: Duration = Duration::from_secs(1);
pub const CLUSTER: ClusterId = ClusterId::from_bits(7);
pub const NAMESPACE: &str = "tests";

const STEP: Duration = Duration::from_millis(20);

pub fn keys(prefix: &str, numbers: std::ops::Range<u64>) -> Vec<String> {
    numbers.map(|number| format!("{prefix}{number}")).collect()
}

pub fn terms() -> PutTerms {
    PutTerms::plain(NAMESPACE)
}

pub fn objects(keys: &[String], size: u64) -> Vec<NewObject> {
    let new = |key: &String| NewObject {
        key: key.as_str().into(),
        size,
        parent: Parent::Previous,
        group: None,
    };
    keys.iter().map(new).collect()
}

pub fn hold_for(serial: u64, duration: Duration) -> HoldFor {
    HoldFor { id: HoldId { client: Incarnation::from_bits(1), serial }, duration }
}

pub fn reload(state: &mut State) -> State {
    let mut loader = Loader::new(state.settings.clone());
    state.snapshot().for_each(|chunk| loader.feed(&chunk).unwrap());
    loader.finish().unwrap()
}

pub struct ModelStore {
    pub join: Join,
    pub silent: bool,
    /// It polls, and finishes nothing.
    pub stalled: bool,
    /// How its copies end, if not well.
    pub fault: Option<Copied>,
    pub working: Vec<Order>,
    pub discarded: Vec<ReplicaId>,
    open_poll: Option<u64>,
}

pub struct Cluster {
    pub leader: State,
    pub follower: State,
    pub log: Vec<Vec<u8>>,
    pub now: Now,
    pub stores: BTreeMap<StoreId, ModelStore>,
    pub epoch: Epoch,
    term: u64,
    serial: u64,
}

impl Cluster {
    pub fn new() -> Self {
        Self::with(Settings { eviction: EvictionPolicy::Lru, ..Settings::default() })
    }

    pub fn with(settings: Settings) -> Self {
        let mut cluster = Self {
            leader: State::new(settings.clone()),
            follower: State::new(settings),
            log: Vec::new(),
            now: Now { monotonic: SECOND, unix: 1_000_000 * SECOND },
            stores: BTreeMap::new(),
            epoch: Epoch { cluster: CLUSTER, shard: 0, term: 0, serial: 0 },
            term: 1,
            serial: 0,
        };
        cluster.leader.take_over(1, CLUSTER, 1, cluster.now);
        cluster.epoch = cluster.open_epoch();
        cluster
    }

    /// One store of each size, on hosts of their own.
    pub fn of(sizes: &[u64]) -> Self {
        let mut cluster = Self::new();
        for (number, &bytes) in sizes.iter().enumerate() {
            cluster.add_store(&format!("host-{number}"), bytes);
        }
        cluster
    }

    pub fn offer(&mut self, host: &str, bytes: u64) -> Join {
        let serial = self.next_serial();
        Join {
            address: format!("store-{serial}:1").parse().unwrap(),
            incarnation: Incarnation::from_bits(serial.into()),
            host: host.into(),
            labels: BTreeMap::new(),
            segments: vec![SegmentOffer { region: RegionId(1), tier: Tier::Dram, bytes }],
            disks: Vec::new(),
        }
    }

    pub fn join(&mut self, join: Join) -> StoreId {
        let Response::Joined(joined) = self.ask(Request::Join(join.clone())) else { panic!() };
        self.add_model(joined, join)
    }

    /// Has a store ask to return with its memory, as a new process if it `restarted`.
    pub fn bring_back(&mut self, store: StoreId, restarted: bool) -> Result<StoreId, Refusal> {
        let request = self.return_of(store, restarted);
        match self.ask(Request::Return(request.clone())) {
            Response::Joined(joined) => {
                self.stores.remove(&store);
                Ok(self.add_model(joined, request.join))
            }
            Response::Refused(refusal) => Err(refusal),
            other => panic!("{other:?}"),
        }
    }

    pub fn return_of(&mut self, store: StoreId, restarted: bool) -> Return {
        let old = self.model(store).join.clone();
        if !restarted {
            return Return { join: old, from: Earlier::Joined(Joined { cluster: CLUSTER, store }) };
        }
        let kept = old.segments.iter().filter(|segment| segment.tier == Tier::Dram);
        let from = Earlier::Runs(kept.map(|segment| (old.incarnation, segment.region)).collect());
        let Join { address, incarnation, .. } = self.offer("", 0);
        Return { join: Join { address, incarnation, ..old }, from }
    }

    fn add_model(&mut self, joined: Joined, join: Join) -> StoreId {
        let (silent, stalled, fault, working, discarded, open_poll) = Default::default();
        let model = ModelStore { join, silent, stalled, fault, working, discarded, open_poll };
        self.stores.insert(joined.store, model);
        joined.store
    }

    pub fn add_store(&mut self, host: &str, bytes: u64) -> StoreId {
        let join = self.offer(host, bytes);
        self.join(join)
    }

    pub fn add_disk_store(&mut self, disk: u128, memory: u64, bytes: u64) -> StoreId {
        let disks = vec![DiskOffer { id: DiskId(disk), bytes }];
        let join = Join { disks, ..self.offer(&format!("disk-{disk}"), memory) };
        self.join(join)
    }

    pub fn model(&mut self, store: StoreId) -> &mut ModelStore {
        self.stores.get_mut(&store).unwrap()
    }

    pub fn next_serial(&mut self) -> u64 {
        self.serial += 1;
        self.serial
    }

    pub fn answer(&mut self, request: Request) -> Answer {
        let request_id = self.next_serial();
        self.leader.handle(request_id, &request, self.now);
        self.deliver()
            .into_iter()
            .find(|answer| answer.request_id == request_id)
            .expect("an answer")
    }

    pub fn ask(&mut self, request: Request) -> Response {
        self.answer(request).response
    }

    /// Passes entries to the follower and orders to the stores, and gives all answers.
    pub fn deliver(&mut self) -> Vec<Answer> {
        while let Some(entry) = self.leader.take_entry() {
            self.follower.apply(&entry).unwrap();
            self.log.push(entry);
        }
        self.leader.run_deferred(self.now);
        if let Some(uses) = self.leader.take_recency() {
            self.follower.absorb_recency(&uses);
        }
        let answers = self.leader.take_answers();
        for answer in &answers {
            let mut stores = self.stores.values_mut();
            let Some(model) = stores.find(|it| it.open_poll == Some(answer.request_id)) else {
                continue;
            };
            model.open_poll = None;
            let Response::Orders(orders) = &answer.response else {
                model.silent = true;
                continue;
            };
            assert!(orders.is_empty() || answer.wait_for.committed);
            for order in orders {
                match order {
                    Order::Discard(_, replicas) => model.discarded.extend(replicas),
                    _ => model.working.push(order.clone()),
                }
            }
        }
        answers
    }

    /// Lets each store finish its orders and poll once.
    pub fn run_stores(&mut self) {
        for store in self.stores.keys().copied().collect::<Vec<_>>() {
            let request_id = self.next_serial();
            let model = self.model(store);
            if model.silent
                || model.open_poll.is_some() && (model.stalled || model.working.is_empty())
            {
                continue;
            }
            let report = |order: &Order| match order {
                Order::Copy(CopyOrder { replica, path, .. }) => {
                    let landed = match path {
                        CopyPath::Demote { .. } => Copied::OnDisk(replica.serial),
                        CopyPath::Promote { from, checksum, .. } => {
                            assert_eq!(*checksum, from.serial);
                            Copied::InMemory
                        }
                        CopyPath::Pull { .. } => Copied::InMemory,
                    };
                    Report::Copied(*replica, model.fault.unwrap_or(landed))
                }
                Order::Fence(epoch) => Report::Fenced(*epoch),
                Order::Discard(..) => unreachable!("discards are done at once"),
            };
            let mut reports: Vec<Report> = model.working.iter().map(report).collect();
            let mut working = Vec::new();
            if model.stalled {
                working.extend(reports.drain(..).map(|report| report.order()));
            } else {
                model.working.clear();
            }
            model.open_poll = Some(request_id);
            let poll = Poll {
                member: Joined { cluster: CLUSTER, store },
                working,
                reports,
                disk_faults: Default::default(),
            };
            self.leader.handle(request_id, &Request::Poll(poll), self.now);
            self.deliver();
        }
    }

    pub fn advance(&mut self, duration: Duration) {
        for _ in 0..duration.as_millis().div_ceil(STEP.as_millis()) {
            self.now = Now { monotonic: self.now.monotonic + STEP, unix: self.now.unix + STEP };
            self.ask(Request::KeepEpoch(KeepEpoch { epoch: self.epoch, settled_below: 0 }));
            while self.leader.tick(self.now) {}
            self.deliver();
            self.run_stores();
        }
    }

    /// The follower and the leader change places.
    pub fn fail_over(&mut self) {
        self.deliver();
        self.leader.step_down();
        std::mem::swap(&mut self.leader, &mut self.follower);
        self.term += 1;
        self.leader.take_over(self.term, ClusterId::from_bits(99), self.term, self.now);
        self.stores.values_mut().for_each(|model| model.open_poll = None);
    }

    /// Asserts that the leader, the follower and a reloaded snapshot are sound and equal.
    pub fn check(&mut self) {
        self.deliver();
        let reloaded = reload(&mut self.leader);
        for state in [&self.leader, &self.follower, &reloaded] {
            state.check_invariants().unwrap();
            assert_eq!(state.digest(), self.leader.digest());
        }
    }

    pub fn open_epoch(&mut self) -> Epoch {
        let Response::Epoch(epoch) = self.ask(Request::OpenEpoch) else { panic!() };
        epoch
    }

    /// A write of the cluster's own writer, which is done with all earlier ones.
    pub fn write_id(&mut self) -> WriteId {
        let sequence = self.next_serial();
        WriteId { epoch: self.epoch, sequence, settled_below: sequence }
    }

    /// The first write of a new writer, which nobody keeps alive.
    pub fn new_writer(&mut self) -> WriteId {
        WriteId { epoch: self.open_epoch(), sequence: 0, settled_below: 0 }
    }

    pub fn reserve(&mut self, id: WriteId, terms: &PutTerms, objects: Vec<NewObject>) -> Reserved {
        match self.ask(Request::Reserve(Reserve { id, terms: terms.clone(), objects })) {
            Response::Reserved(reserved) => reserved,
            other => panic!("{other:?}"),
        }
    }

    pub fn commit(&mut self, id: WriteId, landings: &[Landing]) -> Response {
        self.ask(Request::Commit(Commit { id, landings: landings.to_vec() }))
    }

    /// Reserves, and commits whatever was granted.
    pub fn try_put(&mut self, terms: &PutTerms, objects: Vec<NewObject>) -> Vec<Grant> {
        let id = self.write_id();
        let grants = self.reserve(id, terms, objects).grants;
        let granted = grants.iter().map(|grant| matches!(grant, Grant::Write(_))).collect();
        assert_eq!(self.commit(id, &vec![Landing::Landed; grants.len()]), Response::Flags(granted));
        grants
    }

    pub fn try_one(&mut self, terms: &PutTerms, key: &str, size: u64) -> Grant {
        self.try_put(terms, objects(&[key.into()], size)).remove(0)
    }

    /// Puts the keys one by one, none of which may be refused.
    pub fn put_on(&mut self, terms: &PutTerms, keys: &[String], size: u64) {
        for key in keys {
            let grant = self.try_one(terms, key, size);
            assert!(matches!(grant, Grant::Write(_)), "{key}: {grant:?}");
        }
    }

    pub fn put(&mut self, keys: &[String], size: u64) {
        self.put_on(&terms(), keys, size);
    }

    pub fn edit(&mut self, keys: &[String], edit: Edit) -> Vec<Edited> {
        let (id, namespace, keys) = (self.write_id(), NAMESPACE.into(), keys.iter().collect());
        match self.ask(Request::Edit(EditKeys { id, namespace, keys, edit })) {
            Response::Edited(outcomes) => outcomes,
            other => panic!("{other:?}"),
        }
    }

    pub fn locate(&mut self, keys: &[String], purpose: Purpose, hold: Option<HoldFor>) -> Located {
        let (namespace, keys) = (NAMESPACE.into(), keys.iter().collect());
        match self.ask(Request::Locate(Locate {
            namespace,
            keys,
            purpose,
            hold,
            unpacks: true.into(),
        })) {
            Response::Located(located) => located,
            other => panic!("{other:?}"),
        }
    }

    pub fn get(&mut self, key: &str) -> Found {
        self.locate(&[key.into()], Purpose::Get, None).found.remove(0)
    }

    pub fn confirm(&mut self, found: &Found) -> bool {
        let Found::At(location) = found else { panic!("{found:?}") };
        let replicas = vec![(location.slot, location.placements[0].replica)];
        self.ask(Request::Confirm(Confirm { cluster: CLUSTER, replicas }))
            == Response::Flags(vec![true])
    }

    pub fn present(&mut self, keys: &[String]) -> usize {
        let found = self.locate(keys, Purpose::Exists, None).found;
        found.into_iter().filter(|found| *found != Found::Missing).count()
    }

    pub fn stat(&mut self, key: &str) -> Result<ObjectInfo, Absence> {
        match self.ask(Request::Stat { namespace: NAMESPACE.into(), keys: Keys::from_iter([key]) })
        {
            Response::Stats(mut stats) => stats.remove(0),
            other => panic!("{other:?}"),
        }
    }

    pub fn status(&mut self) -> Status {
        self.leader.status(self.now).unwrap()
    }

    pub fn store(&mut self, id: StoreId) -> StoreStatus {
        self.status().stores.into_iter().find(|store| store.id == id).unwrap()
    }
}
