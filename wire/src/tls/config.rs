//! Certificates, and the choice of when to use them.

use std::collections::BTreeMap;
use std::fmt;
use std::io;
use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use rustls::client::Resumption;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName};
use rustls::server::WebPkiClientVerifier;
use rustls::{ClientConfig, ClientConnection, RootCertStore, ServerConfig, ServerConnection};

use super::session::Session;
use crate::Address;
use crate::reload::Reloading;

/// How long a peer that was found without TLS is called without it.
const PLAIN_FOR: Duration = Duration::from_secs(10);

/// The PEM files for TLS, which are read again when they change. By default there are none, and
/// traffic is not encrypted.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TlsOptions {
    /// This process's certificate, and any intermediate ones. `KVMESH_TLS_CERT`.
    pub cert: Option<PathBuf>,
    /// Its private key. `KVMESH_TLS_KEY`.
    pub key: Option<PathBuf>,
    /// The authorities whose certificates peers may show. `KVMESH_TLS_CA`.
    pub ca: Option<PathBuf>,
    /// The name that every server's certificate must have, in place of the host that is dialled.
    /// `KVMESH_TLS_NAME`.
    pub name: Option<String>,
    /// Also works with peers that have no TLS, while a cluster changes over. `KVMESH_TLS_OPTIONAL`.
    pub optional: bool,
}

/// Loaded [`TlsOptions`].
#[derive(Clone)]
pub struct Tls {
    configs: Arc<Reloading<Configs>>,
    name: Option<ServerName<'static>>,
    /// Present if TLS is optional: when each peer was last found without it.
    plain_peers: Option<Arc<Mutex<BTreeMap<Address, Instant>>>>,
}

struct Configs {
    client: Arc<ClientConfig>,
    server: Arc<ServerConfig>,
    /// Browsers and scrapers have no certificate.
    http: Arc<ServerConfig>,
}

impl Tls {
    /// `None` if `options` name no file.
    pub fn load(options: &TlsOptions) -> io::Result<Option<Self>> {
        let files = [(&options.cert, "CERT"), (&options.key, "KEY"), (&options.ca, "CA")];
        let paths: Vec<_> = files.iter().filter_map(|(path, _)| path.as_deref()).collect();
        if paths.is_empty() {
            return Ok(None);
        }
        if let Some((_, missing)) = files.iter().find(|(path, _)| path.is_none()) {
            return Err(io::Error::other(format!(
                "TLS needs a certificate, its key and an authority, and one is missing; set \
                 KVMESH_TLS_{missing} or pass --tls-{}",
                missing.to_lowercase()
            )));
        }
        Ok(Some(Self {
            configs: Arc::new(Reloading::read(&paths, Configs::parse)?),
            name: options.name.as_deref().map(server_name).transpose()?,
            plain_peers: options.optional.then(Arc::default),
        }))
    }

    /// Whether peers without TLS are admitted.
    pub fn is_optional(&self) -> bool {
        self.plain_peers.is_some()
    }

    /// A session for a connection to `address`, unless that peer was just found without TLS.
    pub fn connect(&self, address: &Address) -> io::Result<Option<Session>> {
        let found_at = self.plain_peers().and_then(|peers| peers.get(address).copied());
        if found_at.is_some_and(|at| at.elapsed() < PLAIN_FOR) {
            return Ok(None);
        }
        let name = self.name.clone().map_or_else(|| server_name(address.host()), Ok)?;
        let connection = ClientConnection::new(self.configs.current().client.clone(), name);
        Ok(Some(Session::new(connection.map_err(io::Error::other)?.into())))
    }

    /// A session for a connection from a peer.
    pub fn accept(&self) -> io::Result<Session> {
        serve(&self.configs.current().server)
    }

    /// A session for an HTTP caller, who need not show a certificate.
    pub fn accept_http(&self) -> io::Result<Session> {
        serve(&self.configs.current().http)
    }

    /// Notes that `address` has no TLS. Returns whether it may be called without.
    pub fn note_plain(&self, address: &Address) -> bool {
        let Some(mut peers) = self.plain_peers() else { return false };
        if peers.insert(address.clone(), Instant::now()).is_none() {
            tracing::warn!(
                "{address} has no TLS, which is optional here; traffic is not encrypted"
            );
        }
        true
    }

