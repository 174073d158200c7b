//! What every kvmesh connection has in common: addresses and their lookup, identities, admission,
//! the handshake, frames and the codec. This crate is internal to kvmesh.

mod added;
mod address;
pub mod admission;
pub mod codec;
mod fork;
pub mod frame;
pub mod handshake;
mod identity;
mod positional;
pub mod relay;
#[cfg(feature = "tokio")]
pub mod resolver;
mod setting;
mod size;
mod trust;

pub use added::{Added, Tag};
pub use address::{Address, AddressError, Addresses};
pub use fork::ForkGuard;
pub use identity::{ClusterId, Epoch, Incarnation, RegionId, SHARD};
pub use setting::{SettingError, host_name, parse_duration, parse_switch};
pub use size::{Size, SizeError};
pub use trust::{ExposedWithoutToken, Token, Trust};
