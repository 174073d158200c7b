//! The paths between two hosts' memories, and what was measured on each.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::facts::{Gpu, Host};

/// Where a buffer lies.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Place {
    /// Host memory that is bound to no node.
    Memory,
    Node(u32),
    Gpu(u32),
}

impl Place {
    pub fn is_gpu(self) -> bool {
        matches!(self, Self::Gpu(_))
    }
}

impl fmt::Display for Place {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Memory => f.write_str("memory"),
            Self::Node(node) => write!(f, "node {node}"),
            Self::Gpu(device) => write!(f, "GPU {device}"),
        }
    }
}

/// One path. Each array has the caller's side and then the listener's.
#[derive(Clone, Debug, Serialize)]
pub struct Measured {
    pub places: [Place; 2],
    pub transport: Option<&'static str>,
    pub write_bytes_per_second: u64,
    pub read_bytes_per_second: u64,
    /// The ports whose counters show that they carried it.
    pub ports: [Vec<String>; 2],
    /// Why each other transport was not used, or was slowed.
    pub passed_over: BTreeMap<&'static str, String>,
    /// An error, or wrong bytes.
    pub failure: Option<String>,
}

impl Measured {
    pub fn new(places: [Place; 2]) -> Self {
        Self {
            places,
            transport: None,
            write_bytes_per_second: 0,
            read_bytes_per_second: 0,
            ports: Default::default(),
            passed_over: BTreeMap::new(),
            failure: None,
        }
    }

    pub fn slower_bytes_per_second(&self) -> u64 {
        self.write_bytes_per_second.min(self.read_bytes_per_second)
    }
}

/// All that was gathered: the input of the diagnosis.
pub struct Survey {
    pub hosts: [Host; 2],
    pub buffer_bytes: u64,
    pub paths: Vec<Measured>,
}

/// The paths that real traffic takes: node to node, a GPU to the segment that placement gives it,
/// and GPU to GPU as in a handoff. Every node and GPU of both hosts is in at least one.
pub fn plan([here, there]: &[Host; 2]) -> Vec<[Place; 2]> {
    let node = |host: &Host, at: usize| match at.checked_rem(host.nodes.len()) {
        Some(at) => Place::Node(host.nodes[at]),
        None => Place::Memory,
    };
    let segment_for = |gpu: &Gpu, host: &Host| {
        node(host, host.nodes.iter().position(|&it| Some(it) == gpu.pci.node).unwrap_or(0))
    };
    let nodes = here.nodes.len().max(there.nodes.len()).max(1);
    let mut paths: Vec<_> = (0..nodes).map(|at| [node(here, at), node(there, at)]).collect();
    paths.extend((0..).zip(&here.gpus).map(|(at, gpu)| [Place::Gpu(at), segment_for(gpu, there)]));
    paths.extend((0u32..).zip(&there.gpus).map(|(at, gpu)| {
        let own = at.checked_rem(here.gpus.len() as u32);
        [own.map_or_else(|| segment_for(gpu, here), Place::Gpu), Place::Gpu(at)]
    }));
    paths
}
