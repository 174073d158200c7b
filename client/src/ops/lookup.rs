//! Asking about keys without reading them.

use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_protocol::limits::{self, MAX_KEYS_PER_REQUEST};
use kvmesh_protocol::wire::Added;
use kvmesh_protocol::{
    Absence, Found, HoldFor, HoldId, List, Locate, Located, Purpose, Request, Route,
};

use super::call::{Call, for_each_key, payload};
use crate::session::{Endpoint, Handle, RouteTable, SharedSession, Standing};
use crate::{Error, Listed, ObjectStatus, Result};

/// A release that is not delivered in this time is left to lapse.
const RELEASE_WITHIN: Duration = Duration::from_secs(5);

/// The answer to a lookup. Its hits are safe from eviction until it is dropped or its hold lapses.
#[must_use = "dropping a lookup releases its hold"]
pub struct Lookup {
    sizes: Vec<Option<u64>>,
    hold: Option<(SharedSession, HoldId)>,
}

impl Lookup {
    /// How many keys, from the first, are all stored.
    pub fn prefix(&self) -> usize {
        self.sizes.iter().take_while(|size| size.is_some()).count()
    }

    /// Each key's size, or `None` for a miss. After a prefix lookup, every key past the first miss
    /// counts as one.
    pub fn sizes(&self) -> &[Option<u64>] {
        &self.sizes
    }

    /// Leaves the hold in place until it lapses, for a reader in another process.
    pub fn detach(&mut self) {
        self.hold = None;
    }
}

impl Drop for Lookup {
    fn drop(&mut self) {
        if let Some((session, id)) = self.hold.take()
            && session.check_open().is_ok()
        {
            session.holds.forget(id);
            let deadline = Instant::now() + RELEASE_WITHIN;
            session.master.send(Request::Release(vec![id]), deadline, drop);
        }
    }
}

fn size(found: &Found) -> Option<u64> {
    match found {
        Found::Missing => None,
        Found::Present(size) | Found::Packed(_, size) => Some(*size),
        Found::At(location) => Some(location.size),
    }
}

/// The stores that this client cannot read from. An object that only they have is not a hit.
struct Unreachable(Vec<Endpoint>);

impl Unreachable {
    fn new(call: &Call) -> Self {
        Self(call.session.links.health.lock().troubled(Standing::Unreachable).cloned().collect())
    }

    /// Whether all of an object's `replicas` are on them. If so, they are probed again soon.
    fn hides<R>(&self, call: &Call, replicas: &[R], is_on: impl Fn(&R, &Endpoint) -> bool) -> bool {
        let store_of = |replica| self.0.iter().find(|store| is_on(replica, store));
        let hides = replicas.iter().all(|replica| store_of(replica).is_some());
        if hides {
            let mut health = call.session.links.health.lock();
            replicas.iter().filter_map(store_of).for_each(|it| health.note_wanted(it.store));
        }
        hides
    }

    fn turn_into_misses(
        &self,
        call: &Call,
        found: &mut Vec<Found>,
        routes: &[Route],
        prefix: bool,
    ) {
        let is_hidden = |found: &Found| match found {
            Found::At(location) | Found::Packed(location, _) => {
                self.hides(call, &location.placements, |copy, store| {
                    routes.get(copy.route as usize).is_some_and(|route| route.store == store.store)
                })
            }
            _ => false,
        };
        if prefix {
            found.truncate(found.iter().position(is_hidden).unwrap_or(found.len()));
        } else {
            found.iter_mut().filter(|it| is_hidden(it)).for_each(|it| *it = Found::Missing);
        }
    }
}

