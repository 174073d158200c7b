//! Following the catalog's changes.

use std::time::Duration;

use kvmesh_wire::ClusterId;
use serde::{Deserialize, Serialize};

use crate::Tier;

/// Asks for the committed changes after a cursor. Answered by [`Changes`]: when there are some, or
/// else after at most [`Watch::LONGEST_WAIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watch {
    /// Only this namespace's keys.
    pub namespace: Option<String>,
    /// Only the replicas on this host.
    pub host: Option<String>,
    /// Whether a new cursor begins with a listing of what is stored.
    pub existing: bool,
    /// The last answer's, or `None` to start now.
    pub cursor: Option<Cursor>,
}

impl Watch {
    /// The longest that a leader keeps a watch unanswered.
    pub const LONGEST_WAIT: Duration = Duration::from_millis(700);
}

/// All that a master needs to know of a watcher's progress, so that any master can carry on.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Cursor {
    /// The cluster whose log it counts.
    pub cluster: ClusterId,
    /// The last log entry that the watcher has heard of.
    pub index: u64,
    /// The slot at which the listing goes on, unless it is complete.
    pub listing: Option<u32>,
    /// The media whose keys the watcher has yet to be told.
    pub scans: Vec<MediumScan>,
    /// More is ready, so the next request is answered at once.
    pub more: bool,
}

/// A medium left or returned. That is one record, so its keys are found by a scan of the catalog.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct MediumScan {
    /// Its number in the catalog.
    pub medium: u32,
    /// Its store's host at the time.
    pub host: String,
    /// Its kind.
    pub tier: Tier,
    /// Whether it returned or left.
    pub returned: bool,
    /// The slot at which the scan goes on.
    pub slot: u32,
}

/// The answer to [`Watch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Changes {
    /// Changes after the request's cursor are no longer known. `runs` start from a new one.
    pub lagged: bool,
    /// The changes, in order.
    pub runs: Vec<KeyRun>,
    /// The listing ends with these runs.
    pub synced: bool,
    /// Where to go on.
    pub cursor: Cursor,
}

/// Keys that changed in the same way.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct KeyRun {
    /// The log entry that changed them, or as of which they were scanned.
    pub index: u64,
    /// Whether they came to this host and tier, or left it.
    pub stored: bool,
    /// Their namespace.
    pub namespace: String,
    /// The host.
    pub host: String,
    /// The tier.
    pub tier: Tier,
    /// The keys, end to end, so that the leader does no work per key and watcher.
    pub keys: String,
    /// The bytes of each key.
    pub lengths: Vec<u16>,
}
