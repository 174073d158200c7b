//! The `KVMESH_RDMA_*` settings.

use std::env;

use crate::{Error, Result};

/// Which RDMA ports to use, and how. The default uses all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub(super) struct Options {
    /// Devices, each as `NAME` or `NAME:PORT`. Empty means all. `KVMESH_RDMA_DEVICES`.
    pub devices: Vec<String>,
    /// The GID to send from, in place of the best one. `KVMESH_RDMA_GID_INDEX`.
    pub gid_index: Option<u8>,
    /// The traffic class of every packet: four times the DSCP value, plus the ECN bits.
    /// `KVMESH_RDMA_TRAFFIC_CLASS`.
    pub traffic_class: u8,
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
        let number = |name| match variable(name).trim() {
            "" => Ok(None),
            text => text.parse().map(Some).map_err(|_| {
                Error::invalid(format_args!("{name} is {text:?}; set it to a number from 0 to 255"))
            }),
        };
        let numbers = Self {
            devices: Vec::new(),
            gid_index: number("KVMESH_RDMA_GID_INDEX")?,
            traffic_class: number("KVMESH_RDMA_TRAFFIC_CLASS")?.unwrap_or(0),
        };
        Ok(numbers.with_devices(&variable("KVMESH_RDMA_DEVICES")))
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
    fn a_bad_number_names_its_variable() {
        for value in ["-1", "256", "auto"] {
            let error = with("KVMESH_RDMA_TRAFFIC_CLASS", value).unwrap_err().to_string();
            assert!(
                error.contains("KVMESH_RDMA_TRAFFIC_CLASS") && error.contains(value),
                "{error}"
            );
        }
    }
}
