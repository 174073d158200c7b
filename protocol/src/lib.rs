//! What kvmesh masters, stores and clients say to each other.
