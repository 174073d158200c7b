//! Least recently used: the yardstick for other policies.

use super::{Memo, Moment, Policy, Touch};

/// Gives every object the same stay, so the one that was used longest ago goes first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lru;

impl Policy for Lru {
    fn follows_prompts(&self) -> bool {
        false
    }

    fn used(&mut self, _at: Moment, _run: &mut [Touch], _missed: usize) {}

    fn inserted(&mut self, _at: Moment, _parent: Option<Memo>, _run: &mut [Touch]) {}
}
