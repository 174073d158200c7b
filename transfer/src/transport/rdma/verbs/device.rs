//! Devices and their ports.

use std::ffi::CStr;
use std::io;
use std::net::Ipv6Addr;
use std::sync::Arc;

use ibverbs_sys as sys;

use super::library::{Verbs, verbs};
use super::{Owned, check};
use crate::transport::rdma::fault;
use crate::transport::rdma::gid::{Gid, GidKind};
use crate::transport::rdma::limits::{Limits, MTUS};
use crate::{Error, Result};

/// `IBV_QPF_GRH_REQUIRED`, which the bindings lack.
pub(super) const GRH_REQUIRED: u8 = 1;

/// An open device, with the one protection domain that we use on it.
pub(in crate::transport::rdma) struct Device {
    pub name: String,
    /// Its place among the devices that were opened together.
    pub index: usize,
    /// Whether its memory regions allow PCIe relaxed ordering.
    pub(super) relaxed_ordering: bool,
    pub(super) verbs: &'static Verbs,
    attributes: sys::ibv_device_attr,
    // Fields drop in order.
    pub(super) domain: Owned<sys::ibv_pd>,
    pub(super) context: Owned<sys::ibv_context>,
}

/// A port as it is at one moment. Its MTU and GIDs change as its interface does.
pub(in crate::transport::rdma) struct PortState {
    pub active: bool,
    pub infiniband: bool,
    /// Whether packets need a global route header even within a subnet, as on some virtual
    /// functions.
    pub requires_grh: bool,
    pub lid: u16,
    pub limits: Limits,
    pub gids: Vec<Gid>,
}

impl Device {
    /// Opens each device whose name is `wanted`.
    pub fn open_all(
        wanted: impl Fn(&str) -> bool,
        relaxed_ordering: bool,
    ) -> Result<Vec<Result<Arc<Self>>>> {
        let verbs = verbs()?;
        let mut count = 0;
        // SAFETY: `count` outlives the call.
        let list = unsafe { (verbs.ibv_get_device_list)(&mut count) };
        if list.is_null() {
            let error = io::Error::last_os_error();
            return match error.raw_os_error() {
                Some(libc::ENOSYS) => Ok(Vec::new()),
                _ => Err(fault::verb("this host", "list RDMA devices", &error)),
            };
        }
        // SAFETY: the list holds `count` devices, which with their names are valid until it is
        // freed. Those that were opened stay valid after that.
        unsafe {
            let opened = std::slice::from_raw_parts(list, count as usize)
                .iter()
                .map(|&raw| {
                    (raw, CStr::from_ptr((verbs.ibv_get_device_name)(raw)).to_string_lossy())
                })
                .filter(|(_, name)| wanted(name))
                .enumerate()
                .map(|(index, (raw, name))| Self::open(verbs, raw, &name, index, relaxed_ordering))
                .collect();
            (verbs.ibv_free_device_list)(list);
            Ok(opened)
        }
    }

    /// # Safety
    /// `raw` comes from a device list that has not been freed.
    pub(super) unsafe fn open(
        verbs: &'static Verbs,
        raw: *mut sys::ibv_device,
        name: &str,
        index: usize,
        relaxed_ordering: bool,
    ) -> Result<Arc<Self>> {
        let failed = |error| fault::verb(name, "open verbs", &error);
        let mut attributes = sys::ibv_device_attr::default();
        // SAFETY: `raw` is valid, each object is paired with its destructor, and `Device` drops
        // the domain before the context.
        unsafe {
            if (*raw).transport_type != sys::IBV_TRANSPORT_IB {
                return Err(Error::declined(format_args!(
                    "{name} is neither InfiniBand nor RoCE, and kvmesh cannot use AWS EFA or iWARP; \
                     choose other devices with KVMESH_RDMA_DEVICES, or if there are none, leave \
                     rdma out of KVMESH_TRANSPORT: tcp then carries the traffic between hosts"
                )));
            }
            let context =
                Owned::new((verbs.ibv_open_device)(raw), verbs.ibv_close_device).map_err(failed)?;
            check((verbs.ibv_query_device)(context.as_ptr(), &mut attributes)).map_err(failed)?;
            let domain = Owned::new((verbs.ibv_alloc_pd)(context.as_ptr()), verbs.ibv_dealloc_pd)
                .map_err(failed)?;
            Ok(Arc::new(Self {
                name: name.to_owned(),
                index,
                relaxed_ordering,
                verbs,
                attributes,
                domain,
                context,
            }))
        }
    }

