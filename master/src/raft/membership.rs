//! The group as this master knows it, and which removed members may be told to stop.

use std::collections::BTreeSet;

use kvmesh_protocol::{MasterId, Member};

use super::group::Group;

/// A removed master keeps voting for this long, because a member that has not yet learnt of the
/// removal may need its vote.
const DISMISSAL_TICKS: u64 = 20;

pub(super) struct Membership {
    /// As of the last applied entry.
    group: Group,
    /// Addresses from the configuration, which override those in the log.
    addresses: Vec<Member>,
    changed_at_tick: u64,
    dismissed: BTreeSet<MasterId>,
}

impl Membership {
    pub fn new(mut group: Group, addresses: Vec<Member>) -> Self {
        group.readdress(&addresses);
        Self { group, addresses, changed_at_tick: 0, dismissed: BTreeSet::new() }
    }

    pub fn group(&self) -> &Group {
        &self.group
    }

    pub fn dismissed(&self) -> &BTreeSet<MasterId> {
        &self.dismissed
    }

    pub fn set_group(&mut self, mut group: Group, tick: u64) {
        group.readdress(&self.addresses);
        (self.group, self.changed_at_tick) = (group, tick);
    }

    /// Dismisses the removed members, once the grace period is over and no write from before its
    /// end is unfinished. Returns whether that changed anything.
    pub fn dismiss_if_due(&mut self, tick: u64, oldest_write_tick: Option<u64>) -> bool {
        let due_at = self.changed_at_tick + DISMISSAL_TICKS;
        let is_due = tick >= due_at
            && self.dismissed.len() != self.group.retired().len()
            && oldest_write_tick.is_none_or(|since| since >= due_at);
        if is_due {
            self.dismiss_all();
        }
        is_due
    }

    pub fn dismiss_all(&mut self) {
        self.dismissed = self.group.retired().clone();
    }
}
