//! The catalog's view of eviction.

use hashbrown::HashMap;
use kvmesh_protocol::Pin;

use super::Paged;
use super::groups::Groups;
use super::queues::{ASIDE, COOLED, List, NodeId, Queues, Reckoning, SOFT, USUAL, list_for_stay};
use super::{Arrival, Memo, Moment, NamespaceId, Policy, Reuse, Scope, Shelf, Slot, Touch};

/// Stamps have this many bits below the tick, which order the blocks of one prompt.
const SUBTICK_BITS: u32 = 12;

/// Sizes are kept in one byte, on a scale with this many steps to each doubling.
const SIZE_STEPS_PER_DOUBLING: f32 = 4.0;

#[derive(Clone, Copy, Default)]
pub(super) struct Object {
    pub memo: Memo,
    /// The list for its length of stay.
    pub stay: List,
    size_step: u8,
    pin: Pin,
    pub state: State,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum State {
    #[default]
    Absent,
    Stored,
    Held,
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
    /// Roughly the bytes that are cooled, for each shelf that has any.
    cooled_bytes: HashMap<Shelf, u64>,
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
            cooled_bytes: HashMap::new(),
        }
    }

    /// One request stored these objects, in prompt order. They start unpinned and not held, and
    /// replace whatever had their slots.
    pub fn inserted(&mut self, arrivals: &[Arrival]) {
        for run in arrivals.chunk_by(|before, after| after.parent == Some(before.slot)) {
            let mut touches = Vec::with_capacity(run.len());
            for arrival in run {
                self.admit(arrival);
                touches.push(Touch { memo: self.objects[arrival.slot].memo, stay: 1.0 });
            }
            let parent = run[0].parent.filter(|&parent| self.knows(parent));
            self.now += run.len() as u64;
            self.policy.inserted(
                self.moment(),
                parent.map(|at| self.objects[at].memo),
                &mut touches,
            );
            self.schedule(parent, run.iter().map(|arrival| arrival.slot), &touches);
        }
    }

    /// One request used these objects, in prompt order: the hits of a lookup, or the keys that a
    /// put found already stored. `missed` counts its other keys. Followers make the same call for
    /// the requests that reach them.
    pub fn used(&mut self, slots: &[Slot], missed: usize) {
        let slots: Vec<Slot> = slots.iter().copied().filter(|&slot| self.knows(slot)).collect();
        let touch = |&slot: &Slot| Touch { memo: self.objects[slot].memo, stay: 1.0 };
        let mut touches: Vec<Touch> = slots.iter().map(touch).collect();
        self.now += slots.len() as u64;
        self.policy.used(self.moment(), &mut touches, missed);
        self.schedule(None, slots.into_iter(), &touches);
    }

    /// An object of `namespace` has a new replica on `shelf`. This is no use of it.
    pub fn placed(&mut self, slot: Slot, namespace: NamespaceId, shelf: Shelf) {
        if self.knows(slot) && self.queues.node_on(slot, shelf).is_none() {
            let node = self.queues.add(slot, shelf, namespace);
            self.queues.file(node, self.list_for(slot), None);
        }
    }

    /// An object has lost its replica on `shelf`, if it had one. The object itself stays known.
    pub fn unplaced(&mut self, slot: Slot, shelf: Shelf) {
        if let Some(node) = self.queues.node_on(slot, shelf) {
            self.uncool(node);
            self.queues.remove(node);
        }
    }

    /// An object is gone for want of space. The policy may remember it.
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
            self.refile(slot, None);
        }
    }

    /// Says whether an object must stay for now, as under a hold. It keeps its place in the order.
    pub fn set_held(&mut self, slot: Slot, held: bool) {
        if !self.knows(slot) {
            return;
        }
        self.objects[slot].state = if held { State::Held } else { State::Stored };
        if !held {
            self.for_each_node(slot, |evictor, node| {
                if evictor.queues.list(node) == ASIDE {
                    evictor.queues.file(node, evictor.list_for(slot), None);
                }
            });
        }
    }

    /// The object that should leave `scope` next: never a held or hard-pinned one, and a
    /// soft-pinned one only if there is no other. `None` means that nothing there may leave.
    ///
    /// The answer stays the same until the object is evicted, unplaced, used, held or pinned.
    pub fn victim(&mut self, scope: Scope) -> Option<Slot> {
        let node = self.coldest(scope, u64::MAX)?;
        Some(self.queues.slot(node))
    }

    /// Ranks the victims of different scopes: the lower leaves sooner. Values are comparable only
    /// while no object is used or inserted.
    pub fn due(&self, slot: Slot) -> u64 {
        self.queues.warmth(slot, self.objects[slot].stay, self.reckoning())
    }

    /// The other members of a victim's group, except those that are held or more firmly pinned.
    pub fn siblings(&self, victim: Slot) -> Vec<Slot> {
        let may_leave = |&slot: &Slot| {
            let Object { state, pin, .. } = self.objects[slot];
            let unpinned = pin == Pin::None || pin == self.objects[victim].pin;
            slot != victim && state == State::Stored && unpinned
        };
        self.groups.members(victim).iter().copied().filter(may_leave).collect()
    }

    /// The next object to copy from `shelf` to a slower tier, while fewer than about `ahead_bytes`
    /// there are *cooled*. The object is now cooled: such objects are the shelf's first victims, in
    /// the order in which they were cooled. A use undoes it, so an object may be offered again.
    pub fn cool(&mut self, shelf: Shelf, ahead_bytes: u64) -> Option<Slot> {
        if self.cooled_bytes.get(&shelf).copied().unwrap_or(0) >= ahead_bytes {
            return None;
        }
        let node = self.coldest(Scope::Shelf(shelf), (1 << COOLED) - 1)?;
        self.queues.file(node, COOLED, None);
        let slot = self.queues.slot(node);
        *self.cooled_bytes.entry(shelf).or_default() += self.rough_size(slot);
        Some(slot)
    }

    /// Makes an object known, with its replicas set aside.
    pub(super) fn admit(&mut self, arrival: &Arrival) {
        let slot = arrival.slot;
        self.removed(slot);
        self.stored += 1;
        self.objects[slot] = Object {
            memo: Memo { print: (arrival.key_hash >> 32) as u32, ..Memo::default() },
            stay: USUAL,
            size_step: ((arrival.size as f32).log2() * SIZE_STEPS_PER_DOUBLING).round() as u8,
            state: State::Stored,
            ..Object::default()
        };
        self.queues.stamps[slot] = 0;
        if let Some(group) = arrival.group {
            self.groups.join(slot, group);
        }
        for &shelf in arrival.shelves {
            if self.queues.node_on(slot, shelf).is_none() {
                self.queues.add(slot, shelf, arrival.namespace);
            }
        }
    }

    pub(super) fn knows(&self, slot: Slot) -> bool {
        self.objects[slot].state != State::Absent
    }

    pub(super) fn refile(&mut self, slot: Slot, ahead_of: Option<Slot>) {
        let list = self.list_for(slot);
        self.for_each_node(slot, |evictor, node| {
            evictor.uncool(node);
            evictor.queues.file(node, list, ahead_of);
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

    /// Files a run of objects under the stays that the policy gave them.
    fn schedule(
        &mut self,
        mut parent: Option<Slot>,
        slots: impl Iterator<Item = Slot>,
        touches: &[Touch],
    ) {
        let chained = self.policy.follows_prompts();
        let now = self.reckoning().now;
        let lists = touches
            .chunk_by(|one, next| one.stay == next.stay)
            .flat_map(|alike| std::iter::repeat_n(list_for_stay(alike[0].stay), alike.len()));
        for ((slot, touch), mut stay) in slots.zip(touches).zip(lists) {
            let mut stamp = now;
            let mut ahead_of = None;
            // A parent with another pin is in no list that could place its child.
            let follows = |&at: &Slot| at != slot && self.objects[at].pin == self.objects[slot].pin;
            if let Some(parent) = parent.filter(|_| chained).filter(follows) {
                // It starts colder than its parent and ages at least as fast, so it leaves first.
                stay = stay.min(self.objects[parent].stay);
                stamp = self.queues.stamps[parent].saturating_sub(1);
                ahead_of = Some(parent);
            }
            let object = &mut self.objects[slot];
            (object.memo, object.stay) = (touch.memo, stay);
            self.queues.stamps[slot] = stamp;
            self.refile(slot, ahead_of);
            parent = Some(slot);
        }
    }

    fn reckoning(&self) -> Reckoning {
        Reckoning {
            now: self.now << SUBTICK_BITS,
            by_stay: self.policy.is_confident(self.moment()),
        }
    }

    fn coldest(&mut self, scope: Scope, lists: u64) -> Option<NodeId> {
        loop {
            let node = self.queues.coldest(scope, lists, self.reckoning())?;
            if self.objects[self.queues.slot(node)].state != State::Held {
                return Some(node);
            }
            // Most holds end long before their object is cold, and so never move it.
            self.uncool(node);
            self.queues.set_aside(node);
        }
    }

    fn forget(&mut self, slot: Slot, evicted: bool) {
        if !self.knows(slot) {
            return;
        }
        self.for_each_node(slot, |evictor, node| {
            evictor.uncool(node);
            evictor.queues.remove(node);
        });
        self.groups.leave(slot);
        self.stored -= 1;
        let memo = std::mem::take(&mut self.objects[slot]).memo;
        if evicted {
            self.policy.evicted(self.moment(), memo);
        }
    }

    fn moment(&self) -> Moment {
        Moment { now: self.now, stored: self.stored }
    }

    /// Stops counting a node as cooled, ahead of its move.
    fn uncool(&mut self, node: NodeId) {
        if self.queues.list(node) != COOLED {
            return;
        }
        let (shelf, size) = (self.queues.shelf(node), self.rough_size(self.queues.slot(node)));
        let bytes = self.cooled_bytes.get_mut(&shelf).expect("cooled replicas are counted");
        *bytes -= size;
        if *bytes == 0 {
            self.cooled_bytes.remove(&shelf);
        }
    }

    fn rough_size(&self, slot: Slot) -> u64 {
        (f32::from(self.objects[slot].size_step) / SIZE_STEPS_PER_DOUBLING).exp2() as u64
    }

    fn list_for(&self, slot: Slot) -> List {
        match self.objects[slot].pin {
            Pin::None => self.objects[slot].stay,
            Pin::Soft => SOFT,
            _ => ASIDE,
        }
    }
}
