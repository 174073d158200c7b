//! What sysfs says about a PCI device and the bridges above it.

use std::fs;
use std::path::Path;
use std::str::FromStr;

use serde::{Deserialize, Serialize};

const CONFIG_BYTES: usize = 4096;
const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
const ACS_CAPABILITY: u32 = 0x000d;
/// The bits of the ACS control register that redirect requests and completions.
const ACS_REDIRECTS: u32 = 0b1100;

/// A virtual device has none of this, and a virtual machine hides most of it.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Pci {
    pub address: Option<String>,
    pub node: Option<u32>,
    /// From the root port down.
    pub bridges: Vec<Bridge>,
    /// Its IOMMU domain: `identity`, or a kind of `DMA` if every access is translated.
    pub iommu: Option<String>,
    /// What its link carries each way, before packet headers.
    pub link_bytes_per_second: Option<u64>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Bridge {
    pub address: String,
    /// Whether ACS sends traffic between devices up to the CPU. Only root can find out.
    pub redirects: Option<bool>,
}

/// The first word of a file.
pub fn first_word<T: FromStr>(file: impl AsRef<Path>) -> Option<T> {
    fs::read_to_string(file).ok()?.split_whitespace().next()?.parse().ok()
}

impl Pci {
    /// The device that has this directory, or the nearest one above it, as for virtio.
    pub fn read(directory: &Path) -> Self {
        let directory = directory.canonicalize().unwrap_or_default();
        let mut devices = directory.ancestors().filter_map(|it| Some((it, pci_address(it)?)));
        let Some((own, address)) = devices.next() else { return Self::default() };
        let bridge = |(directory, address): (&Path, _)| Bridge {
            address,
            redirects: redirects(&fs::read(directory.join("config")).unwrap_or_default()),
        };
        let mut bridges: Vec<_> = devices.map(bridge).collect();
        bridges.reverse();
        let link = first_word::<f64>(own.join("current_link_speed"))
            .zip(first_word::<f64>(own.join("current_link_width")))
            .map(|(gigatransfers, lanes)| {
                let coding = if gigatransfers < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
                (gigatransfers * 1e9 * lanes * coding / 8.0) as u64
            });
        Self {
            address: Some(address),
            node: first_word(own.join("numa_node")),
            bridges,
            iommu: first_word(own.join("iommu_group/type")),
            link_bytes_per_second: link.filter(|rate| *rate > 0),
        }
    }

    /// The bridges that traffic between two devices enters, if they are under one root port.
    pub fn bridges_to<'a>(&'a self, other: &'a Self) -> Option<Vec<&'a Bridge>> {
        let pairs = self.bridges.iter().zip(&other.bridges);
        let shared = pairs.take_while(|(ours, theirs)| ours.address == theirs.address).count();
        (shared > 0)
            .then(|| self.bridges[shared..].iter().chain(&other.bridges[shared..]).collect())
    }
}

/// The directory's name, if it is one such as `0000:18:00.0`.
fn pci_address(directory: &Path) -> Option<String> {
    let name = directory.file_name()?.to_str()?;
    let numbers: Vec<_> = name.split([':', '.']).map(|it| u32::from_str_radix(it, 16)).collect();
    (numbers.len() == 4 && numbers.iter().all(Result::is_ok)).then(|| name.to_owned())
}

/// Walks the extended capabilities of a configuration space. Other users than root get only its
/// first 64 bytes.
fn redirects(config: &[u8]) -> Option<bool> {
    let word = |at: usize| Some(u32::from_le_bytes(*config.get(at..)?.first_chunk()?));
    let mut at = FIRST_EXTENDED_CAPABILITY;
    // Bounded, because a broken device's list can loop.
    for _ in 0..CONFIG_BYTES / 4 {
        let header = word(at)?;
        if header & 0xffff == ACS_CAPABILITY {
            return Some(word(at + 4)? >> 16 & ACS_REDIRECTS != 0);
        }
        at = (header >> 20) as usize & !3;
        if at < FIRST_EXTENDED_CAPABILITY {
            return Some(false);
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn acs_is_read_from_its_control_register_or_is_unknown() {
        let mut config = vec![0; CONFIG_BYTES];
        assert_eq!((redirects(&config), redirects(&config[..64])), (Some(false), None));
        // Error reporting, and then ACS, which can redirect and has only source validation on.
        config[0x100..0x104].copy_from_slice(&[0x01, 0x00, 0x81, 0x14]);
        config[0x148..0x150].copy_from_slice(&[0x0d, 0x00, 0x01, 0x00, 0x5f, 0x00, 0x01, 0x00]);
        assert_eq!(redirects(&config), Some(false));
        config[0x14e] = 0x1d;
        assert_eq!(redirects(&config), Some(true));
        config[0x102..0x104].copy_from_slice(&[0x01, 0x10]);
        assert_eq!(redirects(&config), None, "the list loops");
    }
}
