//! Watchers' long polls.
//!
//! A watcher pulls, and its cursor holds all its progress. So the leader keeps nothing for it
//! between requests, and one that is slow or stopped costs nothing.

mod reader;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use kvmesh_protocol::limits::{check_count, check_name};
use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{Refusal, Response, Watch};

use self::reader::{MAX_SCANS, read};
use super::context::Context;
use super::output::{Consistency, Output, RequestId};
use crate::catalog::Catalog;

const MAX_WATCHES: usize = 16_384;
/// How long a watch waits for changes. Its empty answer then stands in for the client's ping.
const WAIT: Duration = Duration::from_millis(450);
/// The work, as [`read`] counts it, after which other requests get their turn.
const STEP_COST: usize = 2 << 20;

struct Waiting {
    request_id: RequestId,
    watch: Watch,
    /// The watcher hears only of namespaces within this.
    prefix: Option<Arc<str>>,
    /// When to answer it even if nothing has changed. `None` once that time has come.
    until: Option<Duration>,
}

#[derive(Default)]
pub struct Watches {
    /// These wait for a tick, so that a busy cluster sends each a few large answers a second.
    parked: Vec<Waiting>,
    due: VecDeque<Waiting>,
}

impl Watches {
    pub fn add(
        &mut self,
        cx: &Context,
        id: RequestId,
        watch: &Watch,
        prefix: Option<Arc<str>>,
    ) -> Result<(), Refusal> {
        watch.namespace.iter().try_for_each(|name| check_name("namespace", name))?;
        let scans = watch.cursor.as_ref().map_or(&[][..], |cursor| &cursor.scans);
        check_count("scans", scans.len(), MAX_SCANS)?;
        let mut hosts = scans.iter().map(|scan| &scan.host).chain(&watch.host);
        hosts.try_for_each(|name| check_name("host", name))?;
        if self.parked.len() + self.due.len() >= MAX_WATCHES {
            let text = format!("{MAX_WATCHES} watches are the limit; share one between readers");
            return Err(Refusal::Busy(text));
        }
        let waiting = |until| Waiting { request_id: id, watch: watch.clone(), prefix, until };
        match &watch.cursor {
            Some(cursor) if !cursor.more => self.parked.push(waiting(Some(cx.now + WAIT))),
            _ => self.due.push_back(waiting(None)),
        }
        Ok(())
    }

    /// Wakes the watches that may have an answer.
    pub fn wake(&mut self, cx: &Context) {
        let index = cx.catalog.backlog().index();
        self.due.extend(self.parked.extract_if(.., |waiting| {
            waiting.until.take_if(|until| *until <= cx.now);
            let is_current = waiting.watch.cursor.as_ref().is_some_and(|it| it.index == index);
            waiting.until.is_none() || !is_current
        }));
    }

    /// Whether any wait for [`Self::answer`].
    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    /// Answers some of the watches that are due. The log's entries must have been taken, so that
    /// the catalog is as of the backlog's index.
    pub fn answer(&mut self, catalog: &Catalog, cluster: ClusterId, output: &mut Output) {
        let mut cost = 0;
        while cost < STEP_COST
            && let Some(mut waiting) = self.due.pop_front()
        {
            let changes =
                read(catalog, cluster, &waiting.watch, waiting.prefix.as_deref(), &mut cost);
            let has_news = changes.lagged || changes.synced || !changes.runs.is_empty();
            if has_news || changes.cursor.more || waiting.until.is_none() {
                // The catalog runs ahead of the committed log, and a watcher must not.
                let response = Response::Changes(Box::new(changes));
                output.answer(waiting.request_id, response, Consistency::Replicated);
            } else {
                waiting.watch.cursor = Some(changes.cursor);
                self.parked.push(waiting);
            }
        }
    }
}
