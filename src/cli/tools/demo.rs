//! `kvmesh demo`: one conversation, served by a prefill and a decode process through a failover.

use std::io;
use std::ops::Range;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use rustix::process::Signal;
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cli::support::children::{Child, ChildCluster};
use crate::cli::support::connect::peer_at;
use crate::cli::support::output::{Format, say, speed};
use crate::{Addresses, Client, ClientOptions, Get, Put, PutOptions, Size, Transport};

/// 16 tokens of a model with 32 layers and 8 KV heads of 128 two-byte values.
const BLOCK_BYTES: usize = 2 << 20;
const BLOCK_TOKENS: usize = 16;
const PROMPT_BLOCKS: usize = 64;
const FOLLOW_UP_BLOCKS: usize = 32;
const STORE_MEMORY: &str = "256MiB";
const WARM_WITHIN: Duration = Duration::from_secs(60);

#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    format: Format,
    /// Be the prefill or decode process of the demo whose masters these are
    #[arg(long, hide = true)]
    work_for: Option<Addresses>,
}

/// What the demo asks of a worker.
#[derive(Serialize, Deserialize)]
enum Task {
    Store(Range<usize>),
    Load(usize),
}

/// What a worker did.
#[derive(Serialize, Deserialize)]
struct Done {
    blocks: usize,
    wrong_blocks: usize,
    /// The wait for the answer to the lookup that comes first.
    lookup_seconds: f64,
    copy_seconds: f64,
    transport: String,
}

impl Done {
    fn figures(&self) -> String {
        let (bytes, time) = ((self.blocks * BLOCK_BYTES) as u64, self.copy_seconds);
        format!(
            "{} blocks ({}) in {:.0} ms: {} over {}",
            self.blocks,
            Size(bytes),
            time * 1e3,
            speed(bytes, Duration::from_secs_f64(time)),
            self.transport
        )
    }
}

pub fn run(args: Args) -> Result<()> {
    if let Some(masters) = args.work_for {
        return work(masters);
    }
    let tell = |who: &str, what: String| match args.format.json {
        true => Ok(()),
        false => say!("{who:<9}{what}"),
    };
    let started = Instant::now();
    let mut cluster = ChildCluster::start(3, &[])?;
    for host in ["demo-a", "demo-b"] {
        cluster.add_store(&["--memory", STORE_MEMORY, "--host", host])?;
    }
    let client = cluster.connect()?;
    let took = started.elapsed().as_secs_f64();
    tell("cluster", format!("3 masters and 2 stores of {STORE_MEMORY} are up after {took:.1} s"))?;

    let words = ["demo", "--work-for", &cluster.addresses.to_string()];
    let mut prefill = Child::spawn("the prefill process", words)?;
    let mut decode = Child::spawn("the decode process", words)?;
    prefill.read_line().and_then(|_| decode.read_line())?;
    let tokens = PROMPT_BLOCKS * BLOCK_TOKENS;
    tell("prompt", format!("{tokens} tokens, with the KV cache of an 8B model (made-up bytes)"))?;
    let stored = ask(&mut prefill, Task::Store(0..PROMPT_BLOCKS))?;
    tell("prefill", format!("stored {}", stored.figures()))?;
    let loaded = ask(&mut decode, Task::Load(PROMPT_BLOCKS))?;
    tell("decode", format!("loaded {}", loaded.figures()))?;

    let (killed, leader) = cluster.leader(&client)?;
    tell("fault", format!("killing the leader, master {killed}"))?;
    leader.signal(Signal::KILL)?;
    let reloaded = ask(&mut decode, Task::Load(PROMPT_BLOCKS))?;
    let (successor, waited) = (cluster.leader(&client)?.0, reloaded.lookup_seconds);
    tell("cluster", format!("master {successor} leads; decode waited {:.0} ms", waited * 1e3))?;
    tell("decode", format!("loaded {}", reloaded.figures()))?;

    let all = PROMPT_BLOCKS + FOLLOW_UP_BLOCKS;
    tell("prompt", format!("a follow-up adds {} tokens", FOLLOW_UP_BLOCKS * BLOCK_TOKENS))?;
    let extended = ask(&mut prefill, Task::Store(PROMPT_BLOCKS..all))?;
    tell("prefill", format!("stored {}", extended.figures()))?;
    let whole = ask(&mut decode, Task::Load(all))?;
    tell("decode", format!("loaded {}", whole.figures()))?;

    let wrong: usize = [&loaded, &reloaded, &whole].iter().map(|load| load.wrong_blocks).sum();
    let lost = all - whole.blocks;
    let report = json!({
        "block_bytes": BLOCK_BYTES,
        "prefill": [stored, extended],
        "decode": [loaded, reloaded, whole],
        "failover_seconds": waited,
        "lost_blocks": lost,
        "wrong_blocks": wrong,
    });
    args.format.print(&report, || {
        format!(
            "result   every byte checked: {lost} blocks lost, {wrong} wrong\n\n\
             Next: `kvmesh up` runs a cluster to keep, and `kvmesh bench` measures this machine."
        )
    })?;
    ensure!(lost + wrong == 0, "the demo lost blocks or read wrong ones, which is a bug in kvmesh");
    Ok(())
}

