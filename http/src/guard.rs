//! Requiring TLS and a secret for all routes but the probes.

use std::net::SocketAddr;
use std::sync::Arc;

use axum::extract::{ConnectInfo, Request, State};
use axum::http::{HeaderMap, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use kvmesh_wire::Trust;
use kvmesh_wire::audit::{self, Actor};
use kvmesh_wire::credential::{CredentialId, Principal, parse_credential};
use kvmesh_wire::tls::Tls;

/// An orchestrator's probes have no secret, and tell nothing of the cache.
const OPEN_PATHS: [&str; 2] = ["/healthz", "/readyz"];

type Identify = Arc<dyn Fn(&str) -> Option<Principal> + Send + Sync>;

/// What a server demands of its callers. By default, nothing.
#[derive(Clone, Default)]
pub struct Guard {
    pub(crate) tls: Option<Tls>,
    identify: Option<Identify>,
}

/// A request's extension: the team's credential with which it was made, if it was.
#[derive(Clone, Copy)]
pub struct Viewer(pub Option<CredentialId>);

/// The other end of a connection.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Peer {
    pub address: SocketAddr,
    pub has_tls: bool,
}

impl Guard {
    /// Demands TLS, with the server's own certificate.
    pub fn require_tls(&mut self, tls: Option<Tls>) -> Result<(), &'static str> {
        let missing = "--http-tls needs a certificate; pass --tls-cert, --tls-key and --tls-ca";
        self.tls = Some(tls.ok_or(missing)?);
        Ok(())
    }

    /// Demands a secret that `identify` knows.
    pub fn require_secret(
        &mut self,
        trust: &Trust,
        identify: impl Fn(&Trust, &str) -> Option<Principal> + Send + Sync + 'static,
    ) -> Result<(), &'static str> {
        trust
            .token
            .as_ref()
            .ok_or("--http-auth needs a token; set KVMESH_TOKEN or pass --token-file")?;
        let trust = trust.clone();
        self.identify = Some(Arc::new(move |secret| identify(&trust, secret)));
        Ok(())
    }
}

pub(crate) async fn check(
    State(guard): State<Guard>,
    ConnectInfo(peer): ConnectInfo<Peer>,
    mut request: Request,
    next: Next,
) -> Response {
    let mut viewer = Viewer(None);
    if !OPEN_PATHS.contains(&request.uri().path()) {
        let secret = secret_in(request.headers());
        let deny = |reason: &str| {
            let named = secret.as_deref().and_then(parse_credential).map(|(id, _)| id);
            audit::denial(Actor::Unproven(named), &peer.address.to_string(), "read HTTP", reason);
            format!("denied: {reason}\n")
        };
        if guard.tls.is_some() && !peer.has_tls {
            return (StatusCode::FORBIDDEN, deny("this needs TLS; use https")).into_response();
        }
        if let Some(identify) = &guard.identify {
            let Some(principal) = secret.as_deref().and_then(|secret| identify(secret)) else {
                let text =
                    deny("this needs a credential or the token, as a bearer token or a password");
                let challenge = [(header::WWW_AUTHENTICATE, "Basic realm=\"kvmesh\"")];
                return (StatusCode::UNAUTHORIZED, challenge, text).into_response();
            };
            viewer = Viewer(principal.credential());
        }
    }
    request.extensions_mut().insert(viewer);
    next.run(request).await
}

/// A scraper's bearer token, or the password that a browser asks for.
fn secret_in(headers: &HeaderMap) -> Option<String> {
    let (scheme, value) = headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
    if scheme.eq_ignore_ascii_case("bearer") {
        return Some(value.trim().to_owned());
    }
    let pair = String::from_utf8(BASE64_STANDARD.decode(value.trim()).ok()?).ok()?;
    Some(pair.split_once(':')?.1.to_owned())
}
