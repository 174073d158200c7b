//! The recent changes to replicas, by log index, for watchers.
//!
//! Every master fills its backlog as it applies records, whether or not anybody watches, so a new
//! leader has the same changes under the same indexes. It is not part of a snapshot.

use std::collections::{BTreeMap, VecDeque};
use std::sync::Arc;

use super::types::{MediumId, Tier};

/// How many of the latest runs a key may join. The replicas of a put alternate between media.
pub const OPEN_RUNS: usize = 16;

/// Where a medium is, as watchers are told.
#[derive(Debug, PartialEq, Eq)]
pub struct HostTier {
    pub host: String,
    pub tier: Tier,
}

/// The media that can be read.
pub type Media = BTreeMap<MediumId, Arc<HostTier>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Change {
    Stored,
    Removed,
    MediumLeft,
    MediumReturned,
}

/// Changes of one kind that one log entry made to one medium and namespace.
pub struct Run {
    pub index: u64,
    pub change: Change,
    pub medium: MediumId,
    /// `None` for a removal that changes nothing for a watcher who is up to date: the medium had
    /// left, or the key is still on that host and tier.
    pub at: Option<Arc<HostTier>>,
    pub namespace: String,
    /// The keys, end to end.
    pub keys: Vec<u8>,
    pub lengths: Vec<u16>,
}

impl Run {
    pub fn keys(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = &self.keys[..];
        self.lengths.iter().filter_map(move |&length| rest.split_off(..length.into()))
    }

    fn bytes(&self) -> usize {
        size_of::<Self>()
            + self.namespace.len()
            + self.keys.capacity()
            + 2 * self.lengths.capacity()
    }
}

/// The default one records nothing, which suits a catalog that is being loaded.
#[derive(Default)]
pub struct Backlog {
    limit_bytes: usize,
    bytes: usize,
    runs: VecDeque<Run>,
    /// The last log entry that is complete. Changes belong to the one after it.
    index: u64,
    /// All changes after this entry are kept. `None` until the position in the log is known.
    kept_after: Option<u64>,
    media: Media,
}

impl Backlog {
    pub fn new(limit_bytes: usize, media: Media) -> Self {
        Self { limit_bytes: limit_bytes.max(1), media, ..Self::default() }
    }

    pub fn is_recording(&self) -> bool {
        self.limit_bytes > 0
    }

    pub fn index(&self) -> u64 {
        self.index
    }

    /// Notes that the log has reached `index`, perhaps through entries that hold no records.
    pub fn reach(&mut self, index: u64) {
        self.index = self.index.max(index);
        self.kept_after.get_or_insert(self.index);
    }

    /// The records applied since the last call are one log entry.
    pub fn end_entry(&mut self) {
        self.kept_after.get_or_insert(self.index);
        self.index += 1;
    }

    /// The changes after entry `index`, if all of them are kept.
    pub fn after(&self, index: u64) -> Option<impl Iterator<Item = &Run>> {
        let is_kept = (self.kept_after.unwrap_or(self.index)..=self.index).contains(&index);
        is_kept.then(|| self.runs.range(self.runs.partition_point(|run| run.index <= index)..))
    }

    /// Where a medium is, if it can be read.
    pub fn locate(&self, medium: MediumId) -> Option<&HostTier> {
        self.media.get(&medium).map(Arc::as_ref)
    }

    /// Records a change to one key. Only one that is `announced` reaches every watcher.
    pub fn push(
        &mut self,
        change: Change,
        medium: MediumId,
        announced: bool,
        namespace: &str,
        key: &[u8],
    ) {
        let index = self.index + 1;
        // Keys may overtake changes of the same kind only.
        let open = self.runs.iter().rev().take(OPEN_RUNS);
        let from_end =
            open.take_while(|run| (run.index, run.change) == (index, change)).position(|run| {
                run.medium == medium && run.at.is_some() == announced && run.namespace == namespace
            });
        if from_end.is_none() {
            let at = self.media.get(&medium).filter(|_| announced).cloned();
            self.begin_run(change, medium, at, namespace);
        }
        let position = self.runs.len() - 1 - from_end.unwrap_or(0);
        let run = &mut self.runs[position];
        self.bytes -= run.bytes();
        run.keys.extend_from_slice(key);
        run.lengths.push(key.len() as u16);
        self.bytes += run.bytes();
        self.trim();
    }

    /// Records which media have left, and which have returned with replicas on them.
    pub fn set_media(&mut self, media: Media, has_replicas: impl Fn(MediumId) -> bool) {
        let old = std::mem::take(&mut self.media);
        for (&medium, at) in old.iter().filter(|&(medium, at)| media.get(medium) != Some(at)) {
            self.begin_run(Change::MediumLeft, medium, Some(at.clone()), "");
        }
        for (&medium, at) in &media {
            if old.get(&medium) != Some(at) && has_replicas(medium) {
                self.begin_run(Change::MediumReturned, medium, Some(at.clone()), "");
            }
        }
        self.media = media;
        self.trim();
    }

    fn begin_run(
        &mut self,
        change: Change,
        medium: MediumId,
        at: Option<Arc<HostTier>>,
        namespace: &str,
    ) {
        let (index, namespace, (keys, lengths)) =
            (self.index + 1, namespace.to_owned(), Default::default());
        let run = Run { index, change, medium, at, namespace, keys, lengths };
        self.bytes += run.bytes();
        self.runs.push_back(run);
    }

    fn trim(&mut self) {
        while self.bytes > self.limit_bytes
            && let Some(run) = self.runs.pop_front()
        {
            self.bytes -= run.bytes();
            self.kept_after = Some(run.index);
        }
    }
}
