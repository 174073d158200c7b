//! The eviction order of all replicas, and the calls that keep it current.

use std::hint::black_box;

use crate::hash::FixedMap;

use super::Paged;
use super::groups::Groups;
use super::queues::{
    DEMOTED, List, NodeId, Queues, Ranking, SOFT, UNIT_WEIGHT, UNLISTED, list_for_weight,
};
use super::{
    Arrival, MediumId, Moment, NamespaceId, Pin, Policy, PolicyState, Reuse, Scope, Slot, Touch,
};

/// Use timestamps have this many fractional bits, which order the blocks of one prompt.
const SUBTICK_BITS: u32 = 12;

/// Sizes are kept in one byte, on a scale with this many steps to each doubling.
const SIZE_STEPS_PER_DOUBLING: f32 = 4.0;

/// The objects of a request that are prefetched together.
const PREFETCHED: usize = 64;

#[derive(Clone, Copy, Default)]
pub(super) struct Object {
    pub history: PolicyState,
    /// The list for its retention weight.
    pub weight: List,
    size_step: u8,
    pin: Pin,
    pub state: State,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Absent,
    Stored,
    Protected,
}

/// Keeps every replica in the order in which it should leave.
///
/// Each call costs constant amortised time for each replica that it names.
pub struct Evictor {
    pub(super) policy: Box<dyn Policy>,
    pub(super) objects: Paged<Object>,
    pub(super) queues: Queues,
    pub(super) groups: Groups,
    pub(super) now: u64,
    stored: u64,
    /// The approximate bytes in the [`DEMOTED`] list, for each medium that has any.
    demoted_bytes: FixedMap<MediumId, u64>,
}

impl Default for Evictor {
    fn default() -> Self {
        Self::new(Box::<Reuse>::default())
    }
}

impl Evictor {
    /// An evictor that knows no object.
    pub fn new(policy: Box<dyn Policy>) -> Self {
        Self {
            policy,
            objects: Paged::default(),
            queues: Queues::default(),
            groups: Groups::default(),
            now: 0,
            stored: 0,
            demoted_bytes: FixedMap::default(),
        }
    }

    /// One request stored these objects, in prompt order. They start unpinned and unprotected, and
    /// replace whatever had their slots.
    pub fn inserted(&mut self, arrivals: &[Arrival]) {
        for run in arrivals.chunk_by(|before, after| after.parent == Some(before.slot)) {
            let mut touches = Vec::with_capacity(run.len());
            for arrival in run {
                self.admit(arrival);
                touches.push(Touch { history: self.objects[arrival.slot].history, weight: 1.0 });
            }
            let parent = run[0].parent.filter(|&parent| self.knows(parent));
            self.now += run.len() as u64;
            self.policy.inserted(
                self.moment(),
                parent.map(|at| self.objects[at].history),
                &mut touches,
            );
            self.schedule(parent, run.iter().map(|arrival| arrival.slot), &touches);
        }
    }

    /// One request used these objects, in prompt order: the hits of a lookup, or the keys that a
    /// put found already stored. `missed` counts its other keys. Followers make the same call for
    /// the requests that reach them.
    pub fn used(&mut self, slots: &[Slot], missed: usize) {
        // A loop of plain copies, so that its cache misses overlap.
        let objects: Vec<Object> = slots.iter().map(|&slot| self.objects[slot]).collect();
        let known = slots.iter().zip(objects).filter(|(_, it)| it.state != State::Absent);
        let mut used = (Vec::with_capacity(slots.len()), Vec::with_capacity(slots.len()));
        used.extend(known.map(|(&slot, it)| (slot, Touch { history: it.history, weight: 1.0 })));
        let (slots, mut touches): (Vec<Slot>, Vec<Touch>) = used;
        self.now += slots.len() as u64;
        self.policy.used(self.moment(), &mut touches, missed);
        let mut parent = None;
        for (slots, touches) in slots.chunks(PREFETCHED).zip(touches.chunks(PREFETCHED)) {
            // The processor prefetches consecutive slots by itself.
            if !slots.is_sorted_by(|before, after| before + 1 == *after) {
                slots.iter().for_each(|&slot| _ = black_box(self.objects[slot]));
                self.queues.prefetch(slots);
            }
            self.schedule(parent, slots.iter().copied(), touches);
            parent = slots.last().copied();
        }
    }

