//! The results: as text, and as the file that goes with a bug report.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result};
use serde::Serialize;

use super::super::check::{Check, Verdict};
use super::diagnosis::{Diagnosis, Finding, diagnose};
use super::facts::Host;
use super::path::{Measured, Survey};
use crate::Transport;
use crate::cli::support::output::{counted, percent, speed, word};

#[derive(Serialize)]
pub struct Report {
    pub faults: u64,
    checks: Vec<Check>,
    buffer_bytes: u64,
    paths: Vec<Judged>,
    /// The caller, and then the listener.
    hosts: [Host; 2],
}

#[derive(Serialize)]
struct Judged {
    #[serde(flatten)]
    measured: Measured,
    #[serde(flatten)]
    diagnosis: Diagnosis,
}

impl Report {
    pub fn new(survey: Survey) -> Self {
        let judge =
            |it: &Measured| Judged { measured: it.clone(), diagnosis: diagnose(&survey, it) };
        let paths: Vec<_> = survey.paths.iter().map(judge).collect();
        let mut checks: Vec<_> = survey.hosts.iter().flat_map(describe_host).collect();
        checks.extend(paths.iter().map(describe_path));
        // One setting often slows many paths, and is explained once.
        let mut explained = Vec::<&Finding>::new();
        for finding in paths.iter().flat_map(|path| &path.diagnosis.findings) {
            if !explained.contains(&finding) {
                explained.push(finding);
                checks.push(Check::new(Verdict::Note, word(finding.cause), &finding.detail));
            }
        }
        let Survey { hosts, buffer_bytes, .. } = survey;
        Self { faults: Check::faults(&checks), checks, buffer_bytes, paths, hosts }
    }

    pub fn save(&self, file: &Path) -> Result<()> {
        std::fs::write(file, serde_json::to_string_pretty(self)? + "\n")
            .with_context(|| format!("cannot write {file:?}; name another file with --report"))
    }

    pub fn text(&self, saved_in: Option<impl AsRef<Path>>) -> String {
        let saved = saved_in.map(|file| format!("\nthe report is in {:?}", file.as_ref()));
        Check::text(&self.checks) + &saved.unwrap_or_default()
    }
}

fn describe_host(host: &Host) -> Vec<Check> {
    let counts = [
        (host.nodes.len().max(1), "NUMA node"),
        (host.gpus.len(), "GPU"),
        (host.rdma_ports().count(), "RDMA port"),
    ];
    let counts = counts.map(|(number, noun)| counted(number as u64, noun)).join(", ");
    let check = |verdict, detail: &String| Check::new(verdict, &host.name, detail);
    let mut checks = vec![check(Verdict::Ok, &counts)];
    checks.extend(host.why_no_gpus.iter().map(|why| check(Verdict::Absent, why)));
    checks.extend(host.why_no_nodes.iter().map(|why| check(Verdict::Note, why)));
    let rdma = if host.allows_rdma { Verdict::Fault } else { Verdict::Note };
    checks.extend(host.rdma_faults.iter().map(|fault| check(rdma, fault)));
    checks
}

fn describe_path(Judged { measured: path, diagnosis }: &Judged) -> Check {
    let rate = |bytes| speed(bytes, Duration::from_secs(1));
    let mut detail = path.failure.clone().unwrap_or_else(|| {
        let (write, read) = (rate(path.write_bytes_per_second), rate(path.read_bytes_per_second));
        let transport = path.transport.unwrap_or_default();
        let share = diagnosis.port_bytes_per_second.map(|port| {
            format!(", {} of {}", percent(path.slower_bytes_per_second(), port), rate(port))
        });
        let share = share.unwrap_or_default();
        format!("writes {write} and reads {read} over {transport}{share}, bytes checked")
    });
    if path.ports.iter().all(|ports| !ports.is_empty()) {
        detail += &format!(" ({} to {})", path.ports[0].join("+"), path.ports[1].join("+"));
    }
    let mut causes: Vec<_> = diagnosis.findings.iter().map(|it| word(it.cause)).collect();
    causes.dedup();
    if !causes.is_empty() {
        detail += &format!("; likely cause: {}", causes.join(", "));
        let reason =
            path.passed_over.get(Transport::Rdma.name()).filter(|_| path.failure.is_none());
        detail.extend(reason.map(|reason| format!(" (rdma: {reason})")));
    }
    let verdict = match (&path.failure, causes.is_empty()) {
        (Some(_), _) => Verdict::Fault,
        (None, false) => Verdict::Note,
        (None, true) => Verdict::Ok,
    };
    Check::new(verdict, format_args!("{} to {}", path.places[0], path.places[1]), detail)
}
