//! `nvlink` and `mnnvl` within one host, fenced by the connection's shared fence words.

use std::sync::Arc;

use smallvec::SmallVec;

use super::share::{self, Handles, Import, between_gpus, copy};
use crate::transport::mapped::{Imports, RegionKey, with_permits};
use crate::transport::{Channel, Context, Job};
use crate::types::{Place, Sharing};
use crate::{RegionInfo, Result, Transport};

pub(super) struct SameHost {
    transport: Transport,
    handles: &'static dyn Handles,
    same_process: bool,
    imports: Imports<(RegionKey, Place), Import>,
}

impl SameHost {
    pub fn new(transport: Transport, handles: &'static dyn Handles, same_process: bool) -> Self {
        Self { transport, handles, same_process, imports: Imports::new() }
    }

    fn import(&self, context: &dyn Context, job: &Job) -> Result<SmallVec<[Arc<Import>; 1]>> {
        let Self { transport, handles, same_process, .. } = *self;
        let import = |it: &_| share::import(context, job, it, transport, handles, same_process);
        self.imports.all(context, job, |region| (region, job.place), import)
    }
}

impl Channel for SameHost {
    fn supports(&self, region: &RegionInfo, place: Place) -> Result<(), &'static str> {
        between_gpus(region, place)?;
        // VMM memory takes `nvlink` only where `mnnvl`, which is tried first, is not allowed.
        if self.transport == Transport::Mnnvl && region.sharing == Sharing::CudaIpc {
            return Err("the region is not VMM memory");
        }
        Ok(())
    }

    fn warm(&self, context: &dyn Context, job: &Job) -> Result<()> {
        self.import(context, job).map(drop)
    }

    unsafe fn transfer(&self, context: &dyn Context, job: &Job) -> Result<()> {
        let imports = self.import(context, job)?;
        // SAFETY: guaranteed by the caller. The permits keep the peer from freeing the regions.
        let copy = |proceed: &dyn Fn() -> Result<()>| unsafe { copy(job, &imports, proceed) };
        with_permits(context, job, |_| None, |permits| permits.in_rounds(copy))
    }

    fn maintain(&self, context: &dyn Context) {
        self.imports.maintain(context);
    }
}
