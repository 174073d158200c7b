//! Records of cluster version 1 that between them use every variant of every stored enum.
//!
//! `records-v1.bin` is this list as the first release's own types encode it, so neither changes.

use std::sync::Arc;

use crate::catalog::ClusterVersion;
use crate::catalog::record::*;
use crate::catalog::types::*;

/// Fields of one type have different values, so that swapping two changes the bytes.
pub fn version_1() -> Vec<Record> {
    let cluster = ClusterId(0x0102_0304_0506_0708_090a_0b0c_0d0e_0f10_u128.to_be_bytes());
    let incarnation = Incarnation(0x1112_1314_1516_1718_191a_1b1c_1d1e_1f20_u128.to_be_bytes());
    let address = |text: &str| Address(text.parse().unwrap());
    let (key, version) = (Key::new("ключ".as_bytes()), ClusterVersion::FIRST);
    let medium = |number| MediumId::new(number).unwrap();
    let (writer, sequence) = (WriterId { term: 3, serial: 300 }, 70_000);
    let (store, disk, region) = (StoreId(5), DiskId(1 << 100), RegionId(6));
    let (id, extent) =
        (ReplicaId { shard: 7, term: 8, serial: 9 }, Extent { offset: 64, length: 128 });
    let replica = |place| Replica { term: 10, serial: 11, medium: medium(12), place };
    let places = [Place::Run(192), Place::Runs([extent, extent].into()), Place::Disk(13)];
    let replicas = places.into_iter().map(replica).collect();
    let occupied =
        Occupied { pinned_bytes: 14, held_bytes: 15, reserved_bytes: 16, quarantined_bytes: 17 };
    let items = vec![
        Item::Granted(PendingObject { key, size: 18, parent: Some(19), group: None, replicas }),
        Item::AlreadyStored,
        Item::BeingWritten,
        Item::Refused(Shortage::Occupied(occupied)),
        Item::Refused(Shortage::Stores { wanted: 20, available: 21 }),
        Item::Refused(Shortage::TooLarge { size: 22, largest: 23 }),
        Item::Refused(Shortage::Quota { size: 24, quota: 25 }),
    ];
    let reservation = Arc::new(Reservation {
        namespace: "namespace".into(),
        replicas: 26,
        replace: true,
        pin: Pin::Hard,
        time_to_live_ms: Some(27),
        items,
    });
    let offer = StoreOffer {
        address: address("store-1:7470"),
        incarnation,
        host: "host".into(),
        labels: [("rack".into(), "r1".into())].into(),
        segments: [Tier::Dram, Tier::Gpu, Tier::Disk]
            .map(|tier| SegmentOffer { region, tier, bytes: 28 })
            .into(),
        disks: vec![DiskOffer { id: disk, bytes: 29 }],
    };
    let (segments, disks) = (vec![medium(30)], vec![medium(31)]);
    let outcomes =
        vec![CommitOutcome::Stored(32), CommitOutcome::Freed, CommitOutcome::Quarantined];
    let mut records = vec![
        Record::Founded { cluster, version },
        Record::EpochOpened(writer),
        Record::Settled(writer, 33),
        Record::EpochEnded(writer),
        Record::EpochForgotten(writer),
        Record::Reserved { writer, sequence, reservation },
        Record::Committed { writer, sequence, expires: UnixMs::new(34), outcomes },
        Record::ReplicaDropped(35, medium(36)),
        Record::Expiring(37, UnixMs::new(38)),
        Record::NamespaceOpened(39, "opened".into()),
        Record::QuotaSet(40, Some(41)),
        Record::Cleared { namespace: 42, successor: 43 },
        Record::NamespaceClosed(44),
        Record::StoreJoined(Arc::new(Registration { store, offer, segments, disks })),
        Record::StoreDraining(store),
        Record::StoreGone(store),
        Record::StoreBanned(store),
        Record::DiskForgotten(medium(45)),
        Record::Fenced(store, writer),
        Record::CopyEnded { store, replica: id, kept: true, checksum: 46 },
    ];
    let edited = Receipt::Edited([Edited::Done, Edited::Absent, Edited::Held].into());
    let receipts = [Receipt::Committed([true, false].into()), edited, Receipt::Cleared(47)];
    records.extend(receipts.map(|receipt| Record::Answered { writer, sequence, receipt }));
    let absences = [
        Absence::Unknown,
        Absence::BeingWritten,
        Absence::Evicted,
        Absence::Expired,
        Absence::Removed,
        Absence::Lost,
    ];
    records.extend(absences.map(|why| Record::Dropped(48, why)));
    records.extend([Pin::None, Pin::Soft, Pin::Hard].map(|pin| Record::Pinned(49, pin)));
    let own = || OwnExtents { region, extents: [extent].into() };
    let route = Route {
        store,
        address: address("[::1]:7471"),
        incarnation,
        region,
        host: "source".into(),
        tier: Tier::Dram,
        suspect: true,
    };
    let paths = [
        CopyPath::Pull { route, from: [extent].into(), to: own() },
        CopyPath::Demote { from: own(), to: disk },
        CopyPath::Promote { disk, from: id, checksum: 50, to: own() },
    ];
    let job =
        |path| CopyJob { slot: 51, size: 52, source: id, target: replica(Place::Run(0)), path };
    records.extend(paths.map(|path| Record::CopyStarted(store, Box::new(job(path)))));
    records
}
