//! What every kvmesh connection has in common: addresses and their lookup, identities, admission,
//! TLS, the handshake, frames and the codec. This crate is internal to kvmesh.

mod added;
mod address;
pub mod admission;
pub mod audit;
pub mod codec;
pub mod credential;
mod fork;
pub mod frame;
#[cfg(feature = "tokio")]
pub mod handshake;
mod identity;
pub mod keyring;
mod positional;
pub mod relay;
mod reload;
#[cfg(feature = "tokio")]
pub mod resolver;
mod setting;
mod size;
#[cfg(feature = "tokio")]
pub mod stream;
pub mod tls;
mod token;
mod trust;

pub use added::{Added, Tag};
pub use address::{Address, AddressError, Addresses};
pub use fork::ForkGuard;
pub use identity::{ClusterId, Epoch, Incarnation, RegionId, SHARD};
pub use setting::{SettingError, host_name, parse_duration, parse_switch};
pub use size::{Size, SizeError};
pub use tls::TlsOptions;
pub use token::Token;
pub use trust::{ExposedWithoutToken, Trust};
