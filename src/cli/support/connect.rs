//! The settings with which commands reach a cluster.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use kvmesh_protocol::{DEFAULT_NAMESPACE, limits};
use kvmesh_wire::tls::Tls;
use kvmesh_wire::{parse_duration, parse_switch};

use super::settings::{TOKEN_VARIABLE, positive_duration, variable};
use super::usage::usage;
use crate::transfer::Peer;
use crate::{
    Address, Addresses, Client, ClientOptions, DEFAULT_MASTER, TlsOptions, Token, Transports, Trust,
};

/// A copy that is slower than this has stalled.
const SLOWEST_BYTES_PER_SECOND: u64 = 20_000_000;

/// The token or credential, whether one is required, and the certificates.
#[derive(clap::Args, Clone)]
pub struct TrustArgs {
    /// A file of tokens or credentials, one a line; or put one in KVMESH_TOKEN
    #[arg(long, env = "KVMESH_TOKEN_FILE", value_name = "FILE")]
    #[arg(global = true, help_heading = "Cluster")]
    token_file: Option<PathBuf>,
    /// Allow listening beyond loopback with no token
    #[arg(long, env = "KVMESH_INSECURE", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(global = true, help_heading = "Cluster")]
    insecure: Option<bool>,
    /// This process's certificate, as PEM; with it, all TCP connections use TLS
    #[arg(long, env = "KVMESH_TLS_CERT", value_name = "FILE", global = true, help_heading = "TLS")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key
    #[arg(long, env = "KVMESH_TLS_KEY", value_name = "FILE", global = true, help_heading = "TLS")]
    tls_key: Option<PathBuf>,
    /// The authorities whose certificates peers may show
    #[arg(long, env = "KVMESH_TLS_CA", value_name = "FILE", global = true, help_heading = "TLS")]
    tls_ca: Option<PathBuf>,
    /// The name that servers' certificates must have [default: the host that is dialled]
    #[arg(long, env = "KVMESH_TLS_NAME", value_name = "NAME", global = true, help_heading = "TLS")]
    tls_name: Option<String>,
    /// Also work with peers that have no TLS, while a cluster changes over
    #[arg(long, env = "KVMESH_TLS_OPTIONAL", value_name = "BOOL", value_parser = parse_switch)]
    #[arg(num_args = 0..=1, require_equals = true, default_missing_value = "true")]
    #[arg(global = true, help_heading = "TLS")]
    tls_optional: Option<bool>,
}

impl TrustArgs {
    pub fn tls(&self) -> Result<TlsOptions> {
        let mut tls = TlsOptions::default();
        (tls.cert, tls.key, tls.ca) =
            (self.tls_cert.clone(), self.tls_key.clone(), self.tls_ca.clone());
        (tls.name, tls.optional) = (self.tls_name.clone(), self.tls_optional.unwrap_or(false));
        // Loaded here too, so that a wrong file counts as wrong usage.
        Tls::load(&tls).map_err(usage)?;
        Ok(tls)
    }

    pub fn read(&self) -> Result<Trust> {
        let token = match (&self.token_file, variable(TOKEN_VARIABLE)) {
            (Some(path), _) => Some(Token::read(path).map_err(usage)?),
            (None, Some(text)) => Token::new(
                text.to_str().ok_or_else(|| usage(format!("{TOKEN_VARIABLE} is not UTF-8")))?,
            ),
            (None, None) => None,
        };
        Ok(Trust { token, insecure: self.insecure.unwrap_or(false) })
    }
}

/// How to reach the masters, for a command that concerns the whole cluster.
#[derive(clap::Args, Clone)]
pub struct ClusterArgs {
    /// One or more of the masters, separated by commas
    #[arg(long, env = "KVMESH_MASTER", value_name = "ADDR", default_value = DEFAULT_MASTER)]
    #[arg(global = true, help_heading = "Cluster")]
    pub master: Addresses,
    /// The time that each call may take [default: 30s, and more for large values]
    #[arg(long, env = "KVMESH_TIMEOUT", value_name = "TIME", value_parser = positive_duration)]
    #[arg(global = true, help_heading = "Cluster")]
    timeout: Option<Duration>,
    #[command(flatten)]
    trust: TrustArgs,
}

