//! The descriptions of objects and clusters that the API returns.
//!
//! They are separate from the messages of the same names, so that those can gain fields. A type here
//! that is not `#[non_exhaustive]` never changes, because callers may construct or match it.

mod cluster;
mod event;
mod object;
mod team;

pub use cluster::{
    AwayStoreStatus, BadLink, ClusterStatus, FailingDisk, MasterRole, MasterStatus,
    NamespaceStatus, Status, StoreState, StoreStatus, TierUsage,
};
pub use event::{Change, Event};
pub use object::{Listed, ObjectInfo, ObjectStatus, ReplicaInfo};
pub use team::{Credential, CredentialOptions, PrefixStatus};
