//! Reserve and commit.

use std::sync::Arc;

use kvmesh_protocol::limits::{
    MAX_KEYS_PER_REQUEST, check_count, check_key, check_name, check_replicas,
};
use kvmesh_protocol::{
    Commit, Grant, Landing, NewObject, Occupied, Parent, PutTerms, Refusal, Reserve, Reserved,
    Response, Shortage,
};

use super::epochs::sequence_reused;
use super::placement::{Run, Wish};
use super::room::Budget;
use super::routes::Routes;
use super::{Outcome, millis};
use crate::catalog::record::{
    self, Draft, Item, Place, Receipt, Record, ReplicaList, Reservation, UnixMs,
};
use crate::catalog::{MAX_OBJECTS, Write, charge, footprint};
use crate::eviction::{NamespaceId, Slot};
use crate::state::State;

/// A writer that has this fraction of the pool (one in so many) reserved gets no more. Below that
/// it may have any object, so one as large as a segment works.
const WRITER_SHARE_DIVISOR: u64 = 2;

/// A reservation takes no further object once it has this many extents, so that it fits a frame.
const MAX_RESERVED_EXTENTS: usize = 1 << 18;

/// A reservation in the making.
struct Put<'a> {
    terms: &'a PutTerms,
    namespace: NamespaceId,
    run: Option<Run>,
    budget: Budget,
    /// What the writer has reserved, this reservation included.
    reserved_bytes: u64,
    /// What this reservation counts for against the quota.
    charged: u64,
    extents: usize,
    /// The smallest size that waiting might place, and why it was refused.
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

impl State {
    pub(super) fn reserve(&mut self, request: &Reserve) -> Outcome {
        check(request)?;
        let Reserve { id, terms, objects } = request;
        let writer = match self.admit(*id)? {
            (writer, None) => writer,
            (_, Some(Write::Open(earlier))) => return Ok(self.grants(&earlier)),
            (_, Some(Write::Done(_))) => return Err(sequence_reused()),
        };
        if self.catalog.objects.count() >= MAX_OBJECTS / 2 {
            return Err(Refusal::Busy("the catalog is full; store fewer, larger objects".into()));
        }
        let namespace = self.open_namespace(&terms.namespace)?;
        let hasher = self.catalog.namespaces[namespace].hasher;
        let hashes: Vec<u64> = objects.iter().map(|object| hasher.hash(&*object.key)).collect();
        self.catalog.objects.warm(&hashes);
        let stored: Vec<Option<Slot>> = (objects.iter().zip(&hashes))
            .map(|(object, &hash)| {
                (!terms.replace).then(|| self.readable(namespace, hash, &object.key))?
            })
            .collect();
        // Before any eviction, so that the rest of a prompt does not push out its beginning.
        self.note_use(stored.iter().flatten().copied().collect(), 0);

        let mut put = Put {
            terms,
            namespace,
            run: None,
            budget: Budget::default(),
            reserved_bytes: self.catalog.writers[&writer].reserved_bytes,
            charged: 0,
            extents: 0,
            refused: None,
        };
        let decide = |(at, object): (usize, &NewObject)| {
            if stored[at].is_some() {
                return Item::AlreadyStored;
            }
            if self.catalog.being_written.contains(&hashes[at]) {
                return Item::BeingWritten;
            }
            let replicas = match self.find_space(&mut put, object.size, objects.len() - at) {
                Ok(replicas) => replicas,
                Err(shortage) => {
                    self.leader.totals.counters.puts_refused += 1;
                    return Item::Refused(shortage);
                }
            };
            self.catalog.being_written.insert(hashes[at]);
            let parent = match &object.parent {
                Parent::Previous => at.checked_sub(1).map(|previous| hashes[previous]),
                Parent::None => None,
                Parent::Key(key) => Some(hasher.hash(key)),
            };
            let group = object.group.as_ref().map(|group| hasher.hash(group));
            let (key, size) = (object.key.clone(), object.size);
            Item::Granted(Draft { key, size, parent, group, replicas })
        };
        let reservation = Arc::new(Reservation {
            namespace: terms.namespace.clone(),
            replicas: terms.replicas,
            replace: terms.replace,
            pin: terms.pin,
            time_to_live_ms: terms.time_to_live.map(millis),
            items: objects.iter().enumerate().map(decide).collect(),
        });
        let response = self.grants(&reservation);
        self.decide(Record::Reserved { writer, sequence: id.sequence, reservation });
        Ok(response)
    }

    pub(super) fn commit(&mut self, Commit { id, landings }: &Commit) -> Outcome {
        check_count("keys", landings.len(), MAX_KEYS_PER_REQUEST)?;
        let (writer, earlier) = self.admit(*id)?;
        let sequence = id.sequence;
        let flags = match earlier {
            Some(Write::Done(Receipt::Committed(flags))) => {
                return Ok(Response::Flags(flags.to_vec()));
            }
            Some(Write::Done(_)) => return Err(sequence_reused()),
            // The writer gave up on its reserve, which must get nothing if it still arrives.
            None => {
                let flags = vec![false; landings.len()];
                let receipt = Receipt::Committed(flags[..].into());
                self.decide(Record::Answered { writer, sequence, receipt });
                flags
            }
            Some(Write::Open(reservation)) => {
                let outcomes = self.outcomes(&reservation, landings)?;
                let flags = outcomes.iter().map(|it| matches!(it, record::Outcome::Stored(_)));
                let flags: Vec<bool> = flags.collect();
                let expires = reservation.time_to_live_ms.map(|ms| self.expiry_after(ms));
                self.decide(Record::Committed { writer, sequence, expires, outcomes });
                self.count_stored(&reservation, &flags);
                flags
            }
        };
        if landings.contains(&Landing::Unknown) {
            self.end_epoch(writer);
        }
        Ok(Response::Flags(flags))
    }