impl ClusterArgs {
    pub fn options(&self) -> Result<ClientOptions> {
        let mut options = ClientOptions::default();
        options.masters = self.master.clone();
        (options.trust, options.tls) = (self.trust.read()?, self.trust.tls()?);
        options.timeout = self.timeout();
        Ok(options)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.options()?)?)
    }

    pub fn timeout(&self) -> Duration {
        self.timeout_for(0)
    }

    /// The time allowed for a call that moves `bytes`.
    pub fn timeout_for(&self, bytes: u64) -> Duration {
        let copying = Duration::from_secs(bytes / SLOWEST_BYTES_PER_SECOND);
        self.timeout.unwrap_or_else(|| ClientOptions::default().timeout + copying)
    }

    /// The flag that a suggested command needs to reach the same cluster, after a space.
    pub fn flag(&self) -> String {
        let masters = self.master.to_string();
        let implied = variable("KVMESH_MASTER").unwrap_or_else(|| DEFAULT_MASTER.into());
        if implied == *masters { String::new() } else { format!(" --master {}", quoted(&masters)) }
    }
}

/// Everything that a client can be told, for a command that works with keys.
#[derive(clap::Args, Clone)]
pub struct ClientArgs {
    #[command(flatten)]
    pub cluster: ClusterArgs,
    /// The namespace of the keys
    #[arg(short, long, env = "KVMESH_NAMESPACE", value_name = "NAME")]
    #[arg(default_value = DEFAULT_NAMESPACE, help_heading = "Cluster")]
    namespace: String,
    /// Use only these transports: shm, tcp, rdma, nvlink, mnnvl [default: all]
    #[arg(long, env = "KVMESH_TRANSPORT", value_name = "NAME", help_heading = "Cluster")]
    transport: Option<Transports>,
    /// The host whose stores to prefer [default: this one]
    #[arg(long, env = "KVMESH_HOST", value_name = "NAME", help_heading = "Cluster")]
    host: Option<String>,
    /// How long lookups hold their hits [default: 10s]
    #[arg(long, env = "KVMESH_HOLD", value_name = "TIME", value_parser = parse_duration)]
    #[arg(help_heading = "Cluster")]
    hold: Option<Duration>,
}

impl ClientArgs {
    pub fn options(&self) -> Result<ClientOptions> {
        limits::check_name("namespace", &self.namespace).map_err(usage)?;
        let mut options = self.cluster.options()?;
        options.namespace.clone_from(&self.namespace);
        options.transports = self.transport.unwrap_or(options.transports);
        options.host = self.host.clone().unwrap_or(options.host);
        options.hold = self.hold.unwrap_or(options.hold);
        Ok(options)
    }

    pub fn connect(&self) -> Result<Client> {
        Ok(Client::connect(&self.options()?)?)
    }

    /// Connects, unless one of `keys` could never be valid.
    pub fn connect_for(&self, keys: &[impl AsRef<str>]) -> Result<Client> {
        keys.iter().try_for_each(|key| limits::check_key(key.as_ref())).map_err(usage)?;
        self.connect()
    }
}

/// Where a command keeps its own objects: in the namespace `name`, or with a credential in that
/// namespace below its prefix.
pub fn scratch_namespace(options: &ClientOptions, name: &str) -> crate::Result<String> {
    if options.trust.credential().is_none() {
        return Ok(name.into());
    }
    // A credential sees its own prefix and those within it, in order.
    let prefixes = Client::connect(options)?.admin().prefixes()?;
    Ok(prefixes.first().map_or(name.into(), |own| format!("{}/{name}", own.prefix)))
}

/// The peer through which `client` moves bytes to and from the store at `address`.
pub fn peer_at(client: &Client, address: &Address, deadline: Instant) -> Result<Peer> {
    let engine = client.engine()?;
    let incarnation = engine.peer(address, None).incarnation(deadline)?;
    Ok(engine.peer(address, Some(incarnation)))
}

/// `word` as it must be typed in a suggested command.
pub fn quoted(word: &str) -> String {
    let is_plain = |c: char| c.is_ascii_alphanumeric() || "-_.,:/=".contains(c);
    if !word.is_empty() && word.chars().all(is_plain) {
        return word.to_owned();
    }
    format!("'{}'", super::output::printable(word).replace('\'', r"'\''"))
}
