//! A distributed KV-cache store for LLM serving.
//!
//! Inference nodes pool their memory. A replicated master tracks where each object lives, and
//! clients move the bytes straight to and from the nodes that lend it.
//!
//! ```
//! let cluster = kvmesh::LocalCluster::start(16 << 20)?;
//! let client = kvmesh::Client::connect(&cluster.client_options())?;
//!
//! client.put("block-0", b"keys and values")?;
//! assert_eq!(client.lookup(&["block-0", "block-1"])?.prefix(), 1);
//! assert_eq!(client.get("block-0")?, b"keys and values");
//! # Ok::<(), kvmesh::Error>(())
//! ```

#[doc(hidden)]
pub mod cli;
mod embedded;

pub use embedded::{LocalCluster, connect_lending};
pub use kvmesh_client::{
    Admin, AsyncClient, CallMetrics, Client, ClientOptions, DEFAULT_MASTER, Error, ErrorKind,
    Fetched, Get, Lookup, Metrics, Put, PutOptions, Result, Source, Stored, Target, TransportBytes,
};
pub use kvmesh_protocol::{
    Absence, Listed, MasterId, MasterRole, MasterStatus, NamespaceStatus, ObjectInfo, Pin,
    ReplicaInfo, Status, StoreId, StoreState, StoreStatus, Tier, TierUsage,
};
pub use kvmesh_store::{Store, StoreConfig, StoreError};
pub use kvmesh_transfer as transfer;
pub use kvmesh_transfer::{Cancel, Memory, Transport, Transports};
pub use kvmesh_wire::{Address, Addresses, ClusterId, Size, Token, Trust};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct ManualExamples;
