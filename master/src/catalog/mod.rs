//! The replicated state: objects, namespaces, stores and writers, and the log records that change
//! them.
//!
//! The catalog makes no decisions. Applying a record involves no policy, clock or randomness, so
//! every master that applies the same log has the same catalog.

mod absences;
pub mod backlog;
mod error;
mod free_space;
mod marks;
mod namespaces;
mod object;
mod object_table;
pub mod record;
mod stores;
mod tables;
pub mod teams;
pub mod types;
mod usage;
mod version;
mod writers;

pub use self::error::CatalogError;
#[cfg(test)]
pub use self::free_space::FreeSpace;
pub use self::free_space::{GRANULE_BYTES, footprint};
pub use self::marks::Mark;
pub use self::namespaces::KeyHasher;
pub use self::object::{Availability, Object, charge};
pub use self::object_table::MAX_OBJECTS;
pub use self::stores::{Segment, Store, disk_footprint};
pub use self::tables::snapshot::{Loader, Snapshot};
pub use self::tables::{Catalog, Space};
pub use self::usage::Usage;
pub use self::version::{ClusterVersion, ListEncoder};
pub use self::writers::Write;
