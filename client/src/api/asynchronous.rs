//! The async API.

use std::time::{Duration, Instant};

use kvmesh_protocol::{Absence, Pin};
use kvmesh_transfer::Cancel;
use tokio::sync::OwnedSemaphorePermit;

use super::blocking::Client;
use crate::{
    ClientOptions, Error, Fetched, Get, Listed, Lookup, ObjectInfo, Put, PutOptions, Result,
    Source, Stored,
};

/// The async form of [`Client`], whose methods it mirrors. It works under any runtime.
///
/// Calls own their buffers. Dropping a future cancels its call, which keeps the buffers until
/// nothing can touch them any more. To use a namespace, timeout or stream, convert a handle:
/// `AsyncClient::from(client.blocking().with_namespace("llama"))`.
#[derive(Clone)]
pub struct AsyncClient(Client);

impl From<Client> for AsyncClient {
    fn from(client: Client) -> Self {
        Self(client)
    }
}

struct CancelOnDrop(Cancel);

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        self.0.cancel();
    }
}

impl AsyncClient {
    /// Connects, and waits until a leader answers.
    pub async fn connect(options: &ClientOptions) -> Result<Self> {
        let client = Client::unconnected(options)?;
        let timeout = options.connect_timeout.min(options.timeout);
        Self(client.with_timeout(timeout)).run(|client| client.ping()).await??;
        Ok(Self(client))
    }

    /// The blocking handle on the same connection.
    pub fn blocking(&self) -> &Client {
        &self.0
    }

    /// Runs any blocking calls on one of the client's workers, such as those of [`Client::admin`].
    /// It fails only if the client is closed, or no worker is free within the timeout.
    pub async fn run<T: Send + 'static>(
        &self,
        calls: impl FnOnce(&Client) -> T + Send + 'static,
    ) -> Result<T> {
        let (session, queued) = (&self.0.handle.session, Instant::now());
        session.check_open()?;
        let permit = self.permit().await?;
        let cancel = CancelOnDrop(Cancel::default());
        let mut client = self.0.with_cancel(cancel.0.clone());
        client.handle.timeout = client.handle.timeout.saturating_sub(queued.elapsed());
        let work = session.system.runtime().spawn_blocking(move || {
            let _permit = permit;
            calls(&client)
        });
        work.await.map_err(|stopped| match stopped.try_into_panic() {
            Ok(panic) => std::panic::resume_unwind(panic),
            Err(_) => Error::CLOSED,
        })
    }

    async fn permit(&self) -> Result<OwnedSemaphorePermit> {
        let (permits, timeout) =
            (self.0.handle.session.async_permits.clone(), self.0.handle.timeout);
        if let Ok(permit) = permits.clone().try_acquire_owned() {
            return Ok(permit);
        }
        // The caller's runtime may have no timer, so the wait runs on ours.
        let waiting = async move { tokio::time::timeout(timeout, permits.acquire_owned()).await };
        match self.0.handle.session.system.runtime().spawn(waiting).await {
            Ok(Ok(Ok(permit))) => Ok(permit),
            Ok(Err(_)) => Err(Error::TIMED_OUT),
            _ => Err(Error::CLOSED),
        }
    }

    async fn per_key<I: Send + 'static, T: Clone + Send + 'static>(
        &self,
        items: Vec<I>,
        call: impl FnOnce(&Client, &[I]) -> Vec<Result<T>> + Send + 'static,
    ) -> Vec<Result<T>> {
        let count = items.len();
        let results = self.run(move |client| call(client, &items)).await;
        results.unwrap_or_else(|error| vec![Err(error); count])
    }

    /// See [`Client::put_batch`].
    pub async fn put_batch(
        &self,
        puts: Vec<Put<'static>>,
        options: PutOptions,
    ) -> Vec<Result<Stored>> {
        self.per_key(puts, move |client, puts| client.put_batch(puts, &options)).await
    }

    /// See [`Client::put`].
    pub async fn put(&self, key: &str, value: impl Into<Source<'static>>) -> Result<Stored> {
        self.put_batch(vec![Put::new(key, value)], PutOptions::default()).await.swap_remove(0)
    }

    /// See [`Client::replace`].
    pub async fn replace(&self, key: &str, value: impl Into<Source<'static>>) -> Result<Stored> {
        let options = PutOptions::default().replace();
        self.put_batch(vec![Put::new(key, value)], options).await.swap_remove(0)
    }

    /// See [`Client::get_batch`]. Each get that succeeds comes back, with its target filled.
    pub async fn get_batch(
        &self,
        mut gets: Vec<Get<'static>>,
    ) -> Vec<Result<(Fetched, Get<'static>)>> {
        let count = gets.len();
        match self.run(move |client| (client.get_batch(&mut gets), gets)).await {
            Ok((results, gets)) => {
                results.into_iter().zip(gets).map(|(result, get)| Ok((result?, get))).collect()
            }
            Err(error) => (0..count).map(|_| Err(error.clone())).collect(),
        }
    }

    /// See [`Client::get`].
    pub async fn get(&self, key: &str) -> Result<Vec<u8>> {
        self.get_values(vec![key.to_owned()]).await.swap_remove(0)
    }

    /// See [`Client::get_values`].
    pub async fn get_values(&self, keys: Vec<String>) -> Vec<Result<Vec<u8>>> {
        self.per_key(keys, |client, keys| client.get_values(keys)).await
    }

    /// See [`Client::exists`].
    pub async fn exists(&self, keys: Vec<String>) -> Vec<Result<bool>> {
        self.per_key(keys, |client, keys| client.exists(keys)).await
    }

    /// See [`Client::lookup`].
    pub async fn lookup(&self, keys: Vec<String>) -> Result<Lookup> {
        self.run(move |client| client.lookup(&keys)).await?
    }

    /// See [`Client::lookup_all`].
    pub async fn lookup_all(&self, keys: Vec<String>) -> Result<Lookup> {
        self.run(move |client| client.lookup_all(&keys)).await?
    }

    /// See [`Client::stat`].
    pub async fn stat(&self, keys: Vec<String>) -> Vec<Result<Result<ObjectInfo, Absence>>> {
        self.per_key(keys, |client, keys| client.stat(keys)).await
    }

    /// See [`Client::list`].
    pub async fn list(&self, prefix: &str) -> Result<Vec<Listed>> {
        let prefix = prefix.to_owned();
        self.run(move |client| client.list(&prefix).collect()).await?
    }

    /// See [`Client::remove`].
    pub async fn remove(&self, keys: Vec<String>) -> Vec<Result<bool>> {
        self.per_key(keys, |client, keys| client.remove(keys)).await
    }

    /// See [`Client::pin`].
    pub async fn pin(&self, keys: Vec<String>, pin: Pin) -> Vec<Result<bool>> {
        self.per_key(keys, move |client, keys| client.pin(keys, pin)).await
    }

    /// See [`Client::expire`].
    pub async fn expire(&self, keys: Vec<String>, after: Option<Duration>) -> Vec<Result<bool>> {
        self.per_key(keys, move |client, keys| client.expire(keys, after)).await
    }

    /// See [`Client::clear`].
    pub async fn clear(&self) -> Result<u64> {
        self.run(Client::clear).await?
    }
}
