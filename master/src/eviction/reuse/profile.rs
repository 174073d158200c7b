//! The features of one use of a block. Which of them predict reuse is learnt, not assumed.

use crate::eviction::{PolicyState, Touch};

/// The number of features.
pub const FEATURES: usize = 7;
/// How many values a feature can take.
pub const VALUES: usize = 128;
/// How many values the first and coarsest feature can take.
pub const KINDS: usize = 4;

/// Uses are counted up to this.
pub const MAX_USES: u8 = 31;
/// [`MAX_USES`] on the coarser scale of a profile.
const OFTEN: u8 = 7;
/// [`PolicyState::class`] has this many bits for the distance to the prompt's end at the last use,
/// and above them as many for the use before.
pub const CLASS_BITS: u32 = 2;
const FAR_FROM_END: u8 = (1 << CLASS_BITS) - 1;

/// One use of a block. Counts are on logarithmic scales.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Profile {
    /// Its earlier uses.
    uses: u8,
    /// The time since the last of them.
    gap: u8,
    /// It ends the prompt, so it may be a partial block.
    last: bool,
    /// How many adjacent blocks have the same use history.
    alike: u8,
    /// How many blocks the request adds to what was known.
    added: u8,
    /// The earlier uses of the *anchor*, the last known block of the prompt: few for a
    /// conversation, many for a system prompt.
    anchor_uses: u8,
    /// How far the anchor was from the end of its last prompt: near when a conversation goes on,
    /// far when a new one branches off.
    anchor_to_end: u8,
}

/// Calls `visit` for each block of a request, with its profile and the number of blocks that will
/// probably be reused together with it. Then counts the use in the block's state.
pub fn describe(
    now: u64,
    parent: Option<PolicyState>,
    run: &mut [Touch],
    missed: usize,
    mut visit: impl FnMut(&mut Touch, Profile, usize),
) {
    let added = missed + run.iter().filter(|touch| touch.history.uses == 0).count();
    let anchor = run.iter().map(|touch| touch.history).rfind(|history| history.uses > 0);
    // The lookup before this put has already counted a use of the parent.
    let anchor = anchor.or(parent.map(before_last_use)).unwrap_or_default();
    let mut to_end = run.len() + missed;
    let past = |touch: &Touch| (touch.history.uses, touch.history.used_at);
    for stretch in run.chunk_by_mut(|one, next| past(one) == past(next)) {
        let (alike, (uses, used_at)) = (stretch.len(), past(&stretch[0]));
        let gap = if uses == 0 { 0 } else { (now as u32).wrapping_sub(used_at) };
        let profile = Profile {
            uses: on_scale_of_uses(uses),
            gap: doublings(gap as usize, 31),
            last: false,
            alike: doublings(alike, 9),
            added: doublings(added, 8),
            anchor_uses: on_scale_of_uses(anchor.uses),
            anchor_to_end: anchor.class & FAR_FROM_END,
        };
        for touch in stretch {
            to_end -= 1;
            match to_end {
                0 => visit(touch, Profile { last: true, ..profile }, 1),
                _ => visit(touch, profile, alike),
            }
            touch.history.class =
                touch.history.class << CLASS_BITS | doublings(to_end, FAR_FROM_END);
            touch.history.uses = uses.saturating_add(1).min(MAX_USES);
            touch.history.used_at = now as u32;
        }
    }
}

impl Profile {
    /// The model's inputs. Most are crossed with the first, since a feature may mean one thing for
    /// a new block and another for a popular one.
    pub fn features(self) -> [u8; FEATURES] {
        let kind = match (self.last, self.uses) {
            (true, _) => 3,
            (_, 0) => 0,
            (_, OFTEN) => 2,
            _ => 1,
        };
        let goes_on = u8::from((1..OFTEN).contains(&self.anchor_uses));
        [
            kind,
            self.uses * 2 + u8::from(self.last),
            kind * 32 + self.gap,
            kind * 32 + self.alike,
            kind * 32 + self.added,
            kind * 32 + goes_on * 16 + self.added,
            kind * 32 + self.anchor_uses * 4 + self.anchor_to_end,
        ]
    }

    pub fn hash(self) -> usize {
        twox_hash::XxHash3_64::oneshot(&self.features()) as usize
    }
}

fn before_last_use(history: PolicyState) -> PolicyState {
    let uses = if history.uses == MAX_USES { MAX_USES } else { history.uses.saturating_sub(1) };
    PolicyState { uses, class: history.class >> CLASS_BITS, ..history }
}

/// 0 for 0, 1 for 1, 2 for 2 and 3, and so on up to `most`.
fn doublings(value: usize, most: u8) -> u8 {
    ((usize::BITS - value.leading_zeros()) as u8).min(most)
}

fn on_scale_of_uses(uses: u8) -> u8 {
    match uses {
        0..4 => uses,
        MAX_USES.. => OFTEN,
        _ => 1 + doublings(uses.into(), 5),
    }
}
