//! Reliable-connected (RC) queue pairs.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;

use ibverbs_sys::{self as sys, ibv_qp_attr_mask as mask, ibv_qp_state as state};
use serde::{Deserialize, Serialize};

use super::{Device, Key, Owned, PortState, check};
use crate::transport::rdma::gid::Gid;
use crate::transport::rdma::limits::{Limits, MTUS, Negotiated};
use crate::transport::rdma::options::Options;

const HOP_LIMIT: u8 = 64;
const SEQUENCE_NUMBERS: u32 = 1 << 24;

/// Set in [`Endpoint::first_sequence`] by a port that needs a global route header on the packets
/// that it receives. The message cannot grow, and every release ignores the bits above the number.
const NEEDS_GRH: u32 = SEQUENCE_NUMBERS;

pub(in crate::transport::rdma) type Sge = sys::ibv_sge;

/// What one end of a connection tells the other.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(in crate::transport::rdma) struct Endpoint {
    pub gid: Ipv6Addr,
    pub lid: u16,
    pub queue_pair: u32,
    pub first_sequence: u32,
    pub limits: Limits,
}

/// How a port addresses its packets.
pub(in crate::transport::rdma) struct Route {
    pub gid: Gid,
    /// Whether they carry GIDs. Within one InfiniBand subnet, LIDs are usually enough.
    pub needs_grh: bool,
}

/// One read or write: local pieces, and one run of the peer's memory.
#[derive(Clone, Debug)]
pub(in crate::transport::rdma) struct WorkRequest {
    pub write: bool,
    /// Indices into the list of pieces that is posted with it.
    pub sges: std::ops::Range<usize>,
    pub remote: Key,
}

/// The end of a chain of requests.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::transport::rdma) enum Completion {
    Done,
    /// The peer's NIC has no such memory, or cannot access it.
    Denied,
    /// The same of this NIC and the local memory.
    LocalFault,
    Failed(&'static str),
}

impl Completion {
    pub fn describe(self) -> &'static str {
        match self {
            Self::Done => "success",
            Self::Denied => "remote access error",
            Self::LocalFault => "local protection error",
            Self::Failed(cause) => cause,
        }
    }
}

/// Room for a chain in the library's form, so that posting allocates nothing.
#[derive(Default)]
struct SendList(Vec<sys::ibv_send_wr>);

// SAFETY: its pointers are used only within the call that sets them.
unsafe impl Send for SendList {}

/// One end of a connection, with a completion queue of its own. Dropping it is a fence: from then
/// on the NIC neither reads nor writes this host's memory on its behalf.
pub(in crate::transport::rdma) struct QueuePair {
    // Fields drop in order.
    raw: Owned<sys::ibv_qp>,
    completions: Owned<sys::ibv_cq>,
    device: Arc<Device>,
    port: u8,
    first_sequence: u32,
    /// Whether the other end may read and write through it.
    serves: bool,
    list: SendList,
}

impl QueuePair {
    /// The end that posts requests.
    pub fn initiator(device: &Arc<Device>, port: u8, negotiated: &Negotiated) -> io::Result<Self> {
        Self::new(device, port, negotiated.requests, negotiated.write_sges, false)
    }

    /// The end that only answers.
    pub fn target(device: &Arc<Device>, port: u8) -> io::Result<Self> {
        Self::new(device, port, 1, 1, true)
    }

