//! The disk tier: a cache of replicas in a directory.
//!
//! Nothing here has to survive a crash intact. The master keeps each replica's checksum and every
//! read is checked against it, so whatever a crash, a race or a bad sector does is at worst a miss.

mod audit;
mod directory;
mod files;
mod handle;
mod index;
mod indexer;
mod io;
mod job;
mod space;
#[cfg(test)]
mod tests;
mod workers;

pub(crate) use self::audit::keep_tidy;
pub(crate) use self::handle::Disk;
pub(crate) use self::job::Job;
