//! The commands that work with objects.

pub mod get;
pub mod ls;
pub mod pin;
pub mod put;
pub mod rm;
pub mod stat;
pub mod watch;
