//! Seeded runs of every kind of request.

use fastrand::Rng;

use super::cluster::*;
use crate::catalog::ClusterVersion;
use crate::settings::{EvictionPolicy, Settings};

/// Takes random steps, and keeps what it needs to go on with.
pub struct RandomRun {
    pub cluster: Cluster,
    rng: Rng,
    open: Vec<(WriteId, usize)>,
}

impl RandomRun {
    pub fn new(seed: u64) -> Self {
        Self::with(seed, Settings::default())
    }

    fn with(seed: u64, settings: Settings) -> Self {
        let mut rng = Rng::with_seed(seed);
        let eviction = if rng.bool() { EvictionPolicy::Lru } else { EvictionPolicy::Default };
        let (lost_after, writer_timeout) = (2 * SECOND, SECOND);
        let settings = Settings { eviction, lost_after, writer_timeout, ..settings };
        let mut run = Self { cluster: Cluster::with(settings), rng, open: Vec::new() };
        (0..3).for_each(|_| run.add_store());
        run
    }

    pub fn step(&mut self) {
        let (keys, namespace) = (self.keys().iter().collect(), self.namespace());
        let request = match self.rng.u8(..100) {
            0..30 => return self.put(),
            30..38 => return self.finish_put(),
            38..55 => {
                let lookup =
                    Purpose::Lookup { prefix: self.rng.bool(), placements: self.rng.bool() };
                let purpose = self.pick([Purpose::Exists, Purpose::Get, lookup]);
                let hold = self.rng.bool().then(|| hold_for(self.rng.u64(..8), SECOND));
                Request::Locate(Locate { namespace, keys, purpose, hold, unpacks: true.into() })
            }
            55..63 => {
                let (pin, expire) = (Edit::Pin(self.pin()), Edit::Expire(Some(SECOND)));
                let edit = self.pick([Edit::Remove, Edit::RemoveUnheld, pin, expire]);
                Request::Edit(EditKeys { id: self.cluster.write_id(), namespace, keys, edit })
            }
            63..65 => {
                let quota = NamespaceChange::Quota(self.rng.bool().then(|| self.rng.u64(..MIB)));
                let clear = NamespaceChange::Clear(self.cluster.write_id());
                Request::ChangeNamespace(namespace, self.pick([quota, clear]))
            }
            65..70 => return self.disturb_store(),
            70 => return self.bring_back_store(),
            71 => return self.cluster.fail_over(),
            72 => return self.cluster.follower = reload(&mut self.cluster.leader),
            73..75 => Request::Release(vec![hold_for(self.rng.u64(..8), SECOND).id]),
            75..77 => Request::Stat { namespace, keys },
            77 => Request::Status,
            78..90 => return self.cluster.run_stores(),
            _ => return self.cluster.advance(SECOND / 20 * self.rng.u32(1..8)),
        };
        self.cluster.ask(request);
    }

    fn pick<T, const N: usize>(&mut self, choices: [T; N]) -> T {
        self.rng.choice(choices).unwrap()
    }

    fn pin(&mut self) -> Pin {
        let pin = self.pick([Pin::Soft, Pin::Soft, Pin::Hard]);
        if self.rng.u8(..6) == 0 { pin } else { Pin::None }
    }

    fn namespace(&mut self) -> String {
        self.pick(["a", "a", "b"]).into()
    }

    fn keys(&mut self) -> Vec<String> {
        let first = self.rng.u64(..150);
        let key = |number: u64| format!("{number}{}", "-".repeat(number as usize % 7 * 9));
        (first..first + self.rng.u64(1..12)).map(key).collect()
    }

    fn put(&mut self) {
        let terms = PutTerms {
            namespace: self.namespace(),
            replicas: self.pick([1, 1, 2, 3]),
            replace: self.rng.u8(..4) == 0,
            pin: self.pin(),
            time_to_live: (self.rng.u8(..8) == 0).then_some(SECOND),
            near: format!("host-{}", self.rng.u8(..4)),
            near_node: Default::default(),
            avoid: Vec::new(),
        };
        let mut objects = objects(&self.keys(), 0);
        for object in &mut objects {
            let largest = self.pick([0, 100, BLOCK, 4 * BLOCK, 20 * BLOCK]);
            object.size = self.rng.u64(..=largest);
            object.group = (self.rng.u8(..3) == 0).then(|| self.rng.u8(..20).to_string());
        }
        if self.rng.u8(..4) > 0 {
            self.cluster.try_put(&terms, objects);
        } else {
            let id = self.cluster.new_writer();
            self.open.push((id, objects.len()));
            self.cluster.reserve(id, &terms, objects);
        }
    }

    fn finish_put(&mut self) {
        let Some((id, count)) = self.open.pop() else { return };
        let other = self.pick([Landing::Dropped, Landing::Dropped, Landing::Unknown]);
        let landings: Vec<_> = (0..count).map(|_| self.pick([Landing::Landed, other])).collect();
        self.cluster.commit(id, &landings);
    }

