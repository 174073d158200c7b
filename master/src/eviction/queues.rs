//! The eviction order, as intrusive linked lists of replicas.
//!
//! Each replica is a node in one *cell*, which has the replicas of one namespace on one medium. A
//! cell has an LRU list for each retention weight. Within a list the order is that of last use, so
//! appending keeps it sorted, and a cell's next victim is the head of one of its lists.

use std::hint::black_box;

use crate::hash::FixedMap;

use super::Paged;
use super::{MediumId, NamespaceId, Scope, Slot};

/// A list within a cell. Those below [`DEMOTED`] are one for each weight.
pub type List = u8;
/// Replicas that were offered for demotion. They leave first.
pub const DEMOTED: List = MAX_WEIGHT + 1;
/// Replicas under a soft pin. They leave last.
pub const SOFT: List = DEMOTED + 1;
/// In no list, and so never a victim.
pub const UNLISTED: List = SOFT + 1;

/// Each list's weight is 2^(1/4) times that of the one before.
const LISTS_PER_DOUBLING: f32 = 4.0;
/// The list for weight 1, which is what LRU gives.
pub const UNIT_WEIGHT: List = 24;
/// The list for the highest weight.
pub const MAX_WEIGHT: List = 2 * UNIT_WEIGHT;

pub fn list_for_weight(weight: f32) -> List {
    ((weight.log2() * LISTS_PER_DOUBLING + f32::from(UNIT_WEIGHT)).round() as List).min(MAX_WEIGHT)
}

/// How fast the objects of a list age: the inverse of its weight, on an arbitrary scale.
fn ageing_rate(list: List) -> f64 {
    const QUARTERS: [f64; 4] = [1.0, 0.841, 0.707, 0.595];
    QUARTERS[list as usize % 4] * f64::from(1 << (UNLISTED / 4 - list / 4))
}

/// What is needed to rank objects at one moment.
#[derive(Clone, Copy)]
pub struct Ranking {
    /// The stamp of the present.
    pub now: u64,
    /// Whether weights apply, or age alone.
    pub weighted: bool,
}

/// A slot's first replica has the slot's number, and further ones have this bit set.
pub type NodeId = u32;
const FURTHER: NodeId = 1 << 31;
const NIL: u32 = u32::MAX;

/// The most steps taken from a list's tail to insert a node that is out of order.
const MAX_WALK: usize = 16;

#[derive(Clone, Copy)]
struct Node {
    previous: NodeId,
    next: NodeId,
    /// The cell in the high 24 bits, and the list in the low 8.
    home: u32,
}

impl Default for Node {
    fn default() -> Self {
        Self { previous: NIL, next: NIL, home: NIL }
    }
}

impl Node {
    fn cell(self) -> usize {
        (self.home >> 8) as usize
    }

    fn list(self) -> List {
        self.home as List
    }
}

/// A slot's first replica, and when the slot was last used. A use changes both, so they share a
/// cache line.
#[derive(Clone, Copy, Default)]
#[repr(C, packed(4))]
struct First {
    stamp: u64,
    node: Node,
}

/// A replica after the first.
#[derive(Clone, Copy, Default)]
struct Further {
    node: Node,
    slot: Slot,
    /// The slot's next such node, or the next free one, or 0.
    more: NodeId,
}

struct Cell {
    medium: MediumId,
    namespace: NamespaceId,
    /// Its positions among the cells of its medium and of its namespace.
    positions: [usize; 2],
    nodes: u32,
    /// A bit for each list that is not empty.
    occupied: u64,
    /// Each list's head and tail.
    ends: [(NodeId, NodeId); UNLISTED as usize],
    /// The node that was inserted last, or `NIL`. It may have moved or gone since.
    finger: NodeId,
}

impl Cell {
    fn scopes(&self) -> [Scope; 2] {
        [Scope::Medium(self.medium), Scope::Namespace(self.namespace)]
    }
}

/// The cells of one scope.
#[derive(Default)]
struct Cells {
    all: Vec<usize>,
    /// Where the next search starts.
    turn: usize,
    /// The position of the last search's winner.
    winner: usize,
}

/// How many cells one search compares, beside the last winner. With up to this many namespaces on a
/// medium, or media in a namespace, the order is exact; beyond it, it is sampled.
const CELLS_COMPARED: usize = 8;

/// All the lists.
#[derive(Default)]
pub struct Queues {
    first: Paged<First>,
    /// Each slot's second node, or 0.
    second: Paged<NodeId>,
    further: Paged<Further>,
    further_made: u32,
    further_free: NodeId,
    cells: Vec<Cell>,
    cells_free: Vec<usize>,
    cell_at: FixedMap<(MediumId, NamespaceId), usize>,
    scopes: FixedMap<Scope, Cells>,
}

impl Queues {
    /// When a slot was last used.
    pub fn stamp(&self, slot: Slot) -> u64 {
        self.first[slot].stamp
    }

    pub fn set_stamp(&mut self, slot: Slot, stamp: u64) {
        self.first[slot].stamp = stamp;
    }

