//! Lookups and gets (locate, confirm and holds), and list and stat.

use std::time::Duration;

use kvmesh_protocol::limits::{MAX_KEYS_PER_CALL, MAX_KEYS_PER_REQUEST, check_count};
use kvmesh_protocol::wire::Added;
use kvmesh_protocol::{
    self as protocol, Confirm, Found, HoldId, Keys, List, Listed, Locate, Located, Location,
    ObjectInfo, Page, Purpose, Refusal, Rehold, ReplicaInfo, Response,
};

use super::finder::{Finder, check_keys};
use crate::catalog::types::{Absence, MediumId, Tier};
use crate::catalog::{Availability, Object};
use crate::eviction::Slot;
use crate::leader::components::{Components, Hit, Lookup};
use crate::leader::context::{Context, Handled};
use crate::leader::output::Consistency;
use crate::leader::routes::Routes;

/// The most slots that one page of a listing scans.
const LISTED_SLOTS: u64 = 65_536;

pub fn locate(
    cx: &mut Context,
    parts: &mut Components,
    request: &Locate,
) -> Result<(Response, Consistency), Refusal> {
    let Locate { namespace, keys, purpose, hold, unpacks } = request;
    check_keys(namespace, keys)?;
    let (prefix, placements) = match *purpose {
        Purpose::Exists => (false, false),
        Purpose::Lookup { prefix, placements } => (prefix, placements),
        Purpose::Get => (false, true),
    };
    let mut batch = Finder::new(cx, namespace).batch(keys);
    let mut routes = Routes::default();
    let mut found = Vec::with_capacity(keys.len());
    let mut hits = Vec::with_capacity(keys.len());
    let understood = |hit: (Slot, _)| match unpacks.0 {
        Some(true) => Ok(hit),
        _ => cx.catalog.object(hit.0).packed_from.map_or(Ok(hit), |_| Err(Absence::Unknown)),
    };
    while let Some(readable) = batch.next(cx) {
        match readable.and_then(understood) {
            Ok((slot, availability)) => {
                let object = cx.catalog.object(slot);
                let placed = placements && availability == Availability::InMemory;
                hits.push(Hit { slot, availability, placed });
                found.push(match object.packed_from {
                    _ if !placed => Found::Present(object.value_size()),
                    None => Found::At(location(cx, slot, &mut routes)),
                    Some(size) => Found::Packed(location(cx, slot, &mut routes), size.get()),
                });
            }
            Err(why) if prefix => {
                cx.stats.counters.count_miss(why, (keys.len() - hits.len()) as u64);
                break;
            }
            Err(why) => {
                cx.stats.counters.count_miss(why, 1);
                found.push(Found::Missing);
            }
        }
    }
    let missed = keys.len() - hits.len();
    // Placements may be stale, because the reader confirms them. Any other answer must be true.
    let all_placed = missed == 0 && hits.iter().all(|hit| hit.placed);
    let needs = if all_placed { Consistency::Local } else { Consistency::Leadership };
    let promotes = hits.iter().any(|hit| hit.availability == Availability::OnDisk);
    let lookup =
        Lookup { namespace: namespace.clone(), purpose: *purpose, hold: *hold, hits, missed };
    // A promotion logs records and sends orders, which must not be put off.
    if promotes {
        parts.record_lookup(cx, lookup);
    } else {
        parts.deferred_lookup = Some(lookup);
    }
    Ok((
        Response::Located(Located { cluster: cx.cluster, found, routes: routes.into_list() }),
        needs,
    ))
}

/// Takes a hold again at a new leader, without counting a use.
pub fn rehold(
    cx: &mut Context,
    parts: &mut Components,
    Rehold { namespace, keys, hold }: &Rehold,
) -> Handled {
    check_keys(namespace, keys)?;
    let finder = Finder::new(cx, namespace);
    let slots: Vec<_> = keys.iter().filter_map(|key| finder.readable(cx, key).ok()).collect();
    parts.holds.hold(cx, hold, slots.into_iter().map(|(slot, _)| slot));
    Ok(Response::Done)
}

