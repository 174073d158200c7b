//! The blocking API.

use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::{Absence, Edit, NamespaceChange, Pin, Request};
use kvmesh_transfer::{Cancel, Engine};

use super::admin::Admin;
use crate::ops::call::{Call, payload};
use crate::ops::{edit, get, lookup, put, warm};
use crate::session::{EmbeddedStore, Handle, Session};
use crate::{
    ClientOptions, Fetched, Get, Listed, Lookup, Metrics, ObjectInfo, ObjectStatus, Put,
    PutOptions, Result, Source, Stored, Target,
};

/// Longer timeouts and holds are cut to this, so that adding them to the time cannot overflow.
const FOREVER: Duration = Duration::from_secs(10 * 365 * 24 * 60 * 60);

/// A connection to a cluster, for any number of threads.
///
/// Clones, and the handles that the `with_` methods make, share the connection; it closes with the
/// last of them. A batch call returns one result for each key, in order, and returns only once
/// nothing can touch its buffers any more.
#[derive(Clone)]
pub struct Client {
    pub(super) handle: Handle,
}

impl Client {
    /// Connects, and waits until a leader answers.
    pub fn connect(options: &ClientOptions) -> Result<Self> {
        let client = Self::unconnected(options)?;
        client.with_timeout(options.connect_timeout.min(options.timeout)).ping()?;
        Ok(client)
    }

    /// A client that looks for the leader in the background. Its calls wait for one.
    pub fn unconnected(options: &ClientOptions) -> Result<Self> {
        let handle = Handle {
            session: Session::start(options)?,
            namespace: options.namespace.as_str().into(),
            locations: Arc::default(),
            timeout: options.timeout.min(FOREVER),
            hold: options.hold.min(FOREVER),
            stream: 0,
            cancel: None,
        };
        Ok(Self { handle })
    }

    /// A handle on the keys of another namespace.
    pub fn with_namespace(&self, namespace: &str) -> Self {
        Self {
            handle: Handle {
                namespace: namespace.into(),
                locations: Arc::default(),
                ..self.handle.clone()
            },
        }
    }

    /// A handle whose calls may each take this long.
    pub fn with_timeout(&self, timeout: Duration) -> Self {
        Self { handle: Handle { timeout: timeout.min(FOREVER), ..self.handle.clone() } }
    }

    /// A handle whose lookups hold their hits for this long, or not at all if it is zero.
    pub fn with_hold(&self, hold: Duration) -> Self {
        Self { handle: Handle { hold: hold.min(FOREVER), ..self.handle.clone() } }
    }

    /// A handle whose GPU copies follow the work queued on this CUDA stream, in place of the legacy
    /// default stream.
    ///
    /// # Safety
    /// `stream` is 0 or a `CUstream` that stays alive during every put and get through this handle
    /// and those made from it. The driver dereferences it, even for a call on host memory.
    #[allow(unsafe_code)]
    pub unsafe fn with_raw_stream(&self, stream: u64) -> Self {
        Self { handle: Handle { stream, ..self.handle.clone() } }
    }

    /// [`Self::with_raw_stream`], with the same requirement on `stream`.
    #[deprecated(note = "unsound: the driver dereferences the number; use `with_raw_stream`")]
    pub fn with_stream(&self, stream: u64) -> Self {
        Self { handle: Handle { stream, ..self.handle.clone() } }
    }

    /// A handle whose calls stop early once `cancel` is cancelled.
    pub fn with_cancel(&self, cancel: Cancel) -> Self {
        Self { handle: Handle { cancel: Some(cancel), ..self.handle.clone() } }
    }

    /// The namespace of this handle's keys.
    pub fn namespace(&self) -> &str {
        &self.handle.namespace
    }

    /// Succeeds if a leader answers.
    pub fn ping(&self) -> Result<()> {
        Call::begin(&self.handle, 0, 0)?.ask(Request::Release(Vec::new())).map(drop)
    }

    /// Stores objects, evicting others as needed. Success means that the key is readable and that
    /// the masters have replicated this.
    pub fn put_batch(&self, puts: &[Put<'_>], options: &PutOptions) -> Vec<Result<Stored>> {
        put::put(&self.handle, puts, options)
    }

    /// Stores one object with one replica, unless the key is in use.
    pub fn put<'a>(&self, key: &str, value: impl Into<Source<'a>>) -> Result<Stored> {
        self.put_batch(&[Put::new(key, value)], &PutOptions::default()).swap_remove(0)
    }

