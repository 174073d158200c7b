//! The segments that take writes, indexed for placement.

use std::collections::{BTreeMap, BTreeSet};

use kvmesh_protocol::numa_label;
use twox_hash::XxHash3_64;

use crate::catalog::types::{MediumId, Occupied, Shortage, StoreId, StoreOffer};
use crate::catalog::{Store, footprint};
use crate::leader::context::Context;

/// A segment with more than 1/16 free is listed in [`Targets::roomy`].
const ROOMY_DIVISOR: u64 = 16;

/// A host, by the hash of its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct HostId(pub(super) u64);

impl HostId {
    /// The host of this name.
    pub fn of(name: &str) -> Self {
        Self(name_hash(name))
    }
}

/// A store and its failure domains: hashes of its zone, rack and host.
#[derive(Clone, Copy)]
pub struct Site {
    pub store: StoreId,
    domains: [u64; 3],
}

impl Site {
    pub fn new(store: StoreId, offer: &StoreOffer) -> Self {
        let label = |name| offer.labels.get(name).map_or(&[][..], String::as_bytes);
        let zone = XxHash3_64::oneshot(label("zone"));
        Self {
            store,
            domains: [
                zone,
                XxHash3_64::oneshot_with_seed(zone, label("rack")),
                name_hash(&offer.host),
            ],
        }
    }

    pub fn host(&self) -> HostId {
        HostId(self.domains[2])
    }

    /// How many failure domains it shares with `others`. Less is better: first a zone, rack or host
    /// of its own, in that order, and then the fewest replicas in each.
    pub fn overlap(&self, others: &[Site]) -> ([bool; 3], [usize; 3]) {
        let shared: [usize; 3] = std::array::from_fn(|level| {
            others.iter().filter(|other| other.domains[level] == self.domains[level]).count()
        });
        (shared.map(|count| count > 0), shared)
    }
}

/// The hash under which a host or an address is known.
pub fn name_hash(text: &str) -> u64 {
    XxHash3_64::oneshot(text.as_bytes())
}

#[derive(Clone, Copy)]
pub struct Target {
    pub medium: MediumId,
    pub site: Site,
    /// The [`name_hash`] of its host and of its store's address.
    pub names: [u64; 2],
    /// The NUMA node that its pages are bound to.
    pub node: Option<u32>,
    pub reported: bool,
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
        site.overlap(taken).0.into_iter().enumerate().all(|(level, shared)| {
            let used = || taken.iter().map(|site| site.domains[level]).collect::<BTreeSet<_>>();
            !shared || used().len() >= self.domains[level]
        })
    }
}

fn takes_writes_of(store: &Store, team: Option<&str>) -> bool {
    !store.draining && store.registration.offer.team() == team
}

pub fn list_targets(cx: &Context, team: Option<&str>) -> Targets {
    let mut targets = Targets::default();
    for (&id, store) in cx.catalog.stores() {
        if !takes_writes_of(store, team) || cx.is_silent(id) {
            continue;
        }
        let offer = &store.registration.offer;
        let names = [name_hash(&offer.host), name_hash(&offer.address.0.to_string())];
        let (site, reported) = (Site::new(id, offer), cx.liveness.is_reported(id));
        let mut nodes = numa_label::get(&offer.labels);
        for &medium in &store.registration.segments {
            let target = Target { medium, site, names, node: nodes.next(), reported };
            targets.all.push(target);
            names.iter().for_each(|&name| targets.by_name.entry(name).or_default().push(target));
            let space = &cx.catalog.segments()[&medium].space;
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
pub fn shortage(cx: &Context, size: u64, wanted: u8, team: Option<&str>) -> Shortage {
    let (mut largest, mut available, mut occupied) = (Vec::new(), 0, Occupied::default());
    for (&id, store) in cx.catalog.stores().iter().filter(|(_, store)| takes_writes_of(store, team))
    {
        let segments = store.registration.segments.iter().map(|at| &cx.catalog.segments()[at]);
        let most = segments.clone().map(|segment| segment.space.capacity()).max().unwrap_or(0);
        largest.push(most);
        if most >= footprint(size) && !cx.is_silent(id) {
            available += 1;
            segments.for_each(|segment| segment.usage.add_to(&mut occupied));
        }
    }
    largest.sort_unstable();
    // A silent store counts towards the largest possible size, because it may be back before the
    // writer's deadline.
    match largest.iter().rev().nth(usize::from(wanted) - 1) {
        Some(&largest) if largest < footprint(size) => Shortage::TooLarge { size, largest },
        _ if available < wanted.into() => Shortage::Stores { wanted, available },
        _ => Shortage::Occupied(occupied),
    }
}
