//! The kvmesh client, with async and blocking APIs.
