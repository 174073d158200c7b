//! The two steps of a put at the master: reserve and commit.

use std::num::NonZeroU64;
use std::sync::Arc;

use kvmesh_protocol::limits::{
    MAX_KEYS_PER_REQUEST, check_count, check_key, check_name, check_replicas,
};
use kvmesh_protocol::{
    Commit, Grant, Landing, NewObject, Parent, PutTerms, Refusal, Reserve, Reserved, Response,
};

use super::edits::open_namespace;
use crate::catalog::record::{
    CommitOutcome, Item, PendingObject, Place, Receipt, Record, ReplicaList, Reservation,
};
use crate::catalog::types::{Key, Occupied, Shortage};
use crate::catalog::{ClusterVersion, MAX_OBJECTS, Usage, Write, charge, footprint};
use crate::eviction::{NamespaceId, Slot};
use crate::leader::components::Components;
use crate::leader::context::{Context, Handled, millis};
use crate::leader::placement::{PlacementRequest, Run, shortage};
use crate::leader::prefix_quota::PrefixQuota;
use crate::leader::reclaim::Budget;
use crate::leader::routes::Routes;
use crate::leader::writers::sequence_reused;

/// A writer that has reserved half the pool gets no more. Below that it may reserve an object of
/// any size, so that one as large as a segment can be stored.
const WRITER_SHARE_DIVISOR: u64 = 2;

/// A reservation takes no further object once it has this many extents, so that it fits a frame.
const MAX_RESERVED_EXTENTS: usize = 1 << 18;

/// The state of one reserve request while its objects are placed.
struct Put<'a> {
    terms: &'a PutTerms,
    namespace: NamespaceId,
    /// The team whose stores get the objects.
    team: Option<Arc<str>>,
    /// Those of the prefixes that the namespace is within, once an object needs space.
    prefix_quotas: Option<Vec<PrefixQuota>>,
    run: Option<Run>,
    budget: Budget,
    /// What the writer has reserved, this reservation included.
    reserved_bytes: u64,
    /// What this reservation counts for against the quota.
    charged: u64,
    extents: usize,
    /// The smallest size refused so far, and why. Larger objects are refused without another
    /// search.
    refused: Option<(u64, Shortage)>,
}

fn check(Reserve { terms, objects, .. }: &Reserve) -> Result<(), Refusal> {
    check_count("keys", objects.len(), MAX_KEYS_PER_REQUEST)?;
    check_name("namespace", &terms.namespace)?;
    check_replicas(terms.replicas)?;
    objects.iter().try_for_each(|object| {
        check_key(&object.key)?;
        object.group.iter().try_for_each(|group| check_name("group", group))
    })
}

pub fn reserve_packed(
    cx: &mut Context,
    parts: &mut Components,
    request: &Reserve,
    value_sizes: &[u64],
) -> Handled {
    if cx.catalog.version() < ClusterVersion::PACKED_OBJECTS {
        let text = "packed objects need cluster version 3; upgrade all masters";
        return Err(Refusal::Invalid(text.into()));
    }
    // No format packs to less than half, and a reader allocates for the size that it is told.
    let is_plausible =
        |(object, size): (&NewObject, &u64)| (size / 2..=*size).contains(&object.size);
    if request.objects.len() != value_sizes.len()
        || !request.objects.iter().zip(value_sizes).all(is_plausible)
    {
        return Err(Refusal::Invalid("the sizes of the values do not fit their objects".into()));
    }
    reserve(cx, parts, request, value_sizes)
}

