//! What clients say of their links to stores.
//!
//! A report is evidence about one pair. It counts against the store only when most hosts agree.
//! Hosts are counted, and not clients, because one firewall rule cuts off every client of a host.

use std::collections::BTreeMap;
use std::time::Duration;

use kvmesh_protocol::wire::Incarnation;
use kvmesh_protocol::{BadLink, LinkFault, LinkReport};

use crate::catalog::types::StoreId;

/// Fewer hosts than this never make a store suspect, even if no others are in use.
const QUORUM_HOSTS: usize = 3;
/// A report outlasts two lost repeats.
const REPORT_LASTS: Duration = LinkReport::INTERVAL.saturating_mul(3);
const EXPIRY_PERIOD: Duration = Duration::from_secs(1);
/// As many as may be connected. Further clients' reports are ignored.
const MAX_REPORTS: usize = 16_384;
const MAX_LISTED: usize = 1024;

/// How many clients each host has.
type Hosts = BTreeMap<String, usize>;

#[derive(Default)]
pub struct LinkReports {
    /// Each client's latest, and when it came.
    reports: BTreeMap<Incarnation, (LinkReport, Duration)>,
    reporting: Hosts,
    cut_off: BTreeMap<StoreId, Hosts>,
    expiry_due: Duration,
}

impl LinkReports {
    pub fn insert(&mut self, report: LinkReport, now: Duration) {
        if let Some((earlier, _)) = self.reports.remove(&report.client) {
            self.tally(&earlier, -1);
        }
        if self.reports.len() < MAX_REPORTS {
            self.tally(&report, 1);
            self.reports.insert(report.client, (report, now));
        }
    }

    pub fn expire(&mut self, now: Duration) {
        if now >= self.expiry_due {
            self.expiry_due = now + EXPIRY_PERIOD;
            let old = self.reports.extract_if(.., |_, (_, heard)| now - *heard >= REPORT_LASTS);
            for (_, (report, _)) in old.collect::<Vec<_>>() {
                self.tally(&report, -1);
            }
        }
    }

    /// Whether most of the hosts whose clients are in use cannot reach the store.
    pub fn most_cannot_reach(&self, store: StoreId) -> bool {
        let hosts = self.cut_off.get(&store).map_or(0, Hosts::len);
        hosts >= QUORUM_HOSTS && 2 * hosts > self.reporting.len()
    }

    /// The bad links to the stores that are `present`, by host.
    pub fn list(&self, present: impl Fn(StoreId) -> bool) -> Vec<BadLink> {
        let links = self.reports.values().flat_map(|(LinkReport { host, pid, faults, .. }, _)| {
            let faults = faults.iter().filter(|(store, _)| present((*store).into()));
            faults.map(|&(store, fault)| BadLink { host: host.clone(), pid: *pid, store, fault })
        });
        let mut links: Vec<_> = links.take(MAX_LISTED).collect();
        links.sort_by(|a, b| (&a.host, a.pid, a.store).cmp(&(&b.host, b.pid, b.store)));
        links
    }

    fn tally(&mut self, LinkReport { host, is_in_use, faults, .. }: &LinkReport, change: isize) {
        if !is_in_use {
            return;
        }
        let count = |hosts: &mut Hosts| {
            let clients = hosts.entry(host.clone()).or_default();
            *clients = clients.saturating_add_signed(change);
            if *clients == 0 {
                hosts.remove(host);
            }
        };
        count(&mut self.reporting);
        for &(store, _) in faults.iter().filter(|(_, fault)| *fault == LinkFault::Unreachable) {
            let hosts = self.cut_off.entry(store.into()).or_default();
            count(hosts);
            if hosts.is_empty() {
                self.cut_off.remove(&store.into());
            }
        }
    }
}