    /// An object of `namespace` has a new replica on `medium`. This is no use of it.
    pub fn placed(&mut self, slot: Slot, namespace: NamespaceId, medium: MediumId) {
        if self.knows(slot) && self.queues.node_on(slot, medium).is_none() {
            let node = self.queues.add(slot, medium, namespace);
            self.queues.insert(node, self.list_for(slot), None);
        }
    }

    /// An object has lost its replica on `medium`, if it had one. The object itself stays known.
    pub fn unplaced(&mut self, slot: Slot, medium: MediumId) {
        if let Some(node) = self.queues.node_on(slot, medium) {
            self.uncount_demoted(node);
            self.queues.remove(node);
        }
    }

    /// An object is gone to free space. The policy may remember it.
    pub fn evicted(&mut self, slot: Slot) {
        self.forget(slot, true);
    }

    /// An object was removed, replaced, lost, or has expired.
    pub fn removed(&mut self, slot: Slot) {
        self.forget(slot, false);
    }

    /// Sets an object's pin.
    pub fn set_pin(&mut self, slot: Slot, pin: Pin) {
        if self.knows(slot) && self.objects[slot].pin != pin {
            self.objects[slot].pin = pin;
            self.relist(slot, None);
        }
    }

    /// Protects an object from eviction for now, as under a hold, or ends that. It keeps its place
    /// in the order.
    pub fn set_protected(&mut self, slot: Slot, protected: bool) {
        if !self.knows(slot) {
            return;
        }
        self.objects[slot].state = if protected { State::Protected } else { State::Stored };
        if !protected {
            self.for_each_node(slot, |evictor, node| {
                if evictor.queues.list(node) == UNLISTED {
                    evictor.queues.insert(node, evictor.list_for(slot), None);
                }
            });
        }
    }

    /// The object that should leave `scope` next: never a protected or hard-pinned one, and a
    /// soft-pinned one only if there is no other. `None` means that nothing there may leave.
    ///
    /// The answer stays the same until the object is evicted, unplaced, used, protected or pinned.
    pub fn victim(&mut self, scope: Scope) -> Option<Slot> {
        let node = self.coldest(scope, u64::MAX)?;
        Some(self.queues.slot(node))
    }

    /// Ranks victims of different scopes: the lower rank is evicted sooner. Ranks are comparable
    /// only until the next use or insert.
    pub fn rank(&self, slot: Slot) -> u64 {
        self.queues.rank(slot, self.objects[slot].weight, self.ranking())
    }

    /// The other members of a victim's group, except those that are protected or more firmly pinned.
    pub fn siblings(&self, victim: Slot) -> Vec<Slot> {
        let may_leave = |&slot: &Slot| {
            let Object { state, pin, .. } = self.objects[slot];
            let unpinned = pin == Pin::None || pin == self.objects[victim].pin;
            slot != victim && state == State::Stored && unpinned
        };
        self.groups.members(victim).iter().copied().filter(may_leave).collect()
    }

    /// The next object to copy from `medium` to disk, until about `ahead_bytes` have been offered.
    /// Offered objects become the medium's first victims, in the order offered. A use moves one
    /// back, so it may be offered again.
    pub fn next_to_demote(&mut self, medium: MediumId, ahead_bytes: u64) -> Option<Slot> {
        if self.demoted_bytes.get(&medium).copied().unwrap_or(0) >= ahead_bytes {
            return None;
        }
        let node = self.coldest(Scope::Medium(medium), (1 << DEMOTED) - 1)?;
        self.queues.insert(node, DEMOTED, None);
        let slot = self.queues.slot(node);
        *self.demoted_bytes.entry(medium).or_default() += self.rough_size(slot);
        Some(slot)
    }

    /// Adds an object, with its replicas in no list yet.
    pub(super) fn admit(&mut self, arrival: &Arrival) {
        let slot = arrival.slot;
        self.removed(slot);
        self.stored += 1;
        self.objects[slot] = Object {
            history: PolicyState {
                fingerprint: (arrival.key_hash >> 32) as u32,
                ..PolicyState::default()
            },
            weight: UNIT_WEIGHT,
            size_step: ((arrival.size as f32).log2() * SIZE_STEPS_PER_DOUBLING).round() as u8,
            state: State::Stored,
            ..Object::default()
        };
        self.queues.set_stamp(slot, 0);
        if let Some(group) = arrival.group {
            self.groups.join(slot, group);
        }
        for &medium in arrival.media {
            if self.queues.node_on(slot, medium).is_none() {
                self.queues.add(slot, medium, arrival.namespace);
            }
        }
    }

