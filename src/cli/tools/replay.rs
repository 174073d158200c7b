//! `kvmesh replay`: plays a trace as a serving engine would, but as fast as it can.

use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde::Serialize;

use super::trace::Trace;
use crate::cli::support::connect::{ClientArgs, quoted, scratch_namespace};
use crate::cli::support::output::{Format, count, counted, percent, progress};
use crate::cli::support::usage::usage;
use crate::{Client, Get, Put, PutOptions, Size};

const MAX_BLOCK_BYTES: u64 = 1 << 30;
/// A longer prompt is moved in several calls, which bounds the memory taken.
const BATCH_BYTES: usize = 256 << 20;

#[derive(clap::Args)]
#[command(mut_arg("namespace", |arg| {
    let help = "The namespace of the keys [default: a new one for each run]";
    arg.default_value("").hide_default_value(true).help(help)
}))]
pub struct Args {
    /// A file with one request to a line, such as {"hash_ids": [0, 1, 2]}; may be .gz, or - for stdin
    trace: PathBuf,
    /// The bytes stored for each block
    #[arg(long, value_name = "SIZE", default_value = "4KiB")]
    block_size: Size,
    /// Act as an engine on each of these hosts, which take the requests in turn [default: this host]
    #[arg(long, value_name = "NAME,...", value_delimiter = ',')]
    hosts: Vec<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Default, Serialize)]
struct Report {
    requests: u64,
    blocks: u64,
    /// Blocks that were read back right, as part of an unbroken prefix.
    hits: u64,
    hit_rate: f64,
    wrong_blocks: u64,
    /// Blocks that a lookup found and the get could not deliver.
    failed_gets: u64,
    stored_blocks: u64,
    block_bytes: u64,
    seconds: f64,
    namespace: String,
}

pub fn run(args: Args) -> Result<()> {
    let Size(block_bytes) = args.block_size;
    if !(1..=MAX_BLOCK_BYTES).contains(&block_bytes) {
        return Err(usage(format!("--block-size must be from 1 B to {}", Size(MAX_BLOCK_BYTES))));
    }
    let trace = Trace::read(&args.trace)?;
    let mut options = args.client.options()?;
    if options.namespace.is_empty() {
        options.namespace =
            scratch_namespace(&options, &format!("replay-{:08x}", fastrand::u32(..)))?;
    }
    let hosts = if args.hosts.is_empty() { vec![options.host.clone()] } else { args.hosts };
    let connect = |host| {
        options.host = host;
        Client::connect(&options)
    };
    let clients: Vec<Client> = hosts.into_iter().map(connect).collect::<Result<_, _>>()?;
    let mut engine = Engine {
        block_bytes: block_bytes as usize,
        buffer: Vec::new(),
        expected: vec![0; block_bytes as usize],
        report: Report { block_bytes, namespace: options.namespace, ..Report::default() },
    };

    let (bar, started) = (progress("replaying", trace.prompts.len() as u64), Instant::now());
    for ((number, prompt), client) in (1..).zip(&trace.prompts).zip(clients.iter().cycle()) {
        engine.serve(client, prompt).with_context(|| format!("request {number} failed"))?;
        bar.set_message(format!("{} hits", percent(engine.report.hits, engine.report.blocks)));
        bar.inc(1);
    }
    drop(bar);

    let (seconds, hit_rate) = (started.elapsed().as_secs_f64(), trace.hit_rate(engine.report.hits));
    let report = Report { seconds, hit_rate, ..engine.report };
    args.format.print(&report, || describe(&report, &args.client.cluster.flag()))?;
    let wrong = counted(report.wrong_blocks, "block");
    ensure!(report.wrong_blocks == 0, "{wrong} came back with other bytes than were put");
    Ok(())
}