    /// Stores one object with one replica, in place of any that has the key.
    pub fn replace<'a>(&self, key: &str, value: impl Into<Source<'a>>) -> Result<Stored> {
        self.put_batch(&[Put::new(key, value)], &PutOptions::default().replace()).swap_remove(0)
    }

    /// Reads objects. Success means that the target has exactly the bytes that one put stored.
    pub fn get_batch(&self, gets: &mut [Get<'_>]) -> Vec<Result<Fetched>> {
        get::get(&self.handle, gets)
    }

    /// Reads one object into `target`.
    pub fn get_into<'a>(&self, key: &str, target: impl Into<Target<'a>>) -> Result<Fetched> {
        self.get_batch(&mut [Get::new(key, target)]).swap_remove(0)
    }

    /// Reads one object into a new vector.
    pub fn get(&self, key: &str) -> Result<Vec<u8>> {
        self.get_values(&[key]).swap_remove(0)
    }

    /// Reads objects into new vectors.
    pub fn get_values(&self, keys: &[impl AsRef<str>]) -> Vec<Result<Vec<u8>>> {
        let mut gets: Vec<_> =
            keys.iter().map(|key| Get::new(key.as_ref(), Target::vec())).collect();
        let results = self.get_batch(&mut gets).into_iter().zip(gets);
        results
            .map(|(result, get)| result.map(|_| get.into_target().into_vec().unwrap_or_default()))
            .collect()
    }

    /// Whether each key has an object. This neither holds nor counts as using them.
    pub fn exists(&self, keys: &[impl AsRef<str>]) -> Vec<Result<bool>> {
        lookup::exists(&self.handle, keys)
    }

    /// Finds how much of a prompt is stored, and holds that prefix.
    pub fn lookup(&self, keys: &[impl AsRef<str>]) -> Result<Lookup> {
        lookup::lookup(&self.handle, keys, true)
    }

    /// Finds and holds every key that is stored, also past a miss.
    pub fn lookup_all(&self, keys: &[impl AsRef<str>]) -> Result<Lookup> {
        lookup::lookup(&self.handle, keys, false)
    }

    /// Describes each key's object, or says why there is none.
    pub fn stat(&self, keys: &[impl AsRef<str>]) -> Vec<Result<Result<ObjectInfo, Absence>>> {
        self.object_status(keys).into_iter().map(|it| Ok(it?.map(|it| it.info))).collect()
    }

    /// Like [`Client::stat`], with the bytes that each object takes in a store.
    pub fn object_status(
        &self,
        keys: &[impl AsRef<str>],
    ) -> Vec<Result<Result<ObjectStatus, Absence>>> {
        lookup::stat(&self.handle, keys)
    }

    /// Maps the stores of this host, and page-locks them if this process uses a GPU, so that the
    /// first transfer is as fast as later ones. Returns how many there are.
    ///
    /// It takes seconds for a large store, and leaves the CUDA driver free for most of that time, so
    /// call it on a thread of its own. After a timeout, the next call goes on from the same place.
    pub fn warm(&self) -> Result<usize> {
        warm::warm(&self.handle)
    }

    /// The keys that start with `prefix`, fetched page by page, in no particular order. A key that
    /// exists throughout appears exactly once. The first error ends the listing.
    pub fn list(&self, prefix: &str) -> impl Iterator<Item = Result<Listed>> + Send + use<> {
        lookup::Listing::new(self.handle.clone(), prefix, false)
    }

    /// Like [`Client::list`], with the keys that only stores which are away have. Use it to choose
    /// keys to remove, or those would return with their stores.
    pub fn list_with_away(
        &self,
        prefix: &str,
    ) -> impl Iterator<Item = Result<Listed>> + Send + use<> {
        lookup::Listing::new(self.handle.clone(), prefix, true)
    }

    /// Removes objects, held or not. Each result says whether the key had one.
    pub fn remove(&self, keys: &[impl AsRef<str>]) -> Vec<Result<bool>> {
        edit::edit(&self.handle, keys, Edit::Remove)
    }

    /// Like [`Client::remove`], but an object that a lookup holds stays, with an error.
    pub fn remove_unheld(&self, keys: &[impl AsRef<str>]) -> Vec<Result<bool>> {
        edit::edit(&self.handle, keys, Edit::RemoveUnheld)
    }

    /// Sets how firmly objects resist eviction. Each result says whether the key had one.
    pub fn pin(&self, keys: &[impl AsRef<str>], pin: Pin) -> Vec<Result<bool>> {
        edit::edit(&self.handle, keys, Edit::Pin(pin))
    }

    /// Makes objects expire `after` this long, or never. Each result says whether the key had one.
    pub fn expire(&self, keys: &[impl AsRef<str>], after: Option<Duration>) -> Vec<Result<bool>> {
        edit::edit(&self.handle, keys, Edit::Expire(after))
    }

    /// Removes every object of this handle's namespace in one step, and returns their number.
    pub fn clear(&self) -> Result<u64> {
        let call = Call::begin(&self.handle, 0, 0)?;
        let clear = |id| Request::ChangeNamespace(call.namespace(), NamespaceChange::Clear(id));
        payload!(call.write(clear)?, Count)
    }

    /// The calls that concern the whole cluster.
    pub fn admin(&self) -> Admin<'_> {
        Admin(&self.handle)
    }

    /// What this connection has done so far.
    pub fn metrics(&self) -> Metrics {
        self.handle.session.counters.read()
    }

    /// The transfer engine that moves this client's bytes. Buffers need no registration, but
    /// [`Engine::prepare`] makes those that are used again and again faster.
    pub fn engine(&self) -> Result<&Engine> {
        self.handle.session.check_open().map(|()| &self.handle.session.engine)
    }

    /// Closes the connection for all handles. Calls in progress, and later ones, fail.
    pub fn close(&self) {
        self.handle.session.close();
    }

    /// Keeps an embedded store until the client closes, and gives it the first copies.
    #[doc(hidden)]
    pub fn attach(&self, store: impl EmbeddedStore + 'static) {
        *self.handle.session.embedded.lock() = Some(Box::new(store));
    }
}
