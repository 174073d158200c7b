//! The contract between the evictor and a policy.

use serde::{Deserialize, Serialize};

use super::Saved;

/// What a policy remembers of one object. The evictor stores it and never looks inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct PolicyState {
    /// Bits of the key's hash.
    pub(super) fingerprint: u32,
    /// The low bits of the time of its last use.
    pub(super) used_at: u32,
    /// How far it was from the end of its prompt, at its last two uses.
    pub(super) class: u8,
    /// How often it has been used.
    pub(super) uses: u8,
}

/// The pool at the time of a call.
#[derive(Clone, Copy, Debug)]
pub struct Moment {
    /// The ticks so far.
    pub now: u64,
    /// The objects in the pool.
    pub stored: u64,
}

/// One object of a request.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    /// The policy's state for it, to be updated. A new object has only its fingerprint.
    pub history: PolicyState,
    /// The policy's output, its retention weight: how long to keep the object if it is not used
    /// again, as a multiple of how long LRU would. It starts as 1.
    pub weight: f32,
}

/// Decides how long objects are worth keeping.
///
/// Time is counted in ticks, one for each object used or inserted. The victim is the object with
/// the highest age divided by weight. So only ratios matter, equal weights give LRU, and one order
/// suits a whole pool, a small tier or a tight quota. Weights are rounded to within a tenth, and
/// clamped to between 1/64 and 64.
///
/// A policy is a pure function of the calls that it gets. Each call costs constant amortised time
/// for each object named, no call takes time that grows with the number stored, and memory is at
/// most proportional to that number.
pub trait Policy: Send {
    /// Whether a request's objects form a chain. If so, the evictor caps each weight so that no
    /// object outlasts the one before it.
    fn follows_prompts(&self) -> bool;

    /// One request used these stored objects, in prompt order, and asked for `missed` more.
    fn used(&mut self, at: Moment, run: &mut [Touch], missed: usize);

    /// One request stored these objects, each extending the one before it, and the first `parent`.
    fn inserted(&mut self, at: Moment, parent: Option<PolicyState>, run: &mut [Touch]);

    /// Whether weights apply at present. While they do not, age alone decides, so a policy that
    /// finds itself wrong can fall back to LRU at once.
    fn is_confident(&self, _at: Moment) -> bool {
        true
    }

    /// An object was evicted.
    fn evicted(&mut self, _at: Moment, _memo: PolicyState) {}

    /// What it has learnt, in pieces of bounded size. The call is quick; the pieces are made later.
    fn save(&mut self) -> Saved {
        Box::new(std::iter::empty())
    }

    /// Takes back a piece from [`Policy::save`], and ignores one that it does not understand.
    fn load(&mut self, _piece: &[u8]) {}
}
