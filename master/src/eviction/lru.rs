//! Least recently used, the baseline for other policies.

use super::{Moment, Policy, PolicyState, Touch};

/// Gives every object the same weight, so the one that was used longest ago goes first.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lru;

impl Policy for Lru {
    fn follows_prompts(&self) -> bool {
        false
    }

    fn used(&mut self, _at: Moment, _run: &mut [Touch], _missed: usize) {}

    fn inserted(&mut self, _at: Moment, _parent: Option<PolicyState>, _run: &mut [Touch]) {}
}
