//! The bytes of protocol 2, which never change. A message without added fields has those of
//! protocol 1, so the fixtures here are the messages that have some.

use std::collections::BTreeMap;

use kvmesh_protocol::wire::{Added, ClusterId, frame};
use kvmesh_protocol::{Extent, Reply, Response, Status};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

fn assert_framed_as<T>(message: &T, mut fixture: &[u8])
where
    T: Serialize + DeserializeOwned + PartialEq + std::fmt::Debug,
{
    let mut bytes = Vec::new();
    frame::append_for(2, message, &mut bytes).unwrap();
    assert_eq!(bytes, fixture);
    assert_eq!(frame::read::<T>(&mut fixture).unwrap(), *message);
}

#[test]
fn a_status_carries_the_cluster_version() {
    let status = Status {
        healthy: true,
        cluster: ClusterId::from_bits(5),
        term: 3,
        durable: false,
        objects: 4,
        object_bytes: 6,
        under_replicated: 7,
        masters: Vec::new(),
        stores: Vec::new(),
        counters: BTreeMap::new(),
        cluster_version: 2.into(),
        bad_links: Added(None),
        beyond_loopback: Added(None),
        failing_disks: Added(None),
        away_stores: Added(None),
    };
    let reply = Reply { id: 9, response: Response::Status(Box::new(status)) };
    assert_framed_as(&reply, include_bytes!("fixtures/v2/status.bin"));
}

#[test]
fn single_items_of_a_list_can_have_added_fields() {
    #[derive(Debug, PartialEq, Serialize, Deserialize)]
    struct LaterExtent {
        offset: u64,
        note: Added<String, 900>,
        length: u64,
    }

    let fixture = include_bytes!("fixtures/v2/later-extents.bin");
    let later = vec![
        LaterExtent { offset: 1, note: Added(None), length: 2 },
        LaterExtent { offset: 3, note: "hi".to_owned().into(), length: 4 },
    ];
    assert_framed_as(&later, fixture);
    let today: Vec<Extent> = frame::read(&mut &fixture[..]).unwrap();
    assert_eq!(today, [Extent { offset: 1, length: 2 }, Extent { offset: 3, length: 4 }]);
}
