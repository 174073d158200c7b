//! Conversions between the types of messages and the types that are stored.

use kvmesh_protocol as protocol;
use kvmesh_protocol::wire;

use crate::catalog::types::*;

/// Each line is `Source => Target: |pattern| expression`.
macro_rules! conversions {
    ($($from:ty => $to:ty: |$value:pat_param| $body:expr;)*) => {$(
        impl From<$from> for $to {
            fn from($value: $from) -> Self {
                $body
            }
        }
    )*};
}

// From requests into the catalog.
conversions! {
    wire::ClusterId => ClusterId: |id| Self(id.to_bits().to_be_bytes());
    wire::Incarnation => Incarnation: |id| Self(id.to_bits().to_be_bytes());
    protocol::StoreId => StoreId: |id| Self(id.0);
    protocol::DiskId => DiskId: |id| Self(id.0);
    protocol::ReplicaId => ReplicaId: |id| Self { shard: id.shard, term: id.term, serial: id.serial };
    protocol::Pin => Pin: |pin| match pin {
        protocol::Pin::None => Self::None,
        protocol::Pin::Soft => Self::Soft,
        _ => Self::Hard,
    };
    protocol::Tier => Tier: |tier| match tier {
        protocol::Tier::Dram => Self::Dram,
        protocol::Tier::Gpu => Self::Gpu,
        _ => Self::Disk,
    };
    &protocol::SegmentOffer => SegmentOffer: |it| {
        Self { region: RegionId(it.region.0), tier: it.tier.into(), bytes: it.bytes }
    };
    &protocol::DiskOffer => DiskOffer: |it| Self { id: it.id.into(), bytes: it.bytes };
    &protocol::Join => StoreOffer: |join| Self {
        address: Address(join.address.clone()),
        incarnation: join.incarnation.into(),
        host: join.host.clone(),
        labels: join.labels.clone(),
        segments: join.segments.iter().map(Into::into).collect(),
        disks: join.disks.iter().map(Into::into).collect(),
    };
}

// From the catalog into answers.
conversions! {
    ClusterId => wire::ClusterId: |id| Self::from_bits(u128::from_be_bytes(id.0));
    Incarnation => wire::Incarnation: |id| Self::from_bits(u128::from_be_bytes(id.0));
    RegionId => wire::RegionId: |id| Self(id.0);
    StoreId => protocol::StoreId: |id| Self(id.0);
    DiskId => protocol::DiskId: |id| Self(id.0);
    ReplicaId => protocol::ReplicaId: |id| Self { shard: id.shard, term: id.term, serial: id.serial };
    Pin => protocol::Pin: |pin| match pin {
        Pin::None => Self::None,
        Pin::Soft => Self::Soft,
        Pin::Hard => Self::Hard,
    };
    Tier => protocol::Tier: |tier| match tier {
        Tier::Dram => Self::Dram,
        Tier::Gpu => Self::Gpu,
        Tier::Disk => Self::Disk,
    };
    Absence => protocol::Absence: |why| match why {
        Absence::Unknown => Self::Unknown,
        Absence::BeingWritten => Self::BeingWritten,
        Absence::Evicted => Self::Evicted,
        Absence::Expired => Self::Expired,
        Absence::Removed => Self::Removed,
        Absence::Lost => Self::Lost,
    };
    Edited => protocol::Edited: |edited| match edited {
        Edited::Done => Self::Done,
        Edited::Absent => Self::Absent,
        Edited::Held => Self::Held,
    };
    Shortage => protocol::Shortage: |shortage| match shortage {
        Shortage::Occupied(it) => Self::Occupied(protocol::Occupied {
            pinned_bytes: it.pinned_bytes,
            held_bytes: it.held_bytes,
            reserved_bytes: it.reserved_bytes,
            quarantined_bytes: it.quarantined_bytes,
        }),
        Shortage::Stores { wanted, available } => Self::Stores { wanted, available },
        Shortage::TooLarge { size, largest } => Self::TooLarge { size, largest },
        Shortage::Quota { size, quota } => Self::Quota { size, quota },
    };
    Route => protocol::Route: |route| Self {
        store: route.store.into(),
        address: route.address.0,
        incarnation: route.incarnation.into(),
        region: route.region.into(),
        host: route.host,
        tier: route.tier.into(),
        doubtful: route.suspect,
    };
    &OwnExtents => protocol::OwnExtents: |own| {
        Self { region: own.region.into(), extents: wire_extents(&own.extents) }
    };
    &CopyPath => protocol::CopyPath: |path| match path {
        CopyPath::Pull { route, from, to } => {
            Self::Pull { route: route.clone().into(), from: wire_extents(from), to: to.into() }
        }
        &CopyPath::Demote { ref from, to } => Self::Demote { from: from.into(), to: to.into() },
        &CopyPath::Promote { disk, from, checksum, ref to } => {
            Self::Promote { disk: disk.into(), from: from.into(), checksum, to: to.into() }
        }
    };
}

pub fn wire_extents(extents: &[Extent]) -> protocol::Extents {
    extents.iter().map(|&Extent { offset, length }| protocol::Extent { offset, length }).collect()
}
