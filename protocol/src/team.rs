//! Teams: prefixes of namespaces, their credentials, quotas and dedicated stores.

use std::collections::BTreeMap;
use std::time::Duration;

use kvmesh_wire::Added;
use kvmesh_wire::credential::{CredentialId, SecretKey};
use kvmesh_wire::keyring::Keyring;
use serde::{Deserialize, Serialize};

use crate::limits::check_name;
use crate::{Refusal, Status, WriteId};

/// The label of a dedicated store. Its value is the team's prefix.
pub const TEAM_LABEL: &str = "kvmesh.team";

/// The prefix that a store with these labels is dedicated to.
pub fn team_of(labels: &BTreeMap<String, String>) -> Option<&str> {
    labels.get(TEAM_LABEL).map(String::as_str)
}

/// Whether `name` is `prefix`, or lies below it. Parts of a name end at `/`, and match only whole.
pub fn is_within(name: &str, prefix: &str) -> bool {
    name.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
}

/// Whether some namespace is within both prefixes.
pub fn overlap(one: &str, other: &str) -> bool {
    is_within(one, other) || is_within(other, one)
}

/// A prefix as a user writes it, without any `/` at its end.
pub fn parse_prefix(text: &str) -> Result<&str, Refusal> {
    let prefix = text.trim_end_matches('/');
    check_name("prefix", prefix)?;
    if prefix.is_empty() || prefix.ends_with('*') {
        return Err(Refusal::Invalid(format!(
            "{text:?} is not a prefix; write the first parts of the namespaces, such as team-a"
        )));
    }
    Ok(prefix)
}

/// A credential as the masters keep it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Credential {
    /// Its id.
    pub id: CredentialId,
    /// What its issuer calls it.
    pub name: String,
    /// The namespaces that it may use.
    pub prefix: String,
    /// Whether it may only read.
    pub read_only: bool,
    /// When it expires, in milliseconds since 1970.
    pub expires_ms: Option<u64>,
    /// Whether it was revoked, which is final.
    pub revoked: bool,
    /// Left out if it is revoked, and in a list that was asked for without keys.
    pub key: Option<SecretKey>,
}

/// A change to all namespaces within a prefix.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum PrefixChange {
    /// Removes all their objects in one step. Answered with their number.
    Clear(WriteId),
    /// Sets or lifts the limit on their bytes together.
    Quota(Option<u64>),
    /// Whether their objects go only to stores that are dedicated to the prefix. A store's join
    /// sets this too.
    Dedicated(bool),
}

/// A prefix that has a quota, a credential or dedicated stores.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct PrefixStatus {
    /// The prefix.
    pub prefix: String,
    /// The objects within it.
    pub objects: u64,
    /// What they count for against its quota.
    pub used_bytes: u64,
    /// Its quota.
    pub quota_bytes: Option<u64>,
    /// Whether its objects go only to dedicated stores.
    pub dedicated: bool,
}

/// A store asks whom to admit. It is answered with a [`StorePolicy`] once that is not the `known`
/// one, or else as done after at most [`AskPolicy::LONGEST_WAIT`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct AskPolicy {
    /// The prefix that the store is dedicated to.
    pub team: Option<String>,
    /// The seed of its engine's incarnation. A store with a credential must have sent it on the
    /// connection on which it joins.
    pub seed: SecretKey,
    /// The [`StorePolicy::digest`] that it has.
    pub known: Option<u64>,
}

impl AskPolicy {
    /// The longest that a leader keeps it unanswered.
    pub const LONGEST_WAIT: Duration = Duration::from_secs(30);
}

/// Whom a store admits, and over which transports.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct StorePolicy {
    /// Changes when the rest does.
    pub digest: u64,
    /// The credentials that it admits.
    pub keyring: Keyring,
    /// The names of the transports that it must not offer.
    pub forbidden_transports: Vec<String>,
}

impl Status {
    /// Leaves out what could name a team other than the one with `prefix`.
    pub fn restrict_to(&mut self, prefix: &str) {
        self.stores.retain(|store| team_of(&store.labels).is_none_or(|team| overlap(team, prefix)));
        (self.bad_links, self.failing_disks) = (Added(None), Added(None));
        self.away_stores = Vec::new().into();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_matches_whole_parts() {
        assert!(["team-a", "team-a/", "team-a/vllm/m"].iter().all(|it| is_within(it, "team-a")));
        assert!(!["team-ab", "team", "", "x/team-a"].iter().any(|it| is_within(it, "team-a")));
        assert_eq!(parse_prefix("org/team-a/"), Ok("org/team-a"));
        assert!(["", "/", "team-a/*"].iter().all(|it| parse_prefix(it).is_err()));
    }
}