/// `value_sizes` is empty unless some objects are packed.
pub fn reserve(
    cx: &mut Context,
    parts: &mut Components,
    request: &Reserve,
    value_sizes: &[u64],
) -> Handled {
    check(request)?;
    let Reserve { id, terms, objects } = request;
    let writer = match parts.writers.admit(cx, *id)? {
        (writer, None) => writer,
        (_, Some(Write::Open(earlier))) => return Ok(grants(cx, &earlier)),
        (_, Some(Write::Done(_))) => return Err(sequence_reused()),
    };
    if cx.catalog.objects().count() >= MAX_OBJECTS / 2 {
        return Err(Refusal::Busy("the catalog is full; store fewer, larger objects".into()));
    }
    let namespace = open_namespace(cx, &terms.namespace)?;
    let hasher = cx.catalog.namespaces()[namespace].hasher;
    let hashes: Vec<u64> = objects.iter().map(|object| hasher.hash(&*object.key)).collect();
    cx.catalog.objects().prefetch(&hashes);
    let stored: Vec<Option<Slot>> = (objects.iter().zip(&hashes))
        .map(|(object, &hash)| {
            let find = || cx.catalog.objects().find(namespace, hash, object.key.as_bytes());
            (!terms.replace).then(find)?.filter(|&slot| cx.served(slot).is_readable())
        })
        .collect();
    // Counted as uses before any eviction, so that the rest of a prompt does not evict its
    // prefix.
    parts.recency.note_use(cx.catalog, stored.iter().flatten().copied().collect(), 0);

    let mut put = Put {
        terms,
        namespace,
        team: cx.catalog.prefixes().team_of(&terms.namespace),
        prefix_quotas: None,
        run: None,
        budget: Budget::default(),
        reserved_bytes: cx.catalog.writers()[&writer].reserved_bytes,
        charged: 0,
        extents: 0,
        refused: None,
    };
    let decide = |(at, object): (usize, &NewObject)| {
        if stored[at].is_some() {
            return Item::AlreadyStored;
        }
        if cx.catalog.is_being_written(hashes[at]) {
            return Item::BeingWritten;
        }
        let replicas = match find_space(cx, parts, &mut put, object.size, objects.len() - at) {
            Ok(replicas) => replicas,
            Err(mut shortage) => {
                // A writer gives up if pins alone are in its way. So space that is still being
                // freed for it counts as reserved.
                if let Shortage::Occupied(occupied) = &mut shortage
                    && (put.budget.is_spent()
                        || cx.catalog.namespaces().next_to_collect().is_some())
                {
                    occupied.reserved_bytes = occupied.reserved_bytes.max(footprint(object.size));
                }
                let (put, will_retry) = ((writer, hashes[at]), may_pass(&shortage));
                let is_first = cx.stats.refused_puts.is_first(put, will_retry, cx.now);
                cx.stats.counters.puts_refused += u64::from(is_first);
                return Item::Refused(shortage);
            }
        };
        cx.catalog.take_key(hashes[at]);
        let parent = match &object.parent {
            Parent::Previous => at.checked_sub(1).map(|previous| hashes[previous]),
            Parent::None => None,
            Parent::Key(key) => Some(hasher.hash(key)),
        };
        let group = object.group.as_ref().map(|group| hasher.hash(group));
        let (key, size) = (Key::new(object.key.as_bytes()), object.size);
        let pending = PendingObject { key, size, parent, group, replicas };
        match value_sizes.get(at).filter(|&&it| it > size).and_then(|&it| NonZeroU64::new(it)) {
            Some(value_size) => Item::Packed(pending, value_size),
            None => Item::Granted(pending),
        }
    };
    let reservation = Arc::new(Reservation {
        namespace: terms.namespace.clone(),
        replicas: terms.replicas,
        replace: terms.replace,
        pin: terms.pin.into(),
        time_to_live_ms: terms.time_to_live.map(millis),
        items: objects.iter().enumerate().map(decide).collect(),
    });
    let response = grants(cx, &reservation);
    cx.decide(Record::Reserved { writer, sequence: id.sequence, reservation });
    Ok(response)
}

