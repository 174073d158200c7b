//! What the catalog keeps for each writer's epoch, so that it can answer retries.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::record::{Receipt, Reservation};
use crate::eviction::{NamespaceId, Slot};

#[derive(Clone)]
pub enum Write {
    Open(Arc<Reservation>),
    Done(Receipt),
}

/// A commit's objects, which the evictor has not been told of yet.
pub struct NewObjects {
    pub namespace: NamespaceId,
    pub reservation: Arc<Reservation>,
    /// Each as its slot, its key's hash and its position in the reservation.
    pub stored: Vec<(Slot, u64, usize)>,
}

#[derive(Default)]
pub struct WriterState {
    pub settled_below: u64,
    /// The prefix of the credential that opened it. Credentials for other prefixes may not use it.
    pub owner: Option<Arc<str>>,
    /// It has no reservations, and is kept only to answer retries.
    pub ended: bool,
    /// The writes that may still be retried, by sequence number.
    pub writes: BTreeMap<u64, Write>,
    /// The footprints of all replicas that it has reserved.
    pub reserved_bytes: u64,
}
