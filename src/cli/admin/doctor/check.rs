//! What the doctor finds.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::cli::support::output::{printable, word};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Ok,
    /// It works, and could work better.
    Note,
    /// The hardware is not there, which is no fault.
    Absent,
    Fault,
}

/// One finding. The detail of a fault names its remedy.
#[derive(Debug, Serialize)]
pub struct Check {
    pub subject: String,
    pub verdict: Verdict,
    pub detail: String,
    #[serde(flatten)]
    pub probe: Option<Probe>,
}

impl Check {
    pub fn new(verdict: Verdict, subject: impl ToString, detail: impl ToString) -> Self {
        Self { subject: subject.to_string(), verdict, detail: detail.to_string(), probe: None }
    }

    pub fn faults(checks: &[Self]) -> u64 {
        checks.iter().filter(|check| check.verdict == Verdict::Fault).count() as u64
    }

    pub fn text(checks: &[Self]) -> String {
        let verdict = if Self::faults(checks) == 0 { "\nno faults" } else { "" };
        checks.iter().map(Self::lines).collect::<String>() + verdict
    }

    fn lines(&self) -> String {
        let Self { subject, verdict, detail, probe } = self;
        let reasons = probe.iter().flat_map(|probe| &probe.passed_over);
        let reasons = reasons.map(|(name, why)| format!("{:8}  not {name}: {why}", ""));
        let lines = [format!("{:8}{subject}: {detail}", word(verdict))].into_iter().chain(reasons);
        lines.map(|line| printable(&line) + "\n").collect()
    }
}

/// How bytes came from a store.
#[derive(Debug, Serialize)]
pub struct Probe {
    pub transport: &'static str,
    pub bytes_per_second: u64,
    /// Why each faster transport was not used.
    pub passed_over: BTreeMap<&'static str, String>,
}
