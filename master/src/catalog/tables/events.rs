//! Filling the [`Backlog`] as records are applied.

use std::sync::Arc;

use super::Catalog;
use crate::catalog::backlog::{Backlog, Change, HostTier, Media};
use crate::catalog::types::{MediumId, Tier};
use crate::eviction::Slot;

impl Catalog {
    /// Records changes from now on, and keeps the latest `bytes` of them.
    pub fn start_backlog(&mut self, bytes: usize) {
        self.backlog = Backlog::new(bytes, self.readable_media());
    }

    pub fn backlog(&self) -> &Backlog {
        &self.backlog
    }

    pub fn backlog_mut(&mut self) -> &mut Backlog {
        &mut self.backlog
    }

    /// Whether a key has a replica that can be read on this host and tier.
    pub fn is_stored_at(&self, namespace: &str, key: &[u8], host: &str, tier: Tier) -> bool {
        let find = |id| self.objects.find(id, self.namespaces[id].hasher.hash(key), key);
        self.namespaces.id(namespace).and_then(find).is_some_and(|slot| {
            let media = self.object(slot).replicas.media();
            media
                .filter_map(|it| self.backlog.locate(it))
                .any(|at| at.host == host && at.tier == tier)
        })
    }

    /// Call it when an object has gained the replica on `only`, or else all that it has.
    pub(super) fn note_stored(&mut self, slot: Slot, only: Option<MediumId>) {
        let Some((key, object)) = self.objects.entry(slot) else { return };
        let namespace = &self.namespaces[object.namespace];
        for medium in object.replicas.media().filter(|&it| only.is_none_or(|only| it == only)) {
            if !namespace.cleared && self.backlog.locate(medium).is_some() {
                self.backlog.push(Change::Stored, medium, true, &namespace.name, key);
            }
        }
    }

    /// Call it before an object loses the replica on `only`, or else all that it has.
    pub(super) fn note_removed(&mut self, slot: Slot, only: Option<MediumId>) {
        let Some((key, object)) = self.objects.entry(slot) else { return };
        let namespace = &self.namespaces[object.namespace];
        for medium in object.replicas.media().filter(|&it| only.is_none_or(|only| it == only)) {
            let stays_at = |at: &HostTier| {
                // The key may have been stored again before its cleared object is collected.
                if namespace.cleared {
                    return self.is_stored_at(&namespace.name, key, &at.host, at.tier);
                }
                let mut others = object.replicas.media().filter(|&other| other != medium);
                only.is_some() && others.any(|other| self.backlog.locate(other) == Some(at))
            };
            let announced = self.backlog.locate(medium).is_some_and(|at| !stays_at(at));
            self.backlog.push(Change::Removed, medium, announced, &namespace.name, key);
        }
    }

    /// Call it when stores have come or gone.
    pub(super) fn note_media(&mut self) {
        if self.backlog.is_recording() {
            let media = self.readable_media();
            self.backlog.set_media(media, |medium| {
                let usage = self.segments.get(&medium).map(|segment| &segment.usage);
                let usage = usage.or_else(|| self.disks.get(&medium).map(|disk| &disk.usage));
                usage.is_some_and(|usage| usage.entries > 0)
            });
        }
    }

    fn readable_media(&self) -> Media {
        let media = self.stores.values().map(|store| &store.registration).flat_map(|store| {
            let tiers = store.offer.segments.iter().map(|offer| offer.tier);
            let segments = store.segments.iter().zip(tiers);
            let disks = store.disks.iter().map(|medium| (medium, Tier::Disk));
            segments.chain(disks).map(|(&medium, tier)| {
                (medium, Arc::new(HostTier { host: store.offer.host.clone(), tier }))
            })
        });
        media.collect()
    }
}
