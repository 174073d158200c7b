//! Partial failures between hosts: slow links, and cuts between one pair. Each test has a network
//! of its own, and is ignored by default because that needs user and network namespaces.

#[path = "../support/mod.rs"]
mod support;

mod away;
mod disks;
mod interrupted;
mod links;
mod relays;
mod resolver;
mod stragglers;
mod unreachable;
