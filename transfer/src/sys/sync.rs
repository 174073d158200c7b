//! The synchronisation primitives of the model-checked modules, `sys::pool` and
//! `fence::shared_word`. `tests/loom` compiles those files against loom's versions of these.

pub(crate) use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
pub(crate) use std::thread;
use std::time::Duration;

pub(crate) use crossbeam_channel::{Receiver, Sender, bounded};
pub(crate) use parking_lot::{Mutex, RwLock};

/// How long a caller busy-waits for the pool before it parks. A worker's last part usually ends
/// sooner than a parked thread could be woken.
pub(crate) const SPIN_BEFORE_PARK: Duration = Duration::from_micros(50);