    fn new(
        device: &Arc<Device>,
        port: u8,
        requests: u32,
        sges: u32,
        serves: bool,
    ) -> io::Result<Self> {
        let (verbs, context) = (device.verbs, device.context.as_ptr());
        // SAFETY: each object is paired with its destructor, and dropped before what it uses.
        let (completions, raw) = unsafe {
            let raw = (verbs.ibv_create_cq)(context, requests as i32, null_mut(), null_mut(), 0);
            let completions = Owned::new(raw, verbs.ibv_destroy_cq)?;
            let mut wanted = sys::ibv_qp_init_attr {
                send_cq: raw,
                recv_cq: raw,
                cap: sys::ibv_qp_cap {
                    max_send_wr: requests,
                    max_send_sge: sges,
                    max_recv_wr: 1,
                    max_recv_sge: 1,
                    max_inline_data: 0,
                },
                qp_type: sys::ibv_qp_type::IBV_QPT_RC,
                ..Default::default()
            };
            let raw = (verbs.ibv_create_qp)(device.domain.as_ptr(), &mut wanted);
            (completions, Owned::new(raw, verbs.ibv_destroy_qp)?)
        };
        // Numbers of queue pairs get reused. A random start keeps a new one from accepting the
        // packets of a writer that was fenced.
        let first_sequence = fastrand::u32(..SEQUENCE_NUMBERS);
        Ok(Self {
            raw,
            completions,
            device: device.clone(),
            port,
            first_sequence,
            serves,
            list: SendList::default(),
        })
    }

    pub fn endpoint(&self, port: &PortState, route: &Route) -> Endpoint {
        // SAFETY: the queue pair is alive, and its number never changes.
        let queue_pair = unsafe { (*self.raw.as_ptr()).qp_num };
        let first_sequence = self.first_sequence | if route.needs_grh { NEEDS_GRH } else { 0 };
        Endpoint {
            gid: route.gid.address,
            lid: port.lid,
            queue_pair,
            first_sequence,
            limits: port.limits,
        }
    }

    /// Joins this end to `peer`.
    pub fn connect(
        &self,
        peer: &Endpoint,
        negotiated: &Negotiated,
        route: &Route,
        options: &Options,
    ) -> io::Result<()> {
        let remote_access = sys::ibv_access_flags::IBV_ACCESS_REMOTE_READ
            | sys::ibv_access_flags::IBV_ACCESS_REMOTE_WRITE;
        let (reads_issued, reads_answered) =
            if self.serves { (0, negotiated.read_depth) } else { (negotiated.read_depth, 0) };
        let mut settings = sys::ibv_qp_attr {
            port_num: self.port,
            qp_access_flags: if self.serves { remote_access.0 } else { 0 },
            path_mtu: MTUS.partition_point(|&mtu| mtu <= negotiated.mtu_bytes) as u32,
            dest_qp_num: peer.queue_pair,
            rq_psn: peer.first_sequence % SEQUENCE_NUMBERS,
            sq_psn: self.first_sequence,
            max_rd_atomic: reads_issued,
            max_dest_rd_atomic: reads_answered,
            timeout: options.timeout_exponent,
            retry_cnt: options.retries,
            ah_attr: sys::ibv_ah_attr {
                port_num: self.port,
                dlid: peer.lid,
                sl: options.service_level,
                is_global: (route.needs_grh || peer.first_sequence & NEEDS_GRH != 0).into(),
                grh: sys::ibv_global_route {
                    dgid: sys::ibv_gid { raw: peer.gid.octets() },
                    sgid_index: route.gid.index,
                    hop_limit: HOP_LIMIT,
                    traffic_class: options.traffic_class,
                    flow_label: 0,
                },
                ..Default::default()
            },
            ..Default::default()
        };
        let to_init = mask::IBV_QP_PKEY_INDEX | mask::IBV_QP_PORT | mask::IBV_QP_ACCESS_FLAGS;
        let to_receive = mask::IBV_QP_AV
            | mask::IBV_QP_PATH_MTU
            | mask::IBV_QP_DEST_QPN
            | mask::IBV_QP_RQ_PSN
            | mask::IBV_QP_MAX_DEST_RD_ATOMIC
            | mask::IBV_QP_MIN_RNR_TIMER;
        let to_send = mask::IBV_QP_SQ_PSN
            | mask::IBV_QP_MAX_QP_RD_ATOMIC
            | mask::IBV_QP_TIMEOUT
            | mask::IBV_QP_RETRY_CNT
            | mask::IBV_QP_RNR_RETRY;
        for (next, fields) in [
            (state::IBV_QPS_INIT, to_init),
            (state::IBV_QPS_RTR, to_receive),
            (state::IBV_QPS_RTS, to_send),
        ] {
            settings.qp_state = next;
            let fields = (fields | mask::IBV_QP_STATE).0 as i32;
            // SAFETY: the queue pair is alive, and `settings` outlives the call.
            check(unsafe {
                (self.device.verbs.ibv_modify_qp)(self.raw.as_ptr(), &mut settings, fields)
            })?;
        }
        Ok(())
    }

