//! Keeping the namespaces within a prefix under their common quota.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::sync::Arc;

use super::context::Context;
use super::reclaim::{Budget, Reclaimer};
use crate::catalog::Usage;
use crate::catalog::types::Pin;
use crate::eviction::NamespaceId;

/// A namespace by its next victim: unpinned before soft-pinned, and then the coldest.
type Turn = Reverse<(bool, u64, NamespaceId)>;

/// One prefix's quota, for the length of one request or tick. Its namespaces are visited once, and
/// not for every object.
pub struct PrefixQuota {
    prefix: Arc<str>,
    pub quota: u64,
    /// As last added up, less what has been evicted through this since.
    pub usage: Usage,
    order: Option<BinaryHeap<Turn>>,
}

impl PrefixQuota {
    pub fn new(cx: &Context, prefix: &Arc<str>, quota: u64) -> Self {
        let usage = cx.catalog.namespaces().usage_within(prefix);
        Self { prefix: prefix.clone(), quota, usage, order: None }
    }

    /// Evicts until the prefix uses no more than `limit`. Returns whether it does.
    pub fn shrink(
        &mut self,
        cx: &mut Context,
        reclaimer: &mut Reclaimer,
        limit: u64,
        budget: &mut Budget,
    ) -> bool {
        if self.usage.used() <= limit {
            return true;
        }
        let order = self.order.get_or_insert_with(|| {
            let all: Vec<_> =
                cx.catalog.namespaces().within(&self.prefix).map(|(id, _)| id).collect();
            all.into_iter().filter_map(|id| next_in_order(cx, reclaimer, id)).collect()
        });
        while self.usage.used() > limit && !budget.is_spent() {
            let Some(Reverse((.., id))) = order.pop() else {
                // Making room in a segment may have evicted some meanwhile.
                self.usage = cx.catalog.namespaces().usage_within(&self.prefix);
                break;
            };
            let before = cx.catalog.namespaces()[id].usage.stored;
            if let Some(slot) = reclaimer.victim_in_namespace(cx, id) {
                reclaimer.evict(cx, slot, budget);
            }
            let freed = before - cx.catalog.namespaces()[id].usage.stored;
            self.usage.stored = self.usage.stored.saturating_sub(freed);
            order.extend(next_in_order(cx, reclaimer, id));
        }
        self.usage.used() <= limit
    }
}

fn next_in_order(cx: &mut Context, reclaimer: &Reclaimer, id: NamespaceId) -> Option<Turn> {
    let slot = reclaimer.victim_in_namespace(cx, id)?;
    Some(Reverse((cx.catalog.object(slot).pin != Pin::None, cx.catalog.evictor().rank(slot), id)))
}
