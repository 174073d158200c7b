//! How a leader learns which cluster version all members support.
//!
//! Nothing that a member said earlier counts, because it may have been rolled back since. The
//! leader asks all members at once, each over a new connection, and an answer is good only for a
//! moment. A member that is down or reconnecting therefore blocks the raise.

use std::collections::BTreeMap;
use std::time::Duration;

use kvmesh_protocol::MasterId;

use crate::catalog::ClusterVersion;

/// How often the members are asked, while the leader supports more than the cluster version.
const INTERVAL: Duration = Duration::from_secs(1);

/// How long after the question an answer counts. It is measured on the clock and not in ticks, so
/// that the answers expire while the leader is stalled.
pub(crate) const VERSION_ANSWER_LIFETIME: Duration = Duration::from_millis(500);

#[derive(Default)]
pub(super) struct VersionSurvey {
    asked_at: Option<Duration>,
    answers: BTreeMap<MasterId, ClusterVersion>,
}

impl VersionSurvey {
    /// Whether to ask every member now. If so, earlier answers are forgotten.
    pub fn begin_if_due(&mut self, now: Duration) -> bool {
        let is_due = self.asked_at.is_none_or(|at| now >= at + INTERVAL);
        if is_due {
            *self = Self { asked_at: Some(now), answers: BTreeMap::new() };
        }
        is_due
    }

    pub fn on_answer(&mut self, from: MasterId, asked_at: Duration, version: ClusterVersion) {
        if self.asked_at == Some(asked_at) {
            self.answers.insert(from, version);
        }
    }

    /// The member's process may have ended.
    pub fn on_disconnected(&mut self, member: MasterId) {
        self.answers.remove(&member);
    }

    /// The highest version that this master (`own`) and all `others` are known to support now.
    pub fn common_version(
        &self,
        own: ClusterVersion,
        mut others: impl Iterator<Item = MasterId>,
        now: Duration,
    ) -> Option<ClusterVersion> {
        self.asked_at.filter(|&at| now <= at + VERSION_ANSWER_LIFETIME)?;
        others.try_fold(own, |lowest, id| Some(lowest.min(*self.answers.get(&id)?)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const V1: ClusterVersion = ClusterVersion(1);
    const V2: ClusterVersion = ClusterVersion(2);

    fn common(survey: &VersionSurvey, now: Duration) -> Option<ClusterVersion> {
        survey.common_version(V2, [2, 3].into_iter(), now)
    }

    /// Members 2 and 3 are asked at time zero, and 2 answers that it supports version 2.
    fn half_answered() -> VersionSurvey {
        let mut survey = VersionSurvey::default();
        assert!(survey.begin_if_due(Duration::ZERO));
        survey.on_answer(2, Duration::ZERO, V2);
        survey
    }

    #[test]
    fn the_lowest_answer_counts_once_all_have_answered() {
        for version in [V1, V2] {
            let mut survey = half_answered();
            assert_eq!(common(&survey, Duration::ZERO), None);
            survey.on_answer(3, Duration::ZERO, version);
            assert_eq!(common(&survey, Duration::ZERO), Some(version));
        }
    }

    #[test]
    fn an_answer_does_not_outlive_a_stall_a_disconnection_or_its_round() {
        let mut survey = half_answered();
        survey.on_answer(3, Duration::ZERO, V2);
        assert_eq!(common(&survey, 2 * VERSION_ANSWER_LIFETIME), None);
        survey.on_disconnected(2);
        assert_eq!(common(&survey, Duration::ZERO), None);

        let mut survey = half_answered();
        assert!(survey.begin_if_due(INTERVAL));
        survey.on_answer(3, INTERVAL, V2);
        survey.on_answer(2, Duration::ZERO, V2);
        assert_eq!(common(&survey, INTERVAL), None);
    }
}
