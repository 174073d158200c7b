//! A model client's epoch, and the requests that it makes under it.

use kvmesh_protocol::wire::Epoch;
use kvmesh_protocol::{Refusal, Request, Response, WriteId};

use super::task::Task;

/// Why an attempt ended early. A write may or may not have happened.
#[derive(PartialEq)]
pub enum Stop {
    /// Another attempt may succeed.
    Failed,
    Cancelled,
}

#[derive(Default)]
pub struct Writer {
    epoch: Option<Epoch>,
    sequence: u64,
}

impl Writer {
    pub async fn next_id(&mut self, task: &mut Task) -> WriteId {
        let epoch = match self.epoch {
            Some(epoch) => epoch,
            None => match task.call(Request::OpenEpoch).await {
                Response::Epoch(epoch) => *self.epoch.insert(epoch),
                other => task.unexpected(&other).await,
            },
        };
        self.sequence += 1;
        WriteId { epoch, sequence: self.sequence, settled_below: self.sequence }
    }

    /// Now and then the caller cancels, and the request travels on without it.
    pub async fn call(&mut self, task: &mut Task, request: Request) -> Result<Response, Stop> {
        if task.in_fault_phase() && task.one_in(50) {
            task.send(request.into());
            return Err(Stop::Cancelled);
        }
        match task.call(request).await {
            Response::Refused(Refusal::EpochEnded) => {
                *self = Self::default();
                Err(Stop::Failed)
            }
            response => Ok(response),
        }
    }
}
