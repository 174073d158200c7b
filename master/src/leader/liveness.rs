//! Failure detection for stores: which are suspect, and which are lost.
//!
//! All evidence about a store's health enters here, and every verdict comes from here. A store is
//! *silent* when its polls stop, *reported* when most clients cannot reach it, and *suspect* when
//! it is either. One that stays silent is *lost*.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use kvmesh_protocol::{BadLink, DiskFault, LinkReport};

use super::links::LinkReports;
use crate::catalog::Catalog;
use crate::catalog::types::{MediumId, StoreId};
use crate::settings::Settings;

#[derive(Default)]
struct Evidence {
    last_heard: Duration,
    disconnected: bool,
    /// As of its last poll.
    disk_faults: Vec<DiskFault>,
}

/// Has an entry for exactly the stores in the catalog.
pub struct StoreLiveness {
    suspect_after: Duration,
    lost_after: Duration,
    disk_kept_for: Duration,
    stores: BTreeMap<StoreId, Evidence>,
    disks_away_since: BTreeMap<MediumId, Duration>,
    links: LinkReports,
    /// The verdicts as of the last poll or [`Self::review`], so that a lookup need not work them out.
    suspects: BTreeSet<StoreId>,
    generation: u64,
}

impl StoreLiveness {
    /// Every store counts as heard from at the takeover.
    pub fn new(catalog: &Catalog, settings: &Settings) -> Self {
        Self {
            suspect_after: settings.suspect_after,
            lost_after: settings.lost_after,
            disk_kept_for: settings.disk_kept_for,
            stores: catalog.stores().keys().map(|&id| (id, Evidence::default())).collect(),
            disks_away_since: BTreeMap::new(),
            links: LinkReports::default(),
            suspects: BTreeSet::new(),
            generation: 0,
        }
    }

    pub fn on_joined(&mut self, store: StoreId, disks: &[MediumId], now: Duration) {
        self.stores.insert(store, Evidence { last_heard: now, ..Evidence::default() });
        self.disks_away_since.retain(|medium, _| !disks.contains(medium));
    }

    pub fn on_gone(&mut self, store: StoreId) {
        self.stores.remove(&store);
        self.suspects.remove(&store);
    }

    pub fn on_poll(&mut self, store: StoreId, now: Duration) {
        self.update(store, now, |it| (it.last_heard, it.disconnected) = (now, false));
    }

    pub fn on_disk_faults(&mut self, store: StoreId, faults: Vec<DiskFault>) {
        self.stores.get_mut(&store).expect("every store has an entry").disk_faults = faults;
    }

    pub fn disk_faults(&self, store: StoreId) -> &[DiskFault] {
        &self.stores[&store].disk_faults
    }

    /// The store's connection closed. It is silent until it polls again.
    pub fn on_disconnected(&mut self, store: StoreId, now: Duration) {
        self.update(store, now, |it| it.disconnected = true);
    }

    /// It takes effect at the next [`Self::review`].
    pub fn on_link_report(&mut self, report: LinkReport, now: Duration) {
        self.links.insert(report, now);
    }

    /// Call it periodically: verdicts change as time passes.
    pub fn review(&mut self, now: Duration) {
        self.links.expire(now);
        self.suspects =
            self.stores.keys().copied().filter(|&id| self.is_suspect(id, now)).collect();
    }

    pub fn suspects(&self) -> &BTreeSet<StoreId> {
        &self.suspects
    }

    pub fn bad_links(&self) -> Vec<BadLink> {
        self.links.list(|store| self.stores.contains_key(&store))
    }

    /// Changes whenever a poll or a closed connection changes a verdict, so that caches can use it
    /// as their key. It does not track what time and clients' reports change.
    pub fn generation(&self) -> u64 {
        self.generation
    }

    pub fn silent_for(&self, store: StoreId, now: Duration) -> Duration {
        now - self.stores[&store].last_heard
    }

    pub fn is_silent(&self, store: StoreId, now: Duration) -> bool {
        let evidence = &self.stores[&store];
        evidence.disconnected || now - evidence.last_heard >= self.suspect_after
    }

    pub fn is_reported(&self, store: StoreId) -> bool {
        self.links.most_cannot_reach(store)
    }

    /// Whether its connection has closed, as when its process has ended.
    pub fn is_disconnected(&self, store: StoreId) -> bool {
        self.stores[&store].disconnected
    }

    pub fn is_suspect(&self, store: StoreId, now: Duration) -> bool {
        self.is_silent(store, now) || self.is_reported(store)
    }

    /// The stores that have been silent for so long that they are to be removed.
    pub fn lost_stores(&self, now: Duration) -> Vec<StoreId> {
        let lost = self.stores.iter().filter(|(_, it)| now - it.last_heard >= self.lost_after);
        lost.map(|(&store, _)| store).collect()
    }

    /// The disks without a store that are no longer worth waiting for: empty, or away too long.
    pub fn lost_disks(&mut self, catalog: &Catalog, now: Duration) -> Vec<MediumId> {
        self.disks_away_since.retain(|medium, _| catalog.disks().contains_key(medium));
        let lost =
            catalog.disks().iter().filter(|(_, disk)| !disk.present).filter(|(medium, disk)| {
                let since = *self.disks_away_since.entry(**medium).or_insert(now);
                disk.replicas.is_empty() || now - since >= self.disk_kept_for
            });
        lost.map(|(&medium, _)| medium).collect()
    }

    fn update(&mut self, store: StoreId, now: Duration, change: impl FnOnce(&mut Evidence)) {
        let was_silent = self.is_silent(store, now);
        change(self.stores.get_mut(&store).expect("every store has an entry"));
        self.generation += u64::from(self.is_silent(store, now) != was_silent);
        match self.is_suspect(store, now) {
            true => self.suspects.insert(store),
            false => self.suspects.remove(&store),
        };
    }
}
