//! The contract between the evictor and a policy.

use serde::{Deserialize, Serialize};

use super::Saved;

/// What a policy remembers of one object. The evictor stores it and never looks inside.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Memo {
    /// Bits of the key's hash.
    pub(super) print: u32,
    /// The low bits of the time of its last use.
    pub(super) used_at: u32,
    /// The kind of use that was.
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
    /// What the policy left here last time, to be updated. A new object has only its print.
    pub memo: Memo,
    /// The policy's answer: how long the object deserves to stay if it is not used again, as a
    /// multiple of what LRU would give it. It starts as 1.
    pub stay: f32,
}

/// Decides how long objects deserve to stay.
///
/// Time is counted in ticks, one for each object used or inserted. The victim is the object whose
/// age is the largest multiple of its stay. So only ratios matter, equal stays give LRU, and one
/// order suits a whole pool, a small tier or a tight quota. Stays are rounded to within a tenth,
/// and kept between 1/64 and 64.
///
/// A policy is a pure function of the calls that it gets. Each call costs constant amortised time
/// for each object named, no call takes time that grows with the number stored, and memory is at
/// most proportional to that number.
pub trait Policy: Send {
    /// Whether the order of a request means anything. If so, the evictor cuts stays short so that
    /// no object outlasts the one before it.
    fn follows_prompts(&self) -> bool;

    /// One request used these stored objects, in prompt order, and asked for `missed` more.
    fn used(&mut self, at: Moment, run: &mut [Touch], missed: usize);

    /// One request stored these objects, each extending the one before it, and the first `parent`.
    fn inserted(&mut self, at: Moment, parent: Option<Memo>, run: &mut [Touch]);

    /// Whether stays are to be heeded at present. While they are not, age alone decides, so a policy
    /// that finds itself wrong need not wait for the stays that it gave to run out.
    fn is_confident(&self, _at: Moment) -> bool {
        true
    }

    /// An object is gone for want of space.
    fn evicted(&mut self, _at: Moment, _memo: Memo) {}

    /// What it has learnt, in pieces of bounded size. The call is quick; the pieces are made later.
    fn save(&self) -> Saved {
        Box::new(std::iter::empty())
    }

    /// Takes back a piece from [`Policy::save`], and ignores one that it does not understand.
    fn load(&mut self, _piece: &[u8]) {}
}
