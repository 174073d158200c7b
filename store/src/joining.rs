//! Getting into the cluster: with the memory's contents if the catalog still has them, and with
//! fresh memory otherwise.

use std::net::{IpAddr, SocketAddr, UdpSocket};
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_protocol::wire::Address;
use kvmesh_protocol::wire::resolver::{Lookup, resolve};
use kvmesh_protocol::{DiskOffer, Earlier, Join, Joined, Refusal, Request, Response, Return};
use kvmesh_rpc::{Answer, MasterClient, RpcError};
use kvmesh_transfer::{Engine, MemoryDir};
use tokio::task::spawn_blocking;
use tokio::time::sleep;

use crate::policy::PolicyClient;
use crate::segments::Segments;
use crate::status::{JoinState, StatusWatch};
use crate::{StoreConfig, StoreError};

pub(crate) const CALL_TIMEOUT: Duration = Duration::from_secs(5);
pub(crate) const RETRY_PAUSE: Duration = Duration::from_millis(100);
const RESOLVE_WITHIN: Duration = Duration::from_secs(1);
const REJOIN_PAUSE: Duration = Duration::from_secs(2);

/// How long a return waits for the store's own copies. A disk that hangs for longer costs the
/// memory's contents.
const COPIES_END_WITHIN: Duration = Duration::from_secs(30);

/// The first cluster version at which a store can return.
const RETURNS_FROM_VERSION: u16 = 3;

pub(crate) struct Joiner {
    pub config: Arc<StoreConfig>,
    pub engine: Engine,
    pub master: MasterClient,
    pub policy: PolicyClient,
    pub status: Arc<StatusWatch>,
    pub disks: Vec<DiskOffer>,
}

impl Joiner {
    /// Joins with `segments`, or with fresh memory in their place. `was` is the registration that
    /// this process had with them. An error stops the store.
    pub async fn run(
        self,
        mut segments: Arc<Segments>,
        was: Option<Joined>,
    ) -> Result<(Joined, Address, Arc<Segments>), StoreError> {
        let mut from = was.map(Earlier::Joined).or_else(|| segments.inherited());
        if !copies_end(&segments).await {
            tracing::warn!("a copy from before does not end; joining with fresh memory");
            (segments, from) = (self.replace(segments).await, None);
        }
        loop {
            match self.offer(&segments, from.as_ref()).await {
                Ok((joined, address)) => {
                    let kept_contents = from.is_some();
                    tracing::info!(%address, cluster = %joined.cluster, kept_contents, "joined");
                    warn_if_out_of_reach(&self.master, address.clone());
                    return Ok((joined, address, segments));
                }
                Err(RpcError::Refused(Refusal::UnknownStore)) if from.is_some() => {
                    tracing::warn!(
                        "the cluster does not know what this store's memory holds: it has \
                         forgotten it, is another cluster, or is below version \
                         {RETURNS_FROM_VERSION}; joining with fresh memory"
                    );
                    (segments, from) = (self.replace(segments).await, None);
                }
                Err(error @ RpcError::Refused(Refusal::StoreRemoved)) => {
                    return Err(StoreError::new(error));
                }
                Err(error) if was.is_none() => return Err(StoreError::new(error)),
                // Its settings have worked before, so the network may still be partitioned.
                Err(error) => self.pause_after(StoreError::new(error)).await,
            }
        }
    }

    /// Frees `old`, and sets empty memory aside. That may have to wait until peers let go of `old`.
    async fn replace(&self, old: Arc<Segments>) -> Arc<Segments> {
        let (directory, mut old) = (old.directory(), Some(old));
        loop {
            let (config, engine) = (self.config.clone(), self.engine.clone());
            let (directory, old) = (directory.clone(), old.take());
            // Freeing and allocating gigabytes takes too long for this thread.
            let allocate = spawn_blocking(move || {
                directory.iter().try_for_each(MemoryDir::discard).map_err(StoreError::new)?;
                drop(old);
                Segments::allocate_in(&engine, &config, directory)
            });
            match allocate.await.map_err(StoreError::new).flatten() {
                Ok(segments) => return Arc::new(segments),
                Err(error) => self.pause_after(error).await,
            }
        }
    }

    async fn pause_after(&self, error: StoreError) {
        self.status.counters.count_failed_join();
        tracing::warn!("cannot rejoin yet: {error}");
        self.status.set(JoinState::Joining(error));
        sleep(REJOIN_PAUSE).await;
    }

