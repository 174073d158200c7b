//! A port's addresses, and which of them to send from.

use std::net::Ipv6Addr;

use serde::Serialize;

/// How packets sent from a GID travel.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub enum GidKind {
    /// Over an InfiniBand fabric.
    #[serde(rename = "InfiniBand")]
    InfiniBand,
    /// In bare Ethernet frames, which no router forwards.
    #[serde(rename = "RoCE v1")]
    RoceV1,
    /// In UDP packets.
    #[serde(rename = "RoCE v2")]
    RoceV2,
}

/// One filled entry of a port's GID table.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Gid {
    /// Its index in the table, which may have holes.
    pub index: u8,
    /// Its value. An IPv4 address appears as `::ffff:a.b.c.d`.
    pub address: Ipv6Addr,
    /// How its packets travel.
    pub kind: GidKind,
}

#[cfg(any(feature = "rdma", test))]
impl Gid {
    /// The entry to send from, and why; or why there is none.
    pub(super) fn choose(table: &[Gid], wanted: Option<u8>) -> Result<(Gid, &'static str), String> {
        if let Some(index) = wanted {
            let found = table.iter().find(|gid| gid.index == index);
            return found.map(|gid| (*gid, "set by KVMESH_RDMA_GID_INDEX")).ok_or_else(|| {
                let filled: Vec<_> = table.iter().map(|gid| gid.index).collect();
                format!(
                    "GID {index} is empty; set KVMESH_RDMA_GID_INDEX to one of {filled:?}, \
                     or unset it"
                )
            });
        }
        let best = table.iter().min_by_key(|gid| (gid.rank().0, gid.index));
        best.map(|gid| (*gid, gid.rank().1))
            .ok_or_else(|| "its GID table is empty; give its interface an IP address".to_owned())
    }

    /// A rank, lowest best, and the reason for taking an entry of that rank.
    fn rank(&self) -> (u8, &'static str) {
        use std::net::IpAddr;
        match (self.kind, self.address.to_canonical()) {
            (GidKind::InfiniBand, _) => (0, "the port's own InfiniBand GID"),
            (GidKind::RoceV2, IpAddr::V4(ip)) if !ip.is_link_local() => {
                (1, "RoCE v2 with a routable IPv4 address")
            }
            (GidKind::RoceV2, IpAddr::V6(ip)) if !ip.is_unicast_link_local() => {
                (2, "RoCE v2 with a routable IPv6 address")
            }
            (GidKind::RoceV2, _) => {
                (3, "RoCE v2, link-local: the interface has no routable IP address")
            }
            (GidKind::RoceV1, _) => (4, "RoCE v1, which cannot be routed: there is no v2 entry"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::GidKind::{RoceV1, RoceV2};
    use super::*;

    /// What a container sees: the host's entries are holes, and its own come late.
    fn table() -> Vec<Gid> {
        [
            (0, "fe80::1", RoceV1),
            (1, "fe80::1", RoceV2),
            (4, "::ffff:169.254.0.7", RoceV2),
            (6, "2001:db8::7", RoceV1),
            (7, "2001:db8::7", RoceV2),
            (10, "::ffff:192.0.2.7", RoceV1),
            (11, "::ffff:192.0.2.7", RoceV2),
        ]
        .map(|(index, address, kind)| Gid { index, address: address.parse().unwrap(), kind })
        .into()
    }

    #[test]
    fn the_routable_v2_entry_is_chosen_and_the_reason_given() {
        let mut table = table();
        for (index, words) in [
            (11, "routable IPv4"),
            (7, "routable IPv6"),
            (1, "link-local"),
            (4, "link-local"),
            (0, "RoCE v1"),
        ] {
            let (gid, reason) = Gid::choose(&table, None).unwrap();
            assert_eq!(gid.index, index);
            assert!(reason.contains(words), "{reason}");
            table.retain(|other| *other != gid);
        }
        assert!(Gid::choose(&[], None).unwrap_err().contains("IP address"));
    }

    #[test]
    fn a_set_index_is_obeyed_unless_it_is_a_hole() {
        assert_eq!(Gid::choose(&table(), Some(6)).unwrap().0.index, 6);
        let error = Gid::choose(&table(), Some(3)).unwrap_err();
        assert!(error.contains("GID 3") && error.contains("[0, 1, 4, 6, 7, 10, 11]"), "{error}");
    }
}
