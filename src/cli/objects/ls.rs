//! `kvmesh ls`.

use anyhow::Result;
use serde::Serialize;

use crate::cli::support::connect::ClientArgs;
use crate::cli::support::output::{Format, printable};
use crate::{Listed, Size};

#[derive(clap::Args)]
pub struct Args {
    /// List only the keys that start with this
    prefix: Option<String>,
    /// Show sizes too
    #[arg(short, long)]
    long: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Serialize)]
struct Report<'a> {
    keys: &'a [Listed],
}

pub fn run(args: Args) -> Result<()> {
    let listing = args.client.connect()?.list(&args.prefix.unwrap_or_default());
    let mut keys = listing.collect::<Result<Vec<_>, _>>()?;
    keys.sort_unstable_by(|a, b| a.key.cmp(&b.key));
    let line = |Listed { key, size }: &Listed| match args.long {
        true => format!("{:>10}  {}\n", Size(*size).to_string(), printable(key)),
        false => printable(key) + "\n",
    };
    args.format.print(&Report { keys: &keys }, || keys.iter().map(line).collect())
}
