//! What the server times as it goes.

use kvmesh_protocol::Request;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::histogram::{Histogram, exponential_buckets};

/// The kinds of request whose times are kept apart.
const OPERATIONS: [&str; 6] = ["reserve", "commit", "edit", "locate", "confirm", "other"];

/// A request's place in [`Timings::by_operation`]. Polls and watches wait on purpose and a view is
/// a ping, so they have none.
pub(crate) fn operation(request: &Request) -> Option<usize> {
    match request {
        Request::View | Request::Poll(_) | Request::Watch(_) | Request::Policy(_) => None,
        Request::Reserve(_) | Request::ReservePacked(..) => Some(0),
        Request::Commit(_) => Some(1),
        Request::Edit(_) => Some(2),
        Request::Locate(_) => Some(3),
        Request::Confirm(_) => Some(4),
        _ => Some(5),
    }
}

/// Histograms of seconds. Clones share their counts.
#[derive(Clone)]
pub(crate) struct Timings {
    pub requests: Family<[(&'static str, &'static str); 1], Histogram>,
    /// The members of `requests`, so that serving looks up no label.
    pub by_operation: [Histogram; OPERATIONS.len()],
    pub sync_seconds: Histogram,
}

/// From 25 microseconds to 3 seconds.
fn histogram() -> Histogram {
    Histogram::new(exponential_buckets(0.000_025, 2.0, 18))
}

impl Default for Timings {
    fn default() -> Self {
        let requests = Family::new_with_constructor(histogram as fn() -> Histogram);
        let by_operation = OPERATIONS.map(|it| requests.get_or_create_owned(&[("operation", it)]));
        Self { requests, by_operation, sync_seconds: histogram() }
    }
}