fn describe(report: &Report, master_flag: &str) -> String {
    let &Report { requests, blocks, hits, seconds, .. } = report;
    let moved = |blocks: u64| format!("{} ({})", count(blocks), Size(blocks * report.block_bytes));
    let rate = count((requests as f64 / seconds) as u64);
    let clear = format!("kvmesh namespace clear {}{master_flag} --yes", quoted(&report.namespace));
    let lines = [
        format!("requests      {} in {seconds:.1} s, {rate} a second", count(requests)),
        format!("blocks        {}", count(blocks)),
        format!("hit rate      {}", percent(hits, blocks)),
        format!("read back     {}", moved(hits)),
        format!("stored        {}", moved(report.stored_blocks)),
        format!("failed gets   {}", count(report.failed_gets)),
        format!("wrong blocks  {}", count(report.wrong_blocks)),
        String::new(),
        format!("To remove its blocks: {clear}"),
    ];
    lines.join("\n")
}

/// Stands in for a serving engine. A block's bytes derive from its id.
struct Engine {
    block_bytes: usize,
    buffer: Vec<u8>,
    expected: Vec<u8>,
    report: Report,
}

impl Engine {
    fn serve(&mut self, client: &Client, prompt: &[u64]) -> Result<()> {
        // With the size in the key, runs with other sizes can share a namespace.
        let keys: Vec<_> = prompt.iter().map(|id| format!("{}/{id}", self.block_bytes)).collect();
        let batch = (BATCH_BYTES / self.block_bytes).max(1);
        let bytes = prompt.len().min(batch) * self.block_bytes;
        self.buffer.resize(bytes.max(self.buffer.len()), 0);

        let lookup = client.lookup(&keys)?;
        let mut hits = 0;
        while hits < lookup.prefix() {
            let end = lookup.prefix().min(hits + batch);
            hits += self.load(client, &keys[hits..end], &prompt[hits..end]);
            if hits < end {
                break;
            }
        }
        drop(lookup);

        for start in (hits..prompt.len()).step_by(batch) {
            let end = prompt.len().min(start + batch);
            self.store(client, keys[..start].last(), &keys[start..end], &prompt[start..end])?;
        }
        self.report.requests += 1;
        self.report.blocks += prompt.len() as u64;
        self.report.hits += hits as u64;
        Ok(())
    }

    /// Reads and checks blocks, and returns how many, from the first, are right.
    fn load(&mut self, client: &Client, keys: &[String], ids: &[u64]) -> usize {
        let targets = keys.iter().zip(self.buffer.chunks_mut(self.block_bytes));
        let mut gets: Vec<_> = targets.map(|(key, target)| Get::new(key, target)).collect();
        let results = client.get_batch(&mut gets);
        drop(gets);
        let mut right = Vec::with_capacity(ids.len());
        for ((result, &id), bytes) in
            results.iter().zip(ids).zip(self.buffer.chunks(self.block_bytes))
        {
            compute(id, &mut self.expected);
            let is_right =
                result.as_ref().is_ok_and(|it| bytes[..it.bytes as usize] == self.expected);
            self.report.failed_gets += u64::from(result.is_err());
            self.report.wrong_blocks += u64::from(result.is_ok() && !is_right);
            right.push(is_right);
        }
        right.into_iter().take_while(|&is_right| is_right).count()
    }

    fn store(
        &mut self,
        client: &Client,
        parent: Option<&String>,
        keys: &[String],
        ids: &[u64],
    ) -> Result<()> {
        let mut puts = Vec::with_capacity(keys.len());
        for ((key, &id), bytes) in
            keys.iter().zip(ids).zip(self.buffer.chunks_mut(self.block_bytes))
        {
            compute(id, bytes);
            let put = Put::new(key, &*bytes);
            puts.push(if puts.is_empty() { put.parent(parent.map(String::as_str)) } else { put });
        }
        for stored in client.put_batch(&puts, &PutOptions::default()) {
            self.report.stored_blocks += u64::from(stored?.written);
        }
        Ok(())
    }
}

fn compute(id: u64, block: &mut [u8]) {
    fastrand::Rng::with_seed(twox_hash::XxHash3_64::oneshot(&id.to_le_bytes())).fill(block);
}
