//! `kvmesh simulate`: the hit rates that pools of several sizes would reach on a trace.

mod best;
mod plot;
mod row;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;

use anyhow::{Context, Result};
use kvmesh_master::eviction::{Evictor, Lru, Simulation};
use serde_json::json;

use self::best::Future;
use self::row::Row;
use super::trace::Trace;
use crate::cli::serve::master::Eviction;
use crate::cli::support::output::{Format, count, counted, progress, table};

#[derive(clap::Args)]
pub struct Args {
    /// A file with one request to a line, such as {"hash_ids": [0, 1, 2]}; may be .gz, or - for stdin
    trace: PathBuf,
    /// The sizes of pool to try, in blocks, separated by commas
    #[arg(long, value_name = "N", required = true, value_delimiter = ',')]
    #[arg(value_parser = parse_capacity)]
    capacity_blocks: Vec<usize>,
    /// The policy whose hit rate to report
    #[arg(long, value_name = "NAME", default_value = "default", ignore_case = true)]
    policy: Eviction,
    /// Draw the curves into this file
    #[arg(long, value_name = "FILE.svg")]
    plot: Option<PathBuf>,
    #[command(flatten)]
    format: Format,
}

fn parse_capacity(text: &str) -> Result<usize> {
    let blocks = text.trim().parse().map(NonZeroUsize::get);
    blocks.ok().context("write whole numbers of blocks from 1 up, such as 2000,5000")
}

pub fn run(args: Args) -> Result<()> {
    let trace = Trace::read(&args.trace)?;
    let future = Future::of(&trace);
    let bar = progress("simulating", args.capacity_blocks.len() as u64);
    let row = |&capacity_blocks: &usize| {
        let hit_rate = |evictor| {
            let mut pool = Simulation::new(evictor, capacity_blocks);
            trace.hit_rate(trace.prompts.iter().map(|prompt| pool.request(prompt) as u64).sum())
        };
        let lru_hit_rate = hit_rate(Evictor::new(Box::new(Lru)));
        let hit_rate = match args.policy {
            Eviction::Default => hit_rate(Evictor::default()),
            Eviction::Lru => lru_hit_rate,
        };
        let best_hit_rate = trace.hit_rate(future.hits(capacity_blocks));
        Row { capacity_blocks, hit_rate, lru_hit_rate, best_hit_rate }
    };
    let results: Vec<Row> = bar.wrap_iter(args.capacity_blocks.iter()).map(row).collect();
    drop(bar);

    let (requests, distinct) = (trace.prompts.len() as u64, future.distinct_blocks);
    let ceiling = trace.hit_rate(future.hits(usize::MAX));
    let policy = match args.policy {
        Eviction::Default => "default",
        Eviction::Lru => "lru",
    };
    let summary = format!(
        "{}, {} of {}; an unlimited pool would hit {}",
        counted(requests, "request"),
        counted(trace.blocks, "use"),
        counted(distinct, "block"),
        percent(ceiling)
    );
    let report = json!({
        "policy": policy,
        "requests": requests,
        "blocks": trace.blocks,
        "distinct_blocks": distinct,
        "unlimited_hit_rate": ceiling,
        "results": results,
    });
    if let Some(path) = &args.plot {
        fs::write(path, plot::draw(&results, args.policy, &summary))
            .with_context(|| format!("cannot write the plot to {path:?}"))?;
    }
    args.format.print(&report, || {
        let cells = results.iter().map(|row| {
            let rates = [row.hit_rate, row.lru_hit_rate, row.best_hit_rate];
            let [own, lru, best] = rates.map(percent);
            [count(row.capacity_blocks as u64), own, lru, best]
        });
        format!("{summary}\n\n{}", table([">BLOCKS", ">HIT RATE", ">LRU", ">BEST POSSIBLE"], cells))
    })
}

fn percent(rate: f64) -> String {
    format!("{:.1}%", 100.0 * rate)
}
