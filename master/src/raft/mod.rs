//! One member of the Raft group, built on raft-rs. It has no socket, disk or clock of its own.
//!
//! A [`Node`] is given requests, [`Input`]s and ticks. [`step`] then does the work that they share,
//! and hands the resulting [`Effect`]s to a [`Driver`]: the server, or the simulator.

mod driver;
mod election;
mod group;
mod io;
mod leader_state;
mod log;
mod logger;
mod member_changes;
mod membership;
mod message;
mod node;
mod pending_replies;
#[cfg(test)]
mod protocol_1_tests;
mod snapshot_meta;
mod snapshots;
mod state_machine;
mod version_survey;
mod write_queue;

pub(crate) use self::driver::{Driver, Next, step};
pub(crate) use self::io::{Append, DiskWork, Effect, Input, Recovered, TICK};
pub(crate) use self::message::PeerMessage;
pub(crate) use self::node::Node;
pub(crate) use self::node::health::Health;
pub(crate) use self::snapshot_meta::{LoadedSnapshot, SnapshotMeta};
pub(crate) use self::state_machine::apply_entry;
#[cfg(test)]
pub(crate) use self::version_survey::VERSION_ANSWER_LIFETIME;
pub(crate) use crate::state::RequestId;