fn ask(worker: &mut Child, task: Task) -> Result<Done> {
    worker.write_line(&serde_json::to_string(&task)?)?;
    Ok(serde_json::from_str(&worker.read_line()?)?)
}

/// Does the tasks on standard input, with its memory and connections ready beforehand as an engine's are.
fn work(masters: Addresses) -> Result<()> {
    let mut options = ClientOptions::default();
    options.masters = masters;
    let client = Client::connect(&options)?;
    let deadline = Instant::now() + WARM_WITHIN;
    for store in client.admin().status()?.stores {
        let link = peer_at(&client, &store.address, deadline)?;
        link.regions(deadline)?.iter().try_for_each(|it| link.warm(it.id, deadline).map(drop))?;
    }
    let mut cache = vec![1; (PROMPT_BLOCKS + FOLLOW_UP_BLOCKS) * BLOCK_BYTES];
    say!("ready")?;
    for line in io::stdin().lines() {
        let done = match serde_json::from_str(&line?)? {
            Task::Store(blocks) => store(&client, &mut cache, blocks)?,
            Task::Load(blocks) => load(&client, &mut cache, blocks)?,
        };
        say!("{}", serde_json::to_string(&done)?)?;
    }
    Ok(())
}

fn key(block: usize) -> String {
    format!("prompt/{block}")
}

/// Stands in for the model: the same bytes for a block in every process.
fn compute(block: usize, bytes: &mut [u8]) {
    fastrand::Rng::with_seed(block as u64).fill(bytes);
}

fn store(client: &Client, cache: &mut [u8], blocks: Range<usize>) -> Result<Done> {
    let pages = cache.chunks_mut(BLOCK_BYTES).enumerate().take(blocks.end).skip(blocks.start);
    let puts = pages.map(|(block, page)| {
        compute(block, page);
        Put::new(key(block), &*page).parent(block.checked_sub(1).map(key).as_deref())
    });
    let puts: Vec<_> = puts.collect();
    let started = Instant::now();
    let stored = client.put_batch(&puts, &PutOptions::default());
    let copy_seconds = started.elapsed().as_secs_f64();
    let transport = carrier(stored.into_iter().map(|stored| Ok(stored?.transport)))?;
    Ok(Done { blocks: puts.len(), wrong_blocks: 0, lookup_seconds: 0.0, copy_seconds, transport })
}

fn load(client: &Client, cache: &mut [u8], wanted: usize) -> Result<Done> {
    let keys: Vec<_> = (0..wanted).map(key).collect();
    let started = Instant::now();
    let lookup = client.lookup(&keys)?;
    let (blocks, lookup_seconds) = (lookup.prefix(), started.elapsed().as_secs_f64());

    let pages = keys.iter().zip(cache.chunks_mut(BLOCK_BYTES)).take(blocks);
    let mut gets: Vec<_> = pages.map(|(key, page)| Get::new(key, page)).collect();
    let started = Instant::now();
    let fetched = client.get_batch(&mut gets);
    let copy_seconds = started.elapsed().as_secs_f64();
    let transport = carrier(fetched.into_iter().map(|fetched| Ok(fetched?.transport)))?;
    drop(gets);

    let (mut expected, mut wrong_blocks) = (vec![0; BLOCK_BYTES], 0);
    for (block, page) in cache.chunks_mut(BLOCK_BYTES).enumerate().take(blocks) {
        compute(block, &mut expected);
        wrong_blocks += usize::from(*page != expected);
        // Erased, so that the next check passes only if the bytes are fetched again.
        page.fill(0);
    }
    Ok(Done { blocks, wrong_blocks, lookup_seconds, copy_seconds, transport })
}

/// The transports that carried a batch, if all of it arrived.
fn carrier(results: impl Iterator<Item = Result<Option<Transport>>>) -> Result<String> {
    let used = results.filter_map(Result::transpose).collect::<Result<crate::Transports>>()?;
    Ok(used.to_string())
}
