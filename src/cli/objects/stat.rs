//! `kvmesh stat`.

use anyhow::{Result, anyhow};
use serde_json::json;

use crate::cli::support::connect::ClientArgs;
use crate::cli::support::output::{Format, count, printable, seconds, table, word};
use crate::{Absence, ObjectInfo, ObjectStatus, Size};

#[derive(clap::Args)]
pub struct Args {
    /// The key
    key: String,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(args: Args) -> Result<()> {
    let key = &args.key;
    let ObjectStatus { info: object, stored_bytes, .. } =
        match args.client.connect_for(&[key])?.object_status(&[key]).swap_remove(0)? {
            Ok(object) => object,
            Err(reason) => {
                args.format
                    .print(&json!({"key": key, "found": false, "reason": reason}), String::new)?;
                return Err(missing(key, reason));
            }
        };
    let report = json!({
        "key": key,
        "found": true,
        "size": object.size,
        "stored_bytes": stored_bytes,
        "replicas": object.replicas,
        "replicas_wanted": object.replicas_wanted,
        "pin": object.pin,
        "held": object.held,
        "expires_in_seconds": object.expires_in.map(|left| left.as_secs_f64()),
    });
    args.format.print(&report, || describe(key, &object, stored_bytes))
}

fn describe(key: &str, object: &ObjectInfo, stored_bytes: u64) -> String {
    let replicas = object.replicas.iter().map(|replica| {
        [replica.host.clone(), replica.address.to_string(), replica.tier.to_string()]
    });
    let packed =
        (stored_bytes < object.size).then(|| format!(", packed into {}", Size(stored_bytes)));
    let lines = [
        format!("key       {}", printable(key)),
        format!(
            "size      {} ({} bytes){}",
            Size(object.size),
            count(object.size),
            packed.unwrap_or_default()
        ),
        format!("pin       {}", word(object.pin)),
        format!("held      {}", if object.held { "by a lookup" } else { "no" }),
        match object.expires_in {
            Some(left) => format!("expires   in {}", seconds(left)),
            None => "expires   never".to_owned(),
        },
        format!("replicas  {} of {} wanted", object.replicas.len(), object.replicas_wanted),
        String::new(),
        table(["HOST", "ADDRESS", "TIER"], replicas),
    ];
    lines.join("\n")
}

/// The error for a key that has no object.
pub fn missing(key: &str, reason: Absence) -> anyhow::Error {
    let why = match reason {
        Absence::BeingWritten => "its put has not finished",
        Absence::Evicted => "it was evicted to make room; lend more memory, or put it with --pin",
        Absence::Expired => "it expired",
        Absence::Removed => "it was removed",
        Absence::Lost => "it was lost with a store; more --replicas would have saved it",
        _ => "it was never stored in this namespace, or left long ago",
    };
    anyhow!("{key:?} not found: {why}")
}
