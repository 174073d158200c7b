//! The `kvmesh` command.

fn main() {}