    fn add_store(&mut self) {
        let host = format!("host-{}", self.rng.u8(..4));
        let mut join = self.cluster.offer(&host, self.rng.u64(16..64) * BLOCK);
        if self.rng.u8(..4) == 0 {
            join.segments.push(SegmentOffer {
                region: RegionId(2),
                tier: Tier::Gpu,
                bytes: 50_000,
            });
        }
        let first = self.rng.u128(..8);
        for id in (first..first + self.rng.u128(..3)).map(DiskId) {
            join.disks.push(DiskOffer { id, bytes: self.rng.u64(8..128) * BLOCK });
        }
        self.cluster.join(join);
    }

    /// Any store that ever joined asks to return, whether it is present, away or gone.
    fn bring_back_store(&mut self) {
        let away = self.cluster.leader.catalog.away_stores().keys().map(|&id| id.into());
        let away: Vec<StoreId> = away.filter(|id| self.cluster.stores.contains_key(id)).collect();
        let any = self.rng.choice(self.cluster.stores.keys().copied());
        if let Some(store) = self.rng.choice(away.into_iter().chain(any).collect::<Vec<_>>()) {
            let _ = self.cluster.bring_back(store, self.rng.bool());
        }
    }

    fn disturb_store(&mut self) {
        let stores = self.cluster.status().stores;
        if stores.iter().filter(|store| store.state == StoreState::Up).count() < 3 {
            return self.add_store();
        }
        let store = self.rng.choice(stores).unwrap().id;
        let fault = self.pick([None, Some(Copied::Failed), Some(Copied::SourceDamaged)]);
        let request = match self.rng.u8(..14) {
            0 => Request::Leave(Joined { cluster: CLUSTER, store }),
            1 => Request::ChangeStore(StoreChange::Remove(store)),
            2 | 3 => Request::ChangeStore(StoreChange::Drain(store)),
            4 => Request::Unreachable(CLUSTER, store),
            5 => return self.cluster.leader.store_disconnected(store, self.cluster.now),
            6 | 7 => return self.cluster.model(store).silent ^= true,
            8 | 9 => return self.cluster.model(store).stalled ^= true,
            10 | 11 => Request::Suspend(Joined { cluster: CLUSTER, store }),
            _ => return self.cluster.model(store).fault = fault,
        };
        self.cluster.ask(request);
    }
}

#[test]
fn leader_follower_and_snapshot_agree_and_all_space_returns() {
    const MOVES: [&str; 5] = ["evictions", "repairs", "demotions", "promotions", "stores_returned"];
    let mut moves = [0; MOVES.len()];
    for seed in 0..40 {
        println!("seed {seed}");
        let mut run = RandomRun::new(seed);
        if seed % 4 > 0 {
            run.cluster.leader.raise_version(ClusterVersion::LATEST, run.cluster.now);
        }
        let mut counted = [0; MOVES.len()];
        for _ in 0..60 {
            (0..10).for_each(|_| run.step());
            run.cluster.check();
            let counters = run.cluster.status().counters;
            for ((total, before), name) in moves.iter_mut().zip(&mut counted).zip(MOVES) {
                // A failover resets the counters.
                *total += counters[name].saturating_sub(std::mem::replace(before, counters[name]));
            }
        }
        let mut cluster = run.cluster;
        cluster.stores.values_mut().for_each(|model| model.stalled = false);
        cluster.advance(3 * SECOND);
        for namespace in ["a", "b"] {
            let clear = NamespaceChange::Clear(cluster.write_id());
            cluster.ask(Request::ChangeNamespace(namespace.into(), clear));
        }
        cluster.advance(SECOND);
        cluster.check();
        let mut tiers = cluster.status().stores.into_iter().flat_map(|store| store.tiers);
        assert!(tiers.all(|tier| tier.used_bytes == 0));
        let mut away = cluster.leader.catalog.away_segments().values();
        assert!(away.all(|segment| segment.usage.used() == segment.usage.quarantined));
    }
    assert!(moves.iter().all(|&count| count > 50), "the runs were idle: {moves:?}");
}

#[test]
fn deferring_bookkeeping_changes_no_decision_and_no_count() {
    for seed in 0..5 {
        let [deferred, eager] = [true, false].map(|defer_bookkeeping| {
            let mut run =
                RandomRun::with(seed, Settings { defer_bookkeeping, ..Settings::default() });
            (0..500).for_each(|_| run.step());
            (run.cluster.status(), run.cluster.log)
        });
        assert_eq!(deferred, eager, "seed {seed}");
    }
}

#[test]
fn a_seed_always_gives_the_same_log() {
    let [first, second] = [3, 3].map(|seed| {
        let mut run = RandomRun::new(seed);
        (0..1000).for_each(|_| run.step());
        run.cluster.log
    });
    assert_eq!(first, second);
}