pub fn commit(
    cx: &mut Context,
    parts: &mut Components,
    Commit { id, landings }: &Commit,
) -> Handled {
    check_count("keys", landings.len(), MAX_KEYS_PER_REQUEST)?;
    let (writer, earlier) = parts.writers.admit(cx, *id)?;
    let sequence = id.sequence;
    let flags = match earlier {
        Some(Write::Done(Receipt::Committed(flags))) => {
            return Ok(Response::Flags(flags.to_vec()));
        }
        Some(Write::Done(_)) => return Err(sequence_reused()),
        // The reserve has not arrived. The receipt makes sure that it gets no space if it still
        // does.
        None => {
            let flags = vec![false; landings.len()];
            let receipt = Receipt::Committed(flags[..].into());
            cx.decide(Record::Answered { writer, sequence, receipt });
            flags
        }
        Some(Write::Open(reservation)) => {
            let outcomes = outcomes(cx, &reservation, landings)?;
            let flags = outcomes.iter().map(|it| matches!(it, CommitOutcome::Stored(_)));
            let flags: Vec<bool> = flags.collect();
            let expires = reservation.time_to_live_ms.map(|ms| cx.expiry_after(ms));
            cx.decide(Record::Committed { writer, sequence, expires, outcomes });
            count_stored(cx, &reservation, &flags);
            flags
        }
    };
    if landings.contains(&Landing::Unknown) {
        parts.writers.end(cx, writer);
    }
    Ok(Response::Flags(flags))
}

/// Whether a writer waits for this shortage to end, and asks again.
fn may_pass(shortage: &Shortage) -> bool {
    match shortage {
        Shortage::Occupied(it) => {
            it.pinned_bytes == 0 || it.held_bytes + it.reserved_bytes + it.quarantined_bytes > 0
        }
        Shortage::Stores { .. } => true,
        Shortage::TooLarge { .. } | Shortage::Quota { .. } => false,
    }
}

/// Evicts what one object needs, and takes its space. `coming` counts it and those after it.
fn find_space(
    cx: &mut Context,
    parts: &mut Components,
    put: &mut Put,
    size: u64,
    coming: usize,
) -> Result<ReplicaList, Shortage> {
    if let Some((_, shortage)) = put.refused.as_ref().filter(|(least, _)| size >= *least) {
        return Err(*shortage);
    }
    let PutTerms { replicas, near, near_node, avoid, .. } = put.terms;
    let request = PlacementRequest::for_put(size, coming, near, avoid)
        .on_node(near_node.0)
        .in_team(put.team.clone());
    let has_enough = put.reserved_bytes > cx.catalog.memory_bytes() / WRITER_SHARE_DIVISOR
        || put.extents >= MAX_RESERVED_EXTENTS;
    if !has_enough && parts.placement.plan(cx, &mut put.run, &request, *replicas) {
        if fit_quota(cx, parts, put, charge(size, *replicas))? {
            // Plan again: the space just freed may avoid evicting other namespaces' objects.
            put.run = None;
            parts.placement.plan(cx, &mut put.run, &request, *replicas);
        }
        if let Some(run) = &put.run
            && run
                .media()
                .all(|medium| parts.reclaimer.free_memory(cx, medium, size, &mut put.budget))
        {
            let take = |medium| cx.catalog.take(cx.term, medium, size);
            let taken: ReplicaList = run.media().map(take).collect();
            put.reserved_bytes += charge(footprint(size), *replicas);
            put.charged += charge(size, *replicas);
            for replica in &taken {
                put.extents += if let Place::Runs(runs) = &replica.place { runs.len() } else { 1 };
            }
            return Ok(taken);
        }
    }
    let shortage = shortage(cx, size, *replicas, put.team.as_deref());
    if !matches!(shortage, Shortage::TooLarge { .. }) {
        put.refused = Some((size, shortage));
    }
    Err(shortage)
}

