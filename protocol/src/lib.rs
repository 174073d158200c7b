//! What kvmesh masters, stores and clients say to each other.
//!
//! After the handshake, a client or store sends [`Call`] frames and the master sends [`Reply`]
//! frames, in any order. [`link`] is the caller's end, which follows the leader.

mod admin;
mod error;
mod ids;
mod key;
mod keys;
pub mod limits;
pub mod link;
mod message;
mod place;
mod read;
mod status;
mod store;
mod write;

pub use admin::*;
pub use error::*;
pub use ids::*;
pub use key::*;
pub use keys::*;
pub use kvmesh_wire as wire;
pub use message::*;
pub use place::*;
pub use read::*;
pub use status::*;
pub use store::*;
pub use write::*;
