//! Stores joining, falling silent, and leaving.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::limits::{check_count, check_name};
use kvmesh_protocol::wire::{ClusterId, Size};
use kvmesh_protocol::{
    DISK_BLOCK_BYTES, Join, Joined, Refusal, Response, StoreChange, StoreId, Tier,
};

use super::Outcome;
use super::polls::Mailbox;
use super::tiering::Promotions;
use crate::catalog::record::{MediumId, Membership, Record};
use crate::catalog::{Departed, GRANULE_BYTES};
use crate::state::State;

const MAX_STORES: usize = 16_384;

/// The most segments, disks and labels of one store, each.
const MAX_OFFERS: usize = 64;

/// The most that one store lends in all, which keeps the pool's totals from overflowing.
const MAX_LENT_BYTES: u64 = 1 << 49;

/// How long one caller's failure to reach a store steers the others away.
const DOUBT_LASTS: Duration = Duration::from_secs(3);

/// How long a store that joined a full pool gets only a share of the writes.
const RAMP_LASTS: Duration = Duration::from_secs(60);

/// What the leader knows of a store beside the log.
#[derive(Default)]
pub struct Watch {
    pub heard: Duration,
    pub disconnected: bool,
    doubted_until: Duration,
    newcomer_until: Duration,
    /// What was written elsewhere while this store had the coldest objects.
    pub passed_over_bytes: u64,
    pub mailbox: Mailbox,
    pub promotions: Promotions,
}

fn check(join: &Join) -> Result<(), Refusal> {
    check_name("host", &join.host)?;
    check_count("segments", join.segments.len(), MAX_OFFERS)?;
    check_count("disks", join.disks.len(), MAX_OFFERS)?;
    check_count("labels", join.labels.len(), MAX_OFFERS)?;
    let mut labels = join.labels.iter().flat_map(|(name, value)| [name, value]);
    labels.try_for_each(|text| check_name("label", text))?;
    let regions: BTreeSet<_> = join.segments.iter().map(|offer| offer.region).collect();
    let disks: BTreeSet<_> = join.disks.iter().map(|offer| offer.id).collect();
    let lent = join.segments.iter().map(|it| it.bytes).chain(join.disks.iter().map(|it| it.bytes));
    let fault = if join.segments.is_empty() || join.segments.iter().any(|it| it.tier == Tier::Disk)
    {
        "a store must lend memory; start it with --memory".into()
    } else if join.segments.iter().any(|offer| offer.bytes < GRANULE_BYTES) {
        format!("a segment needs at least {GRANULE_BYTES} bytes; raise --memory")
    } else if join.disks.iter().any(|offer| offer.bytes < DISK_BLOCK_BYTES) {
        format!("a disk needs at least {DISK_BLOCK_BYTES} bytes; raise its size in --disk")
    } else if regions.len() < join.segments.len() || disks.len() < join.disks.len() {
        "a segment or disk is offered twice; give each --disk a directory of its own".into()
    } else if lent.fold(0, u64::saturating_add) > MAX_LENT_BYTES {
        format!("a store may lend at most {}; run several", Size(MAX_LENT_BYTES))
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(fault))
}

impl State {
    pub(super) fn join(&mut self, join: &Join) -> Outcome {
        check(join)?;
        let store = match self.earlier_membership(join)? {
            Some(store) => store,
            None => self.admit_store(join)?,
        };
        Ok(Response::Joined(Joined { cluster: self.own_cluster(), store }))
    }

    pub(super) fn leave(&mut self, member: Joined) -> Response {
        if self.member(member).is_ok() {
            self.retire(member.store);
            self.sweep_step();
        }
        Response::Done
    }

    pub(super) fn change_store(&mut self, change: StoreChange) -> Outcome {
        let (StoreChange::Drain(id) | StoreChange::Remove(id)) = change;
        let is_member = self.catalog.stores.contains_key(&id);
        match change {
            StoreChange::Drain(_) if is_member => {
                self.decide(Record::StoreDraining(id));
                self.leader.targets = None;
            }
            StoreChange::Remove(_) if (1..=self.catalog.counters.store).contains(&id.0) => {
                if is_member {
                    self.retire(id);
                }
                if self.departed(id).is_some_and(|departed| !departed.banned) {
                    self.decide(Record::StoreBanned(id));
                }
                let disks = self.catalog.disks.iter().filter(|(_, disk)| disk.store == id);
                for medium in disks.map(|(&medium, _)| medium).collect::<Vec<_>>() {
                    self.forget_disk(medium);
                }
                self.sweep_step();
            }
            _ => {
                let text = format!("no store has the id {}; `kvmesh status` lists them", id.0);
                return Err(Refusal::Invalid(text));
            }
        }
        Ok(Response::Done)
    }

    pub(super) fn doubt(&mut self, cluster: ClusterId, store: StoreId) -> Response {
        if self.member(Joined { cluster, store }).is_ok() {
            if !self.is_doubted(store) {
                self.leader.targets = None;
            }
            self.watch(store).doubted_until = self.leader.now + DOUBT_LASTS;
        }
        Response::Done
    }

    pub(super) fn lose_touch(&mut self, store: StoreId) {
        if let Some(watch) = self.leader.watches.get_mut(&store) {
            watch.disconnected = true;
            self.leader.targets = None;
            // If the poll came over a newer connection, the next one clears the store at once.
            self.end_poll(store);
        }
    }

