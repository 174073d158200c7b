//! Failure detection for stores: which are suspect, and which are lost.
//!
//! All evidence about a store's health enters here, and every verdict comes from here. A store is
//! *silent* when its polls stop, *reported* when a client could not reach it, and *suspect* when
//! it is either. One that stays silent is *lost*.

use std::collections::BTreeMap;
use std::time::Duration;

use crate::catalog::Catalog;
use crate::catalog::types::{MediumId, StoreId};
use crate::settings::Settings;

/// How long one client's report that a store is unreachable steers the other clients away.
const REPORT_LASTS: Duration = Duration::from_secs(3);

#[derive(Default)]
struct Evidence {
    last_heard: Duration,
    disconnected: bool,
    reported_until: Duration,
}

/// Has an entry for exactly the stores in the catalog.
pub struct StoreLiveness {
    suspect_after: Duration,
    lost_after: Duration,
    disk_kept_for: Duration,
    stores: BTreeMap<StoreId, Evidence>,
    disks_away_since: BTreeMap<MediumId, Duration>,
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
            generation: 0,
        }
    }

    pub fn on_joined(&mut self, store: StoreId, disks: &[MediumId], now: Duration) {
        self.stores.insert(store, Evidence { last_heard: now, ..Evidence::default() });
        self.disks_away_since.retain(|medium, _| !disks.contains(medium));
    }

    pub fn on_gone(&mut self, store: StoreId) {
        self.stores.remove(&store);
    }

    pub fn on_poll(&mut self, store: StoreId, now: Duration) {
        self.update(store, now, |it| (it.last_heard, it.disconnected) = (now, false));
    }

    /// The store's connection closed. It is silent until it polls again.
    pub fn on_disconnected(&mut self, store: StoreId, now: Duration) {
        self.update(store, now, |it| it.disconnected = true);
    }

    /// A client could not reach the store.
    pub fn on_reported(&mut self, store: StoreId, now: Duration) {
        self.update(store, now, |it| it.reported_until = now + REPORT_LASTS);
    }

    /// Changes whenever new evidence changes a verdict, so that caches can use it as their key.
    /// Verdicts also change as time passes, which this does not track.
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

    pub fn is_reported(&self, store: StoreId, now: Duration) -> bool {
        now < self.stores[&store].reported_until
    }

    pub fn is_suspect(&self, store: StoreId, now: Duration) -> bool {
        self.is_silent(store, now) || self.is_reported(store, now)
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
        let verdicts = |it: &Self| (it.is_silent(store, now), it.is_reported(store, now));
        let before = verdicts(self);
        change(self.stores.get_mut(&store).expect("every store has an entry"));
        self.generation += u64::from(verdicts(self) != before);
    }
}
