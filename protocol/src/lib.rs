//! What kvmesh masters, stores and clients say to each other. This crate is internal to kvmesh.
//!
//! After the handshake, a client or store sends [`Call`] frames and the master sends [`Reply`]
//! frames, in any order. This crate has the messages only; `kvmesh-rpc` sends them.
//!
//! The fields of protocol 1 are frozen. Declare a new one as [`wire::Added`], and put a new variant
//! at the end of its enum. A master refuses a request that it does not know. Send a new kind of
//! response or order only to a caller that has shown that it knows it.

mod admin;
mod error;
mod ids;
mod key;
mod keys;
pub mod limits;
mod link;
mod message;
pub mod numa_label;
mod place;
mod read;
mod status;
mod store;
mod team;
mod watch;
mod write;

pub use admin::*;
pub use error::*;
pub use ids::*;
pub use key::*;
pub use keys::*;
pub use kvmesh_wire as wire;
pub use link::*;
pub use message::*;
pub use place::*;
pub use read::*;
pub use status::*;
pub use store::*;
pub use team::*;
pub use watch::*;
pub use write::*;
