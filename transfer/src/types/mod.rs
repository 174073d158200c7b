//! Plain data that every other layer uses. Nothing here does I/O.

mod batch;
mod deadline;
mod error;
pub(crate) mod packed;
mod region_info;
mod span;
mod transport_names;

pub(crate) use batch::Direction;
pub use batch::{Batch, Cancel, Memory, Piece};
pub(crate) use deadline::{Deadline, POLL_INTERVAL};
pub(crate) use error::check_not_forked;
pub use error::{Error, ErrorKind, Result};
pub use region_info::RegionInfo;
pub(crate) use region_info::{Place, Sharing, check_inside};
pub(crate) use span::{Span, joined};
pub use transport_names::{Transport, Transports};
