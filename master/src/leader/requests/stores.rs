//! Stores joining, going away, returning, leaving, and being removed.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use kvmesh_protocol::limits::{check_count, check_name};
use kvmesh_protocol::wire::{Incarnation, RegionId, Size};
use kvmesh_protocol::{
    DISK_BLOCK_BYTES, Earlier, Join, Joined, Refusal, Response, Return, StoreChange, Tier,
};

use super::teams;
use crate::catalog::record::{Record, Registration};
use crate::catalog::types::{MediumId, StoreId, StoreOffer};
use crate::catalog::{ClusterVersion, GRANULE_BYTES};
use crate::leader::components::Components;
use crate::leader::context::{Context, Handled, millis};

/// The most stores that are present, and the most that are away.
const MAX_STORES: usize = 16_384;

/// The most earlier runs that a returning store may name, for all its segments together.
const MAX_RUNS: usize = 4096;

/// The most segments, disks and labels of one store, each.
const MAX_OFFERS: usize = 64;

/// The most that one store lends in all, which keeps the pool's totals from overflowing.
const MAX_LENT_BYTES: u64 = 1 << 49;

fn check(join: &Join) -> Result<(), Refusal> {
    check_name("host", &join.host)?;
    check_count("segments", join.segments.len(), MAX_OFFERS)?;
    check_count("disks", join.disks.len(), MAX_OFFERS)?;
    check_count("labels", join.labels.len(), MAX_OFFERS)?;
    let mut labels = join.labels.iter().flat_map(|(name, value)| [name, value]);
    labels.try_for_each(|text| check_name("label", text))?;
    let regions: BTreeSet<_> = join.segments.iter().map(|offer| offer.region).collect();
    let disks: BTreeSet<_> = join.disks.iter().map(|offer| offer.id).collect();
    let lent = join.segments.iter().map(|it| it.bytes).chain(join.disks.iter().map(|it| it.bytes));
    let fault = if join.segments.is_empty() || join.segments.iter().any(|it| it.tier == Tier::Disk)
    {
        "a store must lend memory; start it with --memory".into()
    } else if join.segments.iter().any(|offer| offer.bytes < GRANULE_BYTES) {
        format!("a segment needs at least {GRANULE_BYTES} bytes; raise --memory")
    } else if join.disks.iter().any(|offer| offer.bytes < DISK_BLOCK_BYTES) {
        format!("a disk needs at least {DISK_BLOCK_BYTES} bytes; raise its size in --disk")
    } else if regions.len() < join.segments.len() || disks.len() < join.disks.len() {
        "a segment or disk is offered twice; give each --disk a directory of its own".into()
    } else if lent.fold(0, u64::saturating_add) > MAX_LENT_BYTES {
        format!("a store may lend at most {}; run several", Size(MAX_LENT_BYTES))
    } else {
        return Ok(());
    };
    Err(Refusal::Invalid(fault))
}

pub fn join(cx: &mut Context, parts: &mut Components, join: &Join) -> Handled {
    check(join)?;
    let offer = StoreOffer::from(join);
    offer.team().map_or(Ok(()), |team| teams::set_dedicated(cx, team, true))?;
    let store = match earlier_registration(cx, &offer)? {
        Some(store) => store,
        None => register(cx, parts, offer)?,
    };
    Ok(Response::Joined(Joined { cluster: cx.cluster, store: store.into() }))
}

/// Takes back a store with its memory, if the catalog still describes that very memory.
pub fn come_back(
    cx: &mut Context,
    parts: &mut Components,
    Return { join, from }: &Return,
) -> Handled {
    check(join)?;
    if cx.catalog.version() < ClusterVersion::AWAY_STORES {
        return Err(Refusal::UnknownStore);
    }
    let offer = StoreOffer::from(join);
    let own = earlier_registration(cx, &offer)?.filter(|&id| cx.catalog.knows_store(id));
    let store = match (from, own) {
        (Earlier::Joined(was), Some(id)) if was.cluster == cx.cluster && id == was.store.into() => {
            match cx.catalog.away_stores().get(&id).map(|it| it.registration.segments.clone()) {
                Some(kept) => take_back(cx, parts, (id, &kept), offer)?,
                None => id,
            }
        }
        // A repeated request. If the store is away again, this must not bring it back: it vouches
        // only for the copies of the registration that it names.
        (_, Some(id)) => id,
        (Earlier::Joined(_), None) => return Err(Refusal::UnknownStore),
        (Earlier::Runs(runs), None) => {
            check_count("runs", runs.len(), MAX_RUNS)?;
            let (from, kept) = outlived(cx, &offer, runs).ok_or(Refusal::UnknownStore)?;
            take_back(cx, parts, (from, &kept), offer)?
        }
    };
    Ok(Response::Joined(Joined { cluster: cx.cluster, store: store.into() }))
}

