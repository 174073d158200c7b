//! One line of the results.

use serde::Serialize;

/// The hit rates at one capacity.
#[derive(Serialize)]
pub struct Row {
    pub capacity_blocks: usize,
    pub hit_rate: f64,
    pub lru_hit_rate: f64,
    pub best_hit_rate: f64,
}
