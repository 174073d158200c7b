//! Which of an object's replicas to keep, when it has more than it needs.

use super::context::Context;
use super::placement::Site;
use crate::catalog::Object;
use crate::catalog::record::Replica;
use crate::catalog::types::MediumId;

pub fn site_of(cx: &Context, in_memory: &Replica) -> Site {
    let store = cx.catalog.segments()[&in_memory.medium].store;
    Site::new(store, &cx.catalog.stores()[&store].registration.offer)
}

/// The replicas in memory, from the one most worth keeping: on a healthy store that stays, then
/// apart from those before it, and then the oldest.
pub fn ranked(cx: &Context, object: &Object) -> Vec<(MediumId, Site)> {
    let live = cx.catalog.live_in_memory(object);
    let mut rest: Vec<_> = live.map(|it| (it.medium, site_of(cx, &it))).collect();
    let (mut media, mut sites) = (Vec::new(), Vec::new());
    while let Some(best) = (0..rest.len()).min_by_key(|&at| {
        let site @ Site { store, .. } = rest[at].1;
        let is_troubled = cx.is_silent(store) || cx.is_suspect(store);
        (is_troubled, cx.catalog.stores()[&store].draining, site.overlap(&sites))
    }) {
        let (medium, site) = rest.remove(best);
        media.push(medium);
        sites.push(site);
    }
    media.into_iter().zip(sites).collect()
}
