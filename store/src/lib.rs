//! The kvmesh node that lends memory and disk.
