//! Working out one answer to a watch.
//!
//! Most changes are copied from the backlog. A listing, and the keys of a medium that left or
//! returned, are scanned from the catalog a page at a time. A page is read only once the watcher has
//! had the whole backlog, so both show the same moment, and later changes follow in order.

use kvmesh_protocol::wire::ClusterId;
use kvmesh_protocol::{Changes, Cursor, KeyRun, MediumScan, Tier, Watch, is_within};

use crate::catalog::Catalog;
use crate::catalog::backlog::{Change, HostTier, OPEN_RUNS, Run};
use crate::eviction::Slot;

/// A watcher for whom more media have come or gone is told that it has fallen behind.
pub const MAX_SCANS: usize = 4096;

// Work is counted in bytes copied, and other steps as the bytes that would take as long.
const RUN_COST: usize = 64;
const SLOT_COST: usize = 32;
const KEY_COST: usize = 128;
/// An answer takes no further log entry or slot after this much work.
const ANSWER_COST: usize = 1 << 20;
/// A log entry is never split. One that takes this much might not fit a frame.
const MAX_COST: usize = 16 << 20;

/// The changes after the watch's cursor, or from a new one. Adds its work to `cost`.
pub fn read(
    catalog: &Catalog,
    cluster: ClusterId,
    watch: &Watch,
    prefix: Option<&str>,
    cost: &mut usize,
) -> Changes {
    let reader = |cursor| Reader { catalog, watch, prefix, cursor, runs: Vec::new(), cost: 0 };
    if let Some(cursor) = watch.cursor.as_ref().filter(|cursor| cursor.cluster == cluster) {
        let mut reader = reader(cursor.clone());
        if reader.read_backlog().is_some() {
            return reader.finish(false, cost);
        }
        *cost += reader.cost;
    }
    let (index, listing) = (catalog.backlog().index(), watch.existing.then_some(0));
    let start = Cursor { cluster, index, listing, scans: Vec::new(), more: false };
    reader(start).finish(watch.cursor.is_some(), cost)
}

struct Reader<'a> {
    catalog: &'a Catalog,
    watch: &'a Watch,
    prefix: Option<&'a str>,
    cursor: Cursor,
    runs: Vec<KeyRun>,
    cost: usize,
}

