//! The kvmesh client, with async and blocking APIs. This crate is internal: use it through `kvmesh`.
//!
//! - `api` has the public handles, and `info` the descriptions of objects and clusters that they return.
//! - `ops` has the steps of each call. They run on the calling thread, or on a worker for an async
//!   call, and so do the copies between them.
//! - `session` has what outlives a call: the connection to the masters, the epochs, the holds and the
//!   stores' health. A background thread keeps the epochs and the holds alive.

mod api;
mod buffer;
mod error;
mod info;
mod metrics;
mod ops;
mod options;
mod session;

pub use api::{Admin, AsyncClient, Client, Watch, WatchOptions};
pub use buffer::{Source, Target};
pub use error::{Error, ErrorKind, Result};
pub use info::{
    AwayStoreStatus, BadLink, Change, ClusterStatus, Credential, CredentialOptions, Event,
    FailingDisk, Listed, MasterRole, MasterStatus, NamespaceStatus, ObjectInfo, ObjectStatus,
    PrefixStatus, ReplicaInfo, Status, StoreState, StoreStatus, TierUsage,
};
pub use metrics::{CallMetrics, Metrics, TransportBytes};
pub use ops::get::{Fetched, Get};
pub use ops::lookup::Lookup;
pub use ops::pack::Encoding;
pub use ops::put::{Put, PutOptions, Stored};
pub use options::{ClientOptions, DEFAULT_MASTER};
pub use session::EmbeddedStore;
