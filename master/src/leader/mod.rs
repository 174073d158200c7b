//! The leader's decisions: it turns requests and timeouts into log records and answers.
//!
//! [`Leader`] dispatches. `requests` has a handler for each kind of request. Every other concern
//! is a component that owns its state and changes the catalog through a `Context`. None of that
//! state is logged: it is lost with the leadership, and safety does not depend on it.

mod access;
mod components;
mod context;
mod convert;
mod dispatch;
mod extras;
mod gc;
mod heat;
mod holds;
mod links;
mod liveness;
mod orders;
mod output;
mod placement;
mod prefix_quota;
mod recency;
mod reclaim;
mod repair;
mod requests;
mod routes;
mod spread;
mod stats;
mod surplus;
mod tiering;
mod watches;
mod writers;

pub use self::access::{Denial, authorize};
pub use self::dispatch::{Leader, Now, Origin};
pub use self::output::{Answer, RequestId, WaitFor};
pub use self::placement::HostId;
#[cfg(test)]
pub use self::recency::Use;
pub use self::recency::absorb_recency;