pub fn release(cx: &mut Context, parts: &mut Components, holds: &[HoldId]) -> Handled {
    check_count("holds", holds.len(), MAX_KEYS_PER_CALL)?;
    holds.iter().for_each(|&id| parts.holds.release(cx.catalog, id));
    Ok(Response::Done)
}

/// Says which replicas still exist. A free is logged before its space is reused, and ids are
/// never issued twice. So a replica that the current leader still has was intact for the whole
/// time that the caller was copying it.
pub fn confirm(
    cx: &mut Context,
    parts: &mut Components,
    Confirm { cluster, replicas }: &Confirm,
) -> Handled {
    check_count("replicas", replicas.len(), MAX_KEYS_PER_CALL)?;
    let ours = *cluster == cx.cluster;
    let exists = |&(slot, replica): &(Slot, protocol::ReplicaId)| {
        let replica = replica.into();
        let Some(object) = cx.catalog.owner(slot, replica).filter(|_| ours) else {
            return false;
        };
        let readable = cx.catalog.availability(object, cx.unix_ms).is_readable();
        cx.stats.counters.gets += u64::from(readable);
        cx.stats.counters.get_bytes += u64::from(readable) * object.size;
        parts.tiering.on_read(cx, replica);
        readable
    };
    Ok(Response::Flags(replicas.iter().map(exists).collect()))
}

pub fn list(cx: &Context, List { namespace, prefix, cursor, with_away }: &List) -> Page {
    let end = u64::from(cx.catalog.objects().end());
    let mut entries = Vec::new();
    let Some(namespace) = cx.catalog.namespaces().id(namespace) else {
        return Page { entries, next: None };
    };
    let is_listed = |it: Availability| {
        it.is_readable() || (matches!(it, Availability::Away) && with_away.0 == Some(true))
    };
    let mut next = *cursor;
    while next < end && next - cursor < LISTED_SLOTS && entries.len() < MAX_KEYS_PER_REQUEST {
        if let Some((key, object)) = cx.catalog.objects().entry(next as Slot)
            && object.namespace == namespace
            && key.starts_with(prefix.as_bytes())
            && is_listed(cx.availability(next as Slot))
        {
            entries.push(Listed {
                key: String::from_utf8_lossy(key).into(),
                size: object.value_size(),
            });
        }
        next += 1;
    }
    Page { entries, next: (next < end).then_some(next) }
}

pub fn stat(cx: &Context, namespace: &str, keys: &Keys) -> Handled {
    check_keys(namespace, keys)?;
    let finder = Finder::new(cx, namespace);
    let describe = |key| -> Result<_, protocol::Absence> {
        let (slot, _) = finder.readable(cx, key)?;
        let object = cx.catalog.object(slot);
        let &Object { size, packed_from, ref replicas, expires, wanted, pin, .. } = object;
        Ok(ObjectInfo {
            size: object.value_size(),
            packed_bytes: Added(packed_from.map(|_| size)),
            replicas: replicas.media().filter_map(|at| replica_info(cx, at)).collect(),
            replicas_wanted: wanted,
            pin: pin.into(),
            held: cx.catalog.mark(slot).holds > 0,
            expires_in: expires.map(|at| Duration::from_millis(at.get() - cx.unix_ms)),
        })
    };
    Ok(Response::Stats(keys.iter().map(describe).collect()))
}

fn location(cx: &Context, slot: Slot, routes: &mut Routes) -> Location {
    let &Object { size, ref replicas, .. } = cx.catalog.object(slot);
    let placements = replicas.in_memory().filter_map(|it| routes.place(cx, &it, size));
    Location { size, slot, placements: placements.collect() }
}

fn replica_info(cx: &Context, medium: MediumId) -> Option<ReplicaInfo> {
    let (store, tier) = match cx.catalog.segments().get(&medium) {
        Some(segment) => (segment.store, segment.tier),
        None => (cx.catalog.disks().get(&medium)?.store, Tier::Disk),
    };
    let offer = &cx.catalog.stores().get(&store)?.registration.offer;
    Some(ReplicaInfo {
        host: offer.host.clone(),
        address: offer.address.0.clone(),
        tier: tier.into(),
    })
}