/// The store whose host memory `offer` has, and the media of that memory. Every segment must be in
/// its old place: one that passed for another would be read as that one, and one that passed for
/// empty could still be written by an earlier writer.
fn outlived(
    cx: &Context,
    offer: &StoreOffer,
    runs: &[(Incarnation, RegionId)],
) -> Option<(StoreId, Vec<MediumId>)> {
    let mut regions = BTreeMap::<_, Vec<RegionId>>::new();
    for (incarnation, region) in runs {
        regions.entry(incarnation.to_bits()).or_default().push(*region);
    }
    let in_host_memory = |offer: &StoreOffer| -> Vec<(RegionId, u64)> {
        let leading = offer.segments.iter().take_while(|it| it.tier == Tier::Dram.into());
        leading.map(|it| (it.region.into(), it.bytes)).collect()
    };
    let sizes: Vec<u64> = in_host_memory(offer).iter().map(|&(_, bytes)| bytes).collect();
    cx.catalog.registrations().find_map(|it| {
        let named = regions.get(&Incarnation::from(it.offer.incarnation).to_bits())?;
        let old: (Vec<_>, Vec<_>) = in_host_memory(&it.offer).into_iter().unzip();
        (old.0 == *named && old.1 == sizes).then(|| (it.store, it.segments[..sizes.len()].to_vec()))
    })
}

pub fn suspend(cx: &mut Context, parts: &mut Components, caller: Joined) -> Handled {
    if let Ok(store) = identify(cx, caller) {
        give_up(cx, parts, store, true);
    }
    Ok(Response::Done)
}

pub fn leave(cx: &mut Context, parts: &mut Components, caller: Joined) -> Handled {
    if let Ok(store) = identify(cx, caller) {
        remove(cx, parts, store, "left");
        parts.gc.collect_step(cx, &mut parts.reclaimer);
    }
    Ok(Response::Done)
}

pub fn change(cx: &mut Context, parts: &mut Components, change: StoreChange) -> Handled {
    let (StoreChange::Drain(id) | StoreChange::Remove(id) | StoreChange::Undrain(id)) = change;
    let id = StoreId::from(id);
    let is_present = cx.catalog.stores().contains_key(&id);
    match change {
        StoreChange::Drain(_) | StoreChange::Undrain(_) if is_present => {
            set_draining(cx, id, matches!(change, StoreChange::Drain(_)))?;
        }
        StoreChange::Remove(_) if (1..=cx.catalog.last_ids().store).contains(&id.0) => {
            if cx.catalog.knows_store(id) {
                remove(cx, parts, id, "removed");
            }
            if is_banned(cx, id) == Some(false) {
                cx.decide(Record::StoreBanned(id));
            }
            let disks = cx.catalog.disks().iter().filter(|(_, disk)| disk.store == id);
            for medium in disks.map(|(&medium, _)| medium).collect::<Vec<_>>() {
                cx.decide(Record::DiskForgotten(medium));
            }
            parts.gc.collect_step(cx, &mut parts.reclaimer);
        }
        _ => {
            let text = format!("no store has the id {}; `kvmesh status` lists them", id.0);
            return Err(Refusal::Invalid(text));
        }
    }
    Ok(Response::Done)
}

pub fn on_disconnected(cx: &mut Context, parts: &mut Components, store: StoreId) {
    if cx.catalog.stores().contains_key(&store) {
        cx.liveness.on_disconnected(store, cx.now);
        // If the store has already reconnected, this makes it poll again, which clears it at once.
        parts.orders.end_poll(cx, store);
    }
}

/// Gives up the stores that are silent, and forgets the memory and the disks that have been away
/// for too long.
pub fn remove_lost(cx: &mut Context, parts: &mut Components) {
    for store in cx.liveness.lost_stores(cx.now) {
        cx.stats.counters.stores_lost += 1;
        give_up(cx, parts, store, false);
    }
    let (away, kept_ms) = (cx.catalog.away_stores(), millis(cx.settings.memory_kept_for));
    let excess = away.len().saturating_sub(MAX_STORES);
    let overdue = away.iter().enumerate().filter(|(position, (_, store))| {
        *position < excess || cx.unix_ms.saturating_sub(store.since.get()) >= kept_ms
    });
    for store in overdue.map(|(_, (&id, _))| id).collect::<Vec<_>>() {
        remove(cx, parts, store, "lost");
    }
    for medium in cx.liveness.lost_disks(cx.catalog, cx.now) {
        cx.decide(Record::DiskForgotten(medium));
    }
}

