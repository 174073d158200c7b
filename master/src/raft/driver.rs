//! The order in which a [`Node`] is driven. The server and the simulator share it.

use super::io::Effect;
use super::node::Node;
use crate::error::MasterError;
use crate::state::Now;

/// Connects a node to a network, a disk and a clock, real or simulated.
pub(crate) trait Driver {
    fn node(&mut self) -> &mut Node;

    fn now(&self) -> Now;

    /// Passes some waiting requests to [`Node::request`]. Returns whether any are left.
    fn serve_requests(&mut self) -> bool;

    fn perform(&mut self, effect: Effect);
}

/// When to call [`step`] again.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Next {
    /// After the next request, input or tick.
    OnEvent,
    /// As soon as I/O has had a turn.
    Soon,
    /// Never: the node has finished [`Node::leave`].
    Stop,
}

/// Does a bounded amount of work. Call it after any number of inputs and ticks, so that they share
/// one log entry, one sync and one ReadIndex round. After an error the node must be dropped.
pub(crate) fn step(driver: &mut impl Driver) -> Result<Next, MasterError> {
    // Not at the end of the last step, because its answers had yet to reach the sockets.
    let now = driver.now();
    driver.node().run_deferred(now);
    let has_requests = driver.serve_requests();
    // A follower's log write starts here, so that it overlaps with applying earlier entries.
    driver.node().process_ready();
    perform_effects(driver)?;
    let now = driver.now();
    let has_work = driver.node().advance(now);
    perform_effects(driver)?;
    Ok(match has_requests || has_work {
        _ if driver.node().has_left() => Next::Stop,
        true => Next::Soon,
        false => Next::OnEvent,
    })
}

fn perform_effects(driver: &mut impl Driver) -> Result<(), MasterError> {
    while let Some(effect) = driver.node().next_effect()? {
        driver.perform(effect);
    }
    Ok(())
}