    /// Offers `segments` until a leader takes or refuses them.
    async fn offer(
        &self,
        segments: &Segments,
        from: Option<&Earlier>,
    ) -> Result<(Joined, Address), RpcError> {
        let mut has_warned = false;
        loop {
            let cause = match advertised(&self.config, &self.engine).await {
                Err(error) => error,
                Ok(address) => match self.ask(segments, from, address.clone()).await {
                    Ok(Response::Joined(joined)) => return Ok((joined, address)),
                    Ok(_) => StoreError::new("the master did not answer the join"),
                    Err(
                        error @ (RpcError::NoLeader(_)
                        | RpcError::TimedOut
                        | RpcError::Refused(Refusal::Busy(_))),
                    ) => StoreError::new(error),
                    Err(error) => return Err(error),
                },
            };
            self.status.counters.count_failed_join();
            if !std::mem::replace(&mut has_warned, true) {
                tracing::warn!("waiting to join: {cause}");
            }
            self.status.set(JoinState::Joining(cause));
            sleep(RETRY_PAUSE).await;
        }
    }

    async fn ask(&self, segments: &Segments, from: Option<&Earlier>, address: Address) -> Answer {
        let call = |request| self.master.call(request, Instant::now() + CALL_TIMEOUT);
        match self.policy.fetch(None, CALL_TIMEOUT).await {
            // The leader's probe needs the tokens' keys. No credential is admitted before the join,
            // as kept memory may turn out to be another team's.
            Ok(Some(mut policy)) => {
                policy.keyring.credentials.clear();
                self.policy.apply(policy);
            }
            Err(RpcError::Refused(Refusal::Invalid(_))) if self.config.team.is_some() => {
                let text = "the leader's release has no dedicated stores; upgrade the masters";
                return Err(Refusal::Busy(text.into()).into());
            }
            Ok(None) | Err(RpcError::Refused(Refusal::Invalid(_))) => {}
            Err(error) => return Err(error),
        }
        let join = Join {
            address,
            incarnation: self.engine.incarnation(),
            host: self.config.host.clone(),
            labels: segments.labels(&self.config),
            segments: segments.offers(),
            disks: self.disks.clone(),
        };
        let Some(from) = from.cloned() else { return call(Request::Join(join)).await };
        let answer = call(Request::Return(Return { join, from })).await;
        // An older master cannot read the request, and has forgotten the memory in any case.
        if let Err(RpcError::Refused(Refusal::Invalid(_))) = answer
            && let Response::Status(status) = call(Request::Status).await?
            && status.cluster_version.0.is_none_or(|version| version < RETURNS_FROM_VERSION)
        {
            return Err(RpcError::Refused(Refusal::UnknownStore));
        }
        answer
    }
}

/// Waits until none of the store's own copies can write to `segments`. The leader freed their
/// targets when it gave the store up. Every copy holds a reference until its last byte has landed.
async fn copies_end(segments: &Arc<Segments>) -> bool {
    let deadline = Instant::now() + COPIES_END_WITHIN;
    while Arc::strong_count(segments) > 1 && Instant::now() < deadline {
        sleep(RETRY_PAUSE).await;
    }
    Arc::strong_count(segments) == 1
}

/// The engine's address or, if it listens on every interface, the one that leads to the masters.
async fn advertised(config: &StoreConfig, engine: &Engine) -> Result<Address, StoreError> {
    let listening = engine.address().ok_or_else(|| StoreError::new("the store has stopped"))?;
    let anywhere = config.listen.host().parse().ok().filter(IpAddr::is_unspecified);
    let Some(anywhere) = anywhere.filter(|_| config.advertise.is_none()) else {
        return Ok(listening);
    };
    let (masters, mut problems) = (config.masters.as_slice(), Vec::new());
    // All are looked up at once, so that a silent resolver is waited for only once.
    masters.iter().for_each(|master| drop(Lookup::start(master)));
    let deadline = Instant::now() + RESOLVE_WITHIN;
    for master in masters {
        let route = |sockets: Vec<SocketAddr>| {
            // Connecting a datagram socket picks the route and sends nothing.
            let socket = UdpSocket::bind((anywhere, 0))?;
            socket.connect(&*sockets)?;
            socket.local_addr()
        };
        let within = deadline.saturating_duration_since(Instant::now());
        match resolve(master, within).await.map(route) {
            Ok(Ok(local)) => {
                return Ok(SocketAddr::new(local.ip().to_canonical(), listening.port()).into());
            }
            Ok(Err(error)) => problems.push(format!(
                "there is no route to {master}: {error}; check it, or set --advertise"
            )),
            Err(error) => problems.push(format!("{error}; check that name, and DNS")),
        }
    }
    Err(StoreError::new(problems.join(". ")))
}

/// Warns if the store advertises loopback under masters that serve other hosts too. The leader's
/// probe at the join cannot tell, when it runs on the same host.
fn warn_if_out_of_reach(master: &MasterClient, address: Address) {
    if !address.is_loopback() {
        return;
    }
    master.send(Request::Status, Instant::now() + CALL_TIMEOUT, move |answer| {
        if matches!(answer, Ok(Response::Status(it)) if it.beyond_loopback.0 == Some(true)) {
            tracing::warn!(
                "this store advertises {address}, which other hosts cannot reach, though they can \
                 reach the masters; if they have clients, pass --listen 0.0.0.0:PORT"
            );
        }
    });
}