/// Refuses a caller that is not, or no longer, a store of this cluster.
pub fn identify(cx: &Context, Joined { cluster, store }: Joined) -> Result<StoreId, Refusal> {
    let store = StoreId::from(store);
    if cluster != cx.cluster {
        Err(Refusal::UnknownStore)
    } else if cx.catalog.stores().contains_key(&store) {
        Ok(store)
    } else if is_banned(cx, store) == Some(true) {
        Err(Refusal::StoreRemoved)
    } else {
        Err(Refusal::UnknownStore)
    }
}

/// The id that an earlier copy of this join got. If that store is away or gone, its next poll will
/// say so.
fn earlier_registration(cx: &Context, offer: &StoreOffer) -> Result<Option<StoreId>, Refusal> {
    let region = offer.segments.first().map(|offer| offer.region);
    let mut earlier = None;
    for departed in cx.catalog.departed() {
        if departed.incarnation == offer.incarnation && departed.banned {
            return Err(Refusal::StoreRemoved);
        }
        if (departed.incarnation, departed.first_region) == (offer.incarnation, region) {
            earlier = Some(departed.store);
        }
    }
    let same = cx.catalog.registrations().find(|registration| {
        let known = &registration.offer;
        known.incarnation == offer.incarnation && known.segments == offer.segments
    });
    Ok(same.map(|registration| registration.store).or(earlier))
}

/// The stores that had this address or one of these disks. They must have stopped. A team's store
/// displaces only its own team's by address, and leaves the others to be missed.
fn superseded(cx: &Context, offer: &StoreOffer) -> Vec<StoreId> {
    let found = cx.catalog.registrations().filter(|registration| {
        let old = &registration.offer;
        let may_displace = offer.team().is_none_or(|team| old.team() == Some(team));
        may_displace && (&old.host, &old.address) == (&offer.host, &offer.address)
            || old.disks.iter().any(|had| offer.disks.iter().any(|has| has.id == had.id))
    });
    found.map(|registration| registration.store).collect()
}

fn register(
    cx: &mut Context,
    parts: &mut Components,
    offer: StoreOffer,
) -> Result<StoreId, Refusal> {
    let stopped = superseded(cx, &offer);
    if stopped.is_empty() {
        replace_missing(cx, parts, &offer);
    }
    for old in stopped {
        cx.stats.counters.stores_lost += u64::from(cx.catalog.stores().contains_key(&old));
        remove(cx, parts, old, "lost");
    }
    let registration = new_registration(cx, offer, &[])?;
    let store = registration.store;
    parts.placement.on_joining(cx, store);
    log(&registration, "joined");
    cx.decide(Record::StoreJoined(registration));
    parts.gc.collect_step(cx, &mut parts.reclaimer);
    Ok(store)
}

/// Lets a new store stand in for one that is missing on its host, as after a restart on another
/// address. The missing one may only be cut off, so what it holds is still remembered.
fn replace_missing(cx: &mut Context, parts: &mut Components, offer: &StoreOffer) {
    if cx.catalog.version() < ClusterVersion::AWAY_STORES {
        return;
    }
    let is_missing = |id: &StoreId| match cx.catalog.away_stores().get(id) {
        Some(away) => !away.replaced,
        None => cx.liveness.is_disconnected(*id),
    };
    let is_alike = |old: &StoreOffer| (&old.host, old.team()) == (&offer.host, offer.team());
    let on_host = cx.catalog.registrations().filter(|it| is_alike(&it.offer)).map(|it| it.store);
    // Those that are away come last, and are the surer choice.
    let Some(id) = on_host.filter(is_missing).last() else { return };
    if cx.catalog.stores().contains_key(&id) {
        cx.stats.counters.stores_lost += 1;
        give_up(cx, parts, id, false);
    }
    if cx.catalog.away_stores().contains_key(&id) {
        cx.decide(Record::StoreReplaced(id));
    }
}

fn set_draining(cx: &mut Context, id: StoreId, draining: bool) -> Result<(), Refusal> {
    let store = &cx.catalog.stores()[&id];
    if store.draining == draining {
        return Ok(());
    }
    if !draining && cx.catalog.version() < ClusterVersion::AWAY_STORES {
        return Err(Refusal::Invalid(format!(
            "undoing a drain needs cluster version {}; finish upgrading the masters, or restart \
             the store",
            ClusterVersion::AWAY_STORES
        )));
    }
    log(&store.registration, if draining { "draining" } else { "undrained" });
    cx.decide(if draining { Record::StoreDraining(id) } else { Record::StoreUndrained(id) });
    Ok(())
}

