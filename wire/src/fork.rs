//! Detecting use after `fork`.

/// Remembers which process created a value.
///
/// A forked child has none of its parent's threads, inherits the locks that they held, and shares
/// its sockets and devices. So it must neither use such a value nor run its destructor.
#[derive(Clone, Copy, Debug)]
pub struct ForkGuard {
    process: u32,
}

impl ForkGuard {
    /// A guard for a value that this process is creating.
    #[expect(clippy::new_without_default, reason = "it depends on the calling process")]
    pub fn new() -> Self {
        Self { process: std::process::id() }
    }

    /// Whether this process got the value through a fork.
    pub fn is_inherited(self) -> bool {
        self.process != std::process::id()
    }
}
