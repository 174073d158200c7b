//! Whether a NIC really reaches the memory that it has registered.
//!
//! GPU memory can register and still be out of reach, behind ACS or an IOMMU for instance. So the
//! first chain from each GPU through each port follows a probe, and a pair that fails is staged.

use std::collections::HashMap;
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use crate::types::Place;
use crate::{Error, Result};

/// Each try costs a connection, and the cause is usually the host's set-up.
const RETRY_AFTER: Duration = Duration::from_secs(600);

enum Verdict {
    Works,
    /// A probe got no clear answer, which may have been the rail's fault.
    Suspect(Instant),
    Fails(Error, Instant),
}

impl Verdict {
    fn fails(place: Place, name: &str) -> Self {
        let memory = place.gpu().map_or("host memory".into(), |gpu| format!("GPU {gpu}'s memory"));
        let error = Error::declined(format_args!(
            "{name} registers {memory} but cannot access it; check ACS on the PCIe switches and \
             the IOMMU's mode, or set KVMESH_RDMA_GPUDIRECT=off"
        ));
        Self::Fails(error, Instant::now())
    }
}

/// By where the memory is, and the port's index.
#[derive(Default)]
pub(super) struct DirectAccess(Mutex<HashMap<(Place, usize), Verdict>>);

impl DirectAccess {
    /// Whether it still needs a probe, or why it must not be used.
    pub fn needs_probe(&self, place: Place, port: usize) -> Result<bool> {
        match self.0.lock().get(&(place, port)) {
            Some(Verdict::Works) => Ok(false),
            Some(Verdict::Fails(error, at)) if at.elapsed() < RETRY_AFTER => Err(error.clone()),
            _ => Ok(true),
        }
    }

    pub fn note_success(&self, place: Place, port: usize) {
        self.0.lock().insert((place, port), Verdict::Works);
    }

    /// The NIC itself has blamed the memory.
    pub fn note_failure(&self, place: Place, port: usize, name: &str) {
        self.0.lock().insert((place, port), Verdict::fails(place, name));
    }

    /// A probe got no clear answer on a connection that was `made_at` that time. It takes two to
    /// give up, with a new connection in between: a dead link fails the probes on all older ones.
    pub fn note_unanswered(&self, place: Place, port: usize, name: &str, made_at: Instant) {
        let mut verdicts = self.0.lock();
        let verdict = match verdicts.get(&(place, port)) {
            Some(Verdict::Suspect(at) | Verdict::Fails(_, at)) if made_at < *at => return,
            Some(Verdict::Suspect(_) | Verdict::Fails(..)) => Verdict::fails(place, name),
            Some(Verdict::Works) | None => Verdict::Suspect(Instant::now()),
        };
        verdicts.insert((place, port), verdict);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn two_unanswered_probes_bar_one_gpu_on_one_port() {
        let (access, gpu) = (DirectAccess::default(), Place::Gpu(3));
        access.note_unanswered(gpu, 0, "mlx5_0:1", Instant::now());
        access.note_success(gpu, 0);
        access.note_unanswered(gpu, 0, "mlx5_0:1", Instant::now());
        assert!(access.needs_probe(gpu, 0).unwrap());
        access.note_unanswered(gpu, 0, "mlx5_0:1", Instant::now());
        let error = access.needs_probe(gpu, 0).unwrap_err().to_string();
        assert!(error.contains("GPU 3") && error.contains("ACS"), "{error}");
        assert!(
            access.needs_probe(gpu, 1).unwrap() && access.needs_probe(Place::Gpu(2), 0).unwrap()
        );
    }
}