    /// Posts `requests` with one doorbell. They finish in order, so only the last is signalled.
    /// After an error some may have been posted, and the queue pair must be dropped.
    ///
    /// # Safety
    /// The memory in `sges` is the NIC's to read or write, as each request says, until the chain
    /// has completed or this queue pair is dropped.
    pub unsafe fn post(&mut self, requests: &[WorkRequest], sges: &[Sge]) -> io::Result<()> {
        let chain = &mut self.list.0;
        chain.clear();
        chain.extend(requests.iter().map(|one| work_request(one, sges)));
        let Some(last) = chain.last_mut() else { return Ok(()) };
        last.send_flags = sys::ibv_send_flags::IBV_SEND_SIGNALED.0;
        let (first, mut refused) = (chain.as_mut_ptr(), null_mut());
        // SAFETY: the links stay inside `chain`, and the provider copies it and `sges` before it
        // returns. The caller vouches for the memory that they describe.
        unsafe {
            for index in 1..requests.len() {
                (*first.add(index - 1)).next = first.add(index);
            }
            let post = (*self.device.context.as_ptr()).ops.post_send;
            check(post.ok_or(io::ErrorKind::Unsupported)?(self.raw.as_ptr(), first, &mut refused))
        }
    }

    /// How the oldest chain ended, if it has. After anything but `Done` the connection is dead.
    pub fn poll(&mut self) -> Option<Completion> {
        use sys::ibv_wc_status::{IBV_WC_LOC_PROT_ERR, IBV_WC_REM_ACCESS_ERR, IBV_WC_REM_OP_ERR};
        let mut entry = sys::ibv_wc::default();
        // SAFETY: the queue is alive, and `entry` has room for the one completion asked for.
        let found = unsafe {
            let poll = (*self.device.context.as_ptr()).ops.poll_cq;
            poll.map_or(-1, |poll| poll(self.completions.as_ptr(), 1, &mut entry))
        };
        match (found, entry.error()) {
            (0, _) => None,
            (..0, _) => Some(Completion::Failed("the completion queue broke")),
            (_, None) => Some(Completion::Done),
            (_, Some((IBV_WC_REM_ACCESS_ERR | IBV_WC_REM_OP_ERR, _))) => Some(Completion::Denied),
            (_, Some((IBV_WC_LOC_PROT_ERR, _))) => Some(Completion::LocalFault),
            (_, Some((status, _))) => {
                // SAFETY: it returns a static string for any status.
                let name = unsafe { CStr::from_ptr((self.device.verbs.ibv_wc_status_str)(status)) };
                Some(Completion::Failed(name.to_str().unwrap_or_default()))
            }
        }
    }
}

fn work_request(request: &WorkRequest, sges: &[Sge]) -> sys::ibv_send_wr {
    let sges = &sges[request.sges.clone()];
    let mut work = sys::ibv_send_wr {
        sg_list: sges.as_ptr().cast_mut(),
        num_sge: sges.len() as i32,
        opcode: match request.write {
            true => sys::ibv_wr_opcode::IBV_WR_RDMA_WRITE,
            false => sys::ibv_wr_opcode::IBV_WR_RDMA_READ,
        },
        ..Default::default()
    };
    work.wr.rdma.remote_addr = request.remote.address;
    work.wr.rdma.rkey = request.remote.key;
    work
}
