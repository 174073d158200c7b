//! A distributed KV-cache store for LLM serving.
//!
//! Inference hosts pool their memory. A replicated master tracks where each object lives, and
//! clients move the bytes straight to and from the stores that lend it.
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
//!
//! The default features are `embedded` (stores and masters in this process) and `cli` (the `kvmesh`
//! command). Without them, only the client and the transfer engine are built.

#[cfg(feature = "cli")]
#[doc(hidden)]
pub mod cli;
#[cfg(feature = "embedded")]
mod embedded;

#[cfg(feature = "embedded")]
pub use embedded::{LocalCluster, connect_lending};
pub use kvmesh_client::{
    Admin, AsyncClient, AwayStoreStatus, BadLink, CallMetrics, Change, Client, ClientOptions,
    ClusterStatus, Credential, CredentialOptions, DEFAULT_MASTER, Encoding, Error, ErrorKind,
    Event, FailingDisk, Fetched, Get, Listed, Lookup, MasterRole, MasterStatus, Metrics,
    NamespaceStatus, ObjectInfo, ObjectStatus, PrefixStatus, Put, PutOptions, ReplicaInfo, Result,
    Source, Status, StoreState, StoreStatus, Stored, Target, TierUsage, TransportBytes, Watch,
    WatchOptions,
};
pub use kvmesh_protocol::{Absence, LinkFault, MasterId, Pin, StoreId, Tier};
#[cfg(feature = "embedded")]
pub use kvmesh_store::{Store, StoreConfig, StoreError};
pub use kvmesh_transfer as transfer;
pub use kvmesh_transfer::{Cancel, Memory, Transport, Transports};
pub use kvmesh_wire::{Address, Addresses, ClusterId, Size, TlsOptions, Token, Trust};

#[cfg(doctest)]
#[doc = include_str!("../docs/rust.md")]
struct ManualExamples;
