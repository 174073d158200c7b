//! A verbs provider within the test's process. Its NICs report a ConnectX's limits, and can be
//! made to fail in ways that Soft-RoCE cannot. One that loses packets never says so, as with a long
//! timeout.

#![allow(
    unsafe_op_in_unsafe_fn,
    reason = "each function has the contract of the verb that it mocks"
)]

mod link;

use std::collections::BTreeMap;
use std::ffi::{c_char, c_int, c_uint, c_void};
use std::net::Ipv6Addr;
use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::{Duration, Instant};

use ibverbs_sys::ibv_wc_status::*;
use ibverbs_sys::*;
use parking_lot::{Mutex, RwLock};

pub use self::link::{Link, Timing};
use super::Device;
use super::device::GRH_REQUIRED;
use super::library::Verbs;
use crate::sys::memcpy::{self, Run};
use crate::sys::threads::poll_until;
use crate::transport::rdma::ports::SCRATCH_BYTES;

/// Faults of registration spare what is no larger: scratch pages and bounce buffers.
const SMALL_BYTES: u64 = 2 << 20;

#[derive(Default)]
pub struct Nic {
    pub name: String,
    pub gid: Option<Ipv6Addr>,
    pub infiniband: bool,
    pub requires_grh: bool,
    /// It reaches the NICs that have the same.
    pub network: String,

    pub loses_packets: AtomicBool,
    /// It loses only the chains that are longer than a probe.
    pub loses_bursts: AtomicBool,
    /// Registration does not return while this is set.
    pub is_slow_to_register: AtomicBool,
    /// Registration succeeds. Reading the memory then fails, and writes to it vanish, as on PCIe.
    pub cannot_access: AtomicBool,
    /// Polling finds nothing while this is set.
    pub holds_completions: AtomicBool,
    pub link: Mutex<Link>,

    pub registrations_begun: AtomicU64,
    pub queue_pairs_made: AtomicU64,
    pub chains_posted: AtomicU64,
    pub chains_lost: AtomicU64,
    /// As the caller and as the target.
    pub bytes_moved: AtomicU64,
    pub latest_access: AtomicU32,
    /// The service level, timeout and retries of the latest connection.
    pub latest_settings: Mutex<[u8; 3]>,
}

impl Nic {
    pub(in crate::transport::rdma) fn open(
        self: &Arc<Self>,
        index: usize,
        relaxed_ordering: bool,
    ) -> Arc<Device> {
        let raw = create(ibv_device::default(), self.clone());
        // SAFETY: the device is one of this provider's, and an open context does not refer to it.
        unsafe {
            let device = Device::open(&VERBS, raw, &self.name, index, relaxed_ordering);
            destroy::<_, Arc<Nic>>(raw);
            device.unwrap()
        }
    }
}

struct Registered {
    nic: Arc<Nic>,
    start: u64,
    iova: u64,
    length: u64,
}

/// A queue pair, with its completion queue.
struct End {
    nic: Arc<Nic>,
    /// Its index in the NIC's [`Link`].
    queue: usize,
    peer: AtomicU32,
    sends_grh: AtomicBool,
    is_broken: AtomicBool,
}

static NEXT_NUMBER: AtomicU32 = AtomicU32::new(1);
static REGIONS: RwLock<BTreeMap<u32, Registered>> = RwLock::new(BTreeMap::new());
static ENDS: RwLock<BTreeMap<u32, Arc<End>>> = RwLock::new(BTreeMap::new());

/// A verbs object, followed by what the provider keeps with it.
#[repr(C)]
struct Object<T, S>(T, S);

fn create<T, S>(raw: T, state: S) -> *mut T {
    Box::into_raw(Box::new(Object(raw, state))).cast()
}

unsafe extern "C" fn destroy<T, S>(raw: *mut T) -> c_int {
    drop(Box::from_raw(raw.cast::<Object<T, S>>()));
    0
}