pub(crate) fn lookup(handle: &Handle, keys: &[impl AsRef<str>], prefix: bool) -> Result<Lookup> {
    let _span = tracing::debug_span!("lookup", keys = keys.len()).entered();
    let call = Call::begin(handle, keys.len(), 0)?;
    keys.iter().try_for_each(|key| limits::check_key(key.as_ref()))?;
    let holds = &call.session.holds;
    let hold =
        (!handle.hold.is_zero()).then(|| HoldFor { id: holds.next_id(), duration: handle.hold });
    let mut lookup = Lookup {
        sizes: Vec::with_capacity(keys.len()),
        hold: hold.map(|hold| (handle.session.clone(), hold.id)),
    };
    // Only a prefix lookup is likely to be followed by a get from this process.
    let unreachable = Unreachable::new(&call);
    let purpose = Purpose::Lookup { prefix, placements: prefix || !unreachable.0.is_empty() };
    let mut held_any = false;
    for chunk in keys.chunks(MAX_KEYS_PER_REQUEST) {
        let keys = chunk.iter().collect();
        let locate =
            Locate { namespace: call.namespace(), keys, purpose, hold, unpacks: true.into() };
        let request = Arc::new(Request::Locate(locate));
        let Located { cluster, mut found, routes } = payload!(call.ask(request.clone())?, Located)?;
        if found.len() > chunk.len() || (!prefix && found.len() < chunk.len()) {
            return Err(Error::PROTOCOL);
        }
        let is_held = found.iter().any(|found| *found != Found::Missing);
        if !unreachable.0.is_empty() {
            unreachable.turn_into_misses(&call, &mut found, &routes, prefix);
        }
        let answered = found.len();
        lookup.sizes.extend(found.iter().map(size));
        if let Some(hold) = hold.filter(|_| is_held) {
            holds.remember(hold, request, answered);
            held_any = true;
        }
        let locations = chunk.iter().zip(found).filter_map(|(key, found)| match found {
            Found::At(location) => Some((key.as_ref(), (location, None))),
            Found::Packed(location, size) => Some((key.as_ref(), (location, Some(size)))),
            _ => None,
        });
        handle.locations.extend(RouteTable { cluster, routes }, locations);
        if answered < chunk.len() {
            break;
        }
    }
    lookup.sizes.resize(keys.len(), None);
    if !held_any {
        lookup.detach();
    }
    let hits = lookup.sizes.iter().flatten().count();
    call.session.counters.lookups.count(call.started, hits, keys.len() - hits, 0);
    Ok(lookup)
}

pub(crate) fn exists(handle: &Handle, keys: &[impl AsRef<str>]) -> Vec<Result<bool>> {
    for_each_key(handle, keys, |call, keys| {
        let (namespace, purpose) = (call.namespace(), Purpose::Exists);
        let unreachable = Unreachable::new(call);
        if !unreachable.0.is_empty() {
            // Only a stat says where objects are without counting as a use of them.
            let stats = payload!(call.ask(Request::Stat { namespace, keys })?, Stats)?;
            let is_hit = |info: kvmesh_protocol::ObjectInfo| {
                !unreachable
                    .hides(call, &info.replicas, |copy, store| copy.address == store.address)
            };
            return Ok(stats.into_iter().map(|stat| Ok(stat.is_ok_and(is_hit))).collect());
        }
        let locate =
            Request::Locate(Locate { namespace, keys, purpose, hold: None, unpacks: true.into() });
        let found = payload!(call.ask(locate)?, Located)?.found;
        Ok(found.iter().map(|found| Ok(size(found).is_some())).collect())
    })
}

pub(crate) fn stat(
    handle: &Handle,
    keys: &[impl AsRef<str>],
) -> Vec<Result<Result<ObjectStatus, Absence>>> {
    for_each_key(handle, keys, |call, keys| {
        let stats =
            payload!(call.ask(Request::Stat { namespace: call.namespace(), keys })?, Stats)?;
        Ok(stats.into_iter().map(|stat| Ok(stat.map(ObjectStatus::from_wire))).collect())
    })
}

/// The keys of a namespace, fetched page by page.
pub(crate) struct Listing {
    handle: Handle,
    prefix: String,
    with_away: bool,
    cursor: Option<u64>,
    page: std::vec::IntoIter<kvmesh_protocol::Listed>,
}

impl Listing {
    pub(crate) fn new(handle: Handle, prefix: &str, with_away: bool) -> Self {
        Self {
            handle,
            prefix: prefix.to_owned(),
            with_away,
            cursor: Some(0),
            page: Default::default(),
        }
    }

    fn fetch(&mut self, cursor: u64) -> Result<()> {
        let call = Call::begin(&self.handle, 0, 0)?;
        limits::check_name("prefix", &self.prefix)?;
        call.check()?;
        let with_away = Added(self.with_away.then_some(true));
        let list =
            List { namespace: call.namespace(), prefix: self.prefix.clone(), cursor, with_away };
        let page = payload!(call.ask(Request::List(list))?, Page)?;
        (self.page, self.cursor) = (page.entries.into_iter(), page.next);
        Ok(())
    }
}

impl Iterator for Listing {
    type Item = Result<Listed>;

    fn next(&mut self) -> Option<Result<Listed>> {
        loop {
            if let Some(listed) = self.page.next() {
                return Some(Ok(Listed::from_wire(listed)));
            }
            let cursor = self.cursor.take()?;
            if let Err(error) = self.fetch(cursor) {
                return Some(Err(error));
            }
        }
    }
}