    pub(super) fn expiry_after(&self, ms: u64) -> UnixMs {
        UnixMs::new(self.leader.unix_ms.saturating_add(ms)).unwrap_or(UnixMs::MIN)
    }

    /// Evicts what one object needs, and takes its space. `coming` counts it and those after it.
    fn find_space(
        &mut self,
        put: &mut Put,
        size: u64,
        coming: usize,
    ) -> Result<ReplicaList, Shortage> {
        if let Some((_, shortage)) = put.refused.as_ref().filter(|(least, _)| size >= *least) {
            return Err(shortage.clone());
        }
        let PutTerms { replicas, near, avoid, .. } = put.terms;
        let wish = Wish::for_put(size, coming, near, avoid);
        let has_enough = put.reserved_bytes > self.catalog.memory_bytes / WRITER_SHARE_DIVISOR
            || put.extents >= MAX_RESERVED_EXTENTS;
        if !has_enough && self.plan(&mut put.run, &wish, *replicas) {
            if self.fit_quota(put, charge(size, *replicas))? {
                // The space that this freed may spare other namespaces' objects.
                put.run = None;
                self.plan(&mut put.run, &wish, *replicas);
            }
            if let Some(run) = &put.run
                && run.media().all(|medium| self.make_room(medium, size, &mut put.budget))
            {
                let take = |medium| self.catalog.take(self.leader.term, medium, size);
                let taken: ReplicaList = run.media().map(take).collect();
                put.reserved_bytes += charge(footprint(size), *replicas);
                put.charged += charge(size, *replicas);
                for replica in &taken {
                    put.extents +=
                        if let Place::Runs(runs) = &replica.place { runs.len() } else { 1 };
                }
                return Ok(taken);
            }
        }
        let shortage = self.shortage(size, *replicas);
        if !matches!(shortage, Shortage::TooLarge { .. }) {
            put.refused = Some((size, shortage.clone()));
        }
        Err(shortage)
    }

    /// Evicts the namespace's own objects until `size` more fit. True if that took any.
    fn fit_quota(&mut self, put: &mut Put, size: u64) -> Result<bool, Shortage> {
        let namespace = &self.catalog.namespaces[put.namespace];
        let Some(quota) = namespace.quota else { return Ok(false) };
        if size > quota {
            return Err(Shortage::Quota { size, quota });
        }
        let (usage, needed) = (namespace.usage, put.charged + size);
        if usage.used() + needed <= quota {
            return Ok(false);
        }
        if usage.firm() + needed <= quota
            && self.shrink_namespace(put.namespace, quota - needed, &mut put.budget)
        {
            return Ok(true);
        }
        let mut occupied = Occupied { reserved_bytes: put.charged, ..Occupied::default() };
        usage.add_to(&mut occupied);
        Err(Shortage::Occupied(occupied))
    }

    fn grants(&self, reservation: &Reservation) -> Response {
        let mut routes = Routes::default();
        let grant = |item: &Item| match item {
            Item::Granted(Draft { size, replicas, .. }) => {
                let placed = replicas.iter().map(|replica| routes.place(self, replica, *size));
                // If a store was lost before this retry, the writer has to reserve anew.
                placed.collect::<Option<_>>().map_or(Grant::BeingWritten, Grant::Write)
            }
            Item::AlreadyStored => Grant::AlreadyStored,
            Item::BeingWritten => Grant::BeingWritten,
            Item::Refused(shortage) => Grant::Refused(shortage.clone()),
        };
        let grants = reservation.items.iter().map(grant).collect();
        Response::Reserved(Reserved { grants, routes: routes.into_list() })
    }

    fn outcomes(
        &self,
        reservation: &Reservation,
        landings: &[Landing],
    ) -> Result<Vec<record::Outcome>, Refusal> {
        let (named, reserved) = (landings.len(), reservation.items.len());
        if named != reserved {
            let text = format!("the commit names {named} objects and its reserve had {reserved}");
            return Err(Refusal::Invalid(text));
        }
        let catalog = &self.catalog;
        let namespace = catalog.namespaces.id(&reservation.namespace).expect("it is in use");
        let hasher = catalog.namespaces[namespace].hasher;
        let mut vacancies = catalog.objects.vacancies();
        let mut slot_for = |Draft { key, replicas, .. }: &Draft| {
            replicas.iter().find(|replica| catalog.has_medium(replica.medium))?;
            match catalog.objects.find(namespace, hasher.hash(&**key), key.as_bytes()) {
                // The first put wins, also if its disk has only now come back.
                Some(slot) if !reservation.replace && self.standing(slot).is_readable() => None,
                // A key keeps its slot, so that a listing meets it once.
                Some(slot) => Some(slot),
                None => vacancies.next(),
            }
        };
        let outcome = |(item, landing): (&Item, &Landing)| match (item.draft(), landing) {
            (Some(draft), Landing::Landed) => {
                slot_for(draft).map_or(record::Outcome::Freed, record::Outcome::Stored)
            }
            (Some(_), Landing::Unknown) => record::Outcome::Quarantined,
            _ => record::Outcome::Freed,
        };
        Ok(reservation.items.iter().zip(landings).map(outcome).collect())
    }

    fn count_stored(&mut self, reservation: &Reservation, flags: &[bool]) {
        let stored = reservation.items.iter().zip(flags).filter(|(_, stored)| **stored);
        for draft in stored.filter_map(|(item, _)| item.draft()) {
            self.leader.totals.counters.puts += 1;
            self.leader.totals.counters.put_bytes += draft.size;
            draft.replicas.iter().for_each(|replica| self.press(replica.medium));
        }
    }
}
