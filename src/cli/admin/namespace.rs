//! `kvmesh namespace`.

use anyhow::Result;
use kvmesh_protocol::is_within;
use serde::Serialize;
use serde_json::json;

use crate::cli::support::connect::ClusterArgs;
use crate::cli::support::output::{Format, count, counted, note, percent, table};
use crate::cli::support::settings::prefix;
use crate::cli::support::usage::usage;
use crate::{Client, ErrorKind, NamespaceStatus, PrefixStatus, Size};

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
    /// Show usage, quotas and hit rates (the default)
    #[command(visible_alias = "ls")]
    List {
        /// Show only what is within this prefix, and its total
        #[arg(long, value_parser = prefix)]
        prefix: Option<String>,
    },
    /// Limit a namespace or a prefix; over its quota it evicts its own objects
    Quota {
        #[command(flatten)]
        scope: Scope,
        /// The limit, such as 100GiB, or none
        #[arg(value_name = "SIZE", value_parser = parse_quota)]
        quota: Quota,
    },
    /// Remove all objects of a namespace or a prefix in one step
    Clear {
        #[command(flatten)]
        scope: Scope,
        /// Go ahead
        #[arg(short, long)]
        yes: bool,
    },
    /// Return a prefix whose dedicated stores are gone to the shared stores
    Share {
        /// The prefix that the stores had as --team
        #[arg(value_parser = prefix)]
        prefix: String,
    },
}

#[derive(clap::Args)]
struct Scope {
    /// The namespace
    name: String,
    /// Also cover all namespaces that begin with NAME and a slash, as a team's engines' do
    #[arg(long)]
    prefix: bool,
}

impl Scope {
    /// How many objects it has.
    fn objects(&self, client: &Client) -> Result<u64> {
        let covers =
            |name: &str| if self.prefix { is_within(name, &self.name) } else { name == self.name };
        Ok(client
            .admin()
            .namespaces()?
            .iter()
            .filter(|it| covers(&it.name))
            .map(|it| it.objects)
            .sum())
    }

    fn checked(self) -> Result<Self> {
        let name = if self.prefix { prefix(&self.name).map_err(usage)? } else { self.name };
        Ok(Self { name, ..self })
    }

    /// Connectors write below the namespace that they are given, which an exact name misses.
    fn warn_of_those_below(&self, client: &Client) -> Result<()> {
        let is_below =
            |it: &NamespaceStatus| it.name != self.name && is_within(&it.name, &self.name);
        if !self.prefix && client.admin().namespaces()?.iter().any(is_below) {
            note!(
                "note: this leaves out the namespaces below {:?}; pass --prefix to cover them",
                self.name
            );
        }
        Ok(())
    }
}

#[derive(Clone)]
struct Quota(Option<Size>);

fn parse_quota(text: &str) -> Result<Quota> {
    Ok(Quota((!text.eq_ignore_ascii_case("none")).then(|| text.parse()).transpose()?))
}

#[derive(Serialize)]
struct Row<'a> {
    #[serde(flatten)]
    namespace: &'a NamespaceStatus,
    hit_rate: Option<f64>,
}

pub fn run(args: Args) -> Result<()> {
    let client = args.cluster.connect()?;
    match args.action.unwrap_or(Action::List { prefix: None }) {
        Action::List { prefix } => list(&client, prefix.as_deref(), args.format),
        Action::Quota { scope, quota: Quota(quota) } => {
            let (scope, bytes) = (scope.checked()?, quota.map(|size| size.0));
            let (name, kind) = (&scope.name, if scope.prefix { "prefix" } else { "namespace" });
            match scope.prefix {
                true => client.admin().set_prefix_quota(name, bytes)?,
                false => client.admin().set_quota(name, bytes)?,
            }
            scope.warn_of_those_below(&client)?;
            args.format.print(&json!({"name": name, "quota_bytes": bytes}), || match quota {
                Some(size) => format!("{kind} {name:?} may use {size}"),
                None => format!("{kind} {name:?} has no quota"),
            })
        }
        Action::Clear { scope, yes } => {
            let scope = scope.checked()?;
            let name = &scope.name;
            scope.warn_of_those_below(&client)?;
            if !yes {
                let objects = counted(scope.objects(&client)?, "object");
                return Err(usage(format!(
                    "this removes {objects} from {name:?}; pass --yes to go ahead"
                )));
            }
            let removed = match scope.prefix {
                true => client.admin().clear_prefix(name)?,
                false => client.with_namespace(name).clear()?,
            };
            let text = || format!("removed {} from {name:?}", counted(removed, "object"));
            args.format.print(&json!({"name": name, "removed": removed}), text)
        }
        Action::Share { prefix } => {
            client.admin().set_dedicated(&prefix, false)?;
            let text = || format!("prefix {prefix:?} no longer needs dedicated stores");
            args.format.print(&json!({"prefix": prefix, "dedicated": false}), text)
        }
    }
}

fn list(client: &Client, within: Option<&str>, format: Format) -> Result<()> {
    let is_shown = |name: &str| within.is_none_or(|prefix| is_within(name, prefix));
    let mut namespaces = client.admin().namespaces()?;
    let mut prefixes = match client.admin().prefixes() {
        // An older master has none, and cannot read the request.
        Err(error) if error.kind() == ErrorKind::Invalid => Vec::new(),
        prefixes => prefixes?,
    };
    namespaces.retain(|it| is_shown(&it.name));
    prefixes.retain(|it| is_shown(&it.prefix));
    let rows = namespaces.iter().map(|namespace| {
        let asked = namespace.hits + namespace.misses;
        Row { namespace, hit_rate: (asked > 0).then(|| namespace.hits as f64 / asked as f64) }
    });
    let objects: u64 = namespaces.iter().map(|it| it.objects).sum();
    let used_bytes: u64 = namespaces.iter().map(|it| it.used_bytes).sum();
    let report = json!({
        "namespaces": rows.collect::<Vec<_>>(),
        "prefixes": prefixes,
        "objects": objects,
        "used_bytes": used_bytes,
    });
    format.print(&report, || {
        let mut parts = vec![namespace_table(&namespaces)];
        parts.extend((!prefixes.is_empty()).then(|| prefix_table(&prefixes)));
        parts.extend(within.map(|prefix| {
            format!("{prefix:?} has {} and uses {}", counted(objects, "object"), Size(used_bytes))
        }));
        parts.join("\n\n")
    })
}

fn namespace_table(namespaces: &[NamespaceStatus]) -> String {
    let rows = namespaces.iter().map(|namespace| {
        [
            namespace.name.clone(),
            count(namespace.objects),
            Size(namespace.used_bytes).to_string(),
            limit(namespace.quota_bytes),
            percent(namespace.hits, namespace.hits + namespace.misses),
        ]
    });
    table(["NAMESPACE", ">OBJECTS", ">USED", ">QUOTA", ">HIT RATE"], rows)
}

fn prefix_table(prefixes: &[PrefixStatus]) -> String {
    let rows = prefixes.iter().map(|it| {
        let stores = if it.dedicated { "dedicated" } else { "shared" }.into();
        [
            it.prefix.clone(),
            count(it.objects),
            Size(it.used_bytes).to_string(),
            limit(it.quota_bytes),
            stores,
        ]
    });
    table(["PREFIX", ">OBJECTS", ">USED", ">QUOTA", "STORES"], rows)
}

fn limit(quota_bytes: Option<u64>) -> String {
    quota_bytes.map_or("none".into(), |bytes| Size(bytes).to_string())
}
