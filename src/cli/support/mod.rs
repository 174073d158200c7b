//! What the commands share: settings, output, signals and child processes.

pub mod children;
pub mod connect;
pub mod logs;
pub mod output;
pub mod settings;
pub mod signals;
pub mod usage;
