//! Why a log entry or snapshot cannot be applied.

use kvmesh_protocol::wire::codec::DecodeError;

/// A log entry or snapshot that cannot be used. The catalog that met it must be dropped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum CatalogError {
    /// Its bytes are damaged, or from a later release.
    #[error(transparent)]
    Unreadable(#[from] DecodeError),
    /// It contradicts what came before it.
    #[error("the stored catalog is inconsistent: {0}")]
    Inconsistent(&'static str),
    /// The cluster version is above the highest that this master supports.
    #[error(
        "the cluster has version {found} and this master supports only {supported}, and a cluster \
         version is never lowered; run a release that supports it, without a lower \
         --max-cluster-version"
    )]
    ClusterVersion {
        /// The cluster's version.
        found: u16,
        /// The highest that this master supports.
        supported: u16,
    },
}

pub fn require(condition: bool, otherwise: &'static str) -> Result<(), CatalogError> {
    need(condition.then_some(()), otherwise)
}

pub fn need<T>(value: Option<T>, otherwise: &'static str) -> Result<T, CatalogError> {
    value.ok_or(CatalogError::Inconsistent(otherwise))
}
