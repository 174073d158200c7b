//! The requests of the `nvlink` and `mnnvl` transports.

use serde::{Deserialize, Serialize};

use crate::RegionId;
use crate::fence::FencingToken;

#[derive(Serialize, Deserialize)]
pub(super) enum GpuRequest {
    /// Answered with a [`Layout`].
    Layout(RegionId),
    /// Answered with a handle for the extent at each of these offsets in the region, or with as
    /// many file descriptors.
    Handles(RegionId, Vec<u64>),
    /// Answered with nothing, once the bytes have landed.
    Pull(Pull),
    /// The same for further regions, whose bytes follow in the outbox. It is sent only to a peer
    /// whose offer says that it knows it.
    PullMany(Pull, Vec<(RegionId, Extents)>),
}

/// The allocations that a region lies in, which can only be shared whole.
#[derive(Serialize, Deserialize)]
pub(super) struct Layout {
    pub gpu: [u8; 16],
    /// How far into the first extent the region begins.
    pub lead: u64,
    /// The extents' sizes.
    pub extents: Vec<u64>,
}

/// Asks the peer to unpack the caller's outbox into a region.
#[derive(Serialize, Deserialize)]
pub(super) struct Pull {
    pub region: RegionId,
    pub token: FencingToken,
    /// Tells this outbox from the caller's others.
    pub outbox: u64,
    pub handle: Vec<u8>,
    pub extents: Extents,
}

/// Offsets and lengths in a region.
pub(super) type Extents = Vec<(u64, u64)>;
