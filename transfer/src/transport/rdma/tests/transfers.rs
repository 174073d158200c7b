//! What reaches the NIC: the settings, the chains of a batch, and the right bytes.

use std::sync::atomic::Ordering::SeqCst;

use ibverbs_sys::ibv_access_flags;
use kvmesh_wire::codec;

use super::rig::{BYTES, CLOUD, Machine, contents, eventually, only, pair, pattern, soon};
use crate::fence::Refusal;
use crate::transport::rdma::driver::Rdma;
use crate::transport::rdma::message::RdmaRequest;
use crate::transport::rdma::options::Options;
use crate::transport::{Caller, Channel, Driver, Reply, Service};
use crate::{Batch, Piece, RegionInfo, Transport};

const PAGE: u64 = 4096;

#[test]
fn the_settings_reach_both_ends() {
    let (service_level, timeout_exponent, retries, relaxed_ordering) = (3, 14, 5, false);
    let set =
        Options { service_level, timeout_exponent, retries, relaxed_ordering, ..only("mlx5_0") };
    for (options, expected) in [(only("mlx5_0"), ([0, 20, 7], true)), (set, ([3, 14, 5], false))] {
        let hosts = pair(CLOUD, ["node 0"; 2], &options);
        hosts[0].write(&hosts[1], None).unwrap();
        for nic in hosts.iter().map(|host| host.machine.nic("mlx5_0")) {
            let relaxed =
                nic.latest_access.load(SeqCst) & ibv_access_flags::IBV_ACCESS_RELAXED_ORDERING.0;
            assert_eq!((*nic.latest_settings.lock(), relaxed != 0), expected);
        }
    }
}

#[test]
fn a_job_takes_as_many_queue_pairs_as_are_set() {
    let [near, far] =
        pair(CLOUD, ["node 0"; 2], &Options { queue_pairs: Some(3), ..only("mlx5_0") });
    let made = || near.machine.count(|nic| &nic.queue_pairs_made);
    eventually("there are three", || near.write(&far, None).is_ok() && made() >= 3);
    for _ in 0..5 {
        near.write(&far, None).unwrap();
    }
    // One may be finished just as a job finds it missing.
    assert!(made() <= 4, "{}", made());
}

#[test]
fn packets_have_a_global_route_header_if_either_end_requires_one() {
    let physical = CLOUD.replace("-grh", "");
    let [one, other] =
        [CLOUD, &physical].map(|it| Machine::new(it, "node 0", &only("mlx5_0")).start(false));
    assert_eq!(one.write(&other, None).unwrap(), Transport::Rdma);
    assert_eq!(other.write(&one, None).unwrap(), Transport::Rdma);
}

#[test]
fn a_batch_over_160_regions_is_posted_as_three_chains() {
    let [near, far] = pair(CLOUD, ["node 0"; 2], &only("mlx5_0"));
    near.write(&far, None).unwrap();
    let regions: Vec<_> = (0..160).map(|_| far.engine.allocate(PAGE).unwrap()).collect();
    let piece = |(at, it): (u64, &crate::Region)| Piece {
        local: at * PAGE,
        remote: it.address(),
        length: PAGE,
    };
    let pieces: Vec<_> = (0..).zip(&regions).map(piece).collect();
    let before = near.machine.count(|nic| &nic.chains_posted);
    near.peer(&far).transfer_region(&near.region, &Batch::write_at(&pieces, soon())).unwrap();
    assert_eq!(near.machine.count(|nic| &nic.chains_posted) - before, 3);
    let landed: Vec<_> = regions.iter().flat_map(contents).collect();
    assert!(contents(&near.region).starts_with(&landed));
}

#[test]
fn pieces_of_prepared_nested_and_unregistered_memory_land_in_one_batch() {
    const PIECE: u64 = 512;
    let [near, far] = pair(CLOUD, ["node 0"; 2], &Options::default());
    let (sent, mut memory) = (pattern(1, BYTES), vec![0u8; BYTES as usize]);
    far.region.write(0, &sent).unwrap();
    let start = memory.as_mut_ptr() as u64;
    let ranges = (0..30).map(|at| (at << 17, 100 << 10)).chain([(0, 1 << 20), (0, 1 << 12)]);
    // SAFETY: they are dropped before the memory.
    let prepare =
        |(offset, length)| unsafe { near.engine.prepare(start + offset, length) }.unwrap();
    let prepared: Vec<_> = ranges.map(prepare).collect();
    let offsets = (0..BYTES).step_by(PIECE as usize);
    let mut pieces: Vec<_> =
        offsets.map(|at| Piece { local: start + at, remote: at, length: PIECE }).collect();
    // The first blocks are in order, so that further ranges turn up after posting has begun.
    fastrand::Rng::with_seed(1).shuffle(&mut pieces[3000..]);
    // SAFETY: the pieces lie in the memory.
    unsafe { near.peer(&far).transfer(&Batch::read(far.region.id(), &pieces, soon())) }.unwrap();
    drop(prepared);
    assert!(memory == sent);
}

/// A listener that knows only the requests of release 0.1.0.
struct FirstRelease<T>(T);

impl Driver for FirstRelease<Rdma> {
    fn offer(&self) -> Vec<u8> {
        self.0.offer()
    }

    fn channel(&self, offer: &[u8], same_host: bool) -> Result<Box<dyn Channel>, String> {
        self.0.channel(offer, same_host)
    }

    fn service(&self, caller: Caller) -> Option<Box<dyn Service>> {
        Some(Box::new(FirstRelease(self.0.service(caller)?)))
    }

    fn expose(&self, region: &RegionInfo) {
        self.0.expose(region);
    }

    fn retire(&self, region: &RegionInfo) {
        self.0.retire(region);
    }
}

impl Service for FirstRelease<Box<dyn Service>> {
    fn answer(&mut self, request: &[u8]) -> Result<Reply, Refusal> {
        match codec::decode(request)? {
            RdmaRequest::KeysIfReady { .. } => Err(Refusal::Invalid("unknown variant".into())),
            _ => self.0.answer(request),
        }
    }
}

#[test]
fn a_peer_of_the_first_release_is_asked_for_keys_in_its_own_way() {
    let machine = || Machine::new(CLOUD, "node 0", &Options::default());
    let far = machine().start_through(false, |driver| Box::new(FirstRelease(driver)));
    machine().start(false).assert_settles_on(&far, ["mlx5_0 mlx5_1"; 2]);
}