unsafe fn nic_of<'a, T: 'a>(raw: *mut T) -> &'a Arc<Nic> {
    &(*raw.cast::<Object<T, Arc<Nic>>>()).1
}

unsafe fn end_of<'a, T: 'a>(raw: *mut T) -> &'a Arc<End> {
    &(*raw.cast::<Object<T, Arc<End>>>()).1
}

static VERBS: Verbs = Verbs {
    ibv_get_device_list: no_list,
    ibv_free_device_list: free_no_list,
    ibv_get_device_name: no_name,
    ibv_open_device: open_device,
    ibv_close_device: destroy::<_, Arc<Nic>>,
    ibv_query_device: query_device,
    ibv_query_port: query_port,
    _ibv_query_gid_table: query_gid_table,
    ibv_alloc_pd: alloc_pd,
    ibv_dealloc_pd: destroy::<_, Arc<Nic>>,
    ibv_reg_mr_iova2: reg_mr,
    ibv_reg_dmabuf_mr: no_dma_buf,
    ibv_dereg_mr: dereg_mr,
    ibv_create_cq: create_cq,
    ibv_destroy_cq: destroy::<_, Arc<End>>,
    ibv_create_qp: create_qp,
    ibv_modify_qp: modify_qp,
    ibv_destroy_qp: destroy_qp,
    ibv_wc_status_str: status_text,
};

extern "C" fn no_list(_: *mut c_int) -> *mut *mut ibv_device {
    null_mut()
}

extern "C" fn free_no_list(_: *mut *mut ibv_device) {}

extern "C" fn no_name(_: *mut ibv_device) -> *const c_char {
    c"".as_ptr()
}

extern "C" fn no_dma_buf(
    _: *mut ibv_pd,
    _: u64,
    _: usize,
    _: u64,
    _: c_int,
    _: c_int,
) -> *mut ibv_mr {
    null_mut()
}

extern "C" fn status_text(_: ibv_wc_status::Type) -> *const c_char {
    c"mock error".as_ptr()
}

unsafe extern "C" fn open_device(device: *mut ibv_device) -> *mut ibv_context {
    let mut context = ibv_context::default();
    context.ops.post_send = Some(post_send);
    context.ops.poll_cq = Some(poll_cq);
    create(context, nic_of(device).clone())
}

unsafe extern "C" fn query_device(_: *mut ibv_context, found: *mut ibv_device_attr) -> c_int {
    *found = ibv_device_attr {
        phys_port_cnt: 1,
        max_mr_size: u64::MAX,
        max_qp_init_rd_atom: 16,
        max_qp_rd_atom: 16,
        max_qp_wr: 32768,
        max_sge: 30,
        max_sge_rd: 30,
        max_cqe: 1 << 22,
        ..Default::default()
    };
    0
}

unsafe extern "C" fn query_port(
    context: *mut ibv_context,
    _: u8,
    found: *mut _compat_ibv_port_attr,
) -> c_int {
    let nic = nic_of(context);
    let layer = if nic.infiniband { IBV_LINK_LAYER_INFINIBAND } else { IBV_LINK_LAYER_ETHERNET };
    *found.cast() = ibv_port_attr {
        state: ibv_port_state::IBV_PORT_ACTIVE,
        active_mtu: IBV_MTU_4096,
        max_msg_sz: 1 << 30,
        gid_tbl_len: 1,
        link_layer: layer as u8,
        flags: if nic.requires_grh { GRH_REQUIRED } else { 0 },
        ..Default::default()
    };
    0
}

unsafe extern "C" fn query_gid_table(
    context: *mut ibv_context,
    table: *mut ibv_gid_entry,
    _: usize,
    _: u32,
    _: usize,
) -> isize {
    let nic = nic_of(context);
    let Some(gid) = nic.gid else { return 0 };
    let gid_type = if nic.infiniband { IBV_GID_TYPE_IB } else { IBV_GID_TYPE_ROCE_V2 };
    *table = ibv_gid_entry {
        gid: ibv_gid { raw: gid.octets() },
        port_num: 1,
        gid_type,
        ..Default::default()
    };
    1
}

