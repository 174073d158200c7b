//! `kvmesh put`.

use std::fs::File;
use std::io::{self, IsTerminal, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use kvmesh_protocol::Shortage;
use kvmesh_protocol::limits::MAX_REPLICAS;
use serde_json::json;

use super::pin::PinLevel;
use crate::cli::support::connect::ClientArgs;
use crate::cli::support::output::{Format, byte_progress, note};
use crate::cli::support::settings::positive_duration;
use crate::{Client, Encoding, Put, PutOptions, Size, Transport};

/// Input that goes on past this is read only as far as a store could hold it.
const SMALL_VALUE_BYTES: u64 = 64 << 20;

#[derive(clap::Args)]
pub struct Args {
    /// The key, of 1 to 1024 bytes
    key: String,
    /// The file that holds the value, or - for standard input
    file: PathBuf,
    /// The copies to keep, each on another store
    #[arg(long, env = "KVMESH_REPLICAS", value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u8).range(1..=i64::from(MAX_REPLICAS)))]
    replicas: u8,
    /// Replace the object if the key is in use; otherwise the first put wins
    #[arg(long)]
    replace: bool,
    /// A soft pin is evicted last, and a hard one never
    #[arg(long, value_name = "LEVEL", default_value = "none", ignore_case = true)]
    pin: PinLevel,
    /// Let the object expire after this long, such as 90s or 2h
    #[arg(long, value_name = "TIME", value_parser = positive_duration)]
    ttl: Option<Duration>,
    /// With bf16, pack the value without loss if that saves an eighth. Gets need no flag
    #[arg(long, value_name = "NAME", default_value = "plain", ignore_case = true)]
    encoding: EncodingName,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum EncodingName {
    Plain,
    Bf16,
}

pub fn run(args: Args) -> Result<()> {
    let (key, file) = (&args.key, &args.file);
    let input = open(file).with_context(|| format!("cannot read {file:?}"))?;
    let client = args.client.connect_for(&[key])?;
    let value = read(input, &client).with_context(|| format!("cannot store {file:?}"))?;
    let size = value.len() as u64;

    let mut options = PutOptions::default().replicas(args.replicas).encoding(match args.encoding {
        EncodingName::Plain => Encoding::Plain,
        EncodingName::Bf16 => Encoding::Bf16,
    });
    (options.replace, options.pin, options.time_to_live) =
        (args.replace, args.pin.into(), args.ttl);
    let client = client.with_timeout(args.client.cluster.timeout_for(size));
    let stored = client.put_batch(&[Put::new(key, &value)], &options).swap_remove(0);
    let stored = stored.with_context(|| format!("cannot store {key:?}"))?;

    let transport = stored.transport.map(|transport| transport.to_string());
    let report =
        json!({"key": key, "size": size, "written": stored.written, "transport": transport});
    args.format.print(&report, || match stored.written {
        true => format!("stored {key:?}: {}", carried(size, stored.transport)),
        false => format!("{key:?} is already stored and keeps its value; --replace changes it"),
    })
}

/// How many bytes moved, and over what.
pub fn carried(size: u64, transport: Option<Transport>) -> String {
    let over = transport.map(|transport| format!(" over {transport}")).unwrap_or_default();
    format!("{}{over}", Size(size))
}

/// The input, with its length if that is known.
fn open(path: &Path) -> io::Result<(Box<dyn Read>, Option<u64>)> {
    if path == "-" {
        if io::stdin().is_terminal() {
            note!("type the value, and end it with Ctrl-D");
        }
        return Ok((Box::new(io::stdin()), None));
    }
    let file = File::open(path)?;
    let metadata = file.metadata()?;
    Ok((Box::new(file), metadata.is_file().then_some(metadata.len())))
}

fn read((mut input, length): (Box<dyn Read>, Option<u64>), client: &Client) -> Result<Vec<u8>> {
    let mut value = Vec::new();
    if input.by_ref().take(SMALL_VALUE_BYTES).read_to_end(&mut value)? < SMALL_VALUE_BYTES as usize
    {
        return Ok(value);
    }
    let stores = client.admin().status()?.stores;
    let largest = stores.iter().map(|store| store.capacity_bytes).max();
    let largest = largest.ok_or(Shortage::Stores { wanted: 1, available: 0 })?;
    if let Some(size) = length {
        anyhow::ensure!(size <= largest, Shortage::TooLarge { size, largest });
        value.try_reserve_exact(size.saturating_sub(SMALL_VALUE_BYTES) as usize)?;
    }
    let bar = byte_progress("reading", length).with_position(SMALL_VALUE_BYTES);
    let rest = (largest + 1).saturating_sub(SMALL_VALUE_BYTES);
    bar.wrap_read(input).take(rest).read_to_end(&mut value)?;
    if value.len() as u64 > largest {
        bail!(
            "the value is larger than the largest store, which holds {}; split it, or lend more \
             with --memory",
            Size(largest)
        );
    }
    Ok(value)
}
