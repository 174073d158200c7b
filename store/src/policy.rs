//! Learning from the leader which credentials to admit, and which transports not to offer.

use std::time::{Duration, Instant};

use kvmesh_protocol::wire::keyring::Keyring;
use kvmesh_protocol::{AskPolicy, Refusal, Request, Response};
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
    /// Applies the leader's policy if it is not the `known` one, and returns the digest in force.
    pub async fn fetch(
        &self,
        known: Option<u64>,
        within: Duration,
    ) -> Result<Option<u64>, RpcError> {
        let ask = Request::Policy(AskPolicy { team: self.team.clone(), known });
        let Response::Policy(policy) = self.master.call(ask, Instant::now() + within).await? else {
            return Ok(known);
        };
        self.engine.forbid(&policy.forbidden_transports);
        self.engine.set_keyring(policy.keyring);
        Ok(Some(policy.digest))
    }

    /// Keeps the policy current. While no master answers, the last one stays.
    pub async fn follow(self) {
        let (mut term, mut known) = (self.master.leader_term(), None);
        loop {
            term.mark_unchanged();
            match self.fetch(known, 2 * AskPolicy::LONGEST_WAIT).await {
                Ok(digest) => known = digest,
                // An older leader has no policy, and the next may be upgraded.
                Err(RpcError::Refused(Refusal::Invalid(_))) => {
                    _ = timeout(AskPolicy::LONGEST_WAIT, term.changed()).await;
                }
                Err(error) => {
                    // A store that the masters turn away would never hear of a revocation.
                    if error.is_denial() {
                        known = None;
                        let realm = self.engine.keyring().and_then(|keyring| keyring.realm);
                        self.engine.set_keyring(Keyring { realm, ..Keyring::default() });
                    }
                    sleep(RETRY_PAUSE).await;
                }
            }
        }
    }
}
