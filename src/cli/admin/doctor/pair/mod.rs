//! `kvmesh doctor` between two hosts: one listens, and the other measures the paths to it.

mod buffer;
mod caller;
mod diagnosis;
mod facts;
mod listener;
mod mailbox;
mod path;
mod pci;
mod report;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::Result;

use self::report::Report;
use crate::cli::support::output::Format;
use crate::cli::support::settings::positive_duration;
use crate::{Address, ClientOptions, Size};

/// Longer ones are cut to this, which no clock overflows on.
const LONGEST_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);

// None of these has a variable: a store's KVMESH_LISTEN must not make its doctor listen.
#[derive(clap::Args)]
#[group(id = "pair")]
#[command(next_help_heading = "Between two hosts")]
pub struct Args {
    /// Wait here for another host's `kvmesh doctor --peer`, serve it, and stop
    #[arg(long, value_name = "ADDR", conflicts_with_all = ["peer", "host_only"])]
    listen: Option<Address>,
    /// Stop listening after this long without a request
    #[arg(long, value_name = "TIME", value_parser = positive_duration)]
    #[arg(default_value = "10m", requires = "listen")]
    wait: Duration,
    /// Check and measure each NUMA node's and GPU's path to the doctor that listens there
    #[arg(long, value_name = "ADDR", conflicts_with = "host_only")]
    peer: Option<Address>,
    /// The memory that each path uses at each end
    #[arg(long, value_name = "SIZE", value_parser = buffer::parse_size)]
    #[arg(default_value = "256MiB", requires = "peer")]
    buffer: Size,
    /// Where to write the report
    #[arg(long, value_name = "FILE", default_value = "kvmesh-doctor.json", requires = "peer")]
    report: PathBuf,
}

impl Args {
    /// Runs either side, and returns the number of faults. It is `None` if neither was asked for.
    pub fn run(&self, options: &ClientOptions, format: Format) -> Result<Option<u64>> {
        if let Some(address) = &self.listen {
            return listener::serve(address, options, self.wait).map(|()| Some(0));
        }
        let Some(address) = &self.peer else { return Ok(None) };
        let mut options = options.clone();
        options.timeout = options.timeout.min(LONGEST_TIMEOUT);
        let report = Report::new(caller::survey(address, &options, self.buffer.0)?);
        // The file comes first because a closed pipe ends the command, and its error last so that
        // the results are still shown.
        let saved = report.save(&self.report);
        format.print(&report, || report.text(saved.is_ok().then_some(&self.report)))?;
        saved.map(|()| Some(report.faults))
    }
}