    /// Gives up the stores, and the disks, that have been away for too long.
    pub(super) fn watch_stores(&mut self) {
        let now = self.leader.now;
        let watches = self.leader.watches.iter();
        let lost = watches.filter(|(_, watch)| now - watch.heard >= self.settings.lost_after);
        for store in lost.map(|(&store, _)| store).collect::<Vec<_>>() {
            self.leader.totals.counters.stores_lost += 1;
            self.retire(store);
        }
        let away = self.catalog.disks.iter().filter(|(_, disk)| !disk.present);
        for (medium, empty) in
            away.map(|(&at, it)| (at, it.replicas.is_empty())).collect::<Vec<_>>()
        {
            let since = *self.leader.disks_away_since.entry(medium).or_insert(now);
            if empty || now - since >= self.settings.disk_kept_for {
                self.forget_disk(medium);
            }
        }
    }

    /// Refuses a caller that is not, or no longer, a store of this cluster.
    pub(super) fn member(&self, Joined { cluster, store }: Joined) -> Result<StoreId, Refusal> {
        if cluster != self.own_cluster() {
            Err(Refusal::UnknownStore)
        } else if self.catalog.stores.contains_key(&store) {
            Ok(store)
        } else if self.departed(store).is_some_and(|departed| departed.banned) {
            Err(Refusal::StoreRemoved)
        } else {
            Err(Refusal::UnknownStore)
        }
    }

    pub(super) fn watch(&mut self, store: StoreId) -> &mut Watch {
        self.leader.watches.get_mut(&store).expect("every store is watched")
    }

    pub(super) fn is_silent(&self, store: StoreId) -> bool {
        let watch = &self.leader.watches[&store];
        watch.disconnected || self.leader.now - watch.heard >= self.settings.suspect_after
    }

    pub(super) fn is_doubted(&self, store: StoreId) -> bool {
        self.leader.now < self.leader.watches[&store].doubted_until
    }

    pub(super) fn is_newcomer(&self, store: StoreId) -> bool {
        self.leader.now < self.leader.watches[&store].newcomer_until
    }

    /// The id that this very join got before. If that membership is over, a poll will say so.
    fn earlier_membership(&self, join: &Join) -> Result<Option<StoreId>, Refusal> {
        let region = join.segments.first().map(|offer| offer.region);
        let mut earlier = None;
        for departed in &self.catalog.departed {
            if departed.incarnation == join.incarnation && departed.banned {
                return Err(Refusal::StoreRemoved);
            }
            if (departed.incarnation, departed.first_region) == (join.incarnation, region) {
                earlier = Some(departed.store);
            }
        }
        let mut members = self.catalog.stores.values().map(|store| &store.membership);
        let same = members.find(|membership| {
            let known = &membership.join;
            known.incarnation == join.incarnation && known.segments == join.segments
        });
        Ok(same.map(|membership| membership.store).or(earlier))
    }

    fn admit_store(&mut self, join: &Join) -> Result<StoreId, Refusal> {
        // Whoever had this address or one of these disks has stopped, so there is no need to wait.
        let succeeded = self.catalog.stores.iter().filter(|(_, store)| {
            let old = &store.membership.join;
            (&old.host, &old.address) == (&join.host, &join.address)
                || old.disks.iter().any(|had| join.disks.iter().any(|has| has.id == had.id))
        });
        for old in succeeded.map(|(&id, _)| id).collect::<Vec<_>>() {
            self.leader.totals.counters.stores_lost += 1;
            self.retire(old);
        }
        if self.catalog.stores.len() >= MAX_STORES {
            let text = format!("{MAX_STORES} stores are the limit; run fewer, larger ones");
            return Err(Refusal::Invalid(text));
        }
        let mut last_medium = self.catalog.counters.medium;
        let mut new_medium = || {
            last_medium += 1;
            MediumId::new(last_medium).expect("numbers start at 1")
        };
        let segments = join.segments.iter().map(|_| new_medium()).collect();
        let known = |id| self.catalog.disks.iter().find(|(_, disk)| disk.id == id).map(|it| *it.0);
        let disks = join.disks.iter().map(|offer| known(offer.id).unwrap_or_else(&mut new_medium));
        let disks: Vec<MediumId> = disks.collect();
        self.leader.disks_away_since.retain(|medium, _| !disks.contains(medium));

        let free: u64 = self.catalog.segments.values().map(|segment| segment.space.free()).sum();
        let pool_is_full = free < self.catalog.memory_bytes / 8;
        let (store, heard) = (StoreId(self.catalog.counters.store + 1), self.leader.now);
        let newcomer_until = if pool_is_full { heard + RAMP_LASTS } else { Duration::ZERO };
        let membership = Membership { store, join: join.clone(), segments, disks };
        self.decide(Record::StoreJoined(Arc::new(membership)));
        self.leader.watches.insert(store, Watch { heard, newcomer_until, ..Watch::default() });
        self.leader.targets = None;
        self.sweep_step();
        Ok(store)
    }

    fn retire(&mut self, store: StoreId) {
        self.end_poll(store);
        let copied = self.catalog.stores[&store].copies.values().map(|job| job.slot);
        copied.collect::<Vec<_>>().into_iter().for_each(|slot| self.stop_sparing(slot));
        self.decide(Record::StoreGone(store));
        self.leader.watches.remove(&store);
        self.leader.targets = None;
    }

    fn forget_disk(&mut self, medium: MediumId) {
        self.decide(Record::DiskForgotten(medium));
        self.leader.disks_away_since.remove(&medium);
    }

    fn departed(&self, store: StoreId) -> Option<&Departed> {
        self.catalog.departed.iter().find(|departed| departed.store == store)
    }
}
