//! How a master with an empty data directory finds its place among its `--peers`.
//!
//! The directory may be empty because the cluster is new, or because a volume was lost. In the
//! second case the master has forgotten votes and entries that its old id promised, so it must not
//! use that id. It therefore stays out of Raft until the other masters have told it which it is.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::{MasterId, MasterStatus};
use tokio::sync::Notify;
use tokio::time::timeout;

use super::introduction::{Introduction, other_founders};
use super::mailbox::{Event, Place, Shared};
use super::rejoin::find_leader;
use super::version::introduce;
use super::waiting::Waiting;
use crate::storage::Identity;
use crate::{MasterConfig, MasterError};

/// Random, so that masters which return together or ask a lagging member need not agree on one.
const FRESH_IDS: std::ops::Range<MasterId> = 100_000..1_000_000;
const FIRST_PAUSE: Duration = Duration::from_millis(20);
const LAST_PAUSE: Duration = Duration::from_millis(500);

/// A master that does not know its place yet.
pub(super) struct Undecided {
    pub config: MasterConfig,
    /// Ends the pause between rounds, because a master that has its place is calling.
    pub wake: Arc<Notify>,
}

#[derive(Debug, PartialEq)]
enum Finding {
    Unclear,
    /// No other master has worked with anyone. These are their directories.
    AllEmpty(BTreeMap<MasterId, u128>),
    /// This master may be a founder, and should remember these directories.
    Founder(BTreeMap<MasterId, u128>),
    /// There is a group in which this master cannot have its id.
    NeedsNewId,
    OtherFounders,
}

/// Judges one round of answers from the other peers.
fn judge(ours: &Introduction, answers: &[Introduction], needs_all: bool) -> Finding {
    let our_directory = ours.directories.get(&ours.id);
    let knew_another = |it: &Introduction| {
        it.dismissed.contains(&ours.id)
            || it.directories.get(&ours.id).is_some_and(|known| Some(known) != our_directory)
    };
    if answers.iter().any(knew_another) {
        return Finding::NeedsNewId;
    }
    let founders = || answers.iter().filter(|it| it.founders == ours.founders);
    if !needs_all {
        let is_majority = 2 * (founders().count() + 1) > ours.founders.len();
        let is_other = |it: &Introduction| it.has_been_led && it.founders != ours.founders;
        return if answers.iter().any(|it| is_other(it) && !it.founders.is_empty()) {
            Finding::OtherFounders
        } else if is_majority || founders().any(|it| it.cluster.is_some()) {
            Finding::Founder(BTreeMap::new())
        } else {
            Finding::Unclear
        };
    }
    // Every founder knows the directories of all before it votes, so any one can vouch for ours.
    let knows_all =
        |it: &&Introduction| ours.founders.iter().all(|id| it.directories.contains_key(id));
    let is_empty = |it: &&Introduction| it.cluster.is_none() && it.directories.len() == 1;
    if let Some(founder) = founders().find(knows_all) {
        Finding::Founder(founder.directories.clone())
    } else if answers.iter().any(|it| it.cluster.is_some()) {
        Finding::NeedsNewId
    } else if founders().filter(is_empty).count() + 1 == ours.founders.len() {
        Finding::AllEmpty(answers.iter().flat_map(|it| it.directories.clone()).collect())
    } else {
        Finding::Unclear
    }
}

/// Asks the peers until their answers settle this master's place, and tells the actor.
pub(super) async fn run(config: MasterConfig, wake: Arc<Notify>, shared: Arc<Shared>) {
    let Ok(ours) = shared.ask(Event::Introduce).await else { return };
    let (mut waiting, mut pause, mut last) = (Waiting::default(), FIRST_PAUSE, Finding::Unclear);
    let mut needs_all = config.founding_needs_all;
    let event = loop {
        let (answers, problems) = ask_peers(&config, &ours, &shared).await;
        let finding = judge(&ours, &answers, needs_all);
        // Answers are of different moments. Only a second round shows that no peer had begun to
        // work with a directory that was lost before the first round reached it.
        let is_confirmed = finding == last;
        match &finding {
            Finding::AllEmpty(_) if !is_confirmed => pause = FIRST_PAUSE,
            Finding::Founder(theirs) | Finding::AllEmpty(theirs) => {
                let directories = theirs.clone().into_iter().chain(ours.directories).collect();
                break Event::Placed(Place::Founder(Identity { id: ours.id, directories }));
            }
            Finding::OtherFounders => break Event::Fail(other_founders()),
            Finding::NeedsNewId if !config.rejoin => {
                break Event::Fail(MasterError::LostData(ours.id));
            }
            // Until it can be added it stays undecided, so that it can still found a new cluster if
            // the others are emptied too.
            Finding::NeedsNewId => {
                // There is a cluster, so a round in which its masters are silent proves nothing.
                needs_all = true;
                let reason = match find_leader(&config.peers, &shared).await {
                    Some((_, members)) if belongs(&config, &members, &answers) => {
                        let id = fresh_id(&config, &answers);
                        break Event::Placed(Place::Replacement(Identity::mint(id)));
                    }
                    Some(_) => {
                        "a group is running at some of --peers, but it has no place for this \
                         master's address; correct --peers, or start with --join and run `kvmesh \
                         member add`"
                    }
                    None => {
                        "this master's data directory is empty, and its group has no leader to add \
                         it again; start the other masters or, if most have lost their data, start \
                         all on empty directories"
                    }
                };
                waiting.report(reason, &problems);
            }
            Finding::Unclear if needs_all => {
                waiting.report("waiting for all of --peers, to found the cluster", &problems);
            }
            Finding::Unclear => {
                waiting.report("waiting for most of --peers, to found the cluster", &problems);
            }
        }
        last = finding;
        _ = timeout(pause, wake.notified()).await;
        pause = LAST_PAUSE.min(2 * pause);
    };
    shared.mailbox.do_send(event);
}

