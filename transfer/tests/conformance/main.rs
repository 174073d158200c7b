//! One suite for every transport, run between real processes.
//!
//! `cargo test -p kvmesh-transfer --test conformance -- --include-ignored nvlink::` runs it for a
//! transport that needs hardware, and `scripts/test-two-hosts` between two hosts.

// The engine's raw-pointer calls are under test.
#![allow(unsafe_code)]

mod actor;
mod bytes;
mod engine;
mod fencing;
mod gpu;
mod gpu_regions;
mod lifetime;
mod memory;
mod rig;
mod speed;

use kvmesh_transfer::Transport::*;
use memory::Kind::*;
use rig::Setup;

macro_rules! cases {
    ($setup:expr, $needs:tt, $($module:ident::$case:ident),* $(,)?) => {
        $(cases!(@one $setup, $needs, $module::$case);)*
    };
    (@one $setup:expr, [$($needs:literal)?], $module:ident::$case:ident) => {
        #[test]
        $(#[ignore = $needs])?
        fn $case() {
            let _sharing = rig::MACHINE.read_recursive();
            crate::$module::$case($setup);
        }
    };
}

macro_rules! suite {
    ($name:ident, $transport:expr, $local:expr, $remote:expr, $needs:tt) => {
        mod $name {
            use super::*;

            cases! {
                Setup { transport: $transport, local: $local, remote: $remote },
                $needs,
                bytes::pieces_of_any_alignment_land_and_touch_nothing_else,
                bytes::shuffled_pages_and_large_pieces_land,
                bytes::empty_batches_and_pieces_succeed,
                bytes::a_write_outside_the_region_fails_whole_and_the_next_works,
                bytes::concurrent_callers_share_a_peer,
                bytes::an_engine_can_be_its_own_peer,
                bytes::raw_addresses_reach_several_regions,
                bytes::one_batch_reaches_many_regions_and_fails_if_one_is_gone,
                bytes::a_notice_follows_its_bytes,
                bytes::a_read_that_timed_out_leaves_the_buffer_alone,
                bytes::a_cancelled_write_never_sends_later_contents,
                fencing::a_fence_refuses_its_epoch_and_no_other,
                fencing::a_paused_writer_lands_nothing_after_the_fence,
                fencing::a_killed_writer_is_fenced,
                fencing::a_revoked_peer_lands_nothing_until_it_resumes,
                fencing::a_retired_region_is_left_alone,
                lifetime::a_replaced_region_is_never_reached,
                lifetime::a_restarted_peer_is_never_mistaken_for_the_old_one,
                lifetime::peers_that_die_leave_nothing_behind,
            }
        }
    };
}

suite!(shm, Shm, Heap, Allocated, []);
suite!(tcp, Tcp, Heap, Heap, []);
suite!(rdma, Rdma, Heap, Allocated, ["needs RDMA devices: run scripts/test-rdma"]);
suite!(nvlink, Nvlink, Cuda, Cuda, ["needs an NVIDIA GPU"]);
suite!(mnnvl, Mnnvl, Cuda, Vmm, ["needs an NVIDIA GPU"]);
suite!(shm_gpu, Shm, Cuda, Allocated, ["needs an NVIDIA GPU"]);
suite!(tcp_gpu, Tcp, Cuda, AllocatedGpu, ["needs an NVIDIA GPU"]);
suite!(rdma_gpu, Rdma, Cuda, Cuda, ["needs an NVIDIA GPU and an RDMA NIC with GPUDirect"]);