/// Evicts until `size` more fit the namespace's quota, and those of its prefixes. Each evicts only
/// what counts against it. True if that took any.
fn fit_quota(
    cx: &mut Context,
    parts: &mut Components,
    put: &mut Put,
    size: u64,
) -> Result<bool, Shortage> {
    let prefix_quotas = put.prefix_quotas.get_or_insert_with(|| {
        let above = cx.catalog.prefixes().above(&put.terms.namespace);
        above.filter_map(|(prefix, it)| Some(PrefixQuota::new(cx, prefix, it.quota?))).collect()
    });
    let namespace = &cx.catalog.namespaces()[put.namespace];
    let (own_quota, usage) = (namespace.quota, namespace.usage);
    if let Some(quota) =
        prefix_quotas.iter().map(|it| it.quota).chain(own_quota).find(|&it| size > it)
    {
        return Err(Shortage::Quota { size, quota });
    }
    let (charged, needed) = (put.charged, put.charged + size);
    let fit = |quota: u64, usage: Usage, shrink: &mut dyn FnMut(u64) -> bool| {
        if usage.used() + needed <= quota {
            return Ok(false);
        }
        if usage.unevictable() + needed <= quota && shrink(quota - needed) {
            return Ok(true);
        }
        let mut occupied = Occupied { reserved_bytes: charged, ..Occupied::default() };
        usage.add_to(&mut occupied);
        Err(Shortage::Occupied(occupied))
    };
    let (reclaimer, budget, mut has_evicted) = (&mut parts.reclaimer, &mut put.budget, false);
    if let Some(quota) = own_quota {
        has_evicted = fit(quota, usage, &mut |limit| {
            reclaimer.shrink_namespace(cx, put.namespace, limit, budget)
        })?;
    }
    let mut freed = usage.stored - cx.catalog.namespaces()[put.namespace].usage.stored;
    for prefix in prefix_quotas {
        // What left a narrower scope has left this one too.
        prefix.usage.stored = prefix.usage.stored.saturating_sub(freed);
        let before = prefix.usage;
        has_evicted |=
            fit(prefix.quota, before, &mut |limit| prefix.shrink(cx, reclaimer, limit, budget))?;
        freed = (freed + before.stored).saturating_sub(prefix.usage.stored);
    }
    Ok(has_evicted)
}

fn grants(cx: &Context, reservation: &Reservation) -> Response {
    let mut routes = Routes::default();
    let grant = |item: &Item| match item {
        Item::Granted(PendingObject { size, replicas, .. })
        | Item::Packed(PendingObject { size, replicas, .. }, _) => {
            let placed = replicas.iter().map(|replica| routes.place(cx, replica, *size));
            // If a store was lost before this retry, the writer has to reserve anew.
            placed.collect::<Option<_>>().map_or(Grant::BeingWritten, Grant::Write)
        }
        Item::AlreadyStored => Grant::AlreadyStored,
        Item::BeingWritten => Grant::BeingWritten,
        Item::Refused(shortage) => Grant::Refused((*shortage).into()),
    };
    let grants = reservation.items.iter().map(grant).collect();
    Response::Reserved(Reserved { grants, routes: routes.into_list() })
}

fn outcomes(
    cx: &Context,
    reservation: &Reservation,
    landings: &[Landing],
) -> Result<Vec<CommitOutcome>, Refusal> {
    let (named, reserved) = (landings.len(), reservation.items.len());
    if named != reserved {
        let text = format!("the commit names {named} objects and its reserve had {reserved}");
        return Err(Refusal::Invalid(text));
    }
    let catalog = &*cx.catalog;
    let namespace = catalog.namespaces().id(&reservation.namespace).expect("it is in use");
    let hasher = catalog.namespaces()[namespace].hasher;
    let mut vacancies = catalog.objects().vacancies();
    let mut slot_for = |PendingObject { key, replicas, .. }: &PendingObject| {
        replicas.iter().find(|replica| catalog.has_medium(replica.medium))?;
        // A put that was granted wins over an object that has come back since. The key keeps its
        // slot, so that a listing meets it once.
        let slot = catalog.objects().find(namespace, hasher.hash(key.as_bytes()), key.as_bytes());
        slot.or_else(|| vacancies.next())
    };
    let outcome = |(item, landing): (&Item, &Landing)| match (item.pending(), landing) {
        (Some(pending), Landing::Landed) => {
            slot_for(pending).map_or(CommitOutcome::Freed, CommitOutcome::Stored)
        }
        (Some(_), Landing::Unknown) => CommitOutcome::Quarantined,
        _ => CommitOutcome::Freed,
    };
    Ok(reservation.items.iter().zip(landings).map(outcome).collect())
}

fn count_stored(cx: &mut Context, reservation: &Reservation, flags: &[bool]) {
    let stored = reservation.items.iter().zip(flags).filter(|(_, stored)| **stored);
    for pending in stored.filter_map(|(item, _)| item.pending()) {
        cx.stats.counters.puts += 1;
        cx.stats.counters.put_bytes += pending.size;
        pending.replicas.iter().for_each(|replica| cx.note_memory_use(replica.medium));
    }
}
