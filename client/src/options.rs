//! How a client finds and uses a cluster.

use std::fmt::Display;
use std::time::Duration;

use kvmesh_protocol::DEFAULT_NAMESPACE;
use kvmesh_protocol::wire::{
    Addresses, TlsOptions, Token, Trust, host_name, parse_duration, parse_switch,
};
use kvmesh_transfer::{SocketDir, Transports};

use crate::{Error, ErrorKind, Result};

/// Where a master listens unless told otherwise.
pub const DEFAULT_MASTER: &str = "127.0.0.1:7460";

/// A client's settings. Start from [`ClientOptions::from_env`] or the default, and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ClientOptions {
    /// Some of the masters; the client learns the others. `KVMESH_MASTER`.
    pub masters: Addresses,
    /// The namespace of its keys. `KVMESH_NAMESPACE`.
    pub namespace: String,
    /// The cluster token or a credential. `KVMESH_TOKEN`, `KVMESH_TOKEN_FILE` and `KVMESH_INSECURE`.
    pub trust: Trust,
    /// The certificates that encrypt its TCP connections. `KVMESH_TLS_*`.
    pub tls: TlsOptions,
    /// The transports that it may use. `KVMESH_TRANSPORT`.
    pub transports: Transports,
    /// The host whose stores get first copies and are read from first. `KVMESH_HOST`. By default
    /// that of the store in `KVMESH_SOCKET_DIR`, or else the host name.
    pub host: String,
    /// The time that each call may take: 30 s. `KVMESH_TIMEOUT`.
    pub timeout: Duration,
    /// The time allowed for finding a leader when connecting, if `timeout` is not shorter: 5 s.
    pub connect_timeout: Duration,
    /// How long lookups hold their hits: 10 s. `KVMESH_HOLD`.
    pub hold: Duration,
    /// Whether calls use the connection to the leader on their own threads, which saves waking the
    /// client's background thread for each request: on. `KVMESH_DIRECT_CALLS`.
    pub direct_calls: bool,
    /// Whether such a call busy-polls for up to 0.5 ms before it sleeps: on. `KVMESH_BUSY_POLL`.
    pub busy_poll: bool,
}

impl Default for ClientOptions {
    fn default() -> Self {
        Self {
            masters: DEFAULT_MASTER.parse().expect("a valid address"),
            namespace: DEFAULT_NAMESPACE.to_owned(),
            trust: Trust::default(),
            tls: TlsOptions::default(),
            transports: Transports::default(),
            host: SocketDir::from_env().and_then(|it| it.host()).unwrap_or_else(host_name),
            timeout: Duration::from_secs(30),
            connect_timeout: Duration::from_secs(5),
            hold: Duration::from_secs(10),
            direct_calls: true,
            busy_poll: true,
        }
    }
}

impl ClientOptions {
    /// The defaults, overridden by those `KVMESH_*` variables that are set and not empty.
    pub fn from_env() -> Result<Self> {
        let defaults = Self::default();
        let token = match variable("KVMESH_TOKEN", str::parse::<String>)? {
            Some(text) => Token::new(&text),
            None => variable("KVMESH_TOKEN_FILE", |path| Token::read(path.as_ref()))?,
        };
        let insecure = variable("KVMESH_INSECURE", parse_switch)?.unwrap_or(false);
        let mut tls = TlsOptions::default();
        tls.cert = variable("KVMESH_TLS_CERT", str::parse)?;
        tls.key = variable("KVMESH_TLS_KEY", str::parse)?;
        tls.ca = variable("KVMESH_TLS_CA", str::parse)?;
        tls.name = variable("KVMESH_TLS_NAME", str::parse)?;
        tls.optional = variable("KVMESH_TLS_OPTIONAL", parse_switch)?.unwrap_or(false);
        Ok(Self {
            tls,
            masters: variable("KVMESH_MASTER", str::parse)?.unwrap_or(defaults.masters),
            namespace: variable("KVMESH_NAMESPACE", str::parse)?.unwrap_or(defaults.namespace),
            trust: Trust { token, insecure },
            transports: variable("KVMESH_TRANSPORT", str::parse)?.unwrap_or(defaults.transports),
            host: variable("KVMESH_HOST", str::parse)?.unwrap_or(defaults.host),
            timeout: variable("KVMESH_TIMEOUT", parse_duration)?.unwrap_or(defaults.timeout),
            connect_timeout: defaults.connect_timeout,
            hold: variable("KVMESH_HOLD", parse_duration)?.unwrap_or(defaults.hold),
            direct_calls: variable("KVMESH_DIRECT_CALLS", parse_switch)?
                .unwrap_or(defaults.direct_calls),
            busy_poll: variable("KVMESH_BUSY_POLL", parse_switch)?.unwrap_or(defaults.busy_poll),
        })
    }
}

fn variable<T, E: Display>(name: &str, parse: fn(&str) -> Result<T, E>) -> Result<Option<T>> {
    let invalid = |why: &dyn Display| Error::new(ErrorKind::Invalid, format!("{name}: {why}"));
    let Some(value) = std::env::var_os(name).filter(|value| !value.is_empty()) else {
        return Ok(None);
    };
    let text = value.to_str().ok_or_else(|| invalid(&"it is not UTF-8"))?;
    parse(text).map(Some).map_err(|error| invalid(&error))
}
