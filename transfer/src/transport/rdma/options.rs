//! The `KVMESH_RDMA_*` settings.

use std::env;
use std::ops::RangeInclusive;

use super::topology::Distance;
use crate::{Error, Result};

pub(super) const MAX_QUEUE_PAIRS: u8 = 16;

/// Which RDMA ports to use, and how. The default uses all of them.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Options {
    /// Devices, each as `NAME` or `NAME:PORT`. Empty means all. `KVMESH_RDMA_DEVICES`.
    pub devices: Vec<String>,
    /// The GID to send from, in place of the best one. `KVMESH_RDMA_GID_INDEX`.
    pub gid_index: Option<u8>,
    /// The traffic class of every packet: four times the DSCP value, plus the ECN bits.
    /// `KVMESH_RDMA_TRAFFIC_CLASS`.
    pub traffic_class: u8,
    /// `KVMESH_RDMA_SERVICE_LEVEL`.
    pub service_level: u8,
    /// The NIC resends after 4.096 µs × 2 to this power. `KVMESH_RDMA_TIMEOUT`.
    pub timeout_exponent: u8,
    /// `KVMESH_RDMA_RETRIES`.
    pub retries: u8,
    /// For each job and rail, in place of as many as its pieces need. `KVMESH_RDMA_QUEUE_PAIRS`.
    pub queue_pairs: Option<u8>,
    /// `KVMESH_RDMA_RELAXED_ORDERING`.
    pub relaxed_ordering: bool,
    /// `KVMESH_RDMA_PAIRING`.
    pub pairing: Pairing,
    /// `KVMESH_RDMA_GPUDIRECT`.
    pub gpudirect: GpuDirect,
}

/// Whether a port may be paired with one of the peer's that is on another rail.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Pairing {
    /// Yes, but only as a last resort once such a pair has failed.
    Auto,
    SameRail,
    Any,
}

/// Which NICs may access a GPU's memory directly.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum GpuDirect {
    Off,
    /// Those than which no other is nearer.
    Nearest,
    Within(Distance),
}

impl GpuDirect {
    pub fn allows(self, distance: Distance, least: Distance) -> bool {
        match self {
            Self::Off => false,
            Self::Nearest => distance <= least,
            Self::Within(limit) => distance <= limit,
        }
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            devices: Vec::new(),
            gid_index: None,
            traffic_class: 0,
            service_level: 0,
            timeout_exponent: 20,
            retries: 7,
            queue_pairs: None,
            relaxed_ordering: true,
            pairing: Pairing::Auto,
            gpudirect: GpuDirect::Nearest,
        }
    }
}

impl Options {
    /// The options that the environment sets.
    pub fn from_env() -> Result<Self> {
        Self::read(|name| env::var_os(name).unwrap_or_default().to_string_lossy().into_owned())
    }

    /// These options, with only the devices in a list such as `mlx5_0,mlx5_1:2`.
    pub fn with_devices(self, list: &str) -> Self {
        let names = list.split(',').map(str::trim).filter(|name| !name.is_empty());
        Self { devices: names.map(str::to_owned).collect(), ..self }
    }

    fn read(variable: impl Fn(&str) -> String) -> Result<Self> {
        let (set, usual) = (Variables(&variable), Self::default());
        let switch = [("true", true), ("false", false), ("1", true), ("0", false)];
        let pairings =
            [("auto", Pairing::Auto), ("same-rail", Pairing::SameRail), ("any", Pairing::Any)];
        let levels = [
            ("off", GpuDirect::Off),
            ("nearest", GpuDirect::Nearest),
            ("switch", GpuDirect::Within(Distance::SameSwitch)),
            ("node", GpuDirect::Within(Distance::SameNode)),
            ("any", GpuDirect::Within(Distance::Far)),
        ];
        let options = Self {
            devices: Vec::new(),
            gid_index: set.number("KVMESH_RDMA_GID_INDEX", 0..=255)?,
            traffic_class: set
                .number("KVMESH_RDMA_TRAFFIC_CLASS", 0..=255)?
                .unwrap_or(usual.traffic_class),
            service_level: set
                .number("KVMESH_RDMA_SERVICE_LEVEL", 0..=15)?
                .unwrap_or(usual.service_level),
            timeout_exponent: set
                .number("KVMESH_RDMA_TIMEOUT", 0..=31)?
                .unwrap_or(usual.timeout_exponent),
            retries: set.number("KVMESH_RDMA_RETRIES", 0..=7)?.unwrap_or(usual.retries),
            queue_pairs: set.number("KVMESH_RDMA_QUEUE_PAIRS", 1..=MAX_QUEUE_PAIRS)?,
            relaxed_ordering: set
                .word("KVMESH_RDMA_RELAXED_ORDERING", &switch)?
                .unwrap_or(usual.relaxed_ordering),
            pairing: set.word("KVMESH_RDMA_PAIRING", &pairings)?.unwrap_or(usual.pairing),
            gpudirect: set.word("KVMESH_RDMA_GPUDIRECT", &levels)?.unwrap_or(usual.gpudirect),
        };
        Ok(options.with_devices(&variable("KVMESH_RDMA_DEVICES")))
    }
}

