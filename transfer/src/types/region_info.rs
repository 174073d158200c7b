//! The description of a region that peers exchange.

use kvmesh_wire::RegionId;
use serde::{Deserialize, Serialize};
use smallvec::SmallVec;

use crate::{Error, Piece, Result};

/// Whether memory is on the host or on a GPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub(crate) enum Place {
    Host,
    /// The CUDA device ordinal, as the owning process numbers them.
    Gpu(u32),
}

impl Place {
    pub fn gpu(self) -> Option<u32> {
        match self {
            Self::Host => None,
            Self::Gpu(device) => Some(device),
        }
    }
}

/// How another process can map a region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Sharing {
    None,
    Memfd,
    CudaIpc,
    Vmm,
    /// VMM memory that other hosts can import too.
    Fabric,
}

/// A region as its engine describes it to peers.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct RegionInfo {
    /// Its id, which is never issued again.
    pub id: RegionId,
    /// Where it starts in its own process.
    pub address: u64,
    /// Its size in bytes.
    pub length: u64,
    pub(crate) place: Place,
    pub(crate) sharing: Sharing,
}

impl RegionInfo {
    /// The GPU that holds it, as its own process numbers them, or `None` for host memory.
    pub fn gpu(&self) -> Option<u32> {
        self.place.gpu()
    }

    /// The address of `length` bytes at `offset`, if they are inside.
    pub(crate) fn locate(&self, offset: u64, length: u64) -> Result<u64> {
        check_inside(offset, length, self.length).map(|()| self.address.wrapping_add(offset))
    }

    /// Turns the `(offset, length)` extents of a peer's request into pieces whose `local` addresses
    /// lie in this region. Also returns their total size, which may not exceed `max_bytes`.
    pub(crate) fn pieces(
        &self,
        extents: &[(u64, u64)],
        max_bytes: u64,
    ) -> Result<(SmallVec<[Piece; 2]>, u64)> {
        let bytes = extents.iter().fold(0, |sum, (_, length)| length.saturating_add(sum));
        check_inside(0, bytes, max_bytes)?;
        let piece =
            |&(remote, length)| Ok(Piece { local: self.locate(remote, length)?, remote, length });
        Ok((extents.iter().map(piece).collect::<Result<_>>()?, bytes))
    }
}

pub(crate) fn check_inside(offset: u64, length: u64, size: u64) -> Result<()> {
    if offset > size || length > size - offset {
        return Err(Error::invalid(format_args!(
            "{length} bytes at offset {offset} lie outside the memory, which has {size} bytes"
        )));
    }
    Ok(())
}
