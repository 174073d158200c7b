//! A prefill process streams paged KV to a decode process, layer by layer, with no master.
//!
//! ```text
//! cargo run --release -p kvmesh-transfer --example prefill_decode          # host memory
//! cargo run --release -p kvmesh-transfer --example prefill_decode -- gpu
//! ```
//!
//! The decode process picks pages for the prompt and tells the prefill process where they are. That
//! one pushes each layer while it computes the next, with a notice that arrives after the bytes.

use std::error::Error;
use std::process::Command;
use std::sync::Arc;
use std::time::{Duration, Instant};

use kvmesh_transfer::{Batch, Engine, EngineConfig, Piece, Region, RegionId, Submission};

type Outcome<T = ()> = Result<T, Box<dyn Error>>;

const LAYERS: u8 = 32;
const PAGE_BYTES: u64 = 32 << 10;
const PAGES_PER_LAYER: u64 = 256;
const PROMPT_PAGES: usize = 128;

fn main() -> Outcome {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        [] => decode("host"),
        [memory @ ("host" | "gpu")] => decode(memory),
        [memory, address, region, pages] => {
            let pages = pages.split(',').map(str::parse).collect::<Result<Vec<_>, _>>()?;
            prefill(memory, address, RegionId(region.parse()?), &pages)
        }
        _ => Err("usage: prefill_decode [host|gpu]".into()),
    }
}

fn decode(memory: &str) -> Outcome {
    let mut config = EngineConfig::default();
    config.listen = Some("127.0.0.1:0".parse()?);
    let engine = Engine::start(config)?;
    let cache = allocate_cache(&engine, memory)?;
    let pages = fastrand::choose_multiple(0..PAGES_PER_LAYER, PROMPT_PAGES);

    // A serving system would send these with the request.
    let address = engine.address().ok_or("the engine does not listen")?;
    let page_list = pages.iter().map(u64::to_string).collect::<Vec<_>>().join(",");
    let mut prefill = Command::new(std::env::current_exe()?)
        .args([memory, &address.to_string(), &cache.id().0.to_string(), &page_list])
        .spawn()?;

    let mut sender = None;
    for _ in 0..LAYERS {
        let Some(notice) = engine.next_notice(deadline())? else {
            // The pages may go to another request only once no late write can reach them.
            sender.map(|sender| engine.revoke(sender, deadline())).transpose()?;
            return Err("the prefill process went silent".into());
        };
        sender = Some(notice.from);
        let [layer] = notice.body[..] else { return Err("a notice names one layer".into()) };
        let mut landed = vec![0; PAGE_BYTES as usize];
        for (position, page) in pages.iter().enumerate() {
            cache.read(offset(layer, *page), &mut landed)?;
            if landed != compute_page(layer, position) {
                return Err(format!("page {page} of layer {layer} is wrong").into());
            }
        }
    }
    if !prefill.wait()?.success() {
        return Err("the prefill process failed".into());
    }
    println!("decode: checked {PROMPT_PAGES} pages in each of {LAYERS} layers as they arrived");
    Ok(())
}

fn prefill(memory: &str, decoder: &str, region: RegionId, pages: &[u64]) -> Outcome {
    let engine = Engine::start(EngineConfig::default())?;
    let cache = Arc::new(allocate_cache(&engine, memory)?);
    let peer = engine.peer(&decoder.parse()?, None);
    let transport = peer.warm(region, deadline())?;

    let mut pushes = Vec::new();
    for layer in 0..LAYERS {
        let mut pieces = Vec::new();
        for (position, page) in pages.iter().enumerate() {
            let local = offset(layer, position as u64);
            cache.write(local, &compute_page(layer, position))?;
            pieces.push(Piece { local, remote: offset(layer, *page), length: PAGE_BYTES });
        }
        let push = Submission::default()
            .with_region(&cache, &Batch::write(region, &pieces, deadline()))?
            .with_notice(&[layer], deadline())?;
        pushes.push(peer.submit(push)?);
    }
    let computed = Instant::now();
    pushes.iter().try_for_each(|push| push.wait().map(drop))?;
    let mebibytes = (u64::from(LAYERS) * pages.len() as u64 * PAGE_BYTES) >> 20;
    let lag = computed.elapsed();
    println!(
        "prefill: {mebibytes} MiB over {transport}, all landed {lag:.1?} after the last layer"
    );
    Ok(())
}

fn allocate_cache(engine: &Engine, memory: &str) -> Outcome<Region> {
    let bytes = offset(LAYERS, 0);
    Ok(if memory == "gpu" { engine.allocate_gpu(0, bytes)? } else { engine.allocate(bytes)? })
}

fn offset(layer: u8, page: u64) -> u64 {
    (u64::from(layer) * PAGES_PER_LAYER + page) * PAGE_BYTES
}

/// Stands in for the model.
fn compute_page(layer: u8, position: usize) -> Vec<u8> {
    let mut page = vec![0; PAGE_BYTES as usize];
    fastrand::Rng::with_seed((position as u64) << 8 | u64::from(layer)).fill(&mut page);
    page
}

fn deadline() -> Instant {
    Instant::now() + Duration::from_secs(60)
}