    pub(super) fn knows(&self, slot: Slot) -> bool {
        self.objects[slot].state != State::Absent
    }

    pub(super) fn relist(&mut self, slot: Slot, ahead_of: Option<Slot>) {
        let list = self.list_for(slot);
        self.for_each_node(slot, |evictor, node| {
            evictor.uncount_demoted(node);
            evictor.queues.insert(node, list, ahead_of);
        });
    }

    /// `visit` may remove the node that it is given.
    pub(super) fn for_each_node(&mut self, slot: Slot, mut visit: impl FnMut(&mut Self, NodeId)) {
        let mut next = self.queues.first_node(slot);
        while let Some(node) = next {
            next = self.queues.next_node(node);
            visit(self, node);
        }
    }

    /// Moves a request's objects to the lists for the weights that the policy gave them.
    fn schedule(
        &mut self,
        mut parent: Option<Slot>,
        slots: impl Iterator<Item = Slot>,
        touches: &[Touch],
    ) {
        let chained = self.policy.follows_prompts();
        let now = self.ranking().now;
        let lists = touches
            .chunk_by(|one, next| one.weight == next.weight)
            .flat_map(|alike| std::iter::repeat_n(list_for_weight(alike[0].weight), alike.len()));
        for ((slot, touch), mut weight) in slots.zip(touches).zip(lists) {
            let mut stamp = now;
            let mut ahead_of = None;
            // A parent with a different pin is in a different list, so it cannot position its
            // child.
            let follows = |&at: &Slot| at != slot && self.objects[at].pin == self.objects[slot].pin;
            if let Some(parent) = parent.filter(|_| chained).filter(follows) {
                // A child is stamped older than its parent and weighs no more, so it is evicted
                // first.
                weight = weight.min(self.objects[parent].weight);
                stamp = self.queues.stamp(parent).saturating_sub(1);
                ahead_of = Some(parent);
            }
            let object = &mut self.objects[slot];
            (object.history, object.weight) = (touch.history, weight);
            self.queues.set_stamp(slot, stamp);
            self.relist(slot, ahead_of);
            parent = Some(slot);
        }
    }

    fn ranking(&self) -> Ranking {
        Ranking { now: self.now << SUBTICK_BITS, weighted: self.policy.is_confident(self.moment()) }
    }

    fn coldest(&mut self, scope: Scope, lists: u64) -> Option<NodeId> {
        loop {
            let node = self.queues.coldest(scope, lists, self.ranking())?;
            if self.objects[self.queues.slot(node)].state != State::Protected {
                return Some(node);
            }
            // Protected objects are unlinked only here, lazily, because most holds end long before
            // their object becomes a victim.
            self.uncount_demoted(node);
            self.queues.unlink(node);
        }
    }

    fn forget(&mut self, slot: Slot, evicted: bool) {
        if !self.knows(slot) {
            return;
        }
        self.for_each_node(slot, |evictor, node| {
            evictor.uncount_demoted(node);
            evictor.queues.remove(node);
        });
        self.groups.leave(slot);
        self.stored -= 1;
        let history = std::mem::take(&mut self.objects[slot]).history;
        if evicted {
            self.policy.evicted(self.moment(), history);
        }
    }

    fn moment(&self) -> Moment {
        Moment { now: self.now, stored: self.stored }
    }

    /// Subtracts a node from `demoted_bytes`, before it leaves the [`DEMOTED`] list.
    fn uncount_demoted(&mut self, node: NodeId) {
        if self.queues.list(node) != DEMOTED {
            return;
        }
        let (medium, size) = (self.queues.medium(node), self.rough_size(self.queues.slot(node)));
        let bytes = self.demoted_bytes.get_mut(&medium).expect("demoted replicas are counted");
        *bytes -= size;
        if *bytes == 0 {
            self.demoted_bytes.remove(&medium);
        }
    }

    fn rough_size(&self, slot: Slot) -> u64 {
        (f32::from(self.objects[slot].size_step) / SIZE_STEPS_PER_DOUBLING).exp2() as u64
    }

    fn list_for(&self, slot: Slot) -> List {
        match self.objects[slot].pin {
            Pin::None => self.objects[slot].weight,
            Pin::Soft => SOFT,
            Pin::Hard => UNLISTED,
        }
    }
}
