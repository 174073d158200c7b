//! Several teams on one cluster of real processes: credentials, dedicated stores, quotas, rotation
//! and TLS.

mod access;
mod credentials;
mod http;
mod rig;
mod rotation;
#[path = "../command/run.rs"]
#[allow(dead_code)]
mod run;
mod stores;
#[path = "../support/mod.rs"]
mod support;
mod tls;