    pub fn port_numbers(&self) -> impl Iterator<Item = u8> + use<> {
        1..=self.attributes.phys_port_cnt
    }

    /// The most that one memory region may cover.
    pub fn max_region_bytes(&self) -> u64 {
        self.attributes.max_mr_size
    }

    pub fn port(&self, number: u8) -> Result<PortState> {
        let failed = |error| fault::verb(&self.name, &format!("query port {number}"), &error);
        let port = self.query(number).map_err(failed)?;
        let device = &self.attributes;
        let count = |reported: i32| reported.max(0) as u32;
        Ok(PortState {
            active: port.state == sys::ibv_port_state::IBV_PORT_ACTIVE,
            infiniband: u32::from(port.link_layer) != sys::IBV_LINK_LAYER_ETHERNET,
            requires_grh: port.flags & GRH_REQUIRED != 0,
            lid: port.lid,
            limits: Limits {
                reads_issued: count(device.max_qp_init_rd_atom),
                reads_answered: count(device.max_qp_rd_atom),
                requests: count(device.max_qp_wr),
                write_sges: count(device.max_sge),
                read_sges: count(device.max_sge_rd),
                completions: count(device.max_cqe),
                mtu_bytes: *MTUS.get((port.active_mtu as usize).wrapping_sub(1)).unwrap_or(&0),
                message_bytes: port.max_msg_sz,
            },
            gids: self.gids(number, count(port.gid_tbl_len) as usize).map_err(failed)?,
        })
    }

    pub fn is_active(&self, number: u8) -> bool {
        self.query(number).is_ok_and(|port| port.state == sys::ibv_port_state::IBV_PORT_ACTIVE)
    }

    fn query(&self, number: u8) -> io::Result<sys::ibv_port_attr> {
        let mut port = sys::ibv_port_attr::default();
        // SAFETY: the exported function fills at most an `ibv_port_attr`.
        check(unsafe {
            (self.verbs.ibv_query_port)(self.context.as_ptr(), number, (&raw mut port).cast())
        })?;
        Ok(port)
    }

    fn gids(&self, port: u8, entries_per_port: usize) -> io::Result<Vec<Gid>> {
        let room = entries_per_port.max(1) * usize::from(self.attributes.phys_port_cnt);
        // The kernel takes the table's size in bytes as a 16-bit number.
        let room = room.min(usize::from(u16::MAX) / size_of::<sys::ibv_gid_entry>());
        let mut table = vec![sys::ibv_gid_entry::default(); room];
        // SAFETY: `table` has `room` entries of the size given.
        let filled = unsafe {
            (self.verbs._ibv_query_gid_table)(
                self.context.as_ptr(),
                table.as_mut_ptr(),
                room,
                0,
                size_of::<sys::ibv_gid_entry>(),
            )
        };
        check(filled.min(0) as i32)?;
        let entries = table.iter().take(filled as usize);
        Ok(entries.filter(|entry| entry.port_num == u32::from(port)).filter_map(gid).collect())
    }
}

fn gid(entry: &sys::ibv_gid_entry) -> Option<Gid> {
    let kind = match entry.gid_type {
        sys::IBV_GID_TYPE_IB => GidKind::InfiniBand,
        sys::IBV_GID_TYPE_ROCE_V1 => GidKind::RoceV1,
        sys::IBV_GID_TYPE_ROCE_V2 => GidKind::RoceV2,
        _ => return None,
    };
    // SAFETY: both views of the union are the same sixteen bytes.
    let address = Ipv6Addr::from(unsafe { entry.gid.raw });
    Some(Gid { index: entry.gid_index.try_into().ok()?, address, kind })
}