unsafe extern "C" fn alloc_pd(context: *mut ibv_context) -> *mut ibv_pd {
    create(ibv_pd::default(), nic_of(context).clone())
}

unsafe extern "C" fn reg_mr(
    domain: *mut ibv_pd,
    start: *mut c_void,
    length: usize,
    iova: u64,
    access: c_uint,
) -> *mut ibv_mr {
    let (nic, length) = (nic_of(domain).clone(), length as u64);
    if length > SMALL_BYTES {
        nic.registrations_begun.fetch_add(1, SeqCst);
        // The limit lets a test that has failed end.
        let limit = Instant::now() + Duration::from_secs(120);
        poll_until(Some(limit), || !nic.is_slow_to_register.load(SeqCst));
    }
    nic.latest_access.store(access, SeqCst);
    let key = NEXT_NUMBER.fetch_add(1, SeqCst);
    REGIONS.write().insert(key, Registered { nic, start: start as u64, iova, length });
    create(ibv_mr { lkey: key, rkey: key, ..Default::default() }, ())
}

unsafe extern "C" fn dereg_mr(region: *mut ibv_mr) -> c_int {
    REGIONS.write().remove(&(*region).lkey);
    destroy::<_, ()>(region)
}

unsafe extern "C" fn create_cq(
    context: *mut ibv_context,
    _: c_int,
    _: *mut c_void,
    _: *mut ibv_comp_channel,
    _: c_int,
) -> *mut ibv_cq {
    let (nic, mut link) = (nic_of(context).clone(), nic_of(context).link.lock());
    link.queues.push(Default::default());
    let (peer, sends_grh, is_broken) = Default::default();
    let end = End { nic, queue: link.queues.len() - 1, peer, sends_grh, is_broken };
    create(ibv_cq::default(), Arc::new(end))
}

unsafe extern "C" fn create_qp(_: *mut ibv_pd, wanted: *mut ibv_qp_init_attr) -> *mut ibv_qp {
    let (end, qp_num) = (end_of((*wanted).send_cq), NEXT_NUMBER.fetch_add(1, SeqCst));
    end.nic.queue_pairs_made.fetch_add(1, SeqCst);
    ENDS.write().insert(qp_num, end.clone());
    create(ibv_qp { qp_num, ..Default::default() }, end.clone())
}

unsafe extern "C" fn modify_qp(pair: *mut ibv_qp, wanted: *mut ibv_qp_attr, _: c_int) -> c_int {
    let (end, wanted) = (end_of(pair), &*wanted);
    let sends_grh = wanted.ah_attr.is_global != 0;
    if !sends_grh && (end.nic.requires_grh || !end.nic.infiniband) {
        return libc::EINVAL;
    }
    end.peer.store(wanted.dest_qp_num, SeqCst);
    end.sends_grh.store(sends_grh, SeqCst);
    end.nic.link.lock().queues[end.queue].depth = wanted.max_rd_atomic;
    *end.nic.latest_settings.lock() = [wanted.ah_attr.sl, wanted.timeout, wanted.retry_cnt];
    0
}

unsafe extern "C" fn destroy_qp(pair: *mut ibv_qp) -> c_int {
    ENDS.write().remove(&(*pair).qp_num);
    destroy::<_, Arc<End>>(pair)
}