    /// A snapshot of [`Self::stamp`].
    pub fn stamps(&mut self) -> impl Fn(Slot) -> u64 + use<> {
        let first = self.first.snapshot();
        move |slot| first[slot].stamp
    }

    /// A slot's first node. [`Self::next_node`] gives the others.
    pub fn first_node(&self, slot: Slot) -> Option<NodeId> {
        if self.first[slot].node.home == NIL { self.next_node(slot) } else { Some(slot) }
    }

    pub fn next_node(&self, id: NodeId) -> Option<NodeId> {
        let next = if id < FURTHER { self.second[id] } else { self.further[id ^ FURTHER].more };
        (next != 0).then_some(next)
    }

    fn nodes(&self, slot: Slot) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.first_node(slot), |&id| self.next_node(id))
    }

    pub fn node_on(&self, slot: Slot, medium: MediumId) -> Option<NodeId> {
        self.nodes(slot).find(|&id| self.medium(id) == medium)
    }

    pub fn slot(&self, id: NodeId) -> Slot {
        if id < FURTHER { id } else { self.further[id ^ FURTHER].slot }
    }

    pub fn medium(&self, id: NodeId) -> MediumId {
        self.cells[self.node(id).cell()].medium
    }

    pub fn list(&self, id: NodeId) -> List {
        self.node(id).list()
    }

    /// Prefetches what moving these slots' nodes touches. Tight loops let the cache misses overlap.
    pub fn prefetch(&self, slots: &[Slot]) {
        for &slot in slots {
            black_box((self.first[slot], self.second[slot]));
        }
        for &slot in slots {
            for id in self.nodes(slot) {
                // `NIL` lies beyond all pages, so it reads as a blank node.
                let Node { previous, next, .. } = self.node(id);
                black_box((self.node(previous).next, self.node(next).previous));
            }
        }
    }

    /// Makes a node, which is in no list yet.
    pub fn add(&mut self, slot: Slot, medium: MediumId, namespace: NamespaceId) -> NodeId {
        let cell = self.cell_for(medium, namespace);
        self.cells[cell].nodes += 1;
        let node = Node { home: (cell as u32) << 8 | u32::from(UNLISTED), ..Node::default() };
        if self.first[slot].node.home == NIL {
            self.first[slot].node = node;
            return slot;
        }
        let mut id = self.further_free;
        if id == 0 {
            id = self.further_made | FURTHER;
            self.further_made += 1;
        }
        self.further_free = self.further[id ^ FURTHER].more;
        self.further[id ^ FURTHER] = Further { node, slot, more: self.second[slot] };
        self.second[slot] = id;
        id
    }

    pub fn remove(&mut self, id: NodeId) {
        self.unlink(id);
        self.release_cell(self.node(id).cell());
        *self.node_mut(id) = Node::default();
        if id < FURTHER {
            return;
        }
        let Further { slot, more, .. } = self.further[id ^ FURTHER];
        let mut link = &mut self.second[slot];
        while *link != id {
            let before = *link ^ FURTHER;
            link = &mut self.further[before].more;
        }
        *link = more;
        self.further[id ^ FURTHER].more = std::mem::replace(&mut self.further_free, id);
    }

    /// Takes a node out of its list.
    pub fn unlink(&mut self, id: NodeId) {
        let node = self.node(id);
        if node.list() != UNLISTED {
            self.join(node.cell(), node.list(), node.previous, node.next);
            self.node_mut(id).home = node.home & !0xff | u32::from(UNLISTED);
        }
    }

    /// Moves a node to its place in `list`, or near it. If `ahead_of` is in that list, the node
    /// goes just ahead of it.
    pub fn insert(&mut self, id: NodeId, list: List, ahead_of: Option<Slot>) {
        self.unlink(id);
        if list == UNLISTED {
            return;
        }
        let cell = self.node(id).cell();
        let home = (cell as u32) << 8 | u32::from(list);
        let neighbour =
            ahead_of.and_then(|slot| self.nodes(slot).find(|&at| self.node(at).home == home));
        let next = neighbour.unwrap_or_else(|| self.successor(cell, list, self.stamp_of(id)));
        let previous = match next {
            NIL => self.cells[cell].ends[list as usize].1,
            next => self.node(next).previous,
        };
        self.node_mut(id).home = home;
        self.cells[cell].finger = id;
        self.join(cell, list, previous, id);
        self.join(cell, list, id, next);
    }

    /// The node that should leave `scope` first, among the lists whose bits are set in `lists`.
    pub fn coldest(&mut self, scope: Scope, lists: u64, at: Ranking) -> Option<NodeId> {
        let cells = self.scopes.get(&scope)?;
        let count = cells.all.len();
        let first_of = |position: usize| {
            Some((self.coldest_in(cells.all[position % count], lists, at)?, position % count))
        };
        let mut best = if count > CELLS_COMPARED { first_of(cells.winner) } else { None };
        let mut searched = 0;
        // A soft pin gives way only when no cell has anything else.
        while searched < count
            && (searched < CELLS_COMPARED || best.is_none_or(|((soft, ..), _)| soft))
        {
            best = best.into_iter().chain(first_of(cells.turn + searched)).min();
            searched += 1;
        }
        let ((.., id), winner) = best?;
        let cells = self.scopes.get_mut(&scope)?;
        (cells.turn, cells.winner) = ((cells.turn + searched) % count, winner);
        Some(id)
    }

    /// A slot's eviction rank, which falls as its weighted age grows.
    pub fn rank(&self, slot: Slot, list: List, at: Ranking) -> u64 {
        let ageing_rate = ageing_rate(if at.weighted { list } else { UNIT_WEIGHT });
        // The bits of positive floats are ordered as their values are.
        !(at.now.saturating_sub(self.stamp(slot)) as f64 * ageing_rate).to_bits()
    }

    /// A cell's next victim, behind its sort key: soft-pinned, not demoted, and its rank.
    fn coldest_in(
        &self,
        cell: usize,
        lists: u64,
        at: Ranking,
    ) -> Option<(bool, bool, u64, NodeId)> {
        let cell = &self.cells[cell];
        let mut remaining = cell.occupied & lists;
        std::iter::from_fn(|| {
            let list = (remaining != 0).then(|| remaining.trailing_zeros() as List)?;
            remaining &= remaining - 1;
            let head = cell.ends[list as usize].0;
            Some((list == SOFT, list != DEMOTED, self.rank(self.slot(head), list, at), head))
        })
        .min()
    }

    /// The node before which one with this stamp goes, or `NIL` for the end.
    fn successor(&self, cell: usize, list: List, stamp: u64) -> NodeId {
        let (head, tail) = self.cells[cell].ends[list as usize];
        // Demoted replicas are evicted in the order in which their copies were begun.
        if head == NIL || list == DEMOTED || stamp >= self.stamp_of(tail) {
            return NIL;
        }
        if stamp <= self.stamp_of(head) {
            return head;
        }
        // A prompt's blocks get falling stamps, so each belongs just ahead of the last one that came
        // to this cell, even if the blocks between them are on other media.
        let finger = self.cells[cell].finger;
        let Node { previous, home, .. } = self.node(finger);
        if home == self.node(tail).home
            && stamp < self.stamp_of(finger)
            && self.stamp_of(previous) <= stamp
        {
            return finger;
        }
        let mut next = tail;
        for _ in 0..MAX_WALK {
            let previous = self.node(next).previous;
            if self.stamp_of(previous) <= stamp {
                return next;
            }
            next = previous;
        }
        if stamp - self.stamp_of(head) < self.stamp_of(next) - stamp { head } else { next }
    }

    /// Makes two nodes neighbours. `NIL` stands for an end of the list.
    fn join(&mut self, cell: usize, list: List, previous: NodeId, next: NodeId) {
        match previous {
            NIL => self.cells[cell].ends[list as usize].0 = next,
            _ => self.node_mut(previous).next = next,
        }
        match next {
            NIL => self.cells[cell].ends[list as usize].1 = previous,
            _ => self.node_mut(next).previous = previous,
        }
        match (previous, next) {
            (NIL, NIL) => self.cells[cell].occupied &= !(1 << list),
            _ => self.cells[cell].occupied |= 1 << list,
        }
    }

    fn cell_for(&mut self, medium: MediumId, namespace: NamespaceId) -> usize {
        if let Some(&index) = self.cell_at.get(&(medium, namespace)) {
            return index;
        }
        let index = self.cells_free.pop().unwrap_or(self.cells.len());
        let ends = [(NIL, NIL); UNLISTED as usize];
        let mut cell =
            Cell { medium, namespace, positions: [0; 2], nodes: 0, occupied: 0, ends, finger: NIL };
        cell.positions = cell.scopes().map(|scope| {
            let all = &mut self.scopes.entry(scope).or_default().all;
            all.push(index);
            all.len() - 1
        });
        match self.cells.get_mut(index) {
            Some(free) => *free = cell,
            None => self.cells.push(cell),
        }
        self.cell_at.insert((medium, namespace), index);
        index
    }

    fn release_cell(&mut self, index: usize) {
        let cell = &mut self.cells[index];
        cell.nodes -= 1;
        if cell.nodes > 0 {
            return;
        }
        self.cell_at.remove(&(cell.medium, cell.namespace));
        self.cells_free.push(index);
        for (side, scope) in cell.scopes().into_iter().enumerate() {
            let position = self.cells[index].positions[side];
            let all = &mut self.scopes.get_mut(&scope).expect("a cell is in its scopes").all;
            all.swap_remove(position);
            if let Some(&moved) = all.get(position) {
                self.cells[moved].positions[side] = position;
            } else if all.is_empty() {
                self.scopes.remove(&scope);
            }
        }
    }

    fn stamp_of(&self, id: NodeId) -> u64 {
        self.stamp(self.slot(id))
    }

    fn node(&self, id: NodeId) -> Node {
        if id < FURTHER { self.first[id].node } else { self.further[id ^ FURTHER].node }
    }

    #[inline]
    fn node_mut(&mut self, id: NodeId) -> &mut Node {
        if id < FURTHER { &mut self.first[id].node } else { &mut self.further[id ^ FURTHER].node }
    }
}
