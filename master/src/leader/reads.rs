//! Locate, confirm, list and stat.

use std::cell::Cell;
use std::time::Duration;

use kvmesh_protocol::limits::{
    MAX_KEYS_PER_CALL, MAX_KEYS_PER_REQUEST, check_count, check_key, check_name,
};
use kvmesh_protocol::{
    Absence, Confirm, Found, Keys, List, Listed, Locate, Located, Location, ObjectInfo, Page,
    Purpose, Refusal, ReplicaInfo, Response, Tier,
};
use serde::{Deserialize, Serialize};

use super::afterwork::{AnsweredLookup, Hit};
use super::routes::Routes;
use super::{Outcome, Proof};
use crate::catalog::record::MediumId;
use crate::catalog::{KeyHasher, Object, Standing};
use crate::eviction::{NamespaceId, Slot};
use crate::state::State;

/// The slots that one page of a listing looks at.
const LISTED_SLOTS: u64 = 65_536;

/// The most uses that wait to be sent to followers. Later ones are not sent.
const MAX_UNSENT_USES: usize = 131_072;

/// What one request used, in prompt order, and how many keys it missed.
#[derive(Serialize, Deserialize)]
pub struct Use {
    pub slots: Vec<Slot>,
    pub missed: u16,
}

#[derive(Default)]
pub struct Uses {
    unsent: Vec<Use>,
    weight: usize,
}

impl Uses {
    pub fn take(&mut self) -> Vec<Use> {
        std::mem::take(self).unsent
    }
}

pub fn check_keys(namespace: &str, keys: &Keys) -> Result<(), Refusal> {
    check_count("keys", keys.len(), MAX_KEYS_PER_REQUEST)?;
    check_name("namespace", namespace)?;
    keys.iter().try_for_each(check_key)
}

/// Finds the keys of one namespace, which need not exist.
pub struct Finder {
    namespace: Option<NamespaceId>,
    hasher: KeyHasher,
    /// The slot after the last one found.
    next: Cell<Slot>,
}

impl Finder {
    pub fn new(state: &State, namespace: &str) -> Self {
        Self {
            namespace: state.catalog.namespaces.id(namespace),
            hasher: KeyHasher::new(namespace),
            next: Cell::new(Slot::MAX),
        }
    }

    /// The key's slot, whether or not its object can be read.
    pub fn slot(&self, state: &State, key: &str) -> Option<Slot> {
        let (objects, namespace, key) = (&state.catalog.objects, self.namespace?, key.as_bytes());
        // A prompt's blocks mostly got their slots in a row, and looking there misses no cache.
        let guess = Some(self.next.get()).filter(|&slot| objects.is_at(slot, namespace, key));
        let slot = guess.or_else(|| objects.find(namespace, self.hasher.hash(key), key))?;
        self.next.set(slot + 1);
        Some(slot)
    }

    /// The key's object if it can be read, or else why not.
    pub fn readable(&self, state: &State, key: &str) -> Result<(Slot, Standing), Absence> {
        let known = match self.slot(state, key).map(|slot| (slot, state.standing(slot))) {
            Some((slot, standing)) if standing.is_readable() => return Ok((slot, standing)),
            Some((_, Standing::Gone(why))) => Some(why),
            Some(_) => Some(Absence::Lost),
            None => None,
        };
        let hash = self.hasher.hash(key);
        if state.catalog.being_written.contains(&hash) {
            return Err(Absence::BeingWritten);
        }
        Err(known.unwrap_or_else(|| state.catalog.absences.why(hash)))
    }
}

impl State {
    pub(super) fn locate(&mut self, request: &Locate) -> Result<(Located, Proof), Refusal> {
        let Locate { namespace, keys, purpose, hold } = request;
        check_keys(namespace, keys)?;
        let (prefix, placements) = match *purpose {
            Purpose::Exists => (false, false),
            Purpose::Lookup { prefix, placements } => (prefix, placements),
            Purpose::Get => (false, true),
        };
        let finder = Finder::new(self, namespace);
        let mut routes = Routes::default();
        let mut found = Vec::with_capacity(keys.len());
        let mut hits = Vec::with_capacity(keys.len());
        for key in keys.iter() {
            match finder.readable(self, key) {
                Ok((slot, standing)) => {
                    let placed = placements && standing == Standing::InMemory;
                    hits.push(Hit { slot, standing, placed });
                    found.push(match placed {
                        true => Found::At(self.location(slot, &mut routes)),
                        false => Found::Present(self.object(slot).size),
                    });
                }
                Err(why) if prefix => {
                    self.leader.totals.counters.count_miss(why, (keys.len() - hits.len()) as u64);
                    break;
                }
                Err(why) => {
                    self.leader.totals.counters.count_miss(why, 1);
                    found.push(Found::Missing);
                }
            }
        }
        let missed = keys.len() - hits.len();
        let all_placed = missed == 0 && hits.iter().all(|hit| hit.placed);
        let proof = if all_placed { Proof::Nothing } else { Proof::Leadership };
        let calls_up = hits.iter().any(|hit| hit.standing == Standing::OnDisk);
        let (namespace, purpose, hold) = (namespace.clone(), *purpose, *hold);
        self.leader.answered_lookup =
            Some(AnsweredLookup { namespace, purpose, hold, hits, missed });
        if calls_up {
            // That makes records and orders, which belong to this call.
            self.do_afterwork();
        }
        Ok((Located { cluster: self.own_cluster(), found, routes: routes.into_list() }, proof))
    }

