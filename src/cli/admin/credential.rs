//! `kvmesh credential`.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use kvmesh_wire::credential::{CredentialId, parse_credential};
use serde::{Deserialize, Serialize};
use serde_json::json;

use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{Format, note, table};
use crate::cli::support::settings::{positive_duration, prefix};
use crate::cli::support::usage::usage;
use crate::{Credential, CredentialOptions};

/// Longer times would pass the last year that a date can be written in.
const LONGEST_LIFE: Duration = Duration::from_secs(1000 * 365 * 24 * 60 * 60);

#[derive(clap::Args)]
pub struct Args {
    #[command(subcommand)]
    action: Option<Action>,
    #[command(flatten)]
    format: Format,
    #[command(flatten)]
    cluster: ClusterArgs,
}

#[derive(clap::Subcommand)]
enum Action {
    /// Show each credential, without its secret (the default)
    #[command(visible_alias = "ls")]
    List,
    /// Issue a credential and print it; clients use it as KVMESH_TOKEN
    Create {
        /// It may use this namespace, and those that begin with it and a slash
        #[arg(short, long, value_name = "PREFIX", value_parser = prefix)]
        namespace: String,
        /// It may not store, change or remove anything
        #[arg(long)]
        read_only: bool,
        /// How long it lasts, such as 90d [default: until it is revoked]
        #[arg(long, value_name = "TIME", value_parser = positive_duration)]
        expires: Option<Duration>,
        /// What lists call it
        #[arg(long, default_value = "", hide_default_value = true)]
        name: String,
    },
    /// Revoke a credential for good, and end its connections
    Revoke {
        /// Its id, or the credential itself
        id: String,
        /// Go ahead
        #[arg(short, long)]
        yes: bool,
    },
}

/// A credential as JSON, in lists and in backups.
#[derive(Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Row {
    pub id: String,
    name: String,
    prefix: String,
    read_only: bool,
    /// In RFC 3339.
    expires: Option<String>,
    pub revoked: bool,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub secret: Option<String>,
}

impl Row {
    pub fn new(Credential { id, options, revoked, secret, .. }: Credential) -> Self {
        let CredentialOptions { prefix, name, read_only, expires, .. } = options;
        let latest = SystemTime::now() + LONGEST_LIFE;
        let expires =
            expires.map(|at| humantime::format_rfc3339_millis(at.min(latest)).to_string());
        Self { id, name, prefix, read_only, expires, revoked, secret }
    }

    pub fn options(&self) -> Result<CredentialOptions> {
        let mut options = CredentialOptions::new(prefix(&self.prefix)?);
        (options.name, options.read_only) = (self.name.clone(), self.read_only);
        let expires = self.expires.as_deref().map(humantime::parse_rfc3339).transpose();
        options.expires =
            expires.context("\"expires\" is not a time such as 2030-01-31T00:00:00Z")?;
        Ok(options)
    }
}

pub fn run(args: Args) -> Result<()> {
    match args.action.unwrap_or(Action::List) {
        Action::List => list(args.cluster.connect()?.admin().credentials()?, args.format),
        Action::Create { namespace, read_only, expires, name } => {
            let mut options = CredentialOptions::new(namespace);
            (options.name, options.read_only) = (name, read_only);
            options.expires = expires.map(|life| SystemTime::now() + life.min(LONGEST_LIFE));
            let row = Row::new(args.cluster.connect()?.admin().create_credential(&options)?);
            args.format.print(&row, || {
                note!("created credential {} for {:?}", row.id, row.prefix);
                row.secret.clone().unwrap_or_default()
            })
        }
        Action::Revoke { id, yes } => {
            let whole = parse_credential(id.trim()).map(|(id, _)| id);
            let id: CredentialId = whole.map_or_else(|| id.parse(), Ok).map_err(usage)?;
            if !yes {
                return Err(usage(format!(
                    "this revokes credential {id} for good; pass --yes to go ahead"
                )));
            }
            args.cluster.connect()?.admin().revoke_credential(&id.to_string())?;
            args.format.print(&json!({"id": id.to_string(), "revoked": true}), || {
                format!("revoked credential {id}")
            })
        }
    }
}

fn list(mut credentials: Vec<Credential>, format: Format) -> Result<()> {
    credentials.sort_by(|one, other| one.options.prefix.cmp(&other.options.prefix));
    let state = |credential: &Credential| match credential.options.expires {
        _ if credential.revoked => "revoked",
        Some(at) if at <= SystemTime::now() => "expired",
        _ => "active",
    };
    let (states, rows): (Vec<_>, Vec<_>) =
        credentials.into_iter().map(|it| (state(&it), Row::new(it))).unzip();
    format.print(&json!({"credentials": rows}), || {
        let lines = rows.iter().zip(states).map(|(row, state)| {
            let access = if row.read_only { "read" } else { "read, write" };
            let expires = row.expires.as_deref().unwrap_or("never");
            [&*row.id, &row.prefix, access, expires, state, &row.name].map(str::to_owned)
        });
        table(["ID", "PREFIX", "ACCESS", "EXPIRES", "STATE", "NAME"], lines)
    })
}
