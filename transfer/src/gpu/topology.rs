//! Peer access between the GPUs of a host, which is queried before use.

use std::ffi::c_int;

use cudarc::driver::sys::CUresult;

use super::device::{Device, devices, uuid, within};
use super::driver::{check, cu, status};
use crate::{Error, Result};

/// The driver's peer access calls, as a trait so that tests can describe other hosts.
pub(crate) trait Topology {
    fn can_access(&self, from: u32, to: u32) -> Result<bool>;
    fn enable(&self, from: u32, to: u32) -> Result<CUresult>;
}

/// This process's GPUs.
pub(crate) struct Visible;

impl Visible {
    /// This process's number for a GPU, if it can see it.
    pub fn find(wanted: [u8; 16]) -> Result<Option<u32>> {
        Ok((0..devices()?).find(|device| uuid(*device).is_ok_and(|uuid| uuid == wanted)))
    }
}

impl Topology for Visible {
    fn can_access(&self, from: u32, to: u32) -> Result<bool> {
        let mut able = 0;
        // SAFETY: the first argument is a valid out-pointer.
        unsafe { cu!(cuDeviceCanAccessPeer(&mut able, from as c_int, to as c_int))? };
        Ok(able != 0)
    }

    fn enable(&self, from: u32, to: u32) -> Result<CUresult> {
        let context = Device::get(to)?.context;
        // SAFETY: the context is never released.
        within(from, || Ok(unsafe { status!(cuCtxEnablePeerAccess(context, 0)) }))
    }
}

/// Declines unless GPU `near` and GPU `far` can reach each other's memory. This creates no context.
pub(crate) fn check_access(topology: &impl Topology, near: u32, far: u32) -> Result<()> {
    for (from, to) in [(near, far), (far, near)] {
        if from != to && !topology.can_access(from, to)? {
            return Err(Error::declined(format_args!(
                "GPU {from} has no peer access to GPU {to}; see `nvidia-smi topo -p2p r`"
            )));
        }
    }
    Ok(())
}

/// Lets GPU `near` reach this process's own allocations on GPU `far`. It keeps a context on `far`,
/// which takes much of that GPU's memory. Imports need none: they are given access as they are
/// mapped.
pub(crate) fn enable_access(topology: &impl Topology, near: u32, far: u32) -> Result<()> {
    if near == far {
        return Ok(());
    }
    match topology.enable(near, far)? {
        CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED => Ok(()),
        status => check("cuCtxEnablePeerAccess", status).map_err(Error::declined),
    }
}

#[cfg(test)]
mod tests {
    use std::cell::RefCell;

    use super::*;
    use crate::ErrorKind;

    struct Described {
        links: &'static [(u32, u32)],
        answer: CUresult,
        enabled: RefCell<Vec<(u32, u32)>>,
    }

    fn described(links: &'static [(u32, u32)], answer: CUresult) -> Described {
        Described { links, answer, enabled: RefCell::default() }
    }

    impl Topology for Described {
        fn can_access(&self, from: u32, to: u32) -> Result<bool> {
            Ok(self.links.contains(&(from, to)))
        }

        fn enable(&self, from: u32, to: u32) -> Result<CUresult> {
            self.enabled.borrow_mut().push((from, to));
            Ok(self.answer)
        }
    }

    #[test]
    fn checking_access_enables_nothing() {
        let host = described(&[(0, 1), (1, 0)], CUresult::CUDA_SUCCESS);
        check_access(&host, 0, 1).unwrap();
        check_access(&host, 2, 2).unwrap();
        assert!(host.enabled.borrow().is_empty());
    }

    #[test]
    fn access_is_enabled_one_way_even_if_it_already_was() {
        for answer in [CUresult::CUDA_SUCCESS, CUresult::CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED] {
            let host = described(&[(0, 1), (1, 0)], answer);
            enable_access(&host, 0, 1).unwrap();
            enable_access(&host, 2, 2).unwrap();
            assert_eq!(*host.enabled.borrow(), [(0, 1)]);
        }
    }

    #[test]
    fn a_pair_without_access_either_way_is_left_to_another_transport() {
        for links in [&[][..], &[(0, 1)], &[(1, 0)]] {
            let host = described(links, CUresult::CUDA_SUCCESS);
            let error = check_access(&host, 0, 1).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::NoTransport);
            assert!(error.to_string().contains("no peer access"), "{error}");
            assert!(host.enabled.borrow().is_empty());
        }
    }

    #[test]
    fn a_gpu_with_too_many_peers_is_left_to_another_transport() {
        let host = described(&[(0, 1), (1, 0)], CUresult::CUDA_ERROR_TOO_MANY_PEERS);
        assert_eq!(enable_access(&host, 0, 1).unwrap_err().kind(), ErrorKind::NoTransport);
    }
}
