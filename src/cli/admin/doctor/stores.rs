//! Moving real bytes: from every store, and there and back through the cluster.

use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use kvmesh_protocol::limits::MAX_REPLICAS;
use kvmesh_protocol::{is_within, team_of};

use super::check::{Check, Probe, Verdict};
use crate::cli::objects::put::carried;
use crate::cli::support::connect::peer_at;
use crate::cli::support::output::speed;
use crate::transfer::{Batch, Error, ErrorKind, Peer, Piece};
use crate::{Client, Put, PutOptions, Status, StoreState, StoreStatus, Transport};

const READ_BYTES: u64 = 32 << 20;
/// The first round opens connections and maps memory. The best one counts.
const READ_ROUNDS: usize = 3;
const ANSWER_WITHIN: Duration = Duration::from_secs(5);
const READ_WITHIN: Duration = Duration::from_secs(60);
/// The fastest first.
const BETWEEN_GPUS: [Transport; 2] = [Transport::Mnnvl, Transport::Nvlink];
const ANY_MEMORY: [Transport; 3] = [Transport::Shm, Transport::Rdma, Transport::Tcp];

/// A put may evict as much as it writes, so this one is small.
const PUT_BYTES: usize = 64 << 10;
/// An object that is never removed, because the doctor was interrupted, expires.
const PUT_LIFETIME: Duration = Duration::from_secs(300);

/// Reads from the store into host memory and, if there is one, into a GPU.
pub fn examine(client: &Client, store: &StoreStatus, has_gpu: bool) -> Vec<Check> {
    let subject = format!("store {} at {}", store.host, store.address);
    let peer = match peer_at(client, &store.address, Instant::now() + ANSWER_WITHIN) {
        Ok(peer) => peer,
        Err(error) => {
            let remedy = "check that it runs, and that this host may reach its --advertise address";
            let silent =
                error.downcast_ref().is_some_and(|it: &Error| it.kind() == ErrorKind::TimedOut);
            let cause = if silent { "it does not answer".to_owned() } else { error.to_string() };
            return vec![Check::new(Verdict::Fault, subject, format!("{cause}; {remedy}"))];
        }
    };
    let check = |subject: String, gpu| match probe(client, &peer, gpu) {
        Ok(probe) => {
            let speed = speed(probe.bytes_per_second, Duration::from_secs(1));
            let detail = format!("{speed} over {}", probe.transport);
            Check { probe: Some(probe), ..Check::new(Verdict::Ok, subject, detail) }
        }
        Err(error) => Check::new(Verdict::Fault, subject, error),
    };
    let to_host = check(subject.clone(), None);
    let to_gpu = has_gpu.then(|| check(subject + ", to GPU 0", Some(0)));
    [to_host].into_iter().chain(to_gpu).collect()
}

/// Reads whatever the store's memory holds, which evicts nothing and works in any state.
fn probe(client: &Client, peer: &Peer, gpu: Option<u32>) -> Result<Probe> {
    let (engine, deadline) = (client.engine()?, Instant::now() + READ_WITHIN);
    let regions = peer.regions(deadline)?;
    let alike = regions.iter().max_by_key(|region| region.gpu().is_some() == gpu.is_some());
    let remote = alike.context("it lends no memory; see its log")?;
    let length = READ_BYTES.min(remote.length);
    let local = match gpu {
        Some(device) => engine.allocate_gpu(device, length)?,
        None => engine.allocate(length)?,
    };
    let pieces = [Piece { local: 0, remote: 0, length }];
    let rounds = (0..READ_ROUNDS).map(|_| {
        let started = Instant::now();
        let transport = peer.transfer_region(&local, &Batch::read(remote.id, &pieces, deadline))?;
        Ok((started.elapsed(), transport))
    });
    let (time, transport) = rounds.collect::<Result<Vec<_>>>()?.into_iter().min().expect("a round");
    let ranked = BETWEEN_GPUS.into_iter().filter(|_| gpu.is_some()).chain(ANY_MEMORY);
    let faster: Vec<_> = ranked.take_while(|other| *other != transport).collect();
    let reasons = peer.passed_over().into_iter().filter(|(other, _)| faster.contains(other));
    Ok(Probe {
        transport: transport.name(),
        bytes_per_second: (length as f64 / time.as_secs_f64()) as u64,
        passed_over: reasons.map(|(other, why)| (other.name(), why)).collect(),
    })
}

/// Puts an object on as many stores as it can, gets it, compares, and removes it.
pub fn round_trip(client: &Client, status: &Status) -> Result<String> {
    let teams = status.stores.iter().filter_map(|store| team_of(&store.labels));
    let team =
        teams.filter(|team| is_within(client.namespace(), team)).max_by_key(|team| team.len());
    let takes_it =
        |store: &&StoreStatus| store.state == StoreState::Up && team_of(&store.labels) == team;
    let writable = status.stores.iter().filter(takes_it).count();
    let mut options = PutOptions::default().replicas(writable.clamp(1, MAX_REPLICAS.into()) as u8);
    options.time_to_live = Some(PUT_LIFETIME);
    let (key, mut sent) = (format!("probe-{:016x}", fastrand::u64(..)), vec![0; PUT_BYTES]);
    fastrand::fill(&mut sent);
    let started = Instant::now();
    let stored = client.put_batch(&[Put::new(&key, &sent)], &options).swap_remove(0)?;
    let (received, time) = (client.get(&key), started.elapsed());
    client.remove(&[&key]).swap_remove(0)?;
    ensure!(received? == sent, "wrong bytes came back; test the memory of the stores' hosts");
    Ok(format!(
        "{} to {} of {} stores and back in {:.1} ms, bytes checked",
        carried(PUT_BYTES as u64, stored.transport),
        options.replicas,
        status.stores.len(),
        time.as_secs_f64() * 1e3
    ))
}
