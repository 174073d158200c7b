//! The segments that take writes, arranged for choosing among them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvmesh_protocol::{Join, Occupied, Shortage, StoreId};
use xxhash_rust::xxh3::{xxh3_64, xxh3_64_with_seed};

use crate::catalog::footprint;
use crate::catalog::record::MediumId;
use crate::state::State;

/// A segment with more than this fraction (one in so many) free is worth seeking out.
const ROOMY_DIVISOR: u64 = 16;

/// A store, with hashes of its zone, rack and host.
#[derive(Clone, Copy)]
pub struct Site {
    pub store: StoreId,
    domains: [u64; 3],
}

impl Site {
    pub fn new(store: StoreId, join: &Join) -> Self {
        let label = |name| join.labels.get(name).map_or(&[][..], String::as_bytes);
        let zone = xxh3_64(label("zone"));
        Self { store, domains: [zone, xxh3_64_with_seed(label("rack"), zone), name(&join.host)] }
    }

    /// How close it is to `others`. Less is better: a zone, rack or host of its own comes first, in
    /// that order, and then how evenly the domains are shared.
    pub fn closeness(&self, others: &[Site]) -> ([bool; 3], [usize; 3]) {
        let shared: [usize; 3] = std::array::from_fn(|level| {
            others.iter().filter(|other| other.domains[level] == self.domains[level]).count()
        });
        (shared.map(|count| count > 0), shared)
    }
}

/// The hash under which a host or an address is known.
pub fn name(text: &str) -> u64 {
    xxh3_64(text.as_bytes())
}

#[derive(Clone, Copy)]
pub struct Target {
    pub medium: MediumId,
    pub site: Site,
    /// Its host and its store's address.
    pub names: [u64; 2],
    pub doubted: bool,
}

#[derive(Default)]
pub struct Targets {
    pub all: Vec<Target>,
    pub by_name: BTreeMap<u64, Vec<Target>>,
    pub roomy: Vec<Target>,
    /// How many zones, racks and hosts there are.
    domains: [usize; 3],
}

impl Targets {
    /// Whether `site` adds a domain to `taken` at every level that has one left to add.
    pub fn spreads_fully(&self, site: &Site, taken: &[Site]) -> bool {
        site.closeness(taken).0.into_iter().enumerate().all(|(level, shared)| {
            let used = || taken.iter().map(|site| site.domains[level]).collect::<BTreeSet<_>>();
            !shared || used().len() >= self.domains[level]
        })
    }
}

impl State {
    pub(super) fn targets(&mut self) -> Arc<Targets> {
        let targets = self.leader.targets.take().unwrap_or_else(|| Arc::new(self.list_targets()));
        Arc::clone(self.leader.targets.insert(targets))
    }

    fn list_targets(&self) -> Targets {
        let mut targets = Targets::default();
        for (&id, store) in &self.catalog.stores {
            if store.draining || self.is_silent(id) {
                continue;
            }
            let join = &store.membership.join;
            let names = [name(&join.host), name(&join.address.to_string())];
            let (site, doubted) = (Site::new(id, join), self.is_doubted(id));
            for &medium in &store.membership.segments {
                let target = Target { medium, site, names, doubted };
                targets.all.push(target);
                names
                    .iter()
                    .for_each(|&name| targets.by_name.entry(name).or_default().push(target));
                let space = &self.catalog.segments[&medium].space;
                if space.free() > space.capacity() / ROOMY_DIVISOR {
                    targets.roomy.push(target);
                }
            }
        }
        targets.domains = std::array::from_fn(|level| {
            targets.all.iter().map(|it| it.site.domains[level]).collect::<BTreeSet<_>>().len()
        });
        targets
    }

    /// Why an object found no place.
    pub(super) fn shortage(&self, size: u64, wanted: u8) -> Shortage {
        let (mut largest, mut available, mut occupied) = (Vec::new(), 0, Occupied::default());
        for (&id, store) in self.catalog.stores.iter().filter(|(_, store)| !store.draining) {
            let segments = store.membership.segments.iter().map(|at| &self.catalog.segments[at]);
            let most = segments.clone().map(|segment| segment.space.capacity()).max().unwrap_or(0);
            largest.push(most);
            if most >= footprint(size) && !self.is_silent(id) {
                available += 1;
                segments.for_each(|segment| segment.usage.add_to(&mut occupied));
            }
        }
        largest.sort_unstable();
        // A silent store counts here, because it may be back before the writer's deadline.
        match largest.iter().rev().nth(usize::from(wanted) - 1) {
            Some(&largest) if largest < footprint(size) => Shortage::TooLarge { size, largest },
            _ if available < wanted.into() => Shortage::Stores { wanted, available },
            _ => Shortage::Occupied(occupied),
        }
    }
}
