//! The Python module of kvmesh.
