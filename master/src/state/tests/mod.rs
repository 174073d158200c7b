//! The core, driven through its requests by model stores and a model writer.

mod allocator;
mod away;
mod cluster;
mod events;
mod formats;
mod healing;
mod lookups;
mod namespaces;
mod numa;
mod packed;
mod placement;
mod puts;
mod random;
mod reads;
mod record_samples;
mod spreading;
mod teams;
mod tiers;