    /// Notes that `address` has come to require TLS.
    pub fn forget_plain(&self, address: &Address) {
        _ = self.plain_peers().map(|mut peers| peers.remove(address));
    }

    fn plain_peers(&self) -> Option<MutexGuard<'_, BTreeMap<Address, Instant>>> {
        self.plain_peers.as_ref().map(|it| it.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

impl fmt::Debug for Tls {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Tls").field("name", &self.name).finish_non_exhaustive()
    }
}

fn serve(config: &Arc<ServerConfig>) -> io::Result<Session> {
    Ok(Session::new(ServerConnection::new(config.clone()).map_err(io::Error::other)?.into()))
}

fn server_name(host: &str) -> io::Result<ServerName<'static>> {
    ServerName::try_from(host.to_owned()).map_err(|_| {
        io::Error::other(format!("no certificate can name {host:?}; set --tls-name to a DNS name"))
    })
}

impl Configs {
    /// From the certificate, the key and the authorities, in that order.
    fn parse(paths: &[PathBuf], texts: &[String]) -> io::Result<Self> {
        let unusable = |at: usize, what: &str, cause: &dyn fmt::Display| {
            io::Error::other(format!("cannot use {:?} as {what}: {cause}", paths[at]))
        };
        let certificates =
            |at: usize, what| match CertificateDer::pem_slice_iter(texts[at].as_bytes())
                .collect::<Result<Vec<_>, _>>()
            {
                Ok(found) if found.is_empty() => {
                    Err(unusable(at, what, &"it has no PEM certificate"))
                }
                found => found.map_err(|error| unusable(at, what, &error)),
            };
        let chain = certificates(0, "a TLS certificate")?;
        // The parser's own error may quote the key.
        let key = PrivateKeyDer::from_pem_slice(texts[1].as_bytes())
            .map_err(|_| unusable(1, "a TLS key", &"it has no unencrypted PEM private key"))?;
        let mut roots = RootCertStore::empty();
        for authority in certificates(2, "a TLS authority")? {
            roots.add(authority).map_err(|error| unusable(2, "a TLS authority", &error))?;
        }
        let mismatch = format!("the key of {:?}", paths[0]);
        Self::build(chain, key, Arc::new(roots)).map_err(|error| unusable(1, &mismatch, &error))
    }

    fn build(
        chain: Vec<CertificateDer<'static>>,
        key: PrivateKeyDer<'static>,
        roots: Arc<RootCertStore>,
    ) -> Result<Self, Box<dyn std::error::Error>> {
        use ring::cipher_suite::{
            TLS13_AES_128_GCM_SHA256, TLS13_AES_256_GCM_SHA384, TLS13_CHACHA20_POLY1305_SHA256,
        };
        // The fastest comes first.
        let cipher_suites = vec![
            TLS13_AES_128_GCM_SHA256,
            TLS13_AES_256_GCM_SHA384,
            TLS13_CHACHA20_POLY1305_SHA256,
        ];
        #[allow(deprecated, reason = "it has no post-quantum key exchange, which the manual says")]
        let provider = Arc::new(CryptoProvider { cipher_suites, ..ring::default_provider() });
        let versions = [&rustls::version::TLS13];
        let server = |verifier| -> Result<_, rustls::Error> {
            let mut config = ServerConfig::builder_with_provider(provider.clone())
                .with_protocol_versions(&versions)?
                .with_client_cert_verifier(verifier)
                .with_single_cert(chain.clone(), key.clone_key())?;
            // Every connection shows its certificate anew, and a listener sends nothing unasked.
            config.send_tls13_tickets = 0;
            Ok(Arc::new(config))
        };
        let verifier = WebPkiClientVerifier::builder_with_provider(roots.clone(), provider.clone());
        let (server, http) =
            (server(verifier.build()?)?, server(WebPkiClientVerifier::no_client_auth())?);
        let mut client = ClientConfig::builder_with_provider(provider)
            .with_protocol_versions(&versions)?
            .with_root_certificates(roots)
            .with_client_auth_cert(chain, key)?;
        client.resumption = Resumption::disabled();
        Ok(Self { client: Arc::new(client), server, http })
    }
}
