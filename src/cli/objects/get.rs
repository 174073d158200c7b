//! `kvmesh get`.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result};
use serde_json::json;

use super::put::carried;
use super::stat::missing;
use crate::cli::support::connect::ClientArgs;
use crate::cli::support::output::{self, Format, note};
use crate::{ErrorKind, Get, Size};

#[derive(clap::Args)]
pub struct Args {
    /// The key
    key: String,
    /// Write the value to this file, which a failed get leaves as it was
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Report the size and the transport, on standard error unless the value goes to a file
    #[arg(short, long)]
    verbose: bool,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(args: Args) -> Result<()> {
    let key = &args.key;
    let client = args.client.connect_for(&[key])?;
    let describe = || client.stat(&[key]).swap_remove(0);
    let size = describe()?.map_or(0, |object| object.size);

    let mut gets = [Get::new(key, room_for(size)?)];
    let patient = client.with_timeout(args.client.cluster.timeout_for(size));
    let fetched = patient.get_batch(&mut gets).swap_remove(0);
    if fetched.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound)
        && let Ok(Err(absence)) = describe()
    {
        return Err(missing(key, absence));
    }
    let fetched = fetched.with_context(|| format!("cannot get {key:?}"))?;
    let [get] = gets;
    let value = get.into_target().into_vec().unwrap_or_default();

    let transport = fetched.transport.map(|transport| transport.to_string());
    let report = json!({"key": key, "size": fetched.size, "transport": transport});
    let text = format!("read {key:?}: {}", carried(fetched.size, fetched.transport));
    if let Some(path) = args.output.filter(|path| path != "-") {
        fs::write(&path, value).with_context(|| format!("cannot write {path:?}"))?;
        return args.format.print(&report, || if args.verbose { text } else { String::new() });
    }
    output::write(&value)?;
    if args.format.json {
        note!("{report}");
    } else if args.verbose {
        note!("{text}");
    }
    Ok(())
}

/// Fresh zero pages need no clearing, but `vec!` would abort where there is too little memory.
fn room_for(size: u64) -> Result<Vec<u8>> {
    let fits = Vec::<u8>::new().try_reserve_exact(size as usize);
    fits.with_context(|| format!("this host has too little memory for a value of {}", Size(size)))?;
    Ok(vec![0; size as usize])
}
