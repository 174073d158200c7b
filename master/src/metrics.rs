//! What the server counts as it goes.

use kvmesh_protocol::Request;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// The kinds of request whose times are kept apart. A store's poll waits on purpose, and a view is
/// a ping, so neither is timed.
pub(crate) const OPERATIONS: [&str; 6] =
    ["reserve", "commit", "edit", "locate", "confirm", "other"];

/// A request's place in [`OPERATIONS`], if it is timed.
pub(crate) fn operation(request: &Request) -> Option<usize> {
    match request {
        Request::View | Request::Poll(_) => None,
        Request::Reserve(_) => Some(0),
        Request::Commit(_) => Some(1),
        Request::Edit(_) => Some(2),
        Request::Locate(_) => Some(3),
        Request::Confirm(_) => Some(4),
        _ => Some(5),
    }
}

/// Clones share their counts.
#[derive(Clone)]
pub(crate) struct Timings {
    pub request_seconds: [Histogram; OPERATIONS.len()],
    pub sync_seconds: Histogram,
}

impl Default for Timings {
    fn default() -> Self {
        let histogram = || Histogram::new(exponential_buckets(0.000_025, 2.0, 18));
        Self { request_seconds: OPERATIONS.map(|_| histogram()), sync_seconds: histogram() }
    }
}
