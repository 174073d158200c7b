//! The commands that observe and administer a cluster.

pub mod backup;
pub mod credential;
pub mod doctor;
mod drain;
pub mod health;
mod links;
pub mod member;
pub mod namespace;
pub mod node;
pub mod status;
pub mod top;