fn log(Registration { store, offer, .. }: &Registration, event: &str) {
    tracing::info!(store = store.0, host = offer.host, address = %offer.address.0, "store {event}");
}

/// Registers a store whose first segments are the media `kept` of the store `from`.
fn take_back(
    cx: &mut Context,
    parts: &mut Components,
    (from, kept): (StoreId, &[MediumId]),
    offer: StoreOffer,
) -> Result<StoreId, Refusal> {
    // The memory holds the objects of the team that it was dedicated to, or else of all.
    if cx.catalog.registrations().any(|it| it.store == from && it.offer.team() != offer.team()) {
        return Err(Refusal::UnknownStore);
    }
    // After a quick restart its absence has not been noticed yet.
    for old in superseded(cx, &offer).into_iter().chain([from]) {
        if cx.catalog.stores().contains_key(&old) {
            send_away(cx, parts, old, false);
        }
    }
    let registration = new_registration(cx, offer, kept)?;
    let store = registration.store;
    cx.stats.counters.stores_returned += 1;
    log(&registration, "returned");
    cx.decide(Record::StoreReturned { from, registration });
    Ok(store)
}

/// Issues the ids for a store that joins now. Its record must follow.
fn new_registration(
    cx: &mut Context,
    offer: StoreOffer,
    kept: &[MediumId],
) -> Result<Arc<Registration>, Refusal> {
    if cx.catalog.stores().len() >= MAX_STORES {
        let text = format!("{MAX_STORES} stores are the limit; run fewer, larger ones");
        return Err(Refusal::Invalid(text));
    }
    let mut last_medium = cx.catalog.last_ids().medium;
    let mut new_medium = || {
        last_medium += 1;
        MediumId::new(last_medium).expect("numbers start at 1")
    };
    let segments = kept.iter().copied().chain(std::iter::repeat_with(&mut new_medium));
    let segments = segments.take(offer.segments.len()).collect();
    let known = |id| cx.catalog.disks().iter().find(|(_, disk)| disk.id == id).map(|it| *it.0);
    let disks = offer.disks.iter().map(|offer| known(offer.id).unwrap_or_else(&mut new_medium));
    let disks: Vec<MediumId> = disks.collect();

    let store = StoreId(cx.catalog.last_ids().store + 1);
    cx.liveness.on_joined(store, &disks, cx.now);
    Ok(Arc::new(Registration { store, offer, segments, disks }))
}

/// Takes a store out of service, and keeps what it holds if the cluster version allows that and a
/// drain has not emptied it.
fn give_up(cx: &mut Context, parts: &mut Components, id: StoreId, stopped: bool) {
    let store = &cx.catalog.stores()[&id];
    let is_drained = store.draining && cx.catalog.usages(store).all(|usage| usage.entries == 0);
    if is_drained || cx.catalog.version() < ClusterVersion::AWAY_STORES {
        remove(cx, parts, id, if stopped { "left" } else { "lost" });
    } else {
        send_away(cx, parts, id, stopped);
    }
}

fn send_away(cx: &mut Context, parts: &mut Components, store: StoreId, stopped: bool) {
    log(&cx.catalog.stores()[&store].registration, "away");
    end_service(cx, parts, store);
    cx.decide(Record::StoreAway { store, since: cx.expiry_after(0), stopped });
}

/// Forgets a store that is present or away, with all that is in its memory.
fn remove(cx: &mut Context, parts: &mut Components, store: StoreId, event: &str) {
    cx.catalog.registrations().filter(|it| it.store == store).for_each(|it| log(it, event));
    if cx.catalog.stores().contains_key(&store) {
        end_service(cx, parts, store);
    }
    cx.decide(Record::StoreGone(store));
}

/// Drops the leader's own state about a store. The record that takes it out must follow.
fn end_service(cx: &mut Context, parts: &mut Components, store: StoreId) {
    parts.orders.forget_store(cx, store);
    let copied = cx.catalog.stores()[&store].copies.values().map(|job| job.slot);
    for slot in copied.collect::<Vec<_>>() {
        parts.reclaimer.unskip(cx.catalog, slot);
    }
    cx.liveness.on_gone(store);
}

/// `None` unless the store is among those that left recently.
fn is_banned(cx: &Context, store: StoreId) -> Option<bool> {
    cx.catalog.departed().iter().find(|it| it.store == store).map(|it| it.banned)
}