/// The other peers' introductions, and what is wrong with each peer that cannot be a founder.
async fn ask_peers(
    config: &MasterConfig,
    ours: &Introduction,
    shared: &Arc<Shared>,
) -> (Vec<Introduction>, Vec<String>) {
    let others = config.peers.iter().filter(|peer| peer.id != ours.id);
    let ask = |address, ours, shared: Arc<Shared>| async move {
        introduce(&address, ours, &shared.greeter).await.map(|(theirs, _)| theirs)
    };
    let asked: Vec<_> = others
        .map(|peer| (peer, actix::spawn(ask(peer.address.clone(), ours.clone(), shared.clone()))))
        .collect();
    let (mut answers, mut problems) = (Vec::<Introduction>::new(), Vec::new());
    for (peer, answer) in asked {
        let mut note =
            |what| problems.push(format!("master {} at {}: {what}", peer.id, peer.address));
        match answer.await.unwrap_or_else(|error| Err(error.to_string())) {
            Err(problem) => note(problem),
            // Two names may lead to one master, which must not count twice.
            Ok(theirs) if answers.iter().chain([ours]).any(|it| it.id == theirs.id) => {
                note(format!("master {} answers there", theirs.id));
            }
            Ok(theirs) => {
                if theirs.founders != ours.founders && theirs.cluster.is_none() {
                    note("it was started with other --peers, or waits to be added".into());
                }
                answers.push(theirs);
            }
        }
    }
    (answers, problems)
}

/// Whether the running group is the one that `--peers` means, and this master may add itself. One
/// wrong address must not make it a voter of another cluster.
fn belongs(config: &MasterConfig, members: &[MasterStatus], answers: &[Introduction]) -> bool {
    let is_peer = |it: &&MasterStatus| config.peers.iter().any(|peer| peer.address == it.address);
    let has_place =
        config.own_entry().is_some_and(|own| members.iter().any(|it| it.address == own.address));
    let was_removed = answers.iter().any(|it| it.dismissed.contains(&config.id));
    let knows_most = 2 * members.iter().filter(is_peer).count() > members.len();
    has_place || (knows_most && (was_removed || config.founding_needs_all))
}

fn fresh_id(config: &MasterConfig, answers: &[Introduction]) -> MasterId {
    let is_known = |id: &MasterId| {
        config.peers.iter().any(|peer| peer.id == *id)
            || answers.iter().any(|it| it.directories.contains_key(id) || it.dismissed.contains(id))
    };
    let mut candidates = std::iter::repeat_with(|| fastrand::u64(FRESH_IDS));
    candidates.find(|id| !is_known(id)).expect("there is no last candidate")
}

#[cfg(test)]
mod tests {
    use kvmesh_protocol::wire::ClusterId;

    use super::*;

    /// A master of three that knows these directories, and has worked if it knows several.
    fn master(id: MasterId, directories: &[(MasterId, u128)]) -> Introduction {
        Introduction {
            id,
            address: "host:1".parse().unwrap(),
            cluster: (directories.len() > 1).then(|| ClusterId::from_bits(1)),
            founders: [1, 2, 3].into(),
            dismissed: [].into(),
            directories: directories.iter().copied().collect(),
            has_been_led: directories.len() > 1,
        }
    }

    #[test]
    fn an_empty_majority_founds_only_if_it_need_not_hear_from_all() {
        let (ours, empty) = (master(1, &[(1, 10)]), [master(2, &[(2, 20)]), master(3, &[(3, 30)])]);
        assert_eq!(judge(&ours, &[], false), Finding::Unclear);
        assert_eq!(judge(&ours, &empty[..1], false), Finding::Founder([].into()));
        assert_eq!(judge(&ours, &empty[..1], true), Finding::Unclear);
        assert_eq!(judge(&ours, &empty, true), Finding::AllEmpty([(2, 20), (3, 30)].into()));
    }

    #[test]
    fn one_master_that_knew_another_directory_outweighs_all_others() {
        let all = [(1, 10), (2, 20), (3, 30)];
        let (ours, vouching) = (master(1, &[(1, 10)]), master(2, &all));
        let answers = [vouching, master(3, &[(1, 11), (3, 30)])];
        assert_eq!(judge(&ours, &answers[..1], true), Finding::Founder(all.into()));
        for needs_all in [false, true] {
            assert_eq!(judge(&ours, &answers, needs_all), Finding::NeedsNewId);
        }
    }

    #[test]
    fn a_group_that_never_met_this_master_cannot_vouch_for_it() {
        let (ours, answers) = (master(1, &[(1, 10)]), [master(2, &[(2, 20), (3, 30)])]);
        assert_eq!(judge(&ours, &answers, true), Finding::NeedsNewId);
    }
}
