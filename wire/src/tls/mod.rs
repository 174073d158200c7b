//! TLS 1.3, in which both ends show a certificate from the cluster's authority.

mod config;
mod session;

pub use self::config::{Tls, TlsOptions};
pub use self::session::{Session, describe_failure};
