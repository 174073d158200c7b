//! Learning from the leader which credentials to admit, and which transports not to offer.

use std::time::{Duration, Instant};

use kvmesh_protocol::wire::keyring::Keyring;
use kvmesh_protocol::{AskPolicy, Refusal, Request, Response, StorePolicy};
use kvmesh_rpc::{MasterClient, RpcError};
use kvmesh_transfer::Engine;
use tokio::time::{sleep, timeout};

const RETRY_PAUSE: Duration = Duration::from_millis(250);

pub(crate) struct PolicyClient {
    pub master: MasterClient,
    pub engine: Engine,
    pub team: Option<String>,
}

impl PolicyClient {
    /// The leader's policy, once that is not the `known` one. `None` if it stays so for a while.
    pub async fn fetch(
        &self,
        known: Option<u64>,
        within: Duration,
    ) -> Result<Option<StorePolicy>, RpcError> {
        let ask = AskPolicy { team: self.team.clone(), seed: self.engine.seed(), known };
        match self.master.call(Request::Policy(ask), Instant::now() + within).await? {
            Response::Policy(policy) => Ok(Some(*policy)),
            _ => Ok(None),
        }
    }

    pub fn apply(&self, policy: StorePolicy) {
        self.engine.forbid(&policy.forbidden_transports);
        self.engine.set_keyring(policy.keyring);
    }

    /// Keeps the policy current. While no master answers, the last one stays.
    pub async fn follow(self) {
        let (mut term, mut known) = (self.master.leader_term(), None);
        loop {
            term.mark_unchanged();
            match self.fetch(known, 2 * AskPolicy::LONGEST_WAIT).await {
                Ok(None) => {}
                Ok(Some(policy)) => {
                    known = Some(policy.digest);
                    self.apply(policy);
                }
                // An older leader has no policy, and the next may be upgraded.
                Err(RpcError::Refused(Refusal::Invalid(_))) => {
                    _ = timeout(AskPolicy::LONGEST_WAIT, term.changed()).await;
                }
                Err(error) => {
                    // A store that the masters turn away would never hear of a revocation.
                    if error.is_denial() {
                        known = None;
                        self.engine.set_keyring(Keyring::default());
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}
