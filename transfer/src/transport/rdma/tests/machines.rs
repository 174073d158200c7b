//! The rails and paths that are chosen on each described machine.

use super::rig::{CLOUD, EIGHT_GPUS, GB200, Machine, only, pair};
use crate::transport::rdma::options::{GpuDirect, Options, Pairing};
use crate::transport::rdma::topology::Distance;
use crate::transport::rdma::verbs::Permission;
use crate::types::Place;

const COMPUTE: &str = "mlx5_0,mlx5_3,mlx5_4,mlx5_5,mlx5_6,mlx5_9,mlx5_10,mlx5_11";

#[test]
fn eight_gpus_each_use_their_own_nic() {
    for (gpu, nic) in COMPUTE.split(',').enumerate() {
        let [near, far] = pair(EIGHT_GPUS, [&format!("gpu {gpu}"); 2], &Options::default());
        near.assert_settles_on(&far, [nic; 2]);
        assert_eq!(near.machine.count(|nic| &nic.chains_lost), 0);
    }
}

#[test]
fn eight_gpus_stripe_host_memory_over_the_nics_of_its_node() {
    let [near, far] = pair(EIGHT_GPUS, ["node 1"; 2], &only(COMPUTE));
    near.assert_settles_on(&far, ["mlx5_6 mlx5_9 mlx5_10 mlx5_11"; 2]);
}

#[test]
fn eight_gpus_learn_from_one_crossed_pair_that_the_rails_are_isolated() {
    for (pairing, dead_pairs) in [(Pairing::Auto, 1), (Pairing::SameRail, 0)] {
        let options = Options { pairing, ..Options::default() };
        let [near, far] = pair(EIGHT_GPUS, ["gpu 5", "node 0"], &options);
        let another = Machine::new(EIGHT_GPUS, "node 0", &options).start(false);
        for far in [far, another] {
            near.assert_settles_on(&far, ["mlx5_9"; 2]);
        }
        assert_eq!(near.machine.count(|nic| &nic.chains_lost), dead_pairs, "{pairing:?}");
    }
}

#[test]
fn eight_gpus_keep_to_the_same_rail_although_the_storage_nics_cross() {
    let options = only("mlx5_0,mlx5_6,mlx5_1,mlx5_7");
    let [near, far] = pair(EIGHT_GPUS, ["node 0", "node 1"], &options);
    near.assert_settles_on(&far, ["mlx5_0 mlx5_6 mlx5_1 mlx5_7"; 2]);
    assert!(near.machine.nics.crossing.is_avoided());
}

#[test]
fn a_cloud_host_uses_both_nics_for_any_memory() {
    for memory in [["gpu 0", "gpu 1"], ["node 0", "gpu 0"]] {
        let [near, far] = pair(CLOUD, memory, &Options::default());
        near.assert_settles_on(&far, ["mlx5_0 mlx5_1"; 2]);
    }
}

#[test]
fn a_gb200_gpu_uses_the_nics_of_its_cpu_across_rails() {
    let [near, far] = pair(GB200, ["gpu 0", "gpu 3"], &only("mlx5_0,mlx5_1,mlx5_4,mlx5_5"));
    near.assert_settles_on(&far, ["mlx5_0 mlx5_1", "mlx5_4 mlx5_5"]);
    // Nothing tells a front-end NIC from the others, unless the settings leave it out.
    let [near, far] = pair(GB200, ["gpu 2"; 2], &Options::default());
    near.assert_settles_on(&far, ["mlx5_4 mlx5_5 mlx5_6"; 2]);
}

/// The NICs that may access GPU 1's memory. The others stage it.
fn direct_nics(description: &str, gpudirect: GpuDirect) -> String {
    let nics =
        Machine::new(description, "gpu 1", &Options { gpudirect, ..Options::default() }).nics;
    // SAFETY: it is never registered.
    let range = unsafe { nics.new_range(4096, 4096, Place::Gpu(1), Permission::Local) };
    let is_allowed = |&port: &usize| {
        let refusal = nics.check_allowed(&range, port).err();
        refusal.inspect(|it| assert!(it.to_string().contains("KVMESH_RDMA_GPUDIRECT"))).is_none()
    };
    let allowed = (0..nics.ports.len()).filter(is_allowed);
    allowed.map(|port| &*nics.ports[port].device.name).collect::<Vec<_>>().join(" ")
}

#[test]
fn gpudirect_follows_the_level() {
    let [switch, node] = [Distance::SameSwitch, Distance::SameNode].map(GpuDirect::Within);
    for (description, level, expected) in [
        (EIGHT_GPUS, GpuDirect::Nearest, "mlx5_3"),
        (EIGHT_GPUS, switch, "mlx5_3"),
        (EIGHT_GPUS, node, "mlx5_0 mlx5_1 mlx5_3 mlx5_4 mlx5_5"),
        (EIGHT_GPUS, GpuDirect::Off, ""),
        (GB200, GpuDirect::Nearest, "mlx5_0 mlx5_1 mlx5_2"),
        (GB200, switch, ""),
        (CLOUD, GpuDirect::Nearest, "mlx5_0 mlx5_1"),
        (CLOUD, node, ""),
    ] {
        assert_eq!(direct_nics(description, level), expected, "{level:?}");
    }
}