impl Reader<'_> {
    /// `None` if the watcher has fallen behind.
    fn read_backlog(&mut self) -> Option<()> {
        let backlog = self.catalog.backlog();
        for run in backlog.after(self.cursor.index)? {
            if run.index > self.cursor.index && self.cost >= ANSWER_COST {
                return Some(());
            }
            self.cursor.index = run.index;
            self.read_run(run);
            if self.cost > MAX_COST || self.cursor.scans.len() > MAX_SCANS {
                return None;
            }
        }
        self.cursor.index = backlog.index();
        Some(())
    }

    fn read_run(&mut self, run: &Run) {
        self.cost += RUN_COST + self.cursor.scans.len();
        let at = run.at.as_deref().filter(|at| self.wants_host(&at.host));
        match (run.change, at) {
            (Change::MediumLeft | Change::MediumReturned, Some(at)) => self.begin_scan(run, at),
            (Change::Stored | Change::Removed, _) if self.wants_namespace(&run.namespace) => {
                at.into_iter().for_each(|at| self.copy(run, at));
                if run.change == Change::Removed {
                    self.report_unscanned(run);
                }
            }
            _ => {}
        }
    }

    fn copy(&mut self, run: &Run, at: &HostTier) {
        self.cost += run.namespace.len() + at.host.len() + run.keys.len() + 3 * run.lengths.len();
        // Keys arrive as text, so the conversion fails only on a forged log.
        self.runs.extend(String::from_utf8(run.keys.clone()).map(|keys| KeyRun {
            index: run.index,
            stored: run.change == Change::Stored,
            namespace: run.namespace.clone(),
            host: at.host.clone(),
            tier: at.tier.into(),
            keys,
            lengths: run.lengths.clone(),
        }));
    }

    fn begin_scan(&mut self, run: &Run, at: &HostTier) {
        let (medium, returned) = (run.medium.get(), run.change == Change::MediumReturned);
        let (host, tier) = (at.host.clone(), at.tier.into());
        let same =
            |it: &MediumScan| (it.medium, it.returned, &it.host) == (medium, returned, &host);
        self.cursor.scans.retain(|scan| !same(scan));
        self.cursor.scans.push(MediumScan { medium, host, tier, returned, slot: 0 });
    }

    /// Reports replicas that were dropped from a medium which had left, before a scan found them.
    fn report_unscanned(&mut self, run: &Run) {
        let scans = std::mem::take(&mut self.cursor.scans);
        for scan in scans.iter().filter(|it| it.medium == run.medium.get() && !it.returned) {
            if run.at.as_ref().is_none_or(|at| at.host != scan.host) && self.cost <= MAX_COST {
                run.keys().for_each(|key| self.report(scan, run.index, &run.namespace, key));
            }
        }
        self.cursor.scans = scans;
    }

    /// Reports a key of a scanned medium, unless another replica or a later change says otherwise.
    fn report(&mut self, scan: &MediumScan, index: u64, namespace: &str, key: &[u8]) {
        self.cost += KEY_COST;
        if self.catalog.is_stored_at(namespace, key, &scan.host, scan.tier.into()) == scan.returned
        {
            self.push(index, scan.returned, namespace, (&scan.host, scan.tier), key);
        }
    }

    fn finish(mut self, lagged: bool, cost: &mut usize) -> Changes {
        let was_listing = self.cursor.listing.is_some();
        let is_current = self.cursor.index == self.catalog.backlog().index();
        if is_current {
            self.scan_page();
        }
        *cost += RUN_COST + self.cost;
        let Self { mut cursor, runs, .. } = self;
        cursor.more = !is_current || cursor.listing.is_some() || !cursor.scans.is_empty();
        Changes { lagged, runs, synced: was_listing && cursor.listing.is_none(), cursor }
    }

    /// Advances the listing and all scans together, from the one that is furthest behind.
    fn scan_page(&mut self) {
        let mut scans = std::mem::take(&mut self.cursor.scans);
        let Some(mut slot) = scans.iter().map(|it| it.slot).chain(self.cursor.listing).min() else {
            return;
        };
        scans.sort_by_key(|scan| scan.medium);
        // A page has a budget of its own, so that it advances however busy the cluster is.
        let (end, limit) = (self.catalog.objects().end(), self.cost + ANSWER_COST);
        while slot < end && self.cost < limit {
            self.scan_slot(slot, &scans);
            slot += 1;
        }
        let advance = |from: Slot| Some(from.max(slot)).filter(|&next| next < end);
        self.cursor.listing = self.cursor.listing.and_then(advance);
        let unfinished = |scan: MediumScan| Some(MediumScan { slot: advance(scan.slot)?, ..scan });
        self.cursor.scans = scans.into_iter().filter_map(unfinished).collect();
    }

    fn scan_slot(&mut self, slot: Slot, scans: &[MediumScan]) {
        self.cost += SLOT_COST;
        let (catalog, index) = (self.catalog, self.cursor.index);
        let Some((key, object)) = catalog.objects().entry(slot) else { return };
        let namespace = &catalog.namespaces()[object.namespace];
        if !self.wants_namespace(&namespace.name) {
            return;
        }
        let is_listed = !namespace.cleared && self.cursor.listing.is_some_and(|from| from <= slot);
        for medium in object.replicas.media() {
            if is_listed
                && let Some(at) = catalog.backlog().locate(medium)
                && self.wants_host(&at.host)
            {
                self.push(index, true, &namespace.name, (&at.host, at.tier.into()), key);
            }
            let from_medium = &scans[scans.partition_point(|it| it.medium < medium.get())..];
            for scan in from_medium.iter().take_while(|it| it.medium == medium.get()) {
                self.cost += SLOT_COST;
                if scan.slot <= slot {
                    self.report(scan, index, &namespace.name, key);
                }
            }
        }
    }

    fn push(&mut self, index: u64, stored: bool, namespace: &str, at: (&str, Tier), key: &[u8]) {
        let Ok(key) = str::from_utf8(key) else { return };
        self.cost += KEY_COST + key.len();
        // Keys may overtake changes of the same kind only.
        let open = self.runs.iter_mut().rev().take(OPEN_RUNS);
        let mut open = open.take_while(|run| (run.index, run.stored) == (index, stored));
        if let Some(run) =
            open.find(|run| run.namespace == namespace && (&*run.host, run.tier) == at)
        {
            run.keys.push_str(key);
            return run.lengths.push(key.len() as u16);
        }
        let (namespace, host, tier) = (namespace.to_owned(), at.0.to_owned(), at.1);
        self.cost += RUN_COST + namespace.len() + host.len();
        let (keys, lengths) = (key.to_owned(), vec![key.len() as u16]);
        self.runs.push(KeyRun { index, stored, namespace, host, tier, keys, lengths });
    }

    fn wants_namespace(&self, namespace: &str) -> bool {
        self.watch.namespace.as_ref().is_none_or(|wanted| wanted == namespace)
            && self.prefix.is_none_or(|prefix| is_within(namespace, prefix))
    }

    fn wants_host(&self, host: &str) -> bool {
        self.watch.host.as_ref().is_none_or(|wanted| wanted == host)
    }
}
