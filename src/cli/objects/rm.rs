//! `kvmesh rm`.

use anyhow::{Context, Result, ensure};
use serde_json::json;

use crate::Client;
use crate::cli::support::connect::ClientArgs;
use crate::cli::support::output::Format;

/// The keys of a command that changes objects.
#[derive(clap::Args)]
#[group(skip)]
pub struct Args {
    /// The keys
    #[arg(value_name = "KEY", required = true)]
    keys: Vec<String>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    client: ClientArgs,
}

pub fn run(args: Args) -> Result<()> {
    args.edit("removed", |client, keys| client.remove(keys))
}

impl Args {
    /// Changes the keys that have an object, reports them as `done`, and fails if any has none.
    pub fn edit(
        &self,
        done: &str,
        change: impl FnOnce(&Client, &[String]) -> Vec<crate::Result<bool>>,
    ) -> Result<()> {
        let client = self.client.connect_for(&self.keys)?;
        let (mut changed, mut missing) = (Vec::new(), Vec::new());
        for (key, found) in self.keys.iter().zip(change(&client, &self.keys)) {
            let found = found.with_context(|| format!("{key:?} may not have been {done}"))?;
            if found { changed.push(key) } else { missing.push(key) }
        }
        // A key that was named twice is missing the second time.
        changed.sort_unstable();
        missing.retain(|key| changed.binary_search(key).is_err());
        self.format.print(&json!({done: changed, "missing": missing}), String::new)?;
        let names: Vec<_> = missing.iter().map(|key| format!("{key:?}")).collect();
        ensure!(missing.is_empty(), "not found: {}", names.join(", "));
        Ok(())
    }
}