unsafe extern "C" fn post_send(
    pair: *mut ibv_qp,
    first: *mut ibv_send_wr,
    _: *mut *mut ibv_send_wr,
) -> c_int {
    let (end, ends) = (end_of(pair), ENDS.read());
    end.nic.chains_posted.fetch_add(1, SeqCst);
    let peer = ends.get(&end.peer.load(SeqCst)).filter(|it| end.reaches(it) && it.reaches(end));
    let is_lost = end.nic.loses_bursts.load(SeqCst) && (*(*first).sg_list).length > SCRATCH_BYTES;
    let Some(peer) = peer.filter(|_| !is_lost && !end.is_broken.load(SeqCst)) else {
        end.is_broken.store(true, SeqCst);
        end.nic.chains_lost.fetch_add(1, SeqCst);
        return 0;
    };
    let (mut link, mut total) = (end.nic.link.lock(), 0);
    link.catch_up();
    for request in std::iter::successors(first.as_ref(), |request| request.next.as_ref()) {
        let sges = std::slice::from_raw_parts(request.sg_list, request.num_sge as usize);
        let bytes = sges.iter().map(|sge| u64::from(sge.length)).sum();
        let is_signalled = request.send_flags & ibv_send_flags::IBV_SEND_SIGNALED.0 != 0;
        total += bytes;
        let status = match link.timing {
            Timing::Copy => {
                copy(&end.nic, &peer.nic, request, sges).err().unwrap_or(IBV_WC_SUCCESS)
            }
            Timing::AtOnce => IBV_WC_SUCCESS,
            Timing::RealTime(_) | Timing::Simulated => {
                link.submit(end.queue, bytes, is_signalled);
                continue;
            }
        };
        if is_signalled || status != IBV_WC_SUCCESS {
            link.queues[end.queue].completions.push_back(status);
        }
        if status != IBV_WC_SUCCESS {
            end.is_broken.store(true, SeqCst);
            return 0;
        }
    }
    for nic in [&end.nic, &peer.nic] {
        nic.bytes_moved.fetch_add(total, SeqCst);
    }
    0
}

unsafe extern "C" fn poll_cq(queue: *mut ibv_cq, _: c_int, entry: *mut ibv_wc) -> c_int {
    let end = end_of(queue);
    if end.nic.holds_completions.load(SeqCst) {
        return 0;
    }
    let Some(status) = end.nic.link.lock().poll(end.queue) else { return 0 };
    // The bindings keep the field private. It follows the request's 64-bit id.
    *entry.cast::<u64>().add(1).cast() = status;
    1
}

impl End {
    fn reaches(&self, other: &End) -> bool {
        self.nic.network == other.nic.network
            && !self.nic.loses_packets.load(SeqCst)
            && (self.sends_grh.load(SeqCst) || !other.nic.requires_grh)
    }
}

unsafe fn copy(
    near: &Arc<Nic>,
    far: &Arc<Nic>,
    request: &ibv_send_wr,
    sges: &[ibv_sge],
) -> Result<(), ibv_wc_status::Type> {
    let regions = REGIONS.read();
    let translate = |nic: &Arc<Nic>, key: u32, iova: u64, length: u64| {
        let region = regions.get(&key).filter(|region| Arc::ptr_eq(&region.nic, nic))?;
        let offset = iova.checked_sub(region.iova).filter(|it| it + length <= region.length)?;
        let is_blocked = region.length > SMALL_BYTES && nic.cannot_access.load(SeqCst);
        Some((!is_blocked).then_some(region.start + offset))
    };
    let (mut remote, rkey) = (request.wr.rdma.remote_addr, request.wr.rdma.rkey);
    for sge in sges {
        let length = u64::from(sge.length);
        let ours = translate(near, sge.lkey, sge.addr, length).ok_or(IBV_WC_LOC_PROT_ERR)?;
        let theirs = translate(far, rkey, remote, length).ok_or(IBV_WC_REM_ACCESS_ERR)?;
        let is_write = request.opcode == ibv_wr_opcode::IBV_WR_RDMA_WRITE;
        let (from, to) = if is_write { (ours, theirs) } else { (theirs, ours) };
        let from =
            from.ok_or(if is_write { IBV_WC_LOC_PROT_ERR } else { IBV_WC_REM_ACCESS_ERR })?;
        memcpy::cached(to.map(|to| Run { from, to, length }).into_iter());
        remote += length;
    }
    Ok(())
}
