//! `kvmesh backup`: the settings that operators make, which no cache can compute again.

use std::collections::BTreeMap;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use kvmesh_protocol::limits::check_name;
use kvmesh_wire::credential::{CredentialId, parse_credential};
use serde::{Deserialize, Serialize};
use serde_json::json;

use super::credential::Row;
use crate::Admin;
use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{self, Format, counted};
use crate::cli::support::settings::prefix;
use crate::cli::support::usage::usage;

const FORMAT_VERSION: u64 = 1;

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Action,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Write the quotas, the dedicated prefixes and the credentials, secrets included, as JSON
    Export {
        /// Where to write, or - for standard output
        file: PathBuf,
    },
    /// Set what an export has; whatever else the cluster has stays
    Apply {
        /// The export, or - for standard input
        file: PathBuf,
    },
}

#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
struct Backup {
    version: u64,
    /// In bytes, by name.
    namespace_quotas: BTreeMap<String, u64>,
    prefix_quotas: BTreeMap<String, u64>,
    dedicated_prefixes: Vec<String>,
    credentials: Vec<Row>,
}

pub fn run(args: Args) -> Result<()> {
    let (verb, backup) = match args.action {
        Action::Export { file } => {
            let backup = Backup::fetch(&args.cluster.connect()?.admin())?;
            let text = serde_json::to_string_pretty(&backup)? + "\n";
            if file == Path::new("-") {
                return output::write(text.as_bytes());
            }
            save(&file, &text).with_context(|| format!("cannot write {file:?}"))?;
            ("exported", backup)
        }
        Action::Apply { file } => {
            let backup = Backup::read(&file)
                .map_err(|error| usage(format!("cannot apply {file:?}: {error:#}")))?;
            backup.apply(&args.cluster.connect()?.admin())?;
            ("applied", backup)
        }
    };
    let quotas = (backup.namespace_quotas.len() + backup.prefix_quotas.len()) as u64;
    let credentials = backup.credentials.len() as u64;
    args.format.print(&json!({"quotas": quotas, "credentials": credentials}), || {
        format!("{verb} {} and {}", counted(quotas, "quota"), counted(credentials, "credential"))
    })
}

/// Only its owner can read the file, and a failure leaves the last one whole.
fn save(file: &Path, text: &str) -> Result<()> {
    ensure!(
        file.metadata().map_or(true, |it| it.is_file()),
        "it is no file; write - for standard output"
    );
    let absolute = std::path::absolute(file)?;
    let mut temporary = tempfile::NamedTempFile::new_in(absolute.parent().unwrap_or(&absolute))?;
    temporary.write_all(text.as_bytes())?;
    temporary.as_file().sync_all()?;
    Ok(temporary.persist(file).map(drop)?)
}

impl Backup {
    fn fetch(admin: &Admin) -> Result<Self> {
        let (namespaces, prefixes) = (admin.namespaces()?.into_iter(), admin.prefixes()?);
        Ok(Self {
            version: FORMAT_VERSION,
            namespace_quotas: namespaces
                .filter_map(|it| Some((it.name, it.quota_bytes?)))
                .collect(),
            prefix_quotas: prefixes
                .iter()
                .filter_map(|it| Some((it.prefix.clone(), it.quota_bytes?)))
                .collect(),
            dedicated_prefixes: prefixes
                .into_iter()
                .filter(|it| it.dedicated)
                .map(|it| it.prefix)
                .collect(),
            credentials: admin.export_credentials()?.into_iter().map(Row::new).collect(),
        })
    }

    /// Checks all of it, so that a mistake changes nothing.
    fn read(file: &Path) -> Result<Self> {
        let text = match file == Path::new("-") {
            true => io::read_to_string(io::stdin()),
            false => std::fs::read_to_string(file),
        }?;
        let value: serde_json::Value = serde_json::from_str(text.trim_start_matches('\u{feff}'))
            .context("it is not the JSON that `kvmesh backup export` writes")?;
        ensure!(
            value["version"].as_u64().is_none_or(|version| version == FORMAT_VERSION),
            "it has format version {} and this release reads version {FORMAT_VERSION}; upgrade it",
            value["version"]
        );
        let backup = Self::deserialize(value)?;
        backup.namespace_quotas.keys().try_for_each(|name| check_name("namespace", name))?;
        backup
            .prefix_quotas
            .keys()
            .chain(&backup.dedicated_prefixes)
            .try_for_each(|it| prefix(it).map(drop))?;
        for (number, row) in (1..).zip(&backup.credentials) {
            check(row).with_context(|| format!("credential number {number}"))?;
        }
        Ok(backup)
    }

    /// Credentials come last, so that no team writes before its limits are in place.
    fn apply(&self, admin: &Admin) -> Result<()> {
        for (name, bytes) in &self.namespace_quotas {
            admin.set_quota(name, Some(*bytes))?;
        }
        for (prefix, bytes) in &self.prefix_quotas {
            admin.set_prefix_quota(prefix, Some(*bytes))?;
        }
        for prefix in &self.dedicated_prefixes {
            admin.set_dedicated(prefix, true)?;
        }
        for row in &self.credentials {
            let secret = row.secret.as_deref().filter(|_| !row.revoked);
            admin.restore_credential(&row.id, secret, &row.options()?)?;
        }
        Ok(())
    }
}

fn check(row: &Row) -> Result<()> {
    let id: CredentialId = row.id.parse().map_err(anyhow::Error::msg)?;
    let named = row.secret.as_deref().and_then(parse_credential).map(|(id, _)| id);
    ensure!(row.revoked || named == Some(id), "its secret is missing or damaged; export it again");
    Ok(check_name("credential's name", &row.options()?.name)?)
}