    /// A free is logged before its space is reused, and ids are never issued again. So a replica
    /// that the true leader still has was intact all the time that the caller was copying it.
    pub(super) fn confirm(&mut self, Confirm { cluster, replicas }: &Confirm) -> Outcome {
        check_count("replicas", replicas.len(), MAX_KEYS_PER_CALL)?;
        let ours = *cluster == self.own_cluster();
        let exists = |&(slot, replica): &(Slot, _)| {
            let Some(object) = self.catalog.owner(slot, replica).filter(|_| ours) else {
                return false;
            };
            let readable = self.catalog.standing(object, self.leader.unix_ms).is_readable();
            self.leader.totals.counters.gets += u64::from(readable);
            self.leader.totals.counters.get_bytes += u64::from(readable) * object.size;
            self.lower_shield(replica);
            readable
        };
        Ok(Response::Flags(replicas.iter().map(exists).collect()))
    }

    pub(super) fn list(&self, List { namespace, prefix, cursor }: &List) -> Page {
        let end = u64::from(self.catalog.objects.end());
        let mut entries = Vec::new();
        let Some(namespace) = self.catalog.namespaces.id(namespace) else {
            return Page { entries, next: None };
        };
        let mut next = *cursor;
        while next < end && next - cursor < LISTED_SLOTS && entries.len() < MAX_KEYS_PER_REQUEST {
            if let Some((key, object)) = self.catalog.objects.entry(next as Slot)
                && object.namespace == namespace
                && key.starts_with(prefix.as_bytes())
                && self.standing(next as Slot).is_readable()
            {
                entries
                    .push(Listed { key: String::from_utf8_lossy(key).into(), size: object.size });
            }
            next += 1;
        }
        Page { entries, next: (next < end).then_some(next) }
    }

    pub(super) fn stat(&self, namespace: &str, keys: &Keys) -> Outcome {
        check_keys(namespace, keys)?;
        let finder = Finder::new(self, namespace);
        let describe = |key| {
            let (slot, _) = finder.readable(self, key)?;
            let &Object { size, ref replicas, expires, wanted, pin, .. } = self.object(slot);
            Ok(ObjectInfo {
                size,
                replicas: replicas.media().filter_map(|at| self.replica_info(at)).collect(),
                replicas_wanted: wanted,
                pin,
                held: self.catalog.mark(slot).holds > 0,
                expires_in: expires.map(|at| Duration::from_millis(at.get() - self.leader.unix_ms)),
            })
        };
        Ok(Response::Stats(keys.iter().map(describe).collect()))
    }

    /// The object in a slot that is known to have one.
    pub(super) fn object(&self, slot: Slot) -> &Object {
        self.catalog.objects.get(slot).expect("the slot is occupied")
    }

    pub(super) fn standing(&self, slot: Slot) -> Standing {
        self.catalog.standing(self.object(slot), self.leader.unix_ms)
    }

    pub(super) fn readable(&self, namespace: NamespaceId, hash: u64, key: &str) -> Option<Slot> {
        let slot = self.catalog.objects.find(namespace, hash, key.as_bytes())?;
        self.standing(slot).is_readable().then_some(slot)
    }

    /// Tells this master's evictor, and in time the others'.
    pub(super) fn note_use(&mut self, slots: Vec<Slot>, missed: usize) {
        if slots.is_empty() && missed == 0 {
            return;
        }
        let missed = missed as u16;
        self.catalog.evictor.used(&slots, missed.into());
        let uses = &mut self.leader.uses;
        if uses.weight < MAX_UNSENT_USES {
            uses.weight += slots.len() + 1;
            uses.unsent.push(Use { slots, missed });
        }
    }

    fn location(&self, slot: Slot, routes: &mut Routes) -> Location {
        let &Object { size, ref replicas, .. } = self.object(slot);
        let placements = replicas.in_memory().filter_map(|it| routes.place(self, &it, size));
        Location { size, slot, placements: placements.collect() }
    }

    fn replica_info(&self, medium: MediumId) -> Option<ReplicaInfo> {
        let (store, tier) = match self.catalog.segments.get(&medium) {
            Some(segment) => (segment.store, segment.tier),
            None => (self.catalog.disks.get(&medium)?.store, Tier::Disk),
        };
        let join = &self.catalog.stores.get(&store)?.membership.join;
        Some(ReplicaInfo { host: join.host.clone(), address: join.address.clone(), tier })
    }
}