/// Gives a variable's text, which is empty if it is not set.
struct Variables<'a>(&'a dyn Fn(&str) -> String);

impl Variables<'_> {
    fn number(&self, name: &str, range: RangeInclusive<u8>) -> Result<Option<u8>> {
        let expected = format!("a number from {} to {}", range.start(), range.end());
        self.parse(name, &expected, |text| text.parse().ok().filter(|it| range.contains(it)))
    }

    fn word<T: Copy>(&self, name: &str, words: &[(&str, T)]) -> Result<Option<T>> {
        let names: Vec<_> = words.iter().map(|(word, _)| *word).collect();
        self.parse(name, &format!("one of {}", names.join(", ")), |text| {
            words.iter().find(|(word, _)| word.eq_ignore_ascii_case(text)).map(|(_, value)| *value)
        })
    }

    fn parse<T>(
        &self,
        name: &str,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>> {
        match self.0(name).trim() {
            "" => Ok(None),
            text => parse(text).map(Some).ok_or_else(|| {
                Error::invalid(format_args!(
                    "{name} is {text:?}; set it to {expected}, or unset it"
                ))
            }),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn with(name: &str, value: &str) -> Result<Options> {
        Options::read(|asked| if asked == name { value.into() } else { String::new() })
    }

    #[test]
    fn spaces_and_line_ends_are_ignored() {
        let devices = with("KVMESH_RDMA_DEVICES", " mlx5_0, mlx5_1:2,\r").unwrap().devices;
        assert_eq!(devices, ["mlx5_0", "mlx5_1:2"]);
        assert_eq!(with("KVMESH_RDMA_GID_INDEX", "3\r").unwrap().gid_index, Some(3));
        assert_eq!(with("KVMESH_RDMA_GID_INDEX", " ").unwrap(), Options::default());
    }

    #[test]
    fn each_variable_sets_its_own_option() {
        let usual = Options::default;
        for (name, value, expected) in [
            ("SERVICE_LEVEL", "15", Options { service_level: 15, ..usual() }),
            ("TIMEOUT", "14", Options { timeout_exponent: 14, ..usual() }),
            ("RETRIES", "0", Options { retries: 0, ..usual() }),
            ("QUEUE_PAIRS", "4", Options { queue_pairs: Some(4), ..usual() }),
            ("RELAXED_ORDERING", "false", Options { relaxed_ordering: false, ..usual() }),
            ("PAIRING", "same-rail", Options { pairing: Pairing::SameRail, ..usual() }),
            ("GPUDIRECT", "OFF", Options { gpudirect: GpuDirect::Off, ..usual() }),
        ] {
            assert_eq!(with(&format!("KVMESH_RDMA_{name}"), value).unwrap(), expected);
        }
    }

    #[test]
    fn a_bad_value_names_its_variable_and_the_good_ones() {
        for (name, value, remedy) in [
            ("TRAFFIC_CLASS", "-1", "0 to 255"),
            ("TRAFFIC_CLASS", "256", "0 to 255"),
            ("GID_INDEX", "auto", "0 to 255"),
            ("SERVICE_LEVEL", "16", "0 to 15"),
            ("TIMEOUT", "5s", "0 to 31"),
            ("RETRIES", "8", "0 to 7"),
            ("QUEUE_PAIRS", "0", "1 to 16"),
            ("RELAXED_ORDERING", "2", "true, false"),
            ("PAIRING", "0", "auto, same-rail, any"),
            ("GPUDIRECT", "PXB", "off, nearest, switch, node, any"),
        ] {
            let name = format!("KVMESH_RDMA_{name}");
            let error = with(&name, value).unwrap_err().to_string();
            assert!([&name, value, remedy].iter().all(|it| error.contains(it)), "{error}");
        }
    }
}
