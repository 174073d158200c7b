//! The contract between the evictor and a policy.

use serde::{Deserialize, Serialize};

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

/// One object of a request.
#[derive(Clone, Copy, Debug)]
pub struct Touch {
    /// What the policy left here last time, to be updated. A new object has only its print.
    pub memo: Memo,
    /// The policy's answer: how many ticks the object deserves to stay if it is not used again.
    pub stay: u64,
}

/// Decides how long objects deserve to stay.
///
/// Time is counted in ticks, one for each object used or inserted. The victim is the object whose
/// stay ends first, whether or not it has ended, so only differences between stays matter, and
/// equal stays give LRU. Stays are rounded to within a tenth.
///
/// A policy is a pure function of the calls that it gets. Each call costs constant amortised time
/// for each object named, no call takes time that grows with the number stored, and memory is at
/// most proportional to that number.
pub trait Policy: Send {
    /// Whether the order of a request means anything. If so, the evictor cuts stays short so that
    /// no object outlasts the one before it.
    fn follows_prompts(&self) -> bool;

    /// One request used these stored objects, in prompt order, and asked for `missed` more.
    fn used(&mut self, now: u64, run: &mut [Touch], missed: usize);

    /// One request stored these objects, each extending the one before it, and the first `parent`.
    fn inserted(&mut self, now: u64, parent: Option<Memo>, run: &mut [Touch]);

    /// An object is gone, and `stored` remain. `evicted` tells want of space from other causes.
    fn left(&mut self, _now: u64, _memo: Memo, _evicted: bool, _stored: u64) {}

    /// What it has learnt, in pieces of bounded size. The call is quick; the pieces are made later.
    fn save(&self) -> Box<dyn Iterator<Item = Vec<u8>> + Send> {
        Box::new(std::iter::empty())
    }

    /// Takes back a piece from [`Policy::save`], and ignores one that it does not understand.
    fn load(&mut self, _piece: &[u8]) {}
}
